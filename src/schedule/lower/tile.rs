//! Who holds, works on and merges which tokens in one tile of attention. `strategy::division` explains the terms.
//!
//! The tile's tokens are numbered holder after holder, and that order is cut into slices:
//!
//! ```text
//! held      | PCP rank 0's tokens       | PCP rank 1's |
//! worked    | slice 0            | slice 1             |
//! ```
//!
//! Queries and results lie one head group after another, each with a record for every token of the slice.

use std::ops::Range;

use super::super::operand::Buf;
use super::super::program::Tenure;
use super::super::strategy::{Division, Tiles, even_part};
use super::builder::{Builder, advance, inside, shifted};
use super::tokens::TokenSet;
use crate::plan::Piece;
use crate::topology::{Axis, Topology};

/// One of the two sets of buffers that tiles take turns in.
#[derive(Clone, Copy)]
pub(super) struct Buffers {
    pub held_queries: Buf,
    pub queries: Buf,
    pub held_topk: Buf,
    pub topk: Buf,
    pub shard_topk: Buf,
    pub overflow_table: Buf,
    pub overflow_lengths: Buf,
    pub halves: Buf,
    pub half_lse: Buf,
    pub results: Buf,
    pub parts: Buf,
    pub merged: Buf,
    pub outputs: Buf,
}

impl Buffers {
    pub fn new(builder: &mut Builder<'_>, queries: Tenure) -> Self {
        Self {
            held_queries: builder.buffer("held queries", queries),
            queries: builder.buffer("queries", queries),
            held_topk: builder.buffer("held top-k", Tenure::Pass),
            topk: builder.buffer("top-k", Tenure::Pass),
            shard_topk: builder.buffer("shard's top-k", Tenure::Pass),
            overflow_table: builder.buffer("overflow table", Tenure::Pass),
            overflow_lengths: builder.buffer("overflow lengths", Tenure::Pass),
            halves: builder.buffer("narrow and overflow results", Tenure::Pass),
            half_lse: builder.buffer("their log-sum-exp", Tenure::Pass),
            results: builder.buffer("results", Tenure::Pass),
            parts: builder.buffer("received results", Tenure::Pass),
            merged: builder.buffer("merged results", Tenure::Pass),
            outputs: builder.buffer("shared outputs", Tenure::Pass),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub division: Division,
    pub buffers: Buffers,
    topology: Topology,
    tokens: &'a TokenSet,
    tiles: Tiles,
    index: usize,
    /// The tokens of all holders.
    pub total: usize,
}

impl<'a> Tile<'a> {
    pub fn new(
        topology: Topology,
        division: Division,
        tokens: &'a TokenSet,
        tiles: Tiles,
        index: usize,
        buffers: Buffers,
    ) -> Self {
        let total = (0..tokens.holders()).map(|holder| tiles.window(index, tokens.count(holder)).len()).sum();
        Self { division, buffers, topology, tokens, tiles, index, total }
    }

    fn holder(&self, rank: usize) -> usize {
        self.tokens.holder_of(rank / self.topology.tp())
    }

    fn window(&self, holder: usize) -> Range<usize> {
        self.tiles.window(self.index, self.tokens.count(holder))
    }

    /// What each rank holds, for ranks that are asked about in ascending order.
    pub fn holdings(&self) -> impl FnMut(usize) -> Range<usize> + use<'a> {
        let tile = *self;
        let mut holder = 0;
        let mut held = 0..tile.window(0).len();
        move |rank| {
            while holder < tile.holder(rank) {
                holder += 1;
                held = shifted(0..tile.window(holder).len(), held.end);
            }
            held.clone()
        }
    }

    pub fn held(&self, rank: usize) -> Range<usize> {
        self.holdings()(rank)
    }

    pub fn worked(&self, rank: usize) -> Range<usize> {
        let tp = self.topology.tp();
        let slice = rank % tp / (tp / self.division.slices);
        even_part(self.total, slice, self.division.slices)
    }

    /// The tokens whose results `rank` receives, given those that it holds.
    pub fn merged(&self, rank: usize, held: Range<usize>) -> Range<usize> {
        match self.division.shares_merge {
            true => even_part(self.total, rank / self.topology.tp(), self.topology.pcp()),
            false => held,
        }
    }

    /// The place of `rank`'s heads among those that a worker attends with.
    pub fn head_group(&self, rank: usize) -> usize {
        rank % self.topology.tp() % self.division.head_groups
    }

    pub fn shard(&self, rank: usize) -> usize {
        if self.division.shards > 1 { self.topology.group(Axis::Dcp, rank).index() } else { 0 }
    }

    /// The tokens with these numbers.
    pub fn pieces(&self, numbers: Range<usize>) -> impl Iterator<Item = Piece> + Clone + use<'a> {
        let tile = *self;
        let windows = (0..tile.tokens.holders()).scan(0, move |next, holder| {
            let window = tile.window(holder);
            let held = advance(next, window.len());
            Some((holder, shifted(inside(&numbers, &held), window.start)))
        });
        windows.flat_map(move |(holder, wanted)| tile.tokens.pieces(holder, wanted))
    }
}
