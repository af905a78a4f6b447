//! The work between shards: one launch of our own kernels, or the same from CANN's built-in operators.

use super::limits;
use super::movement::{Needs, deliver};
use crate::backend::{MergeCandidates, MergePartials, Shard};
use crate::cann::Scalar::{Float, Int};
use crate::cann::{Job, Kernels, Tensor, Type};
use crate::error::Result;

fn index_kernels<'a>(job: &Job<'a>, topk: usize) -> Option<&'a Kernels> {
    job.libraries().kernels.as_ref().ok().filter(|kernels| kernels.serve_topk(topk))
}

/// Temporaries of one shape.
fn temporaries<const N: usize>(job: &mut Job<'_>, types: [Type; N], shape: &[usize]) -> Result<[Tensor; N]> {
    let made = types.into_iter().map(|dtype| job.temporary(dtype, shape)).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|i| made[i]))
}

pub fn list_visible(job: &mut Job<'_>, indices: Tensor, counts: Tensor) -> Result<()> {
    if let Some(kernels) = index_kernels(job, indices.dim(1)) {
        let (target, counts) = (Needs::DenseRows.output(job, indices)?, Needs::Dense.input(job, counts)?);
        kernels.list_visible(job, target, counts)?;
        return deliver(job, indices, target);
    }
    let places = job.iota(indices.dim(1))?.insert_axis(0);
    let [left, past] = temporaries(job, [Type::I32, Type::Bool], indices.shape())?;
    job.add(left, counts.insert_axis(1), Int(-1), places)?;
    job.at_most(past, left, Int(0))?;
    job.copy(indices, places)?;
    job.masked_fill(indices, past, Int(-1))
}

pub fn remap(job: &mut Job<'_>, local: Tensor, positions: Tensor, shard: Shard) -> Result<()> {
    let shard @ [index, count, interleave] = [shard.index, shard.count, shard.interleave].map(|n| n as i32);
    if let Some(kernels) = index_kernels(job, local.dim(1)) {
        let (target, positions) =
            (Needs::DenseRows.output(job, local)?, Needs::DenseRows.input(job, positions)?);
        kernels.remap(job, target, positions, shard)?;
        return deliver(job, local, target);
    }
    // Integers only: through f32, positions above 2^24 would go to the wrong shard.
    let [run, round, spare, dropped] =
        temporaries(job, [Type::I32, Type::I32, Type::I32, Type::Bool], local.shape())?;
    job.floor_divide(run, positions, interleave)?;
    job.floor_divide(round, run, count)?;
    job.add(spare, run, Int(-count), round)?;
    job.differs(dropped, spare, Int(index))?;
    // The local position is the global one less the runs that other shards hold. It is negative if that is.
    job.add(spare, run, Int(-1), round)?;
    let mapped = run;
    job.add(mapped, positions, Int(-interleave), spare)?;
    job.masked_fill(mapped, dropped, Int(-1))?;
    job.at_most(dropped, mapped, Int(-1))?;
    job.masked_fill(mapped, dropped, Int(-1))?;

    let [keys, sorted, order] = temporaries(job, [Type::F32, Type::F32, Type::I64], local.shape())?;
    job.copy(keys, dropped)?;
    job.sort(sorted, order, keys, false)?;
    job.reorder(local, mapped, order)
}

pub fn merge_candidates(job: &mut Job<'_>, op: &MergeCandidates<'_>) -> Result<()> {
    let ([shards, tokens, topk], interleave) =
        (std::array::from_fn(|axis| op.candidates.dim(axis)), op.interleave as i32);
    if let Some(kernels) = index_kernels(job, topk) {
        let sources = (Needs::DenseRows.input(job, op.candidates)?, Needs::DenseRows.input(job, op.scores)?);
        let target = Needs::DenseRows.output(job, op.indices)?;
        kernels.merge_candidates(job, target, sources, interleave)?;
        return deliver(job, op.indices, target);
    }
    let [local, scores] = [op.candidates, op.scores].map(|view| Tensor::from(view).swap_axes(0, 1));
    let types = [Type::I32, Type::I32, Type::Bool, Type::F32, Type::F32, Type::F32, Type::I64];
    let [global, spare, absent, rank, keys, sorted, order] = temporaries(job, types, local.shape())?;
    let shard = job.iota(shards)?.reshape(&[1, shards, 1]);
    job.floor_divide(global, local, interleave)?;
    job.add(spare, local, Int((shards as i32 - 1) * interleave), global)?;
    job.add(global, spare, Int(interleave), shard)?;
    job.at_most(absent, local, Int(-1))?;
    job.masked_fill(global, absent, Int(-1))?;
    // Real candidates get finite ranks, so that the absent ones come last.
    job.nan_to_num(rank, scores, [f32::MIN, f32::MAX, f32::MIN])?;
    job.masked_fill(rank, absent, Float(f32::NEG_INFINITY))?;

    // Two stable sorts: by position, then by score. Keys are f32, which affects only ties above position
    // 2^24.
    let [global, spare, rank, keys, sorted, order] =
        [global, spare, rank, keys, sorted, order].map(|tensor| tensor.reshape(&[tokens, shards * topk]));
    job.copy(keys, global)?;
    job.sort(sorted, order, keys, false)?;
    job.reorder(spare, global, order)?;
    job.reorder(keys, rank, order)?;
    job.sort(sorted, order, keys, true)?;
    job.reorder(op.indices.into(), spare, order.narrow(1, 0..topk))
}

pub fn merge_partials(job: &mut Job<'_>, op: &MergePartials<'_>) -> Result<()> {
    if let Some(kernels) =
        job.libraries().kernels.as_ref().ok().filter(|kernels| kernels.serve_parts(&op.parts.into()))
    {
        let sources = (Needs::DenseRows.input(job, op.parts)?, Needs::DenseRows.input(job, op.part_lse)?);
        let out = Needs::DenseRows.output(job, op.out)?;
        let lse = op.lse.map(|lse| Needs::DenseRows.output(job, lse)).transpose()?;
        kernels.merge_partials(job, (out, lse), sources)?;
        deliver(job, op.out, out)?;
        return op.lse.zip(lse).map_or(Ok(()), |(target, lse)| deliver(job, target, lse));
    }
    let [shards, tokens, heads, width] = std::array::from_fn(|axis| op.parts.dim(axis));
    limits::built_in_merge(shards, width)?;
    let count = tokens * heads;
    // Each shard's row starts on a multiple of 8 values: the operator needs every part aligned.
    let weights = job.temporary(Type::F32, &[shards, count.next_multiple_of(8)])?.narrow(1, 0..count);
    let (parts, empty) =
        (job.temporary(Type::F32, op.parts.shape())?, job.temporary(Type::Bool, op.part_lse.shape())?);
    // The operator gives NaN where all parts are -inf, and multiplies an empty part's values by 0.
    let (floor, by_head) = (-2e38, weights.split_axis(1, tokens));
    job.nan_to_num(by_head, op.part_lse.into(), [f32::NAN, floor, floor])?;
    job.at_most(empty, by_head, Float(-1e38))?;
    job.copy(parts, op.parts.into())?;
    job.masked_fill(parts, empty.insert_axis(3), Float(0.0))?;

    let each = |all: Tensor, shape: &[usize]| -> Vec<_> {
        (0..shards).map(|s| all.narrow(0, s..s + 1).reshape(shape)).collect()
    };
    let out = job.temporary(Type::F32, &[count, width])?;
    let lse = op.lse.map(|_| job.temporary(Type::F32, &[count])).transpose()?;
    job.attention_update(out, lse, &each(parts, &[count, width]), &each(weights, &[count]))?;
    job.copy(op.out.into(), out.split_axis(0, tokens))?;
    op.lse.zip(lse).map_or(Ok(()), |(target, lse)| job.copy(target.into(), lse.split_axis(0, tokens)))
}
