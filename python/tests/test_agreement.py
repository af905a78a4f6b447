"""Calls that would give a silent wrong answer on several ranks. Some run over gloo too."""

from concurrent.futures import ThreadPoolExecutor

import disagreement
import pytest
import torch
from disagreement import REQUEST, TOPOLOGY
from oracle import assert_same_output, attend
from serving import Rank, config_for, on_every_rank

from ascend_sfa import Batch, InvalidArgumentError, Topology, local_communicators, routes


def test_ranks_with_other_batches_all_raise():
    def work(communicator):
        disagreement.other_batches_are_named_and_the_next_step_works(
            communicator.rank, lambda _: communicator
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, local_communicators(TOPOLOGY)))


def write(layer, inputs, cache, sign=1):
    new = sign * inputs["kv_latent"], sign * inputs["k_rope"], inputs["index_k"]
    layer.exchange(*new)
    layer.write(*new, cache=cache)


def test_another_layers_write_before_an_attention_is_refused_where_it_would_be_read():
    def work(rank):
        first = rank.serve(rank.steps[:1])
        positions, x = rank.load(rank.steps[1])
        assert routes(rank.config, rank.batch(rank.steps[1]))[0].attention == "gather-history"
        write(rank.layer, x, first)
        topk = rank.layer.select(x["index_q"], x["index_weights"], first)
        write(rank.layer, x, rank.new_cache(), sign=-1)
        with pytest.raises(InvalidArgumentError, match=r"^attend: must follow `write` of the same cache"):
            rank.layer.attention(x["q_nope"], x["q_rope"], first, topk)
        write(rank.layer, x, first)
        rank.check(positions, rank.layer.attention(x["q_nope"], x["q_rope"], first, topk), topk)

    on_every_rank(REQUEST, config_for(REQUEST, TOPOLOGY, routes="least-bytes"), work)


def test_a_changed_top_k_is_what_a_sharing_layer_attends_to():
    # Each token's first and last two keys.
    others = torch.tensor([[0, 1, t - 1, t, -1, -1, -1, -1] for t in range(60)], dtype=torch.int32)
    expected, _ = attend(REQUEST, others)

    def work(rank):
        cache = rank.serve(rank.steps[:2])
        positions, x = rank.load([(57, 1), (5, 0)])
        _, topk = rank.layer.forward(**x, cache=cache)
        topk[:, 0] = others[positions]
        queries = x["q_nope"], x["q_rope"]
        for out in (
            rank.layer.attention(*queries, cache, topk, reuse_remap=True),
            rank.layer.forward(*queries, x["kv_latent"], x["k_rope"], cache, topk=topk)[0],
        ):
            assert_same_output(out, expected[positions, rank.heads])

    on_every_rank(REQUEST, config_for(REQUEST, TOPOLOGY), work)


def test_a_step_without_a_plan_or_with_two_tokens_for_one_slot_is_refused_at_load():
    rank = Rank(REQUEST, config_for(REQUEST, Topology(block_size=16)))
    with pytest.raises(InvalidArgumentError, match=r"^planner: holds no plan"):
        rank.layer.load(rank.planner)
    for batch in (Batch([0, 0], [4, 4], [4, 4], [[0], [0]]), Batch([0], [20], [20], [[1, 1]])):
        rank.planner.split(batch)
        with pytest.raises(InvalidArgumentError, match="block"):
            rank.layer.load(rank.planner)
    rank.serve()
