//! The arithmetic of both kernels on one block of keys, written once for every instruction set.

// Indexed loops over constant ranges are what reliably unrolls into registers, also in unoptimised builds.
#![allow(clippy::needless_range_loop)]

use bytemuck::{cast_slice, cast_slice_mut};

use super::keys::{BLOCK, Block, Location, SLAB, Source};
use super::prefetch::{Lines, Upcoming};
use super::simd::Simd;
use super::tiles::{Exact, MAX_PANEL, MAX_TILE_ROWS, Pass, Tiled, by_width};

/// The rows of a softmax state before its weighted values: the largest logit, and the sum of weights under it.
pub const STATE_EXTRA_ROWS: usize = 2;

/// The rows of a panel's softmax state.
pub fn state_rows(width: usize) -> usize {
    STATE_EXTRA_ROWS + width.next_multiple_of(MAX_TILE_ROWS)
}

/// The kernels of one instruction set. Slices of panels and states are aligned to its vectors.
pub trait Math: Send + Sync {
    /// The heads in a vector. A panel has two vectors, but a query's last may have one.
    fn lanes(&self) -> usize;

    /// Loads the keys at `locations`.
    fn fill(&self, block: &mut Block, source: &Source<'_>, locations: &[Location]);

    /// Lists the cache lines of the keys that will be loaded next.
    fn announce<'a>(
        &self,
        upcoming: &'a mut Upcoming,
        source: &Source<'_>,
        locations: &[Location],
    ) -> Lines<'a>;

    /// The index scores of the block's first keys, for a query with `heads` heads.
    fn score(&self, pass: &mut Pass<'_>, query: &[f32], heads: usize, scores: &mut [f32]);

    /// Attends to the block, and folds the result into a query's `state`, or replaces it if `first`.
    fn attend(&self, pass: &mut Pass<'_>, query: &[f32], width: usize, state: &mut [f32], first: bool);

    /// Folds one panel's state for a block into `state`, with the very operations of [`attend`](Self::attend).
    fn fold(&self, state: &mut [f32], part: &[f32], width: usize);
}

impl<S: Simd, const R: usize> Math for Tiled<S, R> {
    fn lanes(&self) -> usize {
        const { assert!(2 * S::LANES <= MAX_PANEL && MAX_TILE_ROWS.is_multiple_of(R)) };
        S::LANES
    }

    fn fill(&self, block: &mut Block, source: &Source<'_>, locations: &[Location]) {
        block.fill(self.0, source, locations);
    }

    fn announce<'a>(
        &self,
        upcoming: &'a mut Upcoming,
        source: &Source<'_>,
        locations: &[Location],
    ) -> Lines<'a> {
        self.0.vectorize(
            #[inline(always)]
            || upcoming.list(self.0, source, locations),
        )
    }

    fn score(&self, pass: &mut Pass<'_>, query: &[f32], heads: usize, scores: &mut [f32]) {
        self.score_keys::<Exact>(pass, query, heads, scores);
    }

    fn attend(&self, pass: &mut Pass<'_>, query: &[f32], width: usize, state: &mut [f32], first: bool) {
        let panels = query.len().div_ceil(2 * S::LANES * pass.block.depth);
        pass.upcoming.spread_over(panels * BLOCK / R * (pass.block.depth + width));
        let states = cast_slice_mut::<_, S::V>(state).chunks_mut(2 * state_rows(width));
        for (panel, state) in cast_slice::<_, S::V>(query).chunks(2 * pass.block.depth).zip(states) {
            by_width!(panel.len() > pass.block.depth, self.attend_panel(pass, panel, width, state, first));
        }
    }

    fn fold(&self, state: &mut [f32], part: &[f32], width: usize) {
        let (state, part) = (cast_slice_mut::<_, S::V>(state), cast_slice::<_, S::V>(part));
        by_width!(part.len() > state_rows(width), self.fold_panel(state, part));
    }
}

impl<S: Simd, const R: usize> Tiled<S, R> {
    #[inline(always)]
    fn attend_panel<const N: usize>(
        self,
        pass: &mut Pass<'_>,
        panel: &[S::V],
        width: usize,
        state: &mut [S::V],
        first: bool,
    ) {
        let block = &*pass.block;
        let upcoming = &mut pass.upcoming;
        let dots = cast_slice_mut::<_, S::V>(&mut pass.products.0[..BLOCK * MAX_PANEL]).as_chunks_mut().0;
        self.dot::<Exact, N>(dots, panel.as_chunks().0, block, block.count, upcoming);
        let weights = &mut dots[..block.count];
        let softmax = self.exponentiate(weights);

        let (head, values) = state.as_chunks_mut::<N>().0.split_at_mut(STATE_EXTRA_ROWS);
        if first {
            head.copy_from_slice(&softmax);
        }
        let shares = if first { None } else { Some(self.join(head, &softmax)) };
        for (index, tile) in values.as_chunks_mut::<R>().0[..width.div_ceil(R)].iter_mut().enumerate() {
            let mut sums = [[self.0.splat(0.0); N]; R];
            self.accumulate::<Exact, N, 1, SLAB>(&mut sums, block.at(0, index * R), weights, upcoming);
            if let Some(shares) = &shares {
                for r in 0..R {
                    sums[r] = self.blend(tile[r], sums[r], shares);
                }
            }
            *tile = sums;
        }
    }

    #[inline(always)]
    fn fold_panel<const N: usize>(self, state: &mut [S::V], part: &[S::V]) {
        let (head, values) = state.as_chunks_mut::<N>().0.split_at_mut(STATE_EXTRA_ROWS);
        let (part_head, part_values) = part.as_chunks::<N>().0.split_at(STATE_EXTRA_ROWS);
        let shares = self.join(head, part_head);
        for (old, &new) in values.iter_mut().zip(part_values) {
            *old = self.blend(*old, new, &shares);
        }
    }

    /// Turns logits into weights relative to the largest. Returns that, and their sum.
    #[inline(always)]
    fn exponentiate<const N: usize>(self, logits: &mut [[S::V; N]]) -> [[S::V; N]; 2] {
        let simd = self.0;
        // A finite start, so that logits of -inf get weight 0.
        let mut peak = [simd.splat(f32::MIN); N];
        let mut total = [simd.splat(0.0); N];
        for key in logits.iter() {
            for n in 0..N {
                peak[n] = simd.max(peak[n], key[n]);
            }
        }
        for key in logits {
            for n in 0..N {
                key[n] = simd.exp(simd.sub(key[n], peak[n]));
                total[n] = simd.add(total[n], key[n]);
            }
        }
        [peak, total]
    }

    /// Joins a `new` peak and total to the `old` ones. Returns the factors on the old and the new values.
    #[inline(always)]
    fn join<const N: usize>(self, old: &mut [[S::V; N]], new: &[[S::V; N]]) -> [[S::V; N]; 2] {
        let simd = self.0;
        let mut shares = [old[0], new[0]];
        for n in 0..N {
            old[0][n] = simd.max(old[0][n], new[0][n]);
            for share in &mut shares {
                share[n] = simd.exp(simd.sub(share[n], old[0][n]));
            }
        }
        old[1] = self.blend(old[1], new[1], &shares);
        shares
    }

    #[inline(always)]
    fn blend<const N: usize>(self, old: [S::V; N], mut new: [S::V; N], shares: &[[S::V; N]; 2]) -> [S::V; N] {
        for n in 0..N {
            new[n] = self.0.mul_add(new[n], shares[1][n], self.0.mul(old[n], shares[0][n]));
        }
        new
    }
}
