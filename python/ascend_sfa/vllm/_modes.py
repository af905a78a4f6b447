"""Which of vLLM's configurations the plugin serves, leaves to the stock path, or refuses."""

from typing import Any

from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.utils import is_pd_decode_recompute_scheduler_enabled, model_uses_kpool_indexer

from ._settings import refusal

BLOCK_SIZE = 128
MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa")
MTP_MODEL_TYPE = "deepseek_mtp"
CACHE_FORMATS: dict[str, Any] = {"auto": "auto", "bfloat16": "auto", "float16": "auto", "int8": "int8"}


def check_supported(config: Any) -> None:
    """Refuses, by name, every mode that changes a layout or a step in a way that the tests do not cover."""
    ascend, model, cache = get_ascend_config(), config.model_config.hf_text_config, config.cache_config
    modes = {
        f"model type {model.model_type!r}": model.model_type not in MODEL_TYPES,
        "a pooled indexer (index_kpool)": model_uses_kpool_indexer(config.model_config),
        "a rope width of zero": not getattr(model, "qk_rope_head_dim", 0),
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype not in CACHE_FORMATS,
        f"--block-size {cache.block_size}": cache.block_size != BLOCK_SIZE,
        "an 8-bit indexer cache": ascend.enable_sparse_li_c8,
        "a 4-bit indexer cache": ascend.enable_sparse_li_c4,
        "HiSparse": config.attention_config.hisparse_config is not None,
        "sparse KV offload": ascend.sparse_kv_offload_config.enabled,
        "KV layer parallelism (enable_kvpp)": ascend.kvpp_config.size > 1,
        "sleep mode": config.model_config.enable_sleep_mode,
        "elastic expert parallelism": config.parallel_config.enable_elastic_ep,
        "Xlite graphs": ascend.xlite_graph_config.enabled,
        "recompute_scheduler_enable on a decode node": is_pd_decode_recompute_scheduler_enabled(config),
    }
    if refused := [name for name, active in modes.items() if active]:
        raise refusal(" or ".join(refused))


def inexact_lengths(config: Any) -> str | None:
    """Names the mode, if any, in which the host may know a target step's lengths only as upper bounds.

    The device alone knows how many drafts were rejected. With MTP the runner copies that count back before
    each step; with the other methods it may not. The answer holds for the whole run, because a graph is
    captured once.
    """
    speculation = config.speculative_config
    if speculation is None:
        return None
    if speculation.method != "mtp":
        return f"speculative method {speculation.method!r}"
    if speculation.enable_adaptive_verification:
        return "adaptive verification"
    if config.parallel_config.pipeline_parallel_size > 1:
        return "MTP with pipeline parallelism"
    return None


def replaces_builders(config: Any) -> bool:
    """An MTP layer runs the stock core on the target's metadata, which must then be the stock builders'."""
    return config.parallel_config.decode_context_parallel_size > 1 and config.speculative_config is None
