//! Slot lists, block tables and block sets, for the runner's metadata and the layer's schedule alike.

use std::ops::Range;

use super::Limits;
use super::step::{Piece, Step};
use super::words::count_from;
use crate::error::{Result, reserve};
use crate::topology::{Sharding, Topology};

impl Step {
    /// Writes where `shard` keeps each of a piece's tokens. The entries of other shards' tokens are left alone.
    #[inline]
    pub(crate) fn fill_slots<Cache>(
        &self,
        slots: &mut [i32],
        piece: Piece,
        sharding: Sharding<Cache>,
        shard: usize,
    ) {
        if let Some(request) = piece.request {
            self.fill_key_slots(slots, request, piece.positions(), sharding, shard);
        }
    }

    /// The same for some of a request's keys, counted as `sharding` counts them.
    #[inline]
    pub(crate) fn fill_key_slots<Cache>(
        &self,
        slots: &mut [i32],
        request: usize,
        keys: Range<usize>,
        sharding: Sharding<Cache>,
        shard: usize,
    ) {
        let block_ids = self.block_ids(request);
        let mut rest = slots;
        for run in sharding.runs(keys) {
            let slots = rest.split_off_mut(..run.len).expect("runs cover the keys");
            if run.shard == shard {
                count_from(slots, block_ids[run.column] as usize * sharding.block_rows() + run.offset);
            }
        }
    }

    /// Fills one PCP rank's segment of a slot list in gathered order, for its tokens from `first` on.
    ///
    /// Entries start as -1, and stay so for the copies of replicated tokens on ranks other than 0.
    pub(crate) fn fill_segment(
        &self,
        segment: &mut [i32],
        pcp_rank: usize,
        first: usize,
        mut fill: impl FnMut(&mut [i32], Piece),
    ) {
        segment.fill(-1);
        let end = first + segment.len();
        self.pieces(pcp_rank).for_each(|piece| {
            let inside = piece.token.max(first)..piece.tokens().end.min(end);
            if !inside.is_empty() && (pcp_rank == 0 || !piece.replicated) {
                let part = piece.part(inside.start - piece.token..inside.end - piece.token);
                fill(&mut segment[inside.start - first..inside.end - first], part);
            }
        });
    }
}

/// Writes `width` pages for each of `firsts`, `step` apart, and zeros after them.
pub(crate) fn fill_pages(
    row: &mut [i32],
    firsts: impl ExactSizeIterator<Item = i32>,
    width: usize,
    step: i32,
) {
    // A width known at compile time turns the inner loop into a few vector stores.
    fn fixed<const WIDTH: usize>(row: &mut [i32], firsts: impl Iterator<Item = i32>, step: i32) {
        let offsets: [i32; WIDTH] = std::array::from_fn(|k| k as i32 * step);
        for (pages, first) in row.as_chunks_mut::<WIDTH>().0.iter_mut().zip(firsts) {
            *pages = offsets.map(|offset| first + offset);
        }
    }
    let (row, rest) = row.split_at_mut((firsts.len() * width).min(row.len()));
    rest.fill(0);
    match width {
        1 => fixed::<1>(row, firsts, step),
        2 => fixed::<2>(row, firsts, step),
        4 => fixed::<4>(row, firsts, step),
        8 => fixed::<8>(row, firsts, step),
        16 => fixed::<16>(row, firsts, step),
        _ => {
            for (pages, first) in row.chunks_exact_mut(width).zip(firsts) {
                pages.iter_mut().zip(0..).for_each(|(page, k)| *page = first + k * step);
            }
        }
    }
}

/// Writes the pages that `block_ids` take in a cache with `pages_per_block` pages to a block.
pub(crate) fn fill_cache_pages(row: &mut [i32], block_ids: &[i32], pages_per_block: usize) {
    fill_pages(row, block_ids.iter().map(|id| id * pages_per_block as i32), pages_per_block, 1);
}

/// The distinct block ids of a gather, in ascending order.
pub(crate) struct BlockSet {
    ids: Vec<i32>,
    /// A bit for each id. Empty when the ids are too large for it.
    present: Vec<u64>,
    /// For each id that is present, its place in `ids`.
    places: Vec<u32>,
}

impl BlockSet {
    pub fn new(topology: &Topology, limits: &Limits) -> Result<Self> {
        let direct = limits.tabled_block_ids();
        Ok(Self {
            ids: reserve(limits.block_id_capacity(topology), "block ids")?,
            present: reserve(direct.div_ceil(64), "block ids")?,
            places: reserve(direct, "block ids")?,
        })
    }

    /// Becomes the set of all ids in `lists`, which are below `end`.
    pub fn fill<'a>(&mut self, lists: impl Iterator<Item = &'a [i32]>, end: usize) {
        self.ids.clear();
        self.present.clear();
        if end > self.places.capacity() {
            lists.for_each(|list| self.ids.extend_from_slice(list));
            self.ids.sort_unstable();
            return self.ids.dedup();
        }
        self.present.resize(end.div_ceil(64), 0);
        self.places.resize(self.places.len().max(end), 0);
        lists.flatten().for_each(|&id| self.present[id as usize / 64] |= 1 << (id as usize % 64));
        for (word, &present) in self.present.iter().enumerate() {
            let mut rest = present;
            while rest != 0 {
                let id = word * 64 + rest.trailing_zeros() as usize;
                self.places[id] = self.ids.len() as u32;
                self.ids.push(id as i32);
                rest &= rest - 1;
            }
        }
    }

    pub fn ids(&self) -> &[i32] {
        &self.ids
    }

    /// The index of `id` in [`ids`](Self::ids).
    #[inline]
    pub fn place(&self, id: i32) -> Option<usize> {
        match self.present.get(id as usize / 64) {
            Some(present) => {
                (present >> (id as usize % 64) & 1 != 0).then(|| self.places[id as usize] as usize)
            }
            None => self.ids.binary_search(&id).ok(),
        }
    }
}
