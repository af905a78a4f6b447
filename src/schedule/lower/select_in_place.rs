//! Scoring a sharded indexer cache where it lies.
//!
//! Each member of a shard group scores its keys for the jobs of all members, and sends each member the candidates
//! for that member's job. It orders the jobs so that the queries which it must be sent come last:
//!
//! ```text
//! | jobs whose queries it holds, by member | jobs of other PCP ranks, by member |
//! ```

use std::ops::Range;

use super::super::op::{Action, IndexQueries, Selection, ShardScores, Stage};
use super::super::operand::{Pick, Region};
use super::super::program::PatternKind;
use super::builder::{Builder, Share, Shipment, advance, shifted};
use super::rows::Keys;
use super::select::{Buffers, Finder, Jobs};
use crate::error::Result;
use crate::plan::Piece;
use crate::topology::Axis;

/// Where each member's job lies in this rank's order, when asked for the members one after another.
struct Order {
    next_held: usize,
    next_foreign: usize,
}

impl Order {
    fn next(&mut self, is_held: bool, len: usize) -> Range<usize> {
        advance(if is_held { &mut self.next_held } else { &mut self.next_foreign }, len)
    }
}

impl Builder<'_> {
    /// None if this rank's own job is empty.
    pub(super) fn score_in_place(&mut self, jobs: &Jobs<'_>, buffers: &Buffers) -> Result<Option<Finder>> {
        let rank = self.rank;
        let records = &self.setting.records;
        let group = self.topology.group(Axis::IndexerShard, rank);
        let is_held = |member: usize| jobs.holder(member) == jobs.holder(rank);
        let members = |held: bool| group.ranks().filter(move |&member| is_held(member) == held);
        let pieces =
            |held| members(held).flat_map(|member| jobs.tokens.pieces(jobs.holder(member), jobs.of(member)));
        let count = |held| members(held).map(|member| jobs.of(member).len()).sum::<usize>();
        let held = count(true);
        let total = held + count(false);
        if total == 0 {
            return Ok(None);
        }

        let held_tokens = self.pick(pieces(true))?;
        let queries = match members(false).next() {
            None => self.index_queries(held_tokens, buffers.queries),
            Some(_) => {
                let packed = Region::new(buffers.queries, total, records.index_query_bytes);
                self.share_index_queries(jobs, held_tokens, packed);
                IndexQueries::Packed(packed)
            }
        };
        let all = pieces(true).chain(pieces(false));
        let keys = Keys::Shard(&self.setting.index, self.place.indexer_shard);
        let rows = self.row_lists(all.clone(), group.size(), keys)?;
        let visible =
            |piece: Piece| piece.positions().map(move |x| piece.request.map_or(0, |_| keys.count(x + 1)));
        let visible_counts = self.words.padded(total, all.clone().flat_map(visible), 0)?;
        let row_of_token = all.enumerate().flat_map(|(row, piece)| std::iter::repeat_n(row, piece.len));
        let visible_rows = self.words.padded(total, row_of_token, 0)?;
        let pairs = self.words.get(visible_counts).iter().map(|&count| count as u64).sum();

        let send = Region::new(buffers.candidates, total, records.candidates.bytes);
        let shard =
            Some(ShardScores { visible_counts, visible_rows, scores: send.field(records.candidates.scores) });
        let indices = send.field(records.candidates.positions).into();
        let selection = Selection { queries, gathered_keys: None, rows, shard, indices, pairs };
        self.push(Stage::Select, Action::Select(selection));

        let merged = jobs.of(rank).len();
        let recv = Region::new(buffers.received_candidates, group.size() * merged, send.record);
        let even = group.ranks().all(|member| is_held(member) && jobs.of(member).len() == merged);
        let pattern = if even { PatternKind::AllToAll } else { PatternKind::Uneven };
        let shipment = Shipment { name: "top-k candidates", axis: Axis::IndexerShard, pattern, send, recv };
        let mut order = Order { next_held: 0, next_foreign: held };
        let mut received = 0;
        let id = self.start(Stage::Select, shipment, |member| Share {
            send: order.next(is_held(member), jobs.of(member).len()),
            recv: advance(&mut received, merged),
        });
        self.wait(Stage::Select, id);
        let by_shard = |field| recv.field(field).split_rows(group.size());
        let candidates = by_shard(records.candidates.positions);
        Ok((merged > 0).then(|| Finder::Merge { candidates, scores: by_shard(records.candidates.scores) }))
    }

    /// Fills `packed`: each member sends the queries of its own job to the members on other PCP ranks.
    fn share_index_queries(&mut self, jobs: &Jobs<'_>, held_tokens: Pick, packed: Region) {
        let rank = self.rank;
        let held = held_tokens.len();
        let send = packed.rows(0..held);
        if held > 0 {
            self.push(Stage::Select, Action::PackIndexQueries { target: send, tokens: held_tokens });
        }
        let is_held = |member: usize| jobs.holder(member) == jobs.holder(rank);
        let earlier =
            self.topology.group(Axis::IndexerShard, rank).ranks().take_while(|&member| member != rank);
        let before = earlier.filter(|&member| is_held(member)).map(|member| jobs.of(member).len()).sum();
        let own_job = shifted(0..jobs.of(rank).len(), before);

        let recv = packed.rows(held..packed.rows);
        let pattern = PatternKind::Uneven;
        let shipment = Shipment { name: "indexer queries", axis: Axis::IndexerShard, pattern, send, recv };
        let mut received = 0;
        let id = self.start(Stage::Select, shipment, |member| match is_held(member) {
            true => Share { send: 0..0, recv: 0..0 },
            false => Share { send: own_job.clone(), recv: advance(&mut received, jobs.of(member).len()) },
        });
        self.wait(Stage::Select, id);
    }
}
