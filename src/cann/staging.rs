//! Copies between the host and the device, through a ring of pinned buffers so that an upload need not wait.

use std::collections::VecDeque;
use std::sync::Arc;

use super::event::Event;
use super::memory::{Memory, headroom};
use super::queue::Queue;
use super::sys;
use crate::error::{Result, ensure};
use crate::memory::View;

/// How many uploads the host may run ahead of the device.
const RING: usize = 32;
/// Longer copies go in pieces, which bounds the pinned memory.
const PIECE: usize = 32 << 20;

struct Pinned {
    memory: Memory,
    /// Follows the last copy from this buffer.
    copied: Event,
}

pub struct Staging {
    queue: Arc<Queue>,
    /// The least recently used comes first.
    ring: VecDeque<Pinned>,
}

impl Staging {
    pub fn new(queue: &Arc<Queue>) -> Self {
        Self { queue: queue.clone(), ring: VecDeque::new() }
    }

    /// Queues the copy. `source` is free again on return.
    pub fn upload(&mut self, target: View<'_>, source: &[u8]) -> Result<()> {
        ensure!(target.is_writable(), "target", "is read-only");
        self.check("target", target, source.len())?;
        for (i, piece) in source.chunks(PIECE).enumerate() {
            let buffer = self.take(piece.len())?;
            let pinned = buffer.memory.address();
            let device = target.address().wrapping_add(i * PIECE);
            // SAFETY: the buffer is idle and large enough, and the piece lies inside the dense target.
            unsafe {
                pinned.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                self.queue.copy_bytes(device, pinned, piece.len(), sys::ACL_MEMCPY_HOST_TO_DEVICE)?;
            }
            self.put_back(buffer)?;
        }
        Ok(())
    }

    /// Waits for queued work. After a time-out the device can only write to the ring, never to `target`.
    pub fn download(&mut self, target: &mut [u8], source: View<'_>) -> Result<()> {
        self.check("source", source, target.len())?;
        if target.is_empty() {
            return self.queue.wait();
        }
        for (i, piece) in target.chunks_mut(PIECE).enumerate() {
            let buffer = self.take(piece.len())?;
            let pinned = buffer.memory.address();
            let device = source.address().wrapping_add(i * PIECE);
            // SAFETY: the buffer is idle and large enough, and the piece lies inside the dense source.
            unsafe { self.queue.copy_bytes(pinned, device, piece.len(), sys::ACL_MEMCPY_DEVICE_TO_HOST) }?;
            self.put_back(buffer)?;
            self.queue.wait()?;
            // SAFETY: the ring still holds the buffer, and the copy into it has finished.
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
        // A replay would copy whatever the buffer held by then.
        self.queue
            .refuse_in_capture("a copy from or to the host", "load the step before capture and each replay")
    }

    /// An idle buffer of at least `bytes`: the smallest that there is, else a new one.
    fn take(&mut self, bytes: usize) -> Result<Pinned> {
        if self.ring.len() == RING {
            self.queue.poll(|| self.ring[0].copied.has_passed())?;
        }
        let mut idle = 0;
        while idle < self.ring.len() && self.ring[idle].copied.has_passed()? {
            idle += 1;
        }
        let size = |&i: &usize| self.ring[i].memory.len();
        let fitting = (0..idle).filter(|i| size(i) >= bytes).min_by_key(size);
        if let Some(buffer) = fitting.and_then(|i| self.ring.remove(i)) {
            return Ok(buffer);
        }
        if self.ring.len() == RING {
            self.ring.pop_front();
        }
        let memory = Memory::pinned(&self.queue, headroom(bytes))?;
        Ok(Pinned { memory, copied: Event::for_host(&self.queue.context)? })
    }

    fn put_back(&mut self, buffer: Pinned) -> Result<()> {
        buffer.copied.record(self.queue.stream()).map(|()| self.ring.push_back(buffer))
    }
}
