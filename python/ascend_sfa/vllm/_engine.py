"""One rank's planner and layer, which all of the target model's attention layers share."""

from dataclasses import dataclass
from typing import Any

import torch

from .._errors import Error
from .._native import Layer, Planner
from .._types import GraphShape
from . import _config, _modes, _pooled, _settings
from ._batch import longest_request, planner_batch, runner_rows
from ._communicator import RunnerCommunicator
from ._fields import DeviceFields, Uploader
from ._log import logger
from ._verify import StepCheck, Verifier


@dataclass
class Step:
    """The step that the layer holds. Its metadata refers to this object, and no other step's does."""

    fields: DeviceFields | None = None
    """What our builders hand out, if they build this step's metadata."""
    check: StepCheck | None = None
    """Set if the stock core runs beside ours."""


class Engine:
    """Plans once a step. Built as the weights load, so that vLLM's memory profile counts its buffers."""

    def __init__(self, config: Any, scale: float, device: Any) -> None:
        options = _config.layer_options()
        layer_config = _config.layer_config(config, scale, **options)
        self.topology = layer_config.topology
        self.runner_selects = _pooled.is_active(config)
        self.communicator = RunnerCommunicator(self.topology, device, tp_on_dcp_group=self.runner_selects)
        rank = self.communicator.rank
        self.planner = Planner(self.topology, layer_config.limits, rank)
        self.layer = Layer(layer_config, rank, self.communicator, device=device)
        self.layer_names: list[str] = []
        """The attention layers of this pipeline stage, in the order in which they run."""
        self.step = Step()
        self._config = config
        self._spans_pcp = _config.spans_pcp(config)
        self._verifier = Verifier(_settings.read().verified_steps)
        self._uploader = None
        if _modes.replaces_builders(config):
            self._uploader = Uploader(device, with_tables=options["routes"] == "gather")
        self._captured: set[GraphShape] = set()
        # vLLM's profile run skips the attention, and so would not see memory that the layer took later.
        reserved = self.layer.reserve()
        if self.runner_selects:
            shape = (config.scheduler_config.max_num_batched_tokens, 1, layer_config.shape.topk_columns)
            self._dense_topk = torch.empty(shape, dtype=torch.int32, device=device)
            reserved += self._dense_topk.nbytes
        logger.info_once("ascend-sfa has reserved %.1f MiB on %s.", reserved / 2**20, self.layer.backend)

    @staticmethod
    def of(config: Any) -> "Engine | None":
        """The engine that the model's layers have made, if any."""
        for layer in config.compilation_config.static_forward_context.values():
            engine = getattr(getattr(layer, "impl", None), "sfa_engine", None)
            if isinstance(engine, Engine):
                return engine
        return None

    def dense_topk(self, topk: Any) -> Any:
        """The runner's selection has gaps between its rows. The layer would copy it to unreserved memory."""
        dense = self._dense_topk[: len(topk)]
        return dense.copy_(topk[..., : dense.shape[-1]])

    def graph_shape(self, batch: Any, capturing: bool) -> GraphShape:
        """The key of the full graph that `batch` is padded for."""
        context = self._config.model_config.max_model_len
        graph = GraphShape(batch.num_reqs_after_padding, batch.num_tokens_after_padding, context)
        if capturing:
            self._captured.add(graph)
        elif graph not in self._captured:
            # The graph that is about to replay would read this plan at another shape's offsets.
            raise Error(f"the runner replays a full graph of {graph}, which it did not capture")
        return graph

    def load(
        self,
        batch: Any,
        pcp_manager: Any,
        cache_group: int,
        graph: GraphShape | None,
        padded_tokens: int | None,
    ) -> Step:
        """Plans the step whose share on this rank is `batch`, and hands the plan to the layer."""
        self._check_interleave()
        step = self.step = Step(check=None if graph else self._verifier.next_step(batch))
        if not graph and not batch.num_tokens:
            return step
        requests, rows = batch, None
        if self._spans_pcp and not batch.is_dummy:
            requests = pcp_manager.global_batch
            rows = runner_rows(requests, pcp_manager.sfa_segments_by_rank)

        def plan(shape: GraphShape | None) -> None:
            planned = planner_batch(
                requests, cache_group, self.topology, graph=shape, padded_tokens=padded_tokens
            )
            if rows is None:
                self.planner.split(planned)
            else:
                self.planner.use_rows(planned, rows)

        plan(graph)
        self.layer.load(self.planner)
        # The stock core reads more than our builders give, so a verified step is left to the stock ones.
        if self._uploader is not None and step.check is None:
            if graph:
                # The planner makes block tables as wide as the shape's context, and no graph reads these.
                plan(graph._replace(context=longest_request(requests)))
            step.fields = self._uploader.upload(self.planner.metadata(), graph)
        return step

    def _check_interleave(self) -> None:
        """vLLM settles it only after the weights have loaded, and so after the layer was built."""
        interleave = self._config.parallel_config.cp_kv_cache_interleave_size
        if self.topology.dcp > 1 and interleave != self.topology.interleave:
            raise Error(
                f"vLLM changed the DCP interleave from {self.topology.interleave} to {interleave} after the "
                f"weights had loaded. Set --block-size {interleave}, or unset {_settings.SWITCH}."
            )
