"""The switch, the other variables and the versions."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest

import ascend_sfa
from ascend_sfa.vllm import _config, register


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setenv("ASCEND_SFA_ENABLE", "1")


def test_without_the_switch_the_entry_point_imports_nothing():
    script = """
import sys
from importlib.metadata import entry_points
entry_points(group="vllm.general_plugins")["ascend_sfa"].load()()
assert not {"torch", "vllm", "vllm_ascend"} & set(sys.modules)
"""
    environment = {name: value for name, value in os.environ.items() if name != "ASCEND_SFA_ENABLE"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)


@pytest.mark.parametrize(
    "name",
    [
        "ENABLE",
        "ROUTES",
        "QUERY_SPLIT",
        "TOKEN_SPLIT",
        "BATCH_INVARIANT",
        "WORKSPACE",
        "INDEXER_SHARDS",
        "VERIFY",
    ],
)
@pytest.mark.parametrize("value", ["yes", "-1"])
def test_a_misspelt_setting_is_refused(name, value, monkeypatch):
    monkeypatch.setenv(f"ASCEND_SFA_{name}", value)
    with pytest.raises(ascend_sfa.InvalidArgumentError, match=f"ASCEND_SFA_{name}: must be .*'{value}'"):
        register()


@pytest.mark.parametrize(("package", "version"), [("vllm", "0.36.0"), ("vllm-ascend", "0.35.0")])
def test_another_version_is_refused_by_name(package, version):
    versions = {"vllm": "0.35.0+empty", "vllm-ascend": "0.35.0rc1"}
    with patch("importlib.metadata.version", versions.get):
        register()
        versions[package] = version
        with pytest.raises(ascend_sfa.UnsupportedError, match=f"{package} {version} "):
            register()


@pytest.mark.parametrize(
    ("variable", "value", "option", "expected"),
    [
        ("ASCEND_SFA_WORKSPACE", "", "workspace_bytes", None),
        ("ASCEND_SFA_WORKSPACE", "5000", "workspace_bytes", 5000),
        ("ASCEND_SFA_WORKSPACE", "3k", "workspace_bytes", 3072),
        ("ASCEND_SFA_WORKSPACE", "384m", "workspace_bytes", 402_653_184),
        ("ASCEND_SFA_WORKSPACE", "2G", "workspace_bytes", 2_147_483_648),
        ("ASCEND_SFA_TOKEN_SPLIT", "off", "token_split", "off"),
        # The installed vllm-ascend is built for A2.
        ("ASCEND_SFA_HARDWARE", "", "hardware", "a2"),
        ("ASCEND_SFA_HARDWARE", "fitted.json", "hardware", "fitted.json"),
        ("ASCEND_SFA_BATCH_INVARIANT", "0", "batch_invariant", False),
        ("ASCEND_SFA_BATCH_INVARIANT", "1", "batch_invariant", True),
        ("VLLM_BATCH_INVARIANT", "1", "batch_invariant", True),
    ],
)
def test_a_variable_becomes_its_option(variable, value, option, expected, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert _config.layer_options()[option] == expected
