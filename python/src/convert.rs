//! Plain arguments from Python, and plain records back.

use std::fmt::Display;
use std::str::FromStr;

use ascend_sfa::memory::{DType, Device};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use strum::VariantNames;

use crate::error::invalid;

pub(crate) fn size(name: impl Display, value: i64) -> PyResult<usize> {
    usize::try_from(value).map_err(|_| invalid(name, format_args!("must not be negative, got {value}")))
}

pub(crate) fn optional_size(name: &str, value: Option<i64>) -> PyResult<Option<usize>> {
    value.map(|value| size(name, value)).transpose()
}

pub(crate) fn choice<T: Copy>(name: &str, value: &str, options: &[(&str, T)]) -> PyResult<T> {
    options.iter().find(|option| option.0 == value).map(|option| option.1).ok_or_else(|| {
        let known: Vec<_> = options.iter().map(|option| option.0).collect();
        not_one_of(name, value, &known)
    })
}

/// One of a library enum's variants, by its name.
pub(crate) fn variant<T: FromStr + VariantNames>(name: &str, value: &str) -> PyResult<T> {
    value.parse().map_err(|_| not_one_of(name, value, T::VARIANTS))
}

fn not_one_of(name: &str, value: &str, known: &[&str]) -> PyErr {
    invalid(name, format_args!("must be one of {}; got '{value}'", known.join(", ")))
}

/// The name under which [`choice`] finds `value`.
pub(crate) fn name_of<T: PartialEq>(value: T, options: &[(&'static str, T)]) -> &'static str {
    options.iter().find(|option| option.1 == value).map_or("unknown", |option| option.0)
}

/// Each element type's name in torch and numpy.
pub(crate) const DTYPES: [(&str, DType); 5] = [
    ("bfloat16", DType::Bf16),
    ("float16", DType::F16),
    ("float32", DType::F32),
    ("int32", DType::I32),
    ("int8", DType::I8),
];

pub(crate) fn dtype_name(dtype: DType) -> &'static str {
    name_of(dtype, &DTYPES)
}

/// A torch or numpy type, or its name in full or as the command line writes it.
pub(crate) fn dtype(name: &str, value: &Bound<'_, PyAny>) -> PyResult<DType> {
    let text = value.getattr_opt("__name__")?.unwrap_or_else(|| value.clone()).str()?;
    let text = text.to_str()?.trim_start_matches("torch.");
    let short = DTYPES.iter().find(|known| known.1.to_string() == text);
    short.map_or_else(|| choice(name, text, &DTYPES), |known| Ok(known.1))
}

/// A `torch.device` or its text. A bare `npu` means torch's current one.
pub(crate) fn device(name: &str, value: &Bound<'_, PyAny>) -> PyResult<Device> {
    let text = value.str()?;
    let text = text.to_str()?;
    let parsed = match text.split_once(':') {
        None if text == "cpu" => Some(Device::Host),
        None if text == "npu" => Some(Device::Npu(
            crate::device::torch_npu(value.py())?.call_method0("current_device")?.extract()?,
        )),
        Some(("cpu", _)) => Some(Device::Host),
        Some(("npu", index)) => index.parse().ok().map(Device::Npu),
        _ => None,
    };
    parsed.ok_or_else(|| invalid(name, format_args!("expected device cpu or npu, got {text}")))
}

pub(crate) fn type_name(value: &Bound<'_, PyAny>) -> String {
    value.get_type().name().map_or_else(|_| "an object".into(), |name| name.to_string_lossy().into_owned())
}

/// An instance of a named tuple of `_types.py`.
pub(crate) fn record<'py>(
    py: Python<'py>,
    class: &str,
    fields: impl PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    py.import("ascend_sfa._types")?.getattr(class)?.call1(fields)
}
