//! Mooncake's C interface (`store_c.h`), loaded at run time. Every call blocks for as long as Mooncake likes.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr;

use libloading::Library;

use super::codes::check;
use super::device::{Acl, Context, Npu};
use super::options::MooncakeOptions;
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
    size: unsafe extern "C" fn(Handle, Text) -> i64,
    acl: Option<Acl>,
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
                size: *library.get("mooncake_store_get_size")?,
                acl: Acl::linked_by(&library),
            })
        }
    }

    /// The NPU that a client will need, if any. Call it on the user's thread.
    ///
    /// A build for NPUs installs its `ascend` transport for every protocol that has one, unless TCP is forced.
    pub fn npu_for(&self, options: &MooncakeOptions) -> Result<Option<Npu>> {
        let needed = options.moves_values() && std::env::var_os("MC_FORCE_TCP").is_none();
        self.acl.filter(|_| needed).map(|acl| acl.choose(options.npu)).transpose()
    }
}

/// A connected client, and the registered memory that its values pass through.
pub(super) struct Client {
    api: Api,
    handle: Handle,
    context: Option<Context>,
    /// Registered whenever it is not empty.
    staging: Box<dyn AsMut<[u8]>>,
}

// SAFETY: neither Mooncake's client, nor an NPU context, nor the memory is tied to the thread that made it.
unsafe impl Send for Client {}

impl Client {
    pub fn connect(api: Api, options: &MooncakeOptions, npu: Option<Npu>) -> Result<Self> {
        let text =
            |field, value: &str| CString::new(value).map_err(|_| Error::invalid(field, "contains a NUL"));
        let host = text("local_host", &options.local_host)?;
        let metadata = text("metadata_server", &options.metadata_server)?;
        let protocol = text("protocol", &options.protocol)?;
        let devices = text("devices", &options.devices)?;
        let master = text("master", &options.master)?;
        let lent = options.lent_bytes as u64;
        let buffer = if options.moves_values() { options.buffer_bytes as u64 } else { 0 };
        let context = npu.map(Npu::open).transpose()?;
        // SAFETY: the call has no preconditions.
        let handle = unsafe { (api.create)() };
        if handle.is_null() {
            return Err(Error::Store("Mooncake could not create a client".into()));
        }
        let client = Self { api, handle, context, staging: Box::new([]) };
        let [host, metadata, protocol, devices, master] =
            [&host, &metadata, &protocol, &devices, &master].map(|text| text.as_ptr());
        // SAFETY: the handle is live, and the strings outlive the call, which keeps none of them.
        let code = unsafe { (api.setup)(handle, host, metadata, lent, buffer, protocol, devices, master) };
        check(&format!("connecting to {}", options.master), code.into()).map(|_| client)
    }

    /// Prepares this thread for calls into Mooncake.
    pub fn enter(&self) -> Result<()> {
        self.context.as_ref().map_or(Ok(()), Context::enter)
    }

    pub fn staging(&mut self) -> &mut [u8] {
        (*self.staging).as_mut()
    }

    /// Makes the staging memory at least this large.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes <= self.staging().len() {
            return Ok(());
        }
        if !self.staging().is_empty() {
            // SAFETY: the handle is live, and this address is registered.
            let code = unsafe { (self.api.unregister)(self.handle, self.staging().as_mut_ptr().cast()) };
            check("unregistering memory", code.into())?;
            self.staging = Box::new([]);
        }
        let bytes = bytes.next_power_of_two();
        let mut staging: Box<dyn AsMut<[u8]>> = match &self.context {
            Some(context) => Box::new(context.pin(bytes)?),
            None => {
                let mut memory = reserve::<u8>(bytes, "Mooncake's staging memory")?;
                memory.resize(bytes, 0);
                Box::new(memory)
            }
        };
        let address = (*staging).as_mut().as_mut_ptr();
        // SAFETY: the memory stays allocated, at this address, until it is unregistered or the client destroyed.
        let code = unsafe { (self.api.register)(self.handle, address.cast(), bytes) };
        check("registering memory", code.into())?;
        self.staging = staging;
        Ok(())
    }

    /// The size of the first key's value.
    pub fn size(&mut self, keys: &Keys) -> Result<usize> {
        // SAFETY: the handle is live, and the key is a C string.
        check("size", unsafe { (self.api.size)(self.handle, keys.terminated(0).as_ptr().cast()) })
    }

    pub fn exists(&mut self, keys: &Keys) -> Result<Vec<c_int>> {
        let names = names(keys);
        let mut codes = vec![-1; keys.len()];
        // SAFETY: both arrays have an entry for each key.
        let code = unsafe { (self.api.exists)(self.handle, names.as_ptr(), names.len(), codes.as_mut_ptr()) };
        check("exists", code.into()).map(|_| codes)
    }

    /// Puts the values that lie one after another in the staging memory.
    pub fn put(&mut self, keys: &Keys, sizes: &[usize]) -> Result<Vec<Result<()>>> {
        let names = names(keys);
        let buffers = self.buffers(keys, sizes);
        let mut codes = vec![-1; keys.len()];
        let names = names.as_ptr();
        let buffers = buffers.as_ptr();
        let results = codes.as_mut_ptr();
        // SAFETY: all arrays have an entry for each key, and the buffers are registered. The replication settings,
        // whose layout differs between releases, may be null.
        let code = unsafe {
            (self.api.put)(self.handle, names, buffers, sizes.as_ptr(), keys.len(), ptr::null(), results)
        };
        check("put", code.into())?;
        Ok(codes.into_iter().map(|code| check("put", code.into()).map(drop)).collect())
    }

    /// Gets values into the same places. Returns the size of each, or its error code.
    pub fn get(&mut self, keys: &Keys, sizes: &[usize]) -> Result<Vec<i64>> {
        let names = names(keys);
        let buffers = self.buffers(keys, sizes);
        let mut codes = vec![-1; keys.len()];
        let names = names.as_ptr();
        let buffers = buffers.as_ptr();
        let results = codes.as_mut_ptr();
        // SAFETY: all arrays have an entry for each key, and the buffers are registered, writable and disjoint.
        let code =
            unsafe { (self.api.get)(self.handle, names, buffers, sizes.as_ptr(), keys.len(), results) };
        check("get", code.into()).map(|_| codes)
    }

    fn buffers(&mut self, keys: &Keys, sizes: &[usize]) -> Vec<*mut c_void> {
        assert!(sizes.len() == keys.len() && sizes.iter().sum::<usize>() <= self.staging().len());
        let place = |next: &mut *mut u8, &size| Some(std::mem::replace(next, next.wrapping_add(size)).cast());
        sizes.iter().scan(self.staging().as_mut_ptr(), place).collect()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // Without its context Mooncake still stops its threads, which is all that can be done then.
        self.enter().ok();
        // SAFETY: the handle is live and not used again. The staging memory is freed afterwards.
        unsafe { (self.api.destroy)(self.handle) }
    }
}

fn names(keys: &Keys) -> Vec<Text> {
    (0..keys.len()).map(|index| keys.terminated(index).as_ptr().cast()).collect()
}
