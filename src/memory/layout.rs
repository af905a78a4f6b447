//! The index arithmetic of a strided tensor, checked once when it is made.

use std::ops::Range;

use super::DType;
use crate::error::{Result, ensure};

pub const MAX_AXES: usize = 4;

/// A type, sizes, and strides counted in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub dtype: DType,
    pub axes: usize,
    pub shape: [usize; MAX_AXES],
    pub strides: [usize; MAX_AXES],
}

impl Layout {
    pub fn new(dtype: DType, shape: &[usize], strides: Option<&[usize]>) -> Result<Self> {
        let axes = shape.len();
        ensure!((1..=MAX_AXES).contains(&axes), "shape", "must have 1 to {MAX_AXES} axes, got {shape:?}");
        let mut layout = Self::row_major(dtype, shape);
        let dense = layout.strides[0].saturating_mul(shape[0].max(1));
        if let Some(strides) = strides {
            ensure!(strides.len() == axes, "strides", "expected {axes} of them, got {strides:?}");
            layout.strides[..axes].copy_from_slice(strides);
        }
        let largest = dense.saturating_mul(dtype.size()).max(layout.extent());
        ensure!(largest <= isize::MAX as usize, "shape", "{shape:?} is too large to address");
        Ok(layout)
    }

    fn row_major(dtype: DType, shape: &[usize]) -> Self {
        let axes = shape.len();
        let mut layout = Self { dtype, axes, shape: [1; MAX_AXES], strides: [0; MAX_AXES] };
        layout.shape[..axes].copy_from_slice(shape);
        let mut stride = 1usize;
        for axis in (0..axes).rev() {
            layout.strides[axis] = stride;
            stride = stride.saturating_mul(shape[axis].max(1));
        }
        layout
    }

    /// A dense layout whose size is checked when a view takes it.
    pub fn dense<const N: usize>(dtype: DType, shape: [usize; N]) -> Self {
        Self::row_major(dtype, &shape)
    }

    /// A strided one, likewise.
    pub fn strided<const N: usize>(dtype: DType, shape: [usize; N], strides: [usize; N]) -> Self {
        let mut layout = Self { dtype, axes: N, shape: [1; MAX_AXES], strides: [0; MAX_AXES] };
        layout.shape[..N].copy_from_slice(&shape);
        layout.strides[..N].copy_from_slice(&strides);
        layout
    }

    /// The part of `axis` in `range`, and the bytes before its first element.
    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> (usize, Self) {
        let skipped = range.start.wrapping_mul(self.strides[axis]).wrapping_mul(self.dtype.size());
        self.shape[axis] = range.len();
        (skipped, self)
    }

    pub fn swap_axes(mut self, a: usize, b: usize) -> Self {
        assert!(a.max(b) < self.axes);
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        self
    }

    pub fn insert_axis(mut self, axis: usize) -> Self {
        assert!(axis <= self.axes && self.axes < MAX_AXES);
        let stride = if axis < self.axes { self.shape[axis].saturating_mul(self.strides[axis]) } else { 1 };
        self.shape[axis..].rotate_right(1);
        self.strides[axis..].rotate_right(1);
        self.shape[axis] = 1;
        self.strides[axis] = stride;
        self.axes += 1;
        self
    }

    /// Without `axis`, which has size 1.
    pub fn remove_axis(mut self, axis: usize) -> Self {
        self.shape[axis..].rotate_left(1);
        self.strides[axis..].rotate_left(1);
        self.axes -= 1;
        self
    }

    /// With axis 0 cut into `groups` equal parts, along a new axis 0.
    pub fn split_rows(self, groups: usize) -> Self {
        assert!(self.shape[0].is_multiple_of(groups));
        let mut layout = self.insert_axis(0);
        layout.shape[0] = groups;
        layout.shape[1] /= groups;
        layout.strides[0] = layout.shape[1] * layout.strides[1];
        layout
    }

    /// The bytes that the elements would take if dense.
    pub fn byte_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    /// The bytes from the first element to the end of the last.
    pub fn extent(&self) -> usize {
        if self.shape.contains(&0) {
            return 0;
        }
        let reach = self.shape.iter().zip(self.strides).map(|(&n, stride)| (n - 1).saturating_mul(stride));
        reach.fold(1, usize::saturating_add).saturating_mul(self.dtype.size())
    }

    /// The byte offset of the last-axis row at `index`.
    #[inline]
    pub fn row_offset(&self, index: &[usize]) -> usize {
        assert!(index.len() + 1 == self.axes && index.iter().zip(self.shape).all(|(&i, n)| i < n));
        index.iter().zip(self.strides).map(|(i, stride)| i * stride).sum::<usize>() * self.dtype.size()
    }

    #[inline]
    pub fn row_bytes(&self) -> usize {
        self.shape[self.axes - 1] * self.dtype.size()
    }

    /// A row as equal contiguous pieces: their size, and the distance between them, in bytes.
    #[inline]
    pub fn row_pieces(&self) -> (usize, usize) {
        let size = self.dtype.size();
        let stride = self.strides[self.axes - 1];
        let whole = stride == 1 || self.row_bytes() <= size;
        if whole { (self.row_bytes().max(1), 0) } else { (size, stride * size) }
    }
}
