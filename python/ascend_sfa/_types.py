"""Plain records, and the interface of a communicator that the host program supplies."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from ._native import Topology


class Coordinates(NamedTuple):
    """Where one rank stands on each axis."""

    tp: int
    pcp: int
    dcp: int
    pp: int
    dp: int
    indexer_shard: int


class GraphShape(NamedTuple):
    """The padded sizes of a captured step. `context` is its longest request."""

    requests: int
    tokens: int
    context: int


class Cost(NamedTuple):
    """One rank's predicted work for one layer."""

    recv_bytes: int
    collectives: int
    scored_pairs: int


class Forecast(NamedTuple):
    """One rank's cost for one layer, with the workspace that the step takes and its modelled time."""

    cost: Cost
    workspace_bytes: int
    time_us: float


class RequestRoutes(NamedTuple):
    """How a request's queries meet the keys of each cache: `local`, `gather-history` or `move-queries`."""

    attention: str
    indexer: str | None
    """None if no query sees more than K keys, so that there is nothing to score."""


class Traffic(NamedTuple):
    """What a rank's communicator has carried so far."""

    recv_bytes: int
    collectives: int


class Cache(NamedTuple):
    """One layer's paged tensors on one rank, each `[pages,block_size,1,W]` or `[pages,block_size,W]`."""

    main: Sequence[Any] = ()
    """Latent and rope; latent alone at rope width 0; or one packed int8 tensor."""
    indexer: Sequence[Any] = ()
    """The keys, and with int8 their scales. Empty in a layer that shares an earlier one's top-k."""


class Communicator(Protocol):
    """Collectives on flat int8 slices of a workspace. Each is under way until a `wait` ends it.

    `axis` is one of `Topology.collective_axes()`. No call may block without a time-out.

    Two more members are optional. `max_in_flight`, by default 1, is how many collectives may be under way.
    They must run one after another in the order of their starts, even on different axes.
    `abort(cause)` hears, with a text, that this rank has failed and will not join the others.
    """

    topology: "Topology"
    rank: int

    def workspace(self, size: int, device: str) -> Any:
        """A new dense int8 tensor of `size` bytes on `device`."""

    def all_gather(self, axis: str, recv: Any, send: Any) -> None:
        """Starts to fill `recv` with each member's `send`, in order."""

    def all_to_all(self, axis: str, recv: Any, send: Any) -> None:
        """Starts to exchange equal shares."""

    def exchange(
        self,
        axis: str,
        recv: Any,
        send: Any,
        recv_ranges: Sequence[tuple[int, int]],
        send_ranges: Sequence[tuple[int, int]],
    ) -> None:
        """Starts to exchange one `(start, end)` range a member. Send ranges may overlap or be empty."""

    def wait(self) -> None:
        """Orders later work after the oldest collective that is under way."""
