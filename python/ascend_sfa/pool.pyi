from collections.abc import Callable, Iterable, Sequence
from typing import Literal, Self, final

from ._native import Layer, LayerConfig, Topology
from ._types import Cache

__all__ = ["Hit", "KeySpace", "Miss", "Prefix", "Store"]

@final
class KeySpace:
    def __new__(
        cls,
        model: str,
        layout: Topology | LayerConfig,
        *,
        format: Literal["no_pcp", "with_pcp"] = "no_pcp",
        layers: int | None = None,
        kv_heads: int = 1,
        max_model_len: int | None = None,
        cache_family: str | None = None,
        portable: bool = False,
        draft_layers: bool = False,
    ) -> Self: ...
    @property
    def chunk_tokens(self) -> int: ...
    def keys(self, prompt_tokens: int, hashes: Sequence[str] | Sequence[bytes]) -> list[str]: ...
    def lookup(
        self,
        prompt_tokens: int,
        hashes: Sequence[str] | Sequence[bytes],
        exists: Callable[[list[str]], Iterable[int]],
        *,
        local_tokens: int = 0,
    ) -> Hit: ...

@final
class Hit:
    @property
    def hit_tokens(self) -> int: ...
    @property
    def new_tokens(self) -> int: ...
    @property
    def miss(self) -> Miss | None: ...

@final
class Miss:
    @property
    def chunk(self) -> int: ...
    @property
    def pp_rank(self) -> int | None: ...
    @property
    def layer(self) -> int | None: ...
    @property
    def dcp(self) -> int: ...
    @property
    def head(self) -> int: ...
    @property
    def key(self) -> str: ...
    @property
    def reason(self) -> str: ...

@final
class Store:
    @staticmethod
    def memory() -> Store: ...
    @staticmethod
    def mooncake(
        master: str,
        *,
        local_host: str = "127.0.0.1",
        lent_bytes: int = 0,
        timeout: float = 10.0,
        protocol: str = "tcp",
        npu: int | None = None,
        metadata_server: str = "P2PHANDSHAKE",
        buffer_bytes: int | None = None,
        tenant: str = "default",
    ) -> Store: ...
    def exists(self, keys: Sequence[str]) -> list[int]: ...

@final
class Prefix:
    def __new__(
        cls,
        space: KeySpace,
        prompt_tokens: int,
        hashes: Sequence[str] | Sequence[bytes],
        block_ids: Sequence[int],
        caches: Sequence[Cache],
        *,
        start: int = 0,
        end: int | None = None,
        first_layer: int = 0,
    ) -> Self: ...
    def save(self, layer: Layer, store: Store) -> tuple[int, Miss | None]: ...
    def load(self, layer: Layer, store: Store) -> tuple[int, Miss | None]: ...
