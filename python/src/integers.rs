//! Lists and tables of host integers. Those in an int32 numpy array are read in place.

use ascend_sfa::Error;
use ascend_sfa::plan::MAX_TABLE_WORDS;
use numpy::ndarray::{Array, ArrayView, Dimension, Ix1};
use numpy::{PyArray, PyArrayDescrMethods, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;

use crate::error::{OrRaise, invalid, require, text_of};

/// Lends `read` the argument `name`: an integer array, a CPU tensor or nested lists, with `D`'s axes.
pub(crate) fn with_integers<D: Dimension, T>(
    name: &str,
    value: &Bound<'_, PyAny>,
    read: impl FnOnce(ArrayView<'_, i32, D>) -> PyResult<T>,
) -> PyResult<T> {
    let py = value.py();
    let array = value.cast::<PyUntypedArray>().cloned().or_else(|_| {
        let array = py.import(intern!(py, "numpy"))?.call_method1(intern!(py, "asarray"), (value,));
        let array = array
            .or_raise(py, |cause| Error::invalid(name, format_args!("expected host integers ({cause})")))?;
        PyResult::Ok(array.cast_into()?)
    })?;
    let axes = D::NDIM.unwrap_or(1);
    let shape = array.shape();
    if array.is_empty() && shape.len() == 1 {
        return read(Array::zeros(D::zeros(axes)).view());
    }
    require!(shape.len() == axes, name, "expected {axes} axes, got shape {shape:?}");
    require!(array.len() <= MAX_TABLE_WORDS, name, "has more than {MAX_TABLE_WORDS} entries");
    if let Some(words) = array.cast::<PyArray<i32, D>>().ok().filter(|_| array.is_aligned()) {
        return read(words.try_readonly()?.as_array());
    }
    let dtype = array.dtype();
    require!(
        b"iub".contains(&dtype.kind()) || array.is_empty(),
        name,
        "expected integers, got {}",
        text_of(&dtype)?
    );
    let wide = array.call_method1(intern!(py, "astype"), (numpy::dtype::<i64>(py),))?;
    let wide = wide.cast::<PyArray<i64, D>>()?.try_readonly()?;
    if let Some(value) = wide.as_array().iter().find(|&&value| i32::try_from(value).is_err()) {
        return Err(invalid(name, format_args!("{value} does not fit int32")));
    }
    read(wide.as_array().mapv(|value| value as i32).view())
}

/// A list of non-negative integers, one for each of at most `limit` things.
pub(crate) fn sizes(name: &str, value: &Bound<'_, PyAny>, limit: usize) -> PyResult<Vec<usize>> {
    with_integers::<Ix1, _>(name, value, |list| {
        require!(list.len() <= limit, name, "has {} entries, above the limit of {limit}", list.len());
        if let Some(i) = list.iter().position(|&value| value < 0) {
            return Err(invalid(name, format_args!("entry {i} is negative: {}", list[i])));
        }
        Ok(list.iter().map(|&value| value as usize).collect())
    })
}
