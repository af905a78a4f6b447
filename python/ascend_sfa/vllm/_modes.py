"""Which of vLLM's configurations the plugin serves. Any other keeps the stock path, with one warning.

The answer depends on the configuration alone, so all ranks give the same one.
"""

from typing import Any

from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.device import device_config
from vllm_ascend.utils import is_mtp_layer

from .._errors import InvalidArgumentError, UnsupportedError
from . import _pooled
from ._config import BLOCK_SIZE, MAIN_FORMATS, layer_config
from ._log import logger

_MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa", _pooled.MODEL_TYPE)
_DRAFT_TYPES = ("deepseek_mtp", "glm5_next_mtp")
_INDEX_FORMATS = ("auto", "bf16", "int8")


def is_draft(config: Any) -> bool:
    """Whether `config` is the copy with which vLLM builds a draft model."""
    model, speculation = config.model_config, config.speculative_config
    if speculation is None:
        return False
    own_model = model is speculation.draft_model_config and model is not speculation.target_model_config
    return bool(own_model or model.hf_text_config.model_type in _DRAFT_TYPES)


def is_draft_layer(layer: Any) -> bool:
    """The stock layer's own flag misses the MTP layer of a model whose text configuration is nested."""
    return bool(is_mtp_layer(layer.vllm_config.model_config.hf_text_config, layer.layer_name))


def serves(config: Any) -> bool:
    return not is_draft(config) and not _obstacles(config)


def replaces_builders(config: Any) -> bool:
    """An MTP layer and a pooled indexer run stock code, which needs the stock builders' metadata."""
    has_dcp = config.parallel_config.decode_context_parallel_size > 1
    runs_stock_code = config.speculative_config is not None or _pooled.is_active(config)
    return has_dcp and not runs_stock_code and serves(config)


def warn_if_left_to_stock(config: Any) -> None:
    if config.model_config is not None and not is_draft(config) and (obstacles := _obstacles(config)):
        logger.warning_once(
            "ascend-sfa leaves the stock attention in place, because it does not support %s.",
            " or ".join(obstacles),
        )


def _obstacles(config: Any) -> list[str]:
    """Names each setting that we cannot serve."""
    model_type = config.model_config.hf_text_config.model_type
    if model_type not in _MODEL_TYPES:
        return [f"model type {model_type!r}"]
    settings = _other_models(config) | _other_layouts(config) | _inexact_lengths(config)
    return [name for name, active in settings.items() if active] or _beyond_the_library(config)


def _other_models(config: Any) -> dict[str, bool]:
    """Sizes that differ from those of the model type's published models."""
    model = config.model_config.hf_text_config
    block_size = config.cache_config.block_size
    has_no_indexer = {"a model without an indexer": not getattr(model, "index_topk", None)}
    if model.model_type == _pooled.MODEL_TYPE:
        has_dcp = config.parallel_config.decode_context_parallel_size > 1
        is_too_large = _pooled.is_active(config) and _pooled.page_size(config) > _pooled.MAX_PAGE_SIZE
        return has_no_indexer | {
            f"DCP with blocks of more than {_pooled.MAX_PAGE_SIZE} tokens": is_too_large and has_dcp,
            "an index_kpool whose pages an NPU's attention does not take": is_too_large and not has_dcp,
        }
    return has_no_indexer | {
        "a pooled indexer (index_kpool) in this model type": _pooled.is_active(config),
        "a rope width of zero": not getattr(model, "qk_rope_head_dim", 0),
        f"--block-size {block_size}": block_size != BLOCK_SIZE,
    }


def _other_layouts(config: Any) -> dict[str, bool]:
    """Settings that change a cache or a step in a way that we do not follow."""
    ascend = get_ascend_config()
    cache = config.cache_config
    index_format = config.attention_config.indexer_kv_dtype
    return {
        "Ascend 950": device_config.is_950(),
        "Ascend 310P": device_config.is_310p(),
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype not in MAIN_FORMATS,
        f"--attention-config.indexer_kv_dtype {index_format}": index_format not in _INDEX_FORMATS,
        "HiSparse (hisparse_config)": config.attention_config.hisparse_config is not None,
        "sparse KV offload (sparse_kv_offload_config)": ascend.sparse_kv_offload_config.enabled,
        "KV layer parallelism (enable_kvpp)": ascend.kvpp_config.size > 1,
        "sleep mode (--enable-sleep-mode)": config.model_config.enable_sleep_mode,
        "elastic expert parallelism (--enable-elastic-ep)": config.parallel_config.enable_elastic_ep,
        "Xlite graphs (xlite_graph_config)": ascend.xlite_graph_config.enabled,
    }


def _inexact_lengths(config: Any) -> dict[str, bool]:
    """Settings with which the host may know a target step's lengths only as upper bounds.

    The device alone knows how many drafts were rejected. With MTP the runner copies that count back before
    each step; with the other methods it may not.
    """
    speculation = config.speculative_config
    if speculation is None:
        return {}
    is_mtp = speculation.method == "mtp"
    return {
        f"speculative method {speculation.method!r}": not is_mtp,
        "adaptive verification (enable_adaptive_verification)": speculation.enable_adaptive_verification,
        "MTP with pipeline parallelism": is_mtp and config.parallel_config.pipeline_parallel_size > 1,
    }


def _beyond_the_library(config: Any) -> list[str]:
    try:
        layer_config(config, scale=1.0)
    except (InvalidArgumentError, UnsupportedError) as error:
        return [f"these sizes ({error})"]
    return []
