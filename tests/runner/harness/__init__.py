"""Runs the real vllm and vllm-ascend classes on a CPU. Importing this package starts them as a worker does.

Only what needs an NPU is replaced: the vendor's Python packages (`npu_packages`), and the device operators
and Triton kernels (`operators`, `block_tables`).
"""

from . import npu_packages


def _start_worker():
    npu_packages.install()
    # transformers probes for torchvision, so it loads before that name gets a stand-in.
    from transformers import DeepseekV32Model, GlmMoeDsaModel  # noqa: F401
    from vllm.plugins import load_general_plugins

    load_general_plugins()

    import vllm_ascend.ops  # noqa: F401
    from vllm_ascend.utils import adapt_patch

    npu_packages.STUBBED.add("torchvision")
    adapt_patch()

    from vllm.model_executor.models import registry
    from vllm.utils import torch_utils
    from vllm_ascend.patch.worker import patch_distributed

    from . import operators

    patch_distributed.create_hccl_pg_options = lambda name: None
    torch_utils.PIN_MEMORY = False
    registry._run_in_subprocess = lambda inspect: inspect()
    operators.install()


_start_worker()
