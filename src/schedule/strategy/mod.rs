//! Every decision about a step: each request's routes, who works on which tokens and heads, and the waves and tiles.
//!
//! Decisions use the configuration and the global batch, never this rank's place, so all ranks make the same.
//! "As upstream" and "in a graph" are settled here; the lowering only follows.

mod budget;
mod division;
mod history;
mod pools;
mod routes;
mod scoring;
mod setting;
mod tiles;
mod waves;

pub(crate) use budget::{FINGERPRINT_BYTES, Rooms, write_bytes};
pub(crate) use division::{Attending, Division};
pub(crate) use history::{Gathering, HistoryLayout, Taken, Waves};
pub(crate) use pools::StagedPools;
pub use routes::{RequestRoutes, Route};
pub(crate) use scoring::Scoring;
pub(crate) use setting::Setting;
pub(crate) use tiles::{Tiles, even_part};

use super::time::fastest;
use crate::config::{CacheKind, QuerySplit, Routes};
use crate::error::{Result, reserve};
use crate::plan::{BlockSet, Exchange, GraphShape, Piece, Step};
use routes::{Margins, Router, Totals};
use scoring::Load;
use waves::Choice;

pub(crate) struct Strategy {
    choices: Vec<Choice>,
    /// The routes of padding. In a captured step they are those of every token.
    padding: RequestRoutes,
    /// Earlier positions select all that they see, without scoring.
    first_scored: usize,
    pub exchange: Exchange,
    pub main_gathering: Gathering,
    pub index_gathering: Gathering,
    /// For each of [`Scoring::ALL`]: whether it has the query split, if the step has such tokens.
    pub query_splits: [Option<bool>; 4],
    /// Jobs have equal pairs. Otherwise they have equal tokens.
    pub balances_pairs: bool,
    /// For each of [`Attending::ALL`], if the step has such tokens. Padding attends at home.
    pub divisions: [Option<Division>; 3],
    /// Each rank selects for just the tokens that it attends for, so attention need not wait for the whole top-k.
    pub selects_own_slice: bool,
    pub rooms: Rooms,
    /// The room for the indexer's tiles while the first queries travel.
    pub select_room: usize,
    /// By the prices that choose routes, and by bytes.
    margins: [Margins; 2],
}

impl Strategy {
    pub fn new(setting: &Setting) -> Result<Self> {
        let rooms = setting.budget.rooms(0);
        Ok(Self {
            choices: reserve(setting.config.limits.max_requests, "routes")?,
            padding: RequestRoutes::IDLE,
            first_scored: 0,
            exchange: Exchange::default(),
            main_gathering: Gathering::NONE,
            index_gathering: Gathering::NONE,
            query_splits: [None; 4],
            balances_pairs: true,
            divisions: [None; 3],
            selects_own_slice: false,
            rooms,
            select_room: rooms.free,
            margins: [setting.route_prices(), &setting.byte_prices]
                .map(|prices| Margins::new(setting, prices)),
        })
    }

    pub fn routes(&self) -> impl Iterator<Item = RequestRoutes> {
        self.choices.iter().map(|choice| choice.routes)
    }

    pub fn routes_of(&self, piece: &Piece) -> RequestRoutes {
        piece.request.map_or(self.padding, |request| self.choices[request].routes)
    }

    /// The requests whose history a wave gathers in an eager step.
    pub fn gathered_requests(&self, kind: CacheKind, wave: usize) -> impl Iterator<Item = usize> {
        let requests = 0..self.choices.len();
        requests.filter(move |&request| self.choices[request].wave(kind) == Some(wave))
    }

    /// The wave in which a piece of an eager step is served. What is not gathered goes with the first.
    pub fn wave_of(&self, kind: CacheKind, piece: &Piece) -> usize {
        piece.request.and_then(|request| self.choices[request].wave(kind)).unwrap_or(0)
    }

    /// The leading tokens of a piece that need no scoring.
    pub fn unscored(&self, piece: &Piece) -> usize {
        match self.routes_of(piece).indexer {
            _ if self.selects_own_slice => 0,
            Some(_) => self.first_scored.saturating_sub(piece.start_pos).min(piece.len),
            None => piece.len,
        }
    }

    /// Decides for a step that only writes the caches.
    pub fn choose_write_only(&mut self, setting: &Setting, step: &Step) {
        self.exchange = step.exchange(setting.config.routing.routes == Routes::Gather);
        self.rooms = setting.budget.rooms(0);
    }

    pub fn choose(&mut self, setting: &Setting, step: &Step, blocks: &mut BlockSet) {
        self.choose_write_only(setting, step);
        self.choices.clear();
        self.selects_own_slice = false;
        let loads = match step.graph {
            Some(shape) => self.choose_for_graph(setting, step, shape),
            None => self.choose_eagerly(setting, step, blocks),
        };
        for (scoring, load) in Scoring::ALL.into_iter().zip(&loads) {
            self.query_splits[scoring.index()] =
                (load.tokens > 0).then(|| splits_queries(setting, scoring, load));
        }

        self.rooms = setting.budget.rooms(self.main_gathering.bytes + self.index_gathering.bytes);
        let early_queries =
            self.divisions.iter().flatten().filter(|division| !division.stays_put()).map(|division| {
                let bytes = |held| division.bytes(&setting.config, &setting.records, held);
                let held = tiles::most_tokens(step.padded_tokens, self.rooms.attention, bytes);
                division.query_bytes(&setting.records, held)
            });
        self.select_room = self.rooms.free - early_queries.max().unwrap_or(0);
        self.selects_own_slice = self.own_slice_pays(setting, step, &loads);
        self.balances_pairs = step.graph.is_none() && !self.selects_own_slice;
    }

    /// A graph's choices are frozen with its shape, and then serve requests of every length.
    fn choose_for_graph(&mut self, setting: &Setting, step: &Step, shape: GraphShape) -> [Load; 4] {
        let attention = Route::over(&setting.main, true);
        let indexer = Route::over(&setting.index, setting.index_scores);
        self.padding = RequestRoutes { attention, indexer: Some(indexer) };
        self.first_scored = 0;
        self.choices.resize(step.requests.len(), Choice::new(self.padding));
        self.main_gathering = Gathering::NONE;
        self.index_gathering = match indexer {
            Route::GatherHistory => waves::of_graph(setting, shape),
            Route::Local | Route::MoveQueries => Gathering::NONE,
        };

        // Judged at the longest context alone, they would lose at the short ones, which are common.
        let short = shape.context.min(2 * setting.config.shape.topk);
        let attending =
            if attention == Route::Local { Attending::AtHome } else { Attending::MovedReplicated };
        let estimates = setting.divisions(attending).iter().map(|division| {
            let at = |context| {
                division.estimate(
                    &setting.config,
                    &setting.records,
                    setting.route_prices(),
                    shape.tokens,
                    context,
                )
            };
            (*division, at(short) + at(shape.context))
        });
        self.divisions = [None; 3];
        self.divisions[attending as usize] = fastest(estimates).map(|(division, _)| division);

        let scoring =
            Scoring { replicated: !step.decodes_are_sharded(), in_place: indexer == Route::MoveQueries };
        let mut loads = [Load::default(); 4];
        let keys = setting.index.pooling.keys(short);
        loads[scoring.index()] = Load {
            tokens: shape.tokens,
            pairs: shape.tokens as f64 * keys as f64,
            keys: shape.requests as f64 * keys as f64,
            longest: keys,
        };
        loads
    }

    fn choose_eagerly(&mut self, setting: &Setting, step: &Step, blocks: &mut BlockSet) -> [Load; 4] {
        let config = &setting.config;
        self.padding = RequestRoutes::IDLE;
        self.first_scored = if config.routing.is_upstream() { 0 } else { config.topk_columns() };
        let taken = match config.routing.routes {
            Routes::Gather => Taken::AsUpstream,
            _ if config.host_writes_cache => Taken::All,
            _ => Taken::Earlier,
        };

        let [route_margins, byte_margins] = self.margins;
        let router = Router { setting, step, taken, route_margins, byte_margins };
        let rule = router.attention_rule(blocks);
        let sharded_index = setting.index.sharding.shards() > 1 && setting.index_scores;
        for (request, entry) in step.requests.iter().enumerate() {
            let scored = entry.seq_len.saturating_sub(entry.computed.max(self.first_scored));
            let in_place = || sharded_index && router.scores_in_place(request, scored);
            let routes = RequestRoutes {
                attention: Route::over(&setting.main, router.moves_queries(rule, request)),
                indexer: (scored > 0).then(|| Route::over(&setting.index, in_place())),
            };
            self.choices.push(Choice::new(if entry.seq_len > 0 { routes } else { RequestRoutes::IDLE }));
        }

        let mut fitter = waves::Fitter { setting, step, taken, blocks, choices: &mut self.choices };
        self.index_gathering = fitter.fit(setting.index, setting.budget.index_history_room());
        self.main_gathering =
            fitter.fit(setting.main, setting.budget.history_room() - self.index_gathering.bytes);

        let pooling = setting.index.pooling;
        let mut totals = Totals::default();
        let mut loads = [Load::default(); 4];
        for (entry, choice) in step.requests.iter().zip(&self.choices).filter(|(entry, _)| entry.seq_len > 0)
        {
            totals.add(step, entry, choice.routes.attention == Route::MoveQueries);
            let Some(route) = choice.routes.indexer else { continue };
            let scoring = Scoring { replicated: entry.replicated, in_place: route == Route::MoveQueries };
            let first = entry.computed.max(self.first_scored);
            let tokens = step.tokens_on_a_rank(entry, entry.seq_len - first);
            let load = &mut loads[scoring.index()];
            load.tokens += tokens;
            let keys = pooling.keys(entry.seq_len);
            load.pairs += tokens as f64 * (pooling.keys(first + 1) + keys) as f64 / 2.0;
            load.keys += keys as f64;
            load.longest = load.longest.max(keys);
        }
        for (attending, size) in Attending::ALL.into_iter().zip(totals.passes) {
            let best = || setting.best_division(setting.route_prices(), attending, size.held, size.context);
            self.divisions[attending as usize] =
                (size.held > 0).then(best).flatten().map(|(division, _)| division);
        }
        let at_home = &mut self.divisions[Attending::AtHome as usize];
        at_home.get_or_insert(Division::plain(&config.topology, Attending::AtHome));
        loads
    }

    /// Whether one division should serve the indexer and the attention. The indexer's jobs are then less even, but
    /// the top-k travels behind the attention.
    fn own_slice_pays(&self, setting: &Setting, step: &Step, loads: &[Load; 4]) -> bool {
        let Setting { config, records, prices, .. } = setting;
        let topology = &config.topology;
        let scoring = Scoring { replicated: topology.pcp() == 1, in_place: false };
        let mut only_split = [None; 4];
        only_split[scoring.index()] = Some(true);
        let [Some(division), None, None] = self.divisions else { return false };
        // A host that writes the caches also selects and attends in separate calls, with the top-k whole between.
        // Selected pools are no rows of the top-k yet, and are too few for their travel to matter.
        let possible = division.slices > 1
            && self.query_splits == only_split
            && config.routing.query_split == QuerySplit::Auto
            && topology.indexer_shards() == 1
            && self.main_gathering.waves == Waves::OfRequests(1)
            && !config.host_writes_cache
            && !config.pooling().is_on();
        if !possible {
            return false;
        }

        let held = step.padded_tokens;
        let attention_bytes = division.bytes(config, records, held);
        let both_bytes = attention_bytes.saturating_add(scoring.bytes(topology, records, held));
        let load = &loads[scoring.index()];
        let balanced = scoring.estimate(topology, records, prices, true, load);
        let slice = held.div_ceil(division.slices) as f64;
        let keys = (load.keys / division.slices as f64).max(load.longest as f64);
        let even = prices.indexer(slice * load.longest as f64, keys);
        let faster = step.graph.is_some() || even < balanced.work + balanced.overhead;
        attention_bytes <= self.rooms.attention && both_bytes <= self.rooms.free && faster
    }
}

fn splits_queries(setting: &Setting, scoring: Scoring, load: &Load) -> bool {
    let time = |split| {
        scoring.estimate(&setting.config.topology, &setting.records, &setting.prices, split, load).cautious()
    };
    match setting.config.routing.query_split {
        QuerySplit::On => true,
        QuerySplit::Off => false,
        QuerySplit::Auto => time(true) < time(false),
    }
}
