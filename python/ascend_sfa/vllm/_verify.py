"""`ASCEND_SFA_VERIFY`: runs the stock core beside ours, on the same inputs."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import get_pcp_group, get_tp_group
from vllm_ascend.attention.indexer import INDEXER_K_CACHE_SLOT, INDEXER_SCALE_CACHE_SLOT
from vllm_ascend.device.device_op import DeviceOperator

from .._errors import Error, InvalidArgumentError
from ._compare import IndexerInputs, Mismatch, compare_outputs, compare_selections
from ._log import logger


@dataclass
class _Findings:
    """One rank's results for the layers of a step so far."""

    common_keys: int = 0
    selected_keys: int = 0
    largest_error: float = 0.0
    milliseconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    mismatch: str | None = None


def _from_all_ranks(value: Any) -> list[Any]:
    """The values of the whole pipeline stage."""
    values = [value]
    for group in get_tp_group(), get_pcp_group():
        if group.world_size > 1:
            parts: list[Any] = [None] * group.world_size
            dist.all_gather_object(parts, values, group=group.cpu_group)
            values = [value for part in parts for value in part]
    return values


class Verifier:
    """Picks the first eager steps that hold a user's requests."""

    def __init__(self, steps: int) -> None:
        if len(counts := set(_from_all_ranks(steps))) > 1:
            raise InvalidArgumentError(
                f"ASCEND_SFA_VERIFY: must be the same on all ranks, got {sorted(counts)}"
            )
        self._steps = steps
        self._done = 0

    def next_step(self, batch: Any) -> "StepCheck | None":
        if self._done == self._steps or batch.is_dummy:
            return None
        # vLLM warms up with made-up requests, under names of this form.
        if batch.req_ids[0].startswith("_") and "warmup" in batch.req_ids[0]:
            return None
        self._done += 1
        return StepCheck(f"step {self._done} of {self._steps}", batch)


class StepCheck:
    """Times both cores in each layer, and compares their results when the layer has ended."""

    def __init__(self, title: str, batch: Any) -> None:
        self._title = title
        self._request_ids = batch.req_ids
        row_lengths = torch.tensor(batch.num_scheduled_tokens[: batch.num_reqs]).long()
        self._token_rows = torch.arange(batch.num_reqs).repeat_interleave(row_lengths)
        self._findings = _Findings()
        self._selections: tuple[Any, Any, Callable[[Any], IndexerInputs]] | None = None
        self._outputs: tuple[Any, Any] | None = None

    def timed(self, name: str, work: Callable[[], Any]) -> Any:
        torch.npu.synchronize()
        start = time.perf_counter()
        result = work()
        torch.npu.synchronize()
        self._findings.milliseconds[name] += (time.perf_counter() - start) * 1e3
        return result

    def select(
        self, ours: Callable[[], Any], q: Any, weights: Any, indexer: Any, metadata: Any, q_scale: Any
    ) -> Any:
        """Returns our selection. The later arguments are those of a `topk_selector`."""
        shape = (len(weights), indexer.n_head, indexer.head_dim)
        cache = indexer.k_cache.kv_cache

        def stock() -> Any:
            return DeviceOperator.indexer_select_post_process(
                q,
                q_scale,
                shape,
                weights,
                cache,
                INDEXER_K_CACHE_SLOT,
                INDEXER_SCALE_CACHE_SLOT,
                metadata,
                metadata.actual_seq_lengths_query,
                metadata.actual_seq_lengths_key,
                indexer.enable_sparse_li_c8,
                indexer.enable_sparse_li_c4,
                indexer.use_torch_npu_lightning_indexer,
                topk=indexer.topk_tokens,
            )

        def inputs(positions: Any) -> IndexerInputs:
            scales = None if q_scale is None else q_scale.view(shape[:2])
            table = metadata.block_table
            return IndexerInputs(q.view(shape), scales, weights, cache, table, self._token_rows, positions)

        topk = self.timed("select", ours)
        self._selections = topk, self.timed("stock_select", stock), inputs
        return topk

    def attend(self, ours: Callable[[], Any], stock: Callable[[], Any]) -> Any:
        """Returns our output. Both cores attend to our selection, so a tie cannot blur the comparison."""
        out = self.timed("attend", ours)
        self._outputs = out, self.timed("stock_attend", stock)
        return out

    def finish_layer(self, layer_name: str, attn_metadata: Any, is_last: bool) -> None:
        """Raises on all ranks together, since a rank that went on would wait for the one that stopped."""
        positions = attn_metadata.positions[: len(self._token_rows)].cpu()
        if mismatch := self._compare(positions):
            request = self._request_ids[int(self._token_rows[mismatch.token])]
            self._findings.mismatch = (
                f"ascend-sfa differs from the stock core in layer {layer_name}, request {request}, "
                f"position {int(positions[mismatch.token])}, on rank {dist.get_rank()}: "
                f"{mismatch.description}"
            )
        ranks = _from_all_ranks(self._findings)
        for findings in ranks:
            if findings.mismatch:
                # vLLM passes on the exception of one rank only, which may be in another pipeline stage.
                logger.error(findings.mismatch)
                raise Error(findings.mismatch)
        if is_last and get_tp_group().is_first_rank and get_pcp_group().is_first_rank:
            self._log(ranks)

    def _compare(self, positions: Any) -> Mismatch | None:
        selections, self._selections = self._selections, None
        outputs, self._outputs = self._outputs, None
        findings, mismatch = self._findings, None
        if selections:
            ours, stock, inputs = selections
            common, selected, mismatch = compare_selections(ours, stock, inputs(positions))
            findings.common_keys += common
            findings.selected_keys += selected
        if outputs and not mismatch:
            error, mismatch = compare_outputs(*(out[: len(positions)] for out in outputs))
            findings.largest_error = max(findings.largest_error, error)
        return mismatch

    def _log(self, ranks: list[_Findings]) -> None:
        def slowest(name: str) -> float:
            return max(findings.milliseconds[name] for findings in ranks)

        # A pipeline stage may have no indexer of its own, and a pooled indexer is always the runner's.
        overlap = "no selection to compare"
        if selected := sum(findings.selected_keys for findings in ranks):
            overlap = f"top-k overlap {sum(findings.common_keys for findings in ranks) / selected:.2%}"
        logger.info(
            "ascend-sfa verified %s: %s, largest error %.1e; "
            "ours %.2f ms (select %.2f, attend %.2f), stock %.2f ms (select %.2f, attend %.2f).",
            self._title,
            overlap,
            max(findings.largest_error for findings in ranks),
            slowest("select") + slowest("attend"),
            slowest("select"),
            slowest("attend"),
            slowest("stock_select") + slowest("stock_attend"),
            slowest("stock_select"),
            slowest("stock_attend"),
        )
