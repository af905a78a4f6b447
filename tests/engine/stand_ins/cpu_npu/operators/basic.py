"""Norms, rotations, quantisation, cache writes and sampling."""

import torch


def npu_rms_norm(x, gamma, epsilon=1e-6):
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return (x.float() * scale * gamma.float()).to(x.dtype), scale


def npu_add_rms_norm(x, residual, gamma, epsilon=1e-6):
    total = x + residual
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return torch.nn.functional.silu(gate) * up


def npu_clipped_swiglu(x, alpha, limit, bias, interleaved, dim=-1):
    assert not interleaved
    gate, up = x.float().chunk(2, dim)
    gate = gate.clamp(max=limit)
    return (gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + bias)).to(x.dtype)


def npu_rotary_mul(x, cos, sin, rotary_mode="half"):
    if rotary_mode == "interleave":
        return x * cos + torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2) * sin
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def npu_interleave_rope(x, cos, sin):
    return npu_rotary_mul(torch.cat([x[..., 0::2], x[..., 1::2]], -1), cos, sin)


def rope_forward_triton_siso(qk, cos, sin, rope_dim, is_neox_style):
    """The indexer's rotation. Its Triton kernel gives the same results, but loops over the tokens."""
    cos, sin = (table.view(len(qk), 1, -1)[..., : rope_dim // 2] for table in (cos, sin))
    if is_neox_style:
        rotated = npu_rotary_mul(qk[..., :rope_dim], cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))
    else:
        cos, sin = (table.repeat_interleave(2, -1) for table in (cos, sin))
        rotated = npu_rotary_mul(qk[..., :rope_dim], cos, sin, "interleave")
    return torch.cat([rotated.to(qk.dtype), qk[..., rope_dim:]], -1)


def npu_format_cast(tensor, *args, **kwargs):
    return tensor


def npu_scatter_nd_update_(target, indices, updates):
    indices = indices.reshape(-1, indices.shape[-1]).long()
    written = (indices >= 0).all(-1)
    updates = updates.reshape(len(indices), *target.shape[indices.shape[-1] :])
    target[tuple(indices[written].T)] = updates[written]
    return target


def npu_kv_rmsnorm_rope_cache(kv, gamma, cos, sin, slots, rope_cache, latent_cache, epsilon=1e-6, **options):
    assert slots.numel() == len(kv), f"{slots.numel()} slots for {len(kv)} tokens"
    latent, rope = kv.split([latent_cache.shape[-1], rope_cache.shape[-1]], -1)
    latent, _ = npu_rms_norm(latent, gamma, epsilon)
    rope = npu_interleave_rope(rope, cos, sin)
    page = latent_cache.shape[1]
    places = torch.stack([slots.flatten() // page, slots.flatten() % page], -1)
    npu_scatter_nd_update_(latent_cache, places, latent)
    npu_scatter_nd_update_(rope_cache, places, rope)
    return rope_cache, latent_cache, rope, latent


def npu_mla_prolog_v3(token_x, rope_cos, rope_sin, kv_cache, kr_cache, cache_index, **options):
    """The fused projections and cache write of a decode node. Returns the queries and their latent."""
    assert options["weight_quant_mode"] == options["kv_cache_quant_mode"] == 0, (
        "the stand-in does not quantise"
    )
    cos, sin = rope_cos[:, None], rope_sin[:, None]
    kv = (token_x @ options["weight_dkv_kr"])[:, None]
    gamma, epsilon = options["rmsnorm_gamma_ckv"], options["rmsnorm_epsilon_ckv"]
    npu_kv_rmsnorm_rope_cache(kv, gamma, cos, sin, cache_index, kr_cache, kv_cache, epsilon)

    gamma, epsilon = options["rmsnorm_gamma_cq"], options["rmsnorm_epsilon_cq"]
    latent, _ = npu_rms_norm(token_x @ options["weight_dq"], gamma, epsilon)
    heads, nope_dim, _ = options["weight_uk"].shape
    query = (latent @ options["weight_uq_qr"]).unflatten(-1, (heads, -1))
    absorbed = torch.einsum("thp,hpl->thl", query[..., :nope_dim], options["weight_uk"]).contiguous()
    return absorbed, npu_interleave_rope(query[..., nope_dim:], cos, sin), None, latent, None


def npu_dynamic_quant(x, dst_type=torch.int8):
    assert dst_type == torch.int8, f"no stand-in quantises to {dst_type}"
    scales = x.float().abs().amax(-1) / 127
    return (x.float() / scales[..., None]).nan_to_num().round().to(dst_type), scales


def npu_dynamic_block_quant(x, dst_type, row_block_size, col_block_size, **options):
    values, scales = npu_dynamic_quant(x.unflatten(-1, (-1, col_block_size)), dst_type)
    return values.flatten(-2), scales


def npu_top_k_top_p(logits, p=None, k=None):
    ranked, order = logits.sort(-1, descending=True)
    if k is not None:
        ranked.masked_fill_(torch.arange(logits.shape[-1]) >= k[:, None], -torch.inf)
    if p is not None:
        shares = ranked.softmax(-1)
        ranked.masked_fill_(shares.cumsum(-1) - shares >= p[:, None], -torch.inf)
    return logits.scatter(-1, order, ranked)
