//! Which way each request's queries meet its keys. Choices use the global batch only, never this rank's place.

use super::builder::Builder;
use super::history::gathered_blocks;
use crate::error::{Result, reserve};
use crate::plan::step::{Entry, Piece};
use crate::plan::tables::BlockSet;
use crate::plan::{Plane, QuerySplit, Routes};

/// How a request's queries meet the keys of one cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Nothing moves: the cache is not sharded, or the request sees no keys.
    Local,
    /// The keys come to the queries.
    GatherHistory,
    /// The queries go to the shards, and the results are merged.
    MoveQueries,
}

/// One request's routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct RequestRoutes {
    /// For attention, over the main cache.
    pub attention: Route,
    /// For the indexer. None if no query sees more than K keys, so that there is nothing to score.
    pub indexer: Option<Route>,
}

const IDLE: RequestRoutes = RequestRoutes { attention: Route::Local, indexer: None };

pub(super) struct Chosen {
    requests: Vec<RequestRoutes>,
    padding: RequestRoutes,
    /// Earlier positions select all that they see.
    first_scored: usize,
}

impl Chosen {
    pub fn new(max_requests: usize) -> Result<Self> {
        Ok(Self { requests: reserve(max_requests, "routes")?, padding: IDLE, first_scored: 0 })
    }

    pub fn requests(&self) -> &[RequestRoutes] {
        &self.requests
    }

    pub fn of(&self, piece: &Piece) -> RequestRoutes {
        piece.request.map_or(self.padding, |request| self.requests[request])
    }

    /// Whether any token takes a route, or in a captured step could.
    pub fn any(&self, takes: impl Fn(RequestRoutes) -> bool) -> bool {
        takes(self.padding) || self.requests.iter().copied().any(takes)
    }

    /// The leading tokens of a piece that need no scoring.
    pub fn unscored(&self, piece: &Piece) -> usize {
        self.of(piece)
            .indexer
            .map_or(piece.len, |_| self.first_scored.saturating_sub(piece.start_pos).min(piece.len))
    }

    pub fn choose(&mut self, plan: &Builder<'_>, index_scores: bool, blocks: &mut BlockSet) {
        let (step, routing, topology) = (plan.step, plan.config.routing, plan.topology);
        let sharded = |shards: usize, route| if shards > 1 { route } else { Route::Local };
        let index_route = |moves| sharded(topology.indexer_shards(), route(moves && index_scores));
        self.requests.clear();
        if step.graph.is_some() {
            let attention = sharded(topology.dcp(), Route::MoveQueries);
            (self.padding, self.first_scored) =
                (RequestRoutes { attention, indexer: Some(index_route(true)) }, 0);
            return self.requests.resize(step.requests.len(), self.padding);
        }

        let upstream = routing.routes == Routes::Gather && routing.query_split == QuerySplit::Off;
        (self.padding, self.first_scored) = (IDLE, if upstream { 0 } else { plan.config.shape.topk });
        let (costs, decode_step) = (Costs::new(plan), !step.has_prefill());
        let policy = match routing.routes {
            Routes::Gather if decode_step => Policy::MoveAll,
            Routes::Gather => Policy::GatherAll,
            _ if topology.dcp() == 1 => Policy::GatherAll,
            _ => costs.best_policy(blocks),
        };
        for (request, entry) in step.requests.iter().enumerate() {
            let scored = entry.seq_len.saturating_sub(entry.computed.max(self.first_scored));
            let scores_in_place = match routing.routes {
                Routes::Gather => decode_step,
                Routes::Auto if !entry.is_prefill => true,
                _ => costs.scoring_in_place_is_smaller(request, scored),
            };
            let attention = sharded(topology.dcp(), route(costs.moves_queries(policy, request)));
            let routes =
                RequestRoutes { attention, indexer: (scored > 0).then(|| index_route(scores_in_place)) };
            self.requests.push(if entry.seq_len > 0 { routes } else { IDLE });
        }
    }
}

fn route(moves_queries: bool) -> Route {
    if moves_queries { Route::MoveQueries } else { Route::GatherHistory }
}

/// Latency and shared prefixes tie the requests' choices together, so whole-batch policies are compared.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Policy {
    /// Each request takes its route with fewer bytes.
    Smaller,
    /// Each request with history to gather moves its queries instead.
    MoveHistories,
    /// Prefills gather, and decodes take their route with fewer bytes.
    GatherPrefills,
    GatherAll,
    MoveAll,
}

/// Estimates of the bytes that the busiest rank receives.
struct Costs<'p, 'a> {
    plan: &'p Builder<'a>,
    /// For one gathered block of the main cache.
    block: f64,
    /// For one token that moves: split over PCP ranks, and replicated.
    token: [f64; 2],
}

impl<'p, 'a> Costs<'p, 'a> {
    fn new(plan: &'p Builder<'a>) -> Self {
        let (topology, records) = (plan.topology, plan.records);
        let [pcp, dcp, head_groups] =
            [topology.pcp(), topology.dcp(), topology.dcp_head_groups()].map(|n| n as f64);
        let [query, partial, indices] =
            [records.query.bytes, records.partial.bytes, records.indices.bytes].map(|n| n as f64);
        let split = ((dcp - 1.0) * (query + partial) + (pcp - 1.0) * indices) / pcp;
        let replicated = (head_groups - 1.0) * query + (head_groups + pcp - 2.0) * partial;
        let block = (dcp - 1.0) * topology.block_size() as f64 * row_bytes(plan.config.main_planes());
        Self { plan, block, token: [split, replicated] }
    }

    fn history(&self, request: usize) -> &'a [i32] {
        gathered_blocks(self.plan.step, self.plan.config, request)
    }

    fn moved(&self, entry: &Entry) -> f64 {
        entry.scheduled as f64 * self.token[usize::from(entry.replicated)]
    }

    fn moves_queries(&self, policy: Policy, request: usize) -> bool {
        let entry = &self.plan.step.requests[request];
        let smaller = || self.moved(entry) < self.history(request).len() as f64 * self.block;
        match policy {
            Policy::Smaller => smaller(),
            Policy::MoveHistories => !self.history(request).is_empty(),
            Policy::GatherPrefills => !entry.is_prefill && smaller(),
            Policy::GatherAll => false,
            Policy::MoveAll => true,
        }
    }

    /// The bytes and the collectives of a policy.
    fn total(&self, policy: Policy, blocks: &mut BlockSet) -> (f64, usize) {
        let (step, topology) = (self.plan.step, self.plan.topology);
        let active = || (0..step.requests.len()).filter(|&request| step.requests[request].seq_len > 0);
        let gathering = active().filter(|&request| !self.moves_queries(policy, request));
        blocks.fill(gathering.map(|request| self.history(request)), step.blocks_needed);
        let (mut bytes, mut moves, mut splits) = (blocks.ids().len() as f64 * self.block, false, false);
        for entry in active()
            .filter(|&request| self.moves_queries(policy, request))
            .map(|request| &step.requests[request])
        {
            bytes += self.moved(entry);
            (moves, splits) = (true, splits || !entry.replicated);
        }
        let gathers = if blocks.ids().is_empty() { 0 } else { self.plan.config.main_planes().count() };
        let sends_queries = splits || (moves && topology.dcp_head_groups() > 1);
        (bytes, gathers + usize::from(sends_queries) + usize::from(splits) + usize::from(moves))
    }

    fn best_policy(&self, blocks: &mut BlockSet) -> Policy {
        let policies = [Policy::Smaller, Policy::MoveHistories, Policy::GatherPrefills, Policy::GatherAll];
        let totals = policies.map(|policy| (policy, self.total(policy, blocks)));
        // Decodes give up their own route only to save bytes, as they do over a shared prefix, never for latency.
        let allowed = totals
            .iter()
            .filter(|(policy, (bytes, _))| *policy != Policy::GatherAll || *bytes < totals[0].1.0);
        let cost =
            |&(bytes, collectives): &(f64, usize)| bytes + collectives as f64 * self.plan.latency_in_bytes();
        allowed
            .min_by(|a, b| cost(&a.1).total_cmp(&cost(&b.1)))
            .map_or(Policy::Smaller, |&(policy, _)| policy)
    }

    fn scoring_in_place_is_smaller(&self, request: usize, scored: usize) -> bool {
        let (plan, topology) = (self.plan, self.plan.topology);
        let (shards, block_rows) =
            (topology.indexer_shards() as f64, topology.indexer_sharding().block_rows());
        let keys = (self.history(request).len() * block_rows) as f64
            * (shards - 1.0)
            * row_bytes(plan.config.index_planes());
        // A shard group that spans PCP ranks must also be sent the queries of a split request.
        let crosses_pcp = !topology.dcp_head_groups().is_multiple_of(topology.indexer_shards());
        let sent = if crosses_pcp && !plan.step.requests[request].replicated {
            plan.records.index_query.bytes
        } else {
            0
        };
        scored as f64 * (plan.records.candidates.bytes + sent) as f64 * (shards - 1.0) / shards < keys
    }
}

fn row_bytes(planes: impl Iterator<Item = Plane>) -> f64 {
    planes.map(|plane| plane.row_bytes() as f64).sum()
}

impl Builder<'_> {
    /// The bytes that one more collective is worth.
    pub fn latency_in_bytes(&self) -> f64 {
        let routing = self.config.routing;
        if routing.routes == Routes::LeastBytes {
            0.0
        } else {
            routing.collective_latency_us * routing.link_gb_per_s * 1e3
        }
    }
}
