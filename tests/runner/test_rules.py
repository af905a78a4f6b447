"""Which configurations the plugin serves. vLLM's own classes build each from a model of the real size."""

import logging
from operator import attrgetter
from types import SimpleNamespace
from unittest.mock import patch

import checkpoints
import pytest
import recipes
import transformers
from vllm import logger as vllm_logger
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.attention.selector import get_attn_backend
from vllm_ascend.ascend_config import clear_ascend_config, get_ascend_config
from vllm_ascend.device import device_config

from ascend_sfa.vllm import register

MODELS = {
    "deepseek_v32": (transformers.DeepseekV32Config, "DeepseekV32ForCausalLM"),
    "glm_moe_dsa": (transformers.GlmMoeDsaConfig, "GlmMoeDsaForCausalLM"),
    "glm5_next": (transformers.Glm5NextConfig, "Glm5NextForConditionalGeneration"),
    "deepseek_v4": (transformers.DeepseekV4Config, "DeepseekV4ForCausalLM"),
}
KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer", "colocated": "kv_both"}


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_SFA_ENABLE", "1")
    register()

    def configure(model_type="deepseek_v32", index_kpool=4, **options):
        config_class, architecture = MODELS[model_type]
        sizes = {"max_position_embeddings": 1 << 20, "num_nextn_predict_layers": 1}
        if model_type == "glm5_next":
            sizes = {"text_config": sizes | checkpoints.GLM_FLASH | {"index_kpool": index_kpool}}
            options["language_model_only"] = True
        config_class(architectures=[architecture], **sizes).save_pretrained(tmp_path)
        clear_ascend_config()
        options = {"skip_tokenizer_init": True, "dtype": "bfloat16", "max_model_len": 8192} | options
        return EngineArgs(str(tmp_path), distributed_executor_backend="mp", **options).create_engine_config()

    return configure


def start_worker(config):
    """Asks for the attention's class as a worker does. Returns whether it is ours, and the warnings."""
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    vllm_logger._print_warning_once.cache_clear()
    with (
        set_current_vllm_config(config),
        patch.object(logging.getLogger("vllm.ascend_sfa"), "handlers", [handler]),
    ):
        backend = get_attn_backend(906, config.model_config.dtype, None, use_mla=True, use_sparse=True)
        is_ours = backend.get_impl_cls().__module__.startswith("ascend_sfa.")
        assert is_ours or backend.get_builder_cls().__module__.startswith("vllm_ascend.")
        current_platform.update_block_size_for_backend(config)
    return is_ours, [record.getMessage() for record in records]


def assert_left_to_stock(config, setting):
    is_ours, (warning,) = start_worker(config)
    assert not is_ours
    assert setting in warning


def options_of(recipe):
    options = {
        "tensor_parallel_size": recipe["tp"] or 8,
        "data_parallel_size": recipe["dp"],
        "pipeline_parallel_size": recipe["pp"],
        "prefill_context_parallel_size": recipe["pcp"],
        "decode_context_parallel_size": recipe["dcp"],
        "block_size": recipe["block_size"],
        "max_model_len": recipe["max_model_len"],
        "max_num_seqs": recipe["max_num_seqs"],
        "kv_cache_dtype": recipe["main_cache"],
        "attention_config": {"indexer_kv_dtype": recipe["index_cache"]},
        "hf_overrides": {"use_index_cache": recipe["index_cache_reuse"]},
        "additional_config": {
            "scheduler_config": {"recompute_scheduler_enable": recipe["recompute_scheduler"]}
        },
    }
    if recipe["speculative"]:
        options["speculative_config"] = {
            "method": "mtp",
            "num_speculative_tokens": recipe["speculative_tokens"],
        }
    if recipe["graph"] in ("NONE", "FULL_DECODE_ONLY"):
        options["compilation_config"] = {"cudagraph_mode": recipe["graph"]}
    if recipe["connectors"]:
        transfer = {"kv_connector": "MooncakeConnectorV1", "kv_role": KV_ROLES[recipe["role"]]}
        options["kv_transfer_config"] = transfer
    return options


@pytest.mark.parametrize(
    "recipe", recipes.ALL + recipes.GLM_FLASH, ids=lambda recipe: recipe["source"].rpartition("/")[2]
)
def test_a_published_recipe_is_served(recipe, configure, monkeypatch):
    options = options_of(recipe)
    if recipe["main_cache"] == "fp8":
        # This build of vllm-ascend is for A2, and refuses fp8 itself.
        del options["kv_cache_dtype"], options["attention_config"]
    config = configure(recipe["model_type"], **options)
    if recipe["speculative"] == "dspark":
        # A real one needs a draft model, and the plugin reads only the method's name.
        config.speculative_config.method = "dspark"
    if recipe.get("note") == "Ascend 950":
        chip = device_config.DeviceConfig(device_config.AscendDeviceType.A5)
        monkeypatch.setattr(device_config, "get_device_config", lambda: chip)
    if setting := recipes.obstacle(recipe):
        assert_left_to_stock(config, setting)
    else:
        assert start_worker(config) == (True, [])


def test_that_is_90_of_the_92():
    assert len(recipes.ALL) == 92
    assert sum(recipes.obstacle(recipe) is None for recipe in recipes.ALL) == 90


MTP = {"method": "mtp", "num_speculative_tokens": 2}
BY_FLAGS = {
    "MTP with pipeline parallelism": {"speculative_config": MTP, "pipeline_parallel_size": 2},
    "rope width of zero": {"hf_overrides": {"qk_rope_head_dim": 0}},
    "these sizes": {"max_num_batched_tokens": 1 << 24},
}
# On this machine vLLM would refuse or undo the flags of these.
BY_FIELDS = {
    "--kv-cache-dtype fp8": ("vllm.cache_config.cache_dtype", "fp8"),
    "indexer_kv_dtype mxfp4": ("vllm.attention_config.indexer_kv_dtype", "mxfp4"),
    "--block-size 256": ("vllm.cache_config.block_size", 256),
    "hisparse_config": ("vllm.attention_config.hisparse_config", object()),
    "--enable-sleep-mode": ("vllm.model_config.enable_sleep_mode", True),
    "--enable-elastic-ep": ("vllm.parallel_config.enable_elastic_ep", True),
    "enable_adaptive_verification": ("vllm.speculative_config.enable_adaptive_verification", True),
    "sparse_kv_offload_config": ("ascend.sparse_kv_offload_config", SimpleNamespace(enabled=True)),
    "enable_kvpp": ("ascend.kvpp_config", SimpleNamespace(size=2)),
    "xlite_graph_config": ("ascend.xlite_graph_config", SimpleNamespace(enabled=True)),
}


@pytest.mark.parametrize("setting", BY_FLAGS)
def test_a_flag_that_we_cannot_serve_is_named(setting, configure):
    assert_left_to_stock(configure(**BY_FLAGS[setting]), setting)


@pytest.mark.parametrize("setting", BY_FIELDS)
def test_a_mode_that_we_cannot_serve_is_named(setting, configure):
    config = configure(tensor_parallel_size=2, speculative_config=dict(MTP))
    path, value = BY_FIELDS[setting]
    owner, _, field = path.rpartition(".")
    fields = vars(attrgetter(owner)(SimpleNamespace(vllm=config, ascend=get_ascend_config())))
    assert field in fields
    with patch.dict(fields, {field: value}):
        assert_left_to_stock(config, setting)


def test_deepseek_v4_is_named_although_it_asks_for_no_backend(configure):
    config = configure("deepseek_v4")
    with patch("ascend_sfa.vllm._modes.logger") as logger:
        current_platform.update_block_size_for_backend(config)
    (call,) = logger.warning_once.call_args_list
    assert call.args[1] == "model type 'deepseek_v4'"


def test_the_pool_lookup_is_installed_with_a_kv_connector(configure):
    from ascend_sfa.vllm import _hooks

    config = configure(kv_transfer_config={"kv_connector": "AscendStoreConnector", "kv_role": "kv_both"})
    with set_current_vllm_config(config), patch.object(_hooks, "_wrap"), patch.object(_hooks, "pool") as pool:
        _hooks.install.__wrapped__()
    pool.install.assert_called_once()


def test_a_kv_connector_keeps_the_indexer_cache_whole(configure, monkeypatch):
    from ascend_sfa.vllm._config import layer_config

    monkeypatch.setenv("ASCEND_SFA_INDEXER_SHARDS", "0")
    sizes = {"tensor_parallel_size": 8, "decode_context_parallel_size": 8}
    assert layer_config(configure(**sizes), scale=1.0).topology.indexer_shards == 8
    config = configure(
        **sizes, kv_transfer_config={"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer"}
    )
    assert layer_config(config, scale=1.0).topology.indexer_shards == 1
    assert start_worker(config) == (
        True,
        ["ascend-sfa does not shard the indexer cache with a KV connector."],
    )


def test_glm_flash_under_dcp_needs_blocks_that_an_npu_takes_as_pages(configure):
    def with_int8_cache(ranks):
        sizes = {"tensor_parallel_size": ranks, "decode_context_parallel_size": ranks}
        return configure("glm5_next", kv_cache_dtype="int8", **sizes)

    config = with_int8_cache(16)
    assert config.cache_config.block_size == config.parallel_config.cp_kv_cache_interleave_size == 640
    assert start_worker(config) == (True, [])
    assert_left_to_stock(with_int8_cache(8), "DCP with blocks of more than 1024 tokens")
    bf16_on_four = configure("glm5_next", tensor_parallel_size=4, decode_context_parallel_size=4)
    assert_left_to_stock(bf16_on_four, "DCP with blocks of more than 1024 tokens")


@pytest.mark.parametrize(("pool", "page"), [(2, 128), (8, 128), (16, 256), (64, 1024)])
def test_a_page_of_glm_flash_holds_pooled_keys_by_sixteens(configure, pool, page):
    from ascend_sfa.vllm._config import layer_config

    config = configure("glm5_next", index_kpool=pool, tensor_parallel_size=8)
    assert start_worker(config) == (True, [])
    assert layer_config(config, scale=1.0).topology.block_size == page
    assert config.cache_config.block_size % page == 0


def test_glm_flash_with_pools_too_large_for_a_page_stays_stock(configure):
    assert_left_to_stock(configure("glm5_next", index_kpool=128, tensor_parallel_size=8), "index_kpool")


def test_glm_flash_ignores_indexer_shards_and_says_so(configure, monkeypatch):
    from ascend_sfa.vllm._config import layer_config

    monkeypatch.setenv("ASCEND_SFA_INDEXER_SHARDS", "0")
    config = configure("glm5_next", tensor_parallel_size=8, decode_context_parallel_size=8)
    assert layer_config(config, scale=1.0).topology.indexer_shards == 1
    with patch("ascend_sfa.vllm._shards.logger") as logger:
        assert start_worker(config) == (True, [])
    (call,) = logger.method_calls
    assert "ignores ASCEND_SFA_INDEXER_SHARDS" in call.args[0]
