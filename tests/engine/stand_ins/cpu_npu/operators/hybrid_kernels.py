"""Triton kernels of a hybrid model that take too long in the interpreter."""

import ctypes

import torch

from ..graphs import launch
from .basic import npu_rms_norm


class Kernel:
    """Runs `function` in the place of `kernel`, unless the launch has at most `real_programs` programs."""

    def __init__(self, kernel, function, real_programs=0):
        self._kernel = kernel
        self._function = launch(function)
        self._real_programs = real_programs

    def __getitem__(self, grid):
        return self._kernel[grid] if grid[0] <= self._real_programs else self._function


def zero_blocks(addresses, strides, sizes, block_ids, **_constants):
    """Strides and sizes count 32-bit words."""
    for address, stride, size in zip(addresses.tolist(), strides.tolist(), sizes.tolist(), strict=True):
        for block in block_ids.tolist():
            ctypes.memset(address + 4 * block * stride, 0, 4 * size)


def rms_norm_gated(x, gate, weight, bias, activation, eps, **options):
    assert (bias, activation) == (None, "sigmoid")
    assert not any(options.values())
    normed, _ = npu_rms_norm(x.float(), weight, eps)
    return (normed * gate.float().sigmoid()).to(x.dtype)


def fused_eh_norm(positions, embeddings, hidden, embedding_weight, hidden_weight, eps):
    """The input of an MTP layer."""
    embeddings = embeddings.masked_fill(positions[:, None] == 0, 0)
    parts = (embeddings, embedding_weight), (hidden, hidden_weight)
    return torch.cat([npu_rms_norm(x, weight, eps)[0] for x, weight in parts], -1)


def pack_indices(indices, positions, query_ends, output, *scalars):
    """Writes each row's selected tokens, then those of its unfinished pool, then -1."""
    _, _, topk, pool_size, _, _, are_pools, _ = scalars
    if are_pools:
        tokens = indices[..., None] * pool_size + torch.arange(pool_size)
        indices = tokens.masked_fill(indices[..., None] < 0, -1).flatten(1)
    output.fill_(-1)
    for row, position in enumerate(positions[: min(len(output), int(query_ends[-1]))].tolist()):
        pooled = (position + 1) // pool_size * pool_size
        keys = torch.cat([indices[row, : min(pooled, topk)], torch.arange(pooled, position + 1)])
        output[row, : len(keys)] = keys
