"""Times one rank's metadata for a step, beside vllm-ascend's code on one CPU thread.

See docs/performance.md.
"""

import contextlib
import json
import os
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import forking
import numpy as np
import torch

import ascend_sfa

CASES = ("decode256", "prefill16k", "mixed")
STEPS = Path(__file__).parents[1] / "tests/data/steps"
ROUNDS, ROUND_S = 7, 0.05
COLUMNS = {
    "ours_s": "ours",
    "peer_s": "vllm-ascend",
    "peer_partition_s": "its partition",
    "layer_load_s": "Layer.load",
    "plugin_s": "plugin",
}


def best_times(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """The least CPU time of each call. They take turns, so that a slow spell of the machine hits them all."""
    timers = {name: timeit.Timer(call, timer=time.thread_time) for name, call in calls.items()}
    counts = {name: max(1, int(ROUND_S / min(timer.repeat(3, 1)))) for name, timer in timers.items()}
    rounds = [{name: timers[name].timeit(n) / n for name, n in counts.items()} for _ in range(ROUNDS)]
    return {name: min(times[name] for times in rounds) for name in calls}


def check_equal(ours: ascend_sfa.Metadata, batch: Any, manager: Any, attention: Any, indexer: Any) -> None:
    context = attention.dcp_context
    stock = {
        "padded_gather_idx": manager._padded_gather_idx,
        "gathered_write_mask": manager._gathered_kv_write_mask,
        "hidden_restore_idx": manager._hidden_restore_idx,
        "row_request": [manager.global_batch.req_ids.index(name) for name in batch.req_ids],
        "query_start_loc": batch.query_start_loc,
        "seq_lens": batch.seq_lens,
        "positions": batch.positions,
        "dcp_seq_lens": context.seq_lens,
        "slot_mapping": context.slot_mapping,
        "local_write_slots": attention.pcp_prolog_local_slots,
        "indexer_slot_mapping": indexer.slot_mapping,
        "kv_gather_block_ids": context.kv_gather_block_ids,
        "block_table": context.block_table,
        "indexer_block_table": indexer.block_table,
        "kv_gather_block_table": context.kv_gather_block_table,
    }
    blocks = manager._block_tables.num_blocks.np[0, batch.idx_mapping_np]
    for name, expected in stock.items():
        actual = getattr(ours, name)
        if name.endswith("table") and expected is not None:
            # Past a request's blocks the stock tables hold stale values.
            columns = blocks * (1 if name == "block_table" else manager.dcp_world_size)
            actual, expected = (
                np.concatenate([row[:count] for row, count in zip(np.asarray(table), columns, strict=True)])
                for table in (actual, expected)
            )
        if not np.array_equal(actual, expected):
            raise AssertionError(f"{name} differs from vllm-ascend's")


def leave_out_device_work(manager: Any, positions: Any) -> None:
    """Spares the peer what the planner does not do (RoPE), and a Triton kernel that is interpreted here."""
    from vllm_ascend.attention import indexer, sfa_v1

    from ascend_sfa.vllm import _builders

    rope = sfa_v1.get_cos_and_sin_mla(positions)
    for module in sfa_v1, indexer, _builders:
        module.get_cos_and_sin_mla = lambda *args, **kwargs: rope
    tables = manager.build_attention_context().global_block_tables
    manager._block_tables.gather_block_tables = lambda *args: tables


def scheduler_output(requests: list[dict[str, Any]]) -> Any:
    from vllm import SamplingParams
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

    output = SchedulerOutput.make_empty()
    for number, request in enumerate(requests):
        prompt = [0] * request["prompt_len"]
        data = NewRequestData(
            req_id=str(number),
            prompt_token_ids=prompt,
            prefill_token_ids=prompt,
            block_ids=(request["block_ids"],),
            num_computed_tokens=request["num_computed"],
            sampling_params=SamplingParams(temperature=0),
            mm_features=[],
            pooling_params=None,
            lora_request=None,
        )
        output.scheduled_new_reqs.append(data)
        output.num_scheduled_tokens[data.req_id] = request["num_scheduled"]
        output.total_num_scheduled_tokens += request["num_scheduled"]
    return output


def run_until_the_metadata(runner: Any, requests: list[dict[str, Any]]) -> tuple[Any, Any]:
    """Lets the runner prepare a step, and returns its calls of `partition_batch` and `prepare_attn`."""
    manager = runner.pcp_manager
    with (
        patch.object(manager, "partition_batch", wraps=manager.partition_batch) as partition,
        patch.object(runner.model_state, "prepare_attn", side_effect=InterruptedError) as prepare,
        contextlib.suppress(InterruptedError),
    ):
        runner.execute_model(scheduler_output(requests))
    return partition.call_args, prepare.call_args


@torch.inference_mode()
def measure(worker: Any, step: dict[str, Any]) -> dict[str, float] | None:
    from ascend_sfa.vllm._engine import Engine, Step

    # The other ranks only make up the groups.
    if worker.rank != 0:
        return None
    runner, requests = worker.model_runner, step["requests"]
    manager, state = runner.pcp_manager, runner.model_state
    partition_call, prepare_call = run_until_the_metadata(runner, requests)
    unsplit = manager.global_batch
    local, *other_arguments = prepare_call.args
    leave_out_device_work(manager, local.positions)
    engine = Engine.of(worker.vllm_config)
    stock_prepare = type(state).prepare_attn.__wrapped__

    def partition() -> Any:
        return manager.partition_batch(*partition_call.args)

    def peer() -> Any:
        # Without our fields, each builder is its stock parent.
        engine.step = Step()
        return stock_prepare(state, partition(), *other_arguments, **prepare_call.kwargs)

    topology = ascend_sfa.Topology(**step["parallel"])
    limits = ascend_sfa.Limits(unsplit.num_tokens, len(requests), step["max_model_len"])
    planner = ascend_sfa.Planner(topology, limits)
    slots = unsplit.idx_mapping_np
    arrays = (
        unsplit.num_computed_tokens_np,
        unsplit.num_scheduled_tokens,
        unsplit.prefill_len_np,
        runner.block_tables.block_tables[0].gpu.numpy()[slots],
        runner.block_tables.num_blocks.np[0, slots],
    )

    def ours() -> ascend_sfa.Metadata:
        planner.split(ascend_sfa.Batch(*arrays))
        return planner.metadata()

    built = {"indexer" in name: metadata for name, metadata in peer().items()}
    check_equal(ours(), partition(), manager, attention=built[False], indexer=built[True])

    shape = ascend_sfa.Model("deepseek-v3.2").shape
    layer_config = ascend_sfa.LayerConfig(
        topology, shape, "bfloat16", limits, host_writes_cache=True, check_steps=False
    )
    communicators = ascend_sfa.local_communicators(topology)
    layer = ascend_sfa.Layer(layer_config, 0, communicators[0], threads=1)
    return best_times(
        {
            "ours_s": ours,
            "peer_s": peer,
            "peer_partition_s": partition,
            "layer_load_s": lambda: layer.load(planner),
            "plugin_s": lambda: state.prepare_attn(partition(), *other_arguments, **prepare_call.kwargs),
        }
    )


def run_case(name: str) -> dict[str, float]:
    import checkpoints
    import offline

    step = json.loads((STEPS / f"{name}.json").read_text())
    sizes = tuple(step["parallel"][axis] for axis in ("tp", "pcp", "dcp"))
    # The smallest buffers that fit, since some of the peer's work grows with them.
    limits = {
        "max_model_len": step["max_model_len"],
        "max_num_seqs": len(step["requests"]),
        "max_num_batched_tokens": sum(request["num_scheduled"] for request in step["requests"]),
    }

    def work(engine: Any) -> Any:
        return engine.on_ranks(measure, step)[0]

    def skip_the_profile_run(_folder: Path) -> None:
        from vllm_ascend.worker.v2.model_runner import NPUModelRunner

        NPUModelRunner.profile_run = lambda *args, **kwargs: None

    model = checkpoints.deepseek(layers=1, max_position_embeddings=step["max_model_len"])
    options = {"prepare": skip_the_profile_run, "kv_cache_memory_bytes": 128 << 20, "dtype": "bfloat16"}
    return offline.run(work, model, sizes, **limits, **options).result


def main() -> None:
    # vLLM and gloo log to standard output, which must hold the results alone.
    with os.fdopen(os.dup(1), "w") as out:
        os.dup2(2, 1)
        forking.warm_up()
        results = {name: run_case(name) for name in CASES}
        if "--json" in sys.argv:
            print(json.dumps(results), file=out)
            return
        print(f"{'ms':<12}", *(f"{title:>14}" for title in COLUMNS.values()), f"{'speed-up':>10}", file=out)
        for name, times in results.items():
            cells = (f"{times[key] * 1e3:>14.3f}" for key in COLUMNS)
            print(f"{name:<12}", *cells, f"{times['peer_s'] / times['ours_s']:>9.0f}x", file=out)


if __name__ == "__main__":
    main()
