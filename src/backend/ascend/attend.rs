//! Sparse attention on the vendor's operators.
//!
//! The operator writes a dense `[T,heads,Dc]` with padded heads, leaves queries past the last row unwritten, and
//! gives the softmax's maximum and sum in place of the log-sum-exp. Either our kernel or built-in operators turn
//! that into the caller's outputs.

use super::limits::{self, AttentionSizes};
use super::movement::{Needs, deliver, padded_heads};
use super::paged;
use crate::backend::{Attend, Coverage, MainKeys};
use crate::cann::{AttentionCall, Job, Kernels, Scalar, Softmax, Tensor, Type};
use crate::error::Result;
use crate::memory::View;

pub fn attend(job: &mut Job<'_>, op: &Attend<'_>) -> Result<()> {
    let [tokens, groups, heads, width] = Tensor::from(op.q_nope).dims();
    let (pages, _) = planes(op);
    let sizes = AttentionSizes {
        dtype: op.q_nope.dtype(),
        heads: groups * heads,
        latent_dim: width,
        rope_dim: op.rope_dim(),
        block_size: pages.dim(1),
        packed: matches!(op.cache, MainKeys::Packed(_)),
        lse: op.lse.is_some(),
    };
    let padded = limits::attention_heads(&job.libraries().operators, &sizes)?;
    if !paged::has_keys(&op.rows, pages) {
        return attend_to_nothing(job, op);
    }

    let shape = [tokens, padded, width];
    if padded == sizes.heads && op.out.is_dense() {
        return attend_with_built_ins(job, op, Tensor::from(op.out).reshape(&shape));
    }
    let out = job.temporary(sizes.dtype.into(), &shape)?;
    match &job.libraries().kernels {
        Ok(kernels) => attend_and_pack(job, op, out, kernels),
        Err(_) => attend_with_built_ins(job, op, out),
    }
}

fn attend_to_nothing(job: &mut Job<'_>, op: &Attend<'_>) -> Result<()> {
    let lse = op.lse.map(|lse| (lse, f32::NEG_INFINITY));
    for (target, value) in [(op.out, 0.0)].into_iter().chain(lse) {
        let dense = Needs::Dense.output(job, target)?;
        job.fill(dense, Scalar::Float(value))?;
        deliver(job, target, dense)?;
    }
    Ok(())
}

/// One launch of our kernel moves `out` to the caller's output, and clears the queries past the last row.
fn attend_and_pack(job: &mut Job<'_>, op: &Attend<'_>, out: Tensor, kernels: &Kernels) -> Result<()> {
    let softmax = statistics(job, op, out)?;
    let ends = run_operator(job, op, out, softmax)?.rows.cum_query_lens;
    let live_tokens = ends.narrow(0, ends.dim(0) - 1..ends.dim(0));

    let packed = Needs::DenseRows.output(job, op.out)?;
    let lse = op.lse.map(|lse| Needs::DenseRows.output(job, lse)).transpose()?;
    kernels.pack_partials(job, (packed, lse), (out, softmax), live_tokens)?;
    deliver(job, op.out, packed)?;
    op.lse.zip(lse).map_or(Ok(()), |(target, lse)| deliver(job, target, lse))
}

/// If `out` is the caller's output and every query lies in a row, nothing but the operator touches it.
fn attend_with_built_ins(job: &mut Job<'_>, op: &Attend<'_>, out: Tensor) -> Result<()> {
    let softmax = statistics(job, op, out)?;
    if op.rows.coverage == Coverage::Unknown {
        let statistics = softmax.into_iter().flat_map(|softmax| [softmax.max, softmax.sum]);
        for result in statistics.chain([out]) {
            job.fill(result, Scalar::Float(0.0))?;
        }
    }
    run_operator(job, op, out, softmax)?;

    let [tokens, groups, heads, _] = Tensor::from(op.out).dims();
    let padded = out.dim(1);
    let by_group = |result: Tensor| result.narrow(1, 0..groups * heads).split_axis(1, groups);
    deliver(job, op.out, by_group(out))?;
    let Some((target, Softmax { max, sum })) = op.lse.zip(softmax) else { return Ok(()) };
    let lse = match padded == groups * heads && target.is_dense() {
        true => Tensor::from(target).reshape(max.shape()),
        false => max,
    };
    job.log(sum, sum)?;
    job.add(lse, max, sum)?;
    deliver(job, target, by_group(lse.reshape(&[tokens, padded])))
}

/// Room for the softmax's statistics beside `out`, if the log-sum-exp is wanted.
fn statistics(job: &mut Job<'_>, op: &Attend<'_>, out: Tensor) -> Result<Option<Softmax>> {
    if op.lse.is_none() {
        return Ok(None);
    }
    let shape = [1, out.dim(0), out.dim(1)];
    Ok(Some(Softmax { max: job.temporary(Type::F32, &shape)?, sum: job.temporary(Type::F32, &shape)? }))
}

/// The cache's pages, and those of its rope part if that is separate.
fn planes<'a>(op: &Attend<'a>) -> (View<'a>, Option<View<'a>>) {
    match op.cache {
        MainKeys::Plain { latent, rope } => (latent, rope),
        MainKeys::Packed(packed) => (packed, None),
    }
}

/// Stages the inputs and queues the operator. Returns the call that it made.
fn run_operator(
    job: &mut Job<'_>,
    op: &Attend<'_>,
    out: Tensor,
    softmax: Option<Softmax>,
) -> Result<AttentionCall> {
    let padded = out.dim(1);
    let (pages, rope_pages) = planes(op);
    let q = match (op.q_rope, rope_pages) {
        (Some(q_rope), None) => queries(job, &[op.q_nope, q_rope], padded)?,
        _ => queries(job, &[op.q_nope], padded)?,
    };
    let rope = match op.q_rope.zip(rope_pages) {
        Some((q_rope, pages)) => Some((queries(job, &[q_rope], padded)?, paged::cache(job, pages)?)),
        None => None,
    };
    let call = AttentionCall {
        q,
        keys: paged::cache(job, pages)?,
        rope,
        indices: Needs::Dense.input(job, op.indices)?.insert_axis(1),
        rows: paged::rows(job, &op.rows, op.causal)?,
        scale: op.scale,
        out,
        softmax,
    };
    job.attention(&call).map(|()| call)
}

/// Joins `parts`, each `[T,G,H,_]`, into a dense `[T,padded,_]`.
fn queries(job: &mut Job<'_>, parts: &[View<'_>], padded: usize) -> Result<Tensor> {
    let [tokens, groups, heads, _] = Tensor::from(parts[0]).dims();
    let shape = [tokens, padded, parts.iter().map(|part| part.dim(3)).sum()];
    if let [whole] = parts
        && whole.is_dense()
        && padded == groups * heads
    {
        return Ok(Tensor::from(*whole).reshape(&shape));
    }
    let joined = padded_heads(job, parts[0].dtype().into(), shape, groups * heads)?;
    let by_group = joined.narrow(1, 0..groups * heads).split_axis(1, groups);
    let mut start = 0;
    for &part in parts {
        job.copy(by_group.narrow(3, start..start + part.dim(3)), part.into())?;
        start += part.dim(3);
    }
    Ok(joined)
}
