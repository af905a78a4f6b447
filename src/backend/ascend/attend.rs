//! Sparse attention on the vendor's operators.

use super::limits::{self, AttentionSizes};
use super::movement::{Needs, deliver, padded_heads};
use crate::backend::{Attend, Coverage, MainKeys, Rows};
use crate::cann::{AttentionCall, Job, PagedRows, Scalar, Softmax, Tensor, Type};
use crate::error::Result;
use crate::memory::View;

pub fn attend(job: &mut Job<'_>, op: &Attend<'_>) -> Result<()> {
    let [tokens, groups, heads, width] = std::array::from_fn(|axis| op.q_nope.dim(axis));
    let (pages, rope_pages, packed) = match op.cache {
        MainKeys::Plain { latent, rope } => (latent, rope, false),
        MainKeys::Packed(packed) => (packed, None, true),
    };
    let sizes = AttentionSizes {
        dtype: op.q_nope.dtype(),
        heads: groups * heads,
        latent_dim: width,
        rope_dim: op.rope_dim(),
        block_size: pages.dim(1),
        packed,
        lse: op.lse.is_some(),
    };
    let padded = limits::attention_heads(&job.libraries().operators, &sizes)?;

    // The operator leaves queries past the last row unwritten. Our kernel clears them as it packs the
    // results.
    let direct = padded == sizes.heads && op.out.is_dense();
    let has_keys = has_keys(&op.rows, pages);
    let kernels = job.libraries().kernels.as_ref().ok().filter(|_| has_keys && (sizes.lse || !direct));
    let out = match direct && kernels.is_none() {
        true => Tensor::from(op.out).reshape(&[tokens, padded, width]),
        false => job.temporary(sizes.dtype.into(), &[tokens, padded, width])?,
    };
    // Each statistic starts on a multiple of 8 values, which keeps it aligned.
    let count = tokens * padded;
    let statistics =
        sizes.lse.then(|| job.temporary(Type::F32, &[2, count.next_multiple_of(8)])).transpose()?;
    let softmax = statistics.map(|both| {
        let [max, sum] =
            [0, 1].map(|i| both.narrow(0, i..i + 1).narrow(1, 0..count).reshape(&[1, tokens, padded]));
        Softmax { max, sum }
    });
    if kernels.is_none() && (!has_keys || op.rows.coverage == Coverage::Unknown) {
        [out].into_iter().chain(statistics).try_for_each(|result| job.set_bytes(result, 0))?;
    }

    if has_keys {
        let (q, rope) = match (op.q_rope, rope_pages) {
            (Some(q_rope), Some(rope_pages)) => {
                let rope = (queries(job, &[q_rope], padded)?, paged(job, rope_pages)?);
                (queries(job, &[op.q_nope], padded)?, Some(rope))
            }
            (Some(q_rope), None) => (queries(job, &[op.q_nope, q_rope], padded)?, None),
            (None, _) => (queries(job, &[op.q_nope], padded)?, None),
        };
        let (keys, rows) = (paged(job, pages)?, paged_rows(job, &op.rows, op.causal)?);
        let indices = Needs::Dense.input(job, op.indices)?.insert_axis(1);
        job.attention(&AttentionCall { q, keys, rope, indices, rows, scale: op.scale, out, softmax })?;

        if let Some(kernels) = kernels {
            let target = Needs::DenseRows.output(job, op.out)?;
            let lse = op.lse.map(|lse| Needs::DenseRows.output(job, lse)).transpose()?;
            let ends = rows.cum_query_lens;
            kernels.pack_partials(
                job,
                (target, lse),
                (out, softmax),
                ends.narrow(0, ends.dim(0) - 1..ends.dim(0)),
            )?;
            deliver(job, op.out, target)?;
            return op.lse.zip(lse).map_or(Ok(()), |(target, lse)| deliver(job, target, lse));
        }
    }

    let by_group = |result: Tensor| result.narrow(1, 0..sizes.heads).split_axis(1, groups);
    deliver(job, op.out, by_group(out))?;
    let Some((lse, Softmax { max, sum })) = op.lse.zip(softmax) else { return Ok(()) };
    let log_sum = job.temporary(Type::F32, sum.shape())?;
    job.log(log_sum, sum)?;
    let [max, log_sum] = [max, log_sum].map(|statistic| by_group(statistic.reshape(&[tokens, padded])));
    job.add(lse.into(), max, Scalar::Float(1.0), log_sum)
}

/// The operators refuse a call without rows, table columns or pages.
pub fn has_keys(rows: &Rows<'_>, pages: View<'_>) -> bool {
    rows.block_table.extent() > 0 && pages.extent() > 0
}

pub fn paged_rows(job: &mut Job<'_>, rows: &Rows<'_>, causal: bool) -> Result<PagedRows> {
    Ok(PagedRows {
        block_table: Needs::Dense.input(job, rows.block_table)?,
        cum_query_lens: Needs::Dense.input(job, rows.cum_query_lens)?,
        seq_lens: Needs::Dense.input(job, rows.seq_lens)?,
        causal,
    })
}

/// A cache as the operators take it. One that is not dense is copied whole, as they themselves would.
pub fn paged(job: &mut Job<'_>, pages: View<'_>) -> Result<Tensor> {
    Ok(Needs::Dense.input(job, pages)?.insert_axis(2))
}

/// Joins `parts`, each `[T,G,H,_]`, into a dense `[T,padded,_]`.
fn queries(job: &mut Job<'_>, parts: &[View<'_>], padded: usize) -> Result<Tensor> {
    let [tokens, groups, heads] = std::array::from_fn(|axis| parts[0].dim(axis));
    let shape = [tokens, padded, parts.iter().map(|part| part.dim(3)).sum()];
    if let [whole] = parts
        && whole.is_dense()
        && padded == groups * heads
    {
        return Ok(Tensor::from(*whole).reshape(&shape));
    }
    let joined = padded_heads(job, parts[0].dtype().into(), shape, groups * heads)?;
    let (by_group, mut start) = (joined.narrow(1, 0..groups * heads).split_axis(1, groups), 0);
    for &part in parts {
        job.copy(by_group.narrow(3, start..start + part.dim(3)), part.into())?;
        start += part.dim(3);
    }
    Ok(joined)
}
