"""Every place where the plugin patches vllm-ascend's attention and runner."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from vllm.config import CUDAGraphMode, get_current_vllm_config, get_current_vllm_config_or_none
from vllm_ascend.attention.context_parallel import sfa_cp
from vllm_ascend.attention.indexer import AscendSFAIndexerBackend, AscendSFAIndexerMetadataBuilder
from vllm_ascend.attention.sfa_v1 import AscendSFABackend, AscendSFAImpl
from vllm_ascend.attention.utils import has_requests_to_run_as_prefill
from vllm_ascend.worker.v2.block_table import AscendBlockTables
from vllm_ascend.worker.v2.model_states.default import AscendModelState
from vllm_ascend.worker.v2.model_states.mamba_hybrid import AscendMambaHybridModelState
from vllm_ascend.worker.v2.pcp_manager import AscendPCPManager

from .._errors import UnsupportedError
from .._native import __version__
from . import _config, _modes, _pooled, _shards, pool
from ._attention import DcpImpl, Impl
from ._batch import HostBlockTables
from ._builders import DcpBuilder, IndexerBuilder, PcpDcpBuilder
from ._engine import Engine
from ._log import logger
from ._stats import CALLS

_IMPLS = {AscendSFAImpl: Impl, sfa_cp.AscendSFADCPImpl: DcpImpl}
_BUILDERS = {
    sfa_cp.AscendSFADCPMetadataBuilder: DcpBuilder,
    sfa_cp.AscendSFAPCPDCPMetadataBuilder: PcpDcpBuilder,
    AscendSFAIndexerMetadataBuilder: IndexerBuilder,
}


@cache
def install() -> None:
    _wrap(AscendSFABackend, "get_impl_cls", _choose_impl, static=True)
    _wrap(AscendSFABackend, "get_builder_cls", _choose_builder, static=True)
    _wrap(AscendSFAIndexerBackend, "get_builder_cls", _choose_builder, static=True)
    _wrap(AscendBlockTables, "append_block_ids", _append_block_ids)
    _wrap(AscendPCPManager, "_build_batch_layout", _build_batch_layout)
    _wrap(AscendModelState, "prepare_attn", _prepare_attn)
    _wrap(AscendMambaHybridModelState, "prepare_attn", _prepare_attn)
    if get_current_vllm_config().kv_transfer_config is not None:
        pool.install()


def _wrap(owner: type, name: str, hook: Callable[..., Any], static: bool = False) -> None:
    """Routes a method through `hook`, which gets the stock method as its first argument."""
    stock = getattr(owner, name)

    @wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(stock, *args, **kwargs)

    setattr(owner, name, staticmethod(wrapper) if static else wrapper)


def _choose_impl(stock: Callable[[], type]) -> type:
    impl, config = stock(), get_current_vllm_config()
    _count_calls_of(impl)
    if not _modes.serves(config):
        _modes.warn_if_left_to_stock(config)
        return impl
    logger.info_once(_summary(config))
    _shards.announce(config)
    return _IMPLS[impl]


@cache
def _count_calls_of(impl: type) -> None:
    def count(stock: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not _modes.is_draft_layer(layer):
            # The stock attention always follows the stock selection, unless the layer shares one.
            CALLS["stock_select"] += not layer.skip_topk
            CALLS["stock_attend"] += 1
        return stock(layer, *args, **kwargs)

    _wrap(impl, "_execute_sparse_flash_attention_process", count)


def _summary(config: Any) -> str:
    is_pooled = _pooled.is_active(config)
    replaced = "the attention" if is_pooled else "selection and attention"
    if _modes.replaces_builders(config):
        replaced = f"the metadata builders, {replaced}"
    options = ", ".join(f"{name}={value}" for name, value in _config.layer_options().items())
    summary = f"ascend-sfa {__version__} replaces {replaced} ({options})."
    if is_pooled:
        summary += " This model's pooled indexer stays stock."
    if config.speculative_config is not None:
        summary += (
            " Draft steps have only upper bounds on the host, so the builders and MTP layers stay stock."
        )
    return summary


def _choose_builder(stock: Callable[[], type]) -> type:
    builder, config = stock(), get_current_vllm_config_or_none()
    if config is None or not _modes.serves(config):
        return builder
    # Beside an MTP layer the indexer's builder runs the stock code, but must still know of a sharded cache.
    shards_indexer = builder is AscendSFAIndexerMetadataBuilder and _shards.is_active(config)
    return _BUILDERS.get(builder, builder) if shards_indexer or _modes.replaces_builders(config) else builder


def _append_block_ids(
    stock: Callable[..., None], tables: Any, req_index: int, new_block_ids: Any, overwrite: bool
) -> None:
    stock(tables, req_index, new_block_ids, overwrite)
    HostBlockTables.record(tables, req_index, new_block_ids)


def _build_batch_layout(stock: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    """The manager computes every rank's rows, but keeps only its own."""
    manager.sfa_segments_by_rank, tokens_by_rank = stock(manager, *args, **kwargs)
    return manager.sfa_segments_by_rank, tokens_by_rank


def _prepare_attn(
    stock: Callable[..., Any],
    state: Any,
    input_batch: Any,
    cudagraph_mode: Any,
    block_tables: Any,
    slot_mappings: Any,
    attn_groups: Any,
    kv_cache_config: Any,
    for_capture: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Plans a target step, then lets the runner call the builders. This runs before each graph replay too."""
    arguments = (input_batch, cudagraph_mode, block_tables, slot_mappings, attn_groups, kv_cache_config)
    engine = Engine.of(state.vllm_config)
    cache_group = None if engine is None else _cache_group(engine, attn_groups)
    if engine is None or cache_group is None:
        return stock(state, *arguments, for_capture, *args, **kwargs)

    graph = padded_tokens = None
    if for_capture or cudagraph_mode == CUDAGraphMode.FULL:
        graph = engine.graph_shape(input_batch, for_capture)
    elif engine.runner_selects:
        padded_tokens = _trimmed_padding(input_batch, state.pcp_manager)
    else:
        padded_tokens = _eager_padding(input_batch, cudagraph_mode, has_pcp=state.pcp_manager is not None)
    step = engine.load(input_batch, state.pcp_manager, cache_group, graph, padded_tokens)
    metadata = stock(state, *arguments, for_capture, *args, **kwargs)
    for name in engine.layer_names:
        metadata[name].sfa_step = step
    return metadata


def _cache_group(engine: Engine, attn_groups: Any) -> int | None:
    """The cache group whose block ids our layers use, or None if these are a draft's groups.

    It has several attention groups if the layers differ, as those that share a top-k do.
    """
    ours = set(engine.layer_names)
    groups = [group for groups in attn_groups for group in groups if not ours.isdisjoint(group.layer_names)]
    ids = {group.kv_cache_group_id for group in groups}
    if len(ids) > 1:
        raise UnsupportedError("ascend-sfa needs all attention layers in one KV cache group")
    return ids.pop() if ids else None


def _eager_padding(batch: Any, cudagraph_mode: Any, has_pcp: bool) -> int | None:
    """How many tokens the attention gets outside a full graph, if that includes padding.

    A dummy batch, as in a warm-up or on an idle data-parallel rank, is nothing but padding.
    """
    if has_pcp or (batch.is_dummy and cudagraph_mode == CUDAGraphMode.PIECEWISE):
        return int(batch.num_tokens_after_padding)
    return int(batch.num_tokens) if batch.is_dummy else None


def _trimmed_padding(batch: Any, pcp_manager: Any) -> int | None:
    """The same for a layer without a rope part, which drops its padding unless PCP ranks exchange tokens."""
    if batch.is_dummy:
        return int(batch.num_tokens)
    exchanges = pcp_manager is not None and (
        pcp_manager.shard_decode_requests or has_requests_to_run_as_prefill(pcp_manager.global_batch)
    )
    return int(batch.num_tokens_after_padding) if exchanges else None
