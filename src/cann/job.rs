//! One backend operation on the stream, and the scratch memory that operations reuse.

use std::ptr;
use std::sync::Arc;

use super::call::{ALIGNMENT, first_phase};
use super::library::Function;
use super::queue::{Queue, warn_if_failed};
use super::resource::Memory;
use super::runtime::acl;
use super::staging::Staging;
use super::tensor::{Tensor, Type};
use super::{Libraries, sys};
use crate::error::{Error, Result};
use crate::memory::{DType, View};

/// A size with room to grow, so that sizes that creep up seldom allocate.
pub(super) fn headroom(bytes: usize) -> usize {
    let step = bytes.checked_next_power_of_two().map_or(1, |power| (power / 8).max(64 << 10));
    bytes.max(1).checked_next_multiple_of(step).unwrap_or(bytes)
}

const WORKSPACE: usize = 0;
/// -inf as f32, then from [`ALIGNMENT`] on the int32 values 0, 1, 2 and so on.
const CONSTANTS: usize = 1;
const FIRST_TEMPORARY: usize = 2;

#[derive(Default)]
struct Slot {
    memory: Option<Memory>,
    /// Whether a graph, ours or the host program's, holds its address.
    captured: bool,
}

/// Memory that only grows. A job's n-th temporary always lies in the n-th slot, so a repeated job allocates
/// nothing.
pub struct Scratch {
    queue: Arc<Queue>,
    slots: Vec<Slot>,
    /// Outgrown memory that a graph may still use.
    retired: Vec<Memory>,
    pub staging: Staging,
}

impl Scratch {
    pub fn new(queue: &Arc<Queue>) -> Self {
        Self { queue: queue.clone(), slots: Vec::new(), retired: Vec::new(), staging: Staging::new(queue) }
    }
}

/// Queues operators. The queue's context must be current.
pub struct Job<'a> {
    pub(super) queue: &'a Queue,
    scratch: &'a mut Scratch,
    next_slot: usize,
    capturing: bool,
    /// Operators only check their arguments, and are not launched.
    pub probing: bool,
}

impl<'a> Job<'a> {
    pub fn new(queue: &'a Queue, scratch: &'a mut Scratch) -> Result<Self> {
        Ok(Self {
            queue,
            scratch,
            next_slot: FIRST_TEMPORARY,
            capturing: queue.is_capturing()?,
            probing: false,
        })
    }

    pub fn libraries(&self) -> &'a Libraries {
        &self.queue.libraries
    }

    fn capacity(&self, slot: usize) -> usize {
        self.scratch.slots.get(slot).and_then(|slot| slot.memory.as_ref()).map_or(0, Memory::len)
    }

    fn reserve(&mut self, index: usize, bytes: usize) -> Result<*mut u8> {
        let Scratch { queue, slots, retired, .. } = &mut *self.scratch;
        slots.resize_with(slots.len().max(index + 1), Slot::default);
        let slot = &mut slots[index];
        if let Some(memory) = slot.memory.as_ref().filter(|memory| memory.len() >= bytes) {
            slot.captured |= self.capturing;
            return Ok(memory.address());
        }
        if self.capturing {
            let remedy = "run a step of the same shape once before capturing it";
            return Err(Error::unsupported("growing scratch memory during graph capture", remedy));
        }
        let Slot { memory: outgrown, captured } = std::mem::take(slot);
        retired.extend(outgrown.filter(|_| captured));
        Ok(slot.memory.insert(Memory::device(queue, headroom(bytes))?).address())
    }

    /// A dense tensor with unspecified contents, valid until the job ends.
    pub fn temporary(&mut self, dtype: Type, shape: &[usize]) -> Result<Tensor> {
        let bytes = shape.iter().fold(dtype.size(), |bytes, &n| bytes.saturating_mul(n));
        self.next_slot += 1;
        Ok(Tensor::dense_at(self.reserve(self.next_slot - 1, bytes)?, dtype, shape))
    }

    /// The int32 values `0..len`. Ask once in a job: a longer list may move.
    pub fn iota(&mut self, len: usize) -> Result<Tensor> {
        Ok(Tensor::dense_at(self.constants(len)?.wrapping_add(ALIGNMENT), Type::I32, &[len]))
    }

    /// An f32 `[1]` that holds -inf.
    pub fn minus_infinity(&mut self) -> Result<Tensor> {
        Ok(Tensor::dense_at(self.constants(0)?, Type::F32, &[1]))
    }

    fn constants(&mut self, iota_len: usize) -> Result<*mut u8> {
        let (held, bytes) = (self.capacity(CONSTANTS), ALIGNMENT + iota_len * size_of::<i32>());
        let address = self.reserve(CONSTANTS, bytes)?;
        if held < bytes {
            let head = [f32::NEG_INFINITY.to_bits(); ALIGNMENT / size_of::<u32>()];
            let words: Vec<u32> = head.into_iter().chain(0..).take(self.capacity(CONSTANTS) / 4).collect();
            // SAFETY: the slot holds this many words, and outlives the view.
            let target =
                unsafe { View::from_raw(address, self.queue.device(), DType::I32, &[words.len()], &[1]) };
            let uploaded =
                target.and_then(|target| self.scratch.staging.upload(target, bytemuck::cast_slice(&words)));
            uploaded.inspect_err(|_| self.scratch.slots[CONSTANTS].memory = None)?;
        }
        Ok(address)
    }

    /// Sets every byte of a dense tensor.
    pub fn set_bytes(&mut self, target: Tensor, byte: u8) -> Result<()> {
        assert!(target.is_dense() && !target.is_empty());
        let (address, bytes, queue) = (target.address().cast(), target.byte_len(), self.queue);
        // SAFETY: the range is exactly the tensor's.
        unsafe { acl!(queue.runtime(), aclrtMemsetAsync(address, bytes, byte.into(), bytes, queue.stream())) }
    }

    /// Launches an operator whose first phase returned `status`, `bytes` and `executor`.
    ///
    /// # Safety
    /// `launch` must be the second phase of the same operator, and the call's descriptors must still exist.
    pub(super) unsafe fn second_phase(
        &mut self,
        name: &str,
        launch: Function<sys::aclnnLaunch_fn>,
        status: sys::aclnnStatus,
        bytes: u64,
        executor: *mut sys::aclOpExecutor,
    ) -> Result<()> {
        let Libraries { runtime, descriptors, .. } = self.libraries();
        if status != 0 {
            return Err(runtime.failure(&first_phase(name), status.into()));
        }
        let idle = bytes == 0 || self.probing;
        match if idle { Ok(ptr::null_mut()) } else { self.reserve(WORKSPACE, bytes as usize) } {
            Ok(workspace) if !self.probing => {
                // SAFETY: the workspace has the size asked for, and the stream orders its reuse.
                runtime.check(name, unsafe { launch(workspace.cast(), bytes, executor, self.queue.stream()) })
            }
            unlaunched => {
                // SAFETY: only a launch would have freed the executor.
                let status = unsafe { (descriptors.aclDestroyAclOpExecutor)(executor) };
                warn_if_failed(runtime.check("aclDestroyAclOpExecutor", status));
                unlaunched.map(drop)
            }
        }
    }
}
