"""An NPU graph on the CPU. A replay repeats the captured calls, on the same tensors and the same scalars.

No Python of the model runs in a replay, so what it read during the capture stays frozen. A node is a torch
operator, a collective, a Triton kernel, a vendor operator or a stage of ascend-sfa's layer.
"""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from . import journal

CUSTOM_OPS = {}
"""vLLM's custom operators are Python functions, and a capture has to see inside them."""
_recorder = None


class Recorder(TorchDispatchMode):
    def __init__(self, nodes):
        super().__init__()
        self.nodes = nodes

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if custom := CUSTOM_OPS.get(function.name()):
            with self:
                return custom(*args, **kwargs or {})
        result = function(*args, **kwargs or {})
        if "empty" not in function.__name__ and torch.Tag.inplace_view not in function.tags:
            self.nodes.append((function, args, kwargs or {}, result))
        return result


def is_capturing():
    return _recorder is not None


def launch(function, result_argument=None):
    """Makes `function` one node of a graph. A replay passes the captured result as `result_argument`."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        global _recorder
        recorder = _recorder
        if recorder is None:
            return function(*args, **kwargs)
        _recorder = None
        try:
            with _disable_current_modes():
                result = function(*args, **kwargs)
        finally:
            _recorder = recorder
        if result_argument:
            kwargs[result_argument] = result
        recorder.nodes.append((function, args, kwargs, result))
        return result

    return call


class Graph:
    def __init__(self):
        self._nodes = []

    def capture_begin(self, *args, **kwargs):
        global _recorder
        _recorder = Recorder(self._nodes).__enter__()

    def capture_end(self):
        global _recorder
        _recorder.__exit__(None, None, None)
        _recorder = None

    @torch.inference_mode()
    def replay(self):
        journal.note("replay")
        for function, args, kwargs, captured in self._nodes:
            results = tree_leaves(function(*args, **kwargs))
            for old, new in zip(tree_leaves(captured), results, strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def reset(self):
        self._nodes.clear()


@contextlib.contextmanager
def capture(graph, *args, **kwargs):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def install():
    torch.npu.NPUGraph = Graph
    torch.npu.graph = capture
    torch.npu.is_current_stream_capturing = is_capturing
