"""Translates the runner's step into the planner's input, from host state alone."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from vllm.utils.math_utils import cdiv

from .._native import Batch, Topology

_Ints = NDArray[np.int32]


class HostBlockTables:
    """A copy of the runner's block ids. It keeps them only on the device, where a read would stall."""

    current: ClassVar["HostBlockTables | None"] = None
    """The copy of the tables that were written last. A worker has one set at a time."""

    def __init__(self, tables: Any) -> None:
        self.ids = [np.zeros(table.gpu.shape, np.int32) for table in tables.block_tables]
        self.counts: _Ints = tables.num_blocks.np
        self.block_sizes: list[int] = tables.block_sizes
        self._pages: _Ints | None = None
        self._slots_with_stale_pages: set[int] = set()

    @classmethod
    def record(cls, tables: Any, slot: int, new_block_ids: Sequence[Sequence[int]]) -> None:
        """Follows an `append_block_ids` that has just put these ids at the end of a request's row."""
        if cls.current is None or cls.current.counts is not tables.num_blocks.np:
            cls.current = cls(tables)
        for ids, counts, new in zip(cls.current.ids, cls.current.counts, new_block_ids, strict=True):
            end = counts[slot]
            ids[slot, end - len(new) : end] = 0 if tables.redirect_writes_to_null_block else new
        cls.current._slots_with_stale_pages.add(slot)

    def pages(self, cache_group: int, pages_a_block: int) -> _Ints:
        """The table of our layers' group, with each block as the ids of its pages."""
        ids = self.ids[cache_group]
        if self._pages is None:
            self._pages = np.zeros((*ids.shape, pages_a_block), np.int32)
        for slot in self._slots_with_stale_pages:
            blocks = ids[slot, : self.counts[cache_group, slot], None]
            self._pages[slot, : len(blocks)] = blocks * pages_a_block + np.arange(pages_a_block)
        self._slots_with_stale_pages.clear()
        return self._pages.reshape(len(ids), -1)


def _is_empty(requests: Any) -> bool:
    """A dummy batch owns no blocks, and a PCP rank without tokens holds one placeholder row."""
    return bool(requests.is_dummy or requests.num_tokens == 0)


def longest_request(requests: Any) -> int:
    """The most tokens that a request has after the step, and at least 1."""
    if _is_empty(requests):
        return 1
    count = requests.num_reqs
    return int((requests.num_computed_tokens_np[:count] + requests.num_scheduled_tokens[:count]).max())


def planner_batch(requests: Any, cache_group: int, topology: Topology, **padding: Any) -> Batch:
    """The real rows of the runner's input batch `requests`, with `Batch`'s own arguments for `padding`."""
    if _is_empty(requests):
        return Batch([], [], [], [], **padding)
    tables, count = HostBlockTables.current, requests.num_reqs
    assert tables is not None, "the runner scheduled a request without giving it blocks"
    slots = requests.idx_mapping_np[:count]
    prompt_lens = requests.prefill_len_np[:count]
    if requests.prefill_runs_as_decode_np is not None:
        # The runner takes a prompt's last token for a decode, even with drafts after it, as on a decode node.
        prompt_lens = np.where(requests.prefill_runs_as_decode_np[:count], 0, prompt_lens)
    computed = requests.num_computed_tokens_np[:count]
    scheduled = requests.num_scheduled_tokens[:count]
    table = tables.ids[cache_group]
    widths = tables.counts[cache_group, slots]
    if (pages_a_block := tables.block_sizes[cache_group] // topology.block_size) > 1:
        table = tables.pages(cache_group, pages_a_block)
        # The last block's later pages may lie past max_model_len, which the planner refuses.
        widths = np.minimum(widths * pages_a_block, cdiv(computed + scheduled, topology.block_tokens))
    return Batch(computed, scheduled, prompt_lens, table, widths, table_rows=slots, **padding)


def runner_rows(requests: Any, segments_by_rank: Sequence[Sequence[Any]]) -> list[_Ints]:
    """The PCP manager's split of the unsplit batch `requests`: each rank's (request, start_pos, len)."""
    count = requests.num_reqs
    token_to_position = requests.num_computed_tokens_np[:count] - requests.query_start_loc_np[:count]
    ranks = []
    for segments in segments_by_rank:
        rows = np.empty((len(segments), 3), np.int32)
        rows[:, 0] = [segment.global_batch_req_idx for segment in segments]
        rows[:, 1] = [segment.global_batch_slice.start for segment in segments]
        rows[:, 2] = [segment.global_batch_slice.stop for segment in segments]
        rows[:, 2] -= rows[:, 1]
        rows[:, 1] += token_to_position[rows[:, 0]]
        ranks.append(rows)
    return ranks
