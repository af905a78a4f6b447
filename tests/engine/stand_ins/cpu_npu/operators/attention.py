"""The stock core: the lightning indexer and sparse flash attention, each plain and on an int8 cache."""

from itertools import pairwise

import torch

from .. import journal

CUSTOM = {"npu_sparse_flash_attention", "npu_kv_quant_sparse_flash_attention_vllm"}
CAUSAL = 3


def _rows(query_ends, lengths):
    """Each row's number, its queries, its length, and the last position that each query may see."""
    for row, (start, end) in enumerate(pairwise([0, *query_ends.tolist()])):
        length = int(lengths[row])
        if end > start and length:
            yield row, slice(start, end), length, torch.arange(length - (end - start), length)[:, None]


def read_pages(cache, pages, length):
    positions = torch.arange(length)
    page = cache.shape[1]
    return cache[pages[positions // page].long(), positions % page, 0]


def _select(query, weights, read_keys, options):
    journal.note("operator", "indexer")
    count = options["sparse_count"]
    chosen = torch.full((len(query), 1, count), -1, dtype=torch.int32)
    rows = _rows(options["actual_seq_lengths_query"], options["actual_seq_lengths_key"])
    for row, queries, length, last in rows:
        dots = query[queries].float() @ read_keys(options["block_table"][row], length).T
        scores = torch.einsum("th,ths->ts", weights[queries].float(), dots.relu())
        scores.masked_fill_(torch.arange(length) > last, -torch.inf)
        best = scores.argsort(dim=-1, descending=True, stable=True)[:, :count]
        chosen[queries, 0, : best.shape[1]] = best.masked_fill(best > last, -1).int()
    return chosen


def npu_lightning_indexer(query, key, weights, **options):
    return _select(
        query, weights, lambda pages, length: read_pages(key, pages, length).float(), options
    ), None


def npu_quant_lightning_indexer(query, key, weights, query_dequant_scale, key_dequant_scale, **options):
    assert query.dtype == key.dtype == torch.int8
    assert weights.dtype == query_dequant_scale.dtype == key_dequant_scale.dtype == torch.float16

    def read_keys(pages, length):
        return (
            read_pages(key, pages, length).float()
            * read_pages(key_dequant_scale, pages, length).float()[:, None]
        )

    return _select(query, weights.float() * query_dequant_scale.float(), read_keys, options)


def remap_sparse_indices_triton(topk, dcp_size, dcp_rank, interleave):
    """A DCP rank's own keys of each row, first in the row. The Triton kernel sorts, which is slow here."""
    owned = (topk >= 0) & (topk // interleave % dcp_size == dcp_rank)
    local = torch.where(owned, topk // (interleave * dcp_size) * interleave + topk % interleave, -1)
    return local.gather(-1, (~owned).argsort(dim=-1, stable=True))


def _attend(query, latent_dim, read_keys, options):
    """`query` and each key are the latent part followed by the rope part. Returns out, maximum and sum."""
    journal.note("operator", "attention")
    out = torch.zeros(*query.shape[:2], latent_dim)
    peak = torch.full((1, *query.shape[:2]), -torch.inf)
    total = torch.zeros(peak.shape)
    rows = _rows(options["actual_seq_lengths_query"], options["actual_seq_lengths_kv"])
    for row, queries, length, last in rows:
        picks = options["sparse_indices"][queries].flatten(1).long()
        valid = (picks >= 0) & (picks <= (last if options["sparse_mode"] == CAUSAL else length - 1))
        keys = read_keys(options["block_table"][row], length)[picks * valid]
        logits = options["scale_value"] * (query[queries].float() @ keys.mT)
        logits.masked_fill_(~valid[:, None], -torch.inf)
        peak[0, queries] = logits.amax(-1)
        total[0, queries] = (logits - logits.amax(-1, keepdim=True)).exp().nan_to_num().sum(-1)
        out[queries] = logits.softmax(-1).nan_to_num() @ keys[..., :latent_dim]
    return out.to(query.dtype), peak, total


def npu_sparse_flash_attention(query, key, query_rope, key_rope, **options):
    if query_rope is None:
        query_rope, key_rope = query[..., :0], key[..., :0]

    def read_keys(pages, length):
        return torch.cat([read_pages(key, pages, length), read_pages(key_rope, pages, length)], -1).float()

    return _attend(torch.cat([query, query_rope], -1), query.shape[-1], read_keys, options)


def npu_kv_quant_sparse_flash_attention_vllm(query, key, rope_head_dim, tile_size, **options):
    """A row is the int8 latent, the rope part in 16 bits, and a float32 scale for each tile of the latent."""
    latent_dim = query.shape[-1] - rope_head_dim
    widths = [latent_dim, 2 * rope_head_dim, 4 * latent_dim // tile_size]

    def read_keys(pages, length):
        latent, rope, scales = (
            part.contiguous() for part in read_pages(key, pages, length).split(widths, -1)
        )
        latent = latent.float() * scales.view(torch.float32).repeat_interleave(tile_size, -1)
        return torch.cat([latent, rope.view(query.dtype).float()], -1)

    return _attend(query, latent_dim, read_keys, options)


def npu_kv_quant_sparse_flash_attention(**arguments):
    out, _, _ = npu_kv_quant_sparse_flash_attention_vllm(**arguments)
    return out
