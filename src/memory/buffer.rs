//! Owned memory on the host or a device.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::fmt;

use super::{DType, View};
use crate::error::{Error, Result, ensure};

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Ordinary process memory.
    Host,
    /// The memory of the NPU with this index. The host cannot dereference it.
    Npu(u32),
}

impl Device {
    /// Checks the type, shape and device of the argument `name`.
    pub(crate) fn input(self, name: &str, view: View<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        view.expect(name, dtype, shape).and_then(|()| view.expect_on(name, self))
    }

    /// Checks the same, and that it can be written.
    pub(crate) fn output(self, name: &str, view: View<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        ensure!(view.is_writable(), name, "is read-only");
        self.input(name, view, dtype, shape)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("cpu"),
            Self::Npu(index) => write!(f, "npu:{index}"),
        }
    }
}

/// A fixed range of memory, released when dropped.
pub struct Buffer {
    address: *mut u8,
    len: usize,
    device: Device,
    _owner: Box<dyn Send>,
}

// SAFETY: the buffer owns its range, and its views borrow it, so none is left behind when it moves.
unsafe impl Send for Buffer {}

struct HostAllocation(*mut u8, Layout);

// SAFETY: any thread may free memory of the global allocator.
unsafe impl Send for HostAllocation {}

impl Drop for HostAllocation {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `alloc_zeroed` with this layout.
        unsafe { dealloc(self.0, self.1) }
    }
}

impl Buffer {
    const HOST_ALIGNMENT: usize = 64;

    /// Zeroed host memory on a cache-line boundary. Pages are not committed until touched.
    pub fn host(len: usize) -> Result<Self> {
        let refused = || Error::OutOfMemory { bytes: len, purpose: "a host buffer".into() };
        // Aligning by hand keeps the allocator on `calloc`; a larger alignment would make it write every page.
        let layout = Layout::array::<u8>(len.saturating_add(Self::HOST_ALIGNMENT)).map_err(|_| refused())?;
        // SAFETY: the layout is not empty.
        let base = unsafe { alloc_zeroed(layout) };
        if base.is_null() {
            return Err(refused());
        }
        let address = base.wrapping_add(base.addr().wrapping_neg() % Self::HOST_ALIGNMENT);
        Ok(Self { address, len, device: Device::Host, _owner: Box::new(HostAllocation(base, layout)) })
    }

    /// Wraps memory that `owner` keeps alive.
    ///
    /// # Safety
    /// `len` initialised bytes at `address` on `device` must stay valid until `owner` is dropped, and no other
    /// thread may touch them during a call that is given a view of them.
    pub unsafe fn from_raw(address: *mut u8, len: usize, device: Device, owner: Box<dyn Send>) -> Self {
        Self { address, len, device, _owner: owner }
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The whole buffer as a writable `[len]` view of bytes.
    pub fn bytes(&self) -> View<'_> {
        // SAFETY: the view borrows `self`, which owns the range and is not `Sync`.
        unsafe { View::bytes_at(self.address, self.len, self.device, true) }
    }

    /// The start of the buffer as a dense tensor.
    pub fn view(&self, dtype: DType, shape: &[usize]) -> Result<View<'_>> {
        self.bytes().dense_at(0, dtype, shape)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes on {})", self.len, self.device)
    }
}
