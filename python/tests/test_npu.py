"""NPU tensors, on the CANN emulator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from emulated_npu import EmulatedNpu, Stream, environment
from oracle import (
    assert_same_output,
    assert_same_selection,
    attend,
    fixture,
    operator_arguments,
    random_request,
)
from serving import Rank, config_for

from ascend_sfa import (
    DeviceError,
    GraphShape,
    InvalidArgumentError,
    Layer,
    OutOfMemoryError,
    Topology,
    UnsupportedError,
    lightning_indexer,
    sparse_attention,
)

REQUEST = fixture("dsv32_real_dims", torch.bfloat16)
CONFIG = config_for(REQUEST, Topology())


@pytest.fixture(scope="module")
def device():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment().items():
            patch.setenv(name, value)
        npu = EmulatedNpu()
        npu.set_device(1)
        patch.setattr(torch, "npu", npu, raising=False)
        yield npu


@pytest.fixture
def npu(device):
    with device:
        yield device
    device.synchronize()
    assert device.violations() == ""


def on_npu(arguments):
    return {name: value.to("npu") if torch.is_tensor(value) else value for name, value in arguments.items()}


def test_the_operators_match_transformers_without_waiting_for_the_device(npu):
    indexer, attention = map(on_npu, operator_arguments(REQUEST, 128))

    def both():
        topk = lightning_indexer(**indexer)
        return topk, *sparse_attention(**attention | {"topk_indices": topk}, return_lse=True)

    both()
    waits = npu.count("syncs"), npu.count("downloads")
    topk, out, lse = both()
    assert (npu.count("syncs"), npu.count("downloads")) == waits
    assert topk.device == out.device == "npu:1"
    assert_same_selection(topk.cpu(), REQUEST.topk)
    assert_same_output(out.cpu(), REQUEST.out)
    torch.testing.assert_close(lse.cpu(), attend(REQUEST, REQUEST.topk)[1], atol=1e-2, rtol=0)


def test_strided_tensors_and_tables_work(npu):
    _, arguments = operator_arguments(REQUEST, 128)
    strided = on_npu(arguments)
    strided["q_nope"] = arguments["q_nope"].transpose(0, 1).contiguous().to("npu").transpose(0, 1)
    strided["block_table"] = arguments["block_table"].repeat(1, 2).to("npu")[:, :3]
    assert_same_output(sparse_attention(**strided).cpu(), REQUEST.out)


def test_each_call_follows_torchs_current_stream(npu):
    rank = Rank(REQUEST, CONFIG, device="npu")
    assert rank.layer.backend.startswith("ascend")
    cache = rank.new_cache()
    for step in rank.steps:
        npu.synchronize()
        npu.stream = Stream(npu)
        positions, inputs = rank.load(step)
        out, topk = rank.layer.forward(**on_npu(inputs), cache=cache)
        rank.check(positions, out.cpu(), topk.cpu())


def test_a_captured_step_replays_on_later_tokens(npu):
    rank, shape = Rank(REQUEST, CONFIG, device="npu:1"), GraphShape(requests=2, tokens=2, context=384)
    cache, prompt = rank.new_cache(), rank.tokens - 3
    rank.layer.forward(**on_npu(rank.load([(0, prompt), (0, 0)])[1]), cache=cache)

    fixed = on_npu(rank.load([(prompt, 1), (0, 0)], graph=shape)[1])
    out, topk = rank.layer.forward(**fixed, cache=cache)
    with npu.capture() as replay:
        rank.layer.forward(**fixed, cache=cache, out=out, topk=topk)
    for position in (prompt + 1, prompt + 2):
        positions, inputs = rank.load([(position, 1), (0, 0)], graph=shape)
        for name, tensor in inputs.items():
            fixed[name].copy_(tensor)
        replay()
        rank.check(positions, out.cpu(), topk.cpu())


def test_the_operators_are_captured_on_torchs_private_stream(npu):
    indexer, attention = map(on_npu, operator_arguments(REQUEST, 128))

    def both(tokens):
        """The first tokens of the one request."""
        lengths = torch.tensor([tokens], dtype=torch.int32).to("npu")
        rows = {"cum_query_lens": lengths, "seq_lens": lengths, "block_table": indexer["block_table"][:1]}
        select = indexer | rows | {name: indexer[name][:tokens] for name in ("q", "weights")}
        rest = attention | rows | {name: attention[name][:tokens] for name in ("q_nope", "q_rope")}
        return lambda: sparse_attention(
            **rest | {"topk_indices": lightning_indexer(**select)}, return_lse=True
        )

    # A new stream's scratch starts empty, so the second warm-up outgrows what the first graph uses.
    npu.synchronize()
    npu.stream = Stream(npu)
    graphs = []
    for tokens in (2, len(REQUEST.out)):
        run = both(tokens)
        run()
        with npu.capture() as replay:
            out, _ = run()
        graphs.append((replay, out, run))
    for replay, out, _ in graphs:
        replay()
        assert_same_output(out.cpu(), REQUEST.out[: len(out)])


def test_all_device_memory_comes_from_torch(npu):
    def outside_torch():
        calls = npu.runtime.cann_emulator_report(b"calls").decode().split()
        return calls.count("aclrtMalloc") - len(npu.twins)

    before = outside_torch()
    rank = Rank(REQUEST, CONFIG, device="npu")
    positions, inputs = rank.load(rank.steps[0])
    inputs, cache = on_npu(inputs), rank.new_cache()
    tensors_held = npu.memory_allocated()
    out, topk = rank.layer.forward(**inputs, cache=cache)
    assert npu.memory_allocated() > tensors_held + out.numel() * 2 + topk.numel() * 4
    assert outside_torch() == before
    rank.check(positions, out.cpu(), topk.cpu())


def test_torchs_refusal_of_scratch_is_out_of_memory_and_the_next_call_works(npu, monkeypatch):
    def refuse(*_arguments, **_options):
        raise torch.OutOfMemoryError("NPU out of memory")

    arguments = on_npu(operator_arguments(REQUEST, 128)[0])
    npu.synchronize()
    npu.stream = Stream(npu)
    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError, match="npu:1") as raised:
        patch.setattr(torch, "empty", refuse)
        lightning_indexer(**arguments)
    assert isinstance(raised.value.__cause__, torch.OutOfMemoryError)
    assert_same_selection(lightning_indexer(**arguments).cpu(), REQUEST.topk)


class Mirror:
    """A communicator whose peer sends whatever this rank does. It notes when it has used torch."""

    def __init__(self, npu, topology):
        self.npu, self.topology, self.rank = npu, topology, 0
        self.launches_at_each_call = []

    def workspace(self, size, device):
        return torch.zeros(size, dtype=torch.int8, device=device)

    def all_gather(self, axis, recv, send):
        self.all_to_all(axis, recv, send.repeat(2))

    def all_to_all(self, _axis, recv, send):
        recv.copy_(send)
        self.launches_at_each_call.append(self.npu.count("launches"))

    def wait(self):
        self.launches_at_each_call.append(self.npu.count("launches"))


def test_torchs_queue_is_drained_once_and_then_only_before_a_launch_that_follows_its_work(npu):
    topology = Topology(tp=2, dcp=2)
    mirror = Mirror(npu, topology)
    rank = Rank(REQUEST, config_for(REQUEST, topology), 0, mirror, device="npu")
    inputs = on_npu(rank.load([(0, 1), (0, 1)], graph=GraphShape(requests=2, tokens=2, context=384))[1])
    cache = rank.new_cache()
    out, topk = rank.layer.forward(**inputs, cache=cache)

    at_entry = npu.count("launches")
    npu.launches_at_each_drain, mirror.launches_at_each_call = [], []
    rank.layer.forward(**inputs, cache=cache, out=out, topk=topk)
    followed_by_a_launch = set(mirror.launches_at_each_call) - {npu.count("launches")}
    assert len(followed_by_a_launch) >= 2
    assert npu.launches_at_each_drain == [at_entry, *sorted(followed_by_a_launch)]


KEEPS_A_LAYER_UNTIL_EXIT = """
import torch, torch_npu, test_npu
torch.npu.set_device(0)
rank = test_npu.Rank(test_npu.REQUEST, test_npu.CONFIG, device="npu")
rank.layer.forward(**test_npu.on_npu(rank.load(rank.steps[0])[1]), cache=rank.new_cache())
"""


def test_a_layer_may_outlive_torchs_shutdown(tmp_path):
    here = Path(__file__).parent
    path = os.pathsep.join([str(here), str(here / "stand_in"), os.environ.get("PYTHONPATH", "")])
    variables = environment() | {"PYTHONPATH": path, "CANN_EMULATOR_REPORT": str(tmp_path / "report")}
    subprocess.run([sys.executable, "-c", KEEPS_A_LAYER_UNTIL_EXIT], env=os.environ | variables, check=True)
    assert (tmp_path / "report").read_text() == ""


def test_a_tensor_on_the_wrong_device_is_named(npu):
    indexer, _ = operator_arguments(REQUEST, 128)
    for name in ("weights", "key_cache", "block_table", "seq_lens"):
        for wrong in (on_npu(indexer) | {name: indexer[name]}, indexer | {name: indexer[name].to("npu")}):
            with pytest.raises(InvalidArgumentError, match=f"^{name}: expected device"):
                lightning_indexer(**wrong)
    rank = Rank(REQUEST, CONFIG, device="npu")
    with pytest.raises(InvalidArgumentError, match=r"^kv_latent: expected device npu:1"):
        rank.layer.forward(**rank.load(rank.steps[0])[1], cache=rank.new_cache())
    with pytest.raises(InvalidArgumentError, match=r"^device: is npu:0, but this thread is on npu:1"):
        Layer(CONFIG, device="npu:0")


def test_a_shape_that_the_vendor_lacks_is_refused(npu):
    with pytest.raises(UnsupportedError, match="latent_dim 128"):
        sparse_attention(**on_npu(operator_arguments(random_request(20, 0, dtype=torch.bfloat16))[1]))


def test_a_failing_vendor_call_is_named_and_the_next_call_works(npu):
    arguments = on_npu(operator_arguments(REQUEST, 128)[0])
    npu.runtime.cann_emulator_set(b"fail", b"aclnnLightningIndexer")
    with pytest.raises(DeviceError, match="aclnnLightningIndexer"):
        lightning_indexer(**arguments)
    assert_same_selection(lightning_indexer(**arguments).cpu(), REQUEST.topk)
