//! The glue between shards: the order of candidates, index remapping, and both merges.

use super::scratch::{Scratch, grow};
use super::softmax::WEIGHTLESS;
use crate::backend::{MergeCandidates, MergePartials, Shard};
use crate::error::{Result, ensure};
use crate::memory::{DType, Device, View};

/// A scored key. The greater candidate is the better one: higher score, then lower position.
/// The default is worse than any key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Candidate(u64);

impl Candidate {
    const SIGN: u32 = 1 << 31;

    #[inline]
    pub fn new(score: f32, position: u32) -> Self {
        // `max` turns NaN into -inf, and adding 0.0 turns -0.0 into 0.0.
        let bits = (score.max(f32::NEG_INFINITY) + 0.0).to_bits();
        let rank = if bits & Self::SIGN == 0 { bits | Self::SIGN } else { !bits };
        Self(u64::from(rank) << 32 | u64::from(!position))
    }

    #[inline]
    pub fn score(self) -> f32 {
        let rank = (self.0 >> 32) as u32;
        f32::from_bits(if rank & Self::SIGN == 0 { !rank } else { rank & !Self::SIGN })
    }

    #[inline]
    pub fn position(self) -> u32 {
        !(self.0 as u32)
    }
}

/// Keeps the `k` best candidates, in ascending position.
pub(crate) fn keep_best(candidates: &mut Vec<Candidate>, k: usize) {
    if candidates.len() > k {
        candidates.select_nth_unstable_by(k, |a, b| b.cmp(a));
        candidates.truncate(k);
    }
    candidates.sort_unstable_by_key(|candidate| candidate.position());
}

pub(super) fn list_visible(scratch: &mut Scratch, indices: View<'_>, counts: View<'_>) -> Result<()> {
    let tokens = indices.dim(0);
    let topk = indices.dim(1);
    Device::Host.output("indices", indices, DType::I32, &[tokens, topk])?;
    Device::Host.input("counts", counts, DType::I32, &[tokens])?;
    let row = grow(&mut scratch.ints, topk)?;
    for token in 0..tokens {
        let count = counts.int(token);
        row.iter_mut().zip(0..).for_each(|(entry, x)| *entry = if x < count { x } else { -1 });
        indices.store_ints(&[token], row);
    }
    Ok(())
}

pub(super) fn gate_lengths(gated: View<'_>, lengths: View<'_>, first: View<'_>) -> Result<()> {
    let tokens = lengths.dim(0);
    Device::Host.input("lengths", lengths, DType::I32, &[tokens])?;
    Device::Host.input("first", first, DType::I32, &[tokens, 1])?;
    Device::Host.output("gated", gated, DType::I32, &[tokens])?;
    let first = first.remove_axis(1)?;
    for token in 0..tokens {
        let length = if first.int(token) < 0 { 0 } else { lengths.int(token) };
        gated.insert_axis(1).store_ints(&[token], &[length]);
    }
    Ok(())
}

/// A divisor for positions. 32-bit division is several times faster, and no position reaches the limit.
fn divisor(value: usize) -> u32 {
    u32::try_from(value).unwrap_or(u32::MAX)
}

pub(super) fn remap(scratch: &mut Scratch, local: View<'_>, positions: View<'_>, shard: Shard) -> Result<()> {
    let shape @ [tokens, topk] = [positions.dim(0), positions.dim(1)];
    Device::Host.input("positions", positions, DType::I32, &shape)?;
    Device::Host.output("local", local, DType::I32, &shape)?;
    if shard.count == 1 {
        // As in vllm-ascend, a lone shard's rows stay as they are, holes included.
        local.copy_from(&positions);
        return Ok(());
    }
    let count = divisor(shard.count);
    let interleave = divisor(shard.interleave);
    let row = grow(&mut scratch.ints, topk)?;
    for token in 0..tokens {
        positions.load_ints(&[token], row);
        let mut kept = 0;
        // Without a branch, since the owner of a selected key cannot be predicted.
        for i in 0..topk {
            let x = row[i];
            let run = x as u32 / interleave;
            let offset = x as u32 % interleave;
            row[kept] = (run / count * interleave + offset) as i32;
            kept += usize::from((x >= 0) & ((run % count) as usize == shard.index));
        }
        row[kept..].fill(-1);
        local.store_ints(&[token], row);
    }
    Ok(())
}

pub(super) fn candidates(scratch: &mut Scratch, op: &MergeCandidates<'_>) -> Result<()> {
    let shards = op.candidates.dim(0);
    let topk = op.candidates.dim(2);
    let interleave = divisor(op.interleave);
    let row = grow(&mut scratch.ints, topk)?;
    let scores = grow(&mut scratch.floats, topk)?;
    let joined = &mut scratch.candidates;
    grow(joined, shards * topk)?;
    for token in 0..op.candidates.dim(1) {
        joined.clear();
        for shard in 0..shards {
            op.candidates.load_ints(&[shard, token], row);
            op.scores.load_row(&[shard, token], bytemuck::cast_slice_mut(scores));
            for (&y, &score) in row.iter().zip(&*scores).filter(|(y, _)| **y >= 0) {
                let run = u128::from(y as u32 / interleave);
                let offset = u128::from(y as u32 % interleave);
                let x = (run * shards as u128 + shard as u128) * u128::from(interleave) + offset;
                let fits = x <= i32::MAX as u128;
                ensure!(fits, "candidates", "local position {y} of shard {shard} is past int32");
                joined.push(Candidate::new(score, x as u32));
            }
        }
        keep_best(joined, topk);
        row.fill(-1);
        row.iter_mut().zip(&*joined).for_each(|(entry, best)| *entry = best.position() as i32);
        op.indices.store_ints(&[token], row);
    }
    Ok(())
}

pub(super) fn partials(scratch: &mut Scratch, op: &MergePartials<'_>) -> Result<()> {
    let [shards, tokens, heads, width] = std::array::from_fn(|axis| op.parts.dim(axis));
    let (part_lse, rows) = grow(&mut scratch.floats, shards + 2 * width)?.split_at_mut(shards);
    let (part, sum) = rows.split_at_mut(width);
    let lse_by_shard = op.part_lse.swap_axes(0, 2);
    let lse = op.lse.map(|lse| lse.insert_axis(2));
    for (token, head) in (0..tokens).flat_map(|token| (0..heads).map(move |head| (token, head))) {
        lse_by_shard.load_row(&[head, token], bytemuck::cast_slice_mut(part_lse));
        // NaN counts as filled, so that a request with a NaN shows it as it would on one device.
        let filled =
            || part_lse.iter().enumerate().filter(|&(_, &lse)| !(lse <= -1e38 || lse == f32::INFINITY));
        let peak = filled().fold(f32::NEG_INFINITY, |peak, (_, &lse)| peak.max(lse));
        let total: f32 = filled().map(|(_, lse)| (lse - peak).exp()).sum();
        sum.fill(0.0);
        // A part without weight holds NaN, which stands only if no part has any.
        for (shard, lse) in filled().filter(|&(_, &lse)| lse != WEIGHTLESS || peak <= WEIGHTLESS) {
            let weight = (lse - peak).exp() / total;
            op.parts.load_floats(&[shard, token, head], part, &mut scratch.bytes);
            sum.iter_mut().zip(&*part).for_each(|(sum, value)| *sum += weight * value);
        }
        op.out.store_floats(&[token, head], sum, &mut scratch.bytes);
        lse.inspect(|lse| lse.store_row(&[token, head], &(peak + total.ln()).to_ne_bytes()));
    }
    Ok(())
}
