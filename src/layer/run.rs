//! Running segments of the active program, after the ranks have agreed on the step.

use super::Layer;
use super::arguments::Arguments;
use super::execute::{Bindings, Executor};
use super::inputs::Checker;
use super::timing::Timer;
use crate::backend::Shard;
use crate::error::{Error, Result, ensure};
use crate::memory::View;
use crate::schedule::Segment;

impl Layer {
    pub(super) fn checker(&self) -> Result<Checker> {
        let step = &self.steps[self.active];
        ensure!(step.is_loaded, "layer", "no step is loaded; call `load` first");
        Ok(Checker {
            config: self.config,
            device: self.backend.device(),
            tokens: step.program.tokens,
            blocks: step.program.blocks_needed,
        })
    }

    /// Runs segments whose arguments are checked.
    pub(super) fn run(&mut self, segments: &[Segment], arguments: &Arguments<'_>) -> Result<()> {
        let blocks =
            |planes: &[View<'_>], pages_per_block| planes.first().map(|plane| plane.dim(0) / pages_per_block);
        let index_pages = self.scheduler.setting().index.sharding.pages_per_block();
        let held = blocks(arguments.main_cache, 1)
            .into_iter()
            .chain(blocks(arguments.index_cache, index_pages))
            .min();
        self.backend.note_step(&self.steps[self.active].record, held.unwrap_or(usize::MAX));
        self.agree()?;
        self.run_unchecked(segments, arguments)
    }

    /// Waits for whatever was sent early for an attention that will not come.
    pub(super) fn abandon_sends(&mut self) -> Result<()> {
        self.progress.sent_history = None;
        self.progress.sent_queries = None;
        if self.travelling.is_empty() {
            return Ok(());
        }
        let waited = self.executor(&Arguments::default()).0.wait_until_at_most(0);
        waited.map_err(|error| self.fail(error))
    }

    fn agree(&mut self) -> Result<()> {
        let step = &self.steps[self.active];
        let Some(fingerprints) = step.program.fingerprints else { return Ok(()) };
        let capture = self.backend.capture_id().map_err(|error| self.fail(error))?;
        if !self.agreement.is_due(&self.steps[self.active].check, capture) {
            return Ok(());
        }
        self.abandon_sends()?;
        self.agreement.check_mailbox(self.backend.as_mut()).map_err(|error| self.fail(error))?;
        let before = self.communicator.traffic();
        self.run_unchecked(&[Segment::Agree], &Arguments::default())?;
        let after = self.communicator.traffic();
        self.agreement.traffic.recv_bytes += after.recv_bytes - before.recv_bytes;
        self.agreement.traffic.collectives += after.collectives - before.collectives;

        let step = &mut self.steps[self.active];
        let offset = step.program.buffers[fingerprints.buf.0].offset;
        let gathered = self.workspace.bytes().carve(offset, fingerprints.whole().layout)?;
        match self.agreement.receive(self.backend.as_mut(), gathered, &mut step.check, capture) {
            // Every rank sees a difference for itself, and a step that they agree on can follow.
            Err(difference @ Error::Collective { .. }) => Err(difference),
            received => received.map_err(|error| self.fail(error)),
        }
    }

    fn run_unchecked(&mut self, segments: &[Segment], arguments: &Arguments<'_>) -> Result<()> {
        let (mut executor, timer) = self.executor(arguments);
        let program = executor.bindings.program;
        let mut stages =
            segments.iter().flat_map(|&segment| program.ops(segment).chunk_by(|a, b| a.stage == b.stage));
        let outcome = stages.try_for_each(|ops| {
            let start = timer.start(executor.backend)?;
            ops.iter().try_for_each(|op| executor.execute(&op.action))?;
            timer.stop(ops[0].stage.into(), start, executor.backend)
        });
        outcome.map_err(|error| self.fail(error))
    }

    fn executor<'a>(&'a mut self, arguments: &'a Arguments<'a>) -> (Executor<'a>, &'a mut Timer) {
        let step = &self.steps[self.active];
        let topology = &self.config.topology;
        let bindings = Bindings {
            setting: self.scheduler.setting(),
            program: &step.program,
            arguments,
            lists: step.lists.bytes(),
            workspace: self.workspace.bytes(),
        };
        let executor = Executor {
            bindings,
            shard: Shard { index: self.place.dcp, count: topology.dcp(), interleave: topology.interleave() },
            backend: self.backend.as_mut(),
            communicator: self.communicator.as_mut(),
            travelling: &mut self.travelling,
        };
        (executor, &mut self.timer)
    }

    /// Tells the other ranks of a failure that may be this rank's alone. Returns its deeper cause, if one is known.
    fn fail(&mut self, error: Error) -> Error {
        self.travelling.clear();
        let cause = self.agreement.check_mailbox(self.backend.as_mut()).err().unwrap_or(error);
        self.communicator.abort(&cause);
        cause
    }
}
