"""The launch recipes that vllm-ascend publishes for DeepSeek-V3.2 and GLM-5 (`ALL`), and GLM-5.3-Flash."""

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


def _glm_flash(role, tp, dp, drafts, **changes):
    settings = {
        "source": f"GLM-5.3-Flash-{role}-tp{tp}-dp{dp}",
        "model_type": "glm5_next",
        "role": role,
        "tp": tp,
        "dp": dp,
        "pp": 1,
        "pcp": 1,
        "dcp": 1,
        "block_size": None,
        "max_model_len": 1 << 20,
        "max_num_seqs": 32,
        "speculative": "mtp",
        "speculative_tokens": drafts,
        "main_cache": "int8",
        "index_cache": "auto",
        "index_cache_reuse": False,
        "recompute_scheduler": role == "decode",
        "graph": "NONE" if role == "prefill" else "FULL_DECODE_ONLY",
        "connectors": [] if role == "colocated" else ["MooncakeConnectorV2"],
    }
    return settings | changes


# Read by a model from two versions of vllm-ascend's tutorial for GLM-5.3-Flash, and its nightly test.
GLM_FLASH = [
    _glm_flash("colocated", 8, 1, 3, main_cache="fp8", max_model_len=132096, note="Ascend 950"),
    _glm_flash("colocated", 16, 1, 5),
    _glm_flash("colocated", 16, 1, 5, main_cache="auto", max_model_len=10240, max_num_seqs=128),
    _glm_flash("colocated", 8, 2, 3, main_cache="auto", max_model_len=133120),
    _glm_flash("prefill", 8, 2, 3, max_num_seqs=64),
    _glm_flash("prefill", 8, 2, 5, max_num_seqs=64, index_cache="int8"),
    _glm_flash("prefill", 1, 2, 3, max_num_seqs=64, index_cache="int8", pcp=8),
    _glm_flash("decode", 4, 4, 3),
    _glm_flash("decode", 2, 8, 3, max_num_seqs=40, index_cache="int8"),
]
