"""Times both CPU kernels in bf16, beside the fastest of several PyTorch formulations on the same threads.

Each formulation's result is compared with ours first. Times are the best wall time of several rounds.
The indexer does most of its products in integers, so its share of the FMA peak can pass 100%.
"""

import argparse
import ctypes
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
from kernels_peer import Formulations, attention_formulations, indexer_formulations
from torch import Tensor

import ascend_sfa

KEYS, TOPK, BLOCK_SIZE = 32768, 2048, 128
LATENT, ROPE, INDEX_HEADS, INDEX_WIDTH = 512, 64, 64, 128
ROUNDS, FINALISTS = 5, 3


@dataclass
class Case:
    ours: Callable[[], Tensor]
    peers: Formulations
    agree: Callable[[Tensor, Tensor, str], bool]
    flops: int


def random(*shape: int) -> Tensor:
    return torch.randn(shape).bfloat16()


def paged_rows(rows: int, queries: int) -> dict[str, Tensor]:
    return {
        "block_table": torch.randperm(rows * KEYS // BLOCK_SIZE, dtype=torch.int32).view(rows, -1),
        "cum_query_lens": torch.arange(1, rows + 1, dtype=torch.int32) * queries,
        "seq_lens": torch.full((rows,), KEYS, dtype=torch.int32),
    }


def attention(queries: int, heads: int, dtypes: list[torch.dtype]) -> Case:
    indices = torch.stack([torch.randperm(KEYS - queries, dtype=torch.int32)[:TOPK] for _ in range(queries)])
    tensors = {
        "q_nope": random(queries, heads, LATENT),
        "q_rope": random(queries, heads, ROPE),
        "latent_cache": random(KEYS // BLOCK_SIZE, BLOCK_SIZE, 1, LATENT),
        "rope_cache": random(KEYS // BLOCK_SIZE, BLOCK_SIZE, 1, ROPE),
        "topk_indices": indices[:, None],
    }
    options = {**paged_rows(1, queries), "scale": (LATENT + ROPE) ** -0.5}
    ours = partial(ascend_sfa.sparse_attention, *tensors.values(), **options)
    flops = 2 * queries * heads * TOPK * (2 * LATENT + ROPE)
    return Case(ours, attention_formulations(tensors | options, dtypes), same_output, flops)


def indexer(rows: int, queries: int, dtypes: list[torch.dtype]) -> Case:
    tensors = {
        "q": random(rows * queries, INDEX_HEADS, INDEX_WIDTH),
        "weights": random(rows * queries, INDEX_HEADS),
        "key_cache": random(rows * KEYS // BLOCK_SIZE, BLOCK_SIZE, 1, INDEX_WIDTH),
    }
    options = {**paged_rows(rows, queries), "topk": TOPK}
    ours = partial(ascend_sfa.lightning_indexer, *tensors.values(), **options)
    flops = 2 * rows * sum(KEYS - later for later in range(queries)) * INDEX_HEADS * INDEX_WIDTH
    return Case(ours, indexer_formulations(tensors | options, dtypes), same_selection, flops)


CASES = {
    "attention_128_heads": partial(attention, 32, 128),
    "attention_16_heads": partial(attention, 32, 16),
    "indexer_prefill": partial(indexer, 1, 64),
    "indexer_decode": partial(indexer, 8, 1),
    "attention_one_query": partial(attention, 1, 128),
    "indexer_one_query": partial(indexer, 1, 1),
}


# A peer that rounds its intermediates to 16 bits is allowed the error that this causes.
def same_output(ours: Tensor, theirs: Tensor, name: str) -> bool:
    error = (ours.float() - theirs.float()).abs().max() / ours.float().abs().max()
    return bool(error <= (1 / 128 if "float32" in name else 1 / 16))


def same_selection(ours: Tensor, theirs: Tensor, name: str) -> bool:
    shared = min(int(torch.isin(a.unique(), b).sum()) for a, b in zip(ours.long(), theirs, strict=True))
    return shared >= (TOPK - 1 if "float32" in name else 0.97 * TOPK)


def seconds(work: Callable[[], object], budget: float) -> float:
    """The best time of one call, or of as many as fit the budget."""
    times: list[float] = []
    while not times or sum(times) < budget:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def promising_dtypes() -> list[torch.dtype]:
    """Without instructions for them, 16-bit products are so slow that trying them would fill the run."""
    times = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        queries, keys = torch.randn(128, LATENT).to(dtype), torch.randn(TOPK, LATENT).to(dtype)
        times[dtype] = seconds(partial(torch.mm, queries, keys.T), 0.3)
    return [dtype for dtype, taken in times.items() if taken <= 5 * times[torch.float32]]


def peak_flops(library: ctypes.CDLL, threads: int) -> float:
    library.multiply_add.restype = ctypes.c_double
    burst = partial(library.multiply_add, ctypes.c_long(4_000_000), ctypes.c_float(1e-9))
    with ThreadPoolExecutor(threads) as pool:
        taken = seconds(lambda: list(pool.map(lambda _: burst(), range(threads))), 0.3)
    return threads * burst() / taken


def measure(case: Case, threads: int) -> dict:
    expected = case.ours()
    for name, peer in case.peers.items():
        if not case.agree(expected, peer(), name):
            sys.exit(f"error: our result differs from PyTorch's ({name})")
    finalists = sorted(case.peers, key=lambda name: seconds(case.peers[name], 0.2))[:FINALISTS]
    # In turns, so that a busy spell on the machine hits both sides.
    runs = {"ours": case.ours} | {name: case.peers[name] for name in finalists}
    rounds = [{name: seconds(run, 0.3) for name, run in runs.items()} for _ in range(ROUNDS)]
    best = {name: min(times[name] for times in rounds) for name in runs}
    ours_s, peer = best.pop("ours"), min(best, key=best.__getitem__)
    ascend_sfa.set_num_threads(1)
    one_thread_s = seconds(case.ours, 1.0)
    ascend_sfa.set_num_threads(threads)
    return {
        "ours_s": ours_s,
        "peer_s": best[peer],
        "speedup": best[peer] / ours_s,
        "peer": peer,
        "gflops": case.flops / ours_s / 1e9,
        "threads": threads,
        "thread_speedup": one_thread_s / ours_s,
    }


def print_table(results: dict[str, dict]) -> None:
    columns = f"{'case':<21}{'ours ms':>9}{'PyTorch ms':>12}{'speed-up':>10}{'of peak':>9}{'threads':>9}"
    print(columns, " fastest peer")
    for case, row in results.items():
        times = f"{row['ours_s'] * 1e3:>9.2f}{row['peer_s'] * 1e3:>12.2f}{row['speedup']:>9.2f}x"
        print(f"{case:<21}{times}{row['share_of_peak']:>9.0%}{row['thread_speedup']:>8.2f}x  {row['peer']}")
    print(f"FMA peak: {row['peak_gflops']:.0f} GFLOP/s on {row['threads']} threads.", end=" ")
    print("The threads column is our speed-up over one thread.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench kernels", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for both sides")
    parser.add_argument("--case", action="append", choices=CASES, help="run only this case; may be repeated")
    parser.add_argument("--peak-library", type=ctypes.CDLL, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()
    ascend_sfa.set_num_threads(args.threads)
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    dtypes, results, peak = promising_dtypes(), {}, 0.0
    for name in args.case or CASES:
        print(f"measuring {name}", file=sys.stderr)
        with torch.inference_mode():
            results[name] = measure(CASES[name](dtypes), args.threads)
        peak = max(peak, peak_flops(args.peak_library, args.threads) / 1e9)
    for row in results.values():
        row |= {"peak_gflops": peak, "share_of_peak": row["gflops"] / peak}
    if args.json:
        print(json.dumps(results))
    else:
        print_table(results)


if __name__ == "__main__":
    main()
