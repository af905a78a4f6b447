"""Stubs for the packages that exist only on an Ascend host, and patches that run after an import."""

import types
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from unittest.mock import MagicMock

STUBBED = {"torch_npu", "acl", "fla_npu", "mooncake", "npugraph_ex"}
# vllm-ascend has a torch fallback for these, which it takes when the name is missing.
ABSENT = {"npu_transpose_batchmatmul"}


def nothing(*args, **kwargs):
    return None


class Stub(types.ModuleType):
    """A vendor module. An operator without a stand-in raises, so that no mock reaches a result."""

    def __getattr__(self, name):
        if name.startswith("__") or name in ABSENT:
            raise AttributeError(name)
        value = MagicMock(name=f"{self.__name__}.{name}")
        if name.startswith(("npu_", "_npu_")):
            value.side_effect = NotImplementedError(f"{self.__name__}.{name} has no stand-in on the CPU")
        setattr(self, name, value)
        return value


class Importer(MetaPathFinder, Loader):
    def __init__(self, patches):
        self._patches = patches

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in STUBBED:
            return ModuleSpec(name, self, is_package=True)
        spec = PathFinder.find_spec(name, path) if name in self._patches else None
        if spec is None:
            return None
        run = spec.loader.exec_module

        def run_then_patch(module):
            run(module)
            self._patches[name](module)

        spec.loader.exec_module = run_then_patch
        return spec

    def create_module(self, spec):
        return Stub(spec.name)

    def exec_module(self, module):
        pass
