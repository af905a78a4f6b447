"""Four processes over gloo, on loopback."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import emulated_npu
import pytest
from distributed_worker import TIMEOUT
from oracle import ROOT

from ascend_sfa import InvalidArgumentError, Topology
from ascend_sfa.distributed import TorchCommunicator

HERE = Path(__file__).parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize("lost_by", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_ranks_match_transformers_and_raise_when_one_is_lost(tmp_path, lost_by):
    command = [sys.executable, HERE / "distributed_worker.py"]
    ranks = [
        subprocess.Popen([*command, str(rank), tmp_path, lost_by.name], env=os.environ | LOOPBACK)
        for rank in range(4)
    ]
    try:
        assert [rank.wait(240) for rank in ranks[:3]] == [0, 0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    # The groups' own time-out is 30 minutes, so it was the communicator's that ended the waits.
    assert max(float((tmp_path / f"waited-{rank}").read_text()) for rank in range(3)) < 10 * TIMEOUT


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_the_torchrun_example_reproduces_a_single_device(device):
    environment = os.environ | LOOPBACK
    if device == "npu":
        path = os.pathsep.join([str(HERE / "stand_in"), str(HERE), environment["PYTHONPATH"]])
        environment |= emulated_npu.environment() | {"PYTHONPATH": path}
    torchrun = [sys.executable, HERE / "loopback_torchrun.py", "--nproc-per-node", "4"]
    command = [*torchrun, ROOT / "examples/torchrun_layer.py", "--device", device]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("from a single device") == 4


def test_a_communicator_needs_torch_distributed_to_be_set_up():
    with pytest.raises(InvalidArgumentError, match="init_process_group"):
        TorchCommunicator(Topology(2))
