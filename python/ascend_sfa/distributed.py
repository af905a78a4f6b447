"""`torch.distributed` as a layer's communicator: gloo on the CPU, HCCL on an NPU."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from ._errors import InvalidArgumentError
from ._native import Topology

__all__ = ["TorchCommunicator"]

_Ranges = Sequence[tuple[int, int]]
_LONGEST_TIMEOUT = 7 * 24 * 3600


@dataclass
class _Collective:
    group: Any
    launch: Callable[..., Any]
    """Holds the tensors, which must stay alive until the wait."""
    deliveries: Sequence[tuple[Any, Any]]
    """Pairs of a target and the share of a temporary that is copied to it after the wait."""
    work: Any = None
    """torch's handle, once launched."""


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
        self._start(axis, partial(dist.all_gather_into_tensor, recv, send))

    def all_to_all(self, axis: str, recv: Any, send: Any) -> None:
        self._start(axis, partial(dist.all_to_all_single, recv, send))

    def exchange(self, axis: str, recv: Any, send: Any, recv_ranges: _Ranges, send_ranges: _Ranges) -> None:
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
        self._start(axis, partial(dist.all_to_all_single, target, source, recv_sizes, send_sizes), deliveries)

    def wait(self) -> None:
        oldest = self._under_way.popleft()
        # With a time-out a device collective would block the host, which a captured graph forbids.
        if not (oldest.work.wait(self._timeout) if self._blocks_host else oldest.work.wait()):
            raise TimeoutError("the collective was aborted")
        self._launch_due()
        for target, share in oldest.deliveries:
            target.copy_(share)

    def abort(self, cause: str) -> None:
        """Forgets what is under way. torch cannot tell the peers, so they raise at their time-out."""
        self._under_way.clear()

    def _start(
        self, axis: str, launch: Callable[..., Any], deliveries: Sequence[tuple[Any, Any]] = ()
    ) -> None:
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
            if collective.work is None:
                collective.work = collective.launch(group=collective.group, async_op=True)


def _adjacent(tensor: Any, ranges: _Ranges) -> Any:
    """The slice that `ranges` cover if they lie end to end, or else None."""
    filled = [(start, end) for start, end in ranges if end > start] or [(0, 0)]
    if any(end != start for (_, end), (start, _) in pairwise(filled)):
        return None
    return tensor[filled[0][0] : filled[-1][1]]
