//! What differs between torch and numpy.

use ascend_sfa::Error;
use ascend_sfa::memory::{DType, Device};
use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyDict};

use super::Layout;
use crate::convert::{self, DTYPES, dtype_name};
use crate::error::{OrRaise, invalid, require, text_of};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Library {
    Torch,
    Numpy,
}

struct Torch {
    tensor: Py<PyAny>,
    strided: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, DType)>,
}

impl Torch {
    /// Never imports torch: whoever holds a tensor has done that.
    fn loaded(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        if let Some(torch) = TORCH.get(py) {
            return Ok(Some(torch));
        }
        let modules = py.import("sys")?.getattr("modules")?.cast_into::<PyDict>()?;
        let Some(torch) = modules.get_item("torch")?.filter(|torch| !torch.is_none()) else {
            return Ok(None);
        };
        let item = |name| torch.getattr(name).map(Bound::unbind);
        let dtypes = DTYPES.iter().map(|&(name, dtype)| Ok((item(name)?, dtype))).collect::<PyResult<_>>()?;
        let found = Self { tensor: item("Tensor")?, strided: item("strided")?, dtypes };
        Ok(Some(TORCH.get_or_init(py, || found)))
    }

    fn layout(&self, name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<Layout> {
        let py = tensor.py();
        let device = convert::device(name, &tensor.getattr(intern!(py, "device"))?)?;
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        let known = self.dtypes.iter().find(|known| dtype.is(&known.0));
        let dtype = known.ok_or_else(|| unknown_dtype(name, &dtype))?.1;
        let plain = tensor.getattr(intern!(py, "layout"))?.is(&self.strided)
            && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
        require!(plain, name, "is sparse or lazily negated; pass a plain strided tensor");

        let read = || -> PyResult<_> {
            let layout = Layout {
                address: tensor.call_method0(intern!(py, "data_ptr"))?.extract()?,
                device,
                dtype,
                shape: tensor.getattr(intern!(py, "shape"))?.extract()?,
                strides: tensor.call_method0(intern!(py, "stride"))?.extract()?,
                writable: !tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?,
            };
            let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
            let start: usize = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
            let len: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
            Ok((layout, start, len))
        };
        let (layout, start, len) = read()
            .or_raise(py, |cause| Error::invalid(name, format_args!("has no plain memory: {cause}")))?;
        // A storage can be shrunk or freed under its tensors, and a fake tensor never had one.
        let end = layout.address.checked_sub(start).map(|offset| offset.saturating_add(layout.extent()));
        let backed = layout.extent() == 0 || (start != 0 && end.is_some_and(|end| end <= len));
        require!(backed, name, "its storage does not hold all its elements");
        Ok(layout)
    }
}

fn unknown_dtype(name: &str, dtype: &Bound<'_, PyAny>) -> PyErr {
    let known = "floats must be bfloat16, float16 or float32, indices int32, and quantised values int8";
    match text_of(dtype) {
        Ok(dtype) => invalid(name, format_args!("cannot take dtype {dtype}: {known}")),
        Err(interrupt) => interrupt,
    }
}

fn numpy_layout(name: &str, array: &Bound<'_, PyUntypedArray>) -> PyResult<Layout> {
    let descr = array.dtype();
    let dtype = match (descr.kind(), descr.itemsize()) {
        _ if descr.is_native_byteorder() == Some(false) => None,
        (b'f', 2) => Some(DType::F16),
        (b'f', 4) => Some(DType::F32),
        (b'i', 4) => Some(DType::I32),
        (b'i', 1) => Some(DType::I8),
        // From the package ml_dtypes.
        (b'V', 2) if descr.typeobj().name()? == "bfloat16" => Some(DType::Bf16),
        _ => None,
    };
    let dtype = dtype.ok_or_else(|| unknown_dtype(name, &descr))?;
    let stride = |(&bytes, &n): (&isize, &usize)| {
        let whole = usize::try_from(bytes).ok().filter(|bytes| bytes.is_multiple_of(dtype.size()));
        let bytes = whole.or((n <= 1 || array.is_empty()).then_some(0));
        let reason = "has a negative or unaligned stride; pass numpy.ascontiguousarray of it";
        bytes.map(|bytes| bytes / dtype.size()).ok_or_else(|| invalid(name, reason))
    };
    let strides = array.strides().iter().zip(array.shape()).map(stride).collect::<PyResult<_>>()?;
    // SAFETY: the pointer is that of a live array, and the GIL is held.
    let (data, flags) =
        unsafe { ((*array.as_array_ptr()).fields.data, (*array.as_array_ptr()).fields.flags) };
    let address = data.expose_provenance();
    let writable = flags & NPY_ARRAY_WRITEABLE != 0;
    Ok(Layout { address, device: Device::Host, dtype, shape: array.shape().to_vec(), strides, writable })
}

impl Library {
    pub fn of(value: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        if value.is_instance_of::<PyUntypedArray>() {
            return Ok(Some(Self::Numpy));
        }
        let Some(torch) = Torch::loaded(value.py())? else { return Ok(None) };
        Ok(value.is_instance(torch.tensor.bind(value.py()))?.then_some(Self::Torch))
    }

    pub(super) fn layout(self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<Layout> {
        if self == Self::Numpy {
            return numpy_layout(name, value.cast()?);
        }
        Torch::loaded(value.py())?.ok_or_else(|| invalid(name, "torch is not loaded"))?.layout(name, value)
    }

    pub(super) fn empty_like<'py>(
        self,
        like: &Bound<'py, PyAny>,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = like.py();
        let options = [(intern!(py, "dtype"), self.dtype(py, dtype)?)].into_py_dict(py)?;
        let made = match self {
            Self::Torch => like.call_method(intern!(py, "new_empty"), (shape,), Some(&options)),
            Self::Numpy => self.module(py)?.call_method(intern!(py, "empty"), (shape,), Some(&options)),
        };
        made.or_raise(py, |_| out_of_memory(dtype, shape))
    }

    pub fn zeros<'py>(
        self,
        py: Python<'py>,
        device: Device,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<Bound<'py, PyAny>> {
        let options = [("dtype", self.dtype(py, dtype)?)].into_py_dict(py)?;
        match self {
            Self::Torch => options.set_item("device", device.to_string())?,
            Self::Numpy => require!(device == Device::Host, "library", "numpy has no memory on {device}"),
        }
        let made = self.module(py)?.call_method("zeros", (shape,), Some(&options));
        made.or_raise(py, |_| out_of_memory(dtype, shape))
    }

    fn module(self, py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
        py.import(if self == Self::Torch { intern!(py, "torch") } else { intern!(py, "numpy") })
    }

    fn dtype(self, py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
        let module = match (self, dtype) {
            (Self::Numpy, DType::Bf16) => py.import("ml_dtypes").or_raise(py, |_| {
                Error::unsupported("bfloat16 in plain numpy", "use torch, or install ml_dtypes")
            })?,
            _ => self.module(py)?,
        };
        module.getattr(dtype_name(dtype))
    }
}

fn out_of_memory(dtype: DType, shape: &[usize]) -> Error {
    let bytes = shape.iter().fold(dtype.size(), |bytes, &n| bytes.saturating_mul(n));
    Error::OutOfMemory { bytes, purpose: format!("a {dtype} tensor {shape:?}") }
}
