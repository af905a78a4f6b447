//! What a step will cost each rank, read off the same programs that the layer runs.

use super::explain::{self, Detail, Line};
use super::op::{Action, Op};
use super::program::{Program, Segment};
use super::strategy::{FINGERPRINT_BYTES, RequestRoutes};
use super::{Extent, Scheduler};
use crate::config::LayerConfig;
use crate::error::Result;
use crate::plan::{Batch, Planner, Step};

/// One rank's work in one layer that has an indexer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// Bytes received from other ranks, padding included.
    pub recv_bytes: u64,
    /// Collectives joined.
    pub collectives: u64,
    /// Visible query-key pairs that its indexer scores.
    pub scored_pairs: u64,
}

/// One rank's cost in one layer that has an indexer, with its memory and its modelled time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Forecast {
    /// What it receives and scores.
    pub cost: Cost,
    /// The workspace that the step takes.
    pub workspace_bytes: usize,
    /// The modelled time on the configuration's [`Hardware`](crate::plan::Hardware), in microseconds.
    pub time_us: f64,
}

/// The cost of `batch` on each rank of a stage, for a backend whose indexer returns scores.
pub fn cost(config: &LayerConfig, batch: &Batch<'_>) -> Result<Vec<Cost>> {
    Ok(forecast(config, batch)?.into_iter().map(|rank| rank.cost).collect())
}

/// The same, with each rank's workspace and modelled time.
pub fn forecast(config: &LayerConfig, batch: &Batch<'_>) -> Result<Vec<Forecast>> {
    let mut preview = Preview::new(config, batch)?;
    (0..config.topology.stage_size()).map(|rank| preview.forecast(rank)).collect()
}

/// The routes of each request of `batch`, for a backend whose indexer returns scores.
pub fn routes(config: &LayerConfig, batch: &Batch<'_>) -> Result<Vec<RequestRoutes>> {
    Ok(Preview::new(config, batch)?.scheduler.routes().collect())
}

/// Runs the verifier over every rank's program for the planner's step. For this project's own tests, which also
/// learn the names of each rank's collectives and other operations.
#[doc(hidden)]
pub fn verify(config: &LayerConfig, planner: &Planner, index_scores: bool) -> Result<Vec<Vec<&'static str>>> {
    let programs = all_programs(&mut Scheduler::new(config, index_scores)?, planner.step())?;
    super::verify::verify(&programs, &config.topology)?;
    let names = |program: &Program| {
        let name = |op: &Op| match &op.action {
            Action::Start(id) => program.transfers[id.0].name,
            Action::Attend(attention) if attention.own_selection.is_some() => "attend to own selection",
            action => action.into(),
        };
        program.layer_ops().map(name).collect()
    };
    Ok(programs.iter().map(names).collect())
}

pub(super) fn all_programs(scheduler: &mut Scheduler, step: &Step) -> Result<Vec<Program>> {
    let ranks = step.topology.stage_size();
    scheduler.decide(step, Extent::WholeLayer)?;
    let build = |rank| {
        let mut program = Program::new(ranks)?;
        scheduler.lower(step, rank, &[0; FINGERPRINT_BYTES], &mut program).map(|()| program)
    };
    (0..ranks).map(build).collect()
}

/// A batch whose decisions are made, ready to give any rank's program.
pub(crate) struct Preview {
    step: Step,
    scheduler: Scheduler,
    program: Program,
}

impl Preview {
    pub fn new(config: &LayerConfig, batch: &Batch<'_>) -> Result<Self> {
        Self::for_backend(config, batch, true)
    }

    /// `index_scores` says whether the backend's indexer can return scores.
    pub fn for_backend(config: &LayerConfig, batch: &Batch<'_>, index_scores: bool) -> Result<Self> {
        let mut scheduler = Scheduler::new(config, index_scores)?;
        let mut step = Step::new(config.topology, config.limits)?;
        step.take_requests(batch)?;
        step.split();
        step.finish()?;
        scheduler.decide(&step, Extent::WholeLayer)?;
        Ok(Self { step, scheduler, program: Program::new(config.topology.stage_size())? })
    }

    /// The most workspace that any step within the limits takes. None if there is no bound.
    #[cfg(feature = "cli")]
    pub fn workspace_bound(&self) -> Option<usize> {
        self.scheduler.setting().budget.bound
    }

    /// The workspace of the rank that was asked about last.
    pub fn workspace_bytes(&self) -> usize {
        self.program.workspace_bytes
    }

    pub fn lines(&mut self, rank: usize) -> Result<Vec<Line>> {
        self.scheduler.lower(&self.step, rank, &[0; FINGERPRINT_BYTES], &mut self.program)?;
        Ok(explain::lines(&self.program, &Segment::LAYER, self.scheduler.setting()))
    }

    pub fn forecast(&mut self, rank: usize) -> Result<Forecast> {
        let mut forecast = Forecast::default();
        for line in self.lines(rank)? {
            forecast.time_us = forecast.time_us.max(line.end_us);
            match line.detail {
                Detail::Select { pairs, .. } => forecast.cost.scored_pairs += pairs,
                Detail::Start { recv_bytes, .. } => {
                    forecast.cost.recv_bytes = forecast.cost.recv_bytes.saturating_add(recv_bytes as u64);
                    forecast.cost.collectives += 1;
                }
                Detail::Attend { .. } | Detail::Wait { .. } | Detail::Other { .. } => {}
            }
        }
        forecast.workspace_bytes = self.workspace_bytes();
        Ok(forecast)
    }

    /// The same, and the time of a layer that shares an earlier one's top-k.
    #[cfg(feature = "cli")]
    pub fn forecast_with_sharing(&mut self, rank: usize) -> Result<(Forecast, f64)> {
        let forecast = self.forecast(rank)?;
        let lines = explain::lines(&self.program, &Segment::SHARING_LAYER, self.scheduler.setting());
        Ok((forecast, lines.iter().map(|line| line.end_us).fold(0.0, f64::max)))
    }
}
