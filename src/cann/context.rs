//! One device's context, ours or a host program's.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::runtime::{Runtime, acl, warn_if_failed};
use super::{Libraries, sys};
use crate::error::{Error, Result, ensure};

static LIVE_CONTEXTS: AtomicUsize = AtomicUsize::new(0);

/// Ends the use of CANN in this process, if it was this crate that began it.
pub fn finalize() -> Result<()> {
    ensure!(LIVE_CONTEXTS.load(SeqCst) == 0, "finalize", "an NPU is still in use");
    Runtime::finalize()
}

pub(super) struct Context {
    libraries: Arc<Libraries>,
    raw: sys::aclrtContext,
    pub device: u32,
    /// A host program owns it, and may destroy it before we have finished.
    pub borrowed: bool,
}

// SAFETY: CANN lets any thread use a context once it is current there, as `enter` makes it.
unsafe impl Send for Context {}
// SAFETY: as above, and no field changes.
unsafe impl Sync for Context {}

/// Proof that a context is current. It gives a host program its own back.
pub(super) struct Entered<'a> {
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

impl Context {
    /// The new context is current on return.
    pub fn create(libraries: Arc<Libraries>, device: u32) -> Result<Self> {
        let count = libraries.device_count()?;
        if device >= count {
            return Err(Error::Unavailable(format!(
                "there is no NPU {device}: CANN sees {count}. \
                 Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES"
            )));
        }
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { acl!(libraries.runtime, aclrtCreateContext(&mut raw, device as i32)) }?;
        LIVE_CONTEXTS.fetch_add(1, SeqCst);
        Ok(Self { libraries, raw, device, borrowed: false })
    }

    /// The calling thread's context.
    pub fn borrow(libraries: Arc<Libraries>) -> Result<Self> {
        let raw = libraries.runtime.current_context()?;
        ensure!(!raw.is_null(), "stream", "this thread has no NPU context: select a device first");
        let mut device = 0;
        // SAFETY: the pointer is to a local.
        unsafe { acl!(libraries.runtime, aclrtGetDevice(&mut device)) }?;
        LIVE_CONTEXTS.fetch_add(1, SeqCst);
        Ok(Self { libraries, raw, device: device as u32, borrowed: true })
    }

    pub fn runtime(&self) -> &Runtime {
        &self.libraries.runtime
    }

    /// Makes it current: each step may come on another thread.
    pub fn enter(&self) -> Result<Entered<'_>> {
        let runtime = self.runtime();
        let previous = if self.borrowed { runtime.current_context()? } else { ptr::null_mut() };
        if previous == self.raw {
            return Ok(Entered { runtime, restore: ptr::null_mut() });
        }
        // SAFETY: CANN looks the handle up, and refuses one that has been destroyed.
        unsafe { acl!(runtime, aclrtSetCurrentContext(self.raw)) }?;
        Ok(Entered { runtime, restore: previous })
    }

    /// Runs `release` in the context, unless the host program has destroyed that with all that lived in it.
    /// torch_npu does so in an `atexit` hook, before Python drops its modules' globals.
    pub fn clean_up(&self, release: impl FnOnce()) {
        match self.enter() {
            Ok(_entered) => release(),
            Err(error) if self.borrowed => log::debug!("the host program's context has gone: {error}"),
            Err(error) => {
                // The context is ours and still exists, and this is the last chance to release anything.
                warn_if_failed(Err(error));
                release();
            }
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.borrowed {
            // SAFETY: the context is ours, and all that lived in it has gone.
            warn_if_failed(unsafe { acl!(self.runtime(), aclrtDestroyContext(self.raw)) });
        }
        LIVE_CONTEXTS.fetch_sub(1, SeqCst);
    }
}
