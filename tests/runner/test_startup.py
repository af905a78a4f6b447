"""The switch, the log line, and what the plugin refuses."""

import os
import subprocess
import sys
from operator import attrgetter
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from harness import serving, stock_core
from harness.log import plugin_log
from harness.model import deepseek
from harness.ranks import run_ranks
from harness.runner import Runner
from vllm.config import KVTransferConfig
from vllm_ascend.ascend_config import get_ascend_config

import ascend_sfa
from ascend_sfa.vllm import register


def test_without_the_switch_the_entry_point_imports_nothing():
    script = """
import sys
from importlib.metadata import entry_points
entry_points(group="vllm.general_plugins")["ascend_sfa"].load()()
assert not {"torch", "vllm", "vllm_ascend"} & set(sys.modules)
"""
    environment = {name: value for name, value in os.environ.items() if name != "ASCEND_SFA_ENABLE"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)


@pytest.mark.parametrize("variable", ["ASCEND_SFA_ENABLE", "ASCEND_SFA_ROUTES", "ASCEND_SFA_QUERY_SPLIT"])
def test_a_misspelt_setting_is_refused(variable, monkeypatch):
    monkeypatch.setenv(variable, "yes")
    with pytest.raises(ascend_sfa.InvalidArgumentError, match=f"{variable}: must be one of .*'yes'"):
        register()


@pytest.mark.parametrize(("package", "version"), [("vllm", "0.36.0"), ("vllm-ascend", "0.35.0")])
def test_another_version_is_refused_by_name(package, version):
    versions = {"vllm": "0.35.0+empty", "vllm-ascend": "0.35.0rc1"}
    with patch("importlib.metadata.version", versions.get):
        register()
        versions[package] = version
        with pytest.raises(ascend_sfa.UnsupportedError, match=f"{package} {version} "):
            register()


REFUSED = {
    "model type 'kimi_k31'": ("vllm.model_config.hf_text_config.model_type", "kimi_k31"),
    "rope width of zero": ("vllm.model_config.hf_text_config.qk_rope_head_dim", 0),
    "--kv-cache-dtype fp8": ("vllm.cache_config.cache_dtype", "fp8"),
    "--block-size 256": ("vllm.cache_config.block_size", 256),
    "HiSparse": ("vllm.attention_config.hisparse_config", object()),
    "sleep mode": ("vllm.model_config.enable_sleep_mode", True),
    "elastic expert": ("vllm.parallel_config.enable_elastic_ep", True),
    "8-bit indexer": ("ascend.enable_sparse_li_c8", True),
    "4-bit indexer": ("ascend.enable_sparse_li_c4", True),
    "sparse KV offload": ("ascend.sparse_kv_offload_config", SimpleNamespace(enabled=True)),
    "enable_kvpp": ("ascend.kvpp_config", SimpleNamespace(size=2)),
    "Xlite": ("ascend.xlite_graph_config", SimpleNamespace(enabled=True)),
}


def test_an_untested_mode_is_refused_by_name_when_the_attention_is_chosen():
    def work(config):
        backend = Runner(config, deepseek()).groups[0].backend
        roots = SimpleNamespace(vllm=config, ascend=get_ascend_config())
        for name, (path, value) in REFUSED.items():
            owner, _, attribute = path.rpartition(".")
            settings = vars(attrgetter(owner)(roots))
            assert attribute in settings
            with (
                patch.dict(settings, {attribute: value}),
                pytest.raises(ascend_sfa.UnsupportedError, match=name),
            ):
                backend.get_impl_cls()

    run_ranks(work, deepseek(), (1, 1, 1))


@pytest.mark.parametrize(
    ("sizes", "replaced"),
    [((2, 1, 2), "the metadata builders, selection and attention"), ((2, 1, 1), "selection")],
    ids=str,
)
def test_one_line_says_what_was_replaced(sizes, replaced):
    model = deepseek(layers=2)

    def work(config):
        register()
        with plugin_log() as log:
            Runner(config, model)
        return log

    assert [line for log in run_ranks(work, model, sizes) for line in log] == [
        f"ascend-sfa {ascend_sfa.__version__} replaces {replaced} (routes=auto, query_split=auto)."
    ]


def test_the_pool_lookup_is_installed_with_a_kv_connector():
    def work(config):
        config.kv_transfer_config = KVTransferConfig(kv_connector="AscendStoreConnector", kv_role="kv_both")
        with patch("ascend_sfa.vllm.pool.install") as install:
            Runner(config, deepseek())
        return install.call_count

    assert run_ranks(work, deepseek(), (1, 1, 1)) == [1]


def test_a_warm_up_batch_runs_on_the_stock_path():
    model = deepseek()
    hidden = serving.expected(model)[0][0][:, :4]

    def work(config):
        stock_core.install()
        runner = Runner(config, model)
        for cache in runner.caches():
            cache.zero_()
        assert runner.forward(runner.metadata(runner.dummy_inputs(4, 4)), hidden).isfinite().all()
        assert runner.native.traffic.collectives == 0
        serving.serve(runner, model, [serving.chunk(3, 0, 9)])
        assert runner.native.traffic.collectives > 0

    run_ranks(work, model, (2, 2, 4))
