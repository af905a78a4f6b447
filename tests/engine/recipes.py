"""The launch recipes that vllm-ascend publishes for our two model types."""

import json
from pathlib import Path

ALL = [
    json.loads(line) for line in (Path(__file__).parents[1] / "data/recipes.jsonl").read_text().splitlines()
]


def obstacle(recipe):
    """What keeps the plugin from serving the recipe, as its warning must name it, or None."""
    if recipe.get("note") == "Ascend 950":
        return "Ascend 950"
    if recipe["speculative"] == "dspark":
        return "speculative method 'dspark'"
    return None
