"""Times one rank's metadata for a step, beside vllm-ascend's code on one CPU thread. See docs/runner.md."""

import json
import os
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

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
        "row_request": batch.idx_mapping,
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


def leave_out_device_work(runner: Any, tokens: int) -> None:
    """Spares the peer what the planner does not do (RoPE), and the harness's stand-in for a kernel."""
    from vllm_ascend.attention import indexer, sfa_v1

    from ascend_sfa.vllm import _builders

    rope = sfa_v1.get_cos_and_sin_mla(runner.buffers.positions[:tokens])
    for module in sfa_v1, indexer, _builders:
        module.get_cos_and_sin_mla = lambda *args, **kwargs: rope
    tables = runner.pcp.build_attention_context().global_block_tables
    runner.tables.gather_block_tables = lambda *args: tables


def measure(step: dict[str, Any], config: Any, model: Any) -> dict[str, float]:
    from harness.runner import EAGER, BatchExecutionDescriptor, Chunk, Runner
    from vllm_ascend.attention.context_parallel.sfa_cp import AscendSFAPCPDCPMetadataBuilder
    from vllm_ascend.attention.indexer import AscendSFAIndexerMetadataBuilder

    runner, requests = Runner(config, model, blocks=2), step["requests"]
    lengths = [[r[key] for r in requests] for key in ("num_computed", "num_scheduled", "prompt_len")]
    chunks = [Chunk(slot, *sizes) for slot, sizes in enumerate(zip(*lengths, strict=True))]
    for slot, request in enumerate(requests):
        runner.give_blocks(slot, request["block_ids"], overwrite=True)
    inputs = runner.prepare_inputs(chunks)
    unsplit, eager = runner.pcp.global_batch, BatchExecutionDescriptor(EAGER, 0, None)
    leave_out_device_work(runner, inputs[0].num_tokens_after_padding)
    stock_groups = runner.attention_groups((AscendSFAPCPDCPMetadataBuilder, AscendSFAIndexerMetadataBuilder))
    stock_prepare = type(runner.state).prepare_attn.__wrapped__

    def partition() -> Any:
        return runner.pcp.partition_batch(unsplit, eager)

    def peer() -> Any:
        return stock_prepare(
            runner.state, partition(), EAGER, *inputs[1:], [stock_groups], runner.cache_config
        )

    topology = ascend_sfa.Topology(**step["parallel"])
    limits = ascend_sfa.Limits(unsplit.num_tokens, len(requests), step["max_model_len"])
    planner = ascend_sfa.Planner(topology, limits)
    arrays = (
        *np.array(lengths, np.int32),
        runner.tables.block_tables[0].gpu.numpy(),
        runner.tables.num_blocks.np[0],
    )

    def ours() -> ascend_sfa.Metadata:
        planner.split(ascend_sfa.Batch(*arrays))
        return planner.metadata()

    built = peer()
    check_equal(ours(), partition(), runner.pcp, *(built[group.layer_names[0]] for group in stock_groups))

    shape = ascend_sfa.Model("deepseek-v3.2").shape
    layer_config = ascend_sfa.LayerConfig(topology, shape, "bfloat16", limits, host_writes_cache=True)
    communicators = ascend_sfa.local_communicators(topology)
    layer = ascend_sfa.Layer(layer_config, 0, communicators[0], threads=1)
    return best_times(
        {
            "ours_s": ours,
            "peer_s": peer,
            "peer_partition_s": partition,
            "layer_load_s": lambda: layer.load(planner),
            "plugin_s": lambda: runner.metadata((partition(), *inputs[1:])),
        }
    )


def run_case(name: str) -> dict[str, float]:
    from harness.model import deepseek
    from harness.ranks import run_ranks
    from vllm.distributed import get_world_group

    step, model = json.loads((STEPS / f"{name}.json").read_text()), deepseek()
    sizes = tuple(step["parallel"][axis] for axis in ("tp", "pcp", "dcp"))
    # The smallest buffers that fit, since some of the peer's work grows with them.
    limits = {
        "max_model_len": step["max_model_len"],
        "max_num_seqs": len(step["requests"]),
        "max_num_batched_tokens": sum(request["num_scheduled"] for request in step["requests"]),
    }

    def work(config: Any) -> dict[str, float] | None:
        # The other ranks only make up the groups.
        return measure(step, config, model) if get_world_group().rank == 0 else None

    return run_ranks(work, model, sizes, **limits)[0]


def main() -> None:
    # vLLM and gloo log to standard output, which must hold the results alone.
    with os.fdopen(os.dup(1), "w") as out:
        os.dup2(2, 1)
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
