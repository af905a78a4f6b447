"""One of the four processes of test_distributed.py. usage: RANK FOLDER SIGNAL"""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import disagreement
import pytest
import torch
import torch.distributed as dist
from oracle import fixture
from serving import Rank, config_for

from ascend_sfa import CollectiveError, InvalidArgumentError, Topology, cost, distributed
from ascend_sfa.distributed import TorchCommunicator

TIMEOUT = 3
REQUEST = fixture("dsv32_small")


def every_topology_matches_transformers(rank):
    for topology, options in [
        (Topology(2, 2, 4, block_size=16), {"routes": "gather", "query_split": "off"}),
        (Topology(2, 2, 4, block_size=16, indexer_shards=2), {"routes": "least-bytes", "query_split": "on"}),
        (Topology(2, 2, 2), {"query_split": "on"}),
        (Topology(1, 4, 4, block_size=16, interleave=1, indexer_shards=4), {}),
        (Topology(2, 2, 1), {}),
        (Topology(2, 1, 2, dp=2), {}),
    ]:
        config = config_for(REQUEST, topology, **options)
        served = Rank(REQUEST, config, rank, TorchCommunicator(topology, timeout=60), threads=1)
        with torch.inference_mode():
            served.serve()
        predicted = [
            cost(config, served.batch(step))[rank % (topology.tp * topology.pcp)] for step in served.steps
        ]
        assert served.layer.traffic.recv_bytes == sum(each.recv_bytes for each in predicted) > 0


def the_hosts_groups_are_used_and_checked(rank):
    topology = Topology(2, 2, 4)
    tp, pcp = (dist.new_subgroups_by_enumeration(lists)[0] for lists in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
    groups_before = dist.get_pg_count()
    communicator = TorchCommunicator(topology, {"tp": tp, "pcp": pcp, "stage": dist.group.WORLD}, timeout=60)
    assert dist.get_pg_count() == groups_before
    Rank(REQUEST, config_for(REQUEST, topology), rank, communicator, threads=1).serve()
    for wrong in ({"dcp": tp}, {"tp": pcp, "pcp": tp, "dcp": dist.group.WORLD}, {"tp": None}):
        with pytest.raises(InvalidArgumentError, match=r"^groups"):
            TorchCommunicator(topology, wrong)

    # Each pair is a stage of its own, which needs its group given.
    stage = Topology(2, 1, 2)
    communicator = TorchCommunicator(stage, {"dcp": tp}, rank=rank % 2, timeout=60)
    Rank(REQUEST, config_for(REQUEST, stage), rank % 2, communicator, threads=1).serve()
    with pytest.raises(InvalidArgumentError, match="cannot be created"):
        TorchCommunicator(stage, rank=rank % 2)


def uneven_shares_may_overlap_and_land_anywhere(rank):
    communicator = TorchCommunicator(Topology(4), {"tp": dist.group.WORLD}, timeout=60)
    send, recv = (
        torch.arange(10 * rank, 10 * rank + 4, dtype=torch.int8),
        torch.full((16,), -1, dtype=torch.int8),
    )
    # Member m sends everyone its first m bytes, which land in reverse order with gaps.
    communicator.exchange("tp", recv, send, [(12 - 4 * m, 12 - 3 * m) for m in range(4)], [(0, rank)] * 4)
    communicator.wait()
    assert recv.tolist() == [30, 31, 32, -1, 20, 21, -1, -1, 10, -1, -1, -1, -1, -1, -1, -1]


def ranks_that_disagree_all_raise(rank):
    topology = disagreement.TOPOLOGY
    groups = {
        axis: dist.new_subgroups_by_enumeration(topology.groups(axis))[0] for axis in ("tp", "pcp", "dcp")
    }
    connect = partial(TorchCommunicator, groups=groups, timeout=60)
    disagreement.other_batches_are_named_and_the_next_step_works(rank, connect)
    disagreement.other_configurations_are_named(rank, connect)


def an_a2_group_with_one_member_a_server_exchanges_in_pairs(rank):
    # Servers of two devices: a TP group lies in one, and a PCP group has a member in each.
    communicator = TorchCommunicator(Topology(2, 2), timeout=60)
    communicator._blocks_host = False
    send = torch.arange(10 * rank, 10 * rank + 3, dtype=torch.int8)
    with (
        mock.patch.multiple(distributed, _A2_SERVER_DEVICES=2, _on_a2=lambda: True),
        mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batches,
    ):
        for axis, batches_so_far in [("tp", 0), ("tp", 0), ("pcp", 0), ("pcp", 1)]:
            first, second = communicator.topology.group(axis, rank)
            recv = torch.full((4,), -1, dtype=torch.int8)
            # The first member sends both members one byte, and the second sends both two.
            communicator.exchange(
                axis, recv, send, [(3, 4), (0, 2)], [(0, 1) if rank == first else (1, 3)] * 2
            )
            communicator.wait()
            assert recv.tolist() == [10 * second + 1, 10 * second + 2, -1, 10 * first]
            assert batches.call_count == batches_so_far
        communicator.exchange("pcp", recv, send, [(0, 0)] * 2, [(0, 0)] * 2)
        communicator.wait()
        assert batches.call_count == 1


def collectives_in_flight_keep_their_order_and_two_groups_never_run_at_once(rank):
    communicator = TorchCommunicator(Topology(2, 2), timeout=60)
    axes = ["tp", "tp", "pcp", "tp"]
    received = [torch.zeros(2, dtype=torch.int8) for _ in axes]
    with mock.patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as launches:
        for number, axis in enumerate(axes):
            communicator.all_gather(
                axis, received[number], torch.tensor([10 * number + rank], dtype=torch.int8)
            )
        for number, launched in enumerate([2, 2, 3, 4]):
            assert launches.call_count == launched
            communicator.wait()
            members = communicator.topology.group(axes[number], rank)
            assert received[number].tolist() == [10 * number + member for member in members]


def the_others_raise_when_one_is_lost(rank, folder, lost_by):
    topology = Topology(2, 2, 4)
    groups = {
        axis: dist.new_subgroups_by_enumeration(topology.groups(axis))[0] for axis in ("tp", "pcp", "dcp")
    }
    communicator = TorchCommunicator(topology, groups, timeout=TIMEOUT)
    served = Rank(REQUEST, config_for(REQUEST, topology, routes="gather"), rank, communicator, threads=1)
    # A step that takes no time, and in which every rank needs every other's history.
    cache, (_, inputs) = served.new_cache(), served.load([(512, 8), (0, 0)])
    dist.barrier()
    if rank == 3:
        os.kill(os.getpid(), lost_by)
    started = time.monotonic()
    with pytest.raises(CollectiveError):
        served.layer.forward(**inputs, cache=cache)
    (folder / f"waited-{rank}").write_text(str(time.monotonic() - started))
    # Nobody leaves early, or the others would learn of the loss from that.
    while len(list(folder.glob("waited-*"))) < 3:
        time.sleep(0.05)
    os._exit(0)


if __name__ == "__main__":
    rank, folder, lost_by = int(sys.argv[1]), Path(sys.argv[2]), signal.Signals[sys.argv[3]]
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=4)
    if lost_by == signal.SIGKILL:
        every_topology_matches_transformers(rank)
        the_hosts_groups_are_used_and_checked(rank)
        uneven_shares_may_overlap_and_land_anywhere(rank)
        ranks_that_disagree_all_raise(rank)
        an_a2_group_with_one_member_a_server_exchanges_in_pairs(rank)
        collectives_in_flight_keep_their_order_and_two_groups_never_run_at_once(rank)
    the_others_raise_when_one_is_lost(rank, folder, lost_by)
