"""Draws the speed-ups in the output of `scripts/bench NAME --json` as an SVG, on standard output.

usage: python3 benches/plot.py kernels.json planner.json pool.json > docs/performance.svg
"""

import argparse
import json
import math
from html import escape
from pathlib import Path

PEERS = {"kernels": "PyTorch", "planner": "vllm-ascend", "pool": "vllm-ascend"}
WIDTH, LEFT, RIGHT, ROW = 640, 170, 60, 20
STYLE = (
    "text{font:12px sans-serif;fill:#24292f}.group{font-weight:bold}.end{text-anchor:end}"
    ".tick{text-anchor:middle}line{stroke:#d0d7de}.bar{fill:#2f6fb3}"
)


def speedups(path: Path) -> dict[str, float]:
    ratios = {case: row["peer_s"] / row["ours_s"] for case, row in json.loads(path.read_text()).items()}
    if not ratios or min(ratios.values()) <= 0:
        raise ValueError("it has no cases, or a time that is not positive")
    return ratios


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{style}">{escape(content)}</text>'


def draw(groups: dict[str, dict[str, float]]) -> str:
    """Bars start at 1x on a logarithmic axis, so a loss points left."""
    powers = [math.log10(ratio) for ratios in groups.values() for ratio in ratios.values()]
    low, high = min(0, math.floor(min(powers))), max(1, math.ceil(max(powers)))

    def place(ratio: float) -> float:
        return LEFT + (math.log10(ratio) - low) / (high - low) * (WIDTH - LEFT - RIGHT)

    shapes, y = [], 0
    for name, ratios in groups.items():
        y += ROW + 4
        shapes.append(text(8, y, f"{name}: speed-up over {PEERS.get(name, 'its peer')}", "group"))
        for case, ratio in ratios.items():
            y += ROW
            start, end = sorted((place(1), place(ratio)))
            shapes += [
                text(LEFT - 8, y, case, "end"),
                f'<rect x="{start:.1f}" y="{y - 11}" width="{end - start:.1f}" height="14" class="bar"/>',
                text(end + 5, y, f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"),
            ]
    axis = []
    for tick in (10**power for power in range(low, high + 1)):
        x = place(tick)
        axis += [
            f'<line x1="{x:.0f}" x2="{x:.0f}" y1="30" y2="{y + 10}"/>',
            text(x, y + 24, f"{tick:g}x", "tick"),
        ]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 34}" role="img">'
    frame = ["<title>Speed-up over each peer</title>", '<rect width="100%" height="100%" fill="white"/>']
    return "\n".join([head, f"<style>{STYLE}</style>", *frame, *axis, *shapes, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="+", type=Path, help="one file for each benchmark, named after it")
    groups = {}
    for path in parser.parse_args().results:
        try:
            groups[path.stem] = speedups(path)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
            parser.error(f"{path} is not a benchmark's JSON: {error!r}")
    print(draw(groups))


if __name__ == "__main__":
    main()
