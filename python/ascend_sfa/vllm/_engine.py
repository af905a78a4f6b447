"""One rank's planner and layer, which all of the model's attention layers share."""

from typing import Any

import torch.distributed as dist
from vllm.distributed import get_dcp_group, get_pcp_group, get_tp_group

from .._errors import Error
from .._native import AttentionShape, Batch, Layer, LayerConfig, Limits, Planner, Topology
from .._types import GraphShape
from ..distributed import TorchCommunicator
from . import _modes, _settings
from ._batch import planner_batch, runner_rows
from ._fields import DeviceFields, Uploader


def _communicator(topology: Topology, coordinators: dict[str, Any], rank: int) -> TorchCommunicator:
    groups = {axis: coordinator.device_group for axis, coordinator in coordinators.items()}
    ranks = topology.world_size
    if all(coordinator.world_size < ranks for coordinator in coordinators.values()):
        # With DCP = PCP and TP > 1, no group of vLLM's spans the pipeline stage. Its ranks are consecutive.
        first = dist.get_rank() - rank
        groups["stage"] = dist.new_group(list(range(first, first + ranks)), use_local_synchronization=True)
    return TorchCommunicator(topology, groups, rank=rank)


class Engine:
    """Plans once a step. Built as the weights load, so that vLLM's memory profile counts its buffers."""

    def __init__(self, config: Any, scale: float, device: Any) -> None:
        model, scheduler = config.model_config.hf_text_config, config.scheduler_config
        tp, pcp, dcp = get_tp_group(), get_pcp_group(), get_dcp_group()
        # Without DCP a PCP rank needs nothing of the others, and skips the hooks when it has no tokens. So
        # its TP group stands alone, and the rank's own rows, two for each prefill, are that group's requests.
        self._spans_pcp = pcp.world_size > 1 and dcp.world_size > 1
        rows_a_request = 2 if pcp.world_size > 1 and not self._spans_pcp else 1
        groups = {"tp": tp, "dcp": dcp} | ({"pcp": pcp} if self._spans_pcp else {})
        rank = tp.rank_in_group + (pcp.rank_in_group * tp.world_size if self._spans_pcp else 0)
        topology = Topology(
            block_size=_modes.BLOCK_SIZE, **{axis: g.world_size for axis, g in groups.items()}
        )

        limits = Limits(
            scheduler.max_num_batched_tokens,
            scheduler.max_num_seqs * rows_a_request,
            config.model_config.max_model_len,
            speculative_tokens=config.num_speculative_tokens,
        )
        shape = AttentionShape(
            heads=model.num_attention_heads,
            latent_dim=model.kv_lora_rank,
            rope_dim=model.qk_rope_head_dim,
            index_heads=model.index_n_heads,
            index_dim=model.index_head_dim,
            topk=model.index_topk,
            scale=scale,
        )
        options = _settings.routing() | {"kv_cache": _modes.CACHE_FORMATS[config.cache_config.cache_dtype]}
        layer_config = LayerConfig(
            topology, shape, config.model_config.dtype, limits, host_writes_cache=True, **options
        )
        communicator = _communicator(topology, groups, rank)
        self.planner = Planner(topology, limits, rank)
        self.layer = Layer(layer_config, rank, communicator, device=device)
        self.fields: DeviceFields | None = None
        """The step's metadata, while the runner calls the builders for a step that is planned here."""
        self._uploader = (
            Uploader(device, options["routes"] == "gather") if _modes.replaces_builders(config) else None
        )
        self._model_config = config.model_config
        self._captured: set[GraphShape] = set()
        self._reserve_workspace(topology, limits)

    def _reserve_workspace(self, topology: Topology, limits: Limits) -> None:
        """Loads the last full chunk of the longest prompt. vLLM's own profile run skips the attention."""
        length = limits.max_model_len
        chunk = min(limits.max_tokens, length)
        blocks = list(range(-(-length // topology.block_tokens)))
        self.planner.split(Batch([length - chunk], [chunk], [length], [blocks]))
        self.layer.load(self.planner)

    @staticmethod
    def of(config: Any, layer_names: Any = None) -> "Engine | None":
        """The engine of the named layers, or of any layer of the model."""
        layers = config.compilation_config.static_forward_context
        for name in layers if layer_names is None else layer_names:
            engine = getattr(getattr(layers[name], "impl", None), "sfa_engine", None)
            if isinstance(engine, Engine):
                return engine
        return None

    def graph_shape(self, batch: Any, capturing: bool) -> GraphShape:
        """The key of the full graph that `batch` is padded for."""
        context = self._model_config.max_model_len
        graph = GraphShape(batch.num_reqs_after_padding, batch.num_tokens_after_padding, context)
        if capturing:
            self._captured.add(graph)
        elif graph not in self._captured:
            # The graph that is about to replay would read this plan at another shape's offsets.
            raise Error(f"the runner replays a full graph of {graph}, which it did not capture")
        return graph

    def load(self, batch: Any, pcp_manager: Any, cache_group: int, graph: GraphShape | None) -> None:
        """Plans the step whose share on this rank is `batch`, and hands the plan to the layer."""
        # Without PCP the runner cuts a piecewise graph's padding off before the attention.
        padded_tokens = batch.num_tokens_after_padding if pcp_manager and not graph else None
        padding = {"graph": graph, "padded_tokens": padded_tokens}
        if self._spans_pcp and not batch.is_dummy:
            requests = pcp_manager.global_batch
            rows = runner_rows(requests, pcp_manager.sfa_segments_by_rank)
            self.planner.use_rows(planner_batch(requests, cache_group, **padding), rows)
        else:
            self.planner.split(planner_batch(batch, cache_group, **padding))
        self.layer.load(self.planner)
        if self._uploader is not None:
            self.fields = self._uploader.upload(self.planner.metadata(), graph)
