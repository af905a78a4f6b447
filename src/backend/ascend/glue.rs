//! The work between shards: one launch of our own kernels, or the same from CANN's built-in operators.

use std::ops::Range;

use super::limits;
use super::movement::{Needs, deliver};
use crate::backend::{MergeCandidates, MergePartials, Shard};
use crate::cann::Scalar::{Float, Int};
use crate::cann::{Job, Kernels, Tensor, Type, ranges};
use crate::error::Result;

/// The built-in operators work through the tokens in tiles whose temporaries take about this much.
pub const TILE_BYTES: usize = 64 << 20;

fn index_kernels<'a>(job: &Job<'a>, topk: usize) -> Option<&'a Kernels> {
    job.libraries().kernels.as_ref().ok().filter(|kernels| kernels.serve_topk(topk))
}

pub fn tokens_in_tile(tokens: usize, bytes_each: usize) -> usize {
    (TILE_BYTES / bytes_each).clamp(1, tokens)
}

/// Calls `work` for each tile of axis 0 of `shape`, with a temporary of the tile's shape for each type.
pub fn in_tiles<const N: usize>(
    job: &mut Job<'_>,
    shape: &[usize],
    types: [Type; N],
    mut work: impl FnMut(&mut Job<'_>, Range<usize>, [Tensor; N]) -> Result<()>,
) -> Result<()> {
    let element_bytes: usize = types.iter().map(|dtype| dtype.size()).sum();
    let mut tile = shape.to_vec();
    tile[0] = tokens_in_tile(shape[0], element_bytes * shape[1..].iter().product::<usize>());
    let made = types.into_iter().map(|dtype| job.temporary(dtype, &tile)).collect::<Result<Vec<_>>>()?;
    ranges(shape[0], tile[0]).try_for_each(|tokens| {
        let temporaries = std::array::from_fn(|i| made[i].narrow(0, 0..tokens.len()));
        work(job, tokens, temporaries)
    })
}

/// `out = a + factor * b`, exactly. `out` has the shape of `b`, and is not `a`.
fn add_multiple(job: &mut Job<'_>, out: Tensor, a: Tensor, factor: i32, b: Tensor) -> Result<()> {
    job.multiply(out, b, factor)?;
    job.add(out, a, out)
}

pub fn list_visible(job: &mut Job<'_>, indices: Tensor, counts: Tensor) -> Result<()> {
    if let Some(kernels) = index_kernels(job, indices.dim(1)) {
        let target = Needs::DenseRows.output(job, indices)?;
        let counts = Needs::Dense.input(job, counts)?;
        kernels.list_visible(job, target, counts)?;
        return deliver(job, indices, target);
    }
    let places = job.iota(indices.dim(1))?.insert_axis(0);
    let negated = job.temporary(Type::I32, places.shape())?;
    job.multiply(negated, places, -1)?;
    in_tiles(job, indices.shape(), [Type::I32, Type::I32, Type::Bool], |job, tokens, [left, listed, past]| {
        job.add(left, counts.narrow(0, tokens.clone()).insert_axis(1), negated)?;
        job.at_most(past, left, Int(0))?;
        let target = indices.narrow(0, tokens);
        let listed = if target.is_dense() { target } else { listed };
        job.copy(listed, places)?;
        job.masked_fill(listed, past, Int(-1))?;
        deliver(job, target, listed)
    })
}

/// Three small launches, all on the AI cores and in int32.
pub fn gate_lengths(job: &mut Job<'_>, gated: Tensor, lengths: Tensor, first: Tensor) -> Result<()> {
    let closed = job.temporary(Type::Bool, first.shape())?;
    job.at_most(closed, first, Int(-1))?;
    job.copy(gated, lengths)?;
    job.masked_fill(gated, closed.reshape(gated.shape()), Int(0))
}

pub fn remap(job: &mut Job<'_>, local: Tensor, positions: Tensor, shard: Shard) -> Result<()> {
    let shard @ [index, count, interleave] = [shard.index, shard.count, shard.interleave].map(|n| n as i32);
    if let Some(kernels) = index_kernels(job, local.dim(1)) {
        let target = Needs::DenseRows.output(job, local)?;
        let positions = Needs::DenseRows.input(job, positions)?;
        kernels.remap(job, target, positions, shard)?;
        return deliver(job, local, target);
    }
    let types = [Type::I32, Type::I32, Type::I32, Type::Bool, Type::F32, Type::F32, Type::I64];
    in_tiles(job, local.shape(), types, |job, tokens, [run, round, spare, dropped, keys, sorted, order]| {
        // Integers only: through f32, positions above 2^24 would go to the wrong shard.
        let positions = positions.narrow(0, tokens.clone());
        job.divide(run, positions, interleave)?;
        job.divide(round, run, count)?;
        add_multiple(job, spare, run, -count, round)?;
        job.differs(dropped, spare, Int(index))?;
        // The local position is the global one less the runs that other shards hold. A negative position is
        // dropped or stays negative, whichever way the quotients were rounded.
        add_multiple(job, spare, run, -1, round)?;
        let mapped = run;
        add_multiple(job, mapped, positions, -interleave, spare)?;
        job.masked_fill(mapped, dropped, Int(-1))?;
        job.at_most(dropped, mapped, Int(-1))?;
        job.masked_fill(mapped, dropped, Int(-1))?;

        // Integer keys would be sorted on the AI CPU.
        job.copy(keys, dropped)?;
        job.sort(sorted, order, keys, false)?;
        job.reorder(local.narrow(0, tokens), mapped, order)
    })
}

pub fn merge_candidates(job: &mut Job<'_>, op: &MergeCandidates<'_>) -> Result<()> {
    let [shards, _, topk] = Tensor::from(op.candidates).dims();
    let interleave = op.interleave as i32;
    if let Some(kernels) = index_kernels(job, topk) {
        let sources = (Needs::DenseRows.input(job, op.candidates)?, Needs::DenseRows.input(job, op.scores)?);
        let target = Needs::DenseRows.output(job, op.indices)?;
        kernels.merge_candidates(job, target, sources, interleave)?;
        return deliver(job, op.indices, target);
    }
    let [local, scores] = [op.candidates, op.scores].map(|view| Tensor::from(view).swap_axes(0, 1));
    let shard_starts = job.temporary(Type::I32, &[1, shards, 1])?;
    let shard_numbers = job.iota(shards)?.reshape(shard_starts.shape());
    job.multiply(shard_starts, shard_numbers, interleave)?;

    let types = [Type::I32, Type::I32, Type::Bool, Type::F32, Type::F32, Type::F32, Type::I64];
    in_tiles(job, local.shape(), types, |job, tokens, [global, spare, absent, rank, keys, sorted, order]| {
        let local = local.narrow(0, tokens.clone());
        job.divide(global, local, interleave)?;
        add_multiple(job, spare, local, (shards as i32 - 1) * interleave, global)?;
        job.add(global, spare, shard_starts)?;
        job.at_most(absent, local, Int(-1))?;
        job.masked_fill(global, absent, Int(-1))?;
        // Real candidates get finite ranks, so that the absent ones come last.
        job.nan_to_num(rank, scores.narrow(0, tokens.clone()), [f32::MIN, f32::MAX, f32::MIN])?;
        job.masked_fill(rank, absent, Float(f32::NEG_INFINITY))?;

        // Two stable sorts: by position, then by score. Keys are f32, which affects only the order of equal
        // scores at neighbouring positions above 2^24.
        let by_token = [tokens.len(), shards * topk];
        let [global, spare, rank, keys, sorted, order] =
            [global, spare, rank, keys, sorted, order].map(|tensor| tensor.reshape(&by_token));
        job.copy(keys, global)?;
        job.sort(sorted, order, keys, false)?;
        job.reorder(spare, global, order)?;
        job.reorder(keys, rank, order)?;
        job.sort(sorted, order, keys, true)?;
        job.reorder(Tensor::from(op.indices).narrow(0, tokens), spare, order.narrow(1, 0..topk))
    })
}

pub fn merge_partials(job: &mut Job<'_>, op: &MergePartials<'_>) -> Result<()> {
    let parts = Tensor::from(op.parts);
    if let Some(kernels) = job.libraries().kernels.as_ref().ok().filter(|kernels| kernels.serve_parts(&parts))
    {
        let sources = (Needs::DenseRows.input(job, parts)?, Needs::DenseRows.input(job, op.part_lse)?);
        let out = Needs::DenseRows.output(job, op.out)?;
        let lse = op.lse.map(|lse| Needs::DenseRows.output(job, lse)).transpose()?;
        kernels.merge_partials(job, (out, lse), sources)?;
        deliver(job, op.out, out)?;
        return op.lse.zip(lse).map_or(Ok(()), |(target, lse)| deliver(job, target, lse));
    }
    let [shards, tokens, heads, width] = parts.dims();
    limits::built_in_merge(shards, width)?;
    let step = tokens_in_tile(tokens, (shards + 1) * heads * (width + 2) * Type::F32.size());
    let rows = step * heads;
    let tile = MergeTile {
        parts: job.temporary(Type::F32, &[shards * rows * width])?,
        weights: job.temporary(Type::F32, &[shards, rows.next_multiple_of(8)])?,
        empty: job.temporary(Type::Bool, &[shards * rows])?,
        out: job.temporary(Type::F32, &[rows, width])?,
        lse: job.temporary(Type::F32, &[rows])?,
    };
    ranges(tokens, step).try_for_each(|tokens| tile.merge(job, op, tokens))
}

/// The f32 temporaries of the built-in merge, with room for the largest tile. A row is one head of one token.
struct MergeTile {
    parts: Tensor,
    /// `[S,rows]`, with each shard's start on a multiple of 8 values: the operator needs every part aligned.
    weights: Tensor,
    empty: Tensor,
    out: Tensor,
    lse: Tensor,
}

impl MergeTile {
    fn merge(&self, job: &mut Job<'_>, op: &MergePartials<'_>, tokens: Range<usize>) -> Result<()> {
        let given = Tensor::from(op.parts).narrow(1, tokens.clone());
        let [shards, count, heads, width] = given.dims();
        let rows = count * heads;
        let parts = self.parts.narrow(0, 0..shards * rows * width).reshape(given.shape());
        let weights = self.weights.narrow(1, 0..rows);
        let empty = self.empty.narrow(0, 0..shards * rows).reshape(&[shards, count, heads]);
        let out = self.out.narrow(0, 0..rows);
        let lse = op.lse.map(|_| self.lse.narrow(0, 0..rows));

        // The operator gives NaN where all parts are -inf, and multiplies an empty part's values by 0.
        let floor = -2e38;
        let by_head = weights.split_axis(1, count);
        job.nan_to_num(
            by_head,
            Tensor::from(op.part_lse).narrow(1, tokens.clone()),
            [f32::NAN, floor, floor],
        )?;
        job.at_most(empty, by_head, Float(-1e38))?;
        job.copy(parts, given)?;
        job.masked_fill(parts, empty.insert_axis(3), Float(0.0))?;

        let each = |all: Tensor, shape: &[usize]| -> Vec<_> {
            (0..shards).map(|s| all.narrow(0, s..s + 1).reshape(shape)).collect()
        };
        job.attention_update(out, lse, &each(parts, &[rows, width]), &each(weights, &[rows]))?;
        for (target, result) in [(op.out, out)].into_iter().chain(op.lse.zip(lse)) {
            job.copy(Tensor::from(target).narrow(0, tokens.clone()), result.split_axis(0, count))?;
        }
        Ok(())
    }
}
