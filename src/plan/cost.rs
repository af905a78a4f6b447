//! What a step will cost each rank, read off the same schedules that the layer runs.

use super::schedule::{RequestRoutes, Scheduler};
use super::step::Step;
use super::{Batch, LayerConfig};
use crate::error::Result;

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

/// The cost of `batch` on each rank of a stage, for a backend whose indexer returns scores.
pub fn cost(config: &LayerConfig, batch: &Batch<'_>) -> Result<Vec<Cost>> {
    let (step, mut scheduler) = prepare(config, batch)?;
    let rank_cost = |rank| {
        let schedule = scheduler.build(&step, rank)?;
        let bytes = schedule.transfers().map(|transfer| transfer.recv_bytes(scheduler.shares()) as u64);
        Ok(Cost {
            recv_bytes: bytes.fold(0, u64::saturating_add),
            collectives: schedule.transfers().count() as u64,
            scored_pairs: schedule.selection.pairs(),
        })
    };
    (0..config.topology.stage_size()).map(rank_cost).collect()
}

/// The routes of each request of `batch`, for a backend whose indexer returns scores.
pub fn routes(config: &LayerConfig, batch: &Batch<'_>) -> Result<Vec<RequestRoutes>> {
    let (step, mut scheduler) = prepare(config, batch)?;
    scheduler.build(&step, 0)?;
    Ok(scheduler.routes().to_vec())
}

fn prepare(config: &LayerConfig, batch: &Batch<'_>) -> Result<(Step, Scheduler)> {
    let scheduler = Scheduler::new(config, true)?;
    let mut step = Step::new(config.topology, config.limits)?;
    step.take_requests(batch)?;
    step.split();
    step.finish().map(|()| (step, scheduler))
}
