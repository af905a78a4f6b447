//! A resource of a queue's, which is released when that is safe and never sooner.

use std::ffi::c_void;
use std::sync::Arc;

use super::Libraries;
use super::queue::Queue;
use super::release::{Kind, Release};
use crate::error::Result;

/// CANN's name for a resource.
#[derive(Clone, Copy)]
struct Handle(*mut c_void);

// SAFETY: CANN's handles belong to a context, not to a thread.
unsafe impl Send for Handle {}

/// Dropping it waits for all the queue's streams. If that is not possible, the queue releases it later.
pub(super) struct Owned {
    pub queue: Arc<Queue>,
    handle: Handle,
    release: Option<Release>,
}

impl Owned {
    /// `destroy` is given `raw` once neither queued work nor a graph can refer to it.
    pub fn new(
        queue: &Arc<Queue>,
        kind: Kind,
        raw: *mut c_void,
        destroy: impl FnOnce(&Libraries, *mut c_void) -> Result<()> + Send + 'static,
    ) -> Self {
        let handle = Handle(raw);
        let destroy = move |libraries: &Libraries| destroy(libraries, handle.raw());
        let release = queue.releases().prepare(kind, Box::new(destroy));
        Self { queue: queue.clone(), handle, release: Some(release) }
    }

    pub fn raw(&self) -> *mut c_void {
        self.handle.raw()
    }

    /// Says that the graph now being captured refers to it. Our own graphs hold it back anyway, while they
    /// live. For a host program's graph it stays until the queue closes.
    pub fn keep_for_graph(&mut self) {
        if let Some(release) = &mut self.release {
            release.in_host_graph |= self.queue.own_capture().is_none();
        }
    }
}

impl Handle {
    fn raw(self) -> *mut c_void {
        self.0
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Some(release) = self.release.take() {
            self.queue.release(release);
        }
    }
}
