"""The plugin's pool lookup against vllm-ascend's own."""

import random

import pytest
from stock_pool import BLOCK, MODEL, hashes, make_worker, stock_lookup

from ascend_sfa import Topology
from ascend_sfa.pool import KeySpace
from ascend_sfa.vllm import pool

SIZES = [(1, 1, 1), (4, 1, 2), (8, 1, 8), (2, 2, 1), (2, 2, 2), (2, 2, 4), (1, 4, 4)]


class Store:
    """Has every key but those given a status, and records what it was asked."""

    def __init__(self):
        self.statuses, self.calls = {}, []

    def __call__(self, keys):
        self.calls.append(keys)
        return [self.statuses.get(key, 1) for key in keys]

    def take_calls(self):
        calls, self.calls = self.calls, []
        return calls


@pytest.fixture(autouse=True)
def installed():
    pool.install()


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("options", [{}, {"pp": 2}, {"hash_block": 32}, {"max_model_len": 9000}])
def test_hits_equal_the_stock_ones(sizes, options):
    check_against_stock(sizes, options)


@pytest.mark.parametrize(("sizes", "kv_heads"), [((4, 1, 1), 8), ((8, 1, 1), 2), ((4, 1, 2), 2)])
def test_hits_equal_the_stock_ones_without_mla(sizes, kv_heads):
    check_against_stock(sizes, {"kv_heads": kv_heads})


def check_against_stock(sizes, options):
    rng, store, chunk, seen = random.Random(6), Store(), BLOCK * sizes[2], set()
    worker = make_worker(store, sizes, **options)
    for _ in range(40):
        tokens = rng.randrange(20 * chunk)
        # vLLM hashes the whole request, which may be longer or shorter than what is asked for.
        block_hashes = hashes(max(0, tokens // options.get("hash_block", chunk) + rng.randrange(-2, 3)))
        store.statuses = {}
        stock_lookup(worker, tokens, block_hashes)
        keys = [key for call in store.take_calls() for key in call]
        lost = rng.sample(keys, min(len(keys), rng.choice([0, 1, 1, 2, 9])))
        store.statuses = {key: rng.choice([0, 0, -900]) for key in lost}

        hit = worker.lookup_scheduler(tokens, block_hashes, [0], hbm_hit_tokens=rng.randrange(tokens + 1))
        calls = store.take_calls()
        assert hit.hit_length == stock_lookup(worker, tokens, block_hashes, [0])
        assert hit.tail_key_boundaries == ()
        assert {key for call in calls for key in call} <= set(keys)
        # Only our lookup starts with a single chunk.
        assert not calls or len({key.rpartition("@")[2] for key in calls[0]}) == 1
        store.take_calls()
        seen.add(hit.hit_length)
    assert len(seen) > 5


@pytest.mark.parametrize("sizes", [(8, 1, 8), (2, 2, 4)])
def test_layerwise_keys_and_hits_equal_the_stock_ones(sizes):
    rng, store, tokens = random.Random(7), Store(), 9 * BLOCK * sizes[2]
    worker, space = make_worker(store, sizes, layers=5), KeySpace(MODEL, Topology(*sizes), layers=5)
    assert stock_lookup(worker, tokens, hashes(9), use_layerwise=True) == tokens
    [keys] = store.take_calls()
    assert sorted(keys) == sorted(space.keys(tokens, hashes(9)))
    for _ in range(40):
        store.statuses = dict.fromkeys(rng.sample(keys, 2), 0)
        expected = stock_lookup(worker, tokens, hashes(9), use_layerwise=True)
        assert space.lookup(tokens, hashes(9), store).hit_tokens == expected


def test_a_store_that_raises_is_a_miss():
    worker = make_worker(lambda keys: 1 / 0, (2, 2, 4))
    assert worker.lookup_scheduler(1024, hashes(2)).hit_length == stock_lookup(worker, 1024, hashes(2)) == 0


def test_keys_follow_a_change_of_cache_family():
    store = Store()
    worker = make_worker(store, (2, 1, 2))
    for family in ["default", "c4"]:
        worker.token_database.set_group_buffers({}, {}, group_cache_families={0: family})
        assert worker.lookup_scheduler(768, hashes(3)).hit_length == 768
        first, second = store.take_calls()
        assert all(f"@cache_family:{family}@" in key for key in first + second)


@pytest.mark.parametrize(
    ("options", "attributes", "call"),
    [
        ({"enable_kvpp": True}, {}, {}),
        ({"layers": 3}, {}, {"use_layerwise": True}),
        ({"pp": 2}, {"_group_pp_ranks": ((1,),)}, {}),
        ({}, {"group_uses_align_state": [True]}, {}),
        ({}, {"cache_transfer_granularity": 2 * BLOCK}, {}),
        ({}, {}, {"kv_cache_group_ids": [0, 0]}),
        ({}, {}, {"block_hashes": ["not", "in", "hex", "form"]}),
    ],
)
def test_other_cases_stay_with_the_stock_code(options, attributes, call):
    store = Store()
    worker = make_worker(store, (2, 1, 1), **options)
    vars(worker).update(attributes)
    call = {"token_len": 4 * BLOCK, "block_hashes": hashes(4), **call}
    assert stock_lookup(worker, **call) == 4 * BLOCK
    stock_calls = store.take_calls()
    assert worker.lookup_scheduler(**call).hit_length == 4 * BLOCK
    assert store.take_calls() == stock_calls
