//! Products of a block of keys with a query, in tiles that fill the registers.
//!
//! Lanes are heads. Queries are transposed once into *panels* `[column][head]` of one or two vectors, and keys
//! are broadcast value by value, so they are never transposed. Every dot product is thus one chain of
//! multiply-adds in column order, in a lane of its own: its bits cannot depend on the tile or block around it.

// Indexed loops over constant ranges are what reliably unrolls into registers, also in unoptimised builds.
#![allow(clippy::needless_range_loop)]

use bytemuck::{cast_slice, cast_slice_mut};

use super::floats::Floats;
use super::keys::{BLOCK, Block, SLAB};
use super::prefetch::Lines;
use super::simd::Simd;
use crate::error::Result;

/// The heads in the widest panel of any level.
pub const MAX_PANEL: usize = 32;
/// A multiple of every tile's height.
pub const MAX_TILE_ROWS: usize = 12;
/// The steps of a product between two prefetches.
const UNROLL: usize = 4;

/// The rows of an indexer panel after its `depth` columns: each head's weight, and all bits set if it exists.
pub const INDEX_EXTRA_ROWS: usize = 2;

/// One panel's dot products with one block, and each key's running score.
#[derive(Default)]
pub struct Products(pub Floats);

impl Products {
    pub fn prepare(&mut self) -> Result<()> {
        self.0.grow(2 * BLOCK * MAX_PANEL)
    }
}

/// One block's pass through the arithmetic.
pub struct Pass<'a> {
    pub block: &'a mut Block,
    pub products: &'a mut Products,
    pub upcoming: Lines<'a>,
}

/// What the lanes of a product hold. In each kind, all bits clear is zero.
pub trait Arithmetic<S: Simd> {
    const VALUES_PER_LANE: usize;

    /// `a * b + sum`.
    fn mul_add(simd: S, a: S::V, b: S::V, sum: S::V) -> S::V;

    /// The positive part of a sum, as floats.
    fn relu(simd: S, sum: S::V) -> S::V;
}

/// One f32 in each lane. This defines the results.
pub struct Exact;

impl<S: Simd> Arithmetic<S> for Exact {
    const VALUES_PER_LANE: usize = 1;

    #[inline(always)]
    fn mul_add(simd: S, a: S::V, b: S::V, sum: S::V) -> S::V {
        simd.mul_add(a, b, sum)
    }

    #[inline(always)]
    fn relu(simd: S, sum: S::V) -> S::V {
        simd.max(simd.splat(0.0), sum)
    }
}

/// The kernels with tiles of `R` rows by two vectors. They take `2 * R + 3` vectors' worth of registers.
#[derive(Clone, Copy)]
pub struct Tiled<S, const R: usize>(pub S);

/// Calls a method for panels of two vectors or of one.
macro_rules! by_width {
    ($two:expr, $self:ident.$method:ident$(::<$arithmetic:ty>)?($($argument:expr),*)) => {
        if $two {
            $self.0.vectorize(#[inline(always)] || $self.$method::<$($arithmetic,)? 2>($($argument),*))
        } else {
            $self.0.vectorize(#[inline(always)] || $self.$method::<$($arithmetic,)? 1>($($argument),*))
        }
    };
}
pub(super) use by_width;

impl<S: Simd, const R: usize> Tiled<S, R> {
    /// The index scores of the block's first keys, for a query with `heads` heads.
    pub fn score_keys<A: Arithmetic<S>>(
        self,
        pass: &mut Pass<'_>,
        query: &[f32],
        heads: usize,
        scores: &mut [f32],
    ) {
        let steps = pass.block.depth / A::VALUES_PER_LANE;
        let rows = steps + INDEX_EXTRA_ROWS;
        pass.upcoming.spread_over(heads.div_ceil(2 * S::LANES) * BLOCK / R * steps);
        for (index, panel) in cast_slice::<_, S::V>(query).chunks(2 * rows).enumerate() {
            let left = heads - index * 2 * S::LANES;
            by_width!(panel.len() > rows, self.score_panel::<A>(pass, panel, index == 0, left, scores));
        }
    }

    /// `sums[r] += a[r * ROW + k * STEP] * b[k]` for each `k` in order. Nearly all the time is spent here.
    #[inline(always)]
    pub fn accumulate<A: Arithmetic<S>, const N: usize, const ROW: usize, const STEP: usize>(
        self,
        sums: &mut [[S::V; N]; R],
        mut a: &[f32],
        b: &[[S::V; N]],
        upcoming: &mut Lines<'_>,
    ) {
        let (groups, rest) = b.as_chunks::<UNROLL>();
        let mut lines = upcoming.due(b.len()).iter();
        for group in groups {
            if let Some(&line) = lines.next() {
                self.0.prefetch(line);
            }
            let window = &a[..(UNROLL * STEP).max((R - 1) * ROW + (UNROLL - 1) * STEP + 1)];
            self.step::<A, N, ROW>(sums, window, group[0]);
            self.step::<A, N, ROW>(sums, &window[STEP..], group[1]);
            self.step::<A, N, ROW>(sums, &window[2 * STEP..], group[2]);
            self.step::<A, N, ROW>(sums, &window[3 * STEP..], group[3]);
            a = &a[UNROLL * STEP..];
        }
        // Wide vectors and few heads leave more lines than steps.
        for &line in lines {
            self.0.prefetch(line);
        }
        for (k, &b) in rest.iter().enumerate() {
            self.step::<A, N, ROW>(sums, &a[k * STEP..][..(R - 1) * ROW + 1], b);
        }
    }

    #[inline(always)]
    fn step<A: Arithmetic<S>, const N: usize, const ROW: usize>(
        self,
        sums: &mut [[S::V; N]; R],
        a: &[f32],
        b: [S::V; N],
    ) {
        for r in 0..R {
            let a = self.0.splat(a[r * ROW]);
            for n in 0..N {
                sums[r][n] = A::mul_add(self.0, a, b[n], sums[r][n]);
            }
        }
    }

    /// `dots[key] = key . panel` for the first `count` keys, a slab at a time.
    #[inline(always)]
    pub fn dot<A: Arithmetic<S>, const N: usize>(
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
                self.accumulate::<A, N, SLAB, 1>(
                    &mut sums,
                    block.at(index * R, slab * SLAB),
                    columns,
                    upcoming,
                );
                *tile = sums;
            }
        }
    }

    /// Adds one panel's heads to the scores. `heads` counts its own and those of the panels after it.
    #[inline(always)]
    fn score_panel<A: Arithmetic<S>, const N: usize>(
        self,
        pass: &mut Pass<'_>,
        panel: &[S::V],
        first: bool,
        heads: usize,
        scores: &mut [f32],
    ) {
        let simd = self.0;
        let (running, dots) =
            cast_slice_mut::<_, S::V>(&mut pass.products.0[..2 * BLOCK * MAX_PANEL]).split_at_mut(BLOCK);
        let dots = dots.as_chunks_mut().0;
        let (columns, &[weights, exists]) = panel.as_chunks::<N>().0.split_last_chunk().expect("extra rows");
        self.dot::<A, N>(dots, columns, pass.block, scores.len(), &mut pass.upcoming);
        for ((score, running), dots) in scores.iter_mut().zip(running).zip(dots) {
            let mut sum = if first { simd.splat(0.0) } else { *running };
            for n in 0..N {
                let mut active = A::relu(simd, dots[n]);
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
}
