"""The layer's collectives, on vLLM's process groups."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import get_dcp_group, get_pcp_group, get_tp_group

from .._native import Topology
from ..distributed import TorchCommunicator


class RunnerCommunicator(TorchCommunicator):
    """Keeps our collectives in one order with the runner's gather of the output projection's weights.

    In HCCL's AIV mode, which vllm-ascend's recipes set, two groups cannot communicate at once.
    """

    def __init__(self, topology: Topology, device: Any, tp_on_dcp_group: bool) -> None:
        """`tp_on_dcp_group` takes the DCP group for both where they have the same ranks.

        The runner's pooled indexer uses that group, so ours can then be under way beside it.
        """
        coordinators = {"tp": get_tp_group(), "dcp": get_dcp_group()}
        if tp_on_dcp_group and topology.dcp > 1 and get_dcp_group().ranks == get_tp_group().ranks:
            coordinators["tp"] = get_dcp_group()
        rank = get_tp_group().rank_in_group
        if topology.pcp > 1:
            coordinators["pcp"] = get_pcp_group()
            rank += get_pcp_group().rank_in_group * topology.tp
        groups = {axis: coordinator.device_group for axis, coordinator in coordinators.items()}
        if all(group.size() < topology.world_size for group in groups.values()):
            # With DCP = PCP and TP > 1, no group of vLLM's spans the stage, whose ranks are consecutive.
            first = dist.get_rank() - rank
            members = list(range(first, first + topology.world_size))
            groups["stage"] = dist.new_group(members, use_local_synchronization=True)
        super().__init__(topology, groups, rank=rank)
        self.o_proj: Any = None
        """The running layer's PCP output projection, if it has one."""
        self._finished_early = 0

        # HCCL allocates a group's buffers at its first use, which must precede vLLM's memory profile.
        for group in groups.values():
            if group.size() > 1:
                dist.all_reduce(torch.zeros(1, device=device), group=group)

    def wait_for_o_proj(self) -> None:
        if self.o_proj is not None:
            self.o_proj.wait_for_weights()

    def finish_started(self) -> None:
        """Waits now for the layer's collectives, so that another group's may follow them."""
        while self._under_way:
            super().wait()
            self._finished_early += 1

    def wait(self) -> None:
        if self._finished_early:
            self._finished_early -= 1
        else:
            super().wait()

    def _start(self, *args: Any, **kwargs: Any) -> None:
        self.wait_for_o_proj()
        super()._start(*args, **kwargs)
