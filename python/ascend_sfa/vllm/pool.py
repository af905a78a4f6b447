"""Puts our prefix lookup in the place of vllm-ascend's, for a pool with one attention cache group."""

import logging
from collections.abc import Sequence
from functools import cache, wraps
from typing import Any

from .._errors import InvalidArgumentError
from .._native import Topology
from ..pool import KeySpace

__all__ = ["install"]

_log = logging.getLogger("vllm.ascend_sfa")
_PROBE_HASH = "00"


@cache
def install() -> None:
    """Wraps `BaseKVPoolWorker.lookup_scheduler`. The stock code keeps every case that we do not cover."""
    from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store import metadata, pool_worker

    stock = pool_worker.BaseKVPoolWorker.lookup_scheduler

    @wraps(stock)
    def lookup_scheduler(
        self: Any,
        token_len: int,
        block_hashes: Sequence[Any],
        kv_cache_group_ids: list[int] | None = None,
        use_layerwise: bool = False,
        hbm_hit_tokens: int = 0,
        draft_suffixes: list[int | str] | None = None,
    ) -> Any:
        plain = not use_layerwise and kv_cache_group_ids in (None, [], [0])
        tokens = _lookup(self, token_len, block_hashes) if plain else None
        if tokens is not None:
            return metadata.StoreLookupResult(tokens)
        return stock(
            self, token_len, block_hashes, kv_cache_group_ids, use_layerwise, hbm_hit_tokens, draft_suffixes
        )

    pool_worker.BaseKVPoolWorker.lookup_scheduler = lookup_scheduler


def _lookup(worker: Any, token_len: int, block_hashes: Sequence[Any]) -> int | None:
    """The tokens that hit, or None if the case is not ours."""
    space = _key_space(worker)
    if space is None:
        return None
    # vLLM may hash smaller blocks than a chunk. The hashes are chained, so the last one stands for the chunk.
    step = space.chunk_tokens // worker.token_database.hash_block_size
    hashes = block_hashes[step - 1 :: step][: token_len // space.chunk_tokens]
    try:
        hit = space.lookup(len(hashes) * space.chunk_tokens, hashes, worker.m_store.exists)
    except InvalidArgumentError:
        return None
    if hit.miss is not None and hit.miss.reason != "absent":
        _log.error("The KV pool lookup stopped at %s: %s", hit.miss.key, hit.miss.reason)
    return hit.hit_tokens


def _key_space(worker: Any) -> KeySpace | None:
    """The worker's keys, if it wants the leading chunks and gives a chunk the same keys as we do."""
    if (
        worker.shared_pool is not None
        or worker.cache_coordinator is not None
        or worker.use_layerwise
        or any(worker.group_uses_align_state)
    ):
        return None
    # Registering the caches can change the keys, so the prefix tells whether an earlier answer still holds.
    database = worker.token_database
    prefix = database._get_key_prefix(0)
    known: tuple[str, KeySpace | None] | None = getattr(worker, "_ascend_sfa_keys", None)
    if known is None or known[0] != prefix:
        known = worker._ascend_sfa_keys = (prefix, _matching_space(worker, prefix))
    return known[1]


def _matching_space(worker: Any, prefix: str) -> KeySpace | None:
    database = worker.token_database
    chunk = database.get_block_size(0)
    try:
        sizes = (worker.tp_size, worker.pcp_size, worker.dcp_size)
        space = KeySpace(
            database.metadata[0].model_name,
            Topology(*sizes, pp=worker.pp_size, block_size=chunk // worker.dcp_size),
            kv_heads=worker.num_kv_head,
            max_model_len=worker.max_model_len,
            cache_family=prefix.rpartition("@cache_family:")[2].removesuffix("@"),
        )
    except InvalidArgumentError:
        return None
    if not space.chunk_tokens == chunk == worker.cache_transfer_granularity:
        return None
    stock_keys = worker._expand_lookup_keys_by_rank([prefix + _PROBE_HASH], 0)
    return space if space.keys(chunk, [_PROBE_HASH]) == stock_keys else None
