//! The public stages: each checks its arguments and its turn, then runs its part of the schedule.

use super::inputs::{Checker, Pair};
use super::run::Run;
use super::{Cache, Inputs, Layer, NewTokens};
use crate::error::{Error, Result, ensure};
use crate::memory::View;

/// What the workspace holds for the active step, so that a stage called too early is refused.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    /// Exchanged tokens, and whether with indexer keys.
    exchanged: Option<bool>,
    /// Fresh history pages, and whether of the indexer too.
    written: Option<bool>,
    remapped: bool,
    attended: bool,
}

impl Layer {
    /// Runs all stages of one layer, and writes `out [T,H,Dc]`.
    ///
    /// With `inputs.indexer`, int32 `topk [T,K]` is an output. Without, the layer shares an earlier one's selection:
    /// `topk` must still hold it, and it is not remapped again.
    pub fn forward(
        &mut self,
        inputs: &Inputs<'_>,
        cache: &Cache<'_>,
        topk: View<'_>,
        out: View<'_>,
    ) -> Result<()> {
        let check = self.checker()?;
        let new = NewTokens {
            kv_latent: inputs.kv_latent,
            k_rope: inputs.k_rope,
            index_key: inputs.indexer.map(|indexer| indexer.key),
        };
        let writes = !self.config.host_writes_cache;
        if writes {
            check.new_tokens(&new)?;
        }
        check.queries(inputs.q_nope, inputs.q_rope)?;
        check.main_cache(cache, writes)?;
        if let Some(indexer) = inputs.indexer {
            check.index_queries(indexer.q, indexer.weights)?;
            check.index_cache(cache, writes)?;
        }
        check.topk(topk, inputs.indexer.is_some())?;
        check.out(out)?;

        if writes {
            self.exchange(&new)?;
            self.write(&new, cache)?;
        }
        if let Some(indexer) = inputs.indexer {
            self.select(indexer.q, indexer.weights, cache, topk)?;
        }
        self.attention(inputs.q_nope, inputs.q_rope, cache, topk, out, true)
    }

    /// The stages after the selection, with all arguments checked first, for a host that selects separately.
    ///
    /// With `reuse_remap`, `topk` must hold the last selection, which is then remapped only once.
    pub fn attention(
        &mut self,
        q_nope: View<'_>,
        q_rope: Option<View<'_>>,
        cache: &Cache<'_>,
        topk: View<'_>,
        out: View<'_>,
        reuse_remap: bool,
    ) -> Result<()> {
        self.attend_arguments(q_nope, q_rope, cache, topk, out)?;
        if !(reuse_remap && self.progress.remapped) {
            self.remap(topk)?;
        }
        self.attend(q_nope, q_rope, cache, topk, out)?;
        self.merge(out)
    }

    /// Stage 1: quantises the new tokens if the cache needs it, and shares them over the PCP group.
    pub fn exchange(&mut self, new: &NewTokens<'_>) -> Result<()> {
        let new = self.checker()?.new_tokens(new)?;
        self.run(|run| run.exchange(&new))?;
        self.progress.exchanged = Some(new.index_key.is_some());
        Ok(())
    }

    /// Stage 2: writes the exchanged tokens that this rank stores. `new` is as it was for the exchange.
    pub fn write(&mut self, new: &NewTokens<'_>, cache: &Cache<'_>) -> Result<()> {
        let (check, with_index) = (self.checker()?, new.index_key.is_some());
        let new = check.new_tokens(new)?;
        check.main_cache(cache, true)?;
        if with_index {
            check.index_cache(cache, true)?;
        }
        ensure!(
            self.progress.exchanged == Some(with_index),
            "write",
            "must follow `exchange` of the same tokens"
        );
        self.note_caches(cache.main, if with_index { cache.index } else { &[] });
        self.run(|run| run.write(&new, cache))?;
        (self.progress.exchanged, self.progress.written) = (None, Some(with_index));
        Ok(())
    }

    /// Stage 3: writes each token's selected positions to int32 `topk [T,K]`, valid ones first, then -1.
    ///
    /// Takes `q [T,Hi,Di]` and `weights [T,Hi]`, and reads only the indexer cache.
    pub fn select(
        &mut self,
        q: View<'_>,
        weights: View<'_>,
        cache: &Cache<'_>,
        topk: View<'_>,
    ) -> Result<()> {
        let check = self.checker()?;
        let (queries, topk) = (check.index_queries(q, weights)?, check.topk(topk, true)?);
        check.index_cache(cache, false)?;
        let written = self.config.host_writes_cache || self.progress.written == Some(true);
        ensure!(written, "select", "must follow `write` of the indexer keys");
        self.progress.remapped = false;
        self.note_caches(&[], cache.index);
        self.run(|run| run.select(queries, cache, topk))
    }

    /// Stage 4: gives each shard its part of the selection. Layers that share a top-k need it only once a step.
    pub fn remap(&mut self, topk: View<'_>) -> Result<()> {
        let topk = self.checker()?.topk(topk, false)?;
        self.run(|run| run.remap(topk))?;
        self.progress.remapped = true;
        Ok(())
    }

    /// Stage 5: attends with `q_nope [T,H,Dc]` and `q_rope [T,H,Dr]`, and reads only the main cache.
    ///
    /// `out` is complete after the merge.
    pub fn attend(
        &mut self,
        q_nope: View<'_>,
        q_rope: Option<View<'_>>,
        cache: &Cache<'_>,
        topk: View<'_>,
        out: View<'_>,
    ) -> Result<()> {
        let (queries, topk, out) = self.attend_arguments(q_nope, q_rope, cache, topk, out)?;
        ensure!(self.progress.remapped, "attend", "must follow `remap`");
        self.note_caches(cache.main, &[]);
        self.run(|run| run.attend(queries, cache, topk, out))?;
        self.progress.attended = true;
        Ok(())
    }

    /// Stage 6: combines the shards' partial results, for the tokens whose queries moved.
    pub fn merge(&mut self, out: View<'_>) -> Result<()> {
        let out = self.checker()?.out(out)?;
        ensure!(self.progress.attended, "merge", "must follow `attend`");
        self.progress.attended = false;
        self.run(|run| run.merge(out))
    }

    fn attend_arguments<'a>(
        &self,
        q_nope: View<'a>,
        q_rope: Option<View<'a>>,
        cache: &Cache<'_>,
        topk: View<'a>,
        out: View<'a>,
    ) -> Result<(Pair<'a>, View<'a>, View<'a>)> {
        let check = self.checker()?;
        let arguments = (check.queries(q_nope, q_rope)?, check.topk(topk, false)?, check.out(out)?);
        check.main_cache(cache, false)?;
        ensure!(
            self.config.host_writes_cache || self.progress.written.is_some(),
            "attend",
            "must follow `write`"
        );
        Ok(arguments)
    }

    fn checker(&self) -> Result<Checker> {
        let schedule = self.steps[self.active].schedule.as_ref().ok_or_else(not_loaded)?;
        Ok(Checker {
            config: self.config,
            device: self.backend.device(),
            tokens: schedule.tokens,
            blocks: schedule.blocks_needed,
        })
    }

    /// Tells a graph that is being captured how many block ids the planes that it will use can hold.
    fn note_caches(&mut self, main: &[View<'_>], index: &[View<'_>]) {
        let index_pages = self.config.topology.indexer_sharding().pages_per_block();
        let main_blocks = main.iter().map(|plane| plane.dim(0));
        let index_blocks = index.iter().map(|plane| plane.dim(0) / index_pages);
        let blocks = main_blocks.chain(index_blocks).min().unwrap_or(usize::MAX);
        self.backend.note_step(&self.steps[self.active].record, blocks);
    }

    /// Runs a stage whose arguments are checked. Past that point the other ranks must hear of a failure.
    fn run(&mut self, stage: impl FnOnce(&mut Run<'_>) -> Result<()>) -> Result<()> {
        let step = &self.steps[self.active];
        self.backend.note_step(&step.record, usize::MAX);
        let mut run = Run {
            config: &self.config,
            shard: self.config.topology.coordinates(self.rank)?.dcp,
            records: self.scheduler.records(),
            schedule: step.schedule.as_ref().ok_or_else(not_loaded)?,
            shares: &step.shares,
            lists: step.lists.bytes(),
            workspace: self.workspace.bytes(),
            backend: self.backend.as_mut(),
            communicator: self.communicator.as_mut(),
        };
        stage(&mut run).inspect_err(|error| self.communicator.abort(error))
    }
}

fn not_loaded() -> Error {
    Error::invalid("layer", "no step is loaded; call `load` first")
}
