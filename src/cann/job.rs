//! One backend operation on the stream, and the scratch memory that operations reuse.

use std::ptr;
use std::sync::Arc;

use super::call::first_phase;
use super::library::Function;
use super::mailbox::Mailbox;
use super::memory::{Memory, headroom};
use super::queue::{CaptureId, Queue};
use super::runtime::warn_if_failed;
use super::staging::Staging;
use super::tensor::{Tensor, Type};
use super::{Libraries, sys};
use crate::error::{Error, Result};
use crate::memory::{DType, View};

/// Each temporary in the reserved block starts at a multiple of this.
const TEMPORARY_ALIGNMENT: usize = 512;

// The areas of scratch memory.
const WORKSPACE: usize = 0;
/// The int32 values 0, 1, 2 and so on.
const IOTA: usize = 1;
const RESERVED_BLOCK: usize = 2;
const FIRST_TEMPORARY: usize = 3;

/// The most that any one job needs.
#[derive(Clone, Copy, Debug)]
pub struct ScratchSize {
    /// The bytes of all its temporaries, each rounded up to 512.
    pub temporaries: usize,
    /// The bytes that one operator asks for.
    pub workspace: usize,
    /// See [`Job::iota`].
    pub iota_len: usize,
}

/// Memory that only grows. A job's temporaries lie end to end in the reserved block. If the n-th does not fit
/// there, it has the n-th area to itself. Either way, a repeated job allocates nothing.
pub struct Scratch {
    queue: Arc<Queue>,
    areas: Vec<Option<Memory>>,
    pub staging: Staging,
    pub mailbox: Mailbox,
}

impl Scratch {
    pub fn new(queue: &Arc<Queue>) -> Self {
        Self {
            queue: queue.clone(),
            areas: Vec::new(),
            staging: Staging::new(queue),
            mailbox: Mailbox::new(queue),
        }
    }

    /// Allocates now, so that no job within `size` will. Returns the bytes held. The context must be current.
    pub fn reserve(&mut self, size: ScratchSize) -> Result<usize> {
        let queue = self.queue.clone();
        let mut job = Job::new(&queue, self)?;
        job.grow_to(WORKSPACE, size.workspace, size.workspace)?;
        job.grow_to(RESERVED_BLOCK, size.temporaries, size.temporaries)?;
        job.iota(size.iota_len)?;
        Ok(self.areas.iter().flatten().map(Memory::len).sum())
    }
}

/// Queues operators. The queue's context must be current.
pub struct Job<'a> {
    pub(super) queue: &'a Queue,
    scratch: &'a mut Scratch,
    next_area: usize,
    /// The bytes of the reserved block that its temporaries have taken.
    block_used: usize,
    capture: Option<CaptureId>,
    /// Operators only check their arguments, and are not launched.
    pub probing: bool,
}

impl<'a> Job<'a> {
    pub fn new(queue: &'a Queue, scratch: &'a mut Scratch) -> Result<Self> {
        Ok(Self {
            queue,
            scratch,
            next_area: FIRST_TEMPORARY,
            block_used: 0,
            capture: queue.capture()?,
            probing: false,
        })
    }

    pub fn libraries(&self) -> &'a Libraries {
        &self.queue.libraries
    }

    /// The graph that the job is being captured into, if any.
    pub fn capture(&self) -> Option<CaptureId> {
        self.capture
    }

    fn capacity(&self, area: usize) -> usize {
        self.scratch.areas.get(area).and_then(Option::as_ref).map_or(0, Memory::len)
    }

    fn reserve(&mut self, area: usize, bytes: usize) -> Result<*mut u8> {
        self.grow_to(area, bytes, headroom(bytes))
    }

    /// The address of an area that holds `bytes`. One that is too small is replaced by one of `new_len`.
    fn grow_to(&mut self, area: usize, bytes: usize, new_len: usize) -> Result<*mut u8> {
        let Scratch { queue, areas, .. } = &mut *self.scratch;
        areas.resize_with(areas.len().max(area + 1), || None);
        if let Some(memory) = areas[area].as_mut().filter(|memory| memory.len() >= bytes) {
            if self.capture.is_some() {
                memory.keep_for_graph();
            }
            return Ok(memory.address());
        }
        if self.capture.is_some() {
            let remedy = "run a step of the same shape once before capturing it";
            return Err(Error::unsupported("growing scratch memory during graph capture", remedy));
        }
        // The outgrown memory goes first, so that the device need not hold both.
        areas[area] = None;
        Ok(areas[area].insert(Memory::device(queue, new_len)?).address())
    }

    /// A dense tensor with unspecified contents, valid until the job ends.
    pub fn temporary(&mut self, dtype: Type, shape: &[usize]) -> Result<Tensor> {
        let bytes = shape.iter().fold(dtype.size(), |bytes, &n| bytes.saturating_mul(n));
        let own_area = self.next_area;
        self.next_area += 1;
        let start = self.block_used.next_multiple_of(TEMPORARY_ALIGNMENT);
        let end = start.saturating_add(bytes);
        let address = if (1..=self.capacity(RESERVED_BLOCK)).contains(&end) {
            self.block_used = end;
            self.reserve(RESERVED_BLOCK, end)?.wrapping_add(start)
        } else {
            self.reserve(own_area, bytes)?
        };
        Ok(Tensor::dense_at(address, dtype, shape))
    }

    /// The int32 values `0..len`. Ask once in a job: a longer list may move.
    pub fn iota(&mut self, len: usize) -> Result<Tensor> {
        let held = self.capacity(IOTA);
        let bytes = len * size_of::<i32>();
        let address = self.reserve(IOTA, bytes)?;
        if held < bytes {
            let words: Vec<u32> = (0..).take(self.capacity(IOTA) / size_of::<i32>()).collect();
            // SAFETY: the area holds this many words, and outlives the view.
            let target =
                unsafe { View::from_raw(address, self.queue.device(), DType::I32, &[words.len()], &[1]) };
            let uploaded =
                target.and_then(|target| self.scratch.staging.upload(target, bytemuck::cast_slice(&words)));
            uploaded.inspect_err(|_| self.scratch.areas[IOTA] = None)?;
        }
        Ok(Tensor::dense_at(address, Type::I32, &[len]))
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
