//! Brings the next block's keys into the cache while the arithmetic works on this one.
//!
//! Keys are scattered, so the hardware cannot foresee them, and a burst of requests would stall the core.

use std::ops::Range;

use super::keys::{Location, Source, dense_rows};
use super::simd::Simd;

const CACHE_LINE: usize = 64;
const MEMORY_PAGE: usize = 4096;

/// The addresses of the next block's cache lines.
#[derive(Default)]
pub struct Upcoming(Vec<usize>);

impl Upcoming {
    #[inline(always)]
    pub fn list<S: Simd>(&mut self, simd: S, source: &Source<'_>, locations: &[Location]) -> Lines<'_> {
        let planes = match source {
            Source::Plain(left, right) => [Some(left), right.as_ref()],
            Source::Scaled { values: plane, .. } | Source::Packed { rows: plane, .. } => [Some(plane), None],
        };
        self.0.clear();
        for rows in planes.into_iter().flatten().filter_map(|plane| dense_rows(plane, locations)) {
            let mut adjacent = 0..0usize;
            for row in rows {
                let start = row.as_ptr().addr();
                // A TLB miss stalls even a prefetch. Taken together here, the misses overlap.
                if start / MEMORY_PAGE != adjacent.end.wrapping_sub(row.len()) / MEMORY_PAGE {
                    simd.prefetch(start);
                }
                if start != adjacent.end {
                    self.add(std::mem::replace(&mut adjacent, start..start));
                }
                adjacent.end += row.len();
            }
            self.add(adjacent);
        }
        Lines { addresses: &self.0, per_step: 0 }
    }

    #[inline(always)]
    fn add(&mut self, bytes: Range<usize>) {
        self.0
            .extend((bytes.start / CACHE_LINE..bytes.end.div_ceil(CACHE_LINE)).map(|line| line * CACHE_LINE));
    }
}

/// The lines that have not been asked for yet.
pub struct Lines<'a> {
    addresses: &'a [usize],
    /// In units of 2^-16.
    per_step: usize,
}

impl<'a> Lines<'a> {
    /// Spreads the lines that are left over this many steps of arithmetic.
    pub fn spread_over(&mut self, steps: usize) {
        self.per_step = (self.addresses.len() << 16).div_ceil(steps.max(1));
    }

    /// The lines that are due in the next `steps`.
    #[inline(always)]
    pub fn due(&mut self, steps: usize) -> &'a [usize] {
        let count = (steps * self.per_step).div_ceil(1 << 16).min(self.addresses.len());
        self.addresses.split_off(..count).unwrap_or_default()
    }
}
