"""`ASCEND_SFA_INDEXER_SHARDS=0`: each DCP rank keeps only its own tokens' index keys.

The layout is vllm-ascend's for Kimi, in which the indexer's cache has the main cache's pages and slots. An
MTP layer runs the stock selection, so its cache stays whole on each rank.
"""

from dataclasses import replace
from typing import Any

from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.utils import should_reuse_topk

from . import _pooled, _settings
from ._log import logger


def _selecting_layers(config: Any) -> list[int]:
    model = config.model_config.hf_text_config
    return [layer for layer in range(model.num_hidden_layers) if not should_reuse_topk(model, layer)]


def _obstacles(config: Any) -> list[str]:
    ascend = get_ascend_config()
    caches = (f"model.layers.{layer}.self_attn.indexer.k_cache" for layer in _selecting_layers(config))
    has_plain_layers = ascend.enable_sparse_li_c8 and not all(map(ascend.is_sparse_li_c8_layer, caches))
    settings = {
        "DCP = 1": config.parallel_config.decode_context_parallel_size == 1,
        # The connectors and the stock selection both read the cache as if it were whole.
        "a KV connector": config.kv_transfer_config is not None,
        "ASCEND_SFA_VERIFY": _settings.read().verified_steps > 0,
        "an indexer cache that is int8 in only some layers": has_plain_layers,
    }
    return [name for name, active in settings.items() if active]


def is_active(config: Any) -> bool:
    return _settings.read().shards_indexer and not _pooled.is_active(config) and not _obstacles(config)


def shard(indexer_cache: Any) -> None:
    """Changes one layer's cache, which vLLM has yet to allocate."""
    indexer_cache.cache_spec = replace(indexer_cache.cache_spec, sfa_dcp_replicated_indexer_size=1)


def announce(config: Any) -> None:
    if not _settings.read().shards_indexer:
        return
    if _pooled.is_active(config):
        logger.info_once(
            "ascend-sfa ignores ASCEND_SFA_INDEXER_SHARDS for this model. Its indexer is vllm-ascend's, "
            "which always shards the cache over DCP."
        )
        return
    if obstacles := _obstacles(config):
        logger.warning_once("ascend-sfa does not shard the indexer cache with %s.", " or ".join(obstacles))
        return
    cost = "Ranks exchange their best keys in each layer that selects."
    if not get_ascend_config().enable_sparse_li_c8:
        cost = (
            "On an NPU only the int8 indexer gives exact scores, so each layer that selects gathers "
            "the index keys of every request, in decodes too."
        )
    logger.info_once(
        "ascend-sfa shards the indexer cache over DCP, so the same memory holds %.1f times the tokens. %s",
        _capacity_gain(config),
        cost,
    )


def _capacity_gain(config: Any) -> float:
    model = config.model_config.hf_text_config
    value_bytes = config.model_config.dtype.itemsize
    main_row = (model.kv_lora_rank + model.qk_rope_head_dim) * value_bytes
    if config.cache_config.cache_dtype == "int8":
        main_row = model.kv_lora_rank + model.kv_lora_rank // 128 * 4 + model.qk_rope_head_dim * value_bytes
    index_row = model.index_head_dim * value_bytes
    if get_ascend_config().enable_sparse_li_c8:
        index_row = model.index_head_dim + 2

    # The bytes of one token, summed over the DCP ranks.
    dcp = config.parallel_config.decode_context_parallel_size
    unchanged = model.num_hidden_layers * main_row
    if config.speculative_config is not None:
        unchanged += main_row + dcp * index_row
    index_bytes = len(_selecting_layers(config)) * index_row
    return float((unchanged + dcp * index_bytes) / (unchanged + index_bytes))
