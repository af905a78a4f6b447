//! The NPU context and the pinned memory that Mooncake's `ascend` transport needs.
//!
//! That transport asks the calling thread for its device when it starts and whenever memory is registered, and our
//! calls run on threads of their own. The functions are those of the runtime that Mooncake's library itself links.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use libloading::Library;

use crate::error::{Error, Result};

const ACL_ERROR_REPEAT_INITIALIZE: c_int = 100_002;

/// The AscendCL functions that we call for Mooncake.
#[derive(Clone, Copy)]
pub(super) struct Acl {
    init: unsafe extern "C" fn(*const c_char) -> c_int,
    get_device: unsafe extern "C" fn(*mut i32) -> c_int,
    set_device: unsafe extern "C" fn(i32) -> c_int,
    get_context: unsafe extern "C" fn(*mut *mut c_void) -> c_int,
    set_context: unsafe extern "C" fn(*mut c_void) -> c_int,
    malloc_host: unsafe extern "C" fn(*mut *mut c_void, usize) -> c_int,
    free_host: unsafe extern "C" fn(*mut c_void) -> c_int,
}

impl Acl {
    /// Finds them among the library's dependencies. A build for other devices has none.
    ///
    /// # Safety
    /// The library must never be unloaded.
    pub unsafe fn linked_by(library: &Library) -> Option<Self> {
        // SAFETY: the types are those of `acl_rt.h`, and the caller keeps the pointers valid.
        unsafe {
            Some(Self {
                init: *library.get("aclInit").ok()?,
                get_device: *library.get("aclrtGetDevice").ok()?,
                set_device: *library.get("aclrtSetDevice").ok()?,
                get_context: *library.get("aclrtGetCurrentContext").ok()?,
                set_context: *library.get("aclrtSetCurrentContext").ok()?,
                malloc_host: *library.get("aclrtMallocHost").ok()?,
                free_host: *library.get("aclrtFreeHost").ok()?,
            })
        }
    }

    /// The NPU that was named, else the calling thread's.
    pub fn choose(self, named: Option<u32>) -> Result<Npu> {
        if let Some(number) = named {
            let number = i32::try_from(number).map_err(|error| Error::invalid("npu", error))?;
            return Ok(Npu { acl: self, number });
        }
        let mut number = 0;
        // SAFETY: the pointer is to a local.
        match unsafe { (self.get_device)(&mut number) } {
            0 => Ok(Npu { acl: self, number }),
            code => Err(Error::Unavailable(format!(
                "this Mooncake library starts its ascend transport whatever the protocol, but the thread has no \
                 NPU (aclrtGetDevice gave {code}). Set the thread's device first, or name one with the option npu, \
                 or set MC_FORCE_TCP=1 to move values over TCP"
            ))),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Npu {
    acl: Acl,
    number: i32,
}

impl Npu {
    /// Makes the device's default context current on this thread, as vllm-ascend does on its transfer threads.
    ///
    /// The device is never reset, so this context outlives any that the caller may destroy.
    pub fn open(self) -> Result<Context> {
        let Self { acl, number } = self;
        // SAFETY: a null path asks for the default settings.
        let code = unsafe { (acl.init)(ptr::null()) };
        if code != ACL_ERROR_REPEAT_INITIALIZE {
            check("aclInit", code)?;
        }
        // SAFETY: the runtime checks the number.
        check(&format!("aclrtSetDevice({number})"), unsafe { (acl.set_device)(number) })?;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        check("aclrtGetCurrentContext", unsafe { (acl.get_context)(&mut handle) })?;
        Ok(Context { acl, handle })
    }
}

pub(super) struct Context {
    acl: Acl,
    handle: *mut c_void,
}

impl Context {
    /// Makes it current on this thread.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context lives as long as the process uses the device.
        check("aclrtSetCurrentContext", unsafe { (self.acl.set_context)(self.handle) })
    }

    /// Zeroed memory of the kind that Mooncake registers with this transport itself. The context must be current.
    pub fn pin(&self, len: usize) -> Result<Pinned> {
        let mut address = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        check("aclrtMallocHost", unsafe { (self.acl.malloc_host)(&mut address, len) })?;
        let address = address.cast::<u8>();
        // SAFETY: so many bytes were just allocated there.
        unsafe { address.write_bytes(0, len) };
        Ok(Pinned { acl: self.acl, address, len })
    }
}

/// Page-locked host memory.
pub(super) struct Pinned {
    acl: Acl,
    address: *mut u8,
    len: usize,
}

impl AsMut<[u8]> for Pinned {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the memory is initialised, and this value owns it.
        unsafe { std::slice::from_raw_parts_mut(self.address, self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the address came from `aclrtMallocHost`, and is not used again.
        unsafe { (self.acl.free_host)(self.address.cast()) };
    }
}

fn check(call: &str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::Device {
            call: call.to_owned(),
            code: code.into(),
            message: "Mooncake's ascend transport needs this NPU".into(),
        }),
    }
}
