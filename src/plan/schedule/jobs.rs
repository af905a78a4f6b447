//! The query split: which rank produces the selection of which tokens.
//!
//! Tokens to score fall into four *lanes*. The ranks that hold a lane's tokens form *teams*; each team selects for
//! the whole lane once, a consecutive *job* on each member, and shares the result. With the split on, all holders
//! are one team. With it off, a team is one rank, or the holders in one shard group where shards score in place.

use std::ops::Range;

use super::builder::Builder;
use super::routes::{Chosen, Route};
use crate::error::{Result, reserve};
use crate::plan::step::{Piece, Step};
use crate::plan::{LayerConfig, QuerySplit};
use crate::topology::{Axis, Topology};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lane {
    /// The tokens are on every PCP rank. Otherwise each PCP rank has a lane of its own.
    pub replicated: bool,
    /// Each shard scores its keys, and the job's rank merges. Otherwise that rank scores all keys.
    pub in_place: bool,
}

/// In the order of a rank's results: what one operator call gives is adjacent, and the widest audience is first.
pub(super) const LANES: [Lane; 4] = [
    Lane { replicated: true, in_place: false },
    Lane { replicated: false, in_place: false },
    Lane::REPLICATED_IN_PLACE,
    Lane::OWN_IN_PLACE,
];

impl Lane {
    pub const REPLICATED_IN_PLACE: Self = Self { replicated: true, in_place: true };
    pub const OWN_IN_PLACE: Self = Self { replicated: false, in_place: true };

    /// Its place in [`LANES`].
    pub fn index(self) -> usize {
        2 * usize::from(self.in_place) + usize::from(!self.replicated)
    }

    /// The lane of a piece, and the part of it that is scored.
    pub fn of(piece: Piece, routes: &Chosen) -> (Self, Piece) {
        let in_place = routes.of(&piece).indexer == Some(Route::MoveQueries);
        (Self { replicated: piece.replicated, in_place }, piece.part(routes.unscored(&piece)..piece.len))
    }

    /// The lane's tokens, as `pcp_rank` holds them.
    fn pieces<'s>(
        self,
        step: &'s Step,
        routes: &'s Chosen,
        pcp_rank: usize,
    ) -> impl Iterator<Item = Piece> + Clone + 's {
        let parts = step.pieces(pcp_rank).map(|piece| Self::of(piece, routes));
        parts.filter_map(move |(lane, part)| (lane == self && part.len > 0).then_some(part))
    }

    /// The tokens `job` of the lane.
    pub fn job_pieces<'s>(
        self,
        (step, routes): (&'s Step, &'s Chosen),
        pcp_rank: usize,
        job: Range<usize>,
    ) -> impl Iterator<Item = Piece> + Clone + 's {
        let pieces = self
            .pieces(step, routes, pcp_rank)
            .scan(0, |next, piece| Some((super::transfer::advance(next, piece.len), piece)));
        let (start, end) = if job.is_empty() { (0, 0) } else { (job.start, job.end) };
        let overlapping = pieces
            .take_while(move |(tokens, _)| tokens.start < end)
            .filter(move |(tokens, _)| start < tokens.end);
        overlapping.map(move |(tokens, piece)| {
            piece.part(start.saturating_sub(tokens.start)..end.min(tokens.end) - tokens.start)
        })
    }
}

/// Ranks of a stage, `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Team {
    first: usize,
    stride: usize,
    pub size: usize,
}

impl Team {
    fn new(topology: &Topology, lane: Lane, split: bool, rank: usize) -> Self {
        let tp = topology.tp();
        let holders =
            if lane.replicated { 0..topology.stage_size() } else { rank / tp * tp..(rank / tp + 1) * tp };
        let group = topology.group(Axis::IndexerShard, rank);
        let (first, stride) = (group.rank(0), group.rank(1) - group.rank(0));
        match (split, lane.in_place) {
            (true, _) => Self { first: holders.start, stride: 1, size: holders.len() },
            (false, true) if lane.replicated => Self { first, stride, size: group.size() },
            (false, true) if stride == 1 => {
                let (first, end) = (first.max(holders.start), (first + group.size()).min(holders.end));
                Self { first, stride, size: end - first }
            }
            (false, _) => Self { first: rank, stride: 1, size: 1 },
        }
    }

    pub fn ranks(self) -> impl Iterator<Item = usize> + Clone {
        (0..self.size).map(move |member| self.first + member * self.stride)
    }
}

/// One rank's job in one lane.
#[derive(Clone, Debug)]
pub(super) struct Job {
    pub team: Team,
    pub tokens: Range<usize>,
    /// The tokens of the whole lane.
    pub lane_tokens: usize,
}

/// A piece of a lane, and what comes before it.
struct Stretch {
    tokens_before: usize,
    pairs_before: u64,
    piece: Piece,
}

/// The pairs of a piece's first `tokens` tokens.
pub(super) fn pairs(piece: &Piece, tokens: usize) -> u64 {
    let (tokens, start) = (tokens as u64, piece.start_pos as u64);
    if piece.request.is_some() { tokens * start + tokens * (tokens + 1) / 2 } else { 0 }
}

/// Every rank's jobs.
pub(super) struct Jobs {
    /// By lane, then by rank.
    jobs: [Vec<Job>; 4],
    stretches: Vec<Stretch>,
    /// For each rank and lane, where this rank finds that job's results.
    pub result_rows: Vec<[usize; 4]>,
}

impl Jobs {
    pub fn new(config: &LayerConfig) -> Result<Self> {
        let ranks = config.topology.stage_size();
        let lane = || reserve(ranks, "jobs");
        Ok(Self {
            jobs: [lane()?, lane()?, lane()?, lane()?],
            stretches: reserve(config.limits.row_capacity(&config.topology) + 1, "rows")?,
            result_rows: vec![[0; 4]; ranks],
        })
    }

    pub fn get(&self, lane: Lane, rank: usize) -> &Job {
        &self.jobs[lane.index()][rank]
    }

    pub fn assign(&mut self, plan: &Builder<'_>, routes: &Chosen) {
        let topology = plan.topology;
        for lane in LANES {
            self.jobs[lane.index()].clear();
            let holders = if lane.replicated { topology.stage_size() } else { topology.tp() };
            for first in (0..topology.stage_size()).step_by(holders) {
                let (tokens, total) = self.measure(lane.pieces(plan.step, routes, first / topology.tp()));
                let split = plan.splits(lane, first, tokens, total);
                for rank in first..first + holders {
                    let team = Team::new(&topology, lane, split, rank);
                    let cut = |member: usize| match plan.step.graph {
                        _ if member == team.size => tokens,
                        Some(_) => tokens * member / team.size,
                        None => self
                            .tokens_within((u128::from(total) * member as u128 / team.size as u128) as u64),
                    };
                    let member = (rank - team.first) / team.stride;
                    let job = Job { team, tokens: cut(member)..cut(member + 1), lane_tokens: tokens };
                    self.jobs[lane.index()].push(job);
                }
            }
        }
    }

    /// Records a lane's pieces, and returns its tokens and pairs.
    fn measure(&mut self, pieces: impl Iterator<Item = Piece>) -> (usize, u64) {
        self.stretches.clear();
        pieces.fold((0, 0), |(tokens_before, pairs_before), piece| {
            self.stretches.push(Stretch { tokens_before, pairs_before, piece });
            (tokens_before + piece.len, pairs_before + pairs(&piece, piece.len))
        })
    }

    /// The leading tokens of the measured lane whose pairs come closest to `budget`.
    fn tokens_within(&self, budget: u64) -> usize {
        let reached = self.stretches.partition_point(|stretch| stretch.pairs_before <= budget);
        let Some(Stretch { tokens_before, pairs_before, piece }) = self.stretches[..reached].last() else {
            return 0;
        };
        // A token is taken while the budget passes its midpoint.
        let (mut low, mut high) = (0, piece.len);
        while low < high {
            let token = low.midpoint(high);
            if pairs(piece, token) + pairs(piece, token + 1) < 2 * (budget - pairs_before) {
                low = token + 1
            } else {
                high = token
            }
        }
        tokens_before + low
    }
}

impl Builder<'_> {
    /// Whether the holders of a lane, from rank `first` on, act as one team.
    fn splits(&self, lane: Lane, first: usize, tokens: usize, pairs: u64) -> bool {
        let LayerConfig { routing, shape, topology, .. } = self.config;
        if routing.query_split != QuerySplit::Auto {
            return routing.query_split == QuerySplit::On;
        }
        let pairs = self.step.graph.map_or(pairs as f64, |graph| tokens as f64 * graph.context as f64);
        let [apart, together] = [false, true].map(|split| Team::new(topology, lane, split, first).size);
        let ways = together.div_ceil(apart).min(tokens).max(1) as f64;
        let scorers = if lane.in_place { topology.indexer_shards() } else { 1 };
        let flops = pairs * (2 * shape.index_heads * shape.index_dim) as f64 / scorers as f64;
        let saved_us = flops * (1.0 - 1.0 / ways) / (routing.indexer_tflops * 1e6);
        let gather_us = (tokens * self.records.indices.bytes) as f64 / (routing.link_gb_per_s * 1e3);
        // A team of several ranks already pays for a collective.
        saved_us > gather_us + if apart > 1 { 0.0 } else { routing.collective_latency_us }
    }
}
