//! The index arithmetic of a strided tensor, checked once when it is made.

use super::DType;
use crate::error::{Result, ensure};

pub const MAX_AXES: usize = 4;

/// A type, sizes, and strides counted in elements.
#[derive(Clone, Copy, PartialEq, Eq)]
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
        let mut layout = Self { dtype, axes, shape: [1; MAX_AXES], strides: [0; MAX_AXES] };
        layout.shape[..axes].copy_from_slice(shape);
        let mut dense = 1usize;
        for axis in (0..axes).rev() {
            layout.strides[axis] = dense;
            dense = dense.saturating_mul(shape[axis].max(1));
        }
        if let Some(strides) = strides {
            ensure!(strides.len() == axes, "strides", "expected {axes} of them, got {strides:?}");
            layout.strides[..axes].copy_from_slice(strides);
        }
        let largest = dense.saturating_mul(dtype.size()).max(layout.extent());
        ensure!(largest <= isize::MAX as usize, "shape", "{shape:?} is too large to address");
        Ok(layout)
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
        let (size, stride) = (self.dtype.size(), self.strides[self.axes - 1]);
        let whole = stride == 1 || self.row_bytes() <= size;
        if whole { (self.row_bytes().max(1), 0) } else { (size, stride * size) }
    }
}
