//! The arithmetic of both kernels on one block of keys, written once for every instruction set.
//!
//! Lanes are heads. Queries are transposed once into *panels* `[column][head]` of one or two vectors, and keys
//! are broadcast value by value, so they are never transposed. Every dot product is thus one chain of
//! multiply-adds in column order, in a lane of its own: its bits cannot depend on the tile or block around it.

// Indexed loops over constant ranges are what reliably unrolls into registers, also in unoptimised builds.
#![allow(clippy::needless_range_loop)]

use bytemuck::{cast_slice, cast_slice_mut};

use super::keys::{BLOCK, Block, SLAB, Slot, Source};
use super::prefetch::{Lines, Upcoming};
use super::scratch::Floats;
use super::simd::Simd;
use crate::error::Result;

/// The heads in the widest panel of any level.
const MAX_PANEL: usize = 32;
/// A multiple of every tile's height.
const MAX_TILE_ROWS: usize = 12;
/// The steps of a product between two prefetches.
const UNROLL: usize = 4;

/// The rows of an indexer panel after its `depth` columns: each head's weight, and all bits set if it exists.
pub const INDEX_EXTRA_ROWS: usize = 2;
/// The rows of a softmax state before its weighted values: the largest logit, and the sum of weights under it.
pub const STATE_EXTRA_ROWS: usize = 2;

/// The rows of a panel's softmax state.
pub fn state_rows(width: usize) -> usize {
    STATE_EXTRA_ROWS + width.next_multiple_of(MAX_TILE_ROWS)
}

/// One panel's dot products with one block, and each key's running score.
#[derive(Default)]
pub struct Products(Floats);

impl Products {
    pub fn prepare(&mut self) -> Result<()> {
        self.0.grow(2 * BLOCK * MAX_PANEL)
    }
}

/// One block's pass through the arithmetic.
pub struct Pass<'a> {
    pub block: &'a Block,
    pub products: &'a mut Products,
    pub upcoming: Lines<'a>,
}

/// The kernels of one instruction set. Slices of panels and states are aligned to its vectors.
pub trait Math: Send + Sync {
    /// The heads in a vector. A panel has two vectors, but a query's last may have one.
    fn lanes(&self) -> usize;

    /// Loads the keys at `slots`.
    fn fill(&self, block: &mut Block, source: &Source<'_>, slots: &[Slot]);

    /// Lists the cache lines of the keys that will be loaded next.
    fn announce<'a>(&self, upcoming: &'a mut Upcoming, source: &Source<'_>, slots: &[Slot]) -> Lines<'a>;

    /// The index scores of the block's first keys, for a query with `heads` heads.
    fn score(&self, pass: &mut Pass<'_>, query: &[f32], heads: usize, scores: &mut [f32]);

    /// Attends to the block, and folds the result into a query's `state`, or replaces it if `first`.
    fn attend(&self, pass: &mut Pass<'_>, query: &[f32], width: usize, state: &mut [f32], first: bool);

    /// Folds one panel's state for a block into `state`, with the very operations of [`attend`](Self::attend).
    fn fold(&self, state: &mut [f32], part: &[f32], width: usize);
}

/// The kernels with tiles of `R` rows by two vectors. They take `2 * R + 3` vectors' worth of registers.
#[derive(Clone, Copy)]
pub struct Tiled<S, const R: usize>(pub S);

/// Calls a method for panels of two vectors or of one.
macro_rules! by_width {
    ($two:expr, $self:ident.$method:ident($($argument:expr),*)) => {
        if $two {
            $self.0.vectorize(#[inline(always)] || $self.$method::<2>($($argument),*))
        } else {
            $self.0.vectorize(#[inline(always)] || $self.$method::<1>($($argument),*))
        }
    };
}

impl<S: Simd, const R: usize> Math for Tiled<S, R> {
    fn lanes(&self) -> usize {
        const { assert!(2 * S::LANES <= MAX_PANEL && MAX_TILE_ROWS.is_multiple_of(R)) };
        S::LANES
    }

    fn fill(&self, block: &mut Block, source: &Source<'_>, slots: &[Slot]) {
        block.fill(self.0, source, slots);
    }

    fn announce<'a>(&self, upcoming: &'a mut Upcoming, source: &Source<'_>, slots: &[Slot]) -> Lines<'a> {
        self.0.vectorize(
            #[inline(always)]
            || upcoming.list(self.0, source, slots),
        )
    }

    fn score(&self, pass: &mut Pass<'_>, query: &[f32], heads: usize, scores: &mut [f32]) {
        let rows = pass.block.depth + INDEX_EXTRA_ROWS;
        pass.upcoming.spread_over(heads.div_ceil(2 * S::LANES) * BLOCK / R * pass.block.depth);
        for (index, panel) in cast_slice::<_, S::V>(query).chunks(2 * rows).enumerate() {
            let left = heads - index * 2 * S::LANES;
            by_width!(panel.len() > rows, self.score_panel(pass, panel, index == 0, left, scores));
        }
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
    /// `sums[r] += a[r * ROW + k * STEP] * b[k]` for each `k` in order. Nearly all the time is spent here.
    #[inline(always)]
    fn accumulate<const N: usize, const ROW: usize, const STEP: usize>(
        self,
        sums: &mut [[S::V; N]; R],
        mut a: &[f32],
        b: &[[S::V; N]],
        upcoming: &mut Lines<'_>,
    ) {
        let (groups, rest) = b.as_chunks::<UNROLL>();
        let mut lines = upcoming.due(b.len(), groups.len()).iter();
        for group in groups {
            if let Some(&line) = lines.next() {
                self.0.prefetch(line);
            }
            let window = &a[..(UNROLL * STEP).max((R - 1) * ROW + (UNROLL - 1) * STEP + 1)];
            self.step::<N, ROW>(sums, window, group[0]);
            self.step::<N, ROW>(sums, &window[STEP..], group[1]);
            self.step::<N, ROW>(sums, &window[2 * STEP..], group[2]);
            self.step::<N, ROW>(sums, &window[3 * STEP..], group[3]);
            a = &a[UNROLL * STEP..];
        }
        for (k, &b) in rest.iter().enumerate() {
            self.step::<N, ROW>(sums, &a[k * STEP..][..(R - 1) * ROW + 1], b);
        }
    }

    #[inline(always)]
    fn step<const N: usize, const ROW: usize>(self, sums: &mut [[S::V; N]; R], a: &[f32], b: [S::V; N]) {
        for r in 0..R {
            let a = self.0.splat(a[r * ROW]);
            for n in 0..N {
                sums[r][n] = self.0.mul_add(a, b[n], sums[r][n]);
            }
        }
    }

    /// `dots[key] = key . panel` for the first `count` keys, a slab at a time.
    #[inline(always)]
    fn dot<const N: usize>(
        self,
        dots: &mut [[S::V; N]],
        panel: &[[S::V; N]],
        block: &Block,
        count: usize,
        upcoming: &mut Lines<'_>,
    ) {
        let tiles = &mut dots.as_chunks_mut::<R>().0[..count.div_ceil(R)];
        for (slab, columns) in panel.chunks(SLAB).enumerate() {
            for (index, tile) in tiles.iter_mut().enumerate() {
                let mut sums = [[self.0.splat(0.0); N]; R];
                if slab > 0 {
                    sums = *tile;
                }
                self.accumulate::<N, SLAB, 1>(&mut sums, block.at(index * R, slab * SLAB), columns, upcoming);
                *tile = sums;
            }
        }
    }

    /// Adds one panel's heads to the scores. `heads` counts its own and those of the panels after it.
    #[inline(always)]
    fn score_panel<const N: usize>(
        self,
        pass: &mut Pass<'_>,
        panel: &[S::V],
        first: bool,
        heads: usize,
        scores: &mut [f32],
    ) {
        let (simd, zero) = (self.0, self.0.splat(0.0));
        let (running, dots) =
            cast_slice_mut::<_, S::V>(&mut pass.products.0[..2 * BLOCK * MAX_PANEL]).split_at_mut(BLOCK);
        let (dots, (columns, extra)) =
            (dots.as_chunks_mut().0, panel.as_chunks::<N>().0.split_at(pass.block.depth));
        let (weights, exists) = (extra[0], extra[1]);
        self.dot(dots, columns, pass.block, scores.len(), &mut pass.upcoming);
        for ((score, running), dots) in scores.iter_mut().zip(running).zip(dots) {
            let mut sum = if first { zero } else { *running };
            for n in 0..N {
                let mut active = simd.max(zero, dots[n]);
                if heads < N * S::LANES {
                    // A zero weight alone would turn an infinite key into NaN.
                    active = simd.and(active, exists[n]);
                }
                sum = simd.mul_add(active, weights[n], sum);
            }
            if heads > N * S::LANES {
                *running = sum;
            } else {
                *score = simd.sum(sum);
            }
        }
    }

    #[inline(always)]
    fn attend_panel<const N: usize>(
        self,
        pass: &mut Pass<'_>,
        panel: &[S::V],
        width: usize,
        state: &mut [S::V],
        first: bool,
    ) {
        let (block, upcoming) = (pass.block, &mut pass.upcoming);
        let dots = cast_slice_mut::<_, S::V>(&mut pass.products.0[..BLOCK * MAX_PANEL]).as_chunks_mut().0;
        self.dot::<N>(dots, panel.as_chunks().0, block, block.count, upcoming);
        let weights = &mut dots[..block.count];
        let softmax = self.exponentiate(weights);

        let (head, values) = state.as_chunks_mut::<N>().0.split_at_mut(STATE_EXTRA_ROWS);
        if first {
            head.copy_from_slice(&softmax);
        }
        let shares = if first { None } else { Some(self.join(head, &softmax)) };
        for (index, tile) in values.as_chunks_mut::<R>().0[..width.div_ceil(R)].iter_mut().enumerate() {
            let mut sums = [[self.0.splat(0.0); N]; R];
            self.accumulate::<N, 1, SLAB>(&mut sums, block.at(0, index * R), weights, upcoming);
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
        let (mut peak, mut total) = ([simd.splat(f32::MIN); N], [simd.splat(0.0); N]);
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
