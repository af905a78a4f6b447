//! What a batch will cost, and which routes it will take.

use ascend_sfa::plan::{self, Route};
use pyo3::prelude::*;

use crate::batch::Batch;
use crate::config::LayerConfig;
use crate::convert::record;
use crate::error::detached;

/// The cost of `batch` on each rank of a stage, for one layer that has an indexer.
#[pyfunction]
pub(crate) fn cost<'py>(
    py: Python<'py>,
    config: &LayerConfig,
    batch: &Batch,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let costs = detached(py, || batch.lend(|batch| plan::cost(&config.0, batch)))?;
    costs.iter().map(|cost| cost_record(py, cost)).collect()
}

/// The same, with each rank's workspace and modelled time.
#[pyfunction]
pub(crate) fn forecast<'py>(
    py: Python<'py>,
    config: &LayerConfig,
    batch: &Batch,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let ranks = detached(py, || batch.lend(|batch| plan::forecast(&config.0, batch)))?;
    let of_rank = |rank: &plan::Forecast| {
        record(py, "Forecast", (cost_record(py, &rank.cost)?, rank.workspace_bytes, rank.time_us))
    };
    ranks.iter().map(of_rank).collect()
}

fn cost_record<'py>(py: Python<'py>, cost: &plan::Cost) -> PyResult<Bound<'py, PyAny>> {
    record(py, "Cost", (cost.recv_bytes, cost.collectives, cost.scored_pairs))
}

/// How each request's queries will meet its keys.
#[pyfunction]
pub(crate) fn routes<'py>(
    py: Python<'py>,
    config: &LayerConfig,
    batch: &Batch,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let name = |route: Route| <&str>::from(route);
    let routes = detached(py, || batch.lend(|batch| plan::routes(&config.0, batch)))?;
    routes
        .iter()
        .map(|each| record(py, "RequestRoutes", (name(each.attention), each.indexer.map(name))))
        .collect()
}
