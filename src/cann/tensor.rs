//! The arguments of operators: views with the extra types and reshapes that they need.

use std::ops::Range;

use super::sys;
use crate::memory::{DType, View};

const MAX_AXES: usize = 4;

/// An element type, the operators' masks and sort orders included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Bf16,
    F16,
    F32,
    I8,
    I32,
    I64,
    Bool,
}

impl From<DType> for Type {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::Bf16 => Self::Bf16,
            DType::F16 => Self::F16,
            DType::F32 => Self::F32,
            DType::I32 => Self::I32,
            DType::I8 => Self::I8,
        }
    }
}

impl Type {
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::Bool => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    pub(super) fn code(self) -> sys::aclDataType {
        match self {
            Self::Bf16 => sys::ACL_BF16,
            Self::F16 => sys::ACL_FLOAT16,
            Self::F32 => sys::ACL_FLOAT,
            Self::I8 => sys::ACL_INT8,
            Self::I32 => sys::ACL_INT32,
            Self::I64 => sys::ACL_INT64,
            Self::Bool => sys::ACL_BOOL,
        }
    }
}

/// A number that an operator takes by value.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    Int(i32),
    Long(i64),
    Float(f32),
}

/// Device memory for the length of one job: a caller's view, or scratch.
///
/// No method reaches outside the elements that it started with. A misuse is a fault in this crate, and
/// panics.
#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    address: *mut u8,
    dtype: Type,
    axes: usize,
    shape: [usize; MAX_AXES],
    strides: [usize; MAX_AXES],
}

impl From<View<'_>> for Tensor {
    fn from(view: View<'_>) -> Self {
        let mut tensor = Self::dense_at(view.address(), view.dtype().into(), view.shape());
        // The stride of an axis of size 1 is arbitrary, so it is not taken over.
        if !view.is_dense() {
            tensor.strides[..tensor.axes].copy_from_slice(view.strides());
        }
        tensor
    }
}

impl Tensor {
    pub(super) fn dense_at(address: *mut u8, dtype: Type, dims: &[usize]) -> Self {
        let mut shape = [1; MAX_AXES];
        let mut strides = [1; MAX_AXES];
        let mut stride = 1;
        for (axis, &n) in dims.iter().enumerate().rev() {
            (shape[axis], strides[axis]) = (n, stride);
            stride *= n.max(1);
        }
        Self { address, dtype, axes: dims.len(), shape, strides }
    }

    /// What an operator takes in place of an output that it is not asked for. As in torch_npu, it has no
    /// memory.
    pub(super) fn placeholder(dtype: Type) -> Self {
        Self::dense_at(std::ptr::null_mut(), dtype, &[0])
    }

    pub(super) fn address(&self) -> *mut u8 {
        self.address
    }

    pub fn dtype(&self) -> Type {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.axes]
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.axes]
    }

    pub fn dim(&self, axis: usize) -> usize {
        self.shape()[axis]
    }

    pub fn dims<const N: usize>(&self) -> [usize; N] {
        self.shape().try_into().unwrap_or_else(|_| panic!("{self:?} has not {N} axes"))
    }

    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    pub(super) fn byte_len(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    /// The elements from the first to the last.
    pub(super) fn span(&self) -> usize {
        let reach = self.shape().iter().zip(self.strides).map(|(n, stride)| n.saturating_sub(1) * stride);
        if self.is_empty() { 0 } else { reach.sum::<usize>() + 1 }
    }

    pub fn is_dense(&self) -> bool {
        let dense = Self::dense_at(self.address, self.dtype, self.shape());
        (0..self.axes).all(|axis| self.shape[axis] == 1 || self.strides[axis] == dense.strides[axis])
    }

    /// Whether the elements of the last axis are adjacent.
    pub fn has_dense_rows(&self) -> bool {
        self.shape[self.axes - 1] <= 1 || self.strides[self.axes - 1] == 1
    }

    /// Whether only axis 0 has gaps.
    pub fn has_dense_items(&self) -> bool {
        let item = self.narrow(0, 0..self.dim(0).min(1));
        self.is_dense() || (item.is_dense() && self.strides[0] >= item.elements())
    }

    /// The same elements, with the stride that a dense tensor would have on each axis of size 1. CANN takes
    /// any other for a gap.
    pub(super) fn with_plain_unit_axes(mut self) -> Self {
        let mut next = 1;
        for axis in (0..self.axes).rev() {
            if self.shape[axis] == 1 {
                self.strides[axis] = next;
            }
            next = self.strides[axis] * self.shape[axis];
        }
        self
    }

    /// Reorders the axes as those of `model` lie in memory, outermost first.
    pub(super) fn in_order_of(mut self, model: &Self) -> Self {
        assert!(self.axes == model.axes, "{self:?} and {model:?}");
        let mut order: [usize; MAX_AXES] = std::array::from_fn(|axis| axis);
        order[..self.axes].sort_by_key(|&axis| std::cmp::Reverse(model.strides[axis]));
        self.shape = order.map(|axis| self.shape[axis]);
        self.strides = order.map(|axis| self.strides[axis]);
        self
    }

    /// The number of axes that leave gaps, and the number of adjacent elements between gaps.
    pub(super) fn gaps(&self) -> (usize, usize) {
        let mut gaps = 0;
        let mut run = 1;
        let mut next = 1;
        for axis in (0..self.axes).rev().filter(|&axis| self.shape[axis] > 1) {
            gaps += usize::from(self.strides[axis] != next);
            next = self.strides[axis] * self.shape[axis];
            if gaps == 0 {
                run = next;
            }
        }
        (gaps, run)
    }

    pub fn is_same_memory(&self, other: &Self) -> bool {
        self.address == other.address
    }

    /// A dense tensor in another shape.
    pub fn reshape(self, shape: &[usize]) -> Self {
        assert!(
            self.is_dense() && self.elements() == shape.iter().product::<usize>(),
            "{self:?} as {shape:?}"
        );
        Self::dense_at(self.address, self.dtype, shape)
    }

    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.dim(axis), "{range:?} of {self:?}");
        self.address = self.address.wrapping_add(range.start * self.strides[axis] * self.dtype.size());
        self.shape[axis] = range.len();
        self
    }

    /// Cuts `axis` into `[outer, size / outer]`. An `outer` of the whole size adds an axis of size 1 after
    /// it.
    pub fn split_axis(mut self, axis: usize, outer: usize) -> Self {
        assert!(self.axes < MAX_AXES && outer > 0 && self.dim(axis).is_multiple_of(outer), "{self:?}");
        let inner = self.shape[axis] / outer;
        let stride = self.strides[axis];
        self.shape[axis..].rotate_right(1);
        self.strides[axis..].rotate_right(1);
        self.shape[axis..axis + 2].copy_from_slice(&[outer, inner]);
        self.strides[axis..axis + 2].copy_from_slice(&[inner * stride, stride]);
        self.axes += 1;
        self
    }

    /// Adds an axis of size 1 before `axis`, or at the end.
    pub fn insert_axis(self, axis: usize) -> Self {
        if axis == self.axes {
            self.split_axis(axis - 1, self.dim(axis - 1))
        } else {
            self.split_axis(axis, 1)
        }
    }

    pub fn swap_axes(mut self, a: usize, b: usize) -> Self {
        self.shape[..self.axes].swap(a, b);
        self.strides[..self.axes].swap(a, b);
        self
    }

    /// The same dense rows as int8.
    pub fn as_bytes(mut self) -> Self {
        assert!(self.has_dense_rows(), "{self:?}");
        let last = self.axes - 1;
        let size = self.dtype.size();
        self.strides[..last].iter_mut().for_each(|stride| *stride *= size);
        (self.shape[last], self.strides[last], self.dtype) = (self.shape[last] * size, 1, Type::I8);
        self
    }
}
