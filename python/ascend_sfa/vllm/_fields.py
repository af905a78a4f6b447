"""Puts the metadata that the builders hand out on the device, in one copy a step."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from .._native import Metadata
from .._types import GraphShape
from ._modes import BLOCK_SIZE

_ALIGNMENT_WORDS = 8
_EVERY_STEP = ("block_table", "indexer_block_table", "dcp_seq_lens", "indexer_slot_mapping")
_PCP_PREFILL = ("kv_write_slots", "local_write_slots")
_HISTORY_GATHER = ("kv_gather_block_ids", "kv_gather_block_table")


class DeviceFields(NamedTuple):
    """The planner's counts, and those of its arrays that apply to the step."""

    num_decodes: int
    num_decode_tokens: int
    num_prefills: int
    arrays: dict[str, Any]


class Uploader:
    """Gives each graph the same addresses at its capture and at every replay."""

    def __init__(self, device: Any, gathers_all_history: bool) -> None:
        self._device = device
        # On any other route the gather's fields would describe what does not happen.
        self._names = _EVERY_STEP + (_HISTORY_GATHER if gathers_all_history else ())
        self._graph_buffers: dict[GraphShape, Any] = {}

    def upload(self, metadata: Metadata, graph: GraphShape | None) -> DeviceFields:
        names = self._names + (() if metadata.local_write_slots is None else _PCP_PREFILL)
        arrays = {name: array for name in names if (array := getattr(metadata, name)) is not None}
        # A strided indexer cache is written by (page, row) and not by slot.
        slots = metadata.indexer_write_slots
        arrays["indexer_write_pages"] = np.stack([slots // BLOCK_SIZE, slots & (BLOCK_SIZE - 1)], axis=-1)

        sizes = (array.size + -array.size % _ALIGNMENT_WORDS for array in arrays.values())
        *offsets, size = accumulate(sizes, initial=0)
        words = np.zeros(size, np.int32)
        for offset, array in zip(offsets, arrays.values(), strict=True):
            words[offset : offset + array.size] = array.ravel()
        out = self._graph_buffer(graph, size) if graph else None
        uploaded = async_tensor_h2d(words, device=self._device, out=out)
        views = {
            name: uploaded[offset : offset + array.size].view(array.shape)
            for offset, (name, array) in zip(offsets, arrays.items(), strict=True)
        }
        return DeviceFields(metadata.num_decodes, metadata.num_decode_tokens, metadata.num_prefills, views)

    def _graph_buffer(self, graph: GraphShape, size: int) -> Any:
        if graph not in self._graph_buffers:
            # One graph runs at a time, so they can share. vLLM captures the largest first.
            shared = next((buffer for buffer in self._graph_buffers.values() if len(buffer) >= size), None)
            if shared is None:
                with torch.inference_mode(False):
                    shared = torch.empty(size, dtype=torch.int32, device=self._device)
            self._graph_buffers[graph] = shared
        return self._graph_buffers[graph][:size]
