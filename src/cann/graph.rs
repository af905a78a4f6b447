//! Capturing queued work, and replaying it.

use std::ptr;
use std::sync::Arc;

use super::owned::Owned;
use super::queue::Queue;
use super::release::Kind;
use super::replay::CapturedSteps;
use super::runtime::acl;
use super::{Libraries, sys};
use crate::error::{Error, Result};

/// Captured work. While it lives, nothing that it could refer to is released.
pub struct Graph {
    owned: Owned,
    number: u64,
    steps: CapturedSteps,
}

impl Graph {
    /// Records what `work` queues, without running it.
    pub fn capture(queue: &Arc<Queue>, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let _entered = queue.context.enter()?;
        queue.refuse_in_capture("another capture", "end the first one")?;
        let runtime = queue.runtime();
        let stream = queue.stream();
        // SAFETY: the stream is alive. This mode leaves other threads, such as other ranks, free to work.
        unsafe { acl!(runtime, aclmdlRICaptureBegin(stream, sys::ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL)) }?;
        *queue.own_capture() = Some(CapturedSteps::default());
        let outcome = Error::catch_panic(work);
        let steps = queue.own_capture().take().unwrap_or_default();

        // `work` may have changed the context. The capture must end even if ours cannot be set again.
        let reentered = queue.context.enter();
        let mut raw = ptr::null_mut();
        // SAFETY: the stream is capturing, and the pointer is to a local.
        let ended = unsafe { acl!(runtime, aclmdlRICaptureEnd(stream, &mut raw)) };
        let graph = (!raw.is_null()).then(|| Self::own(queue, raw, steps));
        outcome?;
        reentered?;
        ended?;
        graph.ok_or_else(|| runtime.failure("aclmdlRICaptureEnd", -1))
    }

    fn own(queue: &Arc<Queue>, raw: sys::aclmdlRI, steps: CapturedSteps) -> Self {
        // SAFETY: `Owned` calls it once, when no replay is queued.
        let destroy = |libraries: &Libraries, raw| unsafe { acl!(libraries.runtime, aclmdlRIDestroy(raw)) };
        let owned = Owned::new(queue, Kind::Graph, raw, destroy);
        Self { owned, number: queue.releases().add_graph(), steps }
    }

    pub fn replay(&self) -> Result<()> {
        self.steps.check()?;
        let queue = &self.owned.queue;
        // SAFETY: the graph, the stream and all memory of ours that the graph names are alive.
        queue.run(|| unsafe { acl!(queue.runtime(), aclmdlRIExecuteAsync(self.owned.raw(), queue.stream())) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.owned.queue.releases().remove_graph(self.number);
    }
}
