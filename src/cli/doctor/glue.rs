//! Checks of the work between the vendor's operators, on our device kernels and on CANN's built-in operators.

use super::compare::Match;
use super::trial::{Operands, Setup, Trial};
use super::{Check, Work, keys};
use crate::backend::{MergeCandidates, MergePartials, Shard};
use crate::error::Result;
use crate::memory::DType::{Bf16, F32, I32};

const TOPK: usize = 2048;
/// More than an NPU has cores.
const TOKENS: usize = 53;
const SHARDS: usize = 3;

pub(super) fn checks() -> Vec<Check> {
    let plain = &["built-in signatures"];
    let integer = &["built-in signatures", "integer arithmetic"];
    let operations: [(&str, &[&str], Setup); 5] = [
        ("list visible keys", plain, list_visible),
        ("remap", integer, remap),
        ("merge candidates", integer, merge_candidates),
        ("pack partial results", plain, keys::pack_partials),
        ("merge partial results", plain, merge_partials),
    ];
    let on_both = |(name, tests, setup)| {
        [
            Check::new(format!("{name}, kernel"), &[], Work::Kernel(setup)),
            Check::new(format!("{name}, built-in"), tests, Work::BuiltIn(setup)),
        ]
    };
    let gate = Check::new("gate lengths", integer, Work::Operation(gate_lengths));
    operations.into_iter().flat_map(on_both).chain([gate]).collect()
}

fn gate_lengths<'a>(operands: &mut Operands<'a>) -> Result<Trial<'a>> {
    let indices = operands.integers(&[TOKENS, TOPK], &selections(TOKENS, 1 << 26))?;
    let first = indices.narrow(1, 384..385)?;
    let lengths: Vec<_> = (0..TOKENS as i32).map(|token| (1 << 26) - token).collect();
    let lengths = operands.integers(&[TOKENS], &lengths)?;
    let gated = operands.blank(I32, &[TOKENS])?;
    Trial::of([(gated, Match::Exact)], move |backend| backend.gate_lengths(gated, lengths, first))
}

fn list_visible<'a>(operands: &mut Operands<'a>) -> Result<Trial<'a>> {
    let counts: Vec<_> = (0..TOKENS).map(|token| (token * 41).min(TOPK) as i32).collect();
    let counts = operands.integers(&[TOKENS], &counts)?;
    let indices = operands.blank(I32, &[TOKENS, TOPK + 3])?.narrow(1, 1..TOPK + 1)?;
    Trial::of([(indices, Match::Exact)], move |backend| backend.list_visible(indices, counts))
}

/// Rows of distinct positions, many of them too large for an f32, of every length from 0 to the top-k.
fn selections(rows: usize, largest: usize) -> Vec<i32> {
    let entry = |row: usize, at: usize| match at < row % TOKENS * 41 {
        true => ((at * 1021 + row) % TOPK * (largest / TOPK) + (at + row) % 199) as i32,
        false => -1,
    };
    (0..rows * TOPK).map(|at| entry(at / TOPK, at % TOPK)).collect()
}

fn remap<'a>(operands: &mut Operands<'a>) -> Result<Trial<'a>> {
    let positions = operands.integers(&[TOKENS, TOPK], &selections(TOKENS, i32::MAX as usize))?;
    let local = operands.blank(I32, &[TOKENS, TOPK])?;
    let shard = Shard { index: 1, count: SHARDS, interleave: 48 };
    Trial::of([(local, Match::Exact)], move |backend| backend.remap(local, positions, shard))
}

fn merge_candidates<'a>(operands: &mut Operands<'a>) -> Result<Trial<'a>> {
    let shape = [SHARDS, TOKENS, TOPK];
    let candidates = selections(SHARDS * TOKENS, 1 << 24);
    // Whole numbers, so that many tie. One in ten is NaN, which leaves some rows too few finite scores.
    let score = |(noise, &candidate): (f32, &i32)| match noise {
        _ if candidate < 0 => f32::NEG_INFINITY,
        40.0.. => f32::NAN,
        _ => noise.round(),
    };
    let scores: Vec<_> =
        operands.noise(candidates.len(), 50.0).into_iter().zip(&candidates).map(score).collect();
    let op = MergeCandidates {
        candidates: operands.integers(&shape, &candidates)?,
        scores: operands.floats(F32, &shape, &scores)?,
        interleave: 48,
        indices: operands.blank(I32, &[TOKENS, TOPK])?,
    };
    Trial::of([(op.indices, Match::Positions(0.0))], move |backend| backend.merge_candidates(&op))
}

fn merge_partials<'a>(operands: &mut Operands<'a>) -> Result<Trial<'a>> {
    const HEADS: usize = 3;
    let rows = TOKENS * HEADS;
    // Too large for `exp`, unless the maximum is taken off first.
    let mut lse: Vec<_> = operands.noise(SHARDS * rows, 2.0).iter().map(|noise| 200.0 + noise).collect();
    let mut parts = operands.noise(SHARDS * rows * 512, 1.0);
    // Each subset of the shards is empty in some row, in both encodings.
    for (at, (lse, part)) in lse.iter_mut().zip(parts.chunks_mut(512)).enumerate() {
        let shard = at / rows;
        let row = at % rows;
        if row >> shard & 1 == 1 {
            *lse = if row >> SHARDS & 1 == 1 { -2e38 } else { f32::NEG_INFINITY };
            part.fill(f32::NAN);
        }
    }
    // A NaN is not empty: it makes that head's results NaN.
    lse[0] = f32::NAN;
    let total = operands.blank(F32, &[TOKENS, HEADS])?;
    let op = MergePartials {
        parts: operands.floats(Bf16, &[SHARDS, TOKENS, HEADS, 512], &parts)?,
        part_lse: operands.floats(F32, &[SHARDS, TOKENS, HEADS], &lse)?,
        out: operands.blank(Bf16, &[TOKENS, HEADS, 512])?,
        lse: Some(total),
    };
    Trial::of([(op.out, Match::Close(1e-2)), (total, Match::Close(1e-5))], move |backend| {
        backend.merge_partials(&op)
    })
}
