//! From new tokens to pooled index keys.
//!
//! Every rank receives every new token, so each pools them by itself. A token goes to its pool's page of the tails, if
//! that has one, and to the *stage* if this step finishes its pool:
//!
//! ```text
//! | pools that an earlier step began, copied from the tails | the others, request by request |
//! ```

use std::ops::Range;

use super::super::op::{Action, Stage};
use super::super::operand::{Operand, Pair, Tensor};
use super::super::program::Tenure;
use super::super::strategy::StagedPools;
use super::super::tails::Tails;
use super::builder::{Builder, cache_planes, inside};
use super::write::FreshPages;
use crate::config::{LayerConfig, Pooling};
use crate::error::{Result, reserve};
use crate::plan::{Piece, Span, Step, count_from};

/// The pools of one request that the step finishes, and their places on the stage.
#[derive(Clone, Default)]
struct Finished {
    pools: Range<usize>,
    /// The place of the first, if an earlier step began it.
    resumed_at: Option<usize>,
    /// Those that lie wholly in this step, and the place of their first.
    whole: Range<usize>,
    whole_at: usize,
}

impl Finished {
    /// Its pools as runs, each with its first place.
    fn runs(&self) -> impl Iterator<Item = (Range<usize>, usize)> + use<> {
        let resumed = self.resumed_at.map(|place| (self.pools.start..self.whole.start, place));
        resumed.into_iter().chain([(self.whole.clone(), self.whole_at)])
    }
}

/// Where each pool that a step finishes is put together.
pub(crate) struct PoolStage {
    pooling: Pooling,
    /// For each request.
    finished: Vec<Finished>,
    size: StagedPools,
}

impl PoolStage {
    pub fn new(config: &LayerConfig) -> Result<Self> {
        let requests = if config.tails().is_some() { config.limits.max_requests } else { 0 };
        let finished = reserve(requests, "requests")?;
        Ok(Self { pooling: config.pooling(), finished, size: StagedPools::default() })
    }

    pub(super) fn lay_out(&mut self, step: &Step) {
        let pooling = self.pooling;
        let mut resumed = 0;
        let mut whole = 0;
        self.finished.clear();
        self.finished.resize(step.requests.len(), Finished::default());
        for request in step.active_requests() {
            let entry = &step.requests[request];
            let pools = pooling.keys(entry.computed)..pooling.keys(entry.seq_len);
            let resumes = !pools.is_empty() && pooling.finished_tokens(entry.computed) < entry.computed;
            let finished = Finished {
                resumed_at: resumes.then_some(resumed),
                whole: pools.start + usize::from(resumes)..pools.end,
                whole_at: whole,
                pools,
            };
            resumed += usize::from(resumes);
            whole += finished.whole.len();
            self.finished[request] = finished;
        }
        self.size = match step.graph {
            Some(shape) => StagedPools::of_graph(pooling, step, shape),
            None => StagedPools { resumed, whole },
        };
        self.finished.iter_mut().for_each(|finished| finished.whole_at += self.size.resumed);
    }

    /// Writes where a piece's tokens lie on the stage. The entries of its other tokens are left alone.
    pub(super) fn fill_slots(&self, slots: &mut [i32], piece: Piece) {
        let Some(request) = piece.request else { return };
        let size = self.pooling.size;
        for (pools, place) in self.finished[request].runs() {
            let positions = pools.start * size..pools.end * size;
            let skipped = piece.start_pos.saturating_sub(positions.start);
            count_from(&mut slots[inside(&positions, &piece.positions())], place * size + skipped);
        }
    }
}

impl Tails {
    /// Writes where a piece's tokens lie in the tails. The entries of its other tokens are left alone.
    pub(super) fn fill_slots(&self, slots: &mut [i32], step: &Step, piece: Piece, pooling: Pooling) {
        let Some(request) = piece.request else { return };
        let size = pooling.size;
        for pool in pooling.keys(piece.start_pos)..piece.seq_len().div_ceil(size) {
            let Some(page) = self.page(step, request, pool) else { continue };
            let positions = pool * size..(pool + 1) * size;
            let skipped = piece.start_pos.saturating_sub(positions.start);
            count_from(&mut slots[inside(&positions, &piece.positions())], page * size + skipped);
        }
    }
}

impl Builder<'_> {
    /// Makes the stage, with the earlier tokens of the pools that the step resumes. None if it finishes no pool.
    pub(super) fn begin_pools(&mut self, stage: &PoolStage, tails: &Tails) -> Result<Option<Tensor>> {
        let StagedPools { resumed, whole } = stage.size;
        if resumed + whole == 0 {
            return Ok(None);
        }
        let config = &self.setting.config;
        let shape = [resumed + whole, stage.pooling.size, config.index_key_width()];
        let tokens = Tensor::dense(self.buffer("tokens of pools", Tenure::Pass), config.dtype, shape);
        if resumed > 0 {
            let step = self.step;
            let resuming = stage.finished.iter().enumerate().filter(|(_, each)| each.resumed_at.is_some());
            // Only a preview, which has had no earlier step, lacks a page.
            let pages =
                resuming.map(|(request, each)| tails.page(step, request, each.pools.start).unwrap_or(0));
            let rows = self.words.padded(resumed, pages, 0)?;
            let target = tokens.narrow(0, 0..resumed);
            self.push(Stage::Write, Action::GatherRows { target, source: Operand::Tails, rows });
        }
        Ok(Some(tokens))
    }

    /// Pools the stage's `tokens`, and writes the keys to the indexer cache and to its fresh pages.
    pub(super) fn finish_pools(
        &mut self,
        stage: &PoolStage,
        tokens: Tensor,
        fresh: Option<FreshPages<'_>>,
    ) -> Result<()> {
        let step = self.step;
        let cache = self.setting.index;
        let shard = self.place.indexer_shard;
        let rows = self.pooled_keys(tokens, stage.size.total());

        let slots = self.pool_slots(stage, |slots, request, pools| {
            step.fill_key_slots(slots, request, pools, cache.sharding, shard);
        })?;
        self.push(Stage::Write, Action::WriteSlots { pages: cache_planes(&cache), rows, slots });
        if let Some(FreshPages { pages, map }) = fresh {
            let slots = self.pool_slots(stage, |slots, request, pools| {
                map.fill_fresh_slots(slots, step, request, pools)
            })?;
            self.push(Stage::Write, Action::WriteSlots { pages, rows, slots });
        }
        Ok(())
    }

    /// The keys of the stage's `count` pools, in the cache's format.
    fn pooled_keys(&mut self, tokens: Tensor, count: usize) -> Pair {
        let config = &self.setting.config;
        let cache = self.setting.index;
        let mut rows =
            |name, dtype, width| Tensor::dense(self.buffer(name, Tenure::Pass), dtype, [count, width]);
        let pooled = rows("pooled keys", config.dtype, cache.first.width);
        let quantised = cache.second.map(|scales| {
            let keys = rows("quantised pooled keys", cache.first.dtype, cache.first.width);
            (keys, rows("their scales", scales.dtype, scales.width))
        });
        self.push(Stage::Write, Action::PoolKeys { keys: pooled, tokens });
        let Some((keys, scales)) = quantised else { return Pair::in_workspace(pooled, None) };
        self.push(Stage::Write, Action::QuantizeKeys { keys, scales, source: pooled.into() });
        Pair::in_workspace(keys, Some(scales))
    }

    /// A slot for each place on the stage. `fill` writes those of a run of one request's pools that are not -1.
    fn pool_slots(
        &mut self,
        stage: &PoolStage,
        mut fill: impl FnMut(&mut [i32], usize, Range<usize>),
    ) -> Result<Span> {
        self.words.list(stage.size.total(), |slots| {
            slots.fill(-1);
            for (request, finished) in stage.finished.iter().enumerate() {
                for (pools, place) in finished.runs().filter(|(pools, _)| !pools.is_empty()) {
                    fill(&mut slots[place..place + pools.len()], request, pools);
                }
            }
        })
    }
}
