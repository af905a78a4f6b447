//! Fills one rank's metadata from a step's rows.

use super::step::{Piece, Row, Step};
use super::tables::{BlockSet, fill_cache_pages, fill_pages};
use super::words::{Span, Words, count_from};
use super::{Limits, Metadata, Table};
use crate::error::Result;
use crate::topology::{Coordinates, Topology};

pub(super) fn capacity(topology: &Topology, limits: &Limits) -> usize {
    let tokens = limits.token_capacity();
    let rows = limits.row_capacity(topology);
    let columns = limits.block_columns(topology);
    let token_lists = tokens * (6 * topology.pcp() + 3);
    let tables = rows * columns * (1 + 2 * topology.dcp());
    token_lists + tables + 5 * (rows + 1) + limits.max_requests * (columns + 1)
}

/// Fills `words` for the rank at `place`.
pub(super) fn build<'a>(
    step: &Step,
    place: Coordinates,
    words: &'a mut Words,
    set: &mut BlockSet,
) -> Result<Metadata<'a>> {
    words.clear();
    let mut lists = Lists { step, place, words };
    let topology = step.topology;
    let rows = step.rows(place.pcp);
    let has_pcp = topology.pcp() > 1;
    let has_dcp = topology.dcp() > 1;
    let num_tokens = step.real_tokens(place.pcp);
    let padded = step.padded_tokens;
    let num_decodes = lists.num_decodes();
    let num_decode_tokens: usize = rows[..num_decodes].iter().map(|row| row.len).sum();

    let seq_len = |row: &Row| {
        if row.len > 0 && step.requests[row.request].seq_len > 0 { row.start_pos + row.len } else { 0 }
    };
    let main = topology.main_sharding();
    let row_request = lists.per_row(|row| row.request)?;
    let row_start_pos = lists.per_row(|row| row.start_pos)?;
    let seq_lens = lists.per_row(seq_len)?;
    let dcp_seq_lens =
        has_dcp.then(|| lists.per_row(|row| main.local_len(place.dcp, seq_len(row)))).transpose()?;
    let starts = rows.iter().scan(0, |next, row| Some(std::mem::replace(next, *next + row.len)));
    let query_start_loc = lists.words.padded(lists.row_count() + 1, starts, num_tokens)?;
    let positions = lists.positions()?;

    let indexer = topology.indexer_sharding();
    let block_table = lists.cache_table(1)?;
    let indexer_block_table = lists.cache_table(indexer.pages_per_block())?;

    let eager_prefill = step.has_prefill() && step.graph.is_none();
    let upstream_shared = step.upstream_shared_tokens();
    let exchanges = upstream_shared.is_some();
    let shared = upstream_shared.unwrap_or(padded);
    let segment = |rank: usize| rank * padded + shared..(rank + 1) * padded;
    let write_order = || std::iter::once(0..shared).chain((0..topology.pcp()).map(segment));
    let slot_mapping =
        lists.gathered(topology.pcp(), |slots, piece| step.fill_slots(slots, piece, main, place.dcp))?;
    let indexer_slots =
        |slots: &mut [i32], piece| step.fill_slots(slots, piece, indexer, place.indexer_shard);
    let indexer_slot_mapping = lists.gathered(if exchanges { topology.pcp() } else { 1 }, indexer_slots)?;
    let mut reordered = |list: Span| match (exchanges, shared) {
        (false, _) => Ok(Span { len: padded, ..list }),
        (true, 0) => Ok(list),
        (true, _) => lists.words.concat(list, write_order()),
    };
    let kv_write_slots = reordered(slot_mapping)?;
    let indexer_write_slots = reordered(indexer_slot_mapping)?;
    let own = [0..shared, segment(place.pcp)].into_iter();
    let local_write_slots = exchanges.then(|| lists.words.concat(slot_mapping, own)).transpose()?;

    let layout = has_pcp.then(|| lists.gathered_layout()).transpose()?;
    let gather = (has_dcp && eager_prefill).then(|| lists.history_gather(set)).transpose()?;
    let prefills = step.requests.iter().map(|entry| usize::from(entry.is_prefill));
    let runs_as_prefill = lists.words.padded(step.requests.len(), prefills, 0)?;

    let words: &'a Words = lists.words;
    let get = |span| words.get(span);
    let table = |(span, columns)| Table { data: get(span), columns };
    Ok(Metadata {
        words: words.filled(),
        decode_sharded: step.decodes_are_sharded(),
        runs_as_prefill: get(runs_as_prefill),
        padded_num_tokens: padded,
        padded_gather_idx: layout.map(|[indices, _, _]| get(indices)),
        gathered_write_mask: layout.map(|[_, mask, _]| get(mask)),
        hidden_restore_idx: layout.map(|[_, _, restore]| get(restore)),
        num_tokens,
        row_request: get(row_request),
        row_start_pos: get(row_start_pos),
        query_start_loc: get(query_start_loc),
        seq_lens: get(seq_lens),
        dcp_seq_lens: dcp_seq_lens.map(get),
        positions: get(positions),
        num_decodes,
        num_decode_tokens,
        num_prefills: rows.len() - num_decodes,
        block_table: table(block_table),
        indexer_block_table: table(indexer_block_table),
        kv_gather_block_ids: gather.map(|(ids, _)| get(ids)),
        kv_gather_block_table: gather.map(|(_, pages)| table(pages)),
        slot_mapping: get(slot_mapping),
        kv_write_slots: get(kv_write_slots),
        local_write_slots: local_write_slots.map(get),
        indexer_slot_mapping: get(indexer_slot_mapping),
        indexer_write_slots: get(indexer_write_slots),
    })
}

/// A table's entries and its columns.
type TableSpan = (Span, usize);

struct Lists<'s, 'w> {
    step: &'s Step,
    place: Coordinates,
    words: &'w mut Words,
}

impl<'s> Lists<'s, '_> {
    fn rows(&self) -> &'s [Row] {
        self.step.rows(self.place.pcp)
    }

    fn row_count(&self) -> usize {
        self.step.graph.map_or(self.rows().len(), |shape| shape.requests)
    }

    fn num_decodes(&self) -> usize {
        let Step { topology, limits, requests, .. } = self.step;
        let by_length = topology.pcp() == 1 && topology.dcp() == 1;
        let decodes = |row: &&Row| match by_length {
            true => row.len <= 1 + limits.speculative_tokens,
            false => !requests[row.request].is_prefill,
        };
        self.rows().iter().take_while(decodes).count()
    }

    fn per_row(&mut self, value: impl Fn(&Row) -> usize) -> Result<Span> {
        self.words.padded(self.row_count(), self.rows().iter().map(value), 0)
    }

    fn positions(&mut self) -> Result<Span> {
        self.words.list(self.step.padded_tokens, |positions| {
            let mut end = 0;
            for piece in self.step.pieces(self.place.pcp).filter(|piece| piece.request.is_some()) {
                positions[end..piece.token].fill(0);
                count_from(&mut positions[piece.tokens()], piece.start_pos);
                end = piece.tokens().end;
            }
            positions[end..].fill(0);
        })
    }

    fn table(
        &mut self,
        pages_per_block: usize,
        mut fill: impl FnMut(&mut [i32], &[i32]),
    ) -> Result<TableSpan> {
        let step = self.step;
        let rows = self.rows();
        let blocks = match step.graph {
            Some(shape) => shape.context.div_ceil(step.topology.block_tokens()),
            None => (0..step.requests.len()).map(|request| step.block_ids(request).len()).fold(1, usize::max),
        };
        let columns = blocks * pages_per_block;
        let span = self.words.list(self.row_count().saturating_mul(columns), |table| {
            let (real, padding) = table.split_at_mut(rows.len() * columns);
            real.chunks_exact_mut(columns)
                .zip(rows)
                .for_each(|(pages, row)| fill(pages, step.block_ids(row.request)));
            padding.fill(0);
        })?;
        Ok((span, columns))
    }

    fn cache_table(&mut self, pages_per_block: usize) -> Result<TableSpan> {
        self.table(pages_per_block, |pages, block_ids| fill_cache_pages(pages, block_ids, pages_per_block))
    }

    /// A slot list over the first `ranks` segments of the gathered order.
    fn gathered(&mut self, ranks: usize, mut fill: impl FnMut(&mut [i32], Piece)) -> Result<Span> {
        let padded = self.step.padded_tokens;
        self.words.list(ranks * padded, |list| {
            for (rank, segment) in list.chunks_exact_mut(padded.max(1)).enumerate() {
                self.step.fill_segment(segment, rank, 0, &mut fill);
            }
        })
    }

    /// The gather indices, the write mask and the restore indices.
    fn gathered_layout(&mut self) -> Result<[Span; 3]> {
        let step = self.step;
        let pcp = self.step.topology.pcp();
        let padded = self.step.padded_tokens;
        // Each row's entries in gathered order, its first token in the unsplit batch, and whether it is a copy.
        let rows = || {
            (0..pcp).flat_map(move |rank| {
                step.rows(rank).iter().filter(|row| row.len > 0).scan(rank * padded, move |entry, row| {
                    let request = &step.requests[row.request];
                    *entry += row.len;
                    let token = request.first_token + row.start_pos - request.computed;
                    Some((*entry - row.len..*entry, token, request.replicated && rank > 0))
                })
            })
        };
        let clear_padding = |list: &mut [i32]| {
            (0..pcp).for_each(|rank| list[rank * padded..][step.real_tokens(rank)..padded].fill(0));
        };
        let indices = self.words.list(pcp * padded, |list| {
            rows().for_each(|(entries, token, _)| count_from(&mut list[entries], token));
            clear_padding(list);
        })?;
        let mask = self.words.list(pcp * padded, |list| {
            rows().for_each(|(entries, _, copy)| list[entries].fill(i32::from(!copy)));
            clear_padding(list);
        })?;
        let tokens = step.requests.last().map_or(0, |last| last.first_token + last.scheduled);
        let restore = self.words.list(tokens, |list| {
            let originals = rows().filter(|&(_, _, copy)| !copy);
            originals.for_each(|(entries, token, _)| {
                count_from(&mut list[token..][..entries.len()], entries.start)
            });
        })?;
        Ok([indices, mask, restore])
    }

    fn history_gather(&mut self, set: &mut BlockSet) -> Result<(Span, TableSpan)> {
        let step = self.step;
        let dcp = self.step.topology.dcp();
        set.fill(
            (0..step.requests.len()).map(|request| step.upstream_gather_blocks(request)),
            step.blocks_needed,
        );
        let ids = self.words.list(set.ids().len(), |list| list.copy_from_slice(set.ids()))?;
        let table = self.table(dcp, |pages, block_ids| {
            let firsts = block_ids.iter().map(|&id| set.place(id).unwrap_or(0) as i32);
            fill_pages(pages, firsts, dcp, set.ids().len() as i32);
            // Only without PCP can a spare block be missing from the set.
            if step.topology.pcp() == 1 {
                let blocks = pages.chunks_exact_mut(dcp).zip(block_ids);
                blocks.filter(|&(_, &id)| set.place(id).is_none()).for_each(|(pages, _)| pages.fill(0));
            }
        })?;
        Ok((ids, table))
    }
}
