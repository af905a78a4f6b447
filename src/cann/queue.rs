//! One device's context and stream, ours or a host program's, and waits on it that always end.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::resource::{Event, Releases};
use super::runtime::{Runtime, acl, failed_with};
use super::{Libraries, sys};
use crate::error::{Error, Result, ensure};
use crate::memory::Device;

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

pub struct Queue {
    pub libraries: Arc<Libraries>,
    device: u32,
    context: sys::aclrtContext,
    stream: AtomicPtr<c_void>,
    borrowed: bool,
    timeout: Duration,
    pub(super) vector_cores: u32,
    /// Shared with the other ranks of this process, if there are any.
    peers: Option<Abort>,
    /// Set once a wait has timed out. The stream is then stuck, so later waits fail at once.
    stuck: OnceLock<Error>,
    pub(super) releases: Mutex<Releases>,
}

// SAFETY: CANN lets any thread use a context and its streams once the context is current, as `enter` makes
// it.
unsafe impl Send for Queue {}
// SAFETY: as above; the rest is atomic or locked.
unsafe impl Sync for Queue {}

/// Proof that the queue's context is current. It gives a host program its own back.
pub struct Entered<'a> {
    runtime: &'a Runtime,
    restore: sys::aclrtContext,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if !self.restore.is_null() {
            // SAFETY: this context was current a moment ago.
            warn_if_failed(unsafe { acl!(self.runtime, aclrtSetCurrentContext(self.restore)) });
        }
    }
}

pub(super) fn warn_if_failed(result: Result<()>) {
    if let Err(error) = result {
        log::warn!("while cleaning up: {error}");
    }
}

impl Queue {
    /// Creates a context and a stream on `device`.
    pub fn open(
        libraries: Arc<Libraries>,
        device: u32,
        timeout: Duration,
        peers: Option<Abort>,
    ) -> Result<Self> {
        let count = libraries.device_count()?;
        if device >= count {
            return Err(Error::Unavailable(format!(
                "there is no NPU {device}: CANN sees {count}. \
                 Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES"
            )));
        }
        let (mut context, mut stream) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { acl!(libraries.runtime, aclrtCreateContext(&mut context, device as i32)) }?;
        let mut queue = Self::new(libraries, device, context, false, timeout);
        // SAFETY: the pointer is to a local, and the new context is current.
        unsafe { acl!(queue.runtime(), aclrtCreateStream(&mut stream)) }?;
        queue.stream.store(stream, Relaxed);
        queue.vector_cores = queue.runtime().vector_cores(device)?;
        queue.peers = peers;
        Ok(queue)
    }

    /// Uses the calling thread's context and one of its streams, and never destroys either.
    ///
    /// # Safety
    /// The context must outlive the queue, and so must the stream unless it is replaced.
    pub unsafe fn borrow(libraries: Arc<Libraries>, stream: *mut c_void, timeout: Duration) -> Result<Self> {
        let (context, mut device) = (libraries.runtime.current_context()?, 0);
        ensure!(!context.is_null(), "stream", "this thread has no NPU context: select a device first");
        // SAFETY: the pointer is to a local.
        unsafe { acl!(libraries.runtime, aclrtGetDevice(&mut device)) }?;
        let mut queue = Self::new(libraries, device as u32, context, true, timeout);
        queue.stream.store(stream, Relaxed);
        queue.vector_cores = queue.runtime().vector_cores(queue.device)?;
        Ok(queue)
    }

    fn new(
        libraries: Arc<Libraries>,
        device: u32,
        context: sys::aclrtContext,
        borrowed: bool,
        timeout: Duration,
    ) -> Self {
        let (stream, stuck, releases) = Default::default();
        Self {
            libraries,
            device,
            context,
            stream,
            borrowed,
            timeout,
            vector_cores: 1,
            peers: None,
            stuck,
            releases,
        }
    }

    /// # Safety
    /// As for [`borrow`](Self::borrow), and the new stream's work must be ordered after the old one's.
    pub unsafe fn set_stream(&self, stream: *mut c_void) -> Result<()> {
        ensure!(self.borrowed, "stream", "can be replaced only on an NPU that was borrowed");
        self.stream.store(stream, Relaxed);
        Ok(())
    }

    pub fn device(&self) -> Device {
        Device::Npu(self.device)
    }

    pub fn stream(&self) -> sys::aclrtStream {
        self.stream.load(Relaxed)
    }

    pub(super) fn runtime(&self) -> &Runtime {
        &self.libraries.runtime
    }

    pub(super) fn releases(&self) -> MutexGuard<'_, Releases> {
        self.releases.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the context current: each step may come on another thread.
    pub fn enter(&self) -> Result<Entered<'_>> {
        let runtime = self.runtime();
        let previous = if self.borrowed { runtime.current_context()? } else { ptr::null_mut() };
        if previous == self.context {
            return Ok(Entered { runtime, restore: ptr::null_mut() });
        }
        // SAFETY: the context lives as long as the queue.
        unsafe { acl!(runtime, aclrtSetCurrentContext(self.context)) }?;
        Ok(Entered { runtime, restore: previous })
    }

    /// Does `work` in the context. A failure of the device ends the other ranks' waits; bad input does not.
    pub fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_alive()?;
        let result = self.enter().and_then(|_entered| work());
        if let Err(cause @ (Error::Device { .. } | Error::OutOfMemory { .. })) = &result {
            self.abort(cause);
        }
        result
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
    pub fn check_alive(&self) -> Result<()> {
        self.stuck.get().map_or(Ok(()), |cause| Err(cause.clone()))?;
        self.peers.as_ref().map_or(Ok(()), Abort::check)
    }

    pub fn is_capturing(&self) -> Result<bool> {
        let (mut status, mut graph) = (sys::ACL_MODEL_RI_CAPTURE_STATUS_NONE, ptr::null_mut());
        // SAFETY: the stream is alive, and the pointers are to locals.
        unsafe { acl!(self.runtime(), aclmdlRICaptureGetInfo(self.stream(), &mut status, &mut graph)) }?;
        Ok(status != sys::ACL_MODEL_RI_CAPTURE_STATUS_NONE)
    }

    /// Refuses what would spoil a graph that is being captured.
    pub fn refuse_in_capture(&self, what: &str, remedy: &str) -> Result<()> {
        if self.is_capturing()? {
            return Err(Error::unsupported(format_args!("{what} during graph capture"), remedy));
        }
        Ok(())
    }

    /// Waits until the stream is idle.
    pub fn wait(&self) -> Result<()> {
        self.check_alive()?;
        self.refuse_in_capture("waiting for the NPU", "end the capture first")?;
        if self.peers.is_some() {
            // CANN's own wait cannot be interrupted when a peer fails.
            let event = Event::new(self)?;
            event.record(self)?;
            self.poll(|| event.has_passed())?;
        }
        let milliseconds = self.timeout.as_millis().clamp(1, i32::MAX as u128) as i32;
        // SAFETY: the stream is alive.
        let result =
            unsafe { acl!(self.runtime(), aclrtSynchronizeStreamWithTimeout(self.stream(), milliseconds)) };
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
        let (device, timeout) = (self.device(), self.timeout);
        let error = self.stuck.get_or_init(|| Error::Device {
            call: "waiting for the stream".into(),
            code: sys::SFA_ACL_ERROR_RT_STREAM_SYNC_TIMEOUT.into(),
            message: format!(
                "{device} timed out after {timeout:?}. Another rank may have missed a collective"
            ),
        });
        error.clone()
    }

    fn close(&self) -> Result<()> {
        // This is the last chance to release anything, so it goes on even if the context cannot be set.
        let _entered = self.enter().map_err(|error| warn_if_failed(Err(error)));
        let (runtime, stream) = (self.runtime(), self.stream());
        if self.borrowed {
            // What the host's stream may still use is leaked, not freed.
            let mut releases = self.releases();
            return if releases.is_empty() {
                Ok(())
            } else {
                self.wait().map(|()| releases.release_unused(self))
            };
        }
        // SAFETY: nothing else refers to the queue. The forced form drops work that can no longer finish.
        warn_if_failed(unsafe {
            match stream.is_null() {
                true => Ok(()),
                false if self.wait().is_ok() => acl!(runtime, aclrtDestroyStream(stream)),
                false => acl!(runtime, aclrtDestroyStreamForce(stream)),
            }
        });
        self.releases().release_unused(self);
        // SAFETY: the context is ours, and all that lived in it has gone.
        unsafe { acl!(runtime, aclrtDestroyContext(self.context)) }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        warn_if_failed(self.close());
    }
}
