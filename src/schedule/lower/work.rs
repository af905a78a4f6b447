//! A rank's attention for its slice of a tile.
//!
//! A shard holds about `K / shards` of a query's selected keys, which the remap packs to the front of its index row.
//! The vendor's kernel multiplies every slot, empty or not, so a narrow division cuts the row in two:
//!
//! ```text
//! | the narrow call's columns | the overflow call's columns        |
//! | keys ...... -1 -1 -1 -1   | -1 -1 -1 -1 -1 -1 -1 -1 -1 -1 -1   |
//! ```
//!
//! The overflow call has a row for each token, whose length the device sets to 0 unless its first column holds a key.
//! The two results merge by log-sum-exp, so any selection is served exactly and the host never waits.

use super::super::op::{Action, Attention, RowLists, Stage};
use super::super::operand::{Operand, Region, Tensor};
use super::builder::Builder;
use super::queries::SentQueries;
use super::rows::PassKeys;
use super::tile::Tile;
use crate::error::Result;
use crate::memory::DType;

impl Builder<'_> {
    /// Where a tile's results go, one head group after another.
    pub(super) fn results(&self, tile: &Tile<'_>) -> Region {
        let record = tile.division.result_record(&self.setting.records);
        Region::new(
            tile.buffers.results,
            tile.division.head_groups * tile.worked(self.rank).len(),
            record.bytes,
        )
    }

    pub(super) fn work(
        &mut self,
        sent: &SentQueries<'_>,
        indices: Operand,
        keys: PassKeys<'_>,
        own_selection: Option<Tensor>,
    ) -> Result<()> {
        if let Some(id) = sent.transfer {
            self.wait(Stage::Attend, id);
        }
        let tile = &sent.tile;
        let worked = tile.worked(self.rank);
        if worked.is_empty() {
            return Ok(());
        }
        let config = &self.setting.config;
        let groups = tile.division.head_groups;
        let record = tile.division.result_record(&self.setting.records);
        let results = self.results(tile);
        let whole = Attention {
            queries: sent.queries,
            keys: keys.pages,
            indices,
            own_selection,
            rows: self.row_lists(tile.pieces(worked.clone()), 1, keys.rows)?,
            out: results.field(record.out).by_token(groups).into(),
            lse: record.lse.map(|lse| results.field(lse).by_token(groups)),
            tokens: worked.len(),
            heads: groups * config.local_heads(),
            slots: config.topk_columns(),
            is_overflow: false,
        };
        match tile.division.narrow_slots {
            None => self.push(Stage::Attend, Action::Attend(whole)),
            Some(slots) => self.work_narrowly(tile, keys, &whole, slots)?,
        }
        Ok(())
    }

    fn work_narrowly(
        &mut self,
        tile: &Tile<'_>,
        keys: PassKeys<'_>,
        whole: &Attention,
        slots: usize,
    ) -> Result<()> {
        let config = &self.setting.config;
        let records = &self.setting.records;
        let tokens = whole.tokens;
        let groups = tile.division.head_groups;
        let heads = config.local_heads();
        let index_rows =
            Region::new(tile.buffers.shard_topk, tokens, records.indices_bytes).field(records.indices);
        // Dense, so that the operator writes them itself.
        let halves = Tensor::dense(
            tile.buffers.halves,
            config.dtype,
            [2 * tokens, groups, heads, config.shape.latent_dim],
        );
        let half_lse = Tensor::dense(tile.buffers.half_lse, DType::F32, [2 * tokens, groups, heads]);
        let call = |half: usize, columns: std::ops::Range<usize>, rows| Attention {
            slots: columns.len(),
            indices: index_rows.narrow(1, columns).into(),
            rows,
            out: halves.narrow(0, half * tokens..(half + 1) * tokens).into(),
            lse: Some(half_lse.narrow(0, half * tokens..(half + 1) * tokens)),
            is_overflow: half == 1,
            ..whole.clone()
        };
        self.push(Stage::Attend, Action::Attend(call(0, 0..slots, whole.rows)));
        let rows = self.overflow_rows(tile, keys, whole, index_rows.narrow(1, slots..slots + 1))?;
        self.push(Stage::Attend, Action::Attend(call(1, slots..whole.slots, rows)));

        let results = self.results(tile);
        for group in 0..groups {
            let of_group = |both: Tensor| both.at(1, group).split_rows(2);
            let merged = results.rows(group * tokens..(group + 1) * tokens);
            let action = Action::MergePartials {
                parts: of_group(halves),
                part_lse: of_group(half_lse),
                out: merged.field(records.partial.out).into(),
                lse: records.partial.lse.map(|lse| merged.field(lse)),
            };
            self.push(Stage::Attend, action);
        }
        Ok(())
    }

    /// A row for each token, without keys unless its index in the column `first` is one.
    fn overflow_rows(
        &mut self,
        tile: &Tile<'_>,
        keys: PassKeys<'_>,
        whole: &Attention,
        first: Tensor,
    ) -> Result<RowLists> {
        let tokens = whole.tokens;
        let pieces = tile.pieces(tile.worked(self.rank));
        let lengths =
            pieces.clone().flat_map(|piece| std::iter::repeat_n(keys.rows.count(piece.seq_len()), piece.len));
        let lengths = self.words.padded(tokens, lengths, 0)?;
        let gated = Tensor::dense(tile.buffers.overflow_lengths, DType::I32, [tokens]);
        self.push(Stage::Attend, Action::GateLengths { gated, lengths, first });

        let mut block_table = whole.rows.block_table;
        let has_row_for_each = self.step.graph.is_none() && whole.rows.cum_query_lens.len == tokens;
        if let (Operand::Table { columns, .. }, false) = (block_table, has_row_for_each) {
            let row_of_token =
                pieces.enumerate().flat_map(|(row, piece)| std::iter::repeat_n(row, piece.len));
            let rows = self.words.padded(tokens, row_of_token, 0)?;
            let target = Tensor::dense(tile.buffers.overflow_table, DType::I32, [tokens, columns]);
            self.push(Stage::Attend, Action::GatherRows { target, source: block_table, rows });
            block_table = target.into();
        }
        let cum_query_lens = self.words.padded(tokens, 1.., 0)?;
        Ok(RowLists {
            cum_query_lens,
            seq_lens: gated.into(),
            block_table,
            all_see_keys: false,
            ..whole.rows
        })
    }
}
