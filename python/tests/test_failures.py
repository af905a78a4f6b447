"""Ctrl-C, running out of memory, and a rank that gives up."""

import ctypes
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from test_layer_errors import CONFIG, PAIR, Failing, Step

from ascend_sfa import (
    Batch,
    CollectiveError,
    InvalidArgumentError,
    Layer,
    LayerConfig,
    OutOfMemoryError,
    Planner,
    local_communicators,
)


def interrupt(*_, **__):
    raise KeyboardInterrupt


class Interrupting:
    """An argument during whose conversion Ctrl-C arrives."""

    __array__ = __len__ = __getitem__ = __getattr__ = __str__ = interrupt


def tensor_interrupted_in(method, tensor):
    return tensor.as_subclass(type("Interrupted", (torch.Tensor,), {method: interrupt}))


@pytest.mark.parametrize(
    "call",
    [
        lambda: Batch(Interrupting(), [1], [1], [[0]]),
        lambda: Batch([0], [1], [1], [[0]], graph=Interrupting()),
        lambda: LayerConfig(CONFIG.topology, CONFIG.shape, Interrupting(), CONFIG.limits),
        lambda: Planner(CONFIG.topology, CONFIG.limits).use_rows(Batch([], [], [], []), Interrupting()),
        lambda: Step().forward(q_nope=tensor_interrupted_in("data_ptr", torch.zeros(20, 4, 128))),
        lambda: Step().forward(q_nope=tensor_interrupted_in("new_empty", torch.zeros(20, 4, 128)), out=None),
        lambda: Layer(CONFIG).abort(Interrupting()),
    ],
)
def test_an_interrupt_while_an_argument_is_read_stays_an_interrupt(call):
    with pytest.raises(KeyboardInterrupt):
        call()


def test_an_interrupt_while_a_cache_is_allocated_is_not_a_lack_of_memory(monkeypatch):
    monkeypatch.setattr(torch, "zeros", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Layer(CONFIG).allocate_cache(1)


def test_a_signal_during_a_native_wait_that_then_fails_is_not_lost():
    # As in gloo's wait, no Python code runs between the signal and the exception.
    send_signal = getattr(ctypes.CDLL(None), "raise")
    communicator = Failing(lambda: None)
    communicator.wait = partial(list, map(divmod, [1], map(send_signal, [signal.SIGINT])))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Step(PAIR, communicator).forward()
    finally:
        signal.signal(signal.SIGINT, previous)


def test_an_interrupt_in_a_communicators_abort_is_not_lost():
    communicator = Failing(lambda: 1 / 0)
    communicator.abort = interrupt
    with pytest.raises(KeyboardInterrupt):
        Step(PAIR, communicator).forward()
    with pytest.raises(KeyboardInterrupt):
        Layer(PAIR, 0, communicator).abort()


def device_is_full():
    raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    "allocate",
    [partial(torch.empty, 1 << 60, dtype=torch.int8), partial(np.empty, 1 << 60, np.int8), device_is_full],
)
def test_a_communicator_that_cannot_allocate_is_out_of_memory(allocate):
    with pytest.raises(OutOfMemoryError):
        Step(PAIR, Failing(allocate)).forward()

    communicator = Failing()
    communicator.workspace = lambda *_: allocate()
    with pytest.raises(OutOfMemoryError, match="workspace") as caught:
        Step(PAIR, communicator)
    assert isinstance(caught.value.__cause__, (RuntimeError, MemoryError))


def test_an_abort_ends_a_peers_wait_with_its_cause():
    first, second = local_communicators(PAIR.topology, timeout=600)
    step, failed = Step(PAIR, first), Layer(PAIR, 1, second)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(step.forward)
        failed.abort(OSError("the weights are gone"))
        with pytest.raises(CollectiveError, match=r"rank 1 failed.*the weights are gone"):
            waiting.result(60)


def test_an_abort_reaches_a_supplied_communicator_and_ends_the_layer():
    heard = []
    communicator = Failing(lambda: None)
    communicator.abort = heard.append
    step = Step(PAIR, communicator)
    step.rank.layer.abort("giving up")
    assert len(heard) == 1 and "giving up" in heard[0]
    with pytest.raises(CollectiveError, match="giving up"):
        step.forward()


@pytest.mark.parametrize("count", [0, -1, 1.5, None])
def test_a_wrong_max_in_flight_is_named(count):
    communicator = Failing()
    communicator.max_in_flight = count
    with pytest.raises(InvalidArgumentError, match=r"^communicator: its `max_in_flight`"):
        Layer(PAIR, 0, communicator)
