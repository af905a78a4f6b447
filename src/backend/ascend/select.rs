//! The indexer on the vendor's operators.

use super::attend::{has_keys, paged, paged_rows};
use super::limits::{self, Indexer, IndexerSizes};
use super::movement::{Needs, deliver, padded_heads, quantize_keys};
use crate::backend::{Coverage, Select, Visible};
use crate::cann::{IndexerCall, Job, PagedRows, Quantised, Tensor, Type};
use crate::error::Result;

pub fn select(job: &mut Job<'_>, op: &Select<'_>) -> Result<()> {
    let sizes = IndexerSizes {
        dtype: op.q.dtype(),
        heads: op.q.dim(1),
        width: op.q.dim(2),
        topk: op.indices.dim(1),
        block_size: op.cache.keys.dim(1),
        int8: op.cache.scales.is_some(),
        scores: op.scores.is_some(),
    };
    let (indexer, heads) = limits::indexer(&job.libraries().operators, &sizes)?;
    // Only this form returns f32 scores. It takes each query's count itself.
    let own_counts = op.visible.filter(|_| indexer == Indexer::Scoring && sizes.scores);
    let score_type = match indexer {
        _ if own_counts.is_some() => Type::F32,
        Indexer::Plain => sizes.dtype.into(),
        Indexer::Quant | Indexer::Scoring => Type::Bf16,
    };

    // The operators leave some rows without keys unwritten.
    let indices = Needs::Dense.output(job, op.indices)?;
    if indexer == Indexer::Scoring || op.visible.is_some() || op.rows.coverage != Coverage::SeeKeys {
        job.set_bytes(indices, 0xFF)?;
    }
    let scores = match op.scores {
        Some(scores) if score_type == Type::F32 => Some(Needs::Dense.output(job, scores)?),
        Some(scores) => Some(job.temporary(score_type, scores.shape())?),
        None => None,
    };
    if let Some(scores) = scores {
        let nothing = job.minus_infinity()?;
        job.copy(scores, nothing)?;
    }

    if has_keys(&op.rows, op.cache.keys) {
        let rows = match op.visible {
            Some(visible) if own_counts.is_none() => row_for_each_query(job, op, visible)?,
            visible => paged_rows(job, &op.rows, visible.is_none())?,
        };
        let weight_type = if sizes.int8 { Type::F16 } else { op.weights.dtype().into() };
        let weights = with_heads(job, Tensor::from(op.weights).insert_axis(2), weight_type, heads)?;
        let call = IndexerCall {
            q: with_heads(job, op.q.into(), sizes.dtype.into(), heads)?,
            weights: weights.reshape(&weights.shape()[..2]),
            keys: paged(job, op.cache.keys)?,
            rows,
            indices: indices.insert_axis(1),
            scores: scores.map(|scores| scores.insert_axis(1)),
        };
        match op.cache.scales {
            None => job.indexer(&call)?,
            Some(key_scales) => {
                let (q, q_scales) = quantize_queries(job, call.q)?;
                let scales = Quantised { q_scales, key_scales: Needs::Dense.input(job, key_scales)? };
                let counts = own_counts.map(|visible| Needs::Dense.input(job, visible.counts)).transpose()?;
                let (call, counts) = (IndexerCall { q, ..call }, counts.map(|counts| counts.insert_axis(1)));
                match indexer {
                    Indexer::Scoring => job.scoring_indexer(&call, scales, counts)?,
                    _ => job.quant_indexer(&call, scales)?,
                }
            }
        }
    }
    deliver(job, op.indices, indices)?;
    op.scores.zip(scores).map_or(Ok(()), |(target, scores)| deliver(job, target, scores))
}

/// The causal mask cannot describe an interleaved shard, so each query becomes a request of its own length.
fn row_for_each_query(job: &mut Job<'_>, op: &Select<'_>, visible: Visible<'_>) -> Result<PagedRows> {
    let tokens = op.q.dim(0);
    let block_table = job.temporary(Type::I32, &[tokens, op.rows.block_table.dim(1)])?;
    job.gather_rows(block_table, op.rows.block_table.into(), visible.rows.into())?;
    let cum_query_lens = job.iota(tokens + 1)?.narrow(0, 1..tokens + 1);
    Ok(PagedRows {
        block_table,
        cum_query_lens,
        seq_lens: Needs::Dense.input(job, visible.counts)?,
        causal: false,
    })
}

/// `source [T,N,W]` as a dense `[T,heads,W]`. Added heads have weight 0, so they change no score.
fn with_heads(job: &mut Job<'_>, source: Tensor, dtype: Type, heads: usize) -> Result<Tensor> {
    if source.is_dense() && source.dtype() == dtype && source.dim(1) == heads {
        return Ok(source);
    }
    let padded = padded_heads(job, dtype, [source.dim(0), heads, source.dim(2)], source.dim(1))?;
    job.copy(padded.narrow(1, 0..source.dim(1)), source).map(|()| padded)
}

fn quantize_queries(job: &mut Job<'_>, q: Tensor) -> Result<(Tensor, Tensor)> {
    let (values, scales) = (job.temporary(Type::I8, q.shape())?, job.temporary(Type::F16, &q.shape()[..2])?);
    let by_head = [q.dim(0) * q.dim(1), q.dim(2)];
    quantize_keys(job, values.reshape(&by_head), scales.reshape(&[by_head[0], 1]), q.reshape(&by_head))?;
    Ok((values, scales))
}
