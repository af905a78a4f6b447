//! One attention layer on one rank: exchange, write, select, remap, attend, merge.

mod attend;
mod cache;
mod inputs;
mod pages;
mod run;
mod select;
mod write;

use std::ops::Range;

pub use cache::{Cache, PagedCache};
pub use inputs::{IndexerInputs, Inputs, NewTokens};
pub use pages::Pages;

use crate::backend::Backend;
use crate::comm::{Communicator, Traffic};
use crate::error::{Error, Result, ensure};
use crate::memory::{Buffer, DType, View};
use crate::plan::schedule::{Schedule, Scheduler};
use crate::plan::{Cost, LayerConfig, Planner};
use inputs::{Checker, Pair};
use run::Run;

/// Runs the attention layers of a model on one rank.
///
/// [`load`](Self::load) a step once, then call [`forward`](Self::forward), or its stages in order, for each layer.
/// Every rank of the stage must make the same calls, even one without tokens.
///
/// Tensors hold this rank's tokens in the order of [`Planner::rows`], and this rank's heads. They may have more
/// rows than [`Planner::num_tokens`]; the rest is left alone. A call checks its arguments before it sends or writes
/// anything, so after a refusal it can be repeated with the right ones.
///
/// The workspace grows to the largest step so far. Beyond that nothing is allocated, and no call waits for the device.
pub struct Layer {
    config: LayerConfig,
    rank: usize,
    scheduler: Scheduler,
    /// One for the main step and each draft step.
    steps: Vec<LoadedStep>,
    active: usize,
    workspace: Buffer,
    /// Whether a graph may hold addresses in the workspace.
    workspace_captured: bool,
    /// Outgrown workspaces that graphs may still use.
    retired: Vec<Buffer>,
    progress: Progress,
    // Dropped after the buffers, which may need them.
    communicator: Box<dyn Communicator>,
    backend: Box<dyn Backend>,
}

struct LoadedStep {
    schedule: Option<Schedule>,
    shares: Vec<Range<usize>>,
    /// The schedule's lists on the device, at an address that never changes.
    lists: Buffer,
}

/// What the workspace holds for the active step, so that a stage called too early is refused.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// Exchanged tokens, and whether with indexer keys.
    exchanged: Option<bool>,
    /// Fresh history pages, and whether of the indexer too.
    written: Option<bool>,
    remapped: bool,
    attended: bool,
}

impl Layer {
    /// Refuses a configuration that the backend cannot serve.
    pub fn new(
        config: LayerConfig,
        rank: usize,
        mut backend: Box<dyn Backend>,
        communicator: Box<dyn Communicator>,
    ) -> Result<Self> {
        config.check()?;
        config.topology.coordinates(rank)?;
        let scheduler = Scheduler::new(&config, backend.accept(&config)?.index_scores)?;
        let loaded = |_| {
            let lists = backend.allocate(scheduler.words().capacity() * DType::I32.size())?;
            Ok(LoadedStep {
                schedule: None,
                shares: Vec::with_capacity(Scheduler::share_capacity(&config)),
                lists,
            })
        };
        let steps = (0..=config.limits.speculative_tokens).map(loaded).collect::<Result<_>>()?;
        let (workspace, progress) = (Buffer::host(0)?, Progress::default());
        Ok(Self {
            config,
            rank,
            scheduler,
            steps,
            active: 0,
            workspace,
            workspace_captured: false,
            retired: Vec::new(),
            progress,
            communicator,
            backend,
        })
    }

    /// Its configuration.
    pub fn config(&self) -> &LayerConfig {
        &self.config
    }

    /// Its backend, for moving tensors and for waiting.
    pub fn backend(&mut self) -> &mut dyn Backend {
        self.backend.as_mut()
    }

    /// What its communicator has carried so far.
    pub fn traffic(&self) -> Traffic {
        self.communicator.traffic()
    }

    /// All its work so far, as counted in the communicator and the backend.
    pub fn usage(&self) -> Cost {
        let Traffic { recv_bytes, collectives } = self.traffic();
        Cost { recv_bytes, collectives, scored_pairs: self.backend.scored_pairs() }
    }

    /// Tells the other ranks that this one has failed outside the layer, so that they stop waiting for it.
    pub fn abort(&mut self, cause: &Error) {
        self.communicator.abort(cause);
    }

    /// Picks the routes for the planner's step, and uploads its lists in one copy.
    ///
    /// Call it outside graph capture, and before each replay.
    pub fn load(&mut self, planner: &Planner) -> Result<()> {
        self.load_draft(0, planner)
    }

    /// Loads a step into buffers of its own, and makes it the active one. Step 0 is the main step, and
    /// `1..=speculative_tokens` are for draft steps that are planned before the earlier ones have run.
    pub fn load_draft(&mut self, draft: usize, planner: &Planner) -> Result<()> {
        self.use_draft(draft)?;
        self.steps[draft].schedule = None;
        let schedule = self.scheduler.build(planner.step(), self.rank)?;
        let loaded = self.reserve(&schedule).and_then(|()| {
            let words = self.scheduler.words().filled();
            let target = self.steps[draft].lists.view(DType::I32, &[words.len()])?;
            self.backend.upload(target, bytemuck::cast_slice(words))
        });
        loaded.inspect_err(|error| self.communicator.abort(error))?;
        let step = &mut self.steps[draft];
        step.shares.clear();
        step.shares.extend_from_slice(self.scheduler.shares());
        step.schedule = Some(schedule);
        Ok(())
    }

    /// Makes a loaded step the active one.
    pub fn use_draft(&mut self, draft: usize) -> Result<()> {
        let last = self.steps.len() - 1;
        ensure!(draft <= last, "draft", "must be at most speculative_tokens = {last}, got {draft}");
        (self.active, self.progress) = (draft, Progress::default());
        Ok(())
    }

    fn reserve(&mut self, schedule: &Schedule) -> Result<()> {
        if schedule.workspace_bytes > self.workspace.len() || self.workspace.is_empty() {
            // Headroom, so that a context that grows by a chunk a step does not allocate each time.
            let bytes = schedule.workspace_bytes.max(self.workspace.len() + self.workspace.len() / 2).max(64);
            let larger =
                self.communicator.workspace(bytes)?.map_or_else(|| self.backend.allocate(bytes), Ok)?;
            larger.bytes().expect_on("workspace", self.backend.device())?;
            ensure!(larger.len() >= bytes, "workspace", "expected {bytes} bytes, got {}", larger.len());
            let outgrown = std::mem::replace(&mut self.workspace, larger);
            if self.workspace_captured {
                self.retired.push(outgrown);
            }
            self.workspace_captured =
                self.steps.iter().flat_map(|step| &step.schedule).any(|loaded| loaded.graph.is_some());
        }
        self.workspace_captured |= schedule.graph.is_some();
        Ok(())
    }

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

    /// Runs a stage whose arguments are checked. Past that point the other ranks must hear of a failure.
    fn run(&mut self, stage: impl FnOnce(&mut Run<'_>) -> Result<()>) -> Result<()> {
        let step = &self.steps[self.active];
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
