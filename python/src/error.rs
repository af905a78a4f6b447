//! The crate's errors as the package's exceptions.

use std::cell::Cell;
use std::fmt::Display;

use ascend_sfa::{Error, Result};
use pyo3::exceptions::{PyException, PyMemoryError};
use pyo3::prelude::*;

mod exceptions {
    pyo3::import_exception!(ascend_sfa._errors, Error);
    pyo3::import_exception!(ascend_sfa._errors, InvalidArgumentError);
    pyo3::import_exception!(ascend_sfa._errors, UnsupportedError);
    pyo3::import_exception!(ascend_sfa._errors, UnavailableError);
    pyo3::import_exception!(ascend_sfa._errors, DeviceError);
    pyo3::import_exception!(ascend_sfa._errors, CollectiveError);
    pyo3::import_exception!(ascend_sfa._errors, StoreError);
    pyo3::import_exception!(ascend_sfa._errors, OutOfMemoryError);
}

pub(crate) fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Invalid { .. } => exceptions::InvalidArgumentError::new_err(message),
        Error::Unsupported { .. } => exceptions::UnsupportedError::new_err(message),
        Error::Unavailable(_) => exceptions::UnavailableError::new_err(message),
        Error::Device { .. } => exceptions::DeviceError::new_err(message),
        Error::Collective { .. } => exceptions::CollectiveError::new_err(message),
        Error::Store(_) => exceptions::StoreError::new_err(message),
        Error::OutOfMemory { .. } => exceptions::OutOfMemoryError::new_err(message),
        _ => exceptions::Error::new_err(message),
    }
}

pub(crate) fn invalid(field: impl Display, reason: impl Display) -> PyErr {
    raise(Error::invalid(field, reason))
}

/// Runs native work that is too short to be worth releasing the GIL.
pub(crate) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    Error::catch_panic(work).map_err(raise)
}

/// Runs native work without the GIL.
pub(crate) fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let outcome = py.detach(|| Error::catch_panic(work));
    match CAUSE.take() {
        Some(interrupt) if is_interrupt(py, &interrupt) => Err(interrupt),
        cause => outcome.map_err(|error| {
            let error = raise(error);
            error.set_cause(py, cause);
            error
        }),
    }
}

thread_local! {
    static CAUSE: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Keeps what Python code raised when native work called back into it, for the enclosing [`detached`].
///
/// The first exception is the cause, unless an interrupt follows.
pub(crate) fn keep_cause(py: Python<'_>, raised: PyErr) {
    let earlier = CAUSE.take().filter(|_| !is_interrupt(py, &raised));
    CAUSE.set(earlier.or(Some(raised)));
}

/// Ctrl-C, `SystemExit` and their kind, which must reach the caller as they are.
pub(crate) fn is_interrupt(py: Python<'_>, raised: &PyErr) -> bool {
    !raised.is_instance_of::<PyException>(py)
}

/// An exception's type and text, or as the error an interrupt: itself, or one that arrives now.
///
/// Use it in place of `Display`. Python's `str` runs signal handlers, and `Display` discards what they raise.
pub(crate) fn describe(py: Python<'_>, raised: &PyErr) -> PyResult<String> {
    if is_interrupt(py, raised) {
        return Err(raised.clone_ref(py));
    }
    let kind = raised.get_type(py).name()?;
    Ok(format!("{}: {}", kind.to_string_lossy(), text_of(raised.value(py))?))
}

/// `str(value)`, to be used in place of `Display` for the same reason.
pub(crate) fn text_of(value: &Bound<'_, PyAny>) -> PyResult<String> {
    Ok(value.str()?.to_string_lossy().into_owned())
}

/// Whether an allocation failed. torch raises a `RuntimeError`, which only its text tells from others.
pub(crate) fn is_out_of_memory(py: Python<'_>, raised: &PyErr, description: &str) -> bool {
    let signs = ["OutOfMemoryError: ", "NPU out of memory", "can't allocate memory"];
    raised.is_instance_of::<PyMemoryError>(py) || signs.iter().any(|sign| description.contains(sign))
}

/// Replaces a Python exception with one of ours. Every such place goes through here, so that Ctrl-C is never lost.
pub(crate) trait OrRaise<T> {
    /// `ours` takes the description of the exception, which becomes its cause. An interrupt passes unchanged.
    fn or_raise(self, py: Python<'_>, ours: impl FnOnce(&str) -> Error) -> PyResult<T>;
}

impl<T> OrRaise<T> for PyResult<T> {
    fn or_raise(self, py: Python<'_>, ours: impl FnOnce(&str) -> Error) -> PyResult<T> {
        self.or_else(|cause| {
            let error = raise(ours(&describe(py, &cause)?));
            error.set_cause(py, Some(cause));
            Err(error)
        })
    }
}

/// Raises `InvalidArgumentError` for `field` unless the condition holds.
macro_rules! require {
    ($condition:expr, $field:expr, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::error::invalid($field, format_args!($($reason)+)));
        }
    };
}
pub(crate) use require;
