//! Loading a step: its program, its lists and its workspace.

use super::Layer;
use super::agreement::StepCheck;
use super::stages::Progress;
use super::timing::Timer;
use crate::backend::Backend;
use crate::cann::StepRecord;
use crate::error::{Result, ensure};
use crate::memory::{Buffer, DType};
use crate::plan::{Planner, Step};
use crate::schedule::{Extent, Program, Scheduler, SparseTable};

/// The main step, or one draft step.
pub(super) struct LoadedStep {
    pub is_loaded: bool,
    pub program: Program,
    /// The program's lists on the device. Their address is fixed, so a captured graph reads each step's contents.
    pub lists: Buffer,
    pub check: StepCheck,
    /// What a graph that captured it checks before a replay.
    pub record: StepRecord,
}

impl LoadedStep {
    pub fn new(scheduler: &Scheduler, backend: &mut dyn Backend) -> Result<Self> {
        Ok(Self {
            is_loaded: false,
            program: Program::new(scheduler.setting().config.topology.stage_size())?,
            lists: backend.allocate(scheduler.words().capacity() * DType::I32.size())?,
            check: StepCheck::default(),
            record: StepRecord::default(),
        })
    }
}

impl Layer {
    /// Makes the program for the planner's step, and uploads its lists. It waits for no other rank.
    ///
    /// Call it outside graph capture, and before each replay. It refuses a planner without a plan and, if the layer
    /// writes the caches, a step that would write one slot twice, or that starts inside a pool of index keys whose
    /// earlier tokens the layer does not hold.
    pub fn load(&mut self, planner: &Planner) -> Result<()> {
        self.load_draft(0, planner)
    }

    /// Loads a step into buffers of its own, and makes it the active one. Step 0 is the main step, and
    /// `1..=speculative_tokens` are for draft steps that are planned before the earlier ones have run.
    pub fn load_draft(&mut self, draft: usize, planner: &Planner) -> Result<()> {
        self.load_extent(draft, planner.step(), Extent::WholeLayer)
    }

    /// Loads a step that only fills the caches, so that nothing is set aside for attention.
    pub(crate) fn load_for_writing(&mut self, planner: &Planner) -> Result<()> {
        self.load_extent(0, planner.step(), Extent::WriteOnly)
    }

    /// Makes a loaded step the active one.
    pub fn use_draft(&mut self, draft: usize) -> Result<()> {
        let last = self.steps.len() - 1;
        ensure!(draft <= last, "draft", "must be at most speculative_tokens = {last}, got {draft}");
        self.abandon_sends()?;
        self.active = draft;
        self.progress = Progress::default();
        self.backend.begin_step();
        Ok(())
    }

    fn load_extent(&mut self, draft: usize, step: &Step, extent: Extent) -> Result<()> {
        let start = self.timer.start(self.backend.as_mut())?;
        self.use_draft(draft)?;
        self.steps[draft].is_loaded = false;
        self.steps[draft].record.clear();
        ensure!(step.is_planned, "planner", "holds no plan: it has had no batch, or refused its last");
        self.scheduler.decide(step, extent)?;
        if let Some(writes) = &mut self.write_check {
            writes.check(step)?;
        }
        self.scheduler.admit(step)?;
        // What fails from here on may fail on this rank alone, and the others would then wait for it.
        self.install(step).inspect_err(|error| self.communicator.abort(error))?;
        self.timer.stop(Timer::LOAD, start, self.backend.as_mut())
    }

    fn install(&mut self, step: &Step) -> Result<()> {
        self.agreement.check_mailbox(self.backend.as_mut())?;
        let check = self.agreement.check_of(step);
        let program = &mut self.steps[self.active].program;
        self.scheduler.lower(step, self.rank, &check.fingerprint(), program)?;

        let budget = self.scheduler.setting().budget;
        let mut bytes = program.workspace_bytes;
        if step.graph.is_some() && budget.bound.is_some() {
            // A graph pins the workspace, which could then only grow by holding two.
            bytes = bytes.max(budget.enough);
        }
        self.grow_workspace(bytes)?;
        self.upload_lists()?;

        let loaded = &mut self.steps[self.active];
        loaded.check = check;
        loaded.record.set(step.graph, loaded.program.blocks_needed);
        loaded.is_loaded = true;
        if self.steps.iter().any(|loaded| loaded.is_loaded && loaded.program.graph.is_some()) {
            self.workspace.mark_captured();
        }
        Ok(())
    }

    /// Sets aside the workspace and the operators' scratch for every step within the limits, so that no later call
    /// allocates. Returns their bytes. A host calls it before it measures how much memory is left for the caches.
    ///
    /// Without a bound it sets aside what the default bound would be, and a larger step still makes it grow.
    pub fn reserve(&mut self) -> Result<usize> {
        self.use_draft(self.active)?;
        let bytes = self.scheduler.setting().budget.enough;
        let scratch =
            self.grow_workspace(bytes).and_then(|()| self.backend.reserve_scratch(&self.config, bytes));
        Ok(scratch.inspect_err(|error| self.communicator.abort(error))? + self.workspace.held())
    }

    fn grow_workspace(&mut self, bytes: usize) -> Result<()> {
        if self.workspace.has_room(bytes) {
            return Ok(());
        }
        let budget = self.scheduler.setting().budget;
        let size = self.workspace.next_size(bytes, budget.bound.map(|_| budget.enough));
        self.workspace.release()?;
        let memory = self.collective_memory(size)?;
        self.workspace.adopt(memory, size, self.backend.device())
    }

    /// One copy, except that a captured step's sparse tables skip what they do not use.
    fn upload_lists(&mut self) -> Result<()> {
        let LoadedStep { program, lists, .. } = &self.steps[self.active];
        let words = self.scheduler.words().filled();
        let target = lists.view(DType::I32, &[words.len()])?;
        let mut uploaded = 0;
        for &SparseTable { entries, columns, used_rows, used_columns } in &program.sparse_tables {
            let before = uploaded..entries.start;
            self.backend.upload(target.narrow(0, before.clone())?, bytemuck::cast_slice(&words[before]))?;
            let corner = self.table_corner.view(DType::I32, &[used_rows, used_columns])?;
            self.backend
                .upload(corner, bytemuck::cast_slice(&words[entries.start..][..used_rows * used_columns]))?;
            let table = target.narrow(0, entries.range())?.dense_at(0, DType::I32, &[used_rows, columns])?;
            self.backend.copy(table.narrow(1, 0..used_columns)?, corner)?;
            uploaded = entries.range().end;
        }
        self.backend
            .upload(target.narrow(0, uploaded..words.len())?, bytemuck::cast_slice(&words[uploaded..]))
    }
}
