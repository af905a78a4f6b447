//! Calls of the attention and indexer operators. Every tensor is dense and in the vendor's layout.

use super::call::{Absent, launch};
use super::job::Job;
use super::operators::{PackedAttention, QuantIndexer, installed};
use super::tensor::{Scalar, Tensor, Type};
use crate::error::{Error, Result};

const UNBOUNDED: i64 = i64::MAX;
/// Queries and keys share one latent space.
const ABSORBED_MLA: i64 = 2;
// Attributes of the scoring indexer and of its metadata operator.
const INT8_MODE: i64 = 2;
const UNKNOWN_LEN: i64 = -1;
const UNCOMPRESSED: i64 = 1;

/// Runs of queries over a paged cache.
#[derive(Clone, Copy)]
pub struct PagedRows {
    pub block_table: Tensor,
    pub cum_query_lens: Tensor,
    pub seq_lens: Tensor,
    pub causal: bool,
}

impl PagedRows {
    fn mask_mode(&self) -> i64 {
        if self.causal { 3 } else { 0 }
    }
}

/// f32 `[1,T,N]` each.
#[derive(Clone, Copy)]
pub struct Softmax {
    pub max: Tensor,
    pub sum: Tensor,
}

pub struct AttentionCall {
    /// `[T,N,512]`, with the rope part appended for a packed cache.
    pub q: Tensor,
    /// `[pages,block_size,1,W]`. int8 makes it a packed cache.
    pub keys: Tensor,
    /// The rope parts of the queries and of a plain cache.
    pub rope: Option<(Tensor, Tensor)>,
    /// `[T,1,K]`.
    pub indices: Tensor,
    pub rows: PagedRows,
    pub scale: f32,
    pub out: Tensor,
    pub softmax: Option<Softmax>,
}

/// The f16 scales of int8 queries `[T,N]` and keys `[pages,block_size,1]`.
#[derive(Clone, Copy)]
pub struct Quantised {
    pub q_scales: Tensor,
    pub key_scales: Tensor,
}

pub struct IndexerCall {
    /// `[T,N,128]`.
    pub q: Tensor,
    /// `[T,N]`.
    pub weights: Tensor,
    /// `[pages,block_size,1,128]`.
    pub keys: Tensor,
    pub rows: PagedRows,
    /// `[T,1,K]`, like the scores.
    pub indices: Tensor,
    pub scores: Option<Tensor>,
}

/// How the scoring indexer divides a call among the cores. It depends on the rows' lengths and mask, the
/// heads and the top-k, and so on nothing that changes from layer to layer.
#[derive(Clone, Copy)]
pub struct WorkSplit {
    /// Written on the AI CPU.
    metadata: Tensor,
    /// `cum_query_lens` after a 0, as this operator alone wants them.
    starts: Tensor,
}

impl WorkSplit {
    const METADATA_WORDS: usize = 1024;

    /// The int32 values that it takes.
    pub fn words(rows: usize) -> usize {
        Self::METADATA_WORDS + rows + 1
    }

    pub fn within(words: Tensor) -> Self {
        Self {
            metadata: words.narrow(0, 0..Self::METADATA_WORDS),
            starts: words.narrow(0, Self::METADATA_WORDS..words.dim(0)),
        }
    }
}

impl Job<'_> {
    pub fn attention(&mut self, call: &AttentionCall) -> Result<()> {
        let &AttentionCall { q, keys, rope, indices, rows, scale, out, softmax } = call;
        let (PagedRows { block_table, cum_query_lens, seq_lens, .. }, mode) = (rows, rows.mask_mode());
        // The vendor's wrapper mishandles null here.
        let unused = Tensor::placeholder(Type::F32);
        let Softmax { max, sum } = softmax.unwrap_or(Softmax { max: unused, sum: unused });
        let operators = &self.libraries().operators;
        if keys.dtype() != Type::I8 {
            let (operator, (q_rope, key_rope)) = (&installed(&operators.attention)?.operator, rope.unzip());
            return launch! {
                self, operator, q, keys, keys, indices, block_table, cum_query_lens, seq_lens, q_rope,
                key_rope, scale, 1, c"TND", c"PA_BSND", mode, UNBOUNDED, UNBOUNDED, ABSORBED_MLA,
                softmax.is_some(), out, max, sum
            };
        }
        // One scale for each tile of 128 values, kept in the row.
        let per_tile = 2;
        let in_row = 1;
        let tile = 128;
        let rope_dim = (q.dim(2) - out.dim(2)) as i64;
        match installed(&operators.packed_attention)? {
            PackedAttention::WithLse(found) => launch! {
                self, &found.operator, q, keys, keys, indices, Absent, Absent, block_table, cum_query_lens,
                seq_lens, scale, per_tile, per_tile, 1, c"TND", c"PA_BSND", mode, UNBOUNDED, UNBOUNDED,
                ABSORBED_MLA, in_row, tile, rope_dim, softmax.is_some(), out, max, sum
            },
            PackedAttention::WithoutLse(found) if softmax.is_some() => {
                Err(Error::Internal(format!("{} was asked for log-sum-exp", found.describe())))
            }
            PackedAttention::WithoutLse(found) => launch! {
                self, &found.operator, q, keys, keys, indices, Absent, Absent, block_table, cum_query_lens,
                seq_lens, scale, per_tile, per_tile, 1, c"TND", c"PA_BSND", mode, UNBOUNDED, UNBOUNDED,
                ABSORBED_MLA, in_row, tile, rope_dim, out
            },
        }
    }

    /// Scores have the queries' type.
    pub fn indexer(&mut self, call: &IndexerCall) -> Result<()> {
        let &IndexerCall { q, weights, keys, rows, indices, scores } = call;
        launch! {
            self, &installed(&self.libraries().operators.indexer)?.operator, q, keys, weights,
            rows.cum_query_lens, rows.seq_lens, rows.block_table, c"TND", c"PA_BSND", indices.dim(2) as i64,
            rows.mask_mode(), UNBOUNDED, UNBOUNDED, scores.is_some(), indices,
            scores.unwrap_or(Tensor::placeholder(q.dtype()))
        }
    }

    /// Gives no scores.
    pub fn quant_indexer(&mut self, call: &IndexerCall, scales: Quantised) -> Result<()> {
        let (&IndexerCall { q, weights, keys, rows, indices, .. }, Quantised { q_scales, key_scales }) =
            (call, scales);
        let (PagedRows { block_table, cum_query_lens, seq_lens, .. }, mode) = (rows, rows.mask_mode());
        let per_token = 0;
        let topk = indices.dim(2) as i64;
        match installed(&self.libraries().operators.quant_indexer)? {
            QuantIndexer::Package(found) => launch! {
                self, &found.operator, q, keys, weights, q_scales, key_scales, cum_query_lens, seq_lens,
                block_table, per_token, per_token, c"TND", c"PA_BSND", topk, mode, indices
            },
            QuantIndexer::BuiltIn(found) => launch! {
                self, &found.operator, q, keys, weights, q_scales, key_scales, cum_query_lens, seq_lens,
                block_table, per_token, per_token, c"TND", c"PA_BSND", topk, mode, UNBOUNDED, UNBOUNDED,
                indices
            },
        }
    }

    /// Writes `split` for the scoring indexer's `call`.
    pub fn split_work(&mut self, split: WorkSplit, call: &IndexerCall) -> Result<()> {
        let &IndexerCall { q, rows, indices, .. } = call;
        let WorkSplit { metadata, starts } = split;
        let batch = rows.seq_lens.dim(0);
        self.fill(starts.narrow(0, 0..1), Scalar::Int(0))?;
        self.copy(starts.narrow(0, 1..batch + 1), rows.cum_query_lens)?;
        launch! {
            self, &installed(&self.libraries().operators.scoring_indexer)?.metadata.operator, starts, Absent,
            Absent, rows.seq_lens, Absent, Absent, Absent, q.dim(1) as i64, 1, q.dim(2) as i64,
            indices.dim(2) as i64, INT8_MODE, batch as i64, UNKNOWN_LEN, UNKNOWN_LEN, c"TND", c"PA_BBND",
            rows.mask_mode(), UNCOMPRESSED, 0, 1, 0, 1, metadata
        }
    }

    /// Scores are f32 with each query's `visible` count `[T,1]` and no mask, and otherwise bf16.
    pub fn scoring_indexer(
        &mut self,
        call: &IndexerCall,
        scales: Quantised,
        visible: Option<Tensor>,
        split: WorkSplit,
    ) -> Result<()> {
        let &IndexerCall { q, weights, keys, rows, indices, scores } = call;
        let returned = if visible.is_some() { 2 } else { i64::from(scores.is_some()) };
        let no_candidates = 3;
        let unused = Tensor::placeholder(Type::I32);
        launch! {
            self, &installed(&self.libraries().operators.scoring_indexer)?.select.operator, q, keys, weights,
            scales.q_scales, scales.key_scales, split.starts, Absent, Absent, rows.seq_lens, Absent,
            rows.block_table, visible, split.metadata, Absent, Absent, Absent, indices.dim(2) as i64,
            INT8_MODE, UNKNOWN_LEN, c"TND", c"PA_BBND", rows.mask_mode(), UNCOMPRESSED, returned,
            no_candidates, 2048, 8, 0, 0, false, 1, 0, 1, indices,
            scores.unwrap_or(Tensor::placeholder(Type::Bf16)), unused, unused
        }
    }
}
