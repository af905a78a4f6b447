"""gloo in the place of HCCL, on loopback only."""

import functools
import itertools
import socket
import sys
from types import SimpleNamespace

import torch.distributed as dist

from . import graphs, journal

COLLECTIVES = "all_reduce all_gather all_gather_into_tensor reduce_scatter_tensor all_to_all_single"
_numbers = itertools.count()


class LoopbackStore(dist.TCPStore):
    """torch would listen on every interface."""

    def __init__(self, host_name, port, world_size=None, is_master=False, *args, **kwargs):
        if is_master and kwargs.get("master_listen_fd") is None:
            listener = socket.create_server(("127.0.0.1", port))
            port = listener.getsockname()[1]
            kwargs["master_listen_fd"] = listener.detach()
        super().__init__(host_name, port, world_size, is_master, *args, **kwargs)


class Work:
    def __init__(self, work, number):
        self._work = work
        self._number = number
        self._done = False

    def wait(self, *args, **kwargs):
        # gloo copies some results out in `wait`, so it must not run twice.
        if not self._done:
            self._done = self._work.wait(*args, **kwargs)
            journal.note("wait", self._number)
        return self._done


def _collective(function):
    """Notes each start and wait. In a graph, one node does both."""
    as_node = graphs.launch(function)

    @functools.wraps(function)
    def call(*args, async_op=False, **kwargs):
        if graphs.is_capturing():
            as_node(*args, **kwargs)
            return SimpleNamespace(wait=lambda *args, **kwargs: True) if async_op else None
        number = next(_numbers)
        journal.note("start", number, getattr(kwargs.get("group"), "group_name", None))
        work = function(*args, async_op=async_op, **kwargs)
        if async_op:
            return Work(work, number)
        journal.note("wait", number)
        return None

    return call


def _name_hccl_backends():
    """Expert parallelism asks each group for its HCCL name as it starts, even if it never uses that."""
    stock = dist.ProcessGroup._get_backend
    hccl = SimpleNamespace(get_hccl_comm_name=lambda *args, **kwargs: "none")
    dist.ProcessGroup._get_backend = lambda group, device: (
        hccl if device.type == "npu" else stock(group, device)
    )


def install():
    _name_hccl_backends()
    dist.is_hccl_available = lambda: True
    dist.TCPStore = sys.modules["torch.distributed.rendezvous"].TCPStore = LoopbackStore
    for name in COLLECTIVES.split():
        setattr(dist, name, _collective(getattr(dist, name)))
