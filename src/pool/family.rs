//! The `cache_family` field of a key, which names the layout of its value.
//!
//! A put never overwrites, so two layouts under one key would block each other. Stored data depends on these names:
//! a new value layout takes a new prefix.

use crate::config::{CacheFormat, LayerConfig, Pooling};
use crate::memory::DType;
use crate::topology::Topology;

pub(super) const UPSTREAM: &str = "default";
pub(super) const PORTABLE_PREFIX: &str = "sfa2-";

/// What decides the bytes of a cache row, besides the model's widths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RowFormats {
    pub dtype: DType,
    pub kv_cache: CacheFormat,
    pub index_cache: CacheFormat,
    pub index_pooling: Pooling,
}

impl RowFormats {
    /// vllm-ascend's.
    pub const UPSTREAM: Self = Self {
        dtype: DType::Bf16,
        kv_cache: CacheFormat::Auto,
        index_cache: CacheFormat::Auto,
        index_pooling: Pooling::NONE,
    };

    pub(super) fn of(config: &LayerConfig) -> Self {
        Self {
            dtype: config.dtype,
            kv_cache: config.kv_cache,
            index_cache: config.index_cache,
            index_pooling: config.pooling(),
        }
    }

    fn name(self) -> String {
        let pooling = self.index_pooling;
        let pools = if pooling.is_on() { format!("-pool{}", pooling.size) } else { String::new() };
        format!("{}-kv.{}-index.{}{pools}", self.dtype, self.kv_cache, self.index_cache)
    }
}

/// The family of values that hold one rank's pages. Upstream's names no layout, so only its own layout gets it.
pub(super) fn sharded(formats: RowFormats, topology: &Topology) -> String {
    let block = topology.block_size();
    let dcp = topology.dcp();
    let shards = topology.indexer_shards();
    let interleave = if dcp == 1 { block } else { topology.interleave() };
    if formats == RowFormats::UPSTREAM && shards == 1 && interleave == block {
        return UPSTREAM.to_owned();
    }
    let formats = formats.name();
    let pp = topology.pp();
    format!("sfa1-{formats}-block{block}-interleave{interleave}-dcp{dcp}-shards{shards}-pp{pp}")
}

/// The family of values that hold one block of one cache.
///
/// `stages` is the pipeline's length, unless the keys are layerwise and so do not depend on it.
pub(super) fn portable(
    formats: RowFormats,
    block: usize,
    stages: Option<usize>,
    draft_layers: bool,
) -> String {
    let stages = stages.map(|pp| format!("-pp{pp}")).unwrap_or_default();
    let draft = if draft_layers { "-draft" } else { "" };
    format!("{PORTABLE_PREFIX}{}-block{block}{stages}{draft}", formats.name())
}
