//! A few bytes that the device copies to the host, where they are read without waiting.

use std::sync::Arc;

use super::memory::Memory;
use super::queue::Queue;
use super::sys;
use crate::error::{Result, ensure};
use crate::memory::View;

pub struct Mailbox {
    queue: Arc<Queue>,
    /// Made by the first post. Its address never changes, so a graph can hold it.
    pinned: Option<Memory>,
}

impl Mailbox {
    pub fn new(queue: &Arc<Queue>) -> Self {
        Self { queue: queue.clone(), pinned: None }
    }

    /// Queues the copy. The queue's context must be current.
    pub fn post(&mut self, source: View<'_>) -> Result<()> {
        source.expect_on("source", self.queue.device())?;
        ensure!(source.is_dense(), "source", "must be dense, got strides {:?}", source.strides());
        let bytes = source.byte_len();
        let pinned = match &mut self.pinned {
            Some(pinned) => pinned,
            empty => empty.insert(zeroed(&self.queue, bytes)?),
        };
        ensure!(
            bytes == pinned.len(),
            "source",
            "has {bytes} bytes, but the first post had {}",
            pinned.len()
        );
        if bytes == 0 {
            return Ok(());
        }
        if self.queue.capture()?.is_some() {
            pinned.keep_for_graph();
        }
        let kind = sys::ACL_MEMCPY_DEVICE_TO_HOST;
        // SAFETY: both sides have this length, and the pinned one outlives queued work and graphs.
        unsafe { self.queue.copy_bytes(pinned.address(), source.address(), bytes, kind) }
    }

    /// What has arrived so far: zeros at first, and possibly parts of two posts.
    pub fn read(&self, target: &mut [u8]) {
        target.fill(0);
        let Some(pinned) = &self.pinned else { return };
        for (offset, byte) in target.iter_mut().take(pinned.len()).enumerate() {
            // SAFETY: the offset is inside initialised memory. The device may be writing it, hence volatile.
            *byte = unsafe { pinned.address().add(offset).read_volatile() };
        }
    }
}

fn zeroed(queue: &Arc<Queue>, bytes: usize) -> Result<Memory> {
    queue.refuse_in_capture("the first post to the mailbox", "run a step once before capturing it")?;
    let pinned = Memory::pinned(queue, bytes)?;
    // SAFETY: the memory is the host's, has this length, and nothing else knows it yet.
    unsafe { pinned.address().write_bytes(0, bytes) };
    Ok(pinned)
}
