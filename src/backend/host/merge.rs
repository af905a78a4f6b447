//! The glue between shards: the order of candidates, index remapping, and both merges.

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

/// Writes `valid` to the front of row `token`, and -1 after it.
fn store_padded(indices: View<'_>, token: usize, valid: &mut Vec<i32>) {
    valid.resize(indices.dim(1), -1);
    indices.store_ints(&[token], valid);
    valid.clear();
}

pub fn list_visible(indices: View<'_>, counts: View<'_>) -> Result<()> {
    let (tokens, topk) = (indices.dim(0), indices.dim(1));
    Device::Host.output("indices", indices, DType::I32, &[tokens, topk])?;
    Device::Host.input("counts", counts, DType::I32, &[tokens])?;
    let mut row = Vec::with_capacity(topk);
    for token in 0..tokens {
        row.extend((0..counts.int(token)).take(topk));
        store_padded(indices, token, &mut row);
    }
    Ok(())
}

pub fn remap(local: View<'_>, positions: View<'_>, shard: Shard) -> Result<()> {
    let shape @ [tokens, topk] = [positions.dim(0), positions.dim(1)];
    Device::Host.input("positions", positions, DType::I32, &shape)?;
    Device::Host.output("local", local, DType::I32, &shape)?;
    let Shard { index, count, interleave } = shard;
    if count == 1 {
        // As in vllm-ascend, a lone shard's rows stay as they are, holes included.
        local.copy_from(&positions);
        return Ok(());
    }
    let (mut row, mut kept) = (vec![0; topk], Vec::with_capacity(topk));
    for token in 0..tokens {
        positions.load_ints(&[token], &mut row);
        let owned =
            row.iter().filter_map(|&x| usize::try_from(x).ok()).filter(|x| x / interleave % count == index);
        kept.extend(owned.map(|x| (x / interleave / count * interleave + x % interleave) as i32));
        store_padded(local, token, &mut kept);
    }
    Ok(())
}

pub fn candidates(op: &MergeCandidates<'_>) -> Result<()> {
    let (shards, topk, interleave) = (op.candidates.dim(0), op.candidates.dim(2), op.interleave as u128);
    let (mut locals, mut scores) = (vec![0; topk], vec![0.0f32; topk]);
    let (mut pool, mut row) = (Vec::with_capacity(shards * topk), Vec::with_capacity(topk));
    for token in 0..op.candidates.dim(1) {
        for shard in 0..shards {
            op.candidates.load_ints(&[shard, token], &mut locals);
            op.scores.load_row(&[shard, token], bytemuck::cast_slice_mut(&mut scores));
            for (&y, &score) in locals.iter().zip(&scores).filter(|(y, _)| **y >= 0) {
                let (run, offset) = (y as usize / op.interleave, y as usize % op.interleave);
                let x = (run as u128 * shards as u128 + shard as u128) * interleave + offset as u128;
                ensure!(
                    x <= i32::MAX as u128,
                    "candidates",
                    "local position {y} of shard {shard} is past int32"
                );
                pool.push(Candidate::new(score, x as u32));
            }
        }
        keep_best(&mut pool, topk);
        row.extend(pool.drain(..).map(|candidate| candidate.position() as i32));
        store_padded(op.indices, token, &mut row);
    }
    Ok(())
}

pub fn partials(op: &MergePartials<'_>) {
    let [shards, tokens, heads, width] = std::array::from_fn(|axis| op.parts.dim(axis));
    let (mut part_lse, mut lse) = (vec![0.0f32; shards], vec![0.0f32; heads]);
    let (mut part, mut sum, mut bytes) = (vec![0.0; width], vec![0.0; width], Vec::new());
    let lse_by_shard = op.part_lse.swap_axes(0, 2);
    for token in 0..tokens {
        for (head, lse) in lse.iter_mut().enumerate() {
            lse_by_shard.load_row(&[head, token], bytemuck::cast_slice_mut(&mut part_lse));
            // NaN counts as filled, so that a request with a NaN shows it as it would on one device.
            let filled =
                || part_lse.iter().enumerate().filter(|&(_, &lse)| !(lse <= -1e38 || lse == f32::INFINITY));
            let peak = filled().fold(f32::NEG_INFINITY, |peak, (_, &lse)| peak.max(lse));
            let total: f32 = filled().map(|(_, lse)| (lse - peak).exp()).sum();
            sum.fill(0.0);
            for (shard, lse) in filled() {
                let weight = (lse - peak).exp() / total;
                op.parts.load_floats(&[shard, token, head], &mut part, &mut bytes);
                sum.iter_mut().zip(&part).for_each(|(sum, value)| *sum += weight * value);
            }
            op.out.store_floats(&[token, head], &sum, &mut bytes);
            *lse = peak + total.ln();
        }
        if let Some(target) = op.lse {
            target.store_row(&[token], bytemuck::cast_slice(&lse));
        }
    }
}
