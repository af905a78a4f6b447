"""Every place where the plugin patches vllm-ascend's attention and runner."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from vllm.config import CUDAGraphMode, get_current_vllm_config, get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm_ascend.attention.context_parallel import sfa_cp
from vllm_ascend.attention.indexer import AscendSFAIndexerBackend, AscendSFAIndexerMetadataBuilder
from vllm_ascend.attention.sfa_v1 import AscendSFABackend, AscendSFAImpl
from vllm_ascend.worker.v2.block_table import AscendBlockTables
from vllm_ascend.worker.v2.model_states.default import AscendModelState
from vllm_ascend.worker.v2.pcp_manager import AscendPCPManager

from .._native import __version__
from . import _modes, _settings, pool
from ._attention import AttendingImpl, SelectingImpl
from ._batch import HostBlockTables
from ._builders import DcpBuilder, IndexerBuilder, PcpDcpBuilder
from ._engine import Engine

# vLLM's handlers serve only the loggers under its own name.
logger = init_logger("vllm.ascend_sfa")

_IMPLS = {AscendSFAImpl: SelectingImpl, sfa_cp.AscendSFADCPImpl: AttendingImpl}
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
    config = get_current_vllm_config()
    if config.model_config.hf_text_config.model_type == _modes.MTP_MODEL_TYPE:
        return stock()
    _modes.check_supported(config)
    if mode := _modes.inexact_lengths(config):
        logger.warning_once(
            "ascend-sfa leaves the stock builders and attention in place: with %s, "
            "the host may know sequence lengths only as upper bounds.",
            mode,
        )
        return stock()
    logger.info_once(_summary(config))
    return _IMPLS[stock()]


def _summary(config: Any) -> str:
    replaced = "selection"
    if config.parallel_config.decode_context_parallel_size > 1:
        replaced += " and attention"
    if _modes.replaces_builders(config):
        replaced = f"the metadata builders, {replaced}"
    routing = ", ".join(f"{name}={value}" for name, value in _settings.routing().items())
    summary = f"ascend-sfa {__version__} replaces {replaced} ({routing})."
    if config.speculative_config is not None:
        summary += (
            " Draft steps have only upper bounds on the host, so the builders and MTP layers stay stock."
        )
    return summary


def _choose_builder(stock: Callable[[], type]) -> type:
    builder, config = stock(), get_current_vllm_config_or_none()
    return _BUILDERS.get(builder, builder) if config and _modes.replaces_builders(config) else builder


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
    engine, group = _target_group(state.vllm_config, attn_groups)
    in_graph = for_capture or cudagraph_mode == CUDAGraphMode.FULL
    # A warm-up or an idle rank has no requests to plan. A graph, though, always runs what it captured.
    if engine is None or (input_batch.is_dummy and not in_graph):
        return stock(state, *arguments, for_capture, *args, **kwargs)

    graph = engine.graph_shape(input_batch, for_capture) if in_graph else None
    try:
        if in_graph or input_batch.num_tokens:
            engine.load(input_batch, state.pcp_manager, group.kv_cache_group_id, graph)
        metadata = stock(state, *arguments, for_capture, *args, **kwargs)
    finally:
        engine.fields = None
    for name in group.layer_names:
        metadata[name].sfa_planned = True
    return metadata


def _target_group(config: Any, attn_groups: Any) -> tuple[Engine | None, Any]:
    """The group of the layers that run our core, with their engine. A draft's own groups hold none."""
    for groups in attn_groups:
        for group in groups:
            if engine := Engine.of(config, group.layer_names):
                return engine, group
    return None, None
