//! One device's streams, and graphs captured on them.

use std::ffi::c_void;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use super::Cann;
use super::dispatch::Ascend;
use crate::backend::Backend;
use crate::cann::{self, Abort, Queue};
use crate::error::{Error, Result};
use crate::memory::{Buffer, Device};

/// How an NPU is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The longest wait for the device. Once one has timed out, every later call fails. Default 120 s.
    pub timeout: Duration,
    /// Gather a sharded indexer cache even where the indexer can return scores. Every rank must use the same.
    /// Default false.
    pub gather_index_keys: bool,
    /// Merge the candidates of indexer shards even by scores that were rounded to 16 bits, as those of
    /// vllm-ascend 0.23's indexer are. That moves fewer bytes than gathering the keys, but where scores are close
    /// it selects other keys than one device. Every rank must use the same. Default false.
    pub merge_rounded_scores: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(120), gather_index_keys: false, merge_rounded_scores: false }
    }
}

/// A compute stream on one device, and a second stream for its collectives. Clones, backends and communicators
/// share them, and any thread may use those in turn.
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
    /// The context must outlive every use of what is made from the result, and so must the stream unless it is
    /// replaced. Dropping those things is such a use, unless the context has been destroyed by then.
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

    /// Takes all later device memory from the host program, scratch included. A caching allocator, such as
    /// torch's, keeps what it frees, so CANN may have no room left when the host program has.
    ///
    /// `allocate` gives at least so many bytes on this device, aligned to 64 and ready for work on the current
    /// stream. A buffer is dropped only when no queued work needs it. There is one allocator, set once.
    pub fn set_allocator(
        &self,
        allocate: impl Fn(usize) -> Result<Buffer> + Send + Sync + 'static,
    ) -> Result<()> {
        self.queue
            .allocator
            .set(Box::new(allocate))
            .map_err(|_| Error::invalid("allocator", "is already set"))
    }

    /// Calls `flush` before each operation, collective or replay is queued, so that a host program with a queue
    /// of launches of its own can empty it only when it must. There is one such function, set once.
    pub fn set_flush(&self, flush: impl Fn() -> Result<()> + Send + Sync + 'static) -> Result<()> {
        self.queue.flush.set(Box::new(flush)).map_err(|_| Error::invalid("flush", "is already set"))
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
    /// uploads and waits are refused inside it. Each collective that `work` starts needs its wait there too.
    /// All ranks must capture together, as HCCL may build links.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        cann::Graph::capture(&self.queue, work).map(Graph)
    }
}

/// Captured work. The backend's memory that it may use stays allocated while it lives.
pub struct Graph(cann::Graph);

impl Graph {
    /// Queues the work again, on what its buffers hold by then.
    ///
    /// It is refused if a captured layer has since loaded a step of another graph shape, or one with a block id
    /// past the captured caches. A step without a graph shape can be replayed only until the next load.
    pub fn replay(&self) -> Result<()> {
        self.0.replay()
    }
}

// Both hold closures, which lose these traits. All that they change lies behind locks or in atomics.
impl UnwindSafe for Npu {}
impl RefUnwindSafe for Npu {}
impl UnwindSafe for Graph {}
impl RefUnwindSafe for Graph {}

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
