"""Puts the metadata that the builders hand out on the device."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from .._native import Metadata
from .._types import GraphShape
from ._config import BLOCK_SIZE

_ALIGNMENT_WORDS = 8
_EVERY_STEP = ("dcp_seq_lens", "indexer_slot_mapping")
_PCP_PREFILL = ("kv_write_slots", "local_write_slots")
_TABLES = ("block_table", "indexer_block_table", "kv_gather_block_ids", "kv_gather_block_table")


class DeviceFields(NamedTuple):
    """The planner's counts, and those of its arrays that apply to the step."""

    num_decodes: int
    num_decode_tokens: int
    num_prefills: int
    arrays: dict[str, Any]


class Uploader:
    """Uploads what the runner's cache writes read, for a graph to the same addresses at every replay.

    The layer has block tables of its own. `with_tables` adds vllm-ascend's, which makes the metadata whole.
    """

    def __init__(self, device: Any, with_tables: bool) -> None:
        self._device = device
        self._with_tables = with_tables
        self._graph_buffers: dict[GraphShape, Any] = {}

    def upload(self, metadata: Metadata, graph: GraphShape | None) -> DeviceFields:
        names = _EVERY_STEP + (() if metadata.local_write_slots is None else _PCP_PREFILL)
        lists = _present(metadata, names)
        # A strided indexer cache is written by (page, row) and not by slot.
        lists["indexer_write_pages"] = np.stack(np.divmod(metadata.indexer_write_slots, BLOCK_SIZE), axis=-1)
        arrays = self._in_one_copy(lists, graph)
        if self._with_tables:
            arrays |= self._in_one_copy(_present(metadata, _TABLES), graph=None)
        return DeviceFields(metadata.num_decodes, metadata.num_decode_tokens, metadata.num_prefills, arrays)

    def _in_one_copy(self, arrays: dict[str, Any], graph: GraphShape | None) -> dict[str, Any]:
        sizes = (array.size + -array.size % _ALIGNMENT_WORDS for array in arrays.values())
        *offsets, size = accumulate(sizes, initial=0)
        words = np.zeros(size, np.int32)
        for offset, array in zip(offsets, arrays.values(), strict=True):
            words[offset : offset + array.size] = array.ravel()
        out = self._graph_buffer(graph, size) if graph else None
        uploaded = async_tensor_h2d(words, device=self._device, out=out)
        return {
            name: uploaded[offset : offset + array.size].view(array.shape)
            for offset, (name, array) in zip(offsets, arrays.items(), strict=True)
        }

    def _graph_buffer(self, graph: GraphShape, size: int) -> Any:
        if graph not in self._graph_buffers:
            # One graph runs at a time, so they can share. vLLM captures the largest first.
            shared = next((buffer for buffer in self._graph_buffers.values() if len(buffer) >= size), None)
            if shared is None:
                with torch.inference_mode(False):
                    shared = torch.empty(size, dtype=torch.int32, device=self._device)
            self._graph_buffers[graph] = shared
        return self._graph_buffers[graph][:size]


def _present(metadata: Metadata, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: array for name in names if (array := getattr(metadata, name)) is not None}
