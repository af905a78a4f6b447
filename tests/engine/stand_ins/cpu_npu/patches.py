"""What changes in each module once it has been imported."""

import logging
import os
import types
from pathlib import Path

from .imports import STUBBED, nothing

BY_MODULE = {}


def after(module):
    def register(patch):
        BY_MODULE[module] = patch
        return patch

    return register


@after("torch")
def _torch(_module):
    from . import collectives, device, graphs

    device.install()
    graphs.install()
    collectives.install()

    from . import operators

    operators.install()


@after("triton")
def _triton(_module):
    from . import interpreter

    interpreter.install()


@after("vllm.triton_utils.importing")
def _has_triton(module):
    module.HAS_TRITON = True


@after("vllm.logger")
def _skip_unchanged_log_levels(_module):
    # Each call visits every logger, and vLLM makes one for each of its thousands.
    stock = logging.Logger.setLevel

    def set_level(logger, level):
        if level != logger.level:
            stock(logger, level)

    logging.Logger.setLevel = set_level


@after("vllm.utils.torch_utils")
def _custom_ops(module):
    from .graphs import CUSTOM_OPS

    stock = module.direct_register_custom_op

    def register(op_name, op_func, *args, **kwargs):
        CUSTOM_OPS[f"vllm::{op_name}"] = op_func
        if kwargs.get("dispatch_key") == "PrivateUse1":
            kwargs["dispatch_key"] = "CPU"
        return stock(op_name, op_func, *args, **kwargs)

    module.direct_register_custom_op = register


@after("vllm.model_executor.models.registry")
def _inspect_models_in_place(module):
    # vLLM starts a new Python for this so as not to touch the device, which would repeat all the imports.
    module._run_in_subprocess = lambda inspect: inspect()


@after("vllm.distributed.device_communicators.shm_broadcast")
def _sleep_when_idle(module):
    # With more ranks than cores, a reader that spins starves the rank that it waits for.
    module.SpinCondition.__init__.__defaults__ = (0,)


@after("vllm_ascend.platform")
def _platform(module):
    module.NPUPlatform.device_type = "cpu"
    module.NPUPlatform.dispatch_key = "CPU"
    module.NPUPlatform.graph_pool_handle = staticmethod(lambda: (0, 1))


@after("vllm_ascend.logger")
def _logging(module):
    module.configure_ascend_file_logging = nothing
    # This takes seconds, as it sets the level of every logger and each time visits all the others.
    module.apply_ascend_log_level = nothing


@after("vllm_ascend.observability.runtime_config.config")
def _no_files_in_the_working_folder(module):
    module.default_runtime_root = lambda: Path(os.environ["VLLM_CACHE_ROOT"], "runtime")
    module._reject_unsafe_path = lambda path, label: path.expanduser().resolve()


@after("vllm_ascend.ascend_config")
def _no_vendor_compiler(module):
    stock = module.AscendCompilationConfig.__init__

    def init(config, *args, **kwargs):
        stock(config, *args, **kwargs)
        for name in "enable_npugraph_ex", "fuse_norm_quant", "fuse_qknorm_rope", "fuse_muls_add":
            setattr(config, name, False)

    module.AscendCompilationConfig.__init__ = init


@after("vllm_ascend.utils")
def _utils(module):
    module.create_hccl_pg_options = nothing
    module.check_ascend_device_type = nothing
    module._CUSTOM_OP_ENABLED = False
    module.weak_ref_tensor = lambda tensor: tensor


@after("vllm_ascend.ops.triton.triton_utils")
def _device_properties(module):
    module._NUM_AICORE = module._NUM_VECTORCORE = 2
    module._UB_SIZE_BYTES = module.DEFAULT_UB_SIZE_BYTES


@after("vllm_ascend.patch.worker.patch_distributed")
@after("transformers.models.glm5_next.configuration_glm5_next")
def _torchvision(_module):
    # Only now: transformers must not find it. vllm-ascend's vision patches follow, or GLM-5.3-Flash's model.
    import transformers.utils

    transformers.utils.is_torchvision_available()
    STUBBED.add("torchvision")


@after("vllm_ascend.worker.worker")
def _worker(module):
    import torch

    from . import device, journal

    worker_class = module.NPUWorker
    stock_join = module.init_distributed_environment
    stock_init_device = worker_class._init_device
    stock_profile = worker_class.determine_available_memory

    def join_over_gloo(size, rank, method, local_rank, _backend):
        return stock_join(size, rank, method, local_rank, "gloo")

    def init_device(worker):
        stock_init_device(worker)
        return torch.device("cpu")

    def profile_memory(worker):
        journal.note("profile")
        device.memory.used_bytes = sum(weight.nbytes for weight in worker.get_model().parameters())
        return stock_profile(worker)

    module.init_distributed_environment = join_over_gloo
    module.bind_cpus = nothing
    worker_class._init_device = init_device
    worker_class.determine_available_memory = profile_memory
    worker_class._warm_up_atb = nothing


@after("vllm_ascend.model_executor.warmup.kernel_warmup")
def _compile_nothing_ahead(module):
    # The interpreter compiles nothing. The runner's warm-up steps still run.
    module.kernel_warmup = nothing


@after("vllm_ascend.attention.indexer")
def _indexer_rope(module):
    from .graphs import launch
    from .operators import basic

    module.rope_forward_triton_siso = launch(basic.rope_forward_triton_siso)


@after("vllm_ascend.attention.indexer_kpool")
def _pooled_indexer_package(module):
    # The import only registers two operators. A stub of the whole package would divert other models' paths.
    stock = module.import_module
    module.import_module = lambda name: None if name == "cann_ops_transformer" else stock(name)


@after("vllm_ascend.ops.triton.glm5_next_cann_keypool")
def _pooled_selection(module):
    from .operators.hybrid_kernels import Kernel, pack_indices

    # It has a program for each token, so decodes and short prompts can afford the real one.
    module._pack_indices_kernel = Kernel(module._pack_indices_kernel, pack_indices, real_programs=16)


@after("vllm.v1.worker.utils")
def _zero_new_blocks(module):
    from .operators.hybrid_kernels import Kernel, zero_blocks

    module._zero_kv_blocks_kernel = Kernel(module._zero_kv_blocks_kernel, zero_blocks)


@after("vllm_ascend.ops.fused_rms_norm_gated")
def _gated_norm(module):
    from .operators import hybrid_kernels

    module.rms_norm_gated = hybrid_kernels.rms_norm_gated


@after("vllm_ascend.models.glm5next.mtp")
def _mtp_input_norm(module):
    from .operators import hybrid_kernels

    module.fused_eh_norm = hybrid_kernels.fused_eh_norm


@after("vllm_ascend.ops.triton.sparse_index_remap")
def _stock_remap(module):
    from .graphs import launch
    from .operators import attention

    module.remap_sparse_indices_triton = launch(attention.remap_sparse_indices_triton)


@after("vllm_ascend.ops.triton.dcp.dcp_a2a")
def _stock_merge(module):
    # Two guards of the stock DCP merge ask for an NPU tensor. Its kernels run as they are.
    for function in vars(module).values():
        if isinstance(function, types.FunctionType) and function.__module__ == module.__name__:
            constants = tuple("cpu" if value == "npu" else value for value in function.__code__.co_consts)
            function.__code__ = function.__code__.replace(co_consts=constants)


@after("ascend_sfa.vllm._engine")
def _layer(module):
    from .layer import RecordedLayer

    stock = module.Layer
    module.Layer = lambda *args, **kwargs: RecordedLayer(stock(*args, threads=1, **kwargs))
