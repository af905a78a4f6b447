//! Replaces the estimates that could decide a selection by f32 scores.
//!
//! If every estimate is within `e` of its score, so is the K-th best estimate `t` of the K-th best score. A key
//! whose estimate is above `t + 2e` is then above that score by both measures, and one under `t - 2e` below it.
//! So once the keys between are rescored, the best K are those of the f32 scores, ties included.

use super::Indexer;
use crate::backend::cpu::keys::BLOCK;
use crate::backend::cpu::scratch::Worker;
use crate::backend::cpu::topk::each_unless;

/// The most keys that are fetched in one run. Its first block is not prefetched.
pub const RUN: usize = 64 * BLOCK;

impl Indexer<'_> {
    /// `scores` holds a query's estimates for the keys of `row`, each off by at most `error`.
    /// Returns how many it replaced.
    pub(super) fn rescore(
        &self,
        worker: &mut Worker,
        row: usize,
        query: &[f32],
        error: f32,
        scores: &mut [f32],
    ) -> usize {
        let Some(cut_off) = worker.best.of(scores, self.sizes.topk).iter().min() else { return 0 };
        let lowest = cut_off.score() - 2.0 * error;
        // The scores that the caller gets must be f32's too.
        let highest = if self.sizes.with_scores { f32::INFINITY } else { cut_off.score() + 2.0 * error };

        // An infinite error, or a NaN, settles nothing.
        let settled = |score| (score < lowest) | (score > highest);
        let mut rescored = 0;
        worker.positions.clear();
        for start in (0..scores.len()).step_by(RUN / 2) {
            let end = scores.len().min(start + RUN / 2);
            each_unless(&scores[start..end], settled, |place| worker.positions.push((start + place) as u32));
            if worker.positions.len() > RUN / 2 || end == scores.len() {
                self.score_positions(worker, row, query, scores);
                rescored += worker.positions.len();
                worker.positions.clear();
            }
        }
        rescored
    }

    fn score_positions(&self, worker: &mut Worker, row: usize, query: &[f32], scores: &mut [f32]) {
        let positions = &worker.positions;
        worker.locations.clear();
        worker.locations.extend(positions.iter().map(|&x| self.table.location(row, x)));
        worker.reader.run(self.math, &self.source, &worker.locations, |pass, block| {
            let exact = &mut [0.0; BLOCK][..pass.block.count];
            self.math.score(pass, query, self.sizes.panels.heads, exact);
            exact.iter().zip(&positions[block * BLOCK..]).for_each(|(&score, &x)| scores[x as usize] = score);
        });
    }
}
