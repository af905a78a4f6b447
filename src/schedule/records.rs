//! The byte layout of one token in each kind of collective.
//!
//! A token's tensors lie side by side in one *record*, so that any run of tokens is one run of bytes:
//!
//! ```text
//! | token 0: q_nope, q_rope | token 1: q_nope, q_rope | ...
//! ```

use crate::config::{CacheLayout, LayerConfig};
use crate::memory::{DType, Layout};

/// A dense tensor inside each record: `[heads, width]`, or `[width]` without heads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Field {
    pub offset: usize,
    pub dtype: DType,
    pub heads: Option<usize>,
    pub width: usize,
}

impl Field {
    /// This field of `rows` records of `record` bytes.
    pub fn layout(&self, rows: usize, record: usize) -> Layout {
        let stride = record / self.dtype.size();
        match self.heads {
            Some(heads) => Layout::strided(self.dtype, [rows, heads, self.width], [stride, self.width, 1]),
            None => Layout::strided(self.dtype, [rows, self.width], [stride, 1]),
        }
    }
}

/// Lays fields out one after another, each on a multiple of 4 bytes.
#[derive(Default)]
struct Cursor {
    bytes: usize,
}

impl Cursor {
    fn field(&mut self, dtype: DType, heads: Option<usize>, width: usize) -> Field {
        let offset = self.bytes;
        self.bytes += (heads.unwrap_or(1) * width * dtype.size()).next_multiple_of(4);
        Field { offset, dtype, heads, width }
    }

    fn cache_row(&mut self, cache: &CacheLayout) -> CacheRow {
        CacheRow {
            first: self.field(cache.first.dtype, None, cache.first.width),
            second: cache.second.map(|plane| self.field(plane.dtype, None, plane.width)),
        }
    }
}

/// A token in the planes of one cache.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheRow {
    pub first: Field,
    pub second: Option<Field>,
}

/// A new token, as the caches store it. For pooled index keys it has its key and gate instead.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NewToken {
    pub main: CacheRow,
    /// None in a layer without an indexer.
    pub index: Option<CacheRow>,
    pub bytes: usize,
}

impl NewToken {
    fn new(config: &LayerConfig, has_indexer: bool) -> Self {
        let mut cursor = Cursor::default();
        let main = cursor.cache_row(&config.main_layout());
        let index = has_indexer.then(|| match config.pooling().is_on() {
            true => {
                CacheRow { first: cursor.field(config.dtype, None, config.index_key_width()), second: None }
            }
            false => cursor.cache_row(&config.index_layout()),
        });
        Self { main, index, bytes: cursor.bytes }
    }
}

/// An indexer query. Its fields depend on the types of the call, and its size does not.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IndexQuery {
    pub q: Field,
    pub weights: Field,
    /// For a query that the host has quantised.
    pub scales: Option<Field>,
    bytes: usize,
}

impl IndexQuery {
    pub fn new(config: &LayerConfig, q_type: DType, weight_type: DType) -> Self {
        let heads = config.shape.index_heads;
        let mut cursor = Cursor::default();
        let q = cursor.field(q_type, Some(heads), config.shape.index_dim);
        let weights = cursor.field(weight_type, None, heads);
        let scales = (q_type == DType::I8).then(|| cursor.field(DType::F16, None, heads));
        Self { q, weights, scales, bytes: cursor.bytes }
    }
}

/// One TP rank's heads of an attention query.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Query {
    pub nope: Field,
    pub rope: Option<Field>,
    pub bytes: usize,
}

/// One TP rank's heads of a result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Output {
    pub out: Field,
    /// For a shard's partial result.
    pub lse: Option<Field>,
    pub bytes: usize,
}

impl Output {
    fn new(config: &LayerConfig, is_partial: bool) -> Self {
        let heads = config.local_heads();
        let mut cursor = Cursor::default();
        let out = cursor.field(config.dtype, Some(heads), config.shape.latent_dim);
        let lse = is_partial.then(|| cursor.field(DType::F32, None, heads));
        Self { out, lse, bytes: cursor.bytes }
    }
}

/// A shard's best keys for a query.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidates {
    pub positions: Field,
    pub scores: Field,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Records {
    pub new_token: NewToken,
    pub new_main_token: NewToken,
    pub index_query_bytes: usize,
    pub candidates: Candidates,
    /// The keys that the indexer picks for a query, which are a whole record. Without pools they are its top-k.
    pub selection: Field,
    pub selection_bytes: usize,
    /// A row of the top-k, which is a whole record.
    pub indices: Field,
    pub indices_bytes: usize,
    pub query: Query,
    pub partial: Output,
    pub output: Output,
}

impl Records {
    /// Whether a selection names pools, and so must be expanded to a row of the top-k.
    pub fn expands_selection(&self) -> bool {
        self.selection_bytes < self.indices_bytes
    }

    pub fn new(config: &LayerConfig) -> Self {
        let LayerConfig { shape, dtype, .. } = *config;
        let heads = Some(config.local_heads());

        let mut cursor = Cursor::default();
        let nope = cursor.field(dtype, heads, shape.latent_dim);
        let rope = (shape.rope_dim > 0).then(|| cursor.field(dtype, heads, shape.rope_dim));
        let query = Query { nope, rope, bytes: cursor.bytes };

        let mut cursor = Cursor::default();
        let indices = cursor.field(DType::I32, None, config.topk_columns());
        let indices_bytes = cursor.bytes;

        let mut cursor = Cursor::default();
        let selection = cursor.field(DType::I32, None, config.selected_keys());
        let selection_bytes = cursor.bytes;
        let scores = cursor.field(DType::F32, None, config.selected_keys());
        let candidates = Candidates { positions: selection, scores, bytes: cursor.bytes };

        let plain = IndexQuery::new(config, dtype, dtype);
        let quantised = IndexQuery::new(config, DType::I8, DType::F32);
        Self {
            new_token: NewToken::new(config, true),
            new_main_token: NewToken::new(config, false),
            index_query_bytes: plain.bytes.max(quantised.bytes),
            candidates,
            selection,
            selection_bytes,
            indices,
            indices_bytes,
            query,
            partial: Output::new(config, true),
            output: Output::new(config, false),
        }
    }
}
