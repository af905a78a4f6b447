//! Mooncake's C interface (`store_c.h`), loaded at run time. Every call blocks for as long as Mooncake likes.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr;

use libloading::Library;

use super::MooncakeOptions;
use crate::error::{Error, Result, reserve};
use crate::pool::Keys;

type Handle = *mut c_void;
type Text = *const c_char;

/// The functions that we call.
#[derive(Clone, Copy)]
pub(super) struct Api {
    create: unsafe extern "C" fn() -> Handle,
    destroy: unsafe extern "C" fn(Handle),
    setup: unsafe extern "C" fn(Handle, Text, Text, u64, u64, Text, Text, Text) -> c_int,
    register: unsafe extern "C" fn(Handle, *mut c_void, usize) -> c_int,
    unregister: unsafe extern "C" fn(Handle, *mut c_void) -> c_int,
    exists: unsafe extern "C" fn(Handle, *const Text, usize, *mut c_int) -> c_int,
    put: unsafe extern "C" fn(
        Handle,
        *const Text,
        *const *mut c_void,
        *const usize,
        usize,
        *const c_void,
        *mut c_int,
    ) -> c_int,
    get:
        unsafe extern "C" fn(Handle, *const Text, *const *mut c_void, *const usize, usize, *mut i64) -> c_int,
}

impl Api {
    pub fn load(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: the user chose this library as Mooncake's, and the types are those of its header. It is never
        // unloaded, because it starts threads of its own, so the pointers stay valid.
        unsafe {
            let library = ManuallyDrop::new(Library::new(path)?);
            Ok(Self {
                create: *library.get("mooncake_store_create")?,
                destroy: *library.get("mooncake_store_destroy")?,
                setup: *library.get("mooncake_store_setup")?,
                register: *library.get("mooncake_store_register_buffer")?,
                unregister: *library.get("mooncake_store_unregister_buffer")?,
                exists: *library.get("mooncake_store_batch_is_exist")?,
                put: *library.get("mooncake_store_batch_put_from")?,
                get: *library.get("mooncake_store_batch_get_into")?,
            })
        }
    }
}

/// A connected client, and the registered memory that its values pass through.
pub(super) struct Client {
    api: Api,
    handle: Handle,
    /// Registered whenever it is not empty.
    pub staging: Vec<u8>,
}

// SAFETY: Mooncake's client is not tied to the thread that made it.
unsafe impl Send for Client {}

impl Client {
    pub fn connect(api: Api, options: &MooncakeOptions) -> Result<Self> {
        let text =
            |field, value: &str| CString::new(value).map_err(|_| Error::invalid(field, "contains a NUL"));
        let host = text("local_host", &options.local_host)?;
        let metadata = text("metadata_server", &options.metadata_server)?;
        let protocol = text("protocol", &options.protocol)?;
        let devices = text("devices", &options.devices)?;
        let master = text("master", &options.master)?;
        // SAFETY: the call has no preconditions.
        let handle = unsafe { (api.create)() };
        if handle.is_null() {
            return Err(Error::Store("Mooncake could not create a client".into()));
        }
        let client = Self { api, handle, staging: Vec::new() };
        let [host, metadata, protocol, devices, master] =
            [&host, &metadata, &protocol, &devices, &master].map(|text| text.as_ptr());
        // SAFETY: the handle is live, and the strings outlive the call, which keeps none of them.
        let code = unsafe {
            (api.setup)(handle, host, metadata, options.lent_bytes as u64, 0, protocol, devices, master)
        };
        check(&format!("connecting to {}", options.master), code.into()).map(|_| client)
    }

    /// Makes the staging memory at least this large.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes <= self.staging.len() {
            return Ok(());
        }
        if !self.staging.is_empty() {
            // SAFETY: the handle is live, and this address is registered.
            let code = unsafe { (self.api.unregister)(self.handle, self.staging.as_mut_ptr().cast()) };
            check("unregistering memory", code.into())?;
            self.staging = Vec::new();
        }
        let bytes = bytes.next_power_of_two();
        let mut staging = reserve(bytes, "Mooncake's staging memory")?;
        staging.resize(bytes, 0);
        // SAFETY: the memory stays allocated, at this address, until it is unregistered or the client destroyed.
        let code = unsafe { (self.api.register)(self.handle, staging.as_mut_ptr().cast(), bytes) };
        check("registering memory", code.into())?;
        self.staging = staging;
        Ok(())
    }

    pub fn exists(&mut self, keys: &Keys) -> Result<Vec<c_int>> {
        let (names, mut codes) = (names(keys), vec![-1; keys.len()]);
        // SAFETY: both arrays have an entry for each key.
        let code = unsafe { (self.api.exists)(self.handle, names.as_ptr(), names.len(), codes.as_mut_ptr()) };
        check("exists", code.into()).map(|_| codes)
    }

    /// Puts the values that lie one after another in the staging memory.
    pub fn put(&mut self, keys: &Keys, sizes: &[usize]) -> Result<Vec<Result<()>>> {
        let (names, buffers, mut codes) = (names(keys), self.buffers(keys, sizes), vec![-1; keys.len()]);
        let (names, buffers, results) = (names.as_ptr(), buffers.as_ptr(), codes.as_mut_ptr());
        // SAFETY: all arrays have an entry for each key, and the buffers are registered. The replication settings,
        // whose layout differs between releases, may be null.
        let code = unsafe {
            (self.api.put)(self.handle, names, buffers, sizes.as_ptr(), keys.len(), ptr::null(), results)
        };
        check("put", code.into())?;
        Ok(codes.into_iter().map(|code| check("put", code.into()).map(drop)).collect())
    }

    /// Gets values into the same places.
    pub fn get(&mut self, keys: &Keys, sizes: &[usize]) -> Result<Vec<Result<usize>>> {
        let (names, buffers, mut codes) = (names(keys), self.buffers(keys, sizes), vec![-1; keys.len()]);
        let (names, buffers, results) = (names.as_ptr(), buffers.as_ptr(), codes.as_mut_ptr());
        // SAFETY: all arrays have an entry for each key, and the buffers are registered, writable and disjoint.
        let code =
            unsafe { (self.api.get)(self.handle, names, buffers, sizes.as_ptr(), keys.len(), results) };
        check("get", code.into())?;
        Ok(codes.into_iter().map(|code| check("get", code)).collect())
    }

    fn buffers(&mut self, keys: &Keys, sizes: &[usize]) -> Vec<*mut c_void> {
        assert!(sizes.len() == keys.len() && sizes.iter().sum::<usize>() <= self.staging.len());
        let place = |next: &mut *mut u8, &size| Some(std::mem::replace(next, next.wrapping_add(size)).cast());
        sizes.iter().scan(self.staging.as_mut_ptr(), place).collect()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: the handle is live and not used again. The staging memory is freed afterwards.
        unsafe { (self.api.destroy)(self.handle) }
    }
}

fn names(keys: &Keys) -> Vec<Text> {
    (0..keys.len()).map(|index| keys.terminated(index).as_ptr().cast()).collect()
}

/// A result that is not negative, or what the code means.
pub(super) fn check(action: &str, code: i64) -> Result<usize> {
    usize::try_from(code).map_err(|_| {
        let meaning = match code {
            -200 => " (no space: every value is leased, or no client lends memory)",
            -600 => " (an invalid argument, or a value larger than expected)",
            -704 => " (the key does not exist)",
            -800 => " (the transfer failed: the client that lent the memory may be gone)",
            -900 => " (the master cannot be reached)",
            _ => "",
        };
        Error::Store(format!("Mooncake: {action} failed with code {code}{meaning}"))
    })
}
