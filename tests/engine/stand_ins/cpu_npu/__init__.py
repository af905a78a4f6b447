"""Makes a CPU pass for an Ascend device, so that the real vllm and vllm-ascend run on it.

Nothing is imported early: each patch waits for the program's own import of its module.
"""

import sys

from . import imports, patches


def install():
    # The vllm wheel is a CUDA build, and this extension of it needs libcuda.
    sys.modules["vllm.cumem_allocator"] = None
    sys.meta_path.insert(0, imports.Importer(patches.BY_MODULE))
