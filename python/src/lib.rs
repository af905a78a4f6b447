//! The extension module `ascend_sfa._native`.

mod batch;
#[allow(unsafe_code)]
mod communicator;
mod config;
mod convert;
mod cost;
#[allow(unsafe_code)]
mod device;
mod error;
mod integers;
mod layer;
#[allow(unsafe_code)]
mod metadata;
mod model;
mod operators;
mod pages;
mod pickle;
mod planner;
mod pool;
#[allow(unsafe_code)]
mod tensor;
mod topology;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `ascend-sfa` program and returns its exit status.
#[pyfunction]
fn _run_command(py: Python<'_>, args: Vec<OsString>) -> u8 {
    py.detach(|| {
        let status = ascend_sfa::cli::main(args);
        if let Err(error) = ascend_sfa::backend::ascend::Cann::finalize() {
            eprintln!("warning: while cleaning up: {error}");
        }
        status
    })
}

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // Without it, the first call that takes a list would panic.
    module.py().import("numpy")?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<config::AttentionShape>()?;
    module.add_class::<config::LayerConfig>()?;
    module.add_class::<config::Limits>()?;
    module.add_class::<batch::Batch>()?;
    module.add_class::<metadata::Metadata>()?;
    module.add_class::<model::Model>()?;
    module.add_class::<communicator::LocalCommunicator>()?;
    module.add_class::<layer::Layer>()?;
    module.add_class::<planner::Planner>()?;
    module.add_class::<topology::Topology>()?;
    module.add_function(wrap_pyfunction!(communicator::local_communicators, module)?)?;
    module.add_function(wrap_pyfunction!(cost::cost, module)?)?;
    module.add_function(wrap_pyfunction!(cost::forecast, module)?)?;
    module.add_function(wrap_pyfunction!(cost::routes, module)?)?;
    module.add_function(wrap_pyfunction!(device::set_num_threads, module)?)?;
    module.add_function(wrap_pyfunction!(operators::lightning_indexer, module)?)?;
    module.add_function(wrap_pyfunction!(operators::sparse_attention, module)?)?;
    module.add_wrapped(pyo3::wrap_pymodule!(pool::_pool))?;
    module.add_function(wrap_pyfunction!(_run_command, module)?)?;
    Ok(())
}
