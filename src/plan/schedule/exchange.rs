//! How new tokens reach the ranks that store them.

use super::builder::{Builder, Region};
use super::{Shares, Transfer};
use crate::error::Result;
use crate::plan::Routes;
use crate::plan::step::Piece;
use crate::plan::words::Span;
use crate::topology::Axis;

/// Slot lists are in write order: the shared tokens, then the other tokens of each PCP rank, padded alike.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Exchange {
    /// The leading tokens that every PCP rank has.
    pub shared: usize,
    /// A record for each token of this rank.
    pub staged: Region,
    /// The all-gather of the staged records after the shared ones.
    pub transfer: Option<Transfer>,
    pub main_slots: Span,
    pub index_slots: Span,
}

impl Exchange {
    /// The same exchange with shorter records, for a layer without an indexer.
    pub fn with_record(self, record: usize) -> Self {
        let staged = Region { record, ..self.staged };
        let transfer = self.transfer.map(|transfer| Transfer {
            send: staged.rows(self.shared..staged.rows),
            recv: Region { record, ..transfer.recv },
            ..transfer
        });
        Self { staged, transfer, ..self }
    }
}

impl Builder<'_> {
    /// The shared tokens, and the tokens that each PCP rank sends.
    fn exchange_sizes(&self) -> (usize, usize) {
        let step = self.step;
        let upstream =
            self.config.routing.routes == Routes::Gather && step.graph.is_none() && self.topology.pcp() > 1;
        let mut shared = step.shared_tokens();
        let mut exchanges = step.requests.iter().any(|entry| entry.seq_len > 0 && !entry.replicated);
        if upstream && step.has_prefill() {
            let decodes =
                |piece: &Piece| piece.request.is_none_or(|request| !step.requests[request].is_prefill);
            shared = shared.min(step.pieces(0).take_while(decodes).map(|piece| piece.len).sum());
            exchanges = true;
        }
        // A runner's rows may put a replicated request after padding that only some ranks have.
        exchanges |= step.pieces(0).any(|piece| piece.request.is_some() && piece.token >= shared);
        exchanges |= step.graph.is_some() && step.decodes_are_sharded();
        (shared, if exchanges { step.padded_tokens - shared } else { 0 })
    }

    /// A slot list in write order. `fill` writes the entries of one piece that are not -1.
    pub fn write_order(&mut self, mut fill: impl FnMut(&mut [i32], Piece)) -> Result<Span> {
        let (step, (shared, sent)) = (self.step, self.exchange_sizes());
        self.words.list(shared + self.topology.pcp() * sent, |list| {
            let (local, gathered) = list.split_at_mut(shared);
            step.fill_segment(local, (0, 0), &mut fill);
            for (rank, segment) in gathered.chunks_exact_mut(sent.max(1)).enumerate() {
                step.fill_segment(segment, (rank, shared), &mut fill);
            }
        })
    }

    pub fn exchange(&mut self) -> Result<Exchange> {
        let (step, topology, place) = (self.step, self.topology, self.place);
        let ((shared, sent), record) = (self.exchange_sizes(), self.records.new_kv.bytes);
        let staged = self.region(shared + sent, record);
        let transfer = (sent > 0).then(|| {
            let gathered = self.region(topology.pcp() * sent, record);
            self.even("new KV", Axis::Pcp, Shares::AllGather, staged.rows(shared..shared + sent), gathered)
        });
        let (main, indexer) = (topology.main_sharding(), topology.indexer_sharding());
        let main_slots = self.write_order(|slots, piece| step.fill_slots(slots, piece, main, place.dcp))?;
        let index_slots =
            self.write_order(|slots, piece| step.fill_slots(slots, piece, indexer, place.indexer_shard))?;
        Ok(Exchange { shared, staged, transfer, main_slots, index_slots })
    }
}
