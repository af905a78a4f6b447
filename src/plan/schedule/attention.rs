//! Where each token attends, and how partial results come back.

use std::ops::Range;

use super::builder::{Builder, Pick, Region};
use super::history::{History, Scratch};
use super::routes::{Chosen, Route};
use super::rows::{Keys, RowLists};
use super::transfer::advance;
use super::{Shares, Transfer};
use crate::error::Result;
use crate::plan::Routes;
use crate::plan::step::Piece;
use crate::topology::Axis;

#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub history: Option<History>,
    /// The tokens that attend on this rank, over the history if there is one. Any moved token between them
    /// has a row without keys, which costs less than packing the others.
    pub local: Option<(Range<usize>, RowLists)>,
    pub shards: Option<Shards>,
}

/// The tokens whose queries move. Each rank orders them as: replicated, its own, then the other PCP ranks'.
#[derive(Clone, Debug)]
pub(crate) struct Shards {
    /// Those that this rank holds.
    pub held: Pick,
    pub rows: RowLists,
    /// The top-k of all of them. None if the caller's tensor is read in place.
    pub topk: Option<Region>,
    pub topk_transfer: Option<Transfer>,
    /// The same as positions in this shard.
    pub local_topk: Region,
    /// The held queries. None if the caller's tensors are read in place.
    pub staged: Option<Region>,
    /// Brings the queries of each head group, one group after another.
    pub queries: Option<Transfer>,
    pub head_groups: usize,
    /// This shard's results, laid out like the queries.
    pub partials: Region,
    /// A first merge within the TP group, and its results.
    pub first_merge: Option<(Transfer, Region)>,
    /// Brings one part of each held token from each member.
    pub last_merge: Transfer,
    /// The merged outputs, if they cannot go straight to the caller's tensor.
    pub merged: Option<Region>,
}

impl Attention {
    pub fn transfers(&self) -> impl Iterator<Item = Transfer> + use<> {
        let moved = self.shards.as_ref().map_or([None; 4], |shards| {
            [
                shards.topk_transfer,
                shards.queries,
                shards.first_merge.map(|(transfer, _)| transfer),
                Some(shards.last_merge),
            ]
        });
        History::transfers(self.history).chain(moved.into_iter().flatten())
    }
}

/// The counts of moved tokens.
#[derive(Clone, Copy)]
struct Moved<'a> {
    replicated: usize,
    /// Each PCP rank's own, as places in this rank's order.
    owned: &'a [Range<usize>],
    held: usize,
    total: usize,
}

impl Moved<'_> {
    fn all_replicated(&self) -> bool {
        self.replicated == self.total
    }

    /// The tokens that `pcp_rank` holds, among results that start at row `first`.
    fn held_by(&self, pcp_rank: usize, first: usize) -> [Range<usize>; 2] {
        [0..self.replicated, self.owned[pcp_rank].clone()].map(|rows| first + rows.start..first + rows.end)
    }
}

impl Builder<'_> {
    pub fn attention(
        &mut self,
        routes: &Chosen,
        owned: &mut Vec<Range<usize>>,
        scratch: &mut Scratch,
    ) -> Result<Attention> {
        let (step, place, sharding) = (self.step, self.place, self.topology.main_sharding());
        let gathers = |request: usize| routes.requests()[request].attention == Route::GatherHistory;
        let cache = (sharding, self.config.main_planes());
        let gather = routes.any(|routes| routes.attention == Route::GatherHistory);
        let gather =
            gather.then(|| self.history(("KV history", Axis::Dcp), cache, gathers, scratch)).transpose()?;

        let stays = |piece: &Piece| routes.of(piece).attention != Route::MoveQueries;
        let hull = step
            .pieces(place.pcp)
            .filter(stays)
            .map(|piece| piece.tokens())
            .reduce(|hull, last| hull.start..last.end);
        let local = hull.map(|hull| {
            let inside = step.pieces(place.pcp).filter(|piece| hull.contains(&piece.token));
            let pieces =
                inside.map(|piece| if stays(&piece) { piece } else { Piece { request: None, ..piece } });
            let keys =
                Keys { sharding, shard: place.dcp, gathered: gather.as_ref().map(|(_, gathered)| gathered) };
            self.row_lists(pieces, 1, &keys).map(|rows| (hull.clone(), rows))
        });
        let local = local.transpose()?;
        let shards =
            routes.any(|routes| routes.attention == Route::MoveQueries).then(|| self.shards(routes, owned));
        Ok(Attention { history: gather.map(|(history, _)| history), local, shards: shards.transpose()? })
    }

    fn shards(&mut self, routes: &Chosen, owned: &mut Vec<Range<usize>>) -> Result<Shards> {
        let (step, topology, place, records) = (self.step, self.topology, self.place, *self.records);
        let moving = |pcp_rank: usize, replicated: bool| {
            let moves = move |piece: &Piece| {
                piece.replicated == replicated && routes.of(piece).attention == Route::MoveQueries
            };
            step.pieces(pcp_rank).filter(moves)
        };
        let count = |pcp_rank, replicated| moving(pcp_rank, replicated).map(|piece| piece.len).sum::<usize>();
        let replicated = count(place.pcp, true);
        let held = replicated + count(place.pcp, false);
        let mut total = held;
        owned.clear();
        owned.extend((0..topology.pcp()).map(|rank| {
            if rank == place.pcp { replicated..held } else { advance(&mut total, count(rank, false)) }
        }));
        let moved = Moved { replicated, owned, held, total };

        let held_pieces = moving(place.pcp, true).chain(moving(place.pcp, false));
        let others =
            (0..topology.pcp()).filter(|&rank| rank != place.pcp).flat_map(|rank| moving(rank, false));
        let keys = Keys { sharding: topology.main_sharding(), shard: place.dcp, gathered: None };
        let rows = self.row_lists(held_pieces.clone().chain(others), 1, &keys)?;
        let pick = self.pick(held_pieces.map(|piece| piece.tokens()))?;
        let is_list = matches!(pick, Pick::List(_));

        let topk = (is_list || !moved.all_replicated()).then(|| self.region(total, records.indices.bytes));
        let topk_transfer =
            topk.filter(|_| !moved.all_replicated()).map(|topk| self.share_topk(topk, moved)).transpose()?;
        let head_groups = topology.dcp_head_groups();
        let sends = head_groups > 1 || !moved.all_replicated();
        let staged = (is_list || sends).then(|| self.region(held, records.query.bytes));
        let queries = staged.filter(|_| sends).map(|staged| self.share_queries(staged, moved)).transpose()?;
        let partials = self.region(head_groups * total, records.partial.bytes);
        let (first_merge, last_merge) = self.merges(partials, moved)?;
        let local_topk = self.region(total, records.indices.bytes);
        let merged = is_list.then(|| self.region(held, records.partial.bytes));
        Ok(Shards {
            held: pick,
            rows,
            topk,
            topk_transfer,
            local_topk,
            staged,
            queries,
            head_groups,
            partials,
            first_merge,
            last_merge,
            merged,
        })
    }

    fn share_topk(&mut self, topk: Region, moved: Moved<'_>) -> Result<Transfer> {
        let own = self.place.pcp;
        let sends = |rank| [if rank == own { 0..0 } else { moved.owned[own].clone() }];
        let recvs = |rank: usize| {
            if rank == own {
                0..0
            } else {
                moved.owned[rank].start - moved.held..moved.owned[rank].end - moved.held
            }
        };
        let (held, others) = (topk.rows(0..moved.held), topk.rows(moved.held..moved.total));
        self.uneven(("top-k of moved queries", Axis::Pcp), (held, sends), (others, recvs))
    }

    fn share_queries(&mut self, staged: Region, moved: Moved<'_>) -> Result<Transfer> {
        let (own, groups) = (self.place.pcp, self.topology.dcp_head_groups());
        let all = self.region(groups * moved.total, staged.record);
        if moved.all_replicated() {
            let axis = if self.topology.pcp() == 1 { Axis::Dcp } else { Axis::Tp };
            return Ok(self.even("queries", axis, Shares::AllGather, staged, all));
        }
        let sends = |member| [if member / groups == own { 0..moved.held } else { moved.owned[own].clone() }];
        let recvs = |member: usize| {
            let (first, rank) = (member % groups * moved.total, member / groups);
            let rows = if rank == own { 0..moved.held } else { moved.owned[rank].clone() };
            first + rows.start..first + rows.end
        };
        self.uneven(("queries", Axis::Dcp), (staged, sends), (all, recvs))
    }

    fn merges(
        &mut self,
        partials: Region,
        moved: Moved<'_>,
    ) -> Result<(Option<(Transfer, Region)>, Transfer)> {
        let (pcp, groups, record) = (self.topology.pcp(), self.topology.dcp_head_groups(), partials.record);
        // Merging within the TP group first spares the other PCP ranks all but one part of a replicated token.
        let most_held = moved.replicated + moved.owned.iter().map(Range::len).max().unwrap_or(0);
        let at_once = (groups * pcp - 1) * most_held;
        let in_two = (groups - 1) * moved.total + (pcp - 1) * most_held;
        let saved = at_once.saturating_sub(in_two) as f64 * record as f64;
        let first =
            (self.config.routing.routes != Routes::Gather && saved > self.latency_in_bytes()).then(|| {
                let received = self.region(partials.rows, record);
                (
                    self.even("partial results", Axis::Tp, Shares::AllToAll, partials, received),
                    self.region(moved.total, record),
                )
            });

        let (source, groups, axis) =
            first.map_or((partials, groups, Axis::Dcp), |(_, merged)| (merged, 1, Axis::Pcp));
        let (name, parts) = (
            if first.is_some() { "merged partial results" } else { "partial results" },
            self.region(groups * pcp * moved.held, record),
        );
        let last = if moved.all_replicated() && (groups == 1 || pcp == 1) {
            self.even(
                name,
                axis,
                if groups == 1 { Shares::AllGather } else { Shares::AllToAll },
                source,
                parts,
            )
        } else {
            let sends = |member: usize| moved.held_by(member / groups, member % groups * moved.total);
            self.uneven(
                (name, axis),
                (source, sends),
                (parts, |member| member * moved.held..(member + 1) * moved.held),
            )?
        };
        Ok((first, last))
    }
}
