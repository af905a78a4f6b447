//! Marks in a stream, which the host or another stream can wait for.

use std::ptr;
use std::sync::Arc;

use super::context::Context;
use super::runtime::{acl, warn_if_failed};
use super::sys;
use crate::error::Result;

/// It may be recorded again and again; a wait means the latest record before it. The context must be current
/// when it is made or used.
pub(super) struct Event {
    context: Arc<Context>,
    raw: sys::aclrtEvent,
}

// SAFETY: an event belongs to a context, not to a thread.
unsafe impl Send for Event {}

impl Event {
    /// An event for [`has_passed`](Self::has_passed).
    pub fn for_host(context: &Arc<Context>) -> Result<Self> {
        Self::new(context, sys::SFA_ACL_EVENT_CAPTURE_STREAM_PROGRESS)
    }

    /// An event for [`hold_back`](Self::hold_back).
    pub fn for_streams(context: &Arc<Context>) -> Result<Self> {
        Self::new(context, sys::SFA_ACL_EVENT_SYNC)
    }

    fn new(context: &Arc<Context>, flag: u32) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { acl!(context.runtime(), aclrtCreateEventExWithFlag(&mut raw, flag)) }?;
        Ok(Self { context: context.clone(), raw })
    }

    pub fn record(&self, stream: sys::aclrtStream) -> Result<()> {
        // SAFETY: the event is alive, and so are the streams of its queue.
        unsafe { acl!(self.context.runtime(), aclrtRecordEvent(self.raw, stream)) }
    }

    /// Makes the later work of `stream` wait for the event. The host goes on.
    pub fn hold_back(&self, stream: sys::aclrtStream) -> Result<()> {
        // SAFETY: the event is alive, and so are the streams of its queue.
        unsafe { acl!(self.context.runtime(), aclrtStreamWaitEvent(stream, self.raw)) }
    }

    pub fn has_passed(&self) -> Result<bool> {
        let mut status = sys::ACL_EVENT_RECORDED_STATUS_NOT_READY;
        // SAFETY: the event is alive, and the pointer is to a local.
        unsafe { acl!(self.context.runtime(), aclrtQueryEventStatus(self.raw, &mut status)) }?;
        Ok(status == sys::ACL_EVENT_RECORDED_STATUS_COMPLETE)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. CANN keeps one that is still queued until the stream has passed it.
        let destroy = || warn_if_failed(unsafe { acl!(self.context.runtime(), aclrtDestroyEvent(self.raw)) });
        self.context.clean_up(destroy);
    }
}
