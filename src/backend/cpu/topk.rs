//! The best K of a query's scores, in ascending position, in memory proportional to K.

use crate::backend::host::{Candidate, grow};
use crate::error::Result;

/// How many of the best K a sample should hold. More cost time, and fewer give a looser guess.
const SAMPLED_BEST: usize = 48;
/// The rank in the sample that is very likely below the true cut-off: 3.5 standard deviations more.
const SAFE_RANK: usize = 72;
/// The scores that are filtered between two checks for room.
const RUN: usize = 1024;

#[derive(Default)]
pub struct Best {
    kept: Vec<Candidate>,
    ranked: Vec<Candidate>,
}

impl Best {
    pub fn prepare(&mut self, k: usize) -> Result<()> {
        grow(&mut self.kept, 2 * k + RUN)?;
        grow(&mut self.ranked, 2 * k + RUN).map(drop)
    }

    pub fn of(&mut self, scores: &[f32], k: usize) -> &[Candidate] {
        let guess = self.guess_floor(scores, k);
        let mut count = self.collect(scores, k, guess);
        if count < k.min(scores.len()) {
            count = self.collect(scores, k, Candidate::default());
        }
        &self.kept[..count]
    }

    /// A candidate that somewhat more than `k` others beat, going by a sample. It spares ranking all the rest.
    fn guess_floor(&mut self, scores: &[f32], k: usize) -> Candidate {
        let step = k / SAMPLED_BEST;
        if step < 4 || scores.len() < 2 * k {
            return Candidate::default();
        }
        let sample = scores.iter().step_by(step).zip((0..).step_by(step));
        let mut count = 0;
        for (&score, position) in sample {
            self.ranked[count] = Candidate::new(score, position);
            count += 1;
            if count == self.ranked.len() {
                nth_best(&mut self.ranked, SAFE_RANK);
                count = SAFE_RANK;
            }
        }
        nth_best(&mut self.ranked[..count], SAFE_RANK)
    }

    /// Keeps the best `k` of the candidates from `floor` up, and counts them.
    fn collect(&mut self, scores: &[f32], k: usize, mut floor: Candidate) -> usize {
        let mut count = 0;
        for (run, start) in scores.chunks(RUN).zip((0..).step_by(RUN)) {
            let lowest = floor.score();
            each_unless(
                run,
                |score| score < lowest,
                |place| {
                    let candidate = Candidate::new(run[place], start + place as u32);
                    self.kept[count] = candidate;
                    count += usize::from(candidate >= floor);
                },
            );
            if count > 2 * k {
                floor = self.cut(count, k);
                count = k;
            }
        }
        if count > k {
            self.cut(count, k);
        }
        count.min(k)
    }

    /// Cuts the first `count` down to the best `k`, in their order, and returns the worst of those.
    fn cut(&mut self, count: usize, k: usize) -> Candidate {
        self.ranked[..count].copy_from_slice(&self.kept[..count]);
        let floor = nth_best(&mut self.ranked[..count], k);
        let mut kept = 0;
        for i in 0..count {
            let candidate = self.kept[i];
            self.kept[kept] = candidate;
            kept += usize::from(candidate >= floor);
        }
        floor
    }
}

/// Visits the places of the scores that are not ruled out, in order. It is fast when most are.
#[inline]
pub fn each_unless(scores: &[f32], ruled_out: impl Fn(f32) -> bool, mut visit: impl FnMut(usize)) {
    // Multiplying by this gathers the lowest bit of each of eight bytes in the highest byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    for (group, start) in scores.chunks(64).zip((0..).step_by(64)) {
        // Flags first and a mask from them, because compilers vectorise that.
        let mut flags = [0; 64];
        flags.iter_mut().zip(group).for_each(|(flag, &score)| *flag = u8::from(!ruled_out(score)));
        let mut mask = 0;
        for (i, &eight) in flags.as_chunks().0.iter().enumerate() {
            mask |= u64::from_le_bytes(eight).wrapping_mul(GATHER) >> 56 << (8 * i);
        }
        while mask != 0 {
            visit(start + mask.trailing_zeros() as usize);
            mask &= mask - 1;
        }
    }
}

/// Moves the best `n` to the front, and returns the worst of them.
fn nth_best(candidates: &mut [Candidate], n: usize) -> Candidate {
    *candidates.select_nth_unstable_by(n - 1, |a, b| b.cmp(a)).1
}
