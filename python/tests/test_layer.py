"""The layer on the CPU, with a thread for each rank."""

import numpy as np
import pytest
import torch
from oracle import attend, fixture, quantized, random_request, select
from serving import Rank, config_for, on_every_rank

from ascend_sfa import Cache, GraphShape, Topology, cost, routes

ALONE = Topology(block_size=16)
FOUR = Topology(2, 2, 4, block_size=16)
SHARDED = Topology(2, 2, 4, block_size=16, interleave=4, indexer_shards=2)


@pytest.mark.parametrize(
    ("name", "dtype", "topology", "options"),
    [
        ("dsv32_real_dims", torch.bfloat16, Topology(), {}),
        ("dsv32_small", torch.float32, FOUR, {"routes": "gather", "query_split": "off"}),
        ("dsv32_small", torch.bfloat16, Topology(1, 2, 1), {}),
        ("glm_long", torch.float32, SHARDED, {"routes": "least-bytes", "query_split": "on"}),
        ("glm_pooled", torch.bfloat16, FOUR, {}),
        ("glm_pooled", torch.bfloat16, SHARDED, {"routes": "least-bytes", "query_split": "on"}),
    ],
)
def test_every_rank_matches_transformers(name, dtype, topology, options):
    request = fixture(name, dtype)
    on_every_rank(request, config_for(request, topology, **options), Rank.serve)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_numpy_in_gives_numpy_out(backend):
    request = random_request(60, 0)
    rank = Rank(request, config_for(request, ALONE), backend=backend)
    assert rank.layer.backend.startswith(backend)
    cache = rank.new_cache(library="numpy")
    for step in rank.steps:
        positions, inputs = rank.load(step)
        out, topk = rank.layer.forward(**{name: x.numpy() for name, x in inputs.items()}, cache=cache)
        assert type(out) is type(topk) is np.ndarray
        rank.check(positions, out, topk)


def test_the_stages_one_by_one_give_the_same_result():
    def work(rank):
        layer, cache = rank.layer, rank.new_cache()
        for step in rank.steps:
            positions, x = rank.load(step)
            new = x["kv_latent"], x["k_rope"], x["index_k"]
            layer.exchange(*new)
            layer.write(*new, cache=cache)
            topk = layer.select(x["index_q"], x["index_weights"], Cache(indexer=cache.indexer))
            layer.remap(topk)
            out = layer.attend(x["q_nope"], x["q_rope"], Cache(main=cache.main), topk)
            layer.merge(out)
            rank.check(positions, out, topk)

    request = random_request(150, 1)
    on_every_rank(request, config_for(request, SHARDED), work)


def test_a_host_that_writes_the_caches_passes_only_queries():
    def work(rank):
        cache = caches[rank.rank]
        for step in rank.steps:
            positions, x = rank.load(step)
            topk = rank.layer.select(x["index_q"], x["index_weights"], cache)
            for reuse_remap in (False, True):
                out = rank.layer.attention(x["q_nope"], x["q_rope"], cache, topk, reuse_remap=reuse_remap)
                rank.check(positions, out, topk)
            keys = {"kv_latent": None, "k_rope": None, "index_k": None}
            rank.check(positions, *rank.layer.forward(**x | keys, cache=cache))

    request = random_request(150, 2)
    caches = on_every_rank(request, config_for(request, FOUR), Rank.serve)
    on_every_rank(request, config_for(request, FOUR, host_writes_cache=True), work)


def test_a_later_layer_shares_the_top_k_and_scores_nothing():
    def work(rank):
        first, second = rank.new_cache(), rank.new_cache(has_indexer=False)
        assert second.indexer == ()
        for step in rank.steps:
            positions, x = rank.load(step)
            _, topk = rank.layer.forward(**x, cache=first)
            scored = rank.layer.scored_pairs
            # Negating queries and keys keeps the softmax and negates the output.
            negated = (-x[name] for name in ("q_nope", "q_rope", "kv_latent", "k_rope"))
            out, shared = rank.layer.forward(*negated, second, topk=topk)
            assert shared is topk
            assert rank.layer.scored_pairs == scored
            rank.check(positions, -out, topk)

    request = random_request(150, 3)
    on_every_rank(request, config_for(request, FOUR), work)


def test_rope_width_zero_has_no_rope_cache():
    request = random_request(150, 4, rope=0)
    caches = on_every_rank(request, config_for(request, FOUR), Rank.serve)
    assert [plane.shape[1:] for plane in caches[0].main] == [(16, 1, 128)]


def test_int8_caches_hold_what_the_vendor_layouts_hold():
    request = random_request(150, 5, latent=256)
    values, scales = quantized(request.kv_latent, 128)
    request.kv_latent = values * scales.repeat_interleave(128, -1)
    request.index_q[..., 0] = request.index_k[..., 0] = 127  # Both then quantise without loss.
    request.topk = select(request, 8)
    request.out, _ = attend(request, request.topk)
    config = config_for(request, SHARDED, kv_cache="int8", index_cache="int8")
    (packed,), (keys, key_scales) = on_every_rank(request, config, Rank.serve)[0]
    assert (packed.dtype, packed.shape[-1]) == (torch.int8, 256 + 16 * 4 + 2 * 4)
    assert (keys.dtype, key_scales.dtype) == (torch.int8, torch.float16)


def test_planes_and_outputs_may_be_columns_of_the_callers_buffers():
    request = random_request(60, 6)
    rank = Rank(request, config_for(request, ALONE))
    latent, rope, keys = torch.full((rank.num_blocks, 16, 1, 176), torch.nan).split([128, 16, 32], -1)
    out, topk = (
        torch.full((4, 70, 128), 7.0).transpose(0, 1),
        torch.full((70, 12), 7, dtype=torch.int32)[:, :8],
    )
    for step in rank.steps:
        positions, inputs = rank.load(step)
        results = rank.layer.forward(**inputs, cache=Cache((latent, rope), (keys,)), out=out, topk=topk)
        assert (results[0] is out, results[1] is topk) == (True, True)
        rank.check(positions, out[: len(positions)], topk[: len(positions)])
    assert (out[60:] == 7).all()


def test_new_results_are_padded_where_the_inputs_are_longer_than_the_step():
    request = random_request(60, 7)
    rank = Rank(request, config_for(request, ALONE))
    positions, inputs = rank.load(rank.steps[0])
    out, topk = rank.layer.forward(
        **{name: torch.cat([x, x]) for name, x in inputs.items()}, cache=rank.new_cache()
    )
    assert len(out) == len(topk) == 2 * len(positions)
    rank.check(positions, out, topk)


def test_steps_of_one_graph_shape_move_the_same_bytes():
    def work(rank):
        cache, moved = rank.serve(rank.steps[:2]), []
        for step in ([(147, 1), (5, 0)], [(148, 2), (5, 1)]):
            before = rank.layer.traffic.recv_bytes
            positions, inputs = rank.load(step, graph=GraphShape(requests=4, tokens=4, context=256))
            rank.check(positions, *rank.layer.forward(**inputs, cache=cache))
            moved.append(rank.layer.traffic.recv_bytes - before)
        assert moved[0] == moved[1] > 0

    request = random_request(150, 8)
    on_every_rank(request, config_for(request, FOUR), work)


def test_draft_steps_can_all_be_loaded_before_the_first_runs():
    def work(rank):
        cache, planned = rank.serve(rank.steps[:3]), []
        for draft, step in enumerate(rank.steps[3:]):
            planned.append(rank.plan(step))
            rank.layer.load_draft(draft, rank.planner)
        for draft, (positions, inputs) in enumerate(planned):
            rank.layer.use_draft(draft)
            rank.check(positions, *rank.layer.forward(**inputs, cache=cache))

    request = random_request(150, 9)
    on_every_rank(request, config_for(request, FOUR), work)


def test_the_predicted_cost_is_what_the_ranks_count():
    def work(rank):
        rank.serve()
        predicted = np.sum([cost(rank.config, rank.batch(step))[rank.rank] for step in rank.steps], 0)
        assert (*rank.layer.traffic, rank.layer.scored_pairs) == tuple(predicted)
        return rank.layer.scored_pairs, routes(rank.config, rank.batch(rank.steps[2]))

    request = random_request(1000, 10)
    results = on_every_rank(request, config_for(request, FOUR, routes="least-bytes", query_split="on"), work)
    # Each pair is scored once, but for queries that see at most K keys. The second copy is a token shorter.
    assert sum(pairs for pairs, _ in results) == sum(range(9, 1001)) + sum(range(9, 1000))
    assert [each.attention for each in results[0][1]] == ["move-queries", "gather-history"]
