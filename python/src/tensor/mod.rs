//! Torch tensors and numpy arrays as views, without a copy.

mod library;
mod overlap;

use ascend_sfa::memory::{DType, Device, View};
use ascend_sfa::{Error, Result};
pub(crate) use library::Library;
pub(crate) use overlap::{check_outputs, check_writable};
use pyo3::prelude::*;

use crate::convert::type_name;
use crate::error::{invalid, require};

/// A tensor argument. It keeps its memory alive, and unlike a view it can outlast the GIL.
pub(crate) struct Operand {
    pub name: &'static str,
    pub library: Library,
    owner: Py<PyAny>,
    layout: Layout,
}

/// What a library says of a tensor. Strides count elements.
struct Layout {
    address: usize,
    device: Device,
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
    writable: bool,
}

impl Operand {
    /// Reads the argument `name`, whatever its shape.
    pub fn new(name: &'static str, value: &Bound<'_, PyAny>) -> PyResult<Self> {
        let expected = || format!("expected a torch tensor or a numpy array, got {}", type_name(value));
        let library = Library::of(value)?.ok_or_else(|| invalid(name, expected()))?;
        Ok(Self { name, library, owner: value.clone().unbind(), layout: library.layout(name, value)? })
    }

    /// Reads an argument with the axes that `pattern` lists, such as `T,H,Dc`.
    ///
    /// An axis written as `1` is the vendor's single KV head. It may be left out, and the view never has it.
    pub fn with_axes(name: &'static str, value: &Bound<'_, PyAny>, pattern: &str) -> PyResult<Self> {
        let mut operand = Self::new(name, value)?;
        let Layout { shape, strides, .. } = &mut operand.layout;
        let mut axes = pattern.split(',').count();
        let unit = pattern.split(',').position(|axis| axis == "1");
        if let Some(unit) = unit {
            if shape.len() == axes && shape[unit] == 1 {
                shape.remove(unit);
                strides.remove(unit);
            }
            axes -= 1;
        }
        require!(shape.len() == axes, name, "expected shape [{pattern}], got {shape:?}");
        Ok(operand)
    }

    /// The same, where `None` or a last axis of size 0 stands for no tensor.
    pub fn optional(
        name: &'static str,
        value: Option<&Bound<'_, PyAny>>,
        pattern: &str,
    ) -> PyResult<Option<Self>> {
        let operand = value.map(|value| Self::with_axes(name, value, pattern)).transpose()?;
        Ok(operand.filter(|operand| operand.shape().last() != Some(&0)))
    }

    /// A table or a list of indices, which a device reads only if dense.
    pub fn indices(name: &'static str, value: &Bound<'_, PyAny>, pattern: &str) -> PyResult<Self> {
        let operand = Self::with_axes(name, value, pattern)?;
        if operand.device() == Device::Host {
            return Ok(operand);
        }
        Self::with_axes(name, &value.call_method0("contiguous")?, pattern)
    }

    /// A new tensor of this one's library and device.
    pub fn empty<'py>(&self, py: Python<'py>, dtype: DType, shape: &[usize]) -> PyResult<Bound<'py, PyAny>> {
        self.library.empty_like(self.owner.bind(py), dtype, shape)
    }

    pub fn object<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        self.owner.bind(py).clone()
    }

    pub fn address(&self) -> usize {
        self.layout.address
    }

    pub fn device(&self) -> Device {
        self.layout.device
    }

    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// Adds an axis of size 1.
    pub fn insert_axis(mut self, axis: usize) -> Self {
        let Layout { shape, strides, .. } = &mut self.layout;
        strides.insert(axis, shape.get(axis).map_or(1, |&n| n.saturating_mul(strides[axis])));
        shape.insert(axis, 1);
        self
    }

    /// Cuts axis 0 into rows of `heads`, if it has one axis fewer than `axes`. vllm-ascend flattens those two.
    pub fn with_heads(mut self, heads: usize, axes: usize) -> Self {
        let Layout { shape, strides, .. } = &mut self.layout;
        if shape.len() + 1 == axes && shape[0].is_multiple_of(heads) {
            shape.splice(..1, [shape[0] / heads, heads]);
            strides.insert(0, strides[0].saturating_mul(heads));
        }
        self
    }

    pub fn view(&self) -> Result<View<'_>> {
        let Layout { address, device, dtype, ref shape, ref strides, .. } = self.layout;
        let address = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: the library vouches for the range, and `owner` keeps it alive. A device's allocator reuses memory
        // in stream order. As with any in-place operator, the caller keeps other threads off the tensor, and
        // `check_writable` has refused a read-only one wherever it would be written.
        unsafe { View::from_raw(address, device, dtype, shape, strides) }.map_err(|error| match error {
            Error::Invalid { field, reason } => {
                Error::invalid(self.name, format_args!("its {field} {reason}"))
            }
            other => other,
        })
    }
}

pub(crate) fn optional_view(operand: &Option<Operand>) -> Result<Option<View<'_>>> {
    operand.as_ref().map(Operand::view).transpose()
}

impl Layout {
    /// The bytes from the first element to the end of the last.
    fn extent(&self) -> usize {
        if self.shape.contains(&0) {
            return 0;
        }
        let reaches =
            self.strides.iter().zip(&self.shape).map(|(stride, len)| stride.saturating_mul(len - 1));
        reaches.fold(1, usize::saturating_add).saturating_mul(self.dtype.size())
    }
}
