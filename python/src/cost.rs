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
    costs
        .iter()
        .map(|cost| record(py, "Cost", (cost.recv_bytes, cost.collectives, cost.scored_pairs)))
        .collect()
}

/// How each request's queries will meet its keys.
#[pyfunction]
pub(crate) fn routes<'py>(
    py: Python<'py>,
    config: &LayerConfig,
    batch: &Batch,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let name = |route| match route {
        Route::Local => "local",
        Route::GatherHistory => "gather-history",
        Route::MoveQueries => "move-queries",
        _ => "other",
    };
    let routes = detached(py, || batch.lend(|batch| plan::routes(&config.0, batch)))?;
    routes
        .iter()
        .map(|each| record(py, "RequestRoutes", (name(each.attention), each.indexer.map(name))))
        .collect()
}
