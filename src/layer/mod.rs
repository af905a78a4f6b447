//! One attention layer on one rank: exchange, write, select, remap, attend, merge.

mod attend;
mod cache;
mod inputs;
mod pages;
mod run;
mod select;
mod stages;
mod write;

use std::ops::Range;

pub use cache::{Cache, PagedCache};
pub use inputs::{IndexerInputs, Inputs, NewTokens};
pub use pages::Pages;

use crate::backend::Backend;
use crate::cann::StepRecord;
use crate::comm::{Communicator, Traffic};
use crate::error::{Error, Result, ensure};
use crate::memory::{Buffer, DType};
use crate::plan::schedule::{Schedule, Scheduler};
use crate::plan::{Cost, LayerConfig, Planner};
use stages::Progress;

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
    /// What the lists hold, for the graphs that read them.
    record: StepRecord,
}

impl Layer {
    /// Refuses a configuration that the backend cannot serve.
    pub fn new(
        config: LayerConfig,
        rank: usize,
        mut backend: Box<dyn Backend>,
        mut communicator: Box<dyn Communicator>,
    ) -> Result<Self> {
        config.check()?;
        config.topology.coordinates(rank)?;
        // One host's operators or memory may differ from the others', which would then wait for it.
        let (scheduler, steps) =
            Self::prepare(&config, backend.as_mut()).inspect_err(|error| communicator.abort(error))?;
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

    fn prepare(config: &LayerConfig, backend: &mut dyn Backend) -> Result<(Scheduler, Vec<LoadedStep>)> {
        let scheduler = Scheduler::new(config, backend.accept(config)?.index_scores)?;
        let empty = |_| {
            let lists = backend.allocate(scheduler.words().capacity() * DType::I32.size())?;
            Ok(LoadedStep {
                schedule: None,
                shares: Vec::with_capacity(Scheduler::share_capacity(config)),
                lists,
                record: StepRecord::default(),
            })
        };
        let steps = (0..=config.limits.speculative_tokens).map(empty).collect::<Result<_>>()?;
        Ok((scheduler, steps))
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
        self.steps[draft].record.clear();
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
        step.record.set(schedule.graph, schedule.blocks_needed);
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

    /// Memory that collectives can use: the communicator's own if it has any, else the backend's.
    fn collective_memory(&mut self, bytes: usize) -> Result<Buffer> {
        self.communicator.workspace(bytes)?.map_or_else(|| self.backend.allocate(bytes), Ok)
    }

    fn reserve(&mut self, schedule: &Schedule) -> Result<()> {
        if schedule.workspace_bytes > self.workspace.len() || self.workspace.is_empty() {
            // Headroom, so that a context that grows by a chunk a step does not allocate each time.
            let bytes = schedule.workspace_bytes.max(self.workspace.len() + self.workspace.len() / 2).max(64);
            let larger = self.collective_memory(bytes)?;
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
}
