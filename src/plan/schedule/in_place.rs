//! Scoring a sharded indexer cache where it lies.

use std::ops::Range;

use super::builder::{Builder, Pick, Region};
use super::jobs::{Jobs, Lane};
use super::routes::Chosen;
use super::rows::Keys;
use super::transfer::advance;
use super::{Scoring, Shares, Transfer};
use crate::error::Result;
use crate::plan::step::Piece;
use crate::plan::words::Span;
use crate::topology::{Axis, Group};

/// A shard group's members each score their shard for all of the group's jobs.
#[derive(Clone, Debug)]
pub(crate) struct InPlace {
    pub queries: Option<Transfer>,
    pub scoring: Scoring,
    pub visible_counts: Span,
    pub visible_rows: Span,
    pub candidates: Region,
    /// Brings every shard's candidates for this rank's jobs.
    pub transfer: Transfer,
}

impl Builder<'_> {
    pub fn in_place_scoring(&mut self, routes: &Chosen, jobs: &Jobs) -> Result<Option<InPlace>> {
        let (step, topology, place) = (self.step, self.topology, self.place);
        let order = ScoringOrder {
            jobs,
            group: topology.group(Axis::IndexerShard, self.rank),
            tp: topology.tp(),
            pcp_rank: place.pcp,
        };
        let total = order.rows(true) + order.rows(false);
        if total == 0 {
            return Ok(None);
        }
        let pieces = |held: bool| {
            order.jobs(held).flat_map(move |(lane, rank)| {
                let holder = if held { place.pcp } else { rank / topology.tp() };
                lane.job_pieces((step, routes), holder, jobs.get(lane, rank).tokens.clone())
            })
        };
        let held = self.pick(pieces(true).map(|piece| piece.tokens()))?;
        let (group, own) = (order.group, order.group.index());
        let crosses_pcp = group.rank(0) / topology.tp() != group.rank(group.size() - 1) / topology.tp();
        let moves =
            crosses_pcp && group.ranks().any(|rank| !jobs.get(Lane::OWN_IN_PLACE, rank).tokens.is_empty());
        let staged = (moves || matches!(held, Pick::List(_)))
            .then(|| self.region(total, self.records.index_query.bytes));
        let queries = staged.filter(|_| moves).map(|staged| {
            let [_, own_rows] = order.member_rows(own);
            let foreign = |member| !order.holds(Lane::OWN_IN_PLACE, group.rank(member));
            let sends = |member| [if foreign(member) { own_rows.clone() } else { 0..0 }];
            let mut next = 0;
            let recvs = |member| {
                advance(
                    &mut next,
                    if foreign(member) {
                        jobs.get(Lane::OWN_IN_PLACE, group.rank(member)).tokens.len()
                    } else {
                        0
                    },
                )
            };
            let (local, received) = (staged.rows(0..held.len()), staged.rows(held.len()..total));
            self.uneven(("indexer queries", Axis::IndexerShard), (local, sends), (received, recvs))
        });

        let (all, sharding, shard) =
            (pieces(true).chain(pieces(false)), topology.indexer_sharding(), place.indexer_shard);
        let rows = self.row_lists(all.clone(), group.size(), &Keys { sharding, shard, gathered: None })?;
        let visible = |piece: Piece| {
            piece.positions().map(move |x| piece.request.map_or(0, |_| sharding.local_len(shard, x + 1)))
        };
        let visible_counts = self.words.padded(total, all.clone().flat_map(visible), 0)?;
        let row_of = all.enumerate().flat_map(|(row, piece)| std::iter::repeat_n(row, piece.len));
        let visible_rows = self.words.padded(total, row_of, 0)?;
        let pairs = self.words.get(visible_counts).iter().map(|&count| count as u64).sum();

        let merged = order.member_rows(own).iter().map(Range::len).sum::<usize>();
        let candidates = self.region(total, self.records.candidates.bytes);
        let received = self.region(group.size() * merged, candidates.record);
        let name = ("top-k candidates", Axis::IndexerShard);
        let even = group.ranks().all(|rank| {
            jobs.get(Lane::REPLICATED_IN_PLACE, rank).tokens.len() == merged
                && jobs.get(Lane::OWN_IN_PLACE, rank).tokens.is_empty()
        });
        let transfer = match even {
            true => self.even(name.0, name.1, Shares::AllToAll, candidates, received),
            false => {
                let recvs = |member| member * merged..(member + 1) * merged;
                self.uneven(name, (candidates, |member| order.member_rows(member)), (received, recvs))?
            }
        };
        let scoring = Scoring { held, staged, rows, pairs };
        Ok(Some(InPlace {
            queries: queries.transpose()?,
            scoring,
            visible_counts,
            visible_rows,
            candidates,
            transfer,
        }))
    }
}

/// The order in which a rank scores its shard group's jobs: those whose queries it holds, then the others.
#[derive(Clone, Copy)]
struct ScoringOrder<'j> {
    jobs: &'j Jobs,
    group: Group,
    tp: usize,
    pcp_rank: usize,
}

impl<'j> ScoringOrder<'j> {
    fn holds(self, lane: Lane, rank: usize) -> bool {
        lane.replicated || rank / self.tp == self.pcp_rank
    }

    fn jobs(self, held: bool) -> impl Iterator<Item = (Lane, usize)> + Clone + use<'j> {
        let all = self
            .group
            .ranks()
            .flat_map(|rank| [(Lane::REPLICATED_IN_PLACE, rank), (Lane::OWN_IN_PLACE, rank)]);
        all.filter(move |&(lane, rank)| self.holds(lane, rank) == held)
    }

    fn rows(self, held: bool) -> usize {
        self.jobs(held).map(|(lane, rank)| self.jobs.get(lane, rank).tokens.len()).sum()
    }

    /// Where a member's two jobs lie in the order.
    fn member_rows(self, member: usize) -> [Range<usize>; 2] {
        let (mut rows, mut next) = ([0..0, 0..0], 0);
        for (lane, rank) in self.jobs(true).chain(self.jobs(false)) {
            let job = advance(&mut next, self.jobs.get(lane, rank).tokens.len());
            if rank == self.group.rank(member) {
                rows[usize::from(!lane.replicated)] = job;
            }
        }
        rows
    }
}
