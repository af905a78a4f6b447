//! Estimates index scores with 16-bit integers, and bounds the error, so that only keys near the cut-off need f32.
//!
//! A head `q` is scaled by its norm, and a block's keys `k` by their largest, to a norm of at most `NORM`. Then
//! they are rounded, which moves each of `d` values by at most 1/2 and so each vector by `sqrt(d) / 2`. By
//! Cauchy-Schwarz the integer product is below 2^31, and off by at most `|q| |k| sqrt(d) / NORM` plus terms of
//! second order. `relu` makes no error larger, so a score is off by at most `sum(|w| |q|) max|k| sqrt(d) / NORM`.

// Indexed loops over constant ranges are what reliably unrolls into registers, also in unoptimised builds.
#![allow(clippy::needless_range_loop)]

use bytemuck::{cast_slice, cast_slice_mut};

use super::keys::{Block, SLAB};
use super::simd::Pairs;
use super::tiles::{Arithmetic, INDEX_EXTRA_ROWS, Pass, Tiled, by_width};

/// The norm of a scaled vector. It leaves room for rounding below the largest 16-bit integer.
const NORM: f32 = 32000.0;
/// Norms and weights count as at least the inverse of this, so that the bound covers underflow. Above it,
/// something might overflow, and the bound is infinite.
const RANGE: f32 = (1 << 30) as f32;
/// Adding this rounds to a whole number, and leaves it in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// The integer indexer of one instruction set. Slices of panels are aligned to its vectors.
pub trait Screen: Send + Sync {
    /// Whether keys can have this many values.
    fn takes(&self, depth: usize) -> bool;

    /// Rounds a query's panels into panels of half as many columns.
    /// Returns the most that an estimate can differ from the f32 score, for each unit of the keys' norm.
    fn round_query(&self, rounded: &mut [f32], query: &[f32], heads: usize, depth: usize) -> f32;

    /// Rounds the block's keys in place, and returns their largest norm.
    fn round_keys(&self, block: &mut Block) -> f32;

    /// The estimated scores of the block's first keys.
    fn estimate(&self, pass: &mut Pass<'_>, rounded: &[f32], heads: usize, key_norm: f32, scores: &mut [f32]);
}

/// Two 16-bit integers in each lane of a factor, and one 32-bit integer in each lane of a sum.
struct Rounded;

impl<S: Pairs> Arithmetic<S> for Rounded {
    const VALUES_PER_LANE: usize = 2;

    #[inline(always)]
    fn mul_add(simd: S, a: S::V, b: S::V, sum: S::V) -> S::V {
        simd.mul_add_pairs(a, b, sum)
    }

    #[inline(always)]
    fn relu(simd: S, sum: S::V) -> S::V {
        simd.max(simd.splat(0.0), simd.to_floats(sum))
    }
}

/// The error of an estimate, as a share of `sum(|w| |q|) max|k|`.
fn relative_error(heads: usize, depth: usize) -> f32 {
    // The 1% covers the terms of second order, and the rounding of norms, scales and the bound itself.
    let of_integers = 1.01 * (depth as f32).sqrt() / NORM;
    // The f32 score rounds for each column and head, and the estimate for each head and a few factors.
    let of_floats = (depth + 2 * heads + 32) as f32 * f32::EPSILON;
    of_integers + of_floats
}

/// A norm or a weight's magnitude, as the bound counts it. NaN is infinite.
#[inline(always)]
fn within_range(magnitude: f32) -> f32 {
    if magnitude <= RANGE { magnitude.max(RANGE.recip()) } else { f32::INFINITY }
}

impl<S: Pairs, const R: usize> Screen for Tiled<S, R> {
    fn takes(&self, depth: usize) -> bool {
        depth <= SLAB && depth.is_multiple_of(2 * S::LANES)
    }

    fn round_query(&self, rounded: &mut [f32], query: &[f32], heads: usize, depth: usize) -> f32 {
        let rows = depth + INDEX_EXTRA_ROWS;
        let targets = cast_slice_mut::<_, S::V>(rounded).chunks_mut(2 * (depth / 2 + INDEX_EXTRA_ROWS));
        let panels = cast_slice::<_, S::V>(query).chunks(2 * rows).zip(targets);
        let reach =
            panels.map(|(panel, target)| by_width!(panel.len() > rows, self.round_panel(target, panel)));
        reach.sum::<f32>() * relative_error(heads, depth)
    }

    fn round_keys(&self, block: &mut Block) -> f32 {
        self.0.vectorize(
            #[inline(always)]
            || {
                let norm = self.largest_norm(block);
                let scale = self.0.splat(NORM / norm);
                for key in block.narrow_keys() {
                    let key = cast_slice_mut::<_, S::V>(key);
                    for i in 0..key.len() / 2 {
                        key[i] = self.round_pair(key[2 * i], key[2 * i + 1], scale);
                    }
                }
                norm
            },
        )
    }

    fn estimate(
        &self,
        pass: &mut Pass<'_>,
        rounded: &[f32],
        heads: usize,
        key_norm: f32,
        scores: &mut [f32],
    ) {
        self.score_keys::<Rounded>(pass, rounded, heads, scores);
        let unit = key_norm / NORM;
        scores.iter_mut().for_each(|score| *score *= unit);
    }
}

impl<S: Pairs, const R: usize> Tiled<S, R> {
    #[inline(always)]
    fn round_pair(self, low: S::V, high: S::V, scale: S::V) -> S::V {
        let simd = self.0;
        let rounder = simd.splat(ROUNDER);
        simd.pair(simd.mul_add(low, scale, rounder), simd.mul_add(high, scale, rounder))
    }

    #[inline(always)]
    fn largest_norm(self, block: &mut Block) -> f32 {
        let simd = self.0;
        // As bits, squares keep their order and NaN lies above them all.
        let mut largest = 0;
        for key in block.narrow_keys() {
            let mut squares = [simd.splat(0.0); 2];
            for pair in cast_slice::<_, S::V>(key).as_chunks::<2>().0 {
                for n in 0..2 {
                    squares[n] = simd.mul_add(pair[n], pair[n], squares[n]);
                }
            }
            largest = simd.sum(simd.add(squares[0], squares[1])).to_bits().max(largest);
        }
        within_range(f32::from_bits(largest).sqrt())
    }

    /// Moves each head's unit into its weight. Returns the sum of `|w| |q|` over the heads.
    #[inline(always)]
    fn round_panel<const N: usize>(self, target: &mut [S::V], panel: &[S::V]) -> f32 {
        let simd = self.0;
        let (columns, extra) = panel.as_chunks::<N>().0.split_last_chunk().expect("extra rows");
        let [mut weights, exists] = *extra;
        let mut squares = [simd.splat(0.0); N];
        for column in columns {
            for n in 0..N {
                squares[n] = simd.mul_add(column[n], column[n], squares[n]);
            }
        }

        let mut scales = squares;
        let mut reach = 0.0;
        for (scale, weight) in
            cast_slice_mut::<_, f32>(&mut scales).iter_mut().zip(cast_slice_mut::<_, f32>(&mut weights))
        {
            let norm = within_range(scale.sqrt());
            reach += within_range(weight.abs()) * norm;
            *scale = NORM / norm;
            *weight *= norm / NORM;
        }

        let (pairs, extra) = target.as_chunks_mut::<N>().0.split_last_chunk_mut().expect("extra rows");
        *extra = [weights, exists];
        for (i, pair) in pairs.iter_mut().enumerate() {
            // As in a key, a column is paired with the one a vector further.
            let low = i / S::LANES * 2 * S::LANES + i % S::LANES;
            for n in 0..N {
                pair[n] = self.round_pair(columns[low][n], columns[low + S::LANES][n], scales[n]);
            }
        }
        reach
    }
}
