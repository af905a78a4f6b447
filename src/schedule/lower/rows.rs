//! The lengths and block table of one operator call.

use super::super::op::RowLists;
use super::super::operand::{Operand, Pair};
use super::super::program::SparseTable;
use super::builder::Builder;
use super::history::PageMap;
use crate::error::Result;
use crate::plan::{Piece, fill_cache_pages};
use crate::topology::Sharding;

/// The keys that a call reads.
#[derive(Clone, Copy)]
pub(super) enum Keys<'a> {
    /// This rank's shard of a cache, which may be all of it.
    Shard(Sharding<()>, usize),
    /// All shards' keys, gathered into the workspace.
    Gathered(&'a PageMap),
}

impl Keys<'_> {
    /// How many of a request's first `len` positions they have.
    pub fn count(&self, len: usize) -> usize {
        match self {
            Self::Shard(sharding, shard) => sharding.local_len(*shard, len),
            Self::Gathered(_) => len,
        }
    }
}

/// The keys of a pass.
#[derive(Clone, Copy)]
pub(super) struct PassKeys<'a> {
    pub pages: Pair,
    pub rows: Keys<'a>,
}

impl Builder<'_> {
    /// A row for each piece. In a captured step empty rows follow, up to a count that the shape fixes, given that
    /// the pieces come from `stretches` runs of consecutive tokens.
    pub(super) fn row_lists(
        &mut self,
        pieces: impl Iterator<Item = Piece> + Clone,
        stretches: usize,
        keys: Keys<'_>,
    ) -> Result<RowLists> {
        let step = self.step;
        let mut used_rows = 0;
        let mut tokens = 0;
        let mut longest = 1;
        let mut total_keys = 0;
        let mut all_see_keys = step.graph.is_none();
        for piece in pieces.clone() {
            let seen = keys.count(piece.seq_len());
            used_rows += 1;
            tokens += piece.len;
            longest = piece.seq_len().max(longest);
            total_keys += seen;
            all_see_keys &= seen >= piece.len;
        }
        let pages_per_block = match keys {
            Keys::Shard(sharding, _) => sharding.pages_per_block(),
            Keys::Gathered(_) => self.topology.dcp(),
        };
        let columns_for = |len: usize| len.div_ceil(step.topology.block_tokens()) * pages_per_block;
        let used_columns = columns_for(longest);
        let rows = step.graph.map_or(used_rows, |shape| tokens.min(shape.requests + stretches));
        let columns = step.graph.map_or(used_columns, |shape| columns_for(shape.context));

        let ends = pieces.clone().scan(0, |end, piece| {
            *end += piece.len;
            Some(*end)
        });
        let cum_query_lens = self.words.padded(rows, ends, tokens)?;
        let seq_lens = self.words.padded(rows, pieces.clone().map(|piece| keys.count(piece.seq_len())), 0)?;

        // No entry past a row's length is read, so a captured step's host work can follow its real lengths.
        let entry_count = rows.saturating_mul(columns);
        let is_sparse = used_rows * used_columns <= self.setting.sparse_limit(entry_count);
        let width = if is_sparse { used_columns } else { columns };
        let entries = self.words.list(entry_count, |table| {
            let (used, padding) = table.split_at_mut(used_rows * width);
            if !is_sparse {
                padding.fill(0);
            }
            for (pages, piece) in used.chunks_exact_mut(width).zip(pieces) {
                match (piece.request, keys) {
                    (None, _) => pages.fill(0),
                    (Some(request), Keys::Gathered(map)) => {
                        map.fill_pages(pages, step, request, piece.seq_len())
                    }
                    (Some(request), Keys::Shard(..)) => {
                        fill_cache_pages(pages, step.blocks_of(request, piece.seq_len()), pages_per_block);
                    }
                }
            }
        })?;
        if is_sparse {
            self.program.sparse_tables.push(SparseTable { entries, columns, used_rows, used_columns });
        }
        Ok(RowLists {
            cum_query_lens,
            seq_lens: Operand::List(seq_lens),
            block_table: Operand::Table { entries, columns },
            all_see_keys,
            longest: keys.count(longest),
            total_keys,
        })
    }
}
