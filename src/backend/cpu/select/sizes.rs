//! How much room a call's queries take, how many make a wave, and whether screening them pays.

use crate::backend::cpu::panels::Panels;
use crate::backend::cpu::tiles::INDEX_EXTRA_ROWS;
use crate::backend::host::Query;

/// The floats that a wave's scores, panels and results may take, unless one query alone needs more.
const WAVE_FLOATS: usize = 4 << 20;
/// The fewest heads that are screened, as a score's other work does not shrink with its products.
const SCREENED_HEADS: usize = 32;
/// The heads, of one query or several, that must share a key for rounding it to cost less than it saves.
const HEADS_PER_ROUNDED_KEY: usize = 64;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub panels: Panels,
    pub depth: usize,
    pub topk: usize,
    pub with_scores: bool,
}

impl Sizes {
    pub fn panel_rows(self) -> usize {
        self.depth + INDEX_EXTRA_ROWS
    }

    pub fn query_floats(self) -> usize {
        self.panels.padded * self.panel_rows()
    }

    /// The room for a query that is rounded to pairs of integers.
    pub fn rounded_floats(self) -> usize {
        self.panels.padded * (self.depth / 2 + INDEX_EXTRA_ROWS)
    }

    /// A query's positions, then their scores.
    pub fn result_bytes(self) -> usize {
        2 * self.topk * size_of::<i32>()
    }

    /// The keys to score: none if all are selected and nobody asks for their scores.
    pub fn scored(self, query: &Query) -> usize {
        if self.with_scores || query.visible > self.topk { query.visible } else { 0 }
    }

    pub fn total_scored(self, queries: &[Query]) -> usize {
        queries.iter().map(|query| self.scored(query)).sum()
    }

    /// How many of `queries` make the next wave.
    pub fn wave(self, queries: &[Query]) -> usize {
        let mut floats = 0;
        let fits = |query: &&Query| {
            floats += self.scored(query) + self.query_floats() + self.rounded_floats() + 2 * self.topk;
            floats <= WAVE_FLOATS
        };
        queries.iter().take_while(fits).count().max(1)
    }

    /// Whether a wave is likely to end sooner if it is screened.
    pub fn screening_pays(self, queries: &[Query], threads: usize) -> bool {
        let heads = self.panels.heads;
        let rows = queries.chunk_by(|a, b| a.row == b.row).count();
        if heads < SCREENED_HEADS || heads * queries.len() < HEADS_PER_ROUNDED_KEY * rows {
            return false;
        }
        let near_the_cut_off = 64 + self.topk / 4;
        let rescored = near_the_cut_off + if self.with_scores { self.topk } else { 0 };
        // One thread rescores a whole query, so with few of them the others wait.
        let turns = queries.iter().filter(|query| self.scored(query) > 0).count().max(threads);
        // Screening saves little more than an eighth of a decode's time.
        rescored * turns <= self.total_scored(queries) / 8
    }
}
