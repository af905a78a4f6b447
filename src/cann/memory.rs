//! Device memory, and pinned host memory that the device can copy from and to.

use std::ptr;
use std::sync::Arc;

use super::owned::Owned;
use super::queue::Queue;
use super::release::Kind;
use super::runtime::{acl, failed_with};
use super::{Libraries, sys};
use crate::error::{Error, Result, ensure};
use crate::memory::Buffer;

/// What a host program's allocator must keep to. The layer's workspace needs the most.
const HOST_ALLOCATOR_ALIGNMENT: usize = 64;

/// A size with room to grow, so that sizes that creep up seldom allocate.
pub(super) fn headroom(bytes: usize) -> usize {
    let step = bytes.checked_next_power_of_two().map_or(1, |power| (power / 8).max(64 << 10));
    bytes.max(1).checked_next_multiple_of(step).unwrap_or(bytes)
}

pub struct Memory {
    owned: Owned,
    len: usize,
}

impl Memory {
    /// It comes from the host program's allocator if there is one, and else from CANN.
    pub fn device(queue: &Arc<Queue>, len: usize) -> Result<Self> {
        // CANN refuses size 0.
        let bytes = len.max(1);
        let owned = match queue.allocator.get() {
            Some(allocate) => Self::adopt(queue, allocate(bytes)?, bytes)?,
            None => Self::from_cann(queue, bytes)?,
        };
        Ok(Self { owned, len })
    }

    fn from_cann(queue: &Arc<Queue>, bytes: usize) -> Result<Owned> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        let result =
            unsafe { acl!(queue.runtime(), aclrtMalloc(&mut raw, bytes, sys::ACL_MEM_MALLOC_HUGE_FIRST)) };
        if failed_with(&result, sys::SFA_ACL_ERROR_RT_MEMORY_ALLOCATION) {
            return Err(Error::OutOfMemory { bytes, purpose: format!("a buffer on {}", queue.device()) });
        }
        // SAFETY: `Owned` calls it once, when nothing refers to the memory.
        let free = |libraries: &Libraries, raw| unsafe { acl!(libraries.runtime, aclrtFree(raw)) };
        result.map(|()| Owned::new(queue, Kind::Memory, raw, free))
    }

    fn adopt(queue: &Arc<Queue>, buffer: Buffer, bytes: usize) -> Result<Owned> {
        buffer.bytes().expect_on("allocator", queue.device())?;
        let address = buffer.bytes().address();
        ensure!(
            buffer.len() >= bytes && address.addr().is_multiple_of(HOST_ALLOCATOR_ALIGNMENT),
            "allocator",
            "expected {bytes} bytes aligned to {HOST_ALLOCATOR_ALIGNMENT}, got {buffer:?} at {address:?}"
        );
        let give_back = move |_: &Libraries, _| {
            drop(buffer);
            Ok(())
        };
        Ok(Owned::new(queue, Kind::Memory, address.cast(), give_back))
    }

    pub(super) fn pinned(queue: &Arc<Queue>, len: usize) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { acl!(queue.runtime(), aclrtMallocHost(&mut raw, len.max(1))) }?;
        // SAFETY: `Owned` calls it once, when nothing refers to the memory.
        let free = |libraries: &Libraries, raw| unsafe { acl!(libraries.runtime, aclrtFreeHost(raw)) };
        Ok(Self { owned: Owned::new(queue, Kind::Memory, raw, free), len })
    }

    /// Device memory for views.
    pub fn buffer(queue: &Arc<Queue>, len: usize) -> Result<Buffer> {
        let memory = Self::device(queue, len)?;
        // SAFETY: `memory` keeps the range alive and gives it to nothing else. The host never reads it.
        Ok(unsafe { Buffer::from_raw(memory.address(), len, queue.device(), Box::new(memory)) })
    }

    /// See [`Owned::keep_for_graph`].
    pub(super) fn keep_for_graph(&mut self) {
        self.owned.keep_for_graph();
    }

    pub(super) fn address(&self) -> *mut u8 {
        self.owned.raw().cast()
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }
}
