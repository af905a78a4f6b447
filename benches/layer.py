"""Times the whole layer on the CPU: the default plan beside vllm-ascend's way, on the same ranks and kernels.

The ranks are threads that share this machine's cores. So a ratio shows how much less work all ranks do
together, and says little of collectives, which are copies here. Each time is the slowest rank's.
"""

import argparse
import json
import subprocess
import sys
from typing import Any

WAYS = {"ours": "", "upstream": "--routes gather --query-split off"}
STEPS = ("prefill", "decode")
CASES = {
    "DeepSeek-V3.2 TP4/PCP2/DCP8": "--model deepseek-v3.2 --tp 4 --pcp 2 --dcp 8",
    "GLM-5.2 TP8": "--model glm-5.2 --tp 8",
    # Without TP, vllm-ascend repeats no work in a prefill. This is its best layout.
    "DeepSeek-V3.2 PCP8/DCP8": "--model deepseek-v3.2 --pcp 8 --dcp 8",
}
SIZES = "--context 16k --chunk 64 --batch 4 --spec 3 --repeats 3"
SMALL_SIZES = "--context 3k --chunk 24 --batch 1 --repeats 1"
# Each way goes first once, and keeps its better time.
ORDER = ("ours", "upstream", "upstream", "ours")


def bench(program: str, options: str) -> dict[str, Any]:
    print(f"bench {options}", file=sys.stderr)
    finished = subprocess.run(
        [program, "bench", "--json", *options.split()], stdout=subprocess.PIPE, check=False
    )
    if finished.returncode != 0:
        sys.exit(f"error: bench {options} failed")
    report: dict[str, Any] = json.loads(finished.stdout)
    return report


def compare(program: str, options: str) -> dict[str, dict[str, float]]:
    reports: dict[str, list[dict[str, Any]]] = {way: [] for way in WAYS}
    for way in ORDER:
        reports[way].append(bench(program, f"{options} {WAYS[way]}"))
    figures = {}
    for step in STEPS:
        seconds = {way: min(report[step]["layer_s"] for report in reports[way]) for way in WAYS}
        figures[step] = {
            "tokens": reports["ours"][0][step]["tokens"],
            "ours_s": seconds["ours"],
            "upstream_s": seconds["upstream"],
            "speedup": seconds["upstream"] / seconds["ours"],
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--small", action="store_true", help="tiny steps, to try the benchmark")
    args = parser.parse_args()
    sizes = SMALL_SIZES if args.small else SIZES
    results = {case: compare(args.program, f"{options} {sizes}") for case, options in CASES.items()}
    if args.json:
        print(json.dumps(results))
        return
    print(f"bench {sizes}")
    print(f"{'case':28} {'step':8} {'tokens':>6} {'ours':>10} {'upstream':>10} {'speed-up':>8}")
    for case, figures in results.items():
        for step, figure in figures.items():
            times = f"{figure['ours_s'] * 1e3:7.0f} ms {figure['upstream_s'] * 1e3:7.0f} ms"
            print(f"{case:28} {step:8} {figure['tokens']:6} {times} {figure['speedup']:7.2f}x")


if __name__ == "__main__":
    main()
