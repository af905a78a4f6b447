//! Which way each request's queries meet its keys, before the workspace has its say.

use strum::IntoStaticStr;

use super::super::program::PatternKind;
use super::super::time::{Estimate, Prices, fastest};
use super::division::Attending;
use super::history::Taken;
use super::scoring::Scoring;
use super::setting::Setting;
use crate::config::{CacheLayout, Routes};
use crate::plan::{BlockSet, Entry, Step};
use crate::topology::Axis;

/// How a request's queries meet the keys of one cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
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

impl RequestRoutes {
    pub(super) const IDLE: Self = Self { attention: Route::Local, indexer: None };
}

impl Route {
    pub(super) fn over(cache: &CacheLayout, moves_queries: bool) -> Self {
        match cache.sharding.shards() {
            1 => Self::Local,
            _ if moves_queries => Self::MoveQueries,
            _ => Self::GatherHistory,
        }
    }
}

/// Latency and shared prefixes tie the requests' choices together, so rules for the whole batch are compared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rule {
    GatherAll,
    MoveAll,
    /// Each request takes the route that is cheaper for it alone.
    Cheaper,
    /// Each request with history to gather moves its queries instead.
    MoveHistories,
    /// Prefills gather, and decodes take their cheaper route.
    GatherPrefills,
}

/// What one more block and one more token cost, once a pass is large.
#[derive(Clone, Copy, Default)]
pub(super) struct Margins {
    gathered_block: f64,
    /// Moving a token, beyond attending for it at home: for a replicated one, and for one that PCP splits.
    moved_replicated: f64,
    moved_own: f64,
}

impl Margins {
    pub fn new(setting: &Setting, prices: &Prices) -> Self {
        const MANY: usize = 1024;
        let pcp = setting.config.topology.pcp() as f64;
        let token = |attending| {
            let best = setting.best_division(prices, attending, MANY, usize::MAX);
            best.map_or(0.0, |(_, estimate)| estimate.cautious() / MANY as f64)
        };
        let at_home = token(Attending::AtHome);
        Self {
            gathered_block: gather_estimate(prices, &setting.main, MANY).cautious() / MANY as f64,
            moved_replicated: token(Attending::MovedReplicated) - at_home,
            moved_own: (token(Attending::MovedOwn) - at_home) / pcp,
        }
    }

    fn moving_is_cheaper(&self, entry: &Entry, blocks: usize) -> bool {
        let token = if entry.replicated { self.moved_replicated } else { self.moved_own };
        entry.scheduled as f64 * token < blocks as f64 * self.gathered_block
    }
}

fn gather_estimate(prices: &Prices, cache: &CacheLayout, blocks: usize) -> Estimate {
    if blocks == 0 {
        return Estimate::default();
    }
    let sent = blocks as f64 * cache.block_bytes() as f64;
    let received = sent * (cache.sharding.shards() - 1) as f64;
    Estimate::overhead(prices.other(sent) + prices.collective(PatternKind::AllGather, cache.axis, received))
}

/// Chooses the routes of an eager step.
pub(super) struct Router<'a> {
    pub setting: &'a Setting,
    pub step: &'a Step,
    pub taken: Taken,
    /// By the prices that choose routes, and by bytes.
    pub route_margins: Margins,
    pub byte_margins: Margins,
}

impl Router<'_> {
    pub fn attention_rule(&self, blocks: &mut BlockSet) -> Rule {
        let config = &self.setting.config;
        // One route for every token is the only way to the same bits, as the batch decides how a prompt is chunked.
        if config.batch_invariant || config.topology.dcp() == 1 {
            return Rule::MoveAll;
        }
        if config.routing.routes == Routes::Gather {
            return if self.step.has_prefill() { Rule::GatherAll } else { Rule::MoveAll };
        }
        let mut priced = |rule| {
            let totals = self.totals(rule, blocks);
            (rule, totals)
        };
        let cheaper = priced(Rule::Cheaper);
        let gather_all = priced(Rule::GatherAll);
        let prices = self.setting.route_prices();
        let bytes = |totals: &Totals| totals.estimate(self.setting, &self.setting.byte_prices).overhead;
        // Decodes give up their own route only if that also saves bytes, as it does over a shared prefix.
        let may_gather_all = bytes(&gather_all.1) < bytes(&cheaper.1);
        let has_prefill = self.step.has_prefill();
        let rules = [
            has_prefill.then(|| priced(Rule::GatherPrefills)),
            Some(cheaper),
            Some(priced(Rule::MoveHistories)),
            may_gather_all.then_some(gather_all),
        ];
        let estimates =
            rules.into_iter().flatten().map(|(rule, totals)| (rule, totals.estimate(self.setting, prices)));
        fastest(estimates).map_or(Rule::Cheaper, |(rule, _)| rule)
    }

    pub fn moves_queries(&self, rule: Rule, request: usize) -> bool {
        let entry = &self.step.requests[request];
        let blocks = || self.taken.blocks(self.step, request).len();
        let cheaper = || {
            let saves_bytes = || self.byte_margins.moving_is_cheaper(entry, blocks());
            self.route_margins.moving_is_cheaper(entry, blocks()) || (!entry.is_prefill && saves_bytes())
        };
        match rule {
            Rule::GatherAll => false,
            Rule::MoveAll => true,
            Rule::Cheaper => cheaper(),
            Rule::MoveHistories => blocks() > 0,
            Rule::GatherPrefills => !entry.is_prefill && cheaper(),
        }
    }

    fn totals(&self, rule: Rule, blocks: &mut BlockSet) -> Totals {
        let step = self.step;
        let gathering = step.active_requests().filter(|&request| !self.moves_queries(rule, request));
        blocks.fill(gathering.map(|request| self.taken.blocks(step, request)), step.blocks_needed);
        let mut totals = Totals { gathered_blocks: blocks.ids().len(), ..Totals::default() };
        for request in step.active_requests() {
            totals.add(step, &step.requests[request], self.moves_queries(rule, request));
        }
        totals
    }

    /// Whether the shards should score a request's `scored` queries where the keys lie.
    pub fn scores_in_place(&self, request: usize, scored: usize) -> bool {
        let Setting { config, records, index, .. } = self.setting;
        let entry = &self.step.requests[request];
        match config.routing.routes {
            Routes::Gather => return !self.step.has_prefill(),
            Routes::Auto if !entry.is_prefill => return true,
            Routes::Auto | Routes::LeastBytes => {}
        }
        let prices = self.setting.route_prices();
        let shards = config.topology.indexer_shards() as f64;
        let scoring = Scoring { replicated: entry.replicated, in_place: true };
        let crosses_pcp = scoring.holders_in_shard_group(&config.topology) > 1;
        let record = records.candidates.bytes + if crosses_pcp { records.index_query_bytes } else { 0 };
        let bytes = scored as f64 * record as f64;
        let exchange =
            prices.collective(PatternKind::Uneven, Axis::IndexerShard, bytes * (shards - 1.0) / shards);
        let gather = gather_estimate(prices, index, self.taken.blocks(self.step, request).len());
        exchange + prices.other(bytes) < gather.overhead
    }
}

/// The size of each pass of attention.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    gathered_blocks: usize,
    /// For each of [`Attending::ALL`], about the tokens on one PCP rank, and the longest request.
    pub passes: [PassSize; 3],
}

#[derive(Clone, Copy, Default)]
pub(super) struct PassSize {
    pub held: usize,
    pub context: usize,
}

impl Totals {
    pub fn add(&mut self, step: &Step, entry: &Entry, moves: bool) {
        let pass = &mut self.passes[Attending::of(moves, entry.replicated) as usize];
        pass.held += step.tokens_on_a_rank(entry, entry.scheduled);
        pass.context = pass.context.max(entry.seq_len);
    }

    fn estimate(&self, setting: &Setting, prices: &Prices) -> Estimate {
        let passes = Attending::ALL.into_iter().zip(self.passes).filter(|(_, size)| size.held > 0);
        let best = passes.filter_map(|(attending, size)| {
            setting.best_division(prices, attending, size.held, size.context)
        });
        best.fold(gather_estimate(prices, &setting.main, self.gathered_blocks), |sum, (_, pass)| sum + pass)
    }
}
