//! One device's streams, and waits on them that always end.
//!
//! Operators go to the compute stream, which is ours or a host program's. Collectives go to a second stream.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::context::Context;
use super::event::Event;
use super::release::{Release, Releases};
use super::replay::{CapturedSteps, StepRecord};
use super::runtime::{Runtime, acl, failed_with, warn_if_failed};
use super::{Libraries, sys};
use crate::error::{Error, Result, ensure};
use crate::memory::{Buffer, Device};

/// The first failure among the ranks of one process. It ends the waits of them all.
#[derive(Clone, Default)]
pub struct Abort(Arc<OnceLock<Error>>);

impl Abort {
    pub fn raise(&self, cause: impl FnOnce() -> Error) {
        self.0.get_or_init(cause);
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }
}

/// Numbers the captures that a queue has seen, ours and the host program's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CaptureId(pub usize);

type Allocator = Box<dyn Fn(usize) -> Result<Buffer> + Send + Sync>;
type Flush = Box<dyn Fn() -> Result<()> + Send + Sync>;

pub struct Queue {
    pub libraries: Arc<Libraries>,
    pub(super) context: Arc<Context>,
    compute_stream: AtomicPtr<c_void>,
    /// Null until a communicator asks for it. It is always ours.
    collective_stream: AtomicPtr<c_void>,
    timeout: Duration,
    pub(super) vector_cores: u32,
    /// Shared with the other ranks of this process, if there are any.
    peers: Option<Abort>,
    /// Set once a wait has timed out. A stream is then stuck, so later waits fail at once.
    stuck: OnceLock<Error>,
    releases: Mutex<Releases>,
    own_capture: Mutex<Option<CapturedSteps>>,
    /// The graph that was being captured when we last asked, or null.
    last_capture: AtomicPtr<c_void>,
    captures_seen: AtomicUsize,
    /// The host program's source of device memory.
    pub allocator: OnceLock<Allocator>,
    /// Makes the host program put on the stream what it has only queued on the host.
    pub flush: OnceLock<Flush>,
}

impl Queue {
    /// Creates a context and a stream on `device`.
    pub fn open(
        libraries: Arc<Libraries>,
        device: u32,
        timeout: Duration,
        peers: Option<Abort>,
    ) -> Result<Self> {
        let context = Context::create(libraries.clone(), device)?;
        let mut queue = Self::new(libraries, context, timeout)?;
        queue.compute_stream.store(queue.create_stream()?, Relaxed);
        queue.peers = peers;
        Ok(queue)
    }

    /// Uses the calling thread's context and one of its streams, and never destroys either.
    ///
    /// # Safety
    /// The stream must last as long as the queue or the context does, unless it is replaced.
    pub unsafe fn borrow(libraries: Arc<Libraries>, stream: *mut c_void, timeout: Duration) -> Result<Self> {
        let context = Context::borrow(libraries.clone())?;
        let queue = Self::new(libraries, context, timeout)?;
        queue.compute_stream.store(stream, Relaxed);
        Ok(queue)
    }

    fn new(libraries: Arc<Libraries>, context: Context, timeout: Duration) -> Result<Self> {
        Ok(Self {
            vector_cores: libraries.runtime.vector_cores(context.device)?,
            libraries,
            context: Arc::new(context),
            compute_stream: AtomicPtr::default(),
            collective_stream: AtomicPtr::default(),
            timeout,
            peers: None,
            stuck: OnceLock::new(),
            releases: Mutex::default(),
            own_capture: Mutex::default(),
            last_capture: AtomicPtr::default(),
            captures_seen: AtomicUsize::new(0),
            allocator: OnceLock::new(),
            flush: OnceLock::new(),
        })
    }

    fn create_stream(&self) -> Result<sys::aclrtStream> {
        let mut stream = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { acl!(self.runtime(), aclrtCreateStream(&mut stream)) }.map(|()| stream)
    }

    /// # Safety
    /// As for [`borrow`](Self::borrow), and the new stream's work must be ordered after the old one's.
    pub unsafe fn set_stream(&self, stream: *mut c_void) -> Result<()> {
        ensure!(self.context.borrowed, "stream", "can be replaced only on an NPU that was borrowed");
        self.compute_stream.store(stream, Relaxed);
        Ok(())
    }

    pub fn device(&self) -> Device {
        Device::Npu(self.context.device)
    }

    /// The compute stream.
    pub fn stream(&self) -> sys::aclrtStream {
        self.compute_stream.load(Relaxed)
    }

    /// The first call creates it, so the context must be current.
    pub(super) fn collective_stream(&self) -> Result<sys::aclrtStream> {
        if self.existing_collective_stream().is_none() {
            self.collective_stream.store(self.create_stream()?, Relaxed);
        }
        Ok(self.collective_stream.load(Relaxed))
    }

    fn existing_collective_stream(&self) -> Option<sys::aclrtStream> {
        Some(self.collective_stream.load(Relaxed)).filter(|stream| !stream.is_null())
    }

    pub(super) fn runtime(&self) -> &Runtime {
        &self.libraries.runtime
    }

    /// Does `work` in the context. A failure of the device ends the other ranks' waits; bad input does not.
    pub fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_alive()?;
        self.flush.get().map_or(Ok(()), |flush| flush())?;
        let result = self.context.enter().and_then(|_entered| work());
        if let Err(cause @ (Error::Device { .. } | Error::OutOfMemory { .. })) = &result {
            self.abort(cause);
        }
        result
    }

    /// Queues a copy on the compute stream.
    ///
    /// # Safety
    /// Both ranges must be valid, on the sides that `kind` names, until the stream has run the copy.
    pub(super) unsafe fn copy_bytes(
        &self,
        target: *mut u8,
        source: *const u8,
        bytes: usize,
        kind: sys::aclrtMemcpyKind,
    ) -> Result<()> {
        let target = target.cast();
        let source = source.cast();
        // SAFETY: the caller's promise.
        unsafe { acl!(self.runtime(), aclrtMemcpyAsync(target, bytes, source, bytes, kind, self.stream())) }
    }

    /// Tells the other ranks of this process not to wait for this one.
    pub fn abort(&self, cause: &Error) {
        if let Some(peers) = &self.peers {
            peers.raise(|| {
                Error::collective("any", format_args!("the rank on {} failed: {cause}", self.device()))
            });
        }
    }

    /// Fails once this queue or a peer can no longer finish its work.
    fn check_alive(&self) -> Result<()> {
        self.stuck.get().map_or(Ok(()), |cause| Err(cause.clone()))?;
        self.peers.as_ref().map_or(Ok(()), Abort::check)
    }

    /// The graph that is being captured, by us or by the host program. The context must be current.
    ///
    /// CANN may use a destroyed graph's handle again. Any call between two captures, such as a step's upload,
    /// tells them apart all the same.
    pub fn capture(&self) -> Result<Option<CaptureId>> {
        let mut status = sys::ACL_MODEL_RI_CAPTURE_STATUS_NONE;
        let mut graph = ptr::null_mut();
        // SAFETY: the stream is alive, and the pointers are to locals.
        unsafe { acl!(self.runtime(), aclmdlRICaptureGetInfo(self.stream(), &mut status, &mut graph)) }?;
        if status == sys::ACL_MODEL_RI_CAPTURE_STATUS_NONE {
            self.last_capture.store(ptr::null_mut(), Relaxed);
            return Ok(None);
        }
        if self.last_capture.swap(graph, Relaxed) != graph {
            self.captures_seen.fetch_add(1, Relaxed);
        }
        Ok(Some(CaptureId(self.captures_seen.load(Relaxed))))
    }

    /// Refuses what would spoil a graph that is being captured.
    pub fn refuse_in_capture(&self, what: &str, remedy: &str) -> Result<()> {
        if self.capture()?.is_some() {
            return Err(Error::unsupported(format_args!("{what} during graph capture"), remedy));
        }
        Ok(())
    }

    /// While we capture a graph ourselves, the steps that it has taken in so far.
    pub(super) fn own_capture(&self) -> MutexGuard<'_, Option<CapturedSteps>> {
        self.own_capture.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says that the work that follows belongs to this step, on caches that hold `cache_blocks` block ids.
    pub fn note_step(&self, step: &StepRecord, cache_blocks: usize) {
        if let Some(steps) = self.own_capture().as_mut() {
            steps.add(step, cache_blocks);
        }
    }

    /// Waits until both streams are idle.
    pub fn wait(&self) -> Result<()> {
        self.check_alive()?;
        self.refuse_in_capture("waiting for the NPU", "end the capture first")?;
        self.wait_for(self.stream())?;
        // A collective may still travel. One that has faulted is reported only by its own stream.
        self.existing_collective_stream().map_or(Ok(()), |stream| self.wait_for(stream))
    }

    fn wait_for(&self, stream: sys::aclrtStream) -> Result<()> {
        if self.peers.is_some() {
            // CANN's own wait cannot be interrupted when a peer fails.
            let event = Event::for_host(&self.context)?;
            event.record(stream)?;
            self.poll(|| event.has_passed())?;
        }
        let milliseconds = self.timeout.as_millis().clamp(1, i32::MAX as u128) as i32;
        // SAFETY: the stream is alive.
        let result = unsafe { acl!(self.runtime(), aclrtSynchronizeStreamWithTimeout(stream, milliseconds)) };
        if failed_with(&result, sys::SFA_ACL_ERROR_RT_STREAM_SYNC_TIMEOUT) {
            return Err(self.timed_out());
        }
        result
    }

    /// Waits for `done`, a peer's failure or the time-out.
    pub(super) fn poll(&self, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !done()? {
            self.check_alive()?;
            let waited = start.elapsed();
            if waited > self.timeout {
                return Err(self.timed_out());
            }
            std::thread::sleep((waited / 16).min(Duration::from_millis(1)));
        }
        Ok(())
    }

    fn timed_out(&self) -> Error {
        let error = self.stuck.get_or_init(|| Error::Device {
            call: "waiting for the stream".into(),
            code: sys::SFA_ACL_ERROR_RT_STREAM_SYNC_TIMEOUT.into(),
            message: format!(
                "{} timed out after {:?}. Another rank may have missed a collective",
                self.device(),
                self.timeout
            ),
        });
        error.clone()
    }

    pub(super) fn releases(&self) -> MutexGuard<'_, Releases> {
        self.releases.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for the queued work, then releases all that is no longer needed. If it cannot wait, it keeps
    /// `release` for a later call.
    pub(super) fn release(&self, release: Release) {
        let mut releases = self.releases();
        releases.add(release);
        if let Ok(_entered) = self.context.enter()
            && self.wait().is_ok()
        {
            let unused = releases.take_unused();
            // A host program's allocator may take locks of its own.
            drop(releases);
            unused.into_iter().for_each(|release| release.run(&self.libraries));
        }
    }

    fn close(&self) {
        let borrowed = self.context.borrowed;
        let own_compute_stream = Some(self.stream()).filter(|stream| !borrowed && !stream.is_null());
        let own_streams = [own_compute_stream, self.existing_collective_stream()];
        if own_streams == [None, None] && self.releases().is_empty() {
            return;
        }
        let idle = self.wait().is_ok();
        for stream in own_streams.into_iter().flatten() {
            // SAFETY: nothing else refers to the queue. The forced form drops work that can no longer finish.
            warn_if_failed(unsafe {
                match idle {
                    true => acl!(self.runtime(), aclrtDestroyStream(stream)),
                    false => acl!(self.runtime(), aclrtDestroyStreamForce(stream)),
                }
            });
        }
        // What the host program's stream may still use is leaked, not freed.
        if idle || !borrowed {
            let all = self.releases().take_all();
            all.into_iter().for_each(|release| release.run(&self.libraries));
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.context.clean_up(|| self.close());
    }
}
