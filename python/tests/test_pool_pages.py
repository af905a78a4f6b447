"""Saving a rank's pages and loading them into new caches."""

import pytest
import torch
from oracle import fixture
from serving import Rank, config_for, on_every_rank

from ascend_sfa import InvalidArgumentError, Topology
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


def test_keys_of_another_layout_and_bad_addresses_are_refused():
    request = fixture("dsv32_real_dims", torch.bfloat16)
    rank = Rank(request, config_for(request, Topology(block_size=64), kv_cache="int8"))
    prefix = Prefix(KeySpace("m", rank.config.topology), 200, HASHES, [0, 1, 2], [rank.new_cache()])
    with pytest.raises(InvalidArgumentError, match="space"):
        prefix.save(rank.layer, Store.memory())
    with pytest.raises(InvalidArgumentError, match="HOST:PORT"):
        Store.mooncake("no port")
