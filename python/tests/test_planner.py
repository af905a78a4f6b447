"""Topology, model and planner, against what vllm and vllm-ascend computed."""

import gc
import json

import numpy as np
import pytest
import torch
from oracle import vectors

from ascend_sfa import (
    Batch,
    GraphShape,
    InvalidArgumentError,
    LayerConfig,
    Limits,
    Model,
    Planner,
    Topology,
    UnsupportedError,
)

PLANS = vectors("plan.jsonl")
LENGTHS = ("num_computed", "num_scheduled", "prompt_len")
# The first vector, for the tests that change one thing about it.
EXAMPLE = {
    "num_computed": [5, 3],
    "num_scheduled": [1, 7],
    "prompt_len": [3, 10],
    "block_table": [[7], [5, 2]],
}
EXAMPLE_SLOTS = PLANS[0]["expected"]["ranks"][0]["slot_mapping"]


def example_planner():
    return Planner(Topology(1, 2, 2, block_size=4), Limits(64, 4, 16, num_blocks=8))


def test_groups_and_legal_sizes_match_vllm():
    for case in vectors("topology.jsonl"):
        given, expected = case["input"], case["expected"]
        if case["kind"] == "groups":
            topology = Topology(**given)
            assert {axis: topology.groups(axis) for axis in expected} == expected
            last = topology.world_size - 1
            for axis in expected:
                assert topology.group(axis, last).index(last) == getattr(topology.coordinates(last), axis)
        elif case["kind"] == "validate" and expected["rejected_by"] == "vllm":
            with pytest.raises(InvalidArgumentError, match=r"^(tp|pcp|dcp): "):
                Topology(**given)


def assert_fields(metadata, expected):
    compared = [name for name in expected if hasattr(metadata, name)]
    assert len(compared) == 25
    for name in compared:
        if name.startswith("kv_gather") and expected["kv_gather_refused"]:
            continue  # Upstream raises here, so there is nothing to compare with.
        actual = getattr(metadata, name)
        actual = actual.tolist() if isinstance(actual, np.ndarray) else actual
        if name.endswith("block_table") and actual is not None:
            actual = [row[: len(used)] for row, used in zip(actual, expected[name], strict=True)]
        assert actual == expected[name], name


@pytest.mark.parametrize("own_rows", [False, True], ids=["split", "use_rows"])
def test_metadata_matches_vllm_ascend(own_rows):
    for case in PLANS:
        given, expected = case["input"], case["expected"]
        requests = given["requests"]
        batch = Batch(*([request[key] for request in requests] for key in (*LENGTHS, "block_ids")))
        tokens = sum(request["num_scheduled"] for request in requests)
        drafts = given["num_speculative_tokens"]
        limits = Limits(tokens, len(batch), given["max_model_len"], speculative_tokens=drafts)
        rows = [
            np.stack([rank["row_request"], rank["row_start_pos"], np.diff(rank["query_start_loc"])], 1)
            for rank in expected["pcp_ranks"]
        ]
        for rank in expected["ranks"]:
            planner = Planner(Topology(**given["parallel"]), limits, rank["rank"])
            planner.use_rows(batch, rows) if own_rows else planner.split(batch)
            np.testing.assert_array_equal(planner.rows(rank["pcp_rank"]), rows[rank["pcp_rank"]])
            assert_fields(planner.metadata(), expected | expected["pcp_ranks"][rank["pcp_rank"]] | rank)


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: np.array(values, np.int32),
        lambda values: np.array(values, np.int64),
        lambda values: np.array(values, ">u2"),
        lambda values: np.array(values, np.int32, order="F")[::-1].copy(order="F")[::-1],
        torch.tensor,
    ],
)
def test_a_batch_takes_arrays_and_a_runners_whole_table(convert):
    table = [[5, 2, 99], [99, 99, 99], [7, 99, 99]]
    arguments = EXAMPLE | {"block_table": table, "num_blocks": [1, 2], "table_rows": [2, 0]}
    planner = example_planner()
    planner.split(Batch(**{name: convert(values) for name, values in arguments.items()}))
    assert planner.metadata().slot_mapping.tolist() == EXAMPLE_SLOTS


def test_arrays_lie_in_one_buffer_that_outlives_the_planner():
    planner = example_planner()
    planner.split(Batch([], [], [], []))
    address = planner.metadata().words.ctypes.data
    planner.split(Batch(**EXAMPLE))
    metadata = planner.metadata()
    assert metadata.words.ctypes.data == address
    assert len(metadata.layout()) == 19
    for name, (offset, shape) in metadata.layout().items():
        array = getattr(metadata, name)
        assert (array.ctypes.data, array.shape) == (address + 4 * offset, shape)
        assert array.ctypes.data % 32 == 0
    slots = metadata.slot_mapping
    del planner, metadata, array
    gc.collect()
    assert slots.tolist() == EXAMPLE_SLOTS


def test_a_captured_step_is_padded_to_its_shape():
    planner, shape = example_planner(), GraphShape(requests=3, tokens=4, context=16)
    planner.split(Batch([0, 5], [1, 1], [0, 3], [[], [7]], padding=[True, False], graph=shape))
    assert (planner.graph_key, planner.num_tokens, planner.padded_tokens) == (shape, 4, 4)
    assert planner.metadata().seq_lens.tolist() == [0, 6, 0]
    planner.split(Batch(**EXAMPLE, padded_tokens=8))
    assert (planner.graph_key, planner.num_tokens) == (None, 8)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"num_computed": [5, -3]}, "num_computed"),
        ({"num_computed": [5, 2**31]}, "num_computed"),
        ({"num_computed": [5, 2**70]}, "num_computed"),
        ({"num_computed": [5, 12]}, "max_model_len"),
        ({"num_computed": np.broadcast_to(np.int32(1), 2**40)}, "num_computed"),
        ({"num_scheduled": [1.0, 7.5]}, "num_scheduled"),
        ({"num_scheduled": [1]}, "num_scheduled"),
        ({"prompt_len": [[3, 10]]}, "prompt_len"),
        ({"prompt_len": torch.ones(2, dtype=torch.int32, device="meta")}, "prompt_len"),
        ({"prompt_len": None}, "prompt_len"),
        ({"block_table": [[7]]}, "block_table"),
        ({"block_table": [7, 5]}, "block_table"),
        ({"block_table": [[7], [5]]}, r"requests\[1\].block_ids"),
        ({"block_table": [[7], [5, -2]]}, r"requests\[1\].block_ids"),
        ({"block_table": [[8], [5, 2]]}, r"requests\[0\].block_ids"),
        ({"num_blocks": [2, 2]}, "num_blocks"),
        ({"table_rows": [0, 2]}, "table_rows"),
        ({"graph": (1, 2)}, "graph"),
        ({"padded_tokens": -1}, "padded_tokens"),
    ],
)
def test_a_wrong_batch_is_named_and_the_next_one_works(change, named):
    planner = example_planner()
    with pytest.raises(InvalidArgumentError, match=named):
        planner.split(Batch(**EXAMPLE | change))
    planner.split(Batch(**EXAMPLE))
    assert planner.metadata().slot_mapping.tolist() == EXAMPLE_SLOTS


@pytest.mark.parametrize(
    "rows", [None, [[]], [[], []], [[[0, 5]], []], [[[0, -5, 1]], []], [[[2, 0, 1]], []]]
)
def test_wrong_rows_are_named(rows):
    with pytest.raises(InvalidArgumentError, match=r"^rows"):
        example_planner().use_rows(Batch(**EXAMPLE), rows)


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: Topology(tp=-1), "tp"),
        (lambda: Topology(block_size=16, interleave=3), "interleave"),
        (lambda: Topology().groups("ep"), "axis"),
        (lambda: Topology().group("tp", 1), "rank"),
        (lambda: Planner(Topology(), Limits(2**40, 1, 1)), "max_tokens"),
        (lambda: Planner(Topology(), Limits(1, 1, 1), 1), "rank"),
        (lambda: example_planner().rows(2), "pcp_rank"),
        (lambda: Model("deepseek-v9"), "name_or_path"),
    ],
)
def test_a_wrong_size_is_named(make, field):
    with pytest.raises(InvalidArgumentError) as caught:
        make()
    assert caught.value.field == field


def test_a_model_comes_from_a_name_a_file_or_a_folder(tmp_path):
    assert (sum(Model("glm-5.2").indexer_layers), len(Model("glm-5.2").indexer_layers)) == (21, 78)
    config = {
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 0,
        "index_n_heads": 4,
        "index_head_dim": 32,
        "index_topk": 16,
        "indexer_types": ["full", "shared"],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = Model(tmp_path)
    assert model == Model(str(tmp_path / "config.json")) == Model.from_json(json.dumps(config))
    shape = model.shape
    assert (shape.heads, shape.latent_dim, shape.rope_dim, shape.scale) == (8, 256, 0, 0.125)
    assert (shape.index_heads, shape.index_dim, shape.topk, model.indexer_layers) == (
        4,
        32,
        16,
        [True, False],
    )
    pooled = Model.from_json(json.dumps(config | {"index_kpool": 4})).shape
    assert (shape.index_pool, pooled.index_pool, pooled.topk, pooled.topk_columns) == (1, 4, 16, 19)
    assert LayerConfig(Topology(), pooled, "bfloat16", Limits(1, 1, 1)).shape == pooled != shape
    with pytest.raises(UnsupportedError, match="index_kpool"):
        Model.from_json(json.dumps(config | {"index_kpool": 4, "index_kpool_always_select_tail": False}))


def test_metadata_cannot_be_written():
    planner = Planner(Topology(1, 2, 2, block_size=4), Limits(64, 4, 16))
    planner.split(Batch([3], [7], [10], [[5, 2]]))
    metadata = planner.metadata()
    for name in ("words", *metadata.layout()):
        array = getattr(metadata, name)
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
