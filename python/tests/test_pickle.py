"""Configuration objects and batches reach other processes, as vLLM and Ray send them, and can be copied."""

import copy
import inspect
import json
import pickle

import numpy as np
import pytest

from ascend_sfa import AttentionShape, Batch, GraphShape, LayerConfig, Limits, Model, Planner, Topology

TOPOLOGY = Topology(2, 2, 4, pp=3, dp=5, block_size=16, interleave=8, indexer_shards=2)
SHAPE = AttentionShape(
    heads=4, latent_dim=32, rope_dim=0, index_heads=2, index_dim=16, topk=8, scale=0.1, index_pool=2
)
LIMITS = Limits(64, 4, 512, speculative_tokens=2, num_blocks=9)
OPTIONS = {
    "kv_cache": "int8",
    "index_cache": "int8",
    "routes": "least-bytes",
    "query_split": "on",
    "link_gb_per_s": 12.5,
    "collective_latency_us": 0.0,
    "indexer_tflops": 7.0,
    "host_writes_cache": True,
    "workspace_bytes": 1 << 28,
    "token_split": "on",
    "batch_invariant": True,
    "hardware": "a2",
    "check_steps": False,
}
CONFIG_JSON = {
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 4,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_topk": 5,
    "index_topk_pattern": "FSFS",
}


def copies(value):
    protocols = range(pickle.HIGHEST_PROTOCOL + 1)
    pickled = [pickle.loads(pickle.dumps(value, protocol)) for protocol in protocols]
    return [*pickled, copy.copy(value), copy.deepcopy({"nested": value})["nested"]]


@pytest.mark.parametrize("value", [Topology(), TOPOLOGY, SHAPE, Limits(1, 1, 1), LIMITS, Model("GLM-5.2")])
def test_a_copy_is_equal(value):
    assert all(each == value for each in copies(value))


@pytest.mark.parametrize("option", OPTIONS)
def test_a_copy_of_a_layer_config_keeps_each_option(option):
    config = LayerConfig(TOPOLOGY, SHAPE, "f16", LIMITS, **{option: OPTIONS[option]})
    assert config != LayerConfig(TOPOLOGY, SHAPE, "f16", LIMITS)
    assert all(each == config for each in copies(config))


@pytest.mark.parametrize("value", [TOPOLOGY, SHAPE, LIMITS, LayerConfig(TOPOLOGY, SHAPE, "bf16", LIMITS)])
def test_no_argument_of_a_constructor_is_left_out(value):
    _, (_, _, arguments) = value.__reduce__()
    assert set(arguments) == set(inspect.signature(type(value)).parameters)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_model_outlives_its_file(tmp_path, encoding):
    file = tmp_path / "config.json"
    file.write_text(json.dumps(CONFIG_JSON | {"time_step_limit": [0, float("inf")]}), encoding)
    model = Model(tmp_path)
    file.unlink()
    for each in copies(model):
        assert (each, each.shape.scale, each.indexer_layers) == (model, 0.25, [True, False, True, False])


def test_a_model_warns_of_what_it_does_not_know():
    with pytest.warns(UserWarning, match="^model_type: `novel` is unknown"):
        Model.from_json(json.dumps(CONFIG_JSON | {"model_type": "novel"}))


def planned(batch):
    planner = Planner(TOPOLOGY, LIMITS)
    planner.split(batch)
    metadata = planner.metadata()
    arrays = {name: getattr(metadata, name).tolist() for name in metadata.layout()}
    return len(batch), planner.num_tokens, planner.graph_key, arrays


@pytest.mark.parametrize(
    "batch",
    [
        Batch([], [], [], []),
        Batch([70, 3], [1, 7], [60, 10], [[7, 1], [5]], padded_tokens=12),
        Batch([70, 3], [1, 7], [60, 10], np.array([[5, -1], [0, 0], [7, 1]]), [2, 1], table_rows=[2, 0]),
        Batch([70, 0], [1, 1], [60, 0], [[7, 1], []], padding=[False, True], graph=GraphShape(3, 4, 128)),
    ],
)
def test_a_copy_of_a_batch_gives_the_same_plan(batch):
    assert all(planned(each) == planned(batch) for each in copies(batch))
