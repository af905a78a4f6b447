//! What computes: a handful of operations on strided views.
//!
//! Operations are queued in order and may run later; only [`Backend::download`] and [`Backend::synchronize`]
//! wait. Views may have any strides and are aligned only to their element. Index lists, tables and lengths are
//! dense int32 views in the backend's memory, so a captured graph reads their new contents. An operation on zero
//! rows does nothing. Outputs never overlap inputs, and every element of an output is written.

pub mod ascend;
mod cpu;
mod host;
mod ops;
mod reference;
pub(crate) mod sealed;

pub use cpu::{CpuOptions, SimdLevel, cpu};
pub use ops::{Attend, IndexKeys, MainKeys, MergeCandidates, MergePartials, Rows, Select, Visible};
pub(crate) use ops::{Coverage, ExpandPools, check_pool_keys};
pub use reference::reference;

use crate::config::LayerConfig;
use crate::error::Result;
use crate::memory::{Buffer, Device, View};

/// What a backend can do for a layer that it accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Support {
    /// Whether [`Select::scores`] may be given. Without scores, a sharded indexer cache is gathered.
    pub index_scores: bool,
}

/// The operations of one rank's device.
pub trait Backend: sealed::Sealed + Send {
    /// The backend and what it runs on, for reports: the SIMD level, or the libraries that were loaded.
    fn describe(&self) -> String;

    /// Where its views must live.
    fn device(&self) -> Device;

    /// Refuses, with the remedy, a layer that it cannot serve. Called once, before any step.
    fn accept(&mut self, config: &LayerConfig) -> Result<Support>;

    /// Memory with unspecified contents, aligned to at least 64 bytes. Dropping it waits for queued work.
    fn allocate(&mut self, bytes: usize) -> Result<Buffer>;

    /// Queues a copy from the host into a dense view of the same length. `source` is free again on return.
    fn upload(&mut self, target: View<'_>, source: &[u8]) -> Result<()>;

    /// Waits for queued work, then copies a dense view to the host.
    fn download(&mut self, target: &mut [u8], source: View<'_>) -> Result<()>;

    /// Waits for queued work, within the backend's time-out.
    fn synchronize(&mut self) -> Result<()>;

    /// `target = source`, for views of one type and shape.
    fn copy(&mut self, target: View<'_>, source: View<'_>) -> Result<()>;

    /// `target[i] = source[index[i]]` along axis 0. Every index is in range.
    fn gather_rows(&mut self, target: View<'_>, source: View<'_>, index: View<'_>) -> Result<()>;

    /// `target[index[i]] = source[i]` along axis 0. Indices are in range and distinct; other rows are kept.
    fn scatter_rows(&mut self, target: View<'_>, source: View<'_>, index: View<'_>) -> Result<()>;

    /// For each of one or two `(pages [P,B,W], rows [T,W])`, writes row `i` to slot `slots[i]`.
    /// A negative slot is skipped, and other slots are kept.
    fn write_slots(&mut self, planes: &[(View<'_>, View<'_>)], slots: View<'_>) -> Result<()>;

    /// Packs `latent [T,Dc]` and `rope [T,Dr]` (`Dr` may be 0) into int8 cache rows `packed [T,W]`.
    /// A group of 128 values gets `scale = max|x| / 127` and values `round(x / scale)`.
    fn pack_int8(&mut self, packed: View<'_>, latent: View<'_>, rope: View<'_>) -> Result<()>;

    /// Quantises indexer keys `source [T,Di]` likewise, into int8 `keys [T,Di]` and f16 `scales [T,1]`.
    fn quantize_keys(&mut self, keys: View<'_>, scales: View<'_>, source: View<'_>) -> Result<()>;

    /// The selection of queries that see at most K keys: `indices[t,j] = j` for `j < counts[t]`, then -1.
    fn list_visible(&mut self, indices: View<'_>, counts: View<'_>) -> Result<()>;

    /// The indexer: scores each query's visible keys and keeps the best K.
    fn select(&mut self, op: &Select<'_>) -> Result<()>;

    /// Picks the best K of several shards' candidates.
    fn merge_candidates(&mut self, op: &MergeCandidates<'_>) -> Result<()>;

    /// Keeps the non-negative `positions [T,K]` that `shard` owns, as local positions, packed to
    /// the front of `local [T,K]` in their order and followed by -1. With one shard, rows may be copied as they are.
    fn remap(&mut self, local: View<'_>, positions: View<'_>, shard: Shard) -> Result<()>;

    /// Sparse attention over selected keys.
    fn attend(&mut self, op: &Attend<'_>) -> Result<()>;

    /// Combines several shards' partial results by their log-sum-exp.
    fn merge_partials(&mut self, op: &MergePartials<'_>) -> Result<()>;

    /// The visible query-key pairs that [`select`](Self::select) has scored so far.
    fn scored_pairs(&self) -> u64;
}

/// One shard of a cache: it owns position `x` when `x / interleave % count == index`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// Which shard.
    pub index: usize,
    /// How many there are.
    pub count: usize,
    /// How many consecutive positions stay on one.
    pub interleave: usize,
}
