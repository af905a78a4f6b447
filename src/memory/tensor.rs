//! Owned, dense host tensors.

use std::fmt;

use super::{DType, Element, View};
use crate::error::{Error, Result, ensure};

/// A dense row-major tensor in host memory.
#[derive(Clone, PartialEq, Eq)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    /// Words, so that every element type is aligned.
    words: Vec<u32>,
}

impl Tensor {
    /// A tensor of zeros with one to four axes.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        ensure!((1..=4).contains(&shape.len()), "shape", "must have 1 to 4 axes, got {shape:?}");
        let span = shape.iter().fold(dtype.size(), |bytes, &n| bytes.saturating_mul(n.max(1)));
        ensure!(span <= isize::MAX as usize, "shape", "{shape:?} is too large to address");
        let bytes = if shape.contains(&0) { 0 } else { span };
        let words = bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(4))
            .map_err(|()| Error::OutOfMemory { bytes, purpose: format!("a {dtype} tensor {shape:?}") })?;
        Ok(Self { dtype, shape: shape.to_vec(), words })
    }

    /// A copy of elements in native byte order, which need no alignment.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let needed = shape.iter().fold(dtype.size(), |bytes, &n| bytes.saturating_mul(n));
        ensure!(needed == bytes.len(), "shape", "{dtype}{shape:?} takes {needed} bytes, got {}", bytes.len());
        let mut tensor = Self::zeros(dtype, shape)?;
        tensor.bytes_mut().copy_from_slice(bytes);
        Ok(tensor)
    }

    /// A copy of `values`.
    pub fn from_slice<T: Element>(shape: &[usize], values: &[T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// `values` rounded to `dtype`.
    pub fn from_f32(dtype: DType, shape: &[usize], values: &[f32]) -> Result<Self> {
        View::of(values, shape)?;
        let mut tensor = Self::zeros(dtype, shape)?;
        dtype.encode(values, tensor.bytes_mut());
        Ok(tensor)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The elements' bytes.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.element_count() * self.dtype.size()]
    }

    /// The elements' bytes, for writing.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let len = self.element_count() * self.dtype.size();
        &mut bytemuck::cast_slice_mut(&mut self.words)[..len]
    }

    /// The elements, which must have type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        ensure!(T::DTYPE == self.dtype, "dtype", "expected {}, got {}", T::DTYPE, self.dtype);
        Ok(bytemuck::cast_slice(self.bytes()))
    }

    /// The elements, widened.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.element_count()];
        self.dtype.decode(self.bytes(), &mut values);
        values
    }

    /// A read-only view.
    pub fn view(&self) -> View<'_> {
        View::of_bytes(self.bytes()).dense_at(0, self.dtype, &self.shape).expect("checked when built")
    }

    /// A writable view.
    pub fn view_mut(&mut self) -> View<'_> {
        let len = self.bytes().len();
        let bytes = View::of_bytes_mut(&mut bytemuck::cast_slice_mut(&mut self.words)[..len]);
        bytes.dense_at(0, self.dtype, &self.shape).expect("checked when built")
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}{:?})", self.dtype, self.shape)
    }
}
