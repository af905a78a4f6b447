//! Backends for the devices that tensors live on. On an NPU they borrow torch's context and stream.

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use ascend_sfa::backend::ascend::{Cann, Location, Npu, Options};
use ascend_sfa::backend::{self, Backend, CpuOptions};
use ascend_sfa::memory::Device;
use ascend_sfa::{Error, Result};
use pyo3::intern;
use pyo3::prelude::*;

use crate::convert::optional_size;
use crate::error::{detached, guarded, raise};

/// The address of an `aclrtStream` of torch's. The CPU has none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stream(usize);

pub(crate) fn torch_npu(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    py.import(intern!(py, "torch")).and_then(|torch| torch.getattr(intern!(py, "npu"))).map_err(|cause| {
        raise(Error::Unavailable(format!("an NPU needs torch and `import torch_npu` ({cause})")))
    })
}

impl Stream {
    /// Read it right before native work: that also drains the launches that torch has only queued on the host.
    pub fn current(py: Python<'_>, device: Device) -> PyResult<Self> {
        let Device::Npu(index) = device else { return Ok(Self(0)) };
        let stream = torch_npu(py)?.call_method1(intern!(py, "current_stream"), (index,))?;
        stream.getattr(intern!(py, "npu_stream"))?.extract().map(Self)
    }

    fn pointer(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// `device` as torch has set it up on this thread.
    pub fn npu(self, device: Device, options: Options) -> Result<Npu> {
        static CANN: OnceLock<Cann> = OnceLock::new();
        let cann = CANN.get().cloned().map_or_else(|| Cann::load(&Location::default()), Ok)?;
        // SAFETY: torch keeps its contexts and its pool of streams until the process ends.
        let npu = unsafe { Npu::borrow(CANN.get_or_init(|| cann), self.pointer(), options) }?;
        if npu.device() != device {
            let reason =
                format!("is {device}, but this thread is on {}; call torch.npu.set_device", npu.device());
            return Err(Error::invalid("device", reason));
        }
        Ok(npu)
    }

    /// Queues the later work of `npu` here.
    pub fn receive(self, npu: &Npu) -> Result<()> {
        // SAFETY: as above. A torch program that changes streams orders them itself, as for any operator.
        unsafe { npu.set_stream(self.pointer()) }
    }
}

pub(crate) fn cpu(threads: Option<usize>) -> Result<Box<dyn Backend>> {
    backend::cpu(CpuOptions { threads, ..CpuOptions::default() })
}

/// The operators' backends that no call is using. Each concurrent call and each stream has its own scratch memory.
struct Idle {
    process: u32,
    threads: Option<usize>,
    backends: Vec<(Stream, Box<dyn Backend>)>,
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
    let stream = Stream::current(py, device)?;
    let (threads, found) = {
        let mut idle = idle(py);
        let place =
            idle.backends.iter().rposition(|(on, backend)| (*on, backend.device()) == (stream, device));
        (idle.threads, place.map(|place| idle.backends.remove(place).1))
    };
    let open = || match device {
        Device::Host => cpu(threads),
        _ => stream.npu(device, Options::default()).map(|npu| npu.backend()),
    };
    let mut backend = found.map_or_else(|| detached(py, open), Ok)?;
    let outcome = detached(py, || work(backend.as_mut()));
    let mut idle = idle(py);
    if idle.threads == threads || device != Device::Host {
        idle.backends.push((stream, backend));
    }
    outcome
}

/// Sets the threads of the two operators on the CPU. `None` restores the default, which uses every core.
#[pyfunction]
pub(crate) fn set_num_threads(py: Python<'_>, threads: Option<i64>) -> PyResult<()> {
    let threads = optional_size("threads", threads)?;
    let backend = guarded(|| cpu(threads))?;
    let mut idle = idle(py);
    idle.threads = threads;
    idle.backends.retain(|(_, backend)| backend.device() != Device::Host);
    idle.backends.push((Stream(0), backend));
    Ok(())
}
