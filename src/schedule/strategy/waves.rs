//! Making a step's gathers fit the workspace: in several waves, or by moving a request's queries instead.

use super::history::{Gathering, HistoryLayout, Taken, Waves};
use super::routes::{RequestRoutes, Route};
use super::setting::Setting;
use super::tiles::most_tokens;
use crate::config::{CacheKind, CacheLayout};
use crate::plan::{BlockSet, GraphShape, Step};

/// What is decided for one request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    pub routes: RequestRoutes,
    main_wave: usize,
    index_wave: usize,
}

impl Choice {
    pub fn new(routes: RequestRoutes) -> Self {
        Self { routes, main_wave: 0, index_wave: 0 }
    }

    /// The wave that gathers its history of a cache, if one does.
    pub fn wave(&self, kind: CacheKind) -> Option<usize> {
        match kind {
            CacheKind::Main => (self.routes.attention == Route::GatherHistory).then_some(self.main_wave),
            CacheKind::Index => {
                (self.routes.indexer == Some(Route::GatherHistory)).then_some(self.index_wave)
            }
        }
    }

    fn set_wave(&mut self, kind: CacheKind, wave: usize) {
        match kind {
            CacheKind::Main => self.main_wave = wave,
            CacheKind::Index => self.index_wave = wave,
        }
    }

    fn move_queries(&mut self, kind: CacheKind) {
        match kind {
            CacheKind::Main => self.routes.attention = Route::MoveQueries,
            CacheKind::Index => self.routes.indexer = Some(Route::MoveQueries),
        }
    }
}

pub(super) struct Fitter<'a> {
    pub setting: &'a Setting,
    pub step: &'a Step,
    /// What a single wave takes.
    pub taken: Taken,
    pub blocks: &'a mut BlockSet,
    pub choices: &'a mut [Choice],
}

impl Fitter<'_> {
    pub fn fit(&mut self, cache: CacheLayout, room: usize) -> Gathering {
        if self.choices.iter().all(|choice| choice.wave(cache.kind).is_none()) {
            return Gathering::NONE;
        }
        if let Some(gathering) = self.one_wave(cache, room) {
            return gathering;
        }
        let step = self.step;
        let config = &self.setting.config;
        let bytes = |blocks| HistoryLayout::new(config, cache, blocks, 0).bytes();
        let blocks_of = |request| Taken::All.blocks(step, request).len();

        // The budget has room for the longest indexer history of a backend that cannot score in place.
        let can_move = cache.kind == CacheKind::Main || self.setting.index_scores;
        for (request, choice) in self.choices.iter_mut().enumerate() {
            if can_move && choice.wave(cache.kind).is_some() && bytes(blocks_of(request)) > room {
                choice.move_queries(cache.kind);
            }
        }
        if let Some(gathering) = self.one_wave(cache, room) {
            return gathering;
        }

        // Fresh pages would have to last from the write to their wave, so waves take all blocks from the caches.
        let mut wave = 0;
        let mut blocks = 0;
        let mut largest = 0;
        for (request, choice) in self.choices.iter_mut().enumerate() {
            if choice.wave(cache.kind).is_none() {
                continue;
            }
            if blocks > 0 && bytes(blocks + blocks_of(request)) > room {
                wave += 1;
                blocks = 0;
            }
            blocks += blocks_of(request);
            largest = largest.max(bytes(blocks));
            choice.set_wave(cache.kind, wave);
        }
        Gathering { taken: Taken::All, waves: Waves::OfRequests(wave + 1), bytes: largest }
    }

    fn one_wave(&mut self, cache: CacheLayout, room: usize) -> Option<Gathering> {
        let step = self.step;
        let taken = self.taken;
        let choices = &*self.choices;
        let gathered = || (0..choices.len()).filter(|&request| choices[request].wave(cache.kind).is_some());
        self.blocks.fill(gathered().map(|request| taken.blocks(step, request)), step.blocks_needed);
        let fresh_pages = gathered().map(|request| taken.fresh_pages(step, request, &cache)).sum();
        let bytes =
            HistoryLayout::new(&self.setting.config, cache, self.blocks.ids().len(), fresh_pages).bytes();
        (bytes <= room).then_some(Gathering { taken, waves: Waves::OfRequests(1), bytes })
    }
}

/// The gather of the indexer's keys in a captured step, whose sizes cannot depend on lengths or shared prefixes.
pub(super) fn of_graph(setting: &Setting, shape: GraphShape) -> Gathering {
    let columns = shape.context.div_ceil(setting.config.topology.block_tokens());
    let bytes =
        |requests: usize| HistoryLayout::new(&setting.config, setting.index, requests * columns, 0).bytes();
    let most_requests = shape.requests.min(shape.tokens);
    let requests = most_tokens(most_requests, setting.budget.history_room(), bytes).max(1);
    // Any token may belong to a request of its own.
    let tokens = if requests == most_requests { shape.tokens } else { requests };
    Gathering {
        taken: Taken::All,
        waves: Waves::OfTokens { tokens, requests, columns },
        bytes: bytes(requests),
    }
}
