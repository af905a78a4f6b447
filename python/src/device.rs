//! Backends for the devices that tensors live on. On an NPU they borrow torch's context, stream and
//! allocator.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use ascend_sfa::backend::ascend::{Cann, Location, Npu, Options};
use ascend_sfa::backend::{self, Backend, CpuOptions};
use ascend_sfa::memory::{Buffer, Device};
use ascend_sfa::{Error, Result};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::convert::optional_size;
use crate::error::{OrRaise, describe, detached, guarded, is_out_of_memory, keep_cause};

/// The address of an `aclrtStream` of torch's. The CPU has none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stream(usize);

pub(crate) fn torch_npu(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    py.import(intern!(py, "torch"))
        .and_then(|torch| torch.getattr(intern!(py, "npu")))
        .or_raise(py, |cause| {
            Error::Unavailable(format!("an NPU needs torch and `import torch_npu` ({cause})"))
        })
}

thread_local! {
    /// Whether torch may hold launches on the host that this thread's next one must not overtake.
    static TORCH_HAS_QUEUED: Cell<bool> = const { Cell::new(false) };
}

/// Says that native work has called into torch. Its queue is then drained before our next launch, if one follows.
pub(crate) fn note_torch_work() {
    TORCH_HAS_QUEUED.set(true);
}

fn drain_if_needed(device: Device) -> Result<()> {
    if !TORCH_HAS_QUEUED.get() {
        return Ok(());
    }
    Python::attach(|py| {
        let failed = |message, _: &PyErr| torch_failed("npu_stream", message);
        Stream::current(py, device).map(drop).map_err(|cause| error_from(py, cause, failed))
    })
}

/// Device memory from torch's allocator, so that it counts in vLLM's memory profile and can reuse what torch holds.
fn allocate(device: Device, bytes: usize) -> Result<Buffer> {
    Python::attach(|py| {
        let failed = |message: String, cause: &PyErr| match is_out_of_memory(py, cause, &message) {
            true => Error::OutOfMemory { bytes, purpose: format!("a buffer on {device}") },
            false => torch_failed("torch.empty", message),
        };
        empty_tensor(py, device, bytes).map_err(|cause| error_from(py, cause, failed))
    })
}

fn empty_tensor(py: Python<'_>, device: Device, bytes: usize) -> PyResult<Buffer> {
    let torch = py.import(intern!(py, "torch"))?;
    let options = PyDict::new(py);
    options.set_item("dtype", torch.getattr("int8")?)?;
    options.set_item("device", device.to_string())?;
    let tensor = torch.call_method("empty", (bytes,), Some(&options))?;
    // In its deterministic mode torch fills new memory, and the fill must come before our use of it.
    Stream::current(py, device)?;
    let address = std::ptr::with_exposed_provenance_mut(tensor.call_method0("data_ptr")?.extract()?);
    // SAFETY: the tensor has this size, nothing else refers to it, and the buffer keeps it alive.
    Ok(unsafe { Buffer::from_raw(address, bytes, device, Box::new(tensor.unbind())) })
}

fn torch_failed(call: &str, message: String) -> Error {
    Error::Device { call: call.into(), code: -1, message }
}

/// The error for native work to pass up. The exception becomes its cause, or replaces it if it is an interrupt.
fn error_from(py: Python<'_>, raised: PyErr, ours: impl FnOnce(String, &PyErr) -> Error) -> Error {
    let (error, cause) = match describe(py, &raised) {
        Ok(description) => (ours(description, &raised), raised),
        Err(interrupt) => (torch_failed("torch", "it was interrupted".into()), interrupt),
    };
    keep_cause(py, cause);
    error
}

impl Stream {
    /// Read it right before native work: that also drains the launches that torch has only queued on the host.
    pub fn current(py: Python<'_>, device: Device) -> PyResult<Self> {
        let Device::Npu(index) = device else { return Ok(Self(0)) };
        let stream = torch_npu(py)?.call_method1(intern!(py, "current_stream"), (index,))?;
        let address = stream.getattr(intern!(py, "npu_stream"))?.extract()?;
        TORCH_HAS_QUEUED.set(false);
        Ok(Self(address))
    }

    fn pointer(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// `device` as torch has set it up on this thread.
    pub fn npu(self, device: Device, options: Options) -> Result<Npu> {
        static CANN: OnceLock<Cann> = OnceLock::new();
        let cann = CANN.get().cloned().map_or_else(|| Cann::load(&Location::default()), Ok)?;
        // SAFETY: torch destroys its pool of streams only at exit, together with its contexts.
        let npu = unsafe { Npu::borrow(CANN.get_or_init(|| cann), self.pointer(), options) }?;
        if npu.device() != device {
            let reason =
                format!("is {device}, but this thread is on {}; call torch.npu.set_device", npu.device());
            return Err(Error::invalid("device", reason));
        }
        npu.set_allocator(move |bytes| allocate(device, bytes))?;
        npu.set_flush(move || drain_if_needed(device))?;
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

/// A backend of the two operators. Each concurrent call and each stream has its own, with its own scratch memory.
struct SharedBackend {
    backend: Box<dyn Backend>,
    npu: Option<Npu>,
    /// The stream whose calls it serves.
    home: Stream,
}

impl SharedBackend {
    fn on_cpu(threads: Option<usize>) -> Result<Self> {
        Ok(Self { backend: cpu(threads)?, npu: None, home: Stream(0) })
    }

    fn on_npu(device: Device, home: Stream) -> Result<Self> {
        let npu = home.npu(device, Options::default())?;
        Ok(Self { backend: npu.backend(), npu: Some(npu), home })
    }

    fn run(&mut self, stream: Stream, work: impl FnOnce(&mut dyn Backend) -> Result<()>) -> Result<()> {
        let Some(npu) = &self.npu else { return work(self.backend.as_mut()) };
        stream.receive(npu)?;
        let outcome = work(self.backend.as_mut());
        self.home.receive(npu)?;
        outcome
    }
}

/// The backends that no call is using, the most recently used last.
struct Idle {
    process: u32,
    threads: Option<usize>,
    backends: Vec<SharedBackend>,
}

impl Idle {
    fn take(&mut self, wanted: impl Fn(&SharedBackend) -> bool) -> Option<SharedBackend> {
        self.backends.iter().rposition(wanted).map(|place| self.backends.remove(place))
    }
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

/// The idle backend of `stream`, if there is one.
///
/// `torch.npu.graph` captures on a private stream, where no warm-up has run and nothing can be allocated. So a
/// capture is lent the backend that ran last, whose scratch the warm-up has grown.
fn take_idle(py: Python<'_>, device: Device, stream: Stream) -> PyResult<Option<SharedBackend>> {
    let on_device = |shared: &SharedBackend| shared.backend.device() == device;
    let own = idle(py).take(|shared| on_device(shared) && shared.home == stream);
    if own.is_some() || device == Device::Host {
        return Ok(own);
    }
    let capturing = torch_npu(py)?.call_method0(intern!(py, "is_current_stream_capturing"))?.is_truthy()?;
    Ok(if capturing { idle(py).take(on_device) } else { None })
}

/// Runs one operator without the GIL.
pub(crate) fn with_shared_backend(
    py: Python<'_>,
    device: Device,
    work: impl FnOnce(&mut dyn Backend) -> Result<()> + Send,
) -> PyResult<()> {
    let stream = Stream::current(py, device)?;
    let threads = idle(py).threads;
    let mut shared = match (take_idle(py, device, stream)?, device) {
        (Some(shared), _) => shared,
        (None, Device::Host) => detached(py, || SharedBackend::on_cpu(threads))?,
        (None, _) => detached(py, || SharedBackend::on_npu(device, stream))?,
    };
    let outcome = detached(py, || shared.run(stream, work));
    let mut idle = idle(py);
    if idle.threads == threads || device != Device::Host {
        idle.backends.push(shared);
    }
    outcome
}

/// Sets the threads of the two operators on the CPU. `None` restores the default, which uses every core.
#[pyfunction]
pub(crate) fn set_num_threads(py: Python<'_>, threads: Option<i64>) -> PyResult<()> {
    let threads = optional_size("threads", threads)?;
    let shared = guarded(|| SharedBackend::on_cpu(threads))?;
    let mut idle = idle(py);
    idle.threads = threads;
    idle.backends.retain(|shared| shared.backend.device() != Device::Host);
    idle.backends.push(shared);
    Ok(())
}
