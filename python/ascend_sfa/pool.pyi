from collections.abc import Callable, Iterable, Sequence
from typing import Literal, Self, final

from ._native import LayerConfig, Topology

__all__ = ["Hit", "KeySpace", "Miss"]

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
