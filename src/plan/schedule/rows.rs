//! The lengths and block table of one operator call.

use super::builder::Builder;
use super::history::Gathered;
use crate::error::Result;
use crate::plan::step::Piece;
use crate::plan::tables::fill_cache_pages;
use crate::plan::words::Span;
use crate::topology::Sharding;

#[derive(Clone, Copy, Debug)]
pub(crate) struct RowLists {
    pub cum_query_lens: Span,
    pub seq_lens: Span,
    pub block_table: Span,
    pub columns: usize,
    /// Whether every query sees a key by the causal rule. A captured step cannot tell.
    pub all_see_keys: bool,
}

/// The keys that a call reads.
pub(super) struct Keys<'a, Cache> {
    pub sharding: Sharding<Cache>,
    /// This rank's shard, in its own cache.
    pub shard: usize,
    /// If set, all shards' keys instead, gathered into the workspace.
    pub gathered: Option<&'a Gathered<'a>>,
}

impl Builder<'_> {
    /// A row for each piece. In a captured step empty rows follow, up to a count that the shape fixes, given that
    /// the pieces come from `runs` stretches of the tokens.
    pub fn row_lists<Cache>(
        &mut self,
        pieces: impl Iterator<Item = Piece> + Clone,
        runs: usize,
        keys: &Keys<'_, Cache>,
    ) -> Result<RowLists> {
        let step = self.step;
        let (count, tokens, longest) = pieces.clone().fold((0, 0, 1), |(count, tokens, longest), piece| {
            (count + 1, tokens + piece.len, piece.seq_len().max(longest))
        });
        let (rows, longest) =
            step.graph.map_or((count, longest), |shape| (tokens.min(shape.requests + runs), shape.context));
        let pages_per_block =
            if keys.gathered.is_some() { self.topology.dcp() } else { keys.sharding.pages_per_block() };
        let columns = longest.div_ceil(self.topology.block_tokens()) * pages_per_block;

        let ends =
            super::transfer::consecutive(pieces.clone().map(|piece| piece.len)).map(|tokens| tokens.end);
        let cum_query_lens = self.words.padded(rows, ends, tokens)?;
        let held = |len| if keys.gathered.is_some() { len } else { keys.sharding.local_len(keys.shard, len) };
        let seq_lens = self.words.padded(rows, pieces.clone().map(|piece| held(piece.seq_len())), 0)?;
        let all_see_keys =
            step.graph.is_none() && pieces.clone().all(|piece| held(piece.seq_len()) >= piece.len);
        let block_table = self.words.list(rows.saturating_mul(columns), |table| {
            let (real, padding) = table.split_at_mut(count * columns);
            padding.fill(0);
            for (pages, piece) in real.chunks_exact_mut(columns).zip(pieces) {
                match (piece.request, keys.gathered) {
                    (None, _) => pages.fill(0),
                    (Some(request), Some(gathered)) => {
                        gathered.fill_pages(pages, step, request, piece.seq_len())
                    }
                    (Some(request), None) => {
                        fill_cache_pages(pages, step.blocks_of(request, piece.seq_len()), pages_per_block)
                    }
                }
            }
        })?;
        Ok(RowLists { cum_query_lens, seq_lens, block_table, columns, all_see_keys })
    }
}
