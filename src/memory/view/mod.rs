//! Strided views of memory that someone else owns.

mod host;

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

pub(crate) use host::HostBytes;

use super::layout::Layout;
use super::{DType, Device, Element};
use crate::error::{Result, ensure};

/// A borrowed, strided tensor of up to four axes.
#[derive(Clone, Copy)]
pub struct View<'a> {
    address: *mut u8,
    layout: Layout,
    device: Device,
    writable: bool,
    memory: PhantomData<&'a Cell<u8>>,
}

impl<'a> View<'a> {
    /// A read-only dense view of a host slice.
    pub fn of<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::of_bytes(bytemuck::cast_slice(data)).exactly(T::DTYPE, shape)
    }

    /// A writable dense view of a host slice.
    pub fn of_mut<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        Self::of_bytes_mut(bytemuck::cast_slice_mut(data)).exactly(T::DTYPE, shape)
    }

    /// A writable view of memory that the caller owns. Strides count elements.
    ///
    /// # Safety
    /// Everything from the first element to the last must be initialised memory on `device`, valid for `'a` and
    /// until queued device work on it has run. No other thread may touch it during a call that is given the view.
    pub unsafe fn from_raw(
        address: *mut u8,
        device: Device,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let layout = Layout::new(dtype, shape, Some(strides))?;
        ensure!(!address.is_null() || layout.extent() == 0, "data", "is null");
        Self { address, layout, device, writable: true, memory: PhantomData }.aligned()
    }

    /// # Safety
    /// As for [`from_raw`](Self::from_raw).
    pub(super) unsafe fn bytes_at(address: *mut u8, len: usize, device: Device, writable: bool) -> Self {
        let layout = Layout { dtype: DType::I8, axes: 1, shape: [len, 1, 1, 1], strides: [1, 0, 0, 0] };
        Self { address, layout, device, writable, memory: PhantomData }
    }

    pub(crate) fn of_bytes(bytes: &'a [u8]) -> Self {
        // SAFETY: the slice is borrowed for `'a`, and the view refuses writes.
        unsafe { Self::bytes_at(bytes.as_ptr().cast_mut(), bytes.len(), Device::Host, false) }
    }

    pub(crate) fn of_bytes_mut(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the slice is borrowed exclusively for `'a`.
        unsafe { Self::bytes_at(bytes.as_mut_ptr(), bytes.len(), Device::Host, true) }
    }

    fn exactly(self, dtype: DType, shape: &[usize]) -> Result<Self> {
        let view = self.dense_at(0, dtype, shape)?;
        let held = self.extent() / dtype.size();
        ensure!(view.extent() == self.extent(), "shape", "{shape:?} does not match {held} elements");
        Ok(view)
    }

    fn aligned(self) -> Result<Self> {
        let aligned = self.extent() == 0 || self.address.addr().is_multiple_of(self.dtype().size());
        ensure!(aligned, "data", "is not aligned for {}", self.dtype());
        Ok(self)
    }

    /// The address of the first element, on [`device`](Self::device).
    pub fn address(&self) -> *mut u8 {
        self.address
    }

    /// Where the memory lives.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape[..self.layout.axes]
    }

    /// The stride of each axis, in elements.
    pub fn strides(&self) -> &[usize] {
        &self.layout.strides[..self.layout.axes]
    }

    /// The size of `axis`, or 1 past the last.
    pub(crate) fn dim(&self, axis: usize) -> usize {
        self.layout.shape[axis]
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    /// The bytes that the elements would take if dense.
    pub(crate) fn byte_len(&self) -> usize {
        self.layout.byte_len()
    }

    /// The bytes from the first element to the end of the last.
    pub(crate) fn extent(&self) -> usize {
        self.layout.extent()
    }

    /// Whether the elements lie in row-major order without gaps.
    pub(crate) fn is_dense(&self) -> bool {
        let mut dense = 1;
        let mut axes = self.shape().iter().zip(self.strides()).rev();
        self.extent() == 0
            || axes.all(|(&n, &stride)| {
                let fits = n == 1 || stride == dense;
                dense *= n;
                fits
            })
    }

    /// The part of `axis` in `range`.
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        let fits = range.start <= range.end && self.shape().get(axis).is_some_and(|&n| range.end <= n);
        ensure!(fits, "range", "{range:?} is outside axis {axis} of {self:?}");
        let (skipped, layout) = self.layout.narrow(axis, range);
        Ok(Self { address: self.address.wrapping_add(skipped), layout, ..self })
    }

    /// The same elements with two axes exchanged.
    pub(crate) fn swap_axes(self, a: usize, b: usize) -> Self {
        Self { layout: self.layout.swap_axes(a, b), ..self }
    }

    /// The same elements with a new axis of size 1 at `axis`.
    pub(crate) fn insert_axis(self, axis: usize) -> Self {
        Self { layout: self.layout.insert_axis(axis), ..self }
    }

    /// The same elements without `axis`, which must have size 1.
    pub fn remove_axis(self, axis: usize) -> Result<Self> {
        let removable = self.layout.axes > 1 && self.shape().get(axis) == Some(&1);
        ensure!(removable, "shape", "expected size 1 on axis {axis} of {self:?}");
        Ok(Self { layout: self.layout.remove_axis(axis), ..self })
    }

    /// A dense tensor `offset` bytes into this dense view.
    pub(crate) fn dense_at(self, offset: usize, dtype: DType, shape: &[usize]) -> Result<Self> {
        self.carve(offset, Layout::new(dtype, shape, None)?)
    }

    /// A strided tensor `offset` bytes into this dense view.
    #[cfg(feature = "cli")]
    pub(crate) fn strided_at(
        self,
        offset: usize,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        self.carve(offset, Layout::new(dtype, shape, Some(strides))?)
    }

    /// A tensor of this layout `offset` bytes into this dense view.
    pub(crate) fn carve(self, offset: usize, layout: Layout) -> Result<Self> {
        let view = Self { address: self.address.wrapping_add(offset), layout, ..self };
        let fits = layout.extent() == 0 || offset.saturating_add(layout.extent()) <= self.extent();
        ensure!(self.is_dense() && fits, "shape", "{view:?} does not fit at byte {offset} of {self:?}");
        view.aligned()
    }

    /// Checks the type and shape of the argument `name`.
    pub(crate) fn expect(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<()> {
        ensure!(self.dtype() == dtype, name, "expected dtype {dtype}, got {}", self.dtype());
        ensure!(self.shape() == shape, name, "expected shape {shape:?}, got {:?}", self.shape());
        Ok(())
    }

    /// Checks that the argument `name` lives on `device`.
    pub(crate) fn expect_on(&self, name: &str, device: Device) -> Result<()> {
        ensure!(self.device == device, name, "expected device {device}, got {}", self.device);
        Ok(())
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?} on {}", self.dtype(), self.shape(), self.device)
    }
}
