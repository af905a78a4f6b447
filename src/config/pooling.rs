//! Pooled index keys: the indexer cache has one key for each *pool* of consecutive tokens.

use super::{LayerConfig, MAX_TOPK, Plane};
use crate::error::{Result, ensure, ensure_size};
use crate::topology::Topology;

/// The most tokens in a pool.
pub const MAX_INDEX_POOL: usize = 128;

/// How a cache's keys follow from its tokens. It alone turns a count of one into a count of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pooling {
    /// The tokens of one key.
    pub size: usize,
}

impl Pooling {
    pub const NONE: Self = Self { size: 1 };

    /// Refuses paging that would cut a pool.
    pub fn check(self, topology: &Topology) -> Result<()> {
        let pool = self.size;
        ensure_size("index_pool", pool, MAX_INDEX_POOL)?;
        let block_size = topology.block_size();
        ensure!(
            block_size.is_multiple_of(pool),
            "block_size",
            "must hold whole pools of {pool} index keys, got {block_size}"
        );
        let interleave = topology.interleave();
        ensure!(
            interleave.is_multiple_of(pool) || topology.indexer_shards() == 1,
            "interleave",
            "must hold whole pools of {pool} index keys when the indexer cache is sharded, got {interleave}"
        );
        Ok(())
    }

    pub fn is_on(self) -> bool {
        self.size > 1
    }

    /// The keys of a request's first `len` tokens. An unfinished pool has none.
    #[inline]
    pub fn keys(self, len: usize) -> usize {
        // The planner asks for every request, and a division costs more than the rest of a decode's row.
        if self.is_on() { len / self.size } else { len }
    }

    /// The tokens of those keys.
    pub fn finished_tokens(self, len: usize) -> usize {
        self.keys(len) * self.size
    }

    /// The visible query-key pairs of a request's first `len` tokens.
    #[inline]
    pub fn pairs(self, len: usize) -> u64 {
        let keys = self.keys(len) as u64;
        let see_all = (len - self.finished_tokens(len) + 1) as u64;
        self.size as u64 * (keys * keys.saturating_sub(1) / 2) + see_all * keys
    }
}

impl LayerConfig {
    pub(crate) fn pooling(&self) -> Pooling {
        Pooling { size: self.index_pool }
    }

    /// The columns of a row of the top-k: K, and with pools of P tokens P - 1 more for the unfinished one.
    pub fn topk_columns(&self) -> usize {
        self.shape.topk + self.index_pool.saturating_sub(1)
    }

    /// The width of a new token's indexer key. With pools it is twice `index_dim`: the key, then its gate.
    pub fn index_key_width(&self) -> usize {
        self.shape.index_dim * if self.pooling().is_on() { 2 } else { 1 }
    }

    /// The keys that the indexer picks for each query.
    pub(crate) fn selected_keys(&self) -> usize {
        self.pooling().keys(self.shape.topk)
    }

    /// How far a step may start behind the end of an earlier one. An MTP layer runs as many tokens past the drafts
    /// as there are drafts, and all of them may be rejected.
    pub(crate) fn rollback_tokens(&self) -> usize {
        2 * self.limits.speculative_tokens
    }

    /// The tensor that keeps the tokens of each request's latest pools, a pool a page, if the layer needs one.
    pub(crate) fn tails(&self) -> Option<(Plane, [usize; 3])> {
        if !self.pooling().is_on() || self.host_writes_cache {
            return None;
        }
        let plane = Plane { name: "index_tail", dtype: self.dtype, width: self.index_key_width() };
        // A request keeps the pools at both ends of its last step. Twice that leaves room for requests that wait.
        let pools_at_an_end = self.rollback_tokens().div_ceil(self.index_pool) + 1;
        let pages = 4 * pools_at_an_end * self.limits.max_requests;
        Some((plane, [pages, self.index_pool, plane.width]))
    }

    pub(super) fn check_pools(&self) -> Result<()> {
        check_pool_size(self.index_pool, self.shape.topk)?;
        self.pooling().check(&self.topology)?;
        let tail_slots = self.tails().map_or(0, |(_, [pages, rows, _])| pages * rows);
        ensure!(
            tail_slots <= 1 << 31,
            "max_requests",
            "the slots of their unfinished pools do not fit int32"
        );
        Ok(())
    }
}

pub(crate) fn check_pool_size(pool: usize, topk: usize) -> Result<()> {
    ensure_size("index_pool", pool, MAX_INDEX_POOL)?;
    ensure_size("topk", topk, MAX_TOPK)?;
    ensure!(topk.is_multiple_of(pool), "topk", "must be whole pools of {pool} index keys, got {topk}");
    ensure_size("topk + index_pool - 1", topk + pool - 1, MAX_TOPK)
}
