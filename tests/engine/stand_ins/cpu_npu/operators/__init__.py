"""Torch code for the vendor's operators, at the operator boundary: vllm-ascend's callers stay real."""

import fla_npu.ops.ascendc
import torch
import torch_npu

from ..graphs import launch
from . import attention, basic, experts, linear_attention, pooled_indexer


def install():
    torch_npu.hifloat8, torch_npu.float8_e8m0fnu, torch_npu.float4_e2m1fn_x2 = 290, 293, 296
    torch_npu.npu = torch.npu
    torch_npu.__version__ = torch.__version__
    for module in basic, attention, experts:
        for name, function in vars(module).items():
            if name.startswith("npu_"):
                # vllm-ascend builds these operators itself.
                owner = torch.ops._C_ascend if name in attention.CUSTOM else torch_npu
                setattr(owner, name, launch(function))
    for owner, module, names in [
        (fla_npu.ops.ascendc, linear_attention, linear_attention.FLA),
        (torch.ops._C_ascend, linear_attention, linear_attention.CUSTOM),
        (torch.ops.cann_ops_transformer, pooled_indexer, pooled_indexer.CANN),
    ]:
        for name in names:
            setattr(owner, name, launch(getattr(module, name)))
