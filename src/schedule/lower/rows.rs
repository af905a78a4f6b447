//! The lengths and block table of one operator call.

use super::super::op::RowLists;
use super::super::operand::{Operand, Pair};
use super::super::program::SparseTable;
use super::builder::Builder;
use super::history::PageMap;
use crate::config::CacheLayout;
use crate::error::Result;
use crate::plan::{Piece, fill_cache_pages};

/// The keys that a call reads.
#[derive(Clone, Copy)]
pub(super) enum Keys<'a> {
    /// This rank's shard of a cache, which may be all of it.
    Shard(&'a CacheLayout, usize),
    /// All shards' keys, gathered into the workspace.
    Gathered(&'a PageMap),
}

impl Keys<'_> {
    /// How many they are for a request's first `len` positions.
    pub fn count(&self, len: usize) -> usize {
        match self {
            Self::Shard(cache, shard) => cache.sharding.local_len(*shard, cache.pooling.keys(len)),
            Self::Gathered(map) => map.cache().pooling.keys(len),
        }
    }
}

/// The keys of a pass.
#[derive(Clone, Copy)]
pub(super) struct PassKeys<'a> {
    pub pages: Pair,
    pub rows: Keys<'a>,
}

/// Queries of one request, of which each sees one key more than the one before.
#[derive(Clone, Copy)]
pub(super) struct QueryRow {
    /// None for padding.
    pub request: Option<usize>,
    pub queries: usize,
    /// The positions that the last one sees.
    pub seq_len: usize,
}

impl From<Piece> for QueryRow {
    fn from(piece: Piece) -> Self {
        Self { request: piece.request, queries: piece.len, seq_len: piece.seq_len() }
    }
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
        self.lists_of_rows(pieces.map(QueryRow::from), stretches, 1, keys)
    }

    /// The same for pieces that have each become at most `rows_a_piece` rows.
    pub(super) fn lists_of_rows(
        &mut self,
        query_rows: impl Iterator<Item = QueryRow> + Clone,
        stretches: usize,
        rows_a_piece: usize,
        keys: Keys<'_>,
    ) -> Result<RowLists> {
        let step = self.step;
        let mut used_rows = 0;
        let mut tokens = 0;
        let mut longest = 1;
        let mut total_keys = 0;
        let mut all_see_keys = step.graph.is_none();
        for row in query_rows.clone() {
            let seen = keys.count(row.seq_len);
            used_rows += 1;
            tokens += row.queries;
            longest = row.seq_len.max(longest);
            total_keys += seen;
            all_see_keys &= seen >= row.queries;
        }
        let pages_per_block = match keys {
            Keys::Shard(cache, _) => cache.sharding.pages_per_block(),
            Keys::Gathered(map) => map.cache().pages_of_whole_block(),
        };
        let columns_for = |len: usize| len.div_ceil(step.topology.block_tokens()) * pages_per_block;
        let used_columns = columns_for(longest);
        let rows =
            step.graph.map_or(used_rows, |shape| tokens.min(rows_a_piece * (shape.requests + stretches)));
        let columns = step.graph.map_or(used_columns, |shape| columns_for(shape.context));

        let ends = query_rows.clone().scan(0, |end, row| {
            *end += row.queries;
            Some(*end)
        });
        let cum_query_lens = self.words.padded(rows, ends, tokens)?;
        let seq_lens = self.words.padded(rows, query_rows.clone().map(|row| keys.count(row.seq_len)), 0)?;

        // No entry past a row's length is read, so a captured step's host work can follow its real lengths.
        let entry_count = rows.saturating_mul(columns);
        let is_sparse = used_rows * used_columns <= self.setting.sparse_limit(entry_count);
        let width = if is_sparse { used_columns } else { columns };
        let entries = self.words.list(entry_count, |table| {
            let (used, padding) = table.split_at_mut(used_rows * width);
            if !is_sparse {
                padding.fill(0);
            }
            for (pages, row) in used.chunks_exact_mut(width).zip(query_rows) {
                match (row.request, keys) {
                    (None, _) => pages.fill(0),
                    (Some(request), Keys::Gathered(map)) => map.fill_pages(pages, step, request, row.seq_len),
                    (Some(request), Keys::Shard(..)) => {
                        fill_cache_pages(pages, step.blocks_of(request, row.seq_len), pages_per_block);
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
