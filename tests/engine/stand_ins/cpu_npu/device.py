"""`torch.npu` and the device `npu`, as the CPU. All work is synchronous, so streams and events do nothing."""

import contextlib
import functools
import types
from unittest.mock import MagicMock

import torch
from torch.utils._device import _device_constructors

from .imports import nothing

DEVICES = 64
# vLLM fills the device with its cache unless it is told a size, and this is real memory on each rank.
DEVICE_BYTES = 512 << 20
FACTORIES = "empty zeros ones full tensor arange zeros_like empty_like full_like rand randn"

memory = types.SimpleNamespace(used_bytes=0)


class Event:
    def __init__(self, *args, **kwargs):
        pass

    record = wait = synchronize = nothing

    def query(self):
        return True

    def elapsed_time(self, other):
        return 0.0


class Stream(contextlib.nullcontext):
    npu_stream = stream_id = device_index = 0
    device = torch.device("cpu")

    def __init__(self, *args, **kwargs):
        super().__init__()

    wait_stream = wait_event = synchronize = nothing

    def record_event(self, event=None):
        return event or Event()


def _free_and_total(*args):
    return DEVICE_BYTES - memory.used_bytes, DEVICE_BYTES


def _is_npu(device):
    return str(device).startswith(("npu", "cpu:"))


def _install_device_modules():
    stream = Stream()
    in_both = {
        "synchronize": nothing,
        "empty_cache": nothing,
        "set_stream": nothing,
        "reset_peak_memory_stats": nothing,
        "current_stream": lambda *args: stream,
        "device_count": lambda: DEVICES,
        "memory_stats": lambda *args: {},
        "memory_reserved": lambda *args: 0,
        "memory_allocated": lambda *args: 0,
        "max_memory_allocated": lambda *args: 0,
    }
    properties = types.SimpleNamespace(
        total_memory=DEVICE_BYTES, cube_core_num=2, vector_core_num=2, multi_processor_count=2, uuid="0"
    )
    torch.npu = MagicMock(Stream=Stream, Event=Event, **in_both)
    torch.npu.configure_mock(
        is_available=lambda: True,
        current_device=lambda: "cpu",
        default_stream=lambda *args: stream,
        stream=lambda *args: contextlib.nullcontext(),
        mem_get_info=_free_and_total,
        get_device_name=lambda *args: "Ascend910B3",
        get_device_properties=lambda *args: properties,
    )
    in_accelerator = {
        "get_memory_info": _free_and_total,
        "set_device_index": nothing,
        "current_device_index": lambda: 0,
    }
    for name, function in (in_both | in_accelerator).items():
        # Dynamo refuses one function under two names.
        setattr(torch.accelerator, name, lambda *args, call=function, **kwargs: call(*args, **kwargs))
    torch.Event = Event
    torch.Stream = Stream
    torch._C._get_accelerator = lambda *args, **kwargs: torch.device("cpu")


def _on_cpu(factory):
    @functools.wraps(factory)
    def create(*args, **kwargs):
        kwargs.pop("pin_memory", None)
        if _is_npu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def _install_tensors():
    # `with torch.device(...)` acts on the factories that this returns, and must know torch's own.
    _device_constructors()
    for name in FACTORIES.split():
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    stock_to = torch.Tensor.to

    def to(tensor, *args, **kwargs):
        if args and isinstance(args[0], str | torch.device) and _is_npu(args[0]):
            args = ("cpu", *args[1:])
        if _is_npu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        # A transfer makes a copy. Without this, host and device buffers would be the same memory.
        if kwargs.get("non_blocking"):
            kwargs["copy"] = True
        return stock_to(tensor, *args, **kwargs)

    torch.Tensor.to = to
    # An NPU also takes int32 indices.
    stock_copy = torch.Tensor.index_copy_
    torch.Tensor.index_copy_ = lambda tensor, dim, index, source: stock_copy(
        tensor, dim, index.long(), source
    )
    torch.Tensor.npu = torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor.clone()
    torch.Tensor.is_pinned = lambda *args: True
    torch.Tensor.record_stream = nothing
    torch.Tensor.is_npu = property(lambda tensor: False)


def install():
    torch.set_num_threads(1)
    torch.utils.rename_privateuse1_backend("npu")
    torch.version.cann = None
    _install_device_modules()
    _install_tensors()
