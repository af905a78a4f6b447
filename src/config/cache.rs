//! The one description of each cache: its tensors, their row formats and its sharding.

use std::ops::Range;

use strum::{Display, EnumString, IntoStaticStr, VariantArray, VariantNames};

use super::{LayerConfig, Pooling};
use crate::error::{Result, ensure_size};
use crate::memory::DType;
use crate::topology::{Axis, Sharding};

/// The latent values that share one scale in an int8 cache row.
pub(crate) const QUANT_GROUP: usize = 128;

/// How a cache stores its rows.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
    VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum CacheFormat {
    /// In the activation type.
    #[default]
    Auto,
    /// As int8 with scales, in the vendor's layout.
    Int8,
}

/// One tensor of a paged cache, shaped `[pages, rows, width]` as [`LayerConfig::cache_shapes`] gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plane {
    /// What it holds: `latent`, `rope`, `packed`, `index_key`, `index_scale` or `index_tail`.
    pub name: &'static str,
    /// Its element type.
    pub dtype: DType,
    /// The elements of one row.
    pub width: usize,
}

impl Plane {
    /// The bytes of one row.
    pub fn row_bytes(&self) -> usize {
        self.width * self.dtype.size()
    }
}

/// Where the parts of a row of the int8 main cache lie, in bytes.
///
/// ```text
/// | latent, as int8 | rope, in the activation type | an f32 scale for each 128 latent values |
/// ```
#[derive(Clone, Debug)]
pub(crate) struct PackedRow {
    pub latent: Range<usize>,
    pub rope: Range<usize>,
    pub scales: Range<usize>,
}

impl PackedRow {
    pub fn new(latent_dim: usize, rope_dim: usize, dtype: DType) -> Self {
        let latent = 0..latent_dim;
        let rope = latent.end..latent.end + rope_dim * dtype.size();
        let scales = rope.end..rope.end + latent_dim.div_ceil(QUANT_GROUP) * size_of::<f32>();
        Self { latent, rope, scales }
    }
}

/// The bytes of a packed int8 cache row: 656 for DeepSeek-V3.2 in bf16.
pub(crate) fn packed_row_bytes(latent_dim: usize, rope_dim: usize, dtype: DType) -> usize {
    PackedRow::new(latent_dim, rope_dim, dtype).scales.end
}

/// A layer's two caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CacheKind {
    Main,
    Index,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheLayout {
    pub kind: CacheKind,
    pub format: CacheFormat,
    pub first: Plane,
    pub second: Option<Plane>,
    /// The tokens in a row.
    pub pooling: Pooling,
    /// It counts rows, not tokens.
    pub sharding: Sharding<()>,
    /// The ranks that together hold one copy.
    pub axis: Axis,
}

impl CacheLayout {
    pub fn planes(&self) -> impl Iterator<Item = Plane> + Clone + use<> {
        std::iter::once(self.first).chain(self.second)
    }

    /// The bytes of one row in all planes.
    pub fn row_bytes(&self) -> usize {
        self.planes().map(|plane| plane.row_bytes()).sum()
    }

    /// The shape of a plane that holds `blocks` block ids.
    pub fn shape(&self, plane: Plane, blocks: usize) -> [usize; 3] {
        [blocks * self.sharding.pages_per_block(), self.sharding.page_rows(), plane.width]
    }

    /// The pages that one block id takes on all shards together.
    pub fn pages_of_whole_block(&self) -> usize {
        self.sharding.pages_per_block() * self.sharding.shards()
    }

    /// The bytes that one block id takes on each rank.
    pub fn block_bytes(&self) -> usize {
        self.row_bytes() * self.sharding.block_rows()
    }
}

/// A tensor of a cache, with its pages, rows and width.
type ShapedPlane = (Plane, [usize; 3]);

impl LayerConfig {
    pub(crate) fn main_layout(&self) -> CacheLayout {
        let shape = self.shape;
        let (first, second) = match self.kv_cache {
            CacheFormat::Auto => {
                let latent = Plane { name: "latent", dtype: self.dtype, width: shape.latent_dim };
                let rope = Plane { name: "rope", dtype: self.dtype, width: shape.rope_dim };
                (latent, (shape.rope_dim > 0).then_some(rope))
            }
            CacheFormat::Int8 => {
                let width = packed_row_bytes(shape.latent_dim, shape.rope_dim, self.dtype);
                (Plane { name: "packed", dtype: DType::I8, width }, None)
            }
        };
        CacheLayout {
            kind: CacheKind::Main,
            format: self.kv_cache,
            first,
            second,
            pooling: Pooling::NONE,
            sharding: self.topology.main_sharding().of_rows(1),
            axis: Axis::Dcp,
        }
    }

    pub(crate) fn index_layout(&self) -> CacheLayout {
        let keys = |dtype| Plane { name: "index_key", dtype, width: self.shape.index_dim };
        let (first, second) = match self.index_cache {
            CacheFormat::Auto => (keys(self.dtype), None),
            CacheFormat::Int8 => {
                (keys(DType::I8), Some(Plane { name: "index_scale", dtype: DType::F16, width: 1 }))
            }
        };
        CacheLayout {
            kind: CacheKind::Index,
            format: self.index_cache,
            first,
            second,
            pooling: self.pooling(),
            sharding: self.topology.indexer_sharding().of_rows(self.index_pool),
            axis: Axis::IndexerShard,
        }
    }

    /// Whether some layers may keep their indexer cache unquantised. Nothing of that cache then passes through the
    /// workspace, so one program serves both formats.
    pub(crate) fn index_format_may_vary(&self) -> bool {
        self.index_cache == CacheFormat::Int8 && self.host_writes_cache && self.topology.indexer_shards() == 1
    }

    /// The tensors of the main cache: latent and rope, latent alone at rope width 0, or one packed int8 tensor.
    ///
    /// A packed row is the int8 latent, the rope values unquantised, then an f32 scale for each 128 latent values.
    pub fn main_planes(&self) -> impl Iterator<Item = Plane> + Clone + use<> {
        self.main_layout().planes()
    }

    /// The tensors of the indexer cache: the keys, and with int8 an f16 scale for each.
    ///
    /// A layer that writes pooled keys has one more, last, for the tokens of unfinished pools.
    pub fn index_planes(&self) -> impl Iterator<Item = Plane> + Clone + use<> {
        self.index_layout().planes().chain(self.tails().map(|(plane, _)| plane))
    }

    /// The tensors of a layer's main cache and of its indexer cache, with their shapes for `blocks` block ids.
    pub fn cache_shapes(&self, blocks: usize) -> Result<[Vec<ShapedPlane>; 2]> {
        self.check_pools()?;
        ensure_size("blocks", blocks, self.topology.indexer_sharding().max_blocks())?;
        let shapes =
            |cache: CacheLayout| cache.planes().map(|plane| (plane, cache.shape(plane, blocks))).collect();
        let [main, mut index]: [Vec<_>; 2] = [self.main_layout(), self.index_layout()].map(shapes);
        index.extend(self.tails());
        Ok([main, index])
    }

    /// The bytes that one block id takes on each rank, in a layer's main cache and in its indexer cache.
    pub fn cache_bytes_per_block(&self) -> (usize, usize) {
        (self.main_layout().block_bytes(), self.index_layout().block_bytes())
    }
}
