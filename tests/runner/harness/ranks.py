"""Forks one process for each rank and joins them in vLLM's groups, over gloo on loopback."""

import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait

from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.engine.arg_utils import EngineArgs
from vllm_ascend.ascend_config import init_ascend_config
from vllm_ascend.utils import register_ascend_customop

TIMEOUT_S = 300


def engine_config(model, sizes, folder, **options):
    """The configuration that `vllm serve` derives for (TP, PCP, DCP) and these engine arguments."""
    tp, pcp, dcp = sizes
    model.config.save_pretrained(folder)
    defaults = {
        "dtype": "float32",
        "enforce_eager": True,
        "block_size": 128,
        "max_model_len": 2048,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 1024,
    }
    config = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        tensor_parallel_size=tp,
        prefill_context_parallel_size=pcp,
        decode_context_parallel_size=dcp,
        distributed_executor_backend="mp",
        **defaults | options,
    ).create_engine_config()
    init_ascend_config(config)
    return config


def join_groups(sizes, rank, folder):
    tp, pcp, dcp = sizes
    # Nothing here broadcasts objects, and the queues would leave shared memory behind.
    MessageQueue.create_from_process_group = lambda *args, **kwargs: None
    distributed.init_distributed_environment(tp * pcp, rank, f"file://{folder}/store", rank, backend="gloo")
    distributed.initialize_model_parallel(
        tensor_model_parallel_size=tp,
        prefill_context_model_parallel_size=pcp,
        decode_context_model_parallel_size=dcp,
        backend="gloo",
    )
    for group in distributed.get_tp_group(), distributed.get_pcp_group(), distributed.get_dcp_group():
        group.use_custom_op_call = False


class RankFailed(Exception):
    pass


def run_ranks(work, model, sizes, env=None, **options):
    """Returns `work(vllm_config)` of every rank. The first failure ends all ranks and is raised."""

    def main(rank, folder, pipe):
        try:
            os.environ.update(env or {})
            config = engine_config(model, sizes, f"{folder}/model{rank}", **options)
            with set_current_vllm_config(config):
                register_ascend_customop(config)
                join_groups(sizes, rank, folder)
                result = work(config)
                distributed.get_world_group().barrier()
            pipe.send((None, result))
        except BaseException:
            pipe.send((traceback.format_exc(), None))

    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        processes, pending, results = [], {}, {}
        try:
            for rank in range(sizes[0] * sizes[1]):
                reader, writer = fork.Pipe(duplex=False)
                processes.append(fork.Process(target=main, args=(rank, folder, writer)))
                processes[-1].start()
                writer.close()
                pending[reader] = rank
            while pending:
                ready = wait(pending, TIMEOUT_S)
                if not ready:
                    raise RankFailed(f"ranks {list(pending.values())} did not end in {TIMEOUT_S} s")
                rank = pending.pop(ready[0])
                failure, results[rank] = ready[0].recv()
                if failure:
                    raise RankFailed(f"rank {rank}: {failure}")
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [results[rank] for rank in sorted(results)]
