//! Memory, events and graphs. What queued work or a live graph may still use is released later, never early.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use super::queue::{Queue, warn_if_failed};
use super::runtime::{acl, failed_with};
use super::{Libraries, sys};
use crate::error::{Error, Result};
use crate::memory::Buffer;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    // In the order of release.
    Graph,
    Communicator,
    DeviceMemory,
    PinnedMemory,
}

#[derive(Clone, Copy)]
struct Handle {
    kind: Kind,
    raw: *mut c_void,
    /// The number of graphs captured before it was made. Only later ones can refer to it.
    age: u64,
}

/// What has been dropped but not yet released, and the graphs that may hold it back.
#[derive(Default)]
pub(super) struct Releases {
    dropped: Vec<Handle>,
    graphs_made: u64,
    live_graphs: Vec<u64>,
}

impl Releases {
    pub fn is_empty(&self) -> bool {
        self.dropped.is_empty()
    }

    /// The stream must be idle or gone.
    pub fn release_unused(&mut self, queue: &Queue) {
        let newest = self.live_graphs.iter().max();
        self.dropped.sort_by_key(|handle| handle.kind);
        let unused =
            |handle: &mut Handle| handle.kind == Kind::Graph || newest.is_none_or(|&id| id < handle.age);
        for Handle { kind, raw, .. } in self.dropped.extract_if(.., unused) {
            let runtime = queue.runtime();
            // SAFETY: the handle's owner has gone, and neither queued work nor a graph refers to it.
            warn_if_failed(unsafe {
                match kind {
                    Kind::Graph => acl!(runtime, aclmdlRIDestroy(raw)),
                    Kind::Communicator => super::hccl::destroy(&queue.libraries, raw),
                    Kind::DeviceMemory => acl!(runtime, aclrtFree(raw)),
                    Kind::PinnedMemory => acl!(runtime, aclrtFreeHost(raw)),
                }
            });
        }
    }
}

/// A handle that is released when dropped, after the queued work. If that cannot be waited for, the queue
/// keeps it.
pub(super) struct Owned {
    pub queue: Arc<Queue>,
    handle: Handle,
}

// SAFETY: CANN's handles belong to a context, not to a thread.
unsafe impl Send for Owned {}

impl Owned {
    pub fn new(queue: &Arc<Queue>, kind: Kind, raw: *mut c_void) -> Self {
        let age = queue.releases().graphs_made;
        Self { queue: queue.clone(), handle: Handle { kind, raw, age } }
    }

    pub fn raw(&self) -> *mut c_void {
        self.handle.raw
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let mut releases = self.queue.releases();
        releases.dropped.push(self.handle);
        if let Ok(_entered) = self.queue.enter()
            && self.queue.wait().is_ok()
        {
            releases.release_unused(&self.queue);
        }
    }
}

/// Device memory, or host memory that the device can copy from and to.
pub struct Memory {
    owned: Owned,
    len: usize,
}

impl Memory {
    pub fn device(queue: &Arc<Queue>, len: usize) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local. CANN refuses size 0.
        let result = unsafe {
            acl!(queue.runtime(), aclrtMalloc(&mut raw, len.max(1), sys::ACL_MEM_MALLOC_HUGE_FIRST))
        };
        if failed_with(&result, sys::SFA_ACL_ERROR_RT_MEMORY_ALLOCATION) {
            return Err(Error::OutOfMemory {
                bytes: len,
                purpose: format!("a buffer on {}", queue.device()),
            });
        }
        result.map(|()| Self { owned: Owned::new(queue, Kind::DeviceMemory, raw), len })
    }

    pub(super) fn pinned(queue: &Arc<Queue>, len: usize) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { acl!(queue.runtime(), aclrtMallocHost(&mut raw, len.max(1))) }?;
        Ok(Self { owned: Owned::new(queue, Kind::PinnedMemory, raw), len })
    }

    /// Device memory for views.
    pub fn buffer(queue: &Arc<Queue>, len: usize) -> Result<Buffer> {
        let memory = Self::device(queue, len)?;
        // SAFETY: `memory` keeps the range alive and gives it to nothing else. The host never reads it.
        Ok(unsafe { Buffer::from_raw(memory.address(), len, queue.device(), Box::new(memory)) })
    }

    pub(super) fn address(&self) -> *mut u8 {
        self.owned.raw().cast()
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }
}

/// A mark in the stream. The context must be current when it is used or dropped.
pub(super) struct Event {
    libraries: Arc<Libraries>,
    raw: sys::aclrtEvent,
}

// SAFETY: an event belongs to a context, not to a thread.
unsafe impl Send for Event {}

impl Event {
    pub fn new(queue: &Queue) -> Result<Self> {
        let (mut raw, flag) = (ptr::null_mut(), sys::SFA_ACL_EVENT_CAPTURE_STREAM_PROGRESS);
        // SAFETY: the pointer is to a local.
        unsafe { acl!(queue.runtime(), aclrtCreateEventExWithFlag(&mut raw, flag)) }?;
        Ok(Self { libraries: queue.libraries.clone(), raw })
    }

    pub fn record(&self, queue: &Queue) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        unsafe { acl!(self.libraries.runtime, aclrtRecordEvent(self.raw, queue.stream())) }
    }

    pub fn has_passed(&self) -> Result<bool> {
        let mut status = sys::ACL_EVENT_RECORDED_STATUS_NOT_READY;
        // SAFETY: the event is alive, and the pointer is to a local.
        unsafe { acl!(self.libraries.runtime, aclrtQueryEventStatus(self.raw, &mut status)) }?;
        Ok(status == sys::ACL_EVENT_RECORDED_STATUS_COMPLETE)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. CANN keeps one that is still queued until the stream has passed it.
        warn_if_failed(unsafe { acl!(self.libraries.runtime, aclrtDestroyEvent(self.raw)) });
    }
}

/// Captured work. While it lives, nothing that it could refer to is released.
pub struct Graph {
    owned: Owned,
    id: u64,
}

impl Graph {
    /// Records what `work` queues, without running it.
    pub fn capture(queue: &Arc<Queue>, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (_entered, runtime, mut raw) = (queue.enter()?, queue.runtime(), ptr::null_mut());
        queue.refuse_in_capture("another capture", "end the first one")?;
        let stream = queue.stream();
        // SAFETY: the stream is alive. This mode leaves other threads, such as other ranks, free to work.
        unsafe { acl!(runtime, aclmdlRICaptureBegin(stream, sys::ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL)) }?;
        let outcome = Error::catch_panic(work);
        // `work` may have changed the context. The capture must end even if ours cannot be set again.
        let reentered = queue.enter();
        // SAFETY: the stream is capturing, and the pointer is to a local.
        let ended = unsafe { acl!(runtime, aclmdlRICaptureEnd(stream, &mut raw)) };
        let ended = reentered.map(drop).and(ended);
        let graph = (!raw.is_null()).then(|| {
            let owned = Owned::new(queue, Kind::Graph, raw);
            let mut releases = queue.releases();
            let id = releases.graphs_made;
            releases.graphs_made += 1;
            releases.live_graphs.push(id);
            Self { owned, id }
        });
        outcome.and(ended).and_then(|()| graph.ok_or_else(|| runtime.failure("aclmdlRICaptureEnd", -1)))
    }

    pub fn replay(&self) -> Result<()> {
        let queue = &self.owned.queue;
        // SAFETY: the graph, the stream and all memory of ours that the graph names are alive.
        queue.run(|| unsafe { acl!(queue.runtime(), aclmdlRIExecuteAsync(self.owned.raw(), queue.stream())) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.owned.queue.releases().live_graphs.retain(|&id| id != self.id);
    }
}
