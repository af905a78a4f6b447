"""CANN's two operators for GLM-5.3-Flash's indexer, which keeps one key for each pool of tokens."""

from itertools import pairwise

import torch
from torch.nn import functional

from .. import journal
from .attention import read_pages

CANN = {"key_pool", "pool_key_indexer"}


def key_pool(hidden, key_weight, gate_weight, bias, states, state_table, starts, cmp_ratio, **options):
    """Returns the keys of the pools that the tokens complete. A page of `states` is an unfinished pool."""
    width = len(key_weight)
    norm = options["norm_weight"], options["norm_bias"], options["norm_eps"]
    keys = functional.layer_norm(hidden.float() @ key_weight.float().T, [width], *norm)
    new = torch.cat([keys, hidden.float() @ gate_weight.float().T], -1)
    pooled = []
    for row, (first, end) in enumerate(pairwise(options["cu_seqlens"].tolist())):
        page, held = divmod(int(starts[row]), cmp_ratio)
        tokens = torch.cat([states[state_table[row, page], :held], new[first:end]])
        pools, rest = divmod(len(tokens), cmp_ratio)
        keys, gates = tokens[: pools * cmp_ratio].view(pools, cmp_ratio, 2 * width).split(width, -1)
        pooled.append(((gates + bias).softmax(1) * keys).sum(1))
        if rest:
            states[state_table[row, page + pools], :rest] = tokens[-rest:]
    pooled = torch.cat(pooled)
    rows = min(len(hidden), len(hidden) // cmp_ratio + len(starts))
    return functional.pad(pooled, (0, 0, 0, rows - len(pooled))).to(hidden.dtype)


def pool_key_indexer(query, keys, weights, tails, actual_seq_q, actual_seq_k, topk, pool_size, **options):
    """Returns the tokens of the best pools, and those pools' scores.

    The operator also appends the unfinished pool's tokens. vllm-ascend reads none of those columns.
    """
    journal.note("operator", "pooled indexer")
    count = topk // pool_size
    chosen = torch.full((len(query), topk + pool_size - 1), -1, dtype=torch.int32)
    chosen_scores = torch.full((len(query), count), -torch.inf)
    weights = weights.float() * options.get("q_descale", 1) * query.shape[-1] ** -0.5
    for row, (start, end) in enumerate(pairwise([0, *actual_seq_q.tolist()])):
        pages, pools = options["block_table"][row], int(actual_seq_k[row])
        row_keys = read_pages(keys, pages, pools).float()
        if "k_descale" in options:
            row_keys *= read_pages(options["k_descale"], pages, pools)[:, None]
        scores = torch.einsum(
            "th,ths->ts", weights[start:end], (query[start:end].float() @ row_keys.T).relu()
        )
        length = pools * pool_size + int(tails[row])
        visible = (torch.arange(length - (end - start), length)[:, None] + 1) // pool_size
        scores.masked_fill_(torch.arange(pools) >= visible, -torch.inf)
        scores, best = (ranked[:, :count] for ranked in scores.sort(dim=-1, descending=True, stable=True))
        tokens = best[..., None] * pool_size + torch.arange(pool_size)
        tokens.masked_fill_((best >= visible)[..., None], -1)
        chosen[start:end, : best.shape[1] * pool_size] = tokens.flatten(1)
        chosen_scores[start:end, : best.shape[1]] = scores
    return chosen, chosen_scores
