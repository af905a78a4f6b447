//! Backends for the devices that tensors live on.

use std::sync::{Mutex, MutexGuard, PoisonError};

use ascend_sfa::backend::{self, Backend, CpuOptions};
use ascend_sfa::memory::Device;
use ascend_sfa::{Error, Result};
use pyo3::prelude::*;

use crate::convert::optional_size;
use crate::error::{detached, guarded, raise};

pub(crate) fn torch_npu(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    py.import("torch").and_then(|torch| torch.getattr("npu")).map_err(|cause| {
        raise(Error::Unavailable(format!("an NPU needs torch and `import torch_npu` ({cause})")))
    })
}

fn open(device: Device, threads: Option<usize>) -> Result<Box<dyn Backend>> {
    match device {
        Device::Host => backend::cpu(CpuOptions { threads, ..CpuOptions::default() }),
        _ => Err(Error::unsupported(device, "use the CPU")),
    }
}

/// The operators' backends that no call is using. Each concurrent call takes one of its own.
struct Idle {
    process: u32,
    threads: Option<usize>,
    backends: Vec<Box<dyn Backend>>,
}

/// Locked only with the GIL held, so never across a fork.
fn idle(_py: Python<'_>) -> MutexGuard<'static, Idle> {
    static IDLE: Mutex<Idle> = Mutex::new(Idle { process: 0, threads: None, backends: Vec::new() });
    let mut idle = IDLE.lock().unwrap_or_else(PoisonError::into_inner);
    if std::mem::replace(&mut idle.process, std::process::id()) != idle.process {
        // A forked child has none of their threads: using or dropping them would hang.
        idle.backends.drain(..).for_each(std::mem::forget);
    }
    idle
}

/// Runs one operator without the GIL.
pub(crate) fn with_shared_backend(
    py: Python<'_>,
    device: Device,
    work: impl FnOnce(&mut dyn Backend) -> Result<()> + Send,
) -> PyResult<()> {
    let (threads, found) = {
        let mut idle = idle(py);
        let place = idle.backends.iter().rposition(|backend| backend.device() == device);
        (idle.threads, place.map(|place| idle.backends.remove(place)))
    };
    let mut backend = found.map_or_else(|| guarded(|| open(device, threads)), Ok)?;
    let outcome = detached(py, || work(backend.as_mut()));
    let mut idle = idle(py);
    if idle.threads == threads || device != Device::Host {
        idle.backends.push(backend);
    }
    outcome
}

/// Sets the threads of the two operators on the CPU. `None` restores the default, which uses every core.
#[pyfunction]
pub(crate) fn set_num_threads(py: Python<'_>, threads: Option<i64>) -> PyResult<()> {
    let threads = optional_size("threads", threads)?;
    let backend = guarded(|| open(Device::Host, threads))?;
    let mut idle = idle(py);
    idle.threads = threads;
    idle.backends.retain(|backend| backend.device() != Device::Host);
    idle.backends.push(backend);
    Ok(())
}
