"""A wrong call of the layer raises an error that names the argument, and changes nothing."""

import itertools
import multiprocessing

import numpy as np
import pytest
import torch
from oracle import random_request
from serving import INPUTS, LIMITS, Rank, config_for

from ascend_sfa import (
    Batch,
    Cache,
    CollectiveError,
    InvalidArgumentError,
    Layer,
    LayerConfig,
    Planner,
    Topology,
    UnavailableError,
    local_communicators,
)

REQUEST = random_request(40, 0)
CONFIG = config_for(REQUEST, Topology(block_size=16))
PAIR = config_for(REQUEST, Topology(1, 2, 2, block_size=16))


class Step:
    """A loaded first step, with every argument of `forward`."""

    def __init__(self, config=CONFIG, communicator=None):
        self.rank = Rank(REQUEST, config, 0, communicator)
        self.positions, inputs = self.rank.load(self.rank.steps[0])
        self.cache = self.rank.new_cache()
        results = {"out": torch.empty(20, 4, 128), "topk": torch.empty(20, 1, 8, dtype=torch.int32)}
        self.arguments = inputs | results | {"cache": self.cache}

    def forward(self, **change):
        return self.rank.layer.forward(**self.arguments | change)

    def assert_refused(self, field, **change):
        with pytest.raises(InvalidArgumentError) as caught:
            self.forward(**change)
        assert caught.value.field == field, caught.value
        assert all(plane.isnan().all() for plane in (*self.cache.main, *self.cache.indexer))


@pytest.mark.parametrize("name", [*INPUTS, "out", "topk"])
def test_a_wrong_tensor_is_named(name):
    step = Step()
    right = step.arguments[name]
    for wrong in (
        right.half(),
        right.long(),
        right[1:],
        right[..., 1:],
        right.to("meta"),
        right.flatten(),
        "x",
    ):
        step.assert_refused(name, **{name: wrong})
    if name in INPUTS:
        step.assert_refused(name, **{name: None})
    step.rank.check(step.positions, *step.forward())


def test_a_wrong_cache_is_named():
    step = Step()
    (latent, rope), (keys,) = step.cache
    for field, cache in [
        ("cache", latent),
        ("cache", (latent, rope, keys)),
        ("main cache", (latent, rope)),
        ("main cache", Cache((latent,), (keys,))),
        ("main cache", Cache((rope, latent), (keys,))),
        ("main cache", Cache((latent[:-1], rope[:-1]), (keys,))),
        ("main cache", Cache((latent, latent[..., :16]), (keys,))),
        ("main cache", Cache((latent[:1].expand_as(latent), rope), (keys,))),
        ("indexer cache", Cache((latent, rope))),
        ("indexer cache", Cache((latent, rope), (keys.half(),))),
        ("indexer cache", Cache((latent, rope), (latent[..., 96:],))),
        ("indexer cache", Cache((latent, rope), (np.broadcast_to(keys.numpy(), keys.shape),))),
    ]:
        step.assert_refused(field, cache=cache)
    step.rank.check(step.positions, *step.forward())


def test_an_output_that_cannot_be_written_safely_is_named():
    step = Step()
    q, out, frozen = step.arguments["q_nope"], step.arguments["out"], np.zeros((20, 4, 128), np.float32)
    frozen.flags.writeable = False
    in_cache = step.cache.main[0].flatten()[: out.numel()].view_as(out)
    for wrong in (q, q.numpy(), frozen, in_cache, out[:1].expand_as(out), out.clone().requires_grad_()):
        step.assert_refused("out", out=wrong)
    step.assert_refused("topk", topk=q.view(torch.int32)[:, :1, :8])
    step.assert_refused("topk", index_q=None, index_k=None, index_weights=None, topk=None)


def test_columns_of_one_buffer_are_refused_exactly_when_they_share_memory():
    step, rows = Step(), np.zeros((20, 4, 300), np.float32)
    for first, second in itertools.product([0, 1, 44, 127, 128, 129, 172], repeat=2):
        q, out = rows[..., first : first + 128], rows[..., second : second + 128]
        q[...] = step.arguments["q_nope"].numpy()
        if np.shares_memory(q, out):
            with pytest.raises(InvalidArgumentError, match=r"^out: overlaps q_nope"):
                step.forward(q_nope=q, out=out)
        else:
            step.rank.check(step.positions, *step.forward(q_nope=q, out=out))


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: LayerConfig(Topology(3), CONFIG.shape, "bf16", LIMITS), "heads"),
        (lambda: LayerConfig(Topology(), CONFIG.shape, torch.float64, LIMITS), "dtype"),
        (lambda: LayerConfig(Topology(), CONFIG.shape, np.int8, LIMITS), "dtype"),
        (lambda: config_for(REQUEST, Topology(), routes="fast"), "routes"),
        (lambda: Layer(CONFIG, 1), "rank"),
        (lambda: Layer(CONFIG, device="cuda:0"), "device"),
        (lambda: Layer(CONFIG, backend="ascend"), "backend"),
        (lambda: Layer(PAIR), "communicator"),
        (lambda: Layer(PAIR, 0, "gloo"), "communicator"),
        (lambda: Layer(PAIR, 0, local_communicators(PAIR.topology)[1]), "communicator"),
        (lambda: Layer(PAIR, 0, local_communicators(Topology(2))[0]), "communicator"),
        (lambda: local_communicators(Topology(), float("nan")), "timeout"),
        (lambda: Layer(CONFIG).allocate_cache(2**40), "num_blocks"),
        (lambda: Layer(CONFIG).use_draft(3), "draft"),
        (lambda: Layer(CONFIG).forward(**Step().arguments), "layer"),
        (lambda: Step().rank.layer.merge(torch.empty(20, 4, 128)), "merge"),
    ],
)
def test_a_wrong_setting_or_order_is_named(make, field):
    with pytest.raises(InvalidArgumentError) as caught:
        make()
    assert caught.value.field == field


def test_a_planner_of_another_topology_is_refused():
    planner = Planner(PAIR.topology, LIMITS)
    planner.split(Batch([0], [4], [4], [[0]]))
    with pytest.raises(InvalidArgumentError, match=r"^planner"):
        Layer(CONFIG).load(planner)


def test_an_npu_without_torch_npu_says_what_is_missing():
    with pytest.raises(UnavailableError, match="torch_npu"):
        Layer(CONFIG, device="npu:0")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_instead_of_hanging():
    def child():
        with pytest.raises(InvalidArgumentError, match="fork"):
            layers.pop().use_draft(0)

    layers = [Layer(CONFIG, threads=2)]
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


class Failing:
    """A communicator whose collectives do `action`."""

    topology, rank = PAIR.topology, 0

    def __init__(self, action=None, shortfall=0):
        self.all_gather = self.all_to_all = self.exchange = lambda *_: action()
        self.workspace = lambda size, _: np.zeros(size - shortfall, np.int8)


def test_a_communicators_exception_is_the_cause_and_ends_the_layer():
    step = Step(PAIR, Failing(lambda: 1 / 0))
    with pytest.raises(CollectiveError, match="ZeroDivisionError") as caught:
        step.forward()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(CollectiveError, match="out of step"):
        step.forward()


def test_an_interrupt_in_a_collective_stays_an_interrupt():
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Step(PAIR, Failing(interrupt)).forward()


def test_a_layer_in_use_refuses_a_second_call():
    step = Step(PAIR, Failing(lambda: step.forward()))
    with pytest.raises(CollectiveError, match="in use"):
        step.forward()


def test_a_short_workspace_is_refused():
    with pytest.raises(CollectiveError, match="expected dense int8"):
        Step(PAIR, Failing(shortfall=1))
