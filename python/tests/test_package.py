"""The wheel as a user gets it. scripts/suites/python sets WHEEL and TOOLS."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import entry_points, version
from pathlib import Path

import numpy

import ascend_sfa


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def test_the_wheel_installs_and_runs_outside_the_checkout_without_torch(tmp_path):
    # numpy is lent from this environment, so that nothing is downloaded.
    (tmp_path / "lent").mkdir()
    for folder in Path(numpy.__file__).parents[1].glob("numpy*"):
        (tmp_path / "lent" / folder.name).symlink_to(folder)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "lent")}}
    python, program = tmp_path / "venv/bin/python", tmp_path / "venv/bin/ascend-sfa"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", **outside)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-index",
        os.environ["WHEEL"],
        **outside,
    )

    assert run(program, "demo", **outside).stdout
    assert "dcp" in run(program, "topology", "--dcp", "3", status=2, **outside).stderr.lower()
    script = """
import importlib.util, numpy as np, ascend_sfa
assert importlib.util.find_spec("torch") is None
one = np.ones(1, np.int32)
q, weights, keys = (np.ones(shape, np.float32) for shape in [(1, 1, 4), (1, 1), (2, 16, 1, 4)])
rows = dict(block_table=one[None], cum_query_lens=one, seq_lens=one)
print(ascend_sfa.lightning_indexer(q, weights, keys, **rows, topk=2).tolist())
"""
    assert run(python, "-c", script, **outside).stdout == "[[[0, -1]]]\n"


def test_importing_loads_neither_torch_nor_vllm():
    script = "import sys, ascend_sfa; print({'torch', 'vllm'} & set(sys.modules))"
    assert run(sys.executable, "-c", script).stdout == "set()\n"


def test_the_wheel_is_typed_for_the_stable_abi_and_registers_the_plugin():
    assert "-cp311-abi3-" in os.environ["WHEEL"]
    names = zipfile.ZipFile(os.environ["WHEEL"]).namelist()
    assert {"ascend_sfa/py.typed", "ascend_sfa/_native.pyi"} <= set(names)
    assert entry_points(group="vllm.general_plugins")["ascend_sfa"].value == "ascend_sfa.vllm:register"
    assert ascend_sfa.__version__ == version("ascend-sfa")


def test_the_stubs_match_the_module(tmp_path):
    python = Path(os.environ["TOOLS"]) / "python"
    (tmp_path / "mypy.ini").write_text("[mypy]\nignore_missing_imports = True\n")
    # PyO3 adds the first, and pool.pyi describes the second.
    (tmp_path / "allowed").write_text("ascend_sfa._native.__all__\nascend_sfa._native._pool\n")
    options = ["--mypy-config-file", "mypy.ini", "--allowlist", "allowed"]
    run(python, "-m", "mypy.stubtest", *options, "ascend_sfa._native", "ascend_sfa.pool", cwd=tmp_path)
