//! The crate's errors as the package's exceptions.

use std::cell::Cell;
use std::fmt::Display;

use ascend_sfa::{Error, Result};
use pyo3::exceptions::PyException;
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
    let cause = CAUSE.take();
    outcome.map_err(|error| match cause {
        Some(interrupt) if !interrupt.is_instance_of::<PyException>(py) => interrupt,
        cause => {
            let error = raise(error);
            error.set_cause(py, cause);
            error
        }
    })
}

thread_local! {
    static CAUSE: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Keeps what Python code raised when native work called back into it, for the enclosing [`detached`].
pub(crate) fn keep_cause(cause: PyErr) {
    CAUSE.set(Some(cause));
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
