"""vLLM's configuration in the library's terms."""

from typing import Any

from vllm import envs
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.device import device_config

from .._native import AttentionShape, LayerConfig, Limits, Topology
from . import _pooled, _settings, _shards

BLOCK_SIZE = 128
MAIN_FORMATS: dict[str, Any] = {"auto": "auto", "bfloat16": "auto", "float16": "auto", "int8": "int8"}


def spans_pcp(config: Any) -> bool:
    """Whether one plan covers all PCP ranks.

    Without DCP a PCP rank needs nothing of the others, and skips the attention when it has no tokens. So its
    TP group stands alone, and the rank's own rows, two for each prefill, are that group's requests.
    """
    parallel = config.parallel_config
    return bool(parallel.prefill_context_parallel_size > 1 and parallel.decode_context_parallel_size > 1)


def layer_options() -> dict[str, Any]:
    """The options of our variables, completed by what vLLM knows."""
    options = _settings.read().layer_options
    options["batch_invariant"] |= bool(envs.VLLM_BATCH_INVARIANT)
    options["hardware"] = options["hardware"] or device_config.get_ascend_device_type().name.lower()
    return options


def layer_config(config: Any, scale: float, **options: Any) -> LayerConfig:
    parallel = config.parallel_config
    pcp = parallel.prefill_context_parallel_size
    topology = Topology(
        tp=parallel.tensor_parallel_size,
        pcp=pcp if spans_pcp(config) else 1,
        dcp=parallel.decode_context_parallel_size,
        block_size=_pooled.page_size(config) if _pooled.is_active(config) else BLOCK_SIZE,
        indexer_shards=parallel.decode_context_parallel_size if _shards.is_active(config) else 1,
    )
    rows_a_request = 2 if pcp > topology.pcp else 1
    limits = Limits(
        config.scheduler_config.max_num_batched_tokens,
        config.scheduler_config.max_num_seqs * rows_a_request,
        config.model_config.max_model_len,
        speculative_tokens=config.num_speculative_tokens,
    )
    model = config.model_config.hf_text_config
    shape = AttentionShape(
        heads=model.num_attention_heads,
        latent_dim=model.kv_lora_rank,
        rope_dim=model.qk_rope_head_dim,
        index_heads=model.index_n_heads,
        index_dim=model.index_head_dim,
        topk=model.index_topk,
        index_pool=model.index_kpool if _pooled.is_active(config) else 1,
        scale=scale,
    )
    reads_int8_keys = get_ascend_config().enable_sparse_li_c8 and not _pooled.is_active(config)
    return LayerConfig(
        topology,
        shape,
        config.model_config.dtype,
        limits,
        kv_cache=MAIN_FORMATS[config.cache_config.cache_dtype],
        index_cache="int8" if reads_int8_keys else "auto",
        host_writes_cache=True,
        # vLLM gives all ranks the same batch.
        check_steps=False,
        **options,
    )
