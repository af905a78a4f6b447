"""The workspace bound, batch invariance, the time model, early sends and quantised queries."""

import json
import pickle

import numpy as np
import pytest
import torch
from oracle import assert_same_selection, attend, quantized, random_request, select
from serving import Rank, config_for, on_every_rank

from ascend_sfa import (
    Batch,
    Cache,
    InvalidArgumentError,
    Layer,
    LayerConfig,
    Limits,
    Model,
    Planner,
    Topology,
    cost,
    forecast,
    routes,
)

ALONE = Topology(block_size=16)
FOUR = Topology(2, 2, 4, block_size=16)
REQUEST = random_request(150, 0)
# A time model in which only starting an operation takes time.
LAUNCHES_ONLY = {
    "attention_start_us": 1.0,
    "attention_cores": 1,
    "attention_token_us": 0.0,
    "attention_head_us": 0.0,
    "indexer_start_us": 1.0,
    "indexer_pair_us": 0.0,
    "launch_us": 1.0,
    "memory_gb_per_s": 1e15,
}


class Meter:
    """Rank 0's communicator, which only records the workspaces that it is asked for."""

    rank = 0

    def __init__(self, topology):
        self.topology = topology
        self.sizes = []

    def workspace(self, size, _device):
        self.sizes.append(size)
        return np.empty(size, np.int8)


def test_many_long_conversations_fit_the_workspace_bound():
    """16 requests of 120K tokens get 2048 new ones each. Gathering them all at once would take 2.2 GB."""
    bound = 700_000_000
    topology = Topology(tp=8, dcp=8)
    limits = Limits(32768, 32, 262144, speculative_tokens=5)
    config = LayerConfig(topology, Model("glm-5.2").shape, "bf16", limits, workspace_bytes=bound)
    table = np.arange(16 * 118, dtype=np.int32).reshape(16, 118)
    planner = Planner(topology, limits)
    planner.split(Batch([120_000 - 2048] * 16, [2048] * 16, [120_000] * 16, table))
    meter = Meter(topology)
    layer = Layer(config, 0, meter)
    layer.load(planner)
    layer.reserve()
    assert 0 < layer.workspace_bytes <= max(meter.sizes) <= bound


def test_a_bound_that_no_step_fits_is_refused():
    with pytest.raises(InvalidArgumentError, match=r"^workspace"):
        Layer(config_for(REQUEST, FOUR, workspace_bytes=100), 0, Meter(FOUR))


def test_a_reserved_workspace_holds_every_forecast_step_and_never_grows():
    def work(rank):
        reserved = rank.layer.reserve()
        held = rank.layer.workspace_bytes
        rank.serve()
        forecasts = [forecast(rank.config, rank.batch(step))[rank.rank] for step in rank.steps]
        assert 0 < max(each.workspace_bytes for each in forecasts) <= held <= 1 << 22
        assert rank.layer.workspace_bytes == held <= reserved
        assert forecasts[0].cost == cost(rank.config, rank.batch(rank.steps[0]))[rank.rank]

    on_every_rank(REQUEST, config_for(REQUEST, FOUR, workspace_bytes=1 << 22), work)


@pytest.mark.parametrize("token_split", ["on", "off"])
def test_early_sends_give_the_same_result(token_split):
    def work(rank):
        layer, cache = rank.layer, rank.new_cache()
        for step in rank.steps:
            positions, x = rank.load(step)
            new = x["kv_latent"], x["k_rope"], x["index_k"]
            layer.exchange(*new)
            layer.write(*new, cache=cache)
            layer.send_history(cache)
            layer.send_queries(x["q_nope"], x["q_rope"])
            topk = layer.select(x["index_q"], x["index_weights"], cache)
            rank.check(positions, layer.attention(x["q_nope"], x["q_rope"], cache, topk), topk)

    on_every_rank(REQUEST, config_for(REQUEST, FOUR, token_split=token_split), work)


def test_a_batch_invariant_request_has_the_same_bits_beside_any_other():
    request = random_request(1000, 1, dtype=torch.bfloat16)
    companions = [(0, 0), (997, 1), (10, 900)]

    def work(rank):
        cache = rank.serve([[(0, 997), (0, 997)]])
        outputs = []
        for companion in companions:
            positions, inputs = rank.load([(900, 16), companion])
            out, topk = rank.layer.forward(**inputs, cache=cache)
            rank.check(positions, out, topk)
            outputs.append(out[:16])
        assert all(torch.equal(out, outputs[0]) for out in outputs)
        return {routes(rank.config, rank.batch([(900, 16), each]))[0] for each in companions}

    config = config_for(request, Topology(4, 1, 4, block_size=16), batch_invariant=True)
    assert len({each.attention for each in on_every_rank(request, config, work)[0]}) == 1


def test_the_time_model_comes_from_a_name_a_file_or_a_dict(tmp_path):
    def time_us(config):
        return forecast(config, Batch([100], [1], [100], [list(range(7))]))[0].time_us

    def with_hardware(hardware):
        return config_for(REQUEST, ALONE, hardware=hardware)

    file = tmp_path / "hardware.json"
    file.write_text(json.dumps(LAUNCHES_ONLY))
    from_file = with_hardware(file)
    file.unlink()
    assert pickle.loads(pickle.dumps(from_file)) == from_file == with_hardware(LAUNCHES_ONLY)
    slower_attention = with_hardware(LAUNCHES_ONLY | {"attention_start_us": 501.0})
    assert time_us(slower_attention) - time_us(from_file) == pytest.approx(500)
    assert time_us(with_hardware("a2")) > time_us(with_hardware("a3")) == time_us(with_hardware(None))
    for wrong in (file, "a9", LAUNCHES_ONLY | {"launch_us": -1}, LAUNCHES_ONLY | {"lunch_us": 1}):
        with pytest.raises(InvalidArgumentError, match=r"^hardware"):
            with_hardware(wrong)


def with_lossless_index_keys(seed):
    request = random_request(60, seed)
    request.index_k[..., 0] = request.index_q[..., 0] = 127
    request.topk = select(request, 8)
    request.out, _ = attend(request, request.topk)
    return request


@pytest.mark.parametrize("flat", [False, True])
def test_quantised_queries_count_with_their_scales(flat):
    request = with_lossless_index_keys(2)
    scales = 2.0 ** torch.randint(-2, 3, (60, 4), generator=torch.Generator().manual_seed(0))
    values = request.index_q.to(torch.int8)
    unscaled = request.topk
    request.index_q = request.index_q * scales[..., None]
    request.topk = select(request, 8)
    request.out, _ = attend(request, request.topk)
    assert not torch.equal(request.topk.sort().values, unscaled.sort().values)

    def work(rank):
        cache = rank.new_cache()
        positions, x = rank.load([(0, 57), (0, 0)])
        q, q_scale = values[positions], scales[positions].half()
        if flat:
            q, q_scale = q.flatten(0, 1), q_scale.flatten()
        rank.check(positions, *rank.layer.forward(**x | {"index_q": q}, q_scale=q_scale, cache=cache))
        topk = rank.layer.select(q, x["index_weights"], cache, q_scale=q_scale)
        assert_same_selection(topk, request.topk[positions])
        with pytest.raises(InvalidArgumentError, match=r"^index_q_scale"):
            rank.layer.select(q, x["index_weights"], cache, q_scale=q_scale.float())

    on_every_rank(request, config_for(request, FOUR, index_cache="int8"), work)


def test_a_host_may_keep_some_layers_indexer_caches_unquantised():
    request = with_lossless_index_keys(3)
    rank = Rank(
        request, config_for(request, Topology(block_size=60), index_cache="int8", host_writes_cache=True)
    )
    positions, x = rank.load([(0, 57), (0, 0)])
    # The first request lies in block 1.
    keys = torch.stack([-request.index_k, request.index_k])
    values, scales = quantized(keys, 32)
    for indexer in ((values, scales.half()), (keys,)):
        topk = rank.layer.select(x["index_q"], x["index_weights"], Cache(indexer=indexer))
        assert_same_selection(topk, request.topk[positions])
