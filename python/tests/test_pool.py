"""The pool lookup, against upstream's recorded keys and hits."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from ascend_sfa import InvalidArgumentError, Topology
from ascend_sfa.pool import KeySpace

CASES = (Path(__file__).parents[2] / "tests/data/pool.jsonl").read_text().splitlines()
SPACE = KeySpace("m", Topology(2, 1, 2))


@pytest.mark.parametrize("case", [json.loads(line) for line in CASES], ids=lambda case: case["id"])
def test_matches_upstream(case):
    config, tokens = case["config"], case["prompt_tokens"]
    space = KeySpace(
        config["model"],
        Topology(**{name: config[name] for name in ("tp", "pcp", "dcp", "pp", "block_size")}),
        format=case["format"],
        layers=config["layers"] if case["layerwise"] else None,
        kv_heads=1 if config["mla"] else config["kv_heads"],
        max_model_len=config["max_model_len"],
    )
    assert space.keys(tokens, case["hashes"]) == case["keys"]
    assert space.keys(tokens, [bytes.fromhex(text) for text in case["hashes"]]) == case["keys"]
    for check in case["checks"]:
        codes = dict(
            zip(case["keys"], (int(state.replace("E", "-1")) for state in check["present"]), strict=True)
        )
        hit = space.lookup(
            tokens,
            case["hashes"],
            lambda keys, codes=codes: map(codes.get, keys),
            local_tokens=check["local_tokens"],
        )
        if check["hit_tokens"] is None:
            assert hit.miss.reason == "store error: status -1"
        else:
            assert (hit.hit_tokens, hit.new_tokens) == (check["hit_tokens"], check["new_tokens"])


@pytest.mark.parametrize("answer", [[1, 0], (True, False), np.array([1, 0]), np.array([True, False])])
def test_names_the_missing_shard(answer):
    miss = SPACE.lookup(256, ["ab"], lambda keys: answer).miss
    assert (miss.chunk, miss.pp_rank, miss.layer, miss.dcp, miss.head, miss.reason) == (
        0,
        0,
        None,
        1,
        0,
        "absent",
    )
    assert miss.key == SPACE.keys(256, ["ab"])[1]


@pytest.mark.parametrize(
    "exists",
    [lambda keys: 1 / 0, lambda keys: None, lambda keys: [1], lambda keys: keys, lambda keys: iter(int, 1)],
)
def test_a_broken_store_is_a_miss_with_a_reason(exists):
    hit = SPACE.lookup(256, ["ab"], exists)
    assert hit.hit_tokens == 0
    assert hit.miss.reason.startswith("store error")


def test_an_interrupt_is_not_swallowed():
    def exists(keys):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        SPACE.lookup(256, ["ab"], exists)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "with_pcp", "kv_heads": 2, "max_model_len": 300, "cache_family": "c4"},
        {"portable": True, "draft_layers": True, "layers": 3},
    ],
)
def test_a_key_space_pickles_and_copies(options):
    space = KeySpace("org/m", Topology(2, 1, 2), **options)
    hashes = [bytes([chunk]) for chunk in range(512 // space.chunk_tokens)]

    def behaviour(space):
        return space.keys(512, hashes), space.lookup(512, hashes, lambda keys: [1] * len(keys)).new_tokens

    assert behaviour(pickle.loads(pickle.dumps(space))) == behaviour(copy.deepcopy(space)) == behaviour(space)


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda: KeySpace("m", (2, 1, 2)), "layout"),
        (lambda: KeySpace("m", Topology(), format="old"), "format"),
        (lambda: KeySpace("m", Topology(), layers=-1), "layers"),
        (lambda: KeySpace("m", Topology(), portable=True, cache_family="c4"), "cache_family"),
        (lambda: SPACE.keys(256, ["ab", "cd"]), "hashes"),
        (lambda: SPACE.keys(512, ["ab", b"cd"]), "hashes"),
        (lambda: SPACE.keys(512, "ab"), "hashes"),
        (lambda: SPACE.keys(-1, []), "prompt_tokens"),
        (lambda: SPACE.lookup(256, ["ab"], {"ab"}), "exists"),
    ],
)
def test_bad_arguments_are_named(call, field):
    with pytest.raises(InvalidArgumentError) as raised:
        call()
    assert raised.value.field == field
