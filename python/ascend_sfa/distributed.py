"""`torch.distributed` as a layer's communicator: gloo on the CPU, HCCL on an NPU."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from ._errors import InvalidArgumentError
from ._native import Topology

__all__ = ["TorchCommunicator"]

_Ranges = Sequence[tuple[int, int]]
_LONGEST_TIMEOUT = 7 * 24 * 3600
_A2_SERVER_DEVICES = 8


@dataclass
class _Collective:
    group: Any
    launch: Callable[[], list[Any]]
    """Holds the tensors, which must stay alive until the wait."""
    deliveries: Sequence[tuple[Any, Any]]
    """Pairs of a target and the share that is copied to it after the wait."""
    works: list[Any] | None = None
    """torch's handles, once launched."""


class TorchCommunicator:
    """Runs a layer's collectives on process groups.

    `groups` maps axis names (`tp`, `pcp`, `dcp`, `stage`, `indexer_shard`) to groups that the host program
    already has. One also serves every other axis with the same members. Groups that are still missing are
    created, so all processes must construct their communicators together, with the same axes given.

    `rank` is this process's rank in `topology`; by default, its rank in `torch.distributed`. The
    topology's ranks must be consecutive there, as those of a pipeline stage are.
    `timeout` bounds each collective, in seconds. On an NPU the host does not wait for a collective, so there
    it applies only to the groups created here, and a given group keeps its own.
    """

    max_in_flight = 8

    def __init__(
        self,
        topology: Topology,
        groups: Mapping[str, Any] | None = None,
        *,
        rank: int | None = None,
        timeout: float = 300.0,
    ) -> None:
        if not dist.is_initialized():
            raise InvalidArgumentError("groups: call torch.distributed.init_process_group first")
        if not 0.001 <= timeout <= _LONGEST_TIMEOUT:
            raise InvalidArgumentError(f"timeout: must be from 0.001 to {_LONGEST_TIMEOUT} s, got {timeout}")
        self.topology = topology
        self.rank: int = dist.get_rank() if rank is None else rank
        self._timeout = timedelta(seconds=timeout)
        self._under_way: deque[_Collective] = deque()
        self._blocks_host = True
        self._used_groups: set[Any] = set()

        given = {self._members_of(axis, group): group for axis, group in (groups or {}).items()}
        self._groups: dict[str, Any] = {}
        for axis in topology.collective_axes():
            members = tuple(topology.group(axis, self.rank))
            self._groups[axis] = given[members] if members in given else self._create(axis)

    def _members_of(self, axis: str, group: Any) -> tuple[int, ...]:
        """Checks a given group: with other members, a rank would read the wrong cache without any error."""
        members = self.topology.group(axis, self.rank)
        expected = [member + dist.get_rank() - self.rank for member in members]
        actual = dist.get_process_group_ranks(group) if isinstance(group, dist.ProcessGroup) else group
        if not isinstance(group, dist.ProcessGroup) or actual != expected:
            raise InvalidArgumentError(
                f"groups: {axis!r} must be a process group of {expected}, got {actual}"
            )
        return tuple(members)

    def _create(self, axis: str) -> Any:
        if (self.rank, self.topology.world_size) != (dist.get_rank(), dist.get_world_size()):
            raise InvalidArgumentError(
                f"groups: none is given for axis {axis!r}, and it cannot be created, because this is rank "
                f"{self.rank} of {self.topology.world_size} in the topology "
                f"but {dist.get_rank()} of {dist.get_world_size()} in torch.distributed"
            )
        own, _ = dist.new_subgroups_by_enumeration(self.topology.groups(axis), timeout=self._timeout)
        return own

    def workspace(self, size: int, device: str) -> Any:
        self._blocks_host = device == "cpu"
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            return torch.zeros(size, dtype=torch.int8, device=device)

    def all_gather(self, axis: str, recv: Any, send: Any) -> None:
        self._start(axis, self._whole_group(axis, dist.all_gather_into_tensor, recv, send))

    def all_to_all(self, axis: str, recv: Any, send: Any) -> None:
        self._start(axis, self._whole_group(axis, dist.all_to_all_single, recv, send))

    def exchange(self, axis: str, recv: Any, send: Any, recv_ranges: _Ranges, send_ranges: _Ranges) -> None:
        group = self._groups[axis]
        # Every member must join a group's first call, and one that has no pairs would not.
        if group in self._used_groups and not self._blocks_host and _uneven_all_to_all_blocks(group):
            self._exchange_in_pairs(axis, recv, send, recv_ranges, send_ranges)
            return
        # torch takes shares that lie end to end. Any others go through a temporary.
        recv_sizes = [end - start for start, end in recv_ranges]
        send_sizes = [end - start for start, end in send_ranges]
        source = _adjacent(send, send_ranges)
        if source is None:
            source = torch.cat([send[start:end] for start, end in send_ranges])
        target = _adjacent(recv, recv_ranges)
        deliveries = []
        if target is None:
            target = recv.new_empty(sum(recv_sizes))
            shares = zip(recv_ranges, target.split(recv_sizes), strict=True)
            deliveries = [(recv[start:end], share) for (start, end), share in shares if end > start]
        launch = self._whole_group(axis, dist.all_to_all_single, target, source, recv_sizes, send_sizes)
        self._start(axis, launch, deliveries)

    def wait(self) -> None:
        oldest = self._under_way.popleft()
        for work in oldest.works or ():
            # With a time-out a device collective would block the host, which a captured graph forbids.
            if not (work.wait(self._timeout) if self._blocks_host else work.wait()):
                raise TimeoutError("the collective was aborted")
        self._launch_due()
        for target, share in oldest.deliveries:
            target.copy_(share)

    def abort(self, cause: str) -> None:
        """Forgets what is under way. torch cannot tell the peers, so they raise at their time-out."""
        self._under_way.clear()

    def _whole_group(
        self, axis: str, collective: Callable[..., Any], *arguments: Any
    ) -> Callable[[], list[Any]]:
        return lambda: [collective(*arguments, group=self._groups[axis], async_op=True)]

    def _exchange_in_pairs(
        self, axis: str, recv: Any, send: Any, recv_ranges: _Ranges, send_ranges: _Ranges
    ) -> None:
        group = self._groups[axis]
        transfers = []
        own_share = []
        for member, peer in enumerate(dist.get_process_group_ranks(group)):
            source = send[slice(*send_ranges[member])]
            target = recv[slice(*recv_ranges[member])]
            if peer == dist.get_rank():
                own_share.append((target, source))
                continue
            if len(source):
                transfers.append(dist.P2POp(dist.isend, source, peer, group))
            if len(target):
                transfers.append(dist.P2POp(dist.irecv, target, peer, group))
        self._start(axis, lambda: dist.batch_isend_irecv(transfers) if transfers else [], own_share)

    def _start(
        self, axis: str, launch: Callable[[], list[Any]], deliveries: Sequence[tuple[Any, Any]] = ()
    ) -> None:
        self._used_groups.add(self._groups[axis])
        self._under_way.append(_Collective(self._groups[axis], launch, deliveries))
        self._launch_due()

    def _launch_due(self) -> None:
        """Launches the oldest collective, and those that directly follow it on the same group.

        Each group has its own stream, and HCCL's AIV mode cannot run two groups at once. So a collective of
        another group is held back until the earlier ones have been waited for.
        """
        for collective in self._under_way:
            if collective.group is not self._under_way[0].group:
                break
            if collective.works is None:
                collective.works = collective.launch()


@cache
def _on_a2() -> bool:
    return bool(torch.npu.get_device_name().startswith("Ascend910B"))


def _uneven_all_to_all_blocks(group: Any) -> bool:
    """Whether HCCL would first gather the members' counts, and make the host wait for that.

    A2 does, unless the group lies in one server, or has the same number of members, more than one, in each.
    """
    members = Counter(rank // _A2_SERVER_DEVICES for rank in dist.get_process_group_ranks(group))
    counts = set(members.values())
    return len(members) > 1 and (len(counts) > 1 or counts == {1}) and _on_a2()


def _adjacent(tensor: Any, ranges: _Ranges) -> Any:
    """The slice that `ranges` cover if they lie end to end, or else None."""
    filled = [(start, end) for start, end in ranges if end > start] or [(0, 0)]
    if any(end != start for (_, end), (start, _) in pairwise(filled)):
        return None
    return tensor[filled[0][0] : filled[-1][1]]
