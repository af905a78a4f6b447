from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, Self, TypeAlias, TypeVar, final, overload

import numpy as np
from numpy.typing import NDArray

from ._types import Cache, Communicator, Coordinates, Cost, Forecast, GraphShape, RequestRoutes, Traffic

# A torch tensor or a numpy array. Results are of the first argument's kind.
_Tensor = TypeVar("_Tensor")
# Host integers: an int32 or int64 numpy array or CPU tensor, or a list.
_Ints: TypeAlias = Any
_Words: TypeAlias = NDArray[np.int32]
_Format: TypeAlias = Literal["auto", "int8"]

__version__: str

def lightning_indexer(
    q: _Tensor,
    weights: Any,
    key_cache: Any,
    *,
    block_table: Any,
    cum_query_lens: Any,
    seq_lens: Any,
    topk: int,
) -> _Tensor: ...
@overload
def sparse_attention(
    q_nope: _Tensor,
    q_rope: Any,
    latent_cache: Any,
    rope_cache: Any,
    topk_indices: Any,
    *,
    block_table: Any,
    cum_query_lens: Any,
    seq_lens: Any,
    scale: float,
    causal: bool = True,
    return_lse: Literal[False] = False,
) -> _Tensor: ...
@overload
def sparse_attention(
    q_nope: _Tensor,
    q_rope: Any,
    latent_cache: Any,
    rope_cache: Any,
    topk_indices: Any,
    *,
    block_table: Any,
    cum_query_lens: Any,
    seq_lens: Any,
    scale: float,
    causal: bool = True,
    return_lse: Literal[True],
) -> tuple[_Tensor, _Tensor]: ...
def set_num_threads(threads: int | None) -> None: ...

@final
class Topology:
    def __new__(
        cls,
        tp: int = 1,
        pcp: int = 1,
        dcp: int = 1,
        *,
        pp: int = 1,
        dp: int = 1,
        block_size: int = 128,
        interleave: int | None = None,
        indexer_shards: int = 1,
    ) -> Self: ...
    @property
    def tp(self) -> int: ...
    @property
    def pcp(self) -> int: ...
    @property
    def dcp(self) -> int: ...
    @property
    def pp(self) -> int: ...
    @property
    def dp(self) -> int: ...
    @property
    def block_size(self) -> int: ...
    @property
    def interleave(self) -> int: ...
    @property
    def indexer_shards(self) -> int: ...
    @property
    def block_tokens(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    def coordinates(self, rank: int) -> Coordinates: ...
    def group(self, axis: str, rank: int) -> list[int]: ...
    def groups(self, axis: str) -> list[list[int]]: ...
    def collective_axes(self) -> list[str]: ...

@final
class AttentionShape:
    def __new__(
        cls,
        *,
        heads: int,
        latent_dim: int,
        rope_dim: int,
        index_heads: int,
        index_dim: int,
        topk: int,
        scale: float,
        index_pool: int = 1,
    ) -> Self: ...
    @property
    def heads(self) -> int: ...
    @property
    def latent_dim(self) -> int: ...
    @property
    def rope_dim(self) -> int: ...
    @property
    def index_heads(self) -> int: ...
    @property
    def index_dim(self) -> int: ...
    @property
    def topk(self) -> int: ...
    @property
    def index_pool(self) -> int: ...
    @property
    def topk_columns(self) -> int: ...
    @property
    def scale(self) -> float: ...

@final
class Model:
    def __new__(cls, name_or_path: str | PathLike[str]) -> Self: ...
    @staticmethod
    def from_json(text: str) -> Model: ...
    @property
    def shape(self) -> AttentionShape: ...
    @property
    def indexer_layers(self) -> list[bool]: ...
    @property
    def max_context(self) -> int | None: ...

@final
class Limits:
    def __new__(
        cls,
        max_tokens: int,
        max_requests: int,
        max_model_len: int,
        *,
        speculative_tokens: int = 0,
        num_blocks: int | None = None,
    ) -> Self: ...
    @property
    def max_tokens(self) -> int: ...
    @property
    def max_requests(self) -> int: ...
    @property
    def max_model_len(self) -> int: ...
    @property
    def speculative_tokens(self) -> int: ...
    @property
    def num_blocks(self) -> int | None: ...

@final
class LayerConfig:
    def __new__(
        cls,
        topology: Topology,
        shape: AttentionShape,
        dtype: Any,
        limits: Limits,
        *,
        kv_cache: _Format = "auto",
        index_cache: _Format = "auto",
        routes: Literal["auto", "least-bytes", "gather"] = "auto",
        query_split: Literal["auto", "on", "off"] = "auto",
        link_gb_per_s: float | None = None,
        collective_latency_us: float | None = None,
        indexer_tflops: float | None = None,
        host_writes_cache: bool = False,
        workspace_bytes: int | None = None,
        token_split: Literal["auto", "on", "off"] = "auto",
        batch_invariant: bool = False,
        hardware: str | PathLike[str] | dict[str, float | None] | None = None,
        check_steps: bool = True,
    ) -> Self: ...
    @property
    def topology(self) -> Topology: ...
    @property
    def shape(self) -> AttentionShape: ...
    @property
    def limits(self) -> Limits: ...

@final
class Batch:
    """One entry a request. `block_table` is a 2-D int32 array, or a list of lists of block ids."""

    def __new__(
        cls,
        num_computed: _Ints,
        num_scheduled: _Ints,
        prompt_len: _Ints,
        block_table: Any,
        num_blocks: _Ints | None = None,
        *,
        table_rows: _Ints | None = None,
        padding: _Ints | None = None,
        graph: GraphShape | None = None,
        padded_tokens: int | None = None,
    ) -> Self: ...
    def __len__(self) -> int: ...

@final
class Planner:
    def __new__(cls, topology: Topology, limits: Limits, rank: int = 0) -> Self: ...
    def split(self, batch: Batch) -> None: ...
    def use_rows(self, batch: Batch, rows: Sequence[_Ints]) -> None:
        """For each PCP rank, `[n,3]` of (request, start_pos, len)."""

    def rows(self, pcp_rank: int) -> _Words: ...
    def metadata(self) -> Metadata: ...
    @property
    def num_tokens(self) -> int: ...
    @property
    def padded_tokens(self) -> int: ...
    @property
    def graph_key(self) -> GraphShape | None: ...

@final
class Metadata:
    """Read-only arrays over `words`, the planner's one buffer, which its next `metadata()` overwrites."""

    @property
    def words(self) -> _Words: ...
    def layout(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        """The offset in `words` and the shape of each array that applies."""

    @property
    def decode_sharded(self) -> bool: ...
    @property
    def num_tokens(self) -> int: ...
    @property
    def padded_num_tokens(self) -> int: ...
    @property
    def num_decodes(self) -> int: ...
    @property
    def num_decode_tokens(self) -> int: ...
    @property
    def num_prefills(self) -> int: ...
    @property
    def runs_as_prefill(self) -> _Words: ...
    @property
    def padded_gather_idx(self) -> _Words | None: ...
    @property
    def hidden_restore_idx(self) -> _Words | None: ...
    @property
    def gathered_write_mask(self) -> _Words | None: ...
    @property
    def kv_gather_block_ids(self) -> _Words | None: ...
    @property
    def indexer_slot_mapping(self) -> _Words: ...
    @property
    def indexer_write_slots(self) -> _Words: ...
    @property
    def row_request(self) -> _Words: ...
    @property
    def row_start_pos(self) -> _Words: ...
    @property
    def query_start_loc(self) -> _Words: ...
    @property
    def seq_lens(self) -> _Words: ...
    @property
    def positions(self) -> _Words: ...
    @property
    def block_table(self) -> _Words: ...
    @property
    def indexer_block_table(self) -> _Words: ...
    @property
    def kv_gather_block_table(self) -> _Words | None: ...
    @property
    def dcp_seq_lens(self) -> _Words | None: ...
    @property
    def slot_mapping(self) -> _Words: ...
    @property
    def kv_write_slots(self) -> _Words: ...
    @property
    def local_write_slots(self) -> _Words | None: ...

def cost(config: LayerConfig, batch: Batch) -> list[Cost]: ...
def forecast(config: LayerConfig, batch: Batch) -> list[Forecast]: ...
def routes(config: LayerConfig, batch: Batch) -> list[RequestRoutes]: ...

@final
class LocalCommunicator:
    @property
    def topology(self) -> Topology: ...
    @property
    def rank(self) -> int: ...

def local_communicators(topology: Topology, timeout: float = 60.0) -> list[LocalCommunicator]: ...

@final
class Layer:
    def __new__(
        cls,
        config: LayerConfig,
        rank: int = 0,
        communicator: Communicator | LocalCommunicator | None = None,
        *,
        device: Any = None,
        backend: Literal["cpu", "reference", "ascend"] | None = None,
        threads: int | None = None,
        gather_index_keys: bool = False,
        merge_rounded_scores: bool = False,
    ) -> Self: ...
    def allocate_cache(
        self, num_blocks: int, *, has_indexer: bool = True, library: Literal["torch", "numpy"] = "torch"
    ) -> Cache: ...
    def reserve(self) -> int: ...
    def load(self, planner: Planner) -> None: ...
    def load_draft(self, draft: int, planner: Planner) -> None: ...
    def use_draft(self, draft: int) -> None: ...
    def forward(
        self,
        q_nope: _Tensor,
        q_rope: Any,
        kv_latent: Any,
        k_rope: Any,
        cache: Cache,
        *,
        index_q: Any = None,
        index_k: Any = None,
        index_weights: Any = None,
        topk: Any = None,
        out: Any = None,
        q_scale: Any = None,
    ) -> tuple[_Tensor, _Tensor]:
        """Returns `out [T,H,Dc]` and `topk [T,1,K]`. A layer without an indexer reads `topk`."""

    def exchange(self, kv_latent: Any, k_rope: Any, index_k: Any = None) -> None: ...
    def write(self, kv_latent: Any, k_rope: Any, index_k: Any = None, *, cache: Cache) -> None: ...
    def send_history(self, cache: Cache) -> None: ...
    def send_queries(self, q_nope: Any, q_rope: Any) -> None: ...
    def select(
        self, index_q: _Tensor, index_weights: Any, cache: Cache, *, topk: Any = None, q_scale: Any = None
    ) -> _Tensor:
        """Returns `topk [T,1,K]`. Needs `cache.indexer` only."""

    def remap(self, topk: Any) -> None: ...
    def attend(
        self, q_nope: _Tensor, q_rope: Any, cache: Cache, topk: Any, *, out: Any = None
    ) -> _Tensor: ...
    def merge(self, out: Any) -> None: ...
    def attention(
        self,
        q_nope: _Tensor,
        q_rope: Any,
        cache: Cache,
        topk: Any,
        *,
        out: Any = None,
        reuse_remap: bool = False,
    ) -> _Tensor:
        """`remap`, `attend` and `merge` in one call. Needs `cache.main` only."""

    def abort(self, cause: object = None) -> None:
        """Tells the other ranks, where the communicator can, that this one has failed."""

    @property
    def backend(self) -> str: ...
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def traffic(self) -> Traffic: ...
    @property
    def scored_pairs(self) -> int: ...

def _run_command(args: Sequence[str]) -> int: ...
