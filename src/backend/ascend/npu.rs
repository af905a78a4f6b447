//! One device's stream, ours or a host program's, and graphs captured on it.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Cann;
use super::dispatch::Ascend;
use crate::backend::Backend;
use crate::cann::{self, Abort, Queue};
use crate::error::Result;
use crate::memory::Device;

/// How an NPU is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The longest wait for the device. Once one has timed out, every later call fails. Default 120 s.
    pub timeout: Duration,
    /// Gather a sharded indexer cache even where the indexer can return scores. That costs bytes, but avoids
    /// merging candidates by scores that may be rounded to 16 bits. Every rank must use the same. Default
    /// false.
    pub gather_index_keys: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(120), gather_index_keys: false }
    }
}

/// A stream on one device. Clones, backends and communicators share it, and any thread may use them in turn.
#[derive(Clone)]
pub struct Npu {
    pub(crate) queue: Arc<Queue>,
    options: Options,
}

impl Npu {
    /// Creates a context and a stream on `device`. The context becomes current on each thread that uses them.
    pub fn open(cann: &Cann, device: u32, options: Options) -> Result<Self> {
        Self::open_among(cann, device, options, None)
    }

    pub(crate) fn open_among(
        cann: &Cann,
        device: u32,
        options: Options,
        peers: Option<Abort>,
    ) -> Result<Self> {
        Ok(Self { queue: Arc::new(Queue::open(cann.0.clone(), device, options.timeout, peers)?), options })
    }

    /// Uses the calling thread's context and its `aclrtStream`. Neither is ever destroyed, and every call
    /// leaves the thread's context as it was.
    ///
    /// # Safety
    /// The context must outlive everything made from the result, and so must the stream unless it is
    /// replaced.
    pub unsafe fn borrow(cann: &Cann, stream: *mut c_void, options: Options) -> Result<Self> {
        // SAFETY: the caller's promise.
        let queue = unsafe { Queue::borrow(cann.0.clone(), stream, options.timeout) }?;
        Ok(Self { queue: Arc::new(queue), options })
    }

    /// Queues later work on another stream of the borrowed context. It makes no call into CANN.
    ///
    /// With torch_npu, pass `torch.npu.current_stream().npu_stream` before every call: reading it drains
    /// torch's own queue of launches.
    ///
    /// # Safety
    /// As for [`borrow`](Self::borrow). The host program must order the new stream after our work on the old
    /// one.
    pub unsafe fn set_stream(&self, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.set_stream(stream) }
    }

    /// Where its memory lives.
    pub fn device(&self) -> Device {
        self.queue.device()
    }

    /// A backend that queues on this stream, with scratch memory of its own.
    pub fn backend(&self) -> Box<dyn Backend> {
        Box::new(Ascend::new(self.queue.clone(), self.options))
    }

    /// Records the operations and collectives that `work` queues, without running them.
    ///
    /// Run the same work once before, so that nothing must be allocated. Load each step outside the capture:
    /// uploads and waits are refused inside it.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        cann::Graph::capture(&self.queue, work).map(Graph)
    }
}

/// Captured work. The backend's memory that it may use stays allocated while it lives.
pub struct Graph(cann::Graph);

impl Graph {
    /// Queues the work again, on what its buffers hold by then.
    pub fn replay(&self) -> Result<()> {
        self.0.replay()
    }
}

impl fmt::Debug for Npu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Npu").field(&self.device()).finish()
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Graph")
    }
}
