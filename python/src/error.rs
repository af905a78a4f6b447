//! The crate's errors as the package's exceptions.

use std::fmt::Display;

use ascend_sfa::{Error, Result};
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
    py.detach(|| Error::catch_panic(work)).map_err(raise)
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
