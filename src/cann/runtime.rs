//! The AscendCL functions, and their status codes as errors.

use std::ptr;
use std::sync::{Mutex, PoisonError};

use super::library::{copy_text, functions};
use super::sys;
use crate::error::{Error, Result};

functions! {
    /// libascendcl.so.
    Runtime {
        aclInit: aclInit_fn,
        aclFinalize: aclFinalize_fn,
        aclGetRecentErrMsg: aclGetRecentErrMsg_fn,
        aclrtGetSocName: aclrtGetSocName_fn,
        aclrtGetDeviceCount: aclrtGetDeviceCount_fn,
        aclrtGetDevice: aclrtGetDevice_fn,
        aclrtGetDeviceInfo: aclrtGetDeviceInfo_fn,
        aclrtCreateContext: aclrtCreateContext_fn,
        aclrtDestroyContext: aclrtDestroyContext_fn,
        aclrtGetCurrentContext: aclrtGetCurrentContext_fn,
        aclrtSetCurrentContext: aclrtSetCurrentContext_fn,
        aclrtCreateStream: aclrtCreateStream_fn,
        aclrtDestroyStream: aclrtDestroyStream_fn,
        aclrtDestroyStreamForce: aclrtDestroyStreamForce_fn,
        aclrtSynchronizeStreamWithTimeout: aclrtSynchronizeStreamWithTimeout_fn,
        aclrtCreateEventExWithFlag: aclrtCreateEventExWithFlag_fn,
        aclrtDestroyEvent: aclrtDestroyEvent_fn,
        aclrtRecordEvent: aclrtRecordEvent_fn,
        aclrtStreamWaitEvent: aclrtStreamWaitEvent_fn,
        aclrtQueryEventStatus: aclrtQueryEventStatus_fn,
        aclrtMalloc: aclrtMalloc_fn,
        aclrtFree: aclrtFree_fn,
        aclrtMallocHost: aclrtMallocHost_fn,
        aclrtFreeHost: aclrtFreeHost_fn,
        aclrtMemcpyAsync: aclrtMemcpyAsync_fn,
        aclmdlRICaptureBegin: aclmdlRICaptureBegin_fn,
        aclmdlRICaptureGetInfo: aclmdlRICaptureGetInfo_fn,
        aclmdlRICaptureEnd: aclmdlRICaptureEnd_fn,
        aclmdlRIExecuteAsync: aclmdlRIExecuteAsync_fn,
        aclmdlRIDestroy: aclmdlRIDestroy_fn,
    }
}

/// Calls a runtime function and checks its status. The caller supplies the `unsafe`.
macro_rules! acl {
    ($runtime:expr, $name:ident($($argument:expr),*)) => {
        $runtime.check(stringify!($name), ($runtime.$name)($($argument),*))
    };
}
pub(super) use acl;

/// Whether a call failed with this status.
pub fn failed_with<T>(result: &Result<T>, status: u32) -> bool {
    matches!(result, Err(Error::Device { code, .. }) if *code == i64::from(status))
}

/// For calls that release something, whose failure has no caller to go to.
pub(super) fn warn_if_failed(result: Result<()>) {
    if let Err(error) = result {
        log::warn!("while cleaning up: {error}");
    }
}

/// The runtime that this crate initialised, if no host program had. Only who begins its use may end it.
static INITIALISED_HERE: Mutex<Option<Runtime>> = Mutex::new(None);

impl Runtime {
    pub(super) fn check(&self, call: &str, status: impl Into<i64>) -> Result<()> {
        match status.into() {
            0 => Ok(()),
            code => Err(self.failure(call, code)),
        }
    }

    /// Must follow the failed call at once: the explanation is kept for each thread, and cleared when read.
    pub(super) fn failure(&self, call: &str, code: i64) -> Error {
        // SAFETY: the function takes nothing, and returns null or a C string.
        let message = unsafe { copy_text((self.aclGetRecentErrMsg)()) }.filter(|text| !text.is_empty());
        let message = message.unwrap_or_else(|| "CANN gave no reason; its log may".into());
        Error::Device { call: call.to_owned(), code, message }
    }

    pub(super) fn init(&self) -> Result<()> {
        // SAFETY: a null path asks for the default settings.
        let result = unsafe { acl!(self, aclInit(ptr::null())) };
        if failed_with(&result, sys::SFA_ACL_ERROR_REPEAT_INITIALIZE) {
            return Ok(());
        }
        result?;
        *INITIALISED_HERE.lock().unwrap_or_else(PoisonError::into_inner) = Some(self.clone());
        Ok(())
    }

    pub(super) fn finalize() -> Result<()> {
        let runtime = INITIALISED_HERE.lock().unwrap_or_else(PoisonError::into_inner).take();
        // SAFETY: the function takes nothing. Later calls into CANN fail until it is initialised again.
        runtime.map_or(Ok(()), |runtime| unsafe { acl!(runtime, aclFinalize()) })
    }

    pub(super) fn device_count(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { acl!(self, aclrtGetDeviceCount(&mut count)) }.map(|()| count)
    }

    pub(super) fn soc_name(&self) -> String {
        // SAFETY: the function takes nothing, and returns null or a C string.
        unsafe { copy_text((self.aclrtGetSocName)()) }.unwrap_or_else(|| "an unknown chip".into())
    }

    pub(super) fn vector_cores(&self, device: u32) -> Result<u32> {
        let mut cores = 0;
        // SAFETY: the pointer is to a local.
        unsafe { acl!(self, aclrtGetDeviceInfo(device, sys::ACL_DEV_ATTR_VECTOR_CORE_NUM, &mut cores)) }?;
        Ok(cores.clamp(1, sys::SFA_KERNELS_MAX_CORES.into()) as u32)
    }

    /// The calling thread's context, or null.
    pub(super) fn current_context(&self) -> Result<sys::aclrtContext> {
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        let result = unsafe { acl!(self, aclrtGetCurrentContext(&mut context)) };
        if failed_with(&result, sys::SFA_ACL_ERROR_RT_CONTEXT_NULL) {
            return Ok(ptr::null_mut());
        }
        result.map(|()| context)
    }
}
