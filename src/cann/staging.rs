//! Copies between the host and the device, through a ring of pinned buffers so that an upload need not wait.

use std::collections::VecDeque;
use std::sync::Arc;

use super::job::headroom;
use super::queue::Queue;
use super::resource::{Event, Memory};
use super::runtime::acl;
use super::sys;
use crate::error::{Result, ensure};
use crate::memory::View;

/// How many uploads the host may run ahead of the device.
const SLOTS: usize = 32;
/// Longer copies go in pieces, which bounds the pinned memory.
const PIECE: usize = 32 << 20;

struct Slot {
    memory: Memory,
    /// Follows the last copy from this slot.
    copied: Event,
}

pub struct Staging {
    queue: Arc<Queue>,
    /// The least recently used comes first.
    slots: VecDeque<Slot>,
}

impl Staging {
    pub fn new(queue: &Arc<Queue>) -> Self {
        Self { queue: queue.clone(), slots: VecDeque::new() }
    }

    /// Queues the copy. `source` is free again on return.
    pub fn upload(&mut self, target: View<'_>, source: &[u8]) -> Result<()> {
        ensure!(target.is_writable(), "target", "is read-only");
        self.check("target", target, source.len())?;
        for (i, piece) in source.chunks(PIECE).enumerate() {
            let slot = self.take(piece.len())?;
            let (pinned, device) = (slot.memory.address(), target.address().wrapping_add(i * PIECE));
            // SAFETY: the slot is idle and large enough, and the piece lies inside the dense target.
            unsafe {
                pinned.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                self.queue.copy_bytes(device, pinned, piece.len(), sys::ACL_MEMCPY_HOST_TO_DEVICE)?;
            }
            self.put_back(slot)?;
        }
        Ok(())
    }

    /// Waits for queued work. After a time-out the device can only write to a slot, never to `target`.
    pub fn download(&mut self, target: &mut [u8], source: View<'_>) -> Result<()> {
        self.check("source", source, target.len())?;
        if target.is_empty() {
            return self.queue.wait();
        }
        for (i, piece) in target.chunks_mut(PIECE).enumerate() {
            let slot = self.take(piece.len())?;
            let (pinned, device) = (slot.memory.address(), source.address().wrapping_add(i * PIECE));
            // SAFETY: the slot is idle and large enough, and the piece lies inside the dense source.
            unsafe { self.queue.copy_bytes(pinned, device, piece.len(), sys::ACL_MEMCPY_DEVICE_TO_HOST) }?;
            self.put_back(slot)?;
            self.queue.wait()?;
            // SAFETY: the ring still holds the slot, and the copy into it has finished.
            unsafe { piece.as_mut_ptr().copy_from_nonoverlapping(pinned, piece.len()) };
        }
        Ok(())
    }

    fn check(&self, name: &str, view: View<'_>, bytes: usize) -> Result<()> {
        view.expect_on(name, self.queue.device())?;
        ensure!(view.is_dense(), name, "must be dense, got strides {:?}", view.strides());
        ensure!(
            view.byte_len() == bytes,
            name,
            "has {} bytes, but the host's side has {bytes}",
            view.byte_len()
        );
        // A replay would copy whatever the slot held by then.
        self.queue
            .refuse_in_capture("a copy from or to the host", "load the step before capture and each replay")
    }

    /// An idle slot of at least `bytes`: the smallest that there is, else a new one.
    fn take(&mut self, bytes: usize) -> Result<Slot> {
        if self.slots.len() == SLOTS {
            self.queue.poll(|| self.slots[0].copied.has_passed())?;
        }
        let mut idle = 0;
        while idle < self.slots.len() && self.slots[idle].copied.has_passed()? {
            idle += 1;
        }
        let size = |&i: &usize| self.slots[i].memory.len();
        let fitting = (0..idle).filter(|i| size(i) >= bytes).min_by_key(size);
        if let Some(slot) = fitting.and_then(|i| self.slots.remove(i)) {
            return Ok(slot);
        }
        if self.slots.len() == SLOTS {
            self.slots.pop_front();
        }
        Ok(Slot { memory: Memory::pinned(&self.queue, headroom(bytes))?, copied: Event::new(&self.queue)? })
    }

    fn put_back(&mut self, slot: Slot) -> Result<()> {
        slot.copied.record(&self.queue).map(|()| self.slots.push_back(slot))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _entered = self.queue.enter();
        self.slots.clear();
    }
}

impl Queue {
    /// # Safety
    /// Both ranges must be valid, on the sides that `kind` names, until the stream has run the copy.
    pub(super) unsafe fn copy_bytes(
        &self,
        target: *mut u8,
        source: *const u8,
        bytes: usize,
        kind: sys::aclrtMemcpyKind,
    ) -> Result<()> {
        let (target, source) = (target.cast(), source.cast());
        // SAFETY: the caller's promise.
        unsafe { acl!(self.runtime(), aclrtMemcpyAsync(target, bytes, source, bytes, kind, self.stream())) }
    }
}
