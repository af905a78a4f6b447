//! Backends, and graphs on an NPU's stream.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;

use super::arguments::{Growing, create, given, growing, required, text, timeout};
use super::{SfaStatus, c_string, destroy, guard};
use crate::backend::ascend::{Cann, Graph, Location, Npu, Options};
use crate::backend::{self, Backend, CpuOptions};
use crate::error::{Error, Result, ensure};

/// What computes, for one layer handle.
pub struct SfaBackend {
    /// None once a layer has taken it.
    pub(super) unused: Option<Box<dyn Backend>>,
    npu: Option<Npu>,
    description: CString,
}

/// Work captured on an NPU's stream.
pub struct SfaGraph(Graph);

/// How an NPU is used.
#[repr(C)]
pub struct SfaAscendOptions {
    pub struct_size: usize,
    /// An `aclrtStream` of the calling thread's context. Both are borrowed and never destroyed, and must outlive
    /// every handle made with them. By default the backend creates its own on `device`.
    pub stream: *mut c_void,
    /// The NPU's index. Not used with `stream`.
    pub device: u32,
    /// The longest wait for the device; 120 s by default.
    pub timeout_ms: u32,
    /// The CANN installation. By default the environment names it.
    pub cann_home: *const c_char,
    /// If not 0, a sharded indexer cache is gathered even where the indexer can return scores.
    pub gather_index_keys: u32,
    /// If not 0, indexer shards merge their candidates even by 16-bit scores, which may select other keys.
    pub merge_rounded_scores: u64,
}

growing!(SfaAscendOptions);

impl SfaBackend {
    fn new(backend: Box<dyn Backend>, npu: Option<Npu>) -> Self {
        Self { description: c_string(backend.describe()), unused: Some(backend), npu }
    }
}

pub(super) fn npu(backend: Option<&SfaBackend>) -> Result<Npu> {
    let npu = required("backend", backend)?.npu.clone();
    npu.ok_or_else(|| Error::invalid("backend", "must come from sfa_backend_ascend"))
}

/// The fast backend in host memory. 0 threads means one for each core.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_backend_cpu(
    threads: usize,
    out: Option<&mut MaybeUninit<*mut SfaBackend>>,
) -> SfaStatus {
    let options = CpuOptions { threads: given(threads), simd: None };
    guard(|| create(out, || Ok(SfaBackend::new(backend::cpu(options)?, None))))
}

/// The slow backend in host memory that defines the results.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_backend_reference(out: Option<&mut MaybeUninit<*mut SfaBackend>>) -> SfaStatus {
    guard(|| create(out, || Ok(SfaBackend::new(backend::reference(), None))))
}

/// The backend for Atlas A2 and A3. Its tensors are in device memory, and its work is queued on its stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_backend_ascend(
    options: *const SfaAscendOptions,
    out: Option<&mut MaybeUninit<*mut SfaBackend>>,
) -> SfaStatus {
    guard(|| {
        create(out, || {
            // SAFETY: the module's contract.
            let wanted = unsafe { SfaAscendOptions::read("options", options) }?;
            // SAFETY: the module's contract.
            let home = (!wanted.cann_home.is_null()).then(|| unsafe { text("cann_home", wanted.cann_home) });
            let cann =
                Cann::load(&Location { home: home.transpose()?.map(Into::into), ..Location::default() })?;
            let mut options = Options::default();
            options.timeout = timeout(wanted.timeout_ms).unwrap_or(options.timeout);
            options.gather_index_keys = wanted.gather_index_keys != 0;
            options.merge_rounded_scores = wanted.merge_rounded_scores != 0;
            let npu = if wanted.stream.is_null() {
                Npu::open(&cann, wanted.device, options)?
            } else {
                // SAFETY: the field's documentation passes the duty on to the caller.
                unsafe { Npu::borrow(&cann, wanted.stream, options) }?
            };
            Ok(SfaBackend::new(npu.backend(), Some(npu)))
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn sfa_backend_destroy(backend: Option<Box<SfaBackend>>) {
    destroy(backend);
}

/// What it runs on, for reports; "" for null. The text lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_backend_describe(backend: Option<&SfaBackend>) -> *const c_char {
    backend.map_or(c"", |backend| &backend.description).as_ptr()
}

/// Queues later work on another stream of the borrowed context, which the caller has ordered after the old one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_backend_set_stream(
    backend: Option<&SfaBackend>,
    stream: *mut c_void,
) -> SfaStatus {
    // SAFETY: the stream is borrowed on the terms of `SfaAscendOptions::stream`.
    guard(|| unsafe { npu(backend)?.set_stream(stream) })
}

/// Calls `work`, and records what it queues on the backend's stream without running it. `work` returns 0 for
/// success. Run the same work once before, and call `sfa_layer_load` outside it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_graph_capture(
    backend: Option<&SfaBackend>,
    work: Option<unsafe extern "C" fn(context: *mut c_void) -> i32>,
    context: *mut c_void,
    out: Option<&mut MaybeUninit<*mut SfaGraph>>,
) -> SfaStatus {
    guard(|| {
        create(out, || {
            let npu = npu(backend)?;
            let work = required("work", work)?;
            let run = || {
                // SAFETY: the module's contract.
                let code = unsafe { work(context) };
                ensure!(code == 0, "work", "returned {code}");
                Ok(())
            };
            npu.capture(run).map(SfaGraph)
        })
    })
}

/// Queues the captured work again. Load a step of the same `SfaGraphShape` first.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_graph_replay(graph: Option<&SfaGraph>) -> SfaStatus {
    guard(|| required("graph", graph)?.0.replay())
}

#[unsafe(no_mangle)]
pub extern "C" fn sfa_graph_destroy(graph: Option<Box<SfaGraph>>) {
    destroy(graph);
}
