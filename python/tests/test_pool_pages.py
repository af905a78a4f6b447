"""Saving a rank's pages and loading them into new caches."""

import pytest
import torch
from oracle import fixture
from serving import Rank, config_for, on_every_rank

from ascend_sfa import InvalidArgumentError, Topology, UnsupportedError
from ascend_sfa.pool import KeySpace, Prefix, Store

FOUR = Topology(2, 2, 4, block_size=16, indexer_shards=2)
HASHES = [bytes([chunk]) for chunk in range(3)]


def prefix_of(rank, cache, **options):
    blocks = list(reversed(range(rank.num_blocks)))[::2]
    return Prefix(KeySpace("m", rank.config), 200, HASHES, blocks, [cache], **options)


def forward(rank, cache, computed, scheduled):
    positions, inputs = rank.load([(computed, scheduled), (0, 0)])
    return positions, *rank.layer.forward(**inputs, cache=cache)


@pytest.mark.parametrize("cache_format", ["auto", "int8"])
def test_a_loaded_prefix_continues_like_a_computed_one_and_ends_at_a_missing_shard(cache_format):
    request, store = fixture("dsv32_real_dims", torch.bfloat16), Store.memory()
    config = config_for(request, FOUR, kv_cache=cache_format, index_cache=cache_format)

    def compute(rank):
        cache = rank.new_cache()
        forward(rank, cache, 0, 200)
        # Rank 3 leaves the third chunk of its shard out.
        chunks = 2 if rank.rank == 3 else 3
        assert prefix_of(rank, cache, end=64 * chunks).save(rank.layer, store) == (chunks, None)
        return forward(rank, cache, 128, 100)

    def resume(rank):
        cache = rank.new_cache()
        tokens, miss = prefix_of(rank, cache).load(rank.layer, store)
        assert (tokens, miss and (miss.chunk, miss.dcp)) == (128, (2, 3) if rank.rank == 3 else None)
        positions, out, topk = forward(rank, cache, 128, 100)
        if cache_format == "auto":
            rank.check(positions, out, topk)
        return positions, out, topk

    computed = on_every_rank(request, config, compute)
    assert KeySpace("m", config).lookup(200, HASHES, store.exists).hit_tokens == 128
    for theirs, ours in zip(computed, on_every_rank(request, config, resume), strict=True):
        assert all(map(torch.equal, theirs, ours))


def deploy(topology, store, **keys):
    """Loads what the store has of 200 tokens, checks the rest, and saves. Returns each rank's load."""
    request = fixture("dsv32_real_dims", torch.bfloat16)
    config = config_for(request, topology)
    space = KeySpace("m", config, **keys)
    hashes = [bytes([end]) for end in range(space.chunk_tokens, 201, space.chunk_tokens)]
    hit = space.lookup(200, hashes, store.exists)

    def serve(rank):
        cache = rank.new_cache()
        blocks = list(reversed(range(rank.num_blocks)))[::2]
        tokens, miss = Prefix(space, 200, hashes, blocks, [cache], end=hit.hit_tokens).load(rank.layer, store)
        rank.check(*forward(rank, cache, tokens, 200 - tokens))
        Prefix(space, 200, hashes, blocks, [cache]).save(rank.layer, store)
        return tokens, miss and miss.reason

    return on_every_rank(request, config, serve)


@pytest.mark.parametrize(("draft_layers", "loaded"), [(False, 192), (True, 176)])
def test_portable_keys_load_under_another_layout(draft_layers, loaded):
    store = Store.memory()
    keys = {"portable": True, "draft_layers": draft_layers}
    saver = Topology(2, 2, 4, block_size=16, interleave=4, indexer_shards=2)
    assert deploy(saver, store, **keys) == [(0, None)] * 4
    assert deploy(Topology(2, 1, 2, block_size=16), store, **keys) == [(loaded, None)] * 2


def test_a_hit_that_cannot_load_names_the_other_dcp():
    store = Store.memory()
    deploy(Topology(2, 1, 2, block_size=16), store)
    deploy(Topology(block_size=16), store)
    [(tokens, reason)] = deploy(Topology(block_size=16), store)
    assert tokens == 16
    assert "DCP = 2 instead of 1" in reason


def test_keys_of_another_layout_and_bad_addresses_are_refused():
    request = fixture("dsv32_real_dims", torch.bfloat16)
    rank = Rank(request, config_for(request, Topology(block_size=64), kv_cache="int8"))
    prefix = Prefix(KeySpace("m", rank.config.topology), 200, HASHES, [0, 1, 2], [rank.new_cache()])
    with pytest.raises(InvalidArgumentError, match="space"):
        prefix.save(rank.layer, Store.memory())
    with pytest.raises(InvalidArgumentError, match="HOST:PORT"):
        Store.mooncake("no port")
    with pytest.raises(UnsupportedError, match="default tenant"):
        Store.mooncake("127.0.0.1:1", tenant="team-a")
    with pytest.raises(InvalidArgumentError, match="npu"):
        Store.mooncake("127.0.0.1:1", npu=-1)
