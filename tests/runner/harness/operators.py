"""Torch stand-ins for the device operators that vllm-ascend calls around the attention core."""

import torch
import torch_npu
from vllm_ascend.attention import indexer
from vllm_ascend.ops import linear

# A library's registrations last only as long as the object.
_CPU_OPERATORS = torch.library.Library("vllm", "IMPL")


def rotate_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotate_pairs(x, cos, sin):
    return rotate_halves(torch.cat([x[..., 0::2], x[..., 1::2]], -1), cos, sin)


def rotate_index_heads(x, cos, sin, rope_dim, is_neox_style):
    rotate = rotate_halves if is_neox_style else rotate_pairs
    cos, sin = cos.view(-1, 1, rope_dim), sin.view(-1, 1, rope_dim)
    return torch.cat([rotate(x[..., :rope_dim], cos, sin), x[..., rope_dim:]], -1)


def rms_norm(x, weight, epsilon=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype) * weight, None


def scatter_rows(cache, slots, rows):
    slots = slots.flatten().long()
    cache[slots[slots >= 0]] = rows[slots >= 0]


def write_main_cache(kv, weight, cos, sin, slots, rope_cache, latent_cache, epsilon, cache_mode):
    latent, rope = kv.split([latent_cache.shape[-1], rope_cache.shape[-1]], -1)
    scatter_rows(latent_cache.flatten(0, 2), slots, rms_norm(latent, weight, epsilon)[0].flatten(1))
    scatter_rows(rope_cache.flatten(0, 2), slots, rotate_pairs(rope, cos, sin).flatten(1))


def quantize_groups(x, dst_type, row_block_size, col_block_size):
    groups = x.float().unflatten(-1, (-1, col_block_size))
    scales = groups.abs().amax(-1) / 127
    return (groups / scales[..., None]).nan_to_num().round().flatten(-2).to(dst_type), scales


def install():
    torch_npu.npu_dynamic_block_quant = quantize_groups
    torch_npu.npu_interleave_rope = rotate_pairs
    torch_npu.npu_rms_norm = rms_norm
    torch_npu.npu_scatter_nd_update_ = scatter_rows
    torch_npu.npu_kv_rmsnorm_rope_cache = write_main_cache
    torch_npu.npu_format_cast = lambda tensor, *args, **kwargs: tensor
    # Only the Triton path knows GLM's rotation of neighbouring pairs.
    indexer.HAS_TRITON = True
    indexer.indexer_quant_cache_int8 = object()
    indexer.rope_forward_triton_siso = rotate_index_heads
    _CPU_OPERATORS.impl("unquantized_gemm", linear.unquantized_gemm, "CPU")
