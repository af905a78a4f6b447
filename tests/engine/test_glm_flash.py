"""GLM-5.3-Flash, whose linear-attention layers and pooled indexer are the runner's."""

import importlib
import re
from copy import copy
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import workloads
from checkpoints import glm_flash
from offline import assert_one_group_at_a_time, cache_options, decode_graphs, mtp, run
from transformers.models.glm5_next import modeling_glm5_next
from vllm.config import KVTransferConfig

import ascend_sfa

OPTIONS = {"language_model_only": True}
MODULES_THAT_DEMAND_BFLOAT16 = """
vllm_ascend.attention.indexer_kpool
vllm_ascend.models.glm5next.attention
vllm_ascend.models.glm5next.kda
vllm_ascend.models.glm5next.kv_cache
"""


class TorchInFloat32:
    bfloat16 = torch.float32

    def __getattr__(self, name):
        return getattr(torch, name)


def allow_float32(_folder):
    """vllm-ascend demands bfloat16 for this model, whose rounding changes selections and hides faults."""
    for name in MODULES_THAT_DEMAND_BFLOAT16.split():
        importlib.import_module(name).torch = TorchInFloat32()


@pytest.fixture(autouse=True)
def small_reference_chunks(monkeypatch):
    """transformers' linear attention gives the same result in far less time and memory."""
    chunked = partial(modeling_glm5_next.chunk_kimi_delta_attention, chunk_size=8)
    monkeypatch.setattr(modeling_glm5_next, "chunk_kimi_delta_attention", chunked)


def block_size(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context
    # On an NPU, the layer would copy a cache with gaps in every call.
    assert all(layer.kv_cache[0].is_contiguous() for name, layer in layers.items() if name.endswith(".attn"))
    return worker.vllm_config.cache_config.block_size


def assert_the_runner_selected_and_we_attended(engine, has_drafts=False):
    reports = engine.reports()
    for rank in reports:
        calls = rank.stats["attend"]
        assert calls > 0
        assert rank.stats == {"select": 0, "attend": calls, "stock_select": calls, "stock_attend": 0}
        assert rank.count("operator", "pooled indexer") > 0
        assert rank.count("stage", "attention") > 0
        assert bool(rank.count("operator", "attention")) == has_drafts
        assert_one_group_at_a_time(rank.journal)
    return reports


@pytest.mark.parametrize(("sizes", "block"), [((2, 2, 4), 256), ((2, 1, 1), 384)], ids=str)
def test_chunks_a_prefix_hit_and_graphs_match_transformers(sizes, block):
    span = block * sizes[2]
    stem = workloads.text(span + 9)

    def work(engine):
        assert set(engine.on_ranks(block_size)) == {block}
        engine.check([[(workloads.text(38), 4), (stem, 1)]])
        hit, _ = engine.check([[(stem + workloads.text(6), 3), (workloads.text(5), 2)]])
        assert hit.cached_tokens == span
        for rank in assert_the_runner_selected_and_we_attended(engine):
            assert rank.count("replay")
            # Without DCP, only the token split sends queries.
            assert any(a == ("stage", "send_queries") and b[0] == "start" for a, b in pairwise(rank.journal))

    # The limit ends inside a block.
    options = OPTIONS | decode_graphs(2) | {"max_model_len": span + 100}
    outcome = run(work, glm_flash("LF"), sizes, prepare=allow_float32, **options)
    assert "replaces the attention (routes=auto, " in outcome.plugin_lines()[0]


def step_with_another_interleave(worker):
    worker.vllm_config.parallel_config.cp_kv_cache_interleave_size = 768
    with pytest.raises(ascend_sfa.Error, match="interleave from 384 to 768"):
        worker.execute_dummy_batch()


@pytest.mark.parametrize(("sizes", "drafts"), [((2, 1, 2), 1), ((1, 2, 1), 2)], ids=str)
def test_mtp_with_accepted_and_rejected_drafts_matches_transformers(sizes, drafts):
    def work(engine):
        # The first request's drafts cross into the next page, which under DCP is the next rank's.
        page = 384 if sizes[2] > 1 else 128
        engine.check([[(workloads.text(page - 2), 5), (workloads.text(2), 5)]])
        accepted = engine.metric("spec_decode_num_accepted_tokens")
        assert 0 < accepted < engine.metric("spec_decode_num_draft_tokens")
        assert_the_runner_selected_and_we_attended(engine, has_drafts=True)
        if sizes[2] > 1:
            engine.on_ranks(step_with_another_interleave)

    run(work, glm_flash("LF"), sizes, prepare=allow_float32, **OPTIONS, **mtp(drafts))


def test_the_recipes_cache_formats_match_the_stock_attention():
    """In bfloat16 with int8 caches. The stock core is the control in every step."""

    def work(engine):
        assert set(engine.on_ranks(block_size)) == {640}
        engine.generate([[(workloads.text(140), 2), (workloads.text(9), 2)]])
        for rank in engine.reports():
            assert rank.stats["attend"] == rank.stats["stock_attend"] == rank.stats["stock_select"] > 0

    options = OPTIONS | cache_options("int8", "int8") | mtp(1)
    log = run(work, glm_flash(linear_num_heads=8), (2, 1, 1), {"ASCEND_SFA_VERIFY": "99"}, **options).log
    assert len(re.findall(r"verified step \d+ of 99: no selection to compare, largest error", log)) >= 2


def pool_lookups(worker):
    """For each set of cache groups, the hit and the store's calls: with our lookup installed, and stock."""
    from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store import pool_worker

    from ascend_sfa.vllm import pool

    pool.install()
    config = copy(worker.vllm_config)
    config.kv_transfer_config = KVTransferConfig(kv_connector="AscendStoreConnector", kv_role="kv_both")
    caches = worker.model_runner.kv_cache_config
    base = pool_worker.BaseKVPoolWorker
    store_worker = object.__new__(pool_worker.KVPoolWorker)
    with patch.object(base, "_init_backend"):
        base.__init__(store_worker, config, False, caches)

    def look_up(method, groups):
        calls = []
        store_worker.m_store = SimpleNamespace(exists=lambda keys: calls.append(keys) or [1] * len(keys))
        hashes = [f"{number:064x}" for number in range(3)]
        return method(store_worker, 3 * store_worker.hash_block_size, hashes, groups).hit_length, calls

    methods = base.lookup_scheduler, base.lookup_scheduler.__wrapped__
    all_groups = list(range(len(caches.kv_cache_groups)))
    return [[look_up(method, groups) for method in methods] for groups in (all_groups, [0])]


def test_the_pool_lookup_stays_stock():
    """A hit also needs the linear layers' state, which our lookup does not know."""
    options = OPTIONS | {"dtype": "bfloat16"}
    (lookups,) = run(
        lambda engine: engine.on_ranks(pool_lookups), glm_flash("LF"), (1, 1, 1), **options
    ).result
    for ours, stock in lookups:
        assert ours == stock
    hit, calls = lookups[0][0]
    assert hit > 0
    assert len({re.search(r"@group:\d+", key)[0] for keys in calls for key in keys}) > 1
