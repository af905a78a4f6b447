"""As much of torch_npu as the package touches, over the CANN emulator of tests/emulator.

An "NPU tensor" is a CPU tensor whose storage has a twin in the emulator's device memory, which the host
cannot read. It reports the twin's address. A torch operation downloads its arguments, runs on the CPU and
uploads the results. As in torch_npu, those uploads wait in a host queue until someone reads `npu_stream`, so
native work that does not read it first finds poison.
"""

import ctypes
import os
import subprocess
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

import torch
from oracle import ROOT
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

UPLOAD, DOWNLOAD = 1, 2
GRAPH_POOL_BYTES = 16 << 20
READ_NO_ELEMENTS = {"__get__", "__len__", "is_neg", "is_floating_point", "stride", "size", "dim", "numel"}


def environment():
    """Builds the emulator, and returns the variables that select it."""
    folder = subprocess.run(
        [ROOT / "tests/emulator/build"], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    return {"ASCEND_HOME_PATH": f"{folder.strip()}/0.35.0rc1", "ASCEND_SFA_KERNELS": "off"}


class Stream:
    def __init__(self, npu):
        self.npu, self.handle = npu, c_void_p()
        npu.call("aclrtCreateStream", byref(self.handle))

    @property
    def npu_stream(self):
        self.npu.drain()
        self.npu.launches_at_each_drain.append(self.npu.count("launches"))
        return self.handle.value


class EmulatedNpu(TorchFunctionMode):
    """Stands in for `torch.npu`, and while entered, for the tensors of one device."""

    def __init__(self):
        super().__init__()
        self.runtime = ctypes.CDLL(Path(os.environ["ASCEND_HOME_PATH"]) / "lib64/libascendcl.so")
        self.runtime.cann_emulator_report.restype = ctypes.c_char_p
        self.runtime.cann_emulator_count.restype = ctypes.c_uint64
        self.call("aclInit", None)
        self.twins, self.queued = {}, []
        self.launches_at_each_drain = []
        self.allocated = 0

    def call(self, name, *arguments):
        assert getattr(self.runtime, name)(*arguments) == 0, f"{name}: {self.violations()}"

    def violations(self):
        return self.runtime.cann_emulator_report(b"violations").decode()

    def count(self, what):
        return self.runtime.cann_emulator_count(what.encode(), -1)

    def set_device(self, index):
        self.call("aclrtCreateContext", byref(c_void_p()), index)
        self.index, self.stream = index, Stream(self)
        self.capture_stream = Stream(self)

    def shut_down(self):
        """What torch_npu's `atexit` hook does, before Python drops its modules' globals."""
        self.synchronize()
        self.call("aclrtResetDevice", self.index)

    def memory_allocated(self):
        return self.allocated

    def is_current_stream_capturing(self):
        return self.stream is self.capture_stream

    def current_device(self):
        return self.index

    def current_stream(self, _device=None):
        return self.stream

    def synchronize(self):
        self.call("aclrtSynchronizeStreamWithTimeout", c_void_p(self.stream.npu_stream), 60_000)

    @contextmanager
    def capture(self):
        """Records what is queued inside, and yields a function that replays it.

        Like `torch.npu.graph`, it waits for the device and then captures on a private stream.
        """
        self.synchronize()
        outer, graph = self.stream, c_void_p()
        self.graph_pool_next = self.allocate(GRAPH_POOL_BYTES)
        self.stream = self.capture_stream
        self.call("aclmdlRICaptureBegin", self.stream.handle, 1)
        try:
            yield lambda: self.call("aclmdlRIExecuteAsync", graph, c_void_p(self.stream.npu_stream))
        finally:
            self.stream = outer
            self.call("aclmdlRICaptureEnd", self.capture_stream.handle, byref(graph))

    def copy(self, target, source, size, kind):
        sizes = c_size_t(size)
        self.call(
            "aclrtMemcpyAsync", c_void_p(target), sizes, c_void_p(source), sizes, kind, self.stream.handle
        )

    def drain(self):
        while self.queued:
            twin = self.queued.pop()
            self.copy(twin.address, twin.host, twin.size, UPLOAD)

    def twin_of(self, value):
        if isinstance(value, torch.Tensor):
            return self.twins.get(value.untyped_storage()._cdata)

    def allocate(self, size):
        """During capture, memory comes from the graph's own pool, as in torch_npu."""
        if self.is_current_stream_capturing():
            address = self.graph_pool_next
            self.graph_pool_next += (size // 512 + 1) * 512
            return address
        address = c_void_p()
        self.call("aclrtMalloc", byref(address), c_size_t(max(size, 1)), 0)
        return address.value

    def adopt(self, tensor):
        """Gives a storage a twin. Neither is ever freed, so no queued work can outlive one."""
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        twin = SimpleNamespace(
            storage=storage, host=storage.data_ptr(), size=size, address=self.allocate(size)
        )
        self.twins[storage._cdata] = twin
        self.allocated += twin.size
        return twin

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        own = self.twin_of(args[0]) if args else None
        if own and func == torch.Tensor.device.__get__:
            return f"npu:{self.index}"
        if own and name == "data_ptr":
            return own.address + args[0].storage_offset() * args[0].element_size()
        if own and name == "untyped_storage":
            return SimpleNamespace(data_ptr=lambda: own.address, nbytes=lambda: own.size)
        if name in READ_NO_ELEMENTS or (name == "contiguous" and args[0].is_contiguous()):
            return func(*args, **kwargs)
        if (own and name == "new_empty") or (name == "empty" and str(kwargs.get("device")).startswith("npu")):
            result = func(*args, **kwargs | {"device": "cpu"})
            self.adopt(result)
            return result
        if name == "to" and str(args[-1]).startswith("npu"):
            return self.run(torch.clone, args[:1], {}, moves_here=True)
        if str(kwargs.get("device")).startswith("npu"):
            return self.run(func, args, kwargs | {"device": "cpu"}, moves_here=True)
        if own and name == "cpu":
            self.download([own])
            return args[0].clone()
        return self.run(func, args, kwargs)

    def download(self, twins):
        self.drain()
        for twin in twins:
            if twin.size:
                self.copy(twin.host, twin.address, twin.size, DOWNLOAD)

    def run(self, func, args, kwargs, moves_here=False):
        twins = [twin for twin in map(self.twin_of, tree_leaves((args, kwargs))) if twin and twin.size]
        if not (twins or moves_here):
            return func(*args, **kwargs)
        self.download(twins)
        result = func(*args, **kwargs)
        if isinstance(result, torch.distributed.Work):
            result.wait()
        made = [
            leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and not self.twin_of(leaf)
        ]
        self.queued += [twin for twin in (*twins, *map(self.adopt, made)) if twin.size]
        return result
