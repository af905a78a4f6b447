"""vllm-ascend's block tables, with torch code in place of their three Triton kernels."""

import torch
from vllm.triton_utils import triton
from vllm.utils.math_utils import next_power_of_2
from vllm.v1.worker.gpu import buffer_utils
from vllm_ascend.worker.v2.block_table import AscendBlockTables


class HostBuffer:
    def __init__(self, size, dtype):
        self.cpu = torch.zeros(size, dtype=dtype)
        self.np = self.cpu.numpy()

    def uva(self, count=None):
        return self.cpu[:count]


buffer_utils.UvaBuffer = buffer_utils.NonUvaBuffer = HostBuffer
triton.next_power_of_2 = next_power_of_2


class TorchBlockTables(AscendBlockTables):
    def apply_staged_writes(self):
        staged = self.block_tables[0]
        values = [value for chunk in staged._staged_chunks() for value in chunk]
        begin = 0
        writes = staged._staged_write_indices, staged._staged_write_starts, staged._staged_write_cu_lens
        for row, column, end in zip(*writes, strict=True):
            staged.gpu[row, column : column + end - begin] = torch.tensor(values[begin:end])
            begin = end
        staged.clear_staged_writes()

    def gather_block_tables(self, idx_mapping, num_reqs_padded, out=None, out_ptrs=None):
        (table,) = out or self.input_block_tables
        table[: len(idx_mapping)] = self.block_tables[0].gpu[idx_mapping.long()]
        table[len(idx_mapping) : num_reqs_padded] = 0
        return (table[:num_reqs_padded],)

    def compute_slot_mappings(self, idx_mapping, query_start_loc, positions, num_tokens_padded, out=None):
        out = self.slot_mappings if out is None else out
        lengths = query_start_loc[: len(idx_mapping) + 1].diff().long()
        requests = idx_mapping.long().repeat_interleave(lengths)
        positions, page = positions[: len(requests)], self.block_sizes[0]
        slots = (
            self.block_tables[0].gpu[requests, positions // (page * self.cp_size)] * page + positions % page
        )
        out.fill_(-1)
        out[0, : len(requests)] = torch.where(positions // page % self.cp_size == self.cp_rank, slots, -1)
        return out[:, :num_tokens_padded]
