"""Empty stand-ins for the Python packages that exist only on an Ascend host."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock

STUBBED = {"torch_npu", "acl", "fla_npu", "mooncake"}
# vllm-ascend has a torch fallback for these, which it takes when the name is missing.
ABSENT = {"npu_transpose_batchmatmul"}


class StubModule(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__") or name in ABSENT:
            raise AttributeError(name)
        setattr(self, name, MagicMock(name=f"{self.__name__}.{name}"))
        return getattr(self, name)


class StubImporter(MetaPathFinder, Loader):
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in STUBBED else None

    def create_module(self, spec):
        return StubModule(spec.name)

    def exec_module(self, module):
        pass


def install():
    sys.modules["triton"] = None
    import torch

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    sys.meta_path.insert(0, StubImporter())
    import torch_npu

    torch_npu.hifloat8, torch_npu.float8_e8m0fnu, torch_npu.float4_e2m1fn_x2 = 290, 293, 296
    torch.utils.rename_privateuse1_backend("npu")
    torch.npu = MagicMock(Stream=MagicMock, Event=MagicMock, NPUGraph=MagicMock)
    torch.npu.is_available.return_value = False
    torch.npu.current_device.return_value = "cpu"
    torch.npu.device_count.return_value = 0
    torch.version.cann = None
    torch.distributed.is_hccl_available = lambda: True
    # A barrier asks for the accelerator.
    torch._C._get_accelerator = lambda *args, **kwargs: torch.device("cpu")
