"""Times a prefix lookup of 1024 chunks at PP2 x DCP8, ours beside vllm-ascend's `lookup_scheduler`.

Both start from the same list of hashes, hand every key to the same Python function as a string, and reduce
its answers. That function stands for the store, and only returns a list of ones.
"""

import argparse
import contextlib
import json
import random
import sys
import time
from collections.abc import Callable
from types import ModuleType

from ascend_sfa import Topology
from ascend_sfa.pool import KeySpace

CHUNKS, SIZES, STAGES, LAYERS = 1024, (8, 1, 8), 2, 61
ROUNDS = 7

Exists = Callable[[list[str]], list[int]]
Lookup = Callable[[Exists], int]


def all_present(keys: list[str]) -> list[int]:
    return [1] * len(keys)


def seconds(lookup: Lookup, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.thread_time()
        lookup(all_present)
        times.append(time.thread_time() - start)
    return min(times)


def measure(stock: ModuleType, layers: int | None) -> dict[str, float]:
    space = KeySpace(stock.MODEL, Topology(*SIZES, pp=STAGES), layers=layers)
    tokens, hashes = CHUNKS * space.chunk_tokens, stock.hashes(CHUNKS)
    # A layer's key names no stage, and with two stages upstream would build each key twice. It gets one.
    worker = stock.make_worker(all_present, SIZES, pp=1 if layers else STAGES, layers=layers)

    def ours(exists: Exists) -> int:
        return space.lookup(tokens, hashes, exists).hit_tokens

    def peer(exists: Exists) -> int:
        worker.m_store.exists = exists
        return stock.stock_lookup(worker, tokens, hashes, use_layerwise=bool(layers))

    keys = compare(ours, peer, tokens)
    rounds = [(seconds(ours, 5), seconds(peer, 1 if layers else 5)) for _ in range(ROUNDS)]
    ours_s, peer_s = map(min, zip(*rounds, strict=True))
    return {"ours_s": ours_s, "peer_s": peer_s, "speedup": peer_s / ours_s, "keys": keys}


def compare(ours: Lookup, peer: Lookup, tokens: int) -> int:
    """Checks that both ask for the same keys, and agree on the hit if one is lost. Returns their count."""
    asked = {ours: [], peer: []}
    for lookup, keys in asked.items():
        assert lookup(lambda batch, keys=keys: keys.extend(batch) or all_present(batch)) == tokens
    assert sorted(asked[ours]) == sorted(asked[peer])
    lost = random.Random(0).choice(asked[peer])

    def one_lost(batch: list[str]) -> list[int]:
        return [int(key != lost) for key in batch]

    assert ours(one_lost) == peer(one_lost) < tokens
    return len(asked[peer])


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench pool", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    as_json = parser.parse_args().json
    # vLLM logs to standard output.
    with contextlib.redirect_stdout(sys.stderr):
        import forking

        forking.warm_up()
        import stock_pool

        results = {"plain": measure(stock_pool, None), "layerwise": measure(stock_pool, LAYERS)}
    if as_json:
        print(json.dumps(results))
        return
    print(f"{'case':<10}{'keys':>9}{'ours ms':>10}{'upstream ms':>13}{'speed-up':>10}")
    for case, row in results.items():
        times = f"{row['ours_s'] * 1e3:>10.2f}{row['peer_s'] * 1e3:>13.1f}"
        print(f"{case:<10}{row['keys']:>9}{times}{row['speedup']:>9.1f}x")


if __name__ == "__main__":
    main()
