"""Torch stand-ins for vllm-ascend's own selection and attention kernels.

They are installed only where a test expects the stock path, so elsewhere a silent fall-back fails.
"""

from itertools import pairwise

import torch
from vllm_ascend.attention.context_parallel.sfa_cp import AscendSFADCPImpl, DCPGatherContext
from vllm_ascend.device.device_op import DeviceOperator


def read_pages(cache, table, positions):
    page = cache.shape[1]
    return cache[table[positions // page].long(), positions % page, 0].float()


def tokens(query_ends):
    """Yields each token's row, its index, and how many tokens of the row follow it."""
    for row, (start, end) in enumerate(pairwise([0, *query_ends.tolist()])):
        for token in range(start, end):
            yield row, token, end - token - 1


def select(q, _scale, _shape, weights, caches, key_slot, _scale_slot, metadata, ends, lengths, *_flags, topk):
    chosen = torch.full((len(q), 1, topk), -1, dtype=torch.int32)
    for row, token, later in tokens(ends):
        visible = torch.arange(max(int(lengths[row]) - later, 0))
        keys = read_pages(caches[key_slot], metadata.block_table[row], visible)
        scores = weights[token].float() @ (q[token].float() @ keys.T).relu()
        count = min(len(visible), topk)
        chosen[token, 0, :count] = scores.topk(count).indices
    return chosen


def attend(impl, q_nope, q_rope, caches, topk, metadata, ends, _lengths, *, block_table=None, **options):
    table = metadata.block_table if block_table is None else block_table
    out = torch.zeros(q_nope.shape)
    log_sum = torch.full(q_nope.shape[:2], -torch.inf)
    for row, token, _ in tokens(ends):
        positions = topk[token, 0][topk[token, 0] >= 0].long()
        latent, rope = (read_pages(cache, table[row], positions) for cache in caches[:2])
        logits = impl.scale * (q_nope[token].float() @ latent.T + q_rope[token].float() @ rope.T)
        out[token], log_sum[token] = logits.softmax(-1) @ latent, logits.logsumexp(-1)
    out = out.to(q_nope.dtype)
    return (out, log_sum[None], torch.ones_like(log_sum)[None]) if options.get("return_lse") else out


def gathers_heads(impl):
    return impl.dcp_size > impl.pcp_group.world_size


def gather_queries(impl, q_nope, q_rope):
    queries = torch.cat([q_nope, q_rope], -1)
    if gathers_heads(impl):
        queries = impl.tp_group.all_gather(queries, 1)
    return DCPGatherContext(queries, None, None, (q_nope.shape[-1], q_rope.shape[-1]))


def remap(impl, topk):
    page = impl.vllm_config.cache_config.block_size
    owned = (topk >= 0) & (topk // page % impl.dcp_size == impl.dcp_rank)
    return torch.where(owned, topk // (page * impl.dcp_size) * page + topk % page, -1)


def merge(impl, out, log_sum, softmax_sum):
    parts = impl.dcp_group.all_gather(torch.cat([out.float(), log_sum], -1)[None], 0)
    merged = (parts[..., -1:].softmax(0).nan_to_num() * parts[..., :-1]).sum(0)
    if gathers_heads(impl):
        merged = merged.chunk(impl.tp_group.world_size, 1)[impl.tp_group.rank_in_group]
    return merged.contiguous()


def install_attention():
    DeviceOperator.execute_sparse_flash_attention_process = staticmethod(attend)
    AscendSFADCPImpl._start_dcp_query_gather = gather_queries
    AscendSFADCPImpl._remap_sparse_indices = remap
    AscendSFADCPImpl._merge_dcp_outputs = merge


def install():
    install_attention()
    DeviceOperator.indexer_select_post_process = staticmethod(select)
