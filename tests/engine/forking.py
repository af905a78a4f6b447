"""Starts vLLM in a fork of this process, which spares each engine the imports."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import traceback

EARLY_MODULES = """
vllm.entrypoints.llm
vllm.v1.engine.core
vllm.v1.executor.multiproc_executor
vllm_ascend.worker.worker
vllm_ascend.worker.v2.model_runner
"""
WORKER_MODULES = """
transformers.models.deepseek_v32.modeling_deepseek_v32
transformers.models.glm_moe_dsa.modeling_glm_moe_dsa
vllm.model_executor.layers.quantization.quark.quark
vllm.model_executor.models.deepencoder2
vllm.model_executor.models.transformers
vllm_ascend.core.kv_cache_config_builder
vllm_ascend.models.deepseek_mtp
vllm_ascend.ops.bailing_moe_linear_attn
"""


def warm_up():
    """Imports what a worker does, in its order. The plugin is left off, so that each fork can choose."""
    os.environ.pop("ASCEND_SFA_ENABLE", None)
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for module in EARLY_MODULES.split():
        importlib.import_module(module)
    from vllm.platforms import current_platform
    from vllm_ascend.utils import adapt_patch

    adapt_patch()
    for module in WORKER_MODULES.split():
        importlib.import_module(module)
    current_platform.register_triton_kernel_overrides()
    # vLLM collects garbage many times as it starts, and each time would copy every page of a fork.
    gc.collect()
    gc.freeze()
    # It would undo that after a graph capture and as it shuts down.
    gc.unfreeze = lambda: None


def _on_a_large_stack(work):
    """Calls `work` from a huge frame, which starts a chunk of CPython's stack with room for all later frames.

    A usual chunk has 16 KiB, and each call past its end maps and unmaps another. That slows Triton's
    interpreter greatly.
    """
    return work()


_on_a_large_stack.__code__ = _on_a_large_stack.__code__.replace(co_stacksize=1 << 16)


class Fork:
    """Runs `work()` in a process group of its own, with its output in the file `log`."""

    def __init__(self, work, environment, log):
        context = multiprocessing.get_context("fork")
        self._reader, writer = context.Pipe(duplex=False)
        self._process = context.Process(target=self._main, args=(work, environment, log, writer))
        self._process.start()
        writer.close()

    @staticmethod
    def _main(work, environment, log, writer):
        import ascend_sfa.vllm

        os.setpgrp()
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        # vLLM's log handler holds the stream that this process had, which may be a file of pytest's.
        for number in {1, 2, sys.stdout.fileno(), sys.stderr.fileno()}:
            os.dup2(descriptor, number)
        os.environ.update({"ASCEND_SFA_ENABLE": "1"} | environment)
        try:
            ascend_sfa.vllm.register()
            writer.send((None, _on_a_large_stack(work)))
        except BaseException:
            traceback.print_exc()
            writer.send((traceback.format_exc(), None))

    def is_running(self):
        return self._process.is_alive()

    def result(self, timeout_s):
        if not self._reader.poll(timeout_s):
            raise TimeoutError(f"the engine did not end in {timeout_s} s")
        failure, result = self._reader.recv()
        if failure:
            raise AssertionError(failure)
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        # vLLM gets the time to remove its shared memory.
        self._process.terminate()
        self._process.join(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
