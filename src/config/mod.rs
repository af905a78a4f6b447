//! What a layer is: its shape, cache formats, capacities and policies. [`crate::plan`] exports these types.

mod cache;
mod hardware;
mod limits;
mod pooling;
mod routing;
mod shape;

pub use cache::{CacheFormat, Plane};
pub(crate) use cache::{CacheKind, CacheLayout, PackedRow, QUANT_GROUP, packed_row_bytes};
pub use hardware::Hardware;
pub use limits::{Limits, MAX_POSITIONS, MAX_SPECULATIVE_TOKENS, MAX_STEP_REQUESTS, MAX_STEP_TOKENS};
pub use pooling::MAX_INDEX_POOL;
pub(crate) use pooling::Pooling;
#[cfg(feature = "cli")]
pub(crate) use pooling::check_pool_size;
pub use routing::{QuerySplit, Routes, Routing, TokenSplit};
pub(crate) use shape::MAX_CALL_HEADS;
pub use shape::{AttentionShape, MAX_TOPK, MAX_WIDTH};

use crate::error::{Result, ensure};
use crate::memory::DType;
use crate::topology::Topology;

/// Everything that the ranks of a stage must agree on.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerConfig {
    /// The ranks and their paging.
    pub topology: Topology,
    /// The layer's sizes.
    pub shape: AttentionShape,
    /// The type of activations.
    pub dtype: DType,
    /// The largest step.
    pub limits: Limits,
    /// The format of the main cache.
    pub kv_cache: CacheFormat,
    /// The format of the indexer cache. If the host writes an int8 one that is not sharded, some layers may keep
    /// theirs unquantised.
    pub index_cache: CacheFormat,
    /// The consecutive tokens that share one indexer key: 1, or the model's `index_kpool`.
    ///
    /// Above 1 it changes [`index_key_width`](Self::index_key_width), [`topk_columns`](Self::topk_columns) and
    /// [`cache_shapes`](Self::cache_shapes).
    pub index_pool: usize,
    /// The routing policy.
    pub routing: Routing,
    /// The host program exchanges new tokens and writes both caches itself, so the layer reads only the caches.
    pub host_writes_cache: bool,
    /// The most workspace that a rank may hold. None means 512 MiB plus, under DCP, 1.2 times the main cache of
    /// the longest request; with [`Routing::upstream`] it means no bound.
    pub workspace_bytes: Option<usize>,
    /// Whether attention is divided by tokens.
    pub token_split: TokenSplit,
    /// A request's output bits do not depend on the rest of the batch, nor on how its prompt is cut into chunks.
    pub batch_invariant: bool,
    /// The figures of the time model. None takes those of the backend's chip, or A3's.
    pub hardware: Option<Hardware>,
    /// Whether the ranks compare their batches in each step. A host that broadcasts its batch may turn it off.
    pub check_steps: bool,
}

impl LayerConfig {
    /// A layer with unquantised caches, which makes every choice by itself.
    pub fn new(topology: Topology, shape: AttentionShape, dtype: DType, limits: Limits) -> Self {
        Self {
            topology,
            shape,
            dtype,
            limits,
            kv_cache: CacheFormat::Auto,
            index_cache: CacheFormat::Auto,
            index_pool: 1,
            routing: Routing::default(),
            host_writes_cache: false,
            workspace_bytes: None,
            token_split: TokenSplit::Auto,
            batch_invariant: false,
            hardware: None,
            check_steps: true,
        }
    }

    /// Checks every field, and that TP divides the heads.
    pub fn check(&self) -> Result<()> {
        self.shape.check()?;
        self.limits.check()?;
        self.check_pools()?;
        self.routing.check()?;
        self.hardware.as_ref().map_or(Ok(()), Hardware::check)?;
        ensure!(self.dtype.is_float(), "dtype", "must be bf16, f16 or f32, got {}", self.dtype);
        let heads = self.shape.heads;
        let tp = self.topology.tp();
        ensure!(
            heads.is_multiple_of(tp),
            "heads",
            "TP = {tp} must divide the {heads} attention heads; pad them to {} with heads whose weights are zero, \
             or choose another TP",
            heads.next_multiple_of(tp)
        );
        Ok(())
    }

    /// The attention heads of one rank.
    pub fn local_heads(&self) -> usize {
        self.shape.heads / self.topology.tp()
    }
}
