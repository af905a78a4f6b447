//! How a rank comes by the top-k of each of its tokens.

use std::ops::Range;

use super::builder::{Builder, Pick, Region};
use super::history::{History, Scratch};
use super::jobs::{Jobs, LANES, Lane, pairs};
use super::routes::{Chosen, Route};
use super::rows::{Keys, RowLists};
use super::transfer::advance;
use super::{Shares, Transfer};
use crate::error::Result;
use crate::plan::step::Piece;
use crate::plan::words::Span;
use crate::topology::{Axis, Group};

#[derive(Clone, Debug)]
pub(crate) struct Selection {
    /// The visible keys of each token that needs no scoring. Their rows come first in the pool.
    pub unscored: Span,
    /// The gather of a sharded indexer cache.
    pub history: Option<History>,
    pub whole: Option<Scoring>,
    pub in_place: Option<InPlace>,
    /// Brings this rank's results, if it does not write them to the pool, and its teams' to the end of the pool.
    pub delivery: Option<Transfer>,
    /// This rank's results: those over whole keys, then those merged.
    pub found: Region,
    /// All rows, and each token's among them. None if they are the caller's top-k tensor as they stand.
    pub pool: Option<(Region, Pick)>,
}

/// One call of the indexer.
#[derive(Clone, Debug)]
pub(crate) struct Scoring {
    /// The queries that this rank holds.
    pub held: Pick,
    /// Those, then the ones received. None if the caller's tensors are read in place.
    pub staged: Option<Region>,
    pub rows: RowLists,
    pub pairs: u64,
}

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

impl Selection {
    pub fn transfers(&self) -> impl Iterator<Item = Transfer> + use<> {
        let in_place =
            self.in_place.as_ref().map_or([None; 2], |stage| [stage.queries, Some(stage.transfer)]);
        History::transfers(self.history).chain(in_place.into_iter().flatten()).chain(self.delivery)
    }

    pub fn pairs(&self) -> u64 {
        self.whole
            .iter()
            .chain(self.in_place.as_ref().map(|stage| &stage.scoring))
            .map(|scoring| scoring.pairs)
            .sum()
    }
}

impl Builder<'_> {
    pub fn selection(
        &mut self,
        routes: &Chosen,
        jobs: &mut Jobs,
        scratch: &mut Scratch,
    ) -> Result<Selection> {
        jobs.assign(self, routes);
        let (step, topology, place) = (self.step, self.topology, self.place);
        let gathers = |request: usize| routes.requests()[request].indexer == Some(Route::GatherHistory);
        let cache = (topology.indexer_sharding(), self.config.index_planes());
        let gather = routes.any(|routes| routes.indexer == Some(Route::GatherHistory));
        let gather = gather
            .then(|| self.history(("indexer keys", Axis::IndexerShard), cache, gathers, scratch))
            .transpose()?;
        let keys = Keys {
            sharding: topology.indexer_sharding(),
            shard: place.indexer_shard,
            gathered: gather.as_ref().map(|g| &g.1),
        };
        let whole = self.whole_scoring(routes, jobs, &keys)?;
        let in_place = self.in_place_scoring(routes, jobs)?;

        let short = step.pieces(place.pcp).map(|piece| piece.part(0..routes.unscored(&piece)));
        let counts = short
            .clone()
            .flat_map(|piece| piece.positions().map(move |x| piece.request.map_or(0, |_| x + 1)));
        let unscored = self.words.padded(short.map(|piece| piece.len).sum(), counts, 0)?;
        let (pool, found, delivery) = self.delivery(jobs, unscored.len)?;
        let order = self.pool_order(routes, jobs)?;
        let direct = delivery.is_none() && order == Pick::Range(0..pool.rows);
        let history = gather.map(|(history, _)| history);
        Ok(Selection {
            unscored,
            history,
            whole,
            in_place,
            delivery,
            found,
            pool: (!direct).then_some((pool, order)),
        })
    }

    fn whole_scoring<Cache>(
        &mut self,
        routes: &Chosen,
        jobs: &Jobs,
        keys: &Keys<'_, Cache>,
    ) -> Result<Option<Scoring>> {
        let (step, rank, pcp_rank) = (self.step, self.rank, self.place.pcp);
        let job =
            |lane: &Lane| lane.job_pieces((step, routes), pcp_rank, jobs.get(*lane, rank).tokens.clone());
        let pieces = LANES[..2].iter().flat_map(job);
        let held = self.pick(pieces.clone().map(|piece| piece.tokens()))?;
        if held.len() == 0 {
            return Ok(None);
        }
        let staged =
            matches!(held, Pick::List(_)).then(|| self.region(held.len(), self.records.index_query.bytes));
        let pairs = pieces.clone().map(|piece| pairs(&piece, piece.len)).sum();
        Ok(Some(Scoring { held, staged, rows: self.row_lists(pieces, 1, keys)?, pairs }))
    }

    fn in_place_scoring(&mut self, routes: &Chosen, jobs: &Jobs) -> Result<Option<InPlace>> {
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
        let moves = crosses_pcp && group.ranks().any(|rank| !jobs.get(LANES[3], rank).tokens.is_empty());
        let staged = (moves || matches!(held, Pick::List(_)))
            .then(|| self.region(total, self.records.index_query.bytes));
        let queries = staged.filter(|_| moves).map(|staged| {
            let [_, own_rows] = order.member_rows(own);
            let foreign = |member| !order.holds(LANES[3], group.rank(member));
            let sends = |member| [if foreign(member) { own_rows.clone() } else { 0..0 }];
            let mut next = 0;
            let recvs = |member| {
                advance(
                    &mut next,
                    if foreign(member) { jobs.get(LANES[3], group.rank(member)).tokens.len() } else { 0 },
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
            jobs.get(LANES[2], rank).tokens.len() == merged && jobs.get(LANES[3], rank).tokens.is_empty()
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

    /// Lays the pool out after its `unscored` rows. Returns it, this rank's results and the collective between them.
    fn delivery(&mut self, jobs: &mut Jobs, unscored: usize) -> Result<(Region, Region, Option<Transfer>)> {
        let (topology, rank, record) = (self.topology, self.rank, self.records.indices.bytes);
        let is_shared =
            |lane: Lane, rank| jobs.get(lane, rank).lane_tokens > 0 && jobs.get(lane, rank).team.size > 1;
        let shares_any = |replicated: bool, rank| {
            LANES.iter().any(|&lane| lane.replicated == replicated && is_shared(lane, rank))
        };
        let axis = match shares_any(true, rank) {
            true => Some(Axis::Stage),
            false => {
                topology.group(Axis::Tp, rank).ranks().any(|rank| shares_any(false, rank)).then_some(Axis::Tp)
            }
        };
        let group = axis.map(|axis| topology.group(axis, rank));
        let givers = || group.into_iter().flat_map(Group::ranks).chain(group.is_none().then_some(rank));

        let mut end = unscored;
        for (giver, lane) in givers().flat_map(|giver| LANES.map(|lane| (giver, lane))) {
            let rows = advance(&mut end, given(jobs, lane, giver, rank));
            jobs.result_rows[giver][lane.index()] = rows.start;
        }
        let (jobs, pool) = (&*jobs, self.region(end, record));
        let results = pool.rows(unscored..end);
        let Some((axis, group)) = axis.zip(group) else { return Ok((pool, results, None)) };

        let found_by = |rank| LANES.iter().map(|&lane| jobs.get(lane, rank).tokens.len()).sum::<usize>();
        let found = self.region(found_by(rank), record);
        let to_all = |giver| {
            LANES
                .iter()
                .map(|&lane| jobs.get(lane, giver))
                .all(|job| job.tokens.is_empty() || job.team.size == group.size())
        };
        let name = "top-k indices";
        if group.ranks().all(|giver| to_all(giver) && found_by(giver) == found.rows) {
            return Ok((pool, found, Some(self.even(name, axis, Shares::AllGather, found, results))));
        }
        let sends = |member| {
            let mut next = 0;
            LANES.map(|lane| {
                let start = advance(&mut next, jobs.get(lane, rank).tokens.len()).start;
                start..start + given(jobs, lane, rank, group.rank(member))
            })
        };
        let mut next = 0;
        let recvs = |member| {
            advance(&mut next, LANES.iter().map(|&lane| given(jobs, lane, group.rank(member), rank)).sum())
        };
        Ok((pool, found, Some(self.uneven((name, axis), (found, sends), (results, recvs))?)))
    }

    /// Each token's row in the pool.
    fn pool_order(&mut self, routes: &Chosen, jobs: &Jobs) -> Result<Pick> {
        let (step, rank, pcp_rank) = (self.step, self.rank, self.place.pcp);
        let mut lane_rows = LANES.map(|lane| {
            jobs.get(lane, rank).team.ranks().flat_map(move |giver| {
                let first = jobs.result_rows[giver][lane.index()];
                first..first + jobs.get(lane, giver).tokens.len()
            })
        });
        let mut unscored_rows = 0..;
        let span = self.words.list(step.tokens(pcp_rank), |order| {
            for piece in step.pieces(pcp_rank) {
                let (lane, scored) = Lane::of(piece, routes);
                let (short, long) = order[piece.tokens()].split_at_mut(piece.len - scored.len);
                short.iter_mut().zip(&mut unscored_rows).for_each(|(entry, row)| *entry = row);
                long.iter_mut()
                    .zip(&mut lane_rows[lane.index()])
                    .for_each(|(entry, row)| *entry = row as i32);
            }
        })?;
        if !self.words.get(span).iter().zip(0..).all(|(&row, token)| row == token) {
            return Ok(Pick::List(span));
        }
        self.words.discard(span);
        Ok(Pick::Range(0..span.len))
    }
}

/// The results of one lane that `taker` gets from `giver`.
fn given(jobs: &Jobs, lane: Lane, giver: usize, taker: usize) -> usize {
    let job = jobs.get(lane, giver);
    if job.team == jobs.get(lane, taker).team { job.tokens.len() } else { 0 }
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
        let all = self.group.ranks().flat_map(|rank| [(LANES[2], rank), (LANES[3], rank)]);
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
