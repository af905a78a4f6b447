"""Runs `ascend-sfa bench` at two sizes, and divides the growth of time and memory by that of the work.

A ratio of 1 or less means that the cost grows no faster than the work. For time, the work is the pairs that
all ranks score; as ranks are added it is their number, since each takes part in every step. For memory, it
is the caches of all ranks.
"""

import argparse
import json
import os
import subprocess
import sys
from typing import Any

# What grows: the options of the small run and of the large one.
CASES = {
    "context": ("--context 104858", "--context 1m"),
    "batch": ("--context 16k --batch 4", "--context 16k --batch 40"),
    "ranks": ("--tp 2 --pcp 3 --dcp 6", "--tp 2 --pcp 32 --dcp 64"),
}


def measure(program: str, options: str) -> dict[str, Any]:
    print(f"bench {options}", file=sys.stderr)
    command = [program, "bench", "--json", "--chunk", "16", *options.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"error: bench {options} failed")
    return {**json.loads(output), "peak_bytes": usage.ru_maxrss * 1024}


def growth(small: float, large: float, work: float) -> dict[str, float]:
    return {"small": small, "large": large, "work_growth": work, "ratio": large / small / work}


def compare(case: str, small: dict[str, Any], large: dict[str, Any]) -> dict[str, dict[str, float]]:
    ranks = len(large["decode"]["scored_pairs"]) / len(small["decode"]["scored_pairs"])
    figures = {}
    for step in ["decode"] if case == "batch" else ["decode", "prefill"]:
        pairs = sum(large[step]["scored_pairs"]) / sum(small[step]["scored_pairs"])
        work = ranks if case == "ranks" else pairs
        figures[f"{step}_s"] = growth(small[step]["step_s"], large[step]["step_s"], work)
    caches = ranks * large["cache_bytes"] / small["cache_bytes"]
    figures["peak_bytes"] = growth(small["peak_bytes"], large["peak_bytes"], caches)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = {
        case: compare(case, measure(args.program, small), measure(args.program, large))
        for case, (small, large) in CASES.items()
    }
    if args.json:
        print(json.dumps(results))
        return
    print(f"{'case':8} {'figure':11} {'small':>10} {'large':>10} {'work grew':>10} {'ratio':>6}")
    for case, figures in results.items():
        for name, figure in figures.items():
            sizes = f"{figure['small']:10.3g} {figure['large']:10.3g}"
            print(f"{case:8} {name:11} {sizes} {figure['work_growth']:9.1f}x {figure['ratio']:6.2f}")


if __name__ == "__main__":
    main()
