"""The operators of an unquantised mixture-of-experts layer, on vllm-ascend's all-gather path."""

import torch

SIGMOID = 1
COUNTS = 1


def npu_moe_gating_top_k(logits, k, k_group, group_count, norm_type, routed_scaling_factor, bias, **options):
    assert norm_type == SIGMOID, "the stand-in has only the sigmoid gate"
    scores = logits.float().sigmoid()
    groups = (scores if bias is None else scores + bias).unflatten(-1, (group_count, -1))
    best_groups = groups.topk(2).values.sum(-1).topk(k_group).indices
    closed = torch.ones(groups.shape[:2], dtype=torch.bool).scatter(1, best_groups, False)
    experts = groups.masked_fill(closed[..., None], -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, experts)
    weights = weights / (weights.sum(-1, keepdim=True) + options["eps"]) * routed_scaling_factor
    return weights.to(logits.dtype), experts.int(), scores


def npu_moe_init_routing_v2(x, experts, active_expert_range, quant_mode, **options):
    """Sorts a copy of each token for each of its experts. Those of other ranks' experts get the place -1."""
    assert quant_mode == -1, "the stand-in does not quantise"
    first, end = active_expert_range
    flat = experts.flatten().long()
    local = (first <= flat) & (flat < end)
    order = flat.masked_fill(~local, end).argsort(stable=True)
    places = order.argsort().masked_fill(~local, -1).int()
    counts = torch.bincount(flat[local] - first, minlength=end - first)
    return x[order // experts.shape[1]], places, counts, torch.zeros(len(flat))


def npu_grouped_matmul(x, weight, group_list, group_list_type, bias=None, **options):
    assert group_list_type == COUNTS
    assert bias is None
    (rows,) = x
    matrices = weight[0] if weight[0].dim() == 3 else weight
    out = rows.new_zeros(len(rows), matrices[0].shape[-1])
    start = 0
    for matrix, count in zip(matrices, group_list.tolist(), strict=True):
        out[start : start + count] = rows[start : start + count] @ matrix
        start += count
    return [out]


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs):
    rows = permuted_tokens[sorted_indices.long()].unflatten(0, probs.shape)
    return (rows * probs[..., None]).sum(1)
