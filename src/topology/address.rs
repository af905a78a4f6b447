//! The one map from a position to its shard and slot. Each address space is its own type.

use std::marker::PhantomData;
use std::ops::Range;

use super::Topology;

/// A token's place in its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(pub usize);

/// A token's place among those of its request that one shard holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LocalPosition(pub usize);

/// Marks addresses of the main KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Main {}

/// Marks addresses of the indexer cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Indexer {}

/// A row of one rank's cache: `page * block_size + offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot<Cache>(usize, PhantomData<Cache>);

impl<Cache> Slot<Cache> {
    /// The row number.
    pub fn get(self) -> usize {
        self.0
    }
}

/// What a rank does with a token's cache row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement<Cache> {
    /// It writes the row here.
    Here(Slot<Cache>),
    /// The token is real, but this other shard stores it.
    OnShard(usize),
    /// The request's blocks do not reach the position, as for padding.
    Unmapped,
}

/// Consecutive positions that are also consecutive in one shard's page.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub len: usize,
    pub shard: usize,
    /// The column of the request's block table.
    pub column: usize,
    /// The first row, within the shard's share of that block.
    pub offset: usize,
}

/// Quotient and remainder. Sizes are usually powers of two, and a division costs more than the rest of a decode's slot.
#[inline]
fn divide(value: usize, size: usize) -> (usize, usize) {
    if size.is_power_of_two() {
        (value >> size.trailing_zeros(), value & (size - 1))
    } else {
        (value / size, value % size)
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// How one cache is spread over the ranks that share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sharding<Cache> {
    shards: usize,
    interleave: usize,
    block_size: usize,
    /// The rows that one block id takes on each shard.
    block_rows: usize,
    cache: PhantomData<Cache>,
}

impl<Cache> Sharding<Cache> {
    pub(super) fn new(topology: &Topology, shards: usize) -> Self {
        let block_rows = topology.block_tokens() / shards;
        // With one shard the interleave has no effect, and long runs are faster to fill.
        let interleave = if shards == 1 { block_rows } else { topology.interleave };
        Self { shards, interleave, block_size: topology.block_size, block_rows, cache: PhantomData }
    }

    /// The number of shards.
    pub fn shards(&self) -> usize {
        self.shards
    }

    /// The pages that one block id takes on each shard: `id * pages_per_block` and those after it.
    pub fn pages_per_block(&self) -> usize {
        self.block_rows / self.block_size
    }

    /// The shard that holds `position`, and where.
    #[inline]
    pub fn locate(&self, Position(x): Position) -> (usize, LocalPosition) {
        let (run, in_run) = divide(x, self.interleave);
        let (round, shard) = divide(run, self.shards);
        (shard, LocalPosition(round * self.interleave + in_run))
    }

    /// The inverse of [`locate`](Self::locate).
    pub fn position(&self, shard: usize, LocalPosition(y): LocalPosition) -> Position {
        Position((y / self.interleave * self.shards + shard) * self.interleave + y % self.interleave)
    }

    /// How many of a request's first `len` positions `shard` holds.
    #[inline]
    pub fn local_len(&self, shard: usize, len: usize) -> usize {
        let (rounds, rest) = divide(len, self.interleave * self.shards);
        rounds * self.interleave + rest.saturating_sub(shard * self.interleave).min(self.interleave)
    }

    /// Where `shard` keeps `position` of a request with these blocks.
    pub fn place(&self, shard: usize, position: Position, block_ids: &[i32]) -> Placement<Cache> {
        let (owner, LocalPosition(y)) = self.locate(position);
        match block_ids.get(y / self.block_rows).and_then(|&id| usize::try_from(id).ok()) {
            None => Placement::Unmapped,
            Some(_) if owner != shard => Placement::OnShard(owner),
            Some(id) => Placement::Here(Slot(id * self.block_rows + y % self.block_rows, PhantomData)),
        }
    }

    /// The same for code that serves both caches, counted in rows that each stand for `tokens` positions.
    ///
    /// Its pages stay as large as a block's rows allow, since the vendor's operators refuse small ones.
    pub(crate) fn of_rows(self, tokens: usize) -> Sharding<()> {
        // A configuration that has not been checked may not divide.
        let rows = |positions: usize| positions.div_ceil(tokens.max(1));
        let block_rows = rows(self.block_rows);
        Sharding {
            shards: self.shards,
            interleave: rows(self.interleave),
            block_size: greatest_common_divisor(self.block_size, block_rows),
            block_rows,
            cache: PhantomData,
        }
    }

    pub(crate) fn page_rows(&self) -> usize {
        self.block_size
    }

    /// How many consecutive rows stay on one shard.
    pub(crate) fn interleave(&self) -> usize {
        self.interleave
    }

    /// The block ids whose slots all fit int32.
    pub(crate) fn max_blocks(&self) -> usize {
        (1 << 31) / self.block_rows
    }

    pub(crate) fn block_rows(&self) -> usize {
        self.block_rows
    }

    /// Cuts `positions` into runs, without a division per run.
    #[inline]
    pub(crate) fn runs(&self, positions: Range<usize>) -> impl Iterator<Item = Run> + use<Cache> {
        let &Self { shards, interleave, block_rows, .. } = self;
        let (mut shard, LocalPosition(y)) = self.locate(Position(positions.start));
        let (_, mut skipped) = divide(y, interleave);
        let (mut column, mut base) = divide(y - skipped, block_rows);
        let mut left = positions.len();
        std::iter::from_fn(move || {
            let len = left.min(interleave - skipped);
            let run = Run { len, shard, column, offset: base + skipped };
            left -= len;
            skipped = 0;
            shard += 1;
            if shard == shards {
                shard = 0;
                base += interleave;
                if base == block_rows {
                    base = 0;
                    column += 1;
                }
            }
            (len > 0).then_some(run)
        })
    }
}
