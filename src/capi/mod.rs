//! The C interface. `csrc/ascend_sfa.h` is generated from these files, comments included.
//!
//! Every function has the same safety contract, stated at the top of that header: each pointer is null or valid
//! for what its type and count describe, and one thread uses a handle at a time.

mod arguments;
mod backend;
mod comm;
mod forward;
mod layer;
mod memory;
mod metadata;
mod model;
mod planner;
mod pool;
mod topology;

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use crate::error::{Error, Result};

/// Changes only when a program built against an earlier header would break.
pub const SFA_ABI_VERSION: u32 = 1;

/// The outcome of a call. Later versions may add failures.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SfaStatus {
    /// It succeeded.
    Ok = 0,
    /// An argument is wrong. Nothing was sent or written.
    Invalid = 1,
    /// The request is well formed, but this backend or version cannot serve it.
    Unsupported = 2,
    /// CANN or a device was not found.
    Unavailable = 3,
    /// A call into CANN failed.
    Device = 4,
    /// A peer failed, disagreed or never came.
    Collective = 5,
    /// Memory could not be reserved.
    OutOfMemory = 6,
    /// A fault in the library. Destroy the handles that the call was given.
    Internal = 7,
    /// The KV pool's store failed.
    Store = 8,
}

impl From<&Error> for SfaStatus {
    fn from(error: &Error) -> Self {
        match error {
            Error::Invalid { .. } => Self::Invalid,
            Error::Unsupported { .. } => Self::Unsupported,
            Error::Unavailable(_) => Self::Unavailable,
            Error::Device { .. } => Self::Device,
            Error::Collective { .. } => Self::Collective,
            Error::Rank { cause, .. } => Self::from(&**cause),
            Error::OutOfMemory { .. } => Self::OutOfMemory,
            Error::Store(_) => Self::Store,
            Error::Internal(_) => Self::Internal,
        }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

fn c_string(text: impl ToString) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default()
}

/// Runs the body of an exported function: no panic leaves it, and a failure's message is kept.
fn guard(body: impl FnOnce() -> Result<()>) -> SfaStatus {
    let Err(error) = Error::catch_panic(body) else { return SfaStatus::Ok };
    // The message is lost if the call comes from a destructor of a thread that is ending.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&error)));
    SfaStatus::from(&error)
}

/// Drops a handle, or nothing for null.
fn destroy<T>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn sfa_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The library's `SFA_ABI_VERSION`. Call nothing else if it differs from the header's.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_abi_version() -> u32 {
    SFA_ABI_VERSION
}

/// The message of this thread's latest failure, or "". It is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guard(|| panic!("bad\0luck")), SfaStatus::Internal);
        assert_eq!(LAST_ERROR.take().as_c_str(), c"internal error: bad\\0luck");
    }
}
