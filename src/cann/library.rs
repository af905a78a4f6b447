//! Shared libraries and their symbols.

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{self, RTLD_LAZY, RTLD_LOCAL, RTLD_NOW};

use crate::error::{Error, Result};

/// Turns bindgen's `Option<fn>` into the `fn`.
pub trait Nullable {
    type Function: Copy;
}

impl<F: Copy> Nullable for Option<F> {
    type Function = F;
}

pub type Function<T> = <T as Nullable>::Function;

/// A library that stays loaded for good, because CANN keeps threads and exit handlers in its own.
pub struct Library {
    handle: ManuallyDrop<unix::Library>,
    path: PathBuf,
}

impl Library {
    /// Opens a library and binds all its symbols, so that a missing one is an error here. At its first use it
    /// would end the process.
    pub fn open(path: &Path) -> Result<Self, String> {
        Self::open_with(path, RTLD_NOW)
    }

    /// Opens one of the vendor's libraries as the vendor does. They may name symbols that they never use.
    pub fn open_lazily(path: &Path) -> Result<Self, String> {
        Self::open_with(path, RTLD_LAZY)
    }

    /// Takes a path or a bare file name. Symbols stay local: operator packages reuse CANN's own names.
    fn open_with(path: &Path, binding: c_int) -> Result<Self, String> {
        // SAFETY: the user chose this installation, and its initialisers ask nothing of us.
        match unsafe { unix::Library::open(Some(path), binding | RTLD_LOCAL) } {
            Ok(handle) => Ok(Self { handle: ManuallyDrop::new(handle), path: path.to_owned() }),
            Err(error) => Err(error.source().map_or_else(|| error.to_string(), ToString::to_string)),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Replaces a bare file name by the file that the loader took `symbol` from.
    pub fn locate_by(&mut self, symbol: &str) {
        if let Some(file) = self.file_of(symbol).filter(|_| self.path.is_relative()) {
            self.path = file;
        }
    }

    /// # Safety
    /// `F` must be the type of the function `name`.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.handle.get::<F>(name).ok().map(|symbol| *symbol) }
    }

    /// Whether `name` is in this file or in one that it depends on.
    pub fn exports(&self, name: &str) -> bool {
        self.file_of(name).is_some()
    }

    /// Whether `name` is in this very file.
    pub fn defines(&self, name: &str) -> bool {
        let real = |path: &Path| path.canonicalize().ok();
        self.file_of(name).is_some_and(|file| real(&file) == real(&self.path))
    }

    fn file_of(&self, name: &str) -> Option<PathBuf> {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: the address is only looked up. The loader's file name lasts as long as the library.
        let file = unsafe {
            let address = self.function::<*const c_void>(name)?;
            let found = libc::dladdr(address, info.as_mut_ptr()) != 0;
            let file = Some(info.assume_init().dli_fname).filter(|file| found && !file.is_null())?;
            CStr::from_ptr(file)
        };
        Some(OsStr::from_bytes(file.to_bytes()).into())
    }
}

pub fn missing(name: &str, libraries: &[&Library]) -> Error {
    let paths: Vec<_> = libraries.iter().map(|library| library.path().display().to_string()).collect();
    Error::Unavailable(format!("{name} is not in {}: install CANN 9.1 or later", paths.join(" or ")))
}

/// Copies a vendor's string.
///
/// # Safety
/// `text` must be null or a C string.
pub unsafe fn copy_text(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().to_owned())
}

/// Defines a table of functions, each named as in C and typed by its binding.
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($name:ident: $binding:ident,)+ }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        #[derive(Clone)]
        pub struct $table {
            $(pub(super) $name: $crate::cann::library::Function<$crate::cann::sys::$binding>,)+
        }

        impl $table {
            pub(super) fn load(libraries: &[&$crate::cann::library::Library]) -> $crate::Result<Self> {
                Ok(Self {
                    $($name: libraries
                        .iter()
                        // SAFETY: the binding is the declaration of this name.
                        .find_map(|library| unsafe { library.function(stringify!($name)) })
                        .ok_or_else(|| $crate::cann::library::missing(stringify!($name), libraries))?,)+
                })
            }
        }
    };
}
pub(super) use functions;
