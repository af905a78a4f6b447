"""`ASCEND_SFA_INDEXER_SHARDS=0`."""

import re

import pytest
import workloads
from checkpoints import glm
from offline import DEFAULTS, cache_options, decode_graphs, mtp, run

# The float32 bytes of a token in one layer's caches.
MAIN_ROW, INDEX_ROW = 4 * 576, 4 * 128


@pytest.mark.parametrize(
    ("sizes", "has_mtp"), [((2, 2, 4), False), ((1, 2, 2), True)], ids=["our-builders", "mtp"]
)
def test_a_sharded_indexer_matches_transformers_and_holds_more_tokens(sizes, has_mtp):
    dcp = sizes[2]
    # With MTP, vLLM computes the last block of a hit again.
    stem = workloads.text((1 + has_mtp) * 128 * dcp + 9)

    def work(engine):
        engine.check([[(stem, 1), (workloads.text(126), 4)]])
        (hit,) = engine.check([[(stem + workloads.text(7), 3)]])
        assert hit.cached_tokens >= 128 * dcp
        assert all(rank.count("replay") for rank in engine.assert_our_core_ran())
        return engine.llm.llm_engine.vllm_config.cache_config.num_gpu_blocks

    options = mtp() | decode_graphs(6) if has_mtp else decode_graphs(2)
    blocks, log = run(work, glm("FSF"), sizes, {"ASCEND_SFA_INDEXER_SHARDS": "0"}, **options)

    mtp_layer = has_mtp * (MAIN_ROW + dcp * INDEX_ROW)
    sharded = 3 * MAIN_ROW + 2 * INDEX_ROW + mtp_layer
    replicated = 3 * MAIN_ROW + 2 * dcp * INDEX_ROW + mtp_layer
    assert blocks == DEFAULTS["kv_cache_memory_bytes"] // (128 * sharded)
    assert blocks > DEFAULTS["kv_cache_memory_bytes"] // (128 * replicated)
    assert re.findall(r"holds (\S+) times the tokens", log) == [f"{replicated / sharded:.1f}"]
    assert "only the int8 indexer gives exact scores" in log


def test_with_int8_caches_sharding_changes_no_answer():
    """The control is the whole cache, which `test_recipes.py` holds against stock vllm-ascend."""
    stem = workloads.text(2 * 256 + 9)

    def work(engine):
        answers = engine.generate([[(stem, 1), (workloads.text(126), 4)], [(stem + workloads.text(7), 3)]])
        assert answers[-1].cached_tokens >= 256
        assert all(rank.count("replay") for rank in engine.assert_our_core_ran())
        return answers, engine.llm.llm_engine.vllm_config.cache_config.num_gpu_blocks

    def outcome(shards):
        options = cache_options("int8", "int8") | mtp(1) | decode_graphs(4)
        return run(work, glm("FS"), (1, 2, 2), {"ASCEND_SFA_INDEXER_SHARDS": shards}, **options)

    (whole_answers, whole_blocks), _ = outcome("1")
    (answers, blocks), log = outcome("0")
    assert answers == whole_answers
    assert blocks > whole_blocks
    gain = f"holds {blocks / whole_blocks:.1f} times the tokens. Ranks exchange their best keys"
    assert gain in log
