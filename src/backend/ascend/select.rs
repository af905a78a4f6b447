//! The indexer on the vendor's operators.

use super::limits::{self, Indexer, IndexerSizes};
use super::movement::{Needs, deliver, gather_rows, padded_heads, quantize_keys};
use super::paged;
use super::splits::StepSplits;
use crate::backend::{Coverage, Select, Visible};
use crate::cann::{IndexerCall, Job, PagedRows, Quantised, Scalar, Tensor, Type};
use crate::error::Result;
use crate::memory::View;

/// With `q_scales`, the queries are int8 already.
pub fn select(
    job: &mut Job<'_>,
    splits: &mut StepSplits,
    op: &Select<'_>,
    q_scales: Option<View<'_>>,
) -> Result<()> {
    if q_scales.is_none() {
        limits::activations(op.q.dtype())?;
    }
    let sizes = IndexerSizes {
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
        Indexer::Plain => op.q.dtype().into(),
        Indexer::Quant | Indexer::Scoring => Type::Bf16,
    };

    // The operators leave some rows without keys unwritten.
    let indices = Needs::Dense.output(job, op.indices)?;
    if indexer == Indexer::Scoring || op.visible.is_some() || op.rows.coverage != Coverage::SeeKeys {
        job.fill(indices, Scalar::Int(-1))?;
    }
    let scores = match op.scores {
        Some(scores) if score_type == Type::F32 => Some(Needs::Dense.output(job, scores)?),
        Some(scores) => Some(job.temporary(score_type, scores.shape())?),
        None => None,
    };
    if let Some(scores) = scores {
        job.fill(scores, Scalar::Float(f32::NEG_INFINITY))?;
    }

    if paged::has_keys(&op.rows, op.cache.keys) {
        let rows = match op.visible {
            Some(visible) if own_counts.is_none() => row_for_each_query(job, op, visible)?,
            visible => paged::rows(job, &op.rows, visible.is_none())?,
        };
        let weight_type = if sizes.int8 { Type::F16 } else { op.weights.dtype().into() };
        let (q, q_scales) = queries(job, op, q_scales, heads)?;
        let call = IndexerCall {
            q,
            weights: head_factors(job, op.weights, weight_type, heads)?,
            keys: paged::cache(job, op.cache.keys)?,
            rows,
            indices: indices.insert_axis(1),
            scores: scores.map(|scores| scores.insert_axis(1)),
        };
        let key_scales = op.cache.scales.map(|scales| Needs::Dense.input(job, scales)).transpose()?;
        match q_scales.zip(key_scales).map(|(q_scales, key_scales)| Quantised { q_scales, key_scales }) {
            None => job.indexer(&call)?,
            Some(scales) if indexer == Indexer::Quant => job.quant_indexer(&call, scales)?,
            Some(scales) => {
                let counts = own_counts.map(|visible| Needs::Dense.input(job, visible.counts)).transpose()?;
                let split = splits.get(job, &call, &op.rows)?;
                job.scoring_indexer(&call, scales, counts.map(|counts| counts.insert_axis(1)), split)?;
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
    gather_rows(job, block_table, op.rows.block_table.into(), visible.rows.into())?;
    let cum_query_lens = job.iota(tokens + 1)?.narrow(0, 1..tokens + 1);
    Ok(PagedRows {
        block_table,
        cum_query_lens,
        seq_lens: Needs::Dense.input(job, visible.counts)?,
        causal: false,
    })
}

/// The queries as a dense `[T,heads,Di]` in the cache's type, with their scales if that is int8.
fn queries(
    job: &mut Job<'_>,
    op: &Select<'_>,
    given_scales: Option<View<'_>>,
    heads: usize,
) -> Result<(Tensor, Option<Tensor>)> {
    let q = with_heads(job, op.q.into(), op.q.dtype().into(), heads)?;
    if let Some(scales) = given_scales {
        return Ok((q, Some(head_factors(job, scales, Type::F16, heads)?)));
    }
    if op.cache.scales.is_none() {
        return Ok((q, None));
    }
    let values = job.temporary(Type::I8, q.shape())?;
    let scales = job.temporary(Type::F16, &q.shape()[..2])?;
    let by_head = [q.dim(0) * heads, q.dim(2)];
    quantize_keys(job, values.reshape(&by_head), scales.reshape(&[by_head[0], 1]), q.reshape(&by_head))?;
    Ok((values, Some(scales)))
}

/// `factors [T,N]` as a dense `[T,heads]`.
fn head_factors(job: &mut Job<'_>, factors: View<'_>, dtype: Type, heads: usize) -> Result<Tensor> {
    let padded = with_heads(job, Tensor::from(factors).insert_axis(2), dtype, heads)?;
    Ok(padded.reshape(&[factors.dim(0), heads]))
}

/// `source [T,N,W]` as a dense `[T,heads,W]`. Added heads have weight 0, so they change no score.
fn with_heads(job: &mut Job<'_>, source: Tensor, dtype: Type, heads: usize) -> Result<Tensor> {
    if source.is_dense() && source.dtype() == dtype && source.dim(1) == heads {
        return Ok(source);
    }
    let padded = padded_heads(job, dtype, [source.dim(0), heads, source.dim(2)], source.dim(1))?;
    job.copy(padded.narrow(1, 0..source.dim(1)), source).map(|()| padded)
}
