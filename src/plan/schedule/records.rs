//! The byte layout of one token in each kind of collective.

use crate::memory::DType;
use crate::plan::LayerConfig;

/// A dense tensor inside each record: `[heads, width]`, or `[width]` without heads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Field {
    pub offset: usize,
    pub dtype: DType,
    pub heads: Option<usize>,
    pub width: usize,
}

/// Fields side by side, and the bytes that they take together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record<const N: usize> {
    pub fields: [Field; N],
    pub bytes: usize,
}

impl<const N: usize> Record<N> {
    fn new(tensors: [(DType, Option<usize>, usize); N]) -> Self {
        let mut end = 0;
        let fields = tensors.map(|(dtype, heads, width)| {
            let offset = end;
            end += (heads.unwrap_or(1) * width * dtype.size()).next_multiple_of(4);
            Field { offset, dtype, heads, width }
        });
        Self { fields, bytes: end }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Records {
    /// Two main planes, then two indexer planes. One that the cache lacks has width 0.
    pub new_kv: Record<4>,
    /// Indexer queries and their weights.
    pub index_query: Record<2>,
    /// A shard's best positions and their scores.
    pub candidates: Record<2>,
    pub indices: Record<1>,
    /// One TP rank's heads: no-rope and rope parts.
    pub query: Record<2>,
    /// One TP rank's heads: outputs and log-sum-exps.
    pub partial: Record<2>,
}

impl Records {
    pub fn new(config: &LayerConfig) -> Self {
        let LayerConfig { shape, dtype, .. } = *config;
        let heads = config.local_heads();
        let mut planes = [(dtype, None, 0); 4];
        for (place, plane) in (0..).zip(config.main_planes()).chain((2..).zip(config.index_planes())) {
            planes[place] = (plane.dtype, None, plane.width);
        }
        Self {
            new_kv: Record::new(planes),
            index_query: Record::new([
                (dtype, Some(shape.index_heads), shape.index_dim),
                (dtype, None, shape.index_heads),
            ]),
            candidates: Record::new([(DType::I32, None, shape.topk), (DType::F32, None, shape.topk)]),
            indices: Record::new([(DType::I32, None, shape.topk)]),
            query: Record::new([
                (dtype, Some(heads), shape.latent_dim),
                (dtype, Some(heads), shape.rope_dim),
            ]),
            partial: Record::new([(dtype, Some(heads), shape.latent_dim), (DType::F32, None, heads)]),
        }
    }

    /// The bytes of a new token in a layer without an indexer.
    pub fn new_main_bytes(&self) -> usize {
        self.new_kv.fields[2].offset
    }
}
