"""Both kernels in PyTorch, in each formulation that is the fastest on some machine.

Each takes the tensors that ours takes, so reading the paged cache and converting it are part of its time.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

Formulations = dict[str, Callable[[], Tensor]]


def attention_formulations(inputs: dict, dtypes: list[torch.dtype]) -> Formulations:
    batches = sorted({min(batch, len(inputs["q_nope"])) for batch in (1, 2, 4, 8, 32)})
    return {
        f"{core.__name__}, {_name(dtype)}, queries by {batch}": partial(_attend, core, dtype, batch, **inputs)
        for core, dtype, batch in product((split, keys_first, joined, fused), dtypes, batches)
    }


def indexer_formulations(inputs: dict, dtypes: list[torch.dtype]) -> Formulations:
    per_row = int(inputs["cum_query_lens"][0])
    batches = sorted({min(batch, per_row) for batch in (1, 4, 16, 64)})
    return {
        f"{_name(dtype)}, queries by {batch}, keys by {tile}": partial(_select, dtype, batch, tile, **inputs)
        for dtype, batch, tile in product(dtypes, batches, (512, 2048, 8192, 32768))
        # Larger intermediates fit no cache, and only lose.
        if batch * tile <= 1 << 18
    }


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def split(q_nope: Tensor, q_rope: Tensor, latent: Tensor, rope: Tensor, scale: float) -> Tensor:
    latent, rope = latent.to(q_nope.dtype), rope.to(q_nope.dtype)
    logits = (q_rope @ rope.mT).baddbmm_(q_nope, latent.mT, beta=scale, alpha=scale)
    return logits.softmax(-1) @ latent


def keys_first(q_nope: Tensor, q_rope: Tensor, latent: Tensor, rope: Tensor, scale: float) -> Tensor:
    latent, rope = latent.to(q_nope.dtype), rope.to(q_nope.dtype)
    logits = (rope @ q_rope.mT).baddbmm_(latent, q_nope.mT, beta=scale, alpha=scale)
    return logits.mT.softmax(-1) @ latent


def joined(q_nope: Tensor, q_rope: Tensor, latent: Tensor, rope: Tensor, scale: float) -> Tensor:
    q, keys = torch.cat([q_nope, q_rope], -1) * scale, torch.cat([latent, rope], -1).to(q_nope.dtype)
    return (q @ keys.mT).softmax(-1) @ keys[..., : latent.shape[-1]]


def fused(q_nope: Tensor, q_rope: Tensor, latent: Tensor, rope: Tensor, scale: float) -> Tensor:
    # The fused CPU kernel needs values as wide as keys. Heads play the part of its queries.
    q, keys = torch.cat([q_nope, q_rope], -1), torch.cat([latent, rope], -1).to(q_nope.dtype)
    out = scaled_dot_product_attention(q[:, None], keys[:, None], keys[:, None], scale=scale)
    return out[:, 0, :, : latent.shape[-1]]


def _attend(
    core: Callable[..., Tensor],
    dtype: torch.dtype,
    batch: int,
    *,
    q_nope: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    topk_indices: Tensor,
    block_table: Tensor,
    scale: float,
    **_lengths: Tensor,
) -> Tensor:
    """One request, with every index valid, which spares the peer a mask."""
    block_size, positions = latent_cache.shape[1], topk_indices[:, 0].long()
    slots = block_table[0][positions // block_size] * block_size + positions % block_size
    planes = [cache.flatten(0, 2) for cache in (latent_cache, rope_cache)]
    out = torch.empty_like(q_nope)
    for start in range(0, len(out), batch):
        part = slice(start, start + batch)
        keys = [
            plane.index_select(0, slots[part].flatten()).unflatten(0, slots[part].shape) for plane in planes
        ]
        out[part] = core(q_nope[part].to(dtype), q_rope[part].to(dtype), *keys, scale)
    return out


def _select(
    dtype: torch.dtype,
    batch: int,
    tile: int,
    *,
    q: Tensor,
    weights: Tensor,
    key_cache: Tensor,
    block_table: Tensor,
    cum_query_lens: Tensor,
    seq_lens: Tensor,
    topk: int,
) -> Tensor:
    """Rows of equal length, in whole pages."""
    count, length, block_size = int(cum_query_lens[0]), int(seq_lens[0]), key_cache.shape[1]
    q, weights = q.to(dtype), weights.to(dtype)[:, None]
    scores = torch.empty(len(q), length, dtype=dtype)
    future = torch.ones(count, count, dtype=torch.bool).triu(1)
    for row, pages in enumerate(block_table):
        for start in range(0, length, tile):
            columns = pages[start // block_size : (start + tile) // block_size]
            keys = key_cache.index_select(0, columns).flatten(0, 2).to(dtype)
            for first in range(row * count, (row + 1) * count, batch):
                part = slice(first, first + batch)
                scores[part, start : start + tile] = (weights[part] @ (q[part] @ keys.T).relu_())[:, 0]
        scores[row * count : (row + 1) * count, -count:].masked_fill_(future, -torch.inf)
    return scores.topk(topk, sorted=False).indices[:, None]
