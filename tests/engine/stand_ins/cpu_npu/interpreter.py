"""Lets Triton's interpreter run the kernels of vllm and vllm-ascend, which use triton-ascend's extensions."""

import sys
import types

import numpy as np
import triton.language as tl
from triton import _utils
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from .graphs import launch

COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal


def _number(value):
    value = getattr(value, "value", value)
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else int(value)


def _window(offsets, sizes, strides):
    axes = zip(map(_number, offsets), map(_number, sizes), map(_number, strides), strict=True)
    return tuple(slice(offset, offset + size * stride, stride) for offset, size, stride in axes)


def _tensor(data, dtype, scalar=False):
    kind = dtype if scalar else tl.block_type(dtype, list(data.shape))
    return tl.tensor(interpreter.TensorHandle(np.array(data, ndmin=1), dtype), kind)


def extract_slice(source, offsets, sizes, strides):
    return _tensor(source.handle.data[_window(offsets, sizes, strides)], source.dtype)


def insert_slice(target, part, offsets, sizes, strides):
    data = target.handle.data.copy()
    data[_window(offsets, sizes, strides)] = part.handle.data
    return _tensor(data, target.dtype)


def get_element(source, index):
    return _tensor(source.handle.data[tuple(map(_number, index))], source.dtype, scalar=True)


def _add_extensions():
    cann = tl.extra.cann = types.ModuleType("triton.language.extra.cann")
    cann.__path__ = []
    cann.extension = types.ModuleType(f"{cann.__name__}.extension")
    cann.libdevice = types.ModuleType(f"{cann.__name__}.libdevice")
    for function in extract_slice, insert_slice, get_element:
        setattr(cann.extension, function.__name__, function)
    for module in cann, cann.extension, cann.libdevice:
        sys.modules[module.__name__] = module


def _repair_comparisons():
    """The interpreter labels a comparison with its operands' type, so a broadcast makes a mask of floats."""
    stock = interpreter.InterpreterBuilder.binary_op

    def binary_op(builder, lhs, rhs, op):
        if op in COMPARISONS:
            return interpreter.TensorHandle(op(lhs.data, rhs.data), tl.int1)
        return stock(builder, lhs, rhs, op)

    interpreter.InterpreterBuilder.binary_op = binary_op


def _allow_any_block_size():
    """triton-ascend does not need a block's sizes to be powers of two."""

    def arange(semantic, start, end, *, ret_ty=None):
        kind = ret_ty or tl.block_type(tl.int32, [end - start])
        return tl.tensor(semantic.builder.create_make_range(kind.to_ir(semantic.builder), start, end), kind)

    TritonSemantic.arange = arange
    _utils.is_power_of_two = lambda size: True


def _patch_the_language_once():
    """The interpreter patches `triton.language` at every call, which takes most of a small kernel's time."""
    stock = interpreter._patch_lang
    patched_modules = set()

    def patch_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            stock(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once


def install():
    _add_extensions()
    _repair_comparisons()
    _allow_any_block_size()
    _patch_the_language_once()
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    interpreter.GridExecutor.__call__ = launch(interpreter.GridExecutor.__call__)
