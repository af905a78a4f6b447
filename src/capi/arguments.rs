//! Turns C arguments into Rust values, refusing by name what can be seen to be wrong.
//!
//! A pointer to one value is declared as `Option<&T>` or `Option<&mut MaybeUninit<T>>`, so only arrays, strings and structs that may
//! grow need `unsafe`.

use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::time::Duration;

use crate::error::{Error, Result, ensure};

/// Far above any real struct, so that an unset `struct_size` is refused before it is followed.
const MAX_STRUCT_SIZE: usize = 4096;

pub fn required<T>(name: impl Display, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Error::invalid(name, "is null"))
}

/// Stores a new handle in `out`, or null after a failure.
pub fn create<T>(out: Option<&mut MaybeUninit<*mut T>>, build: impl FnOnce() -> Result<T>) -> Result<()> {
    let out = required("out", out)?.write(std::ptr::null_mut());
    *out = Box::into_raw(Box::new(build()?));
    Ok(())
}

/// Refuses a `code` that is none of the constants that start with `prefix`.
pub fn unknown(name: impl Display, code: u32, prefix: &str) -> Error {
    Error::invalid(name, format_args!("{code} is not an {prefix} value"))
}

/// `value`, unless it is zero and so asks for the default.
pub fn given<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

pub fn timeout(milliseconds: u32) -> Option<Duration> {
    given(milliseconds).map(|milliseconds| Duration::from_millis(milliseconds.into()))
}

fn check_array<T>(name: impl Display, data: *const T, len: usize) -> Result<()> {
    ensure!(!data.is_null(), name, "is null, but should hold {len} items");
    ensure!(data.is_aligned(), name, "is not aligned to {} bytes", align_of::<T>());
    ensure!(len <= isize::MAX as usize / size_of::<T>(), name, "cannot have {len} items");
    Ok(())
}

/// # Safety
/// `data` is null or points to `len` items that stay unchanged for `'a`.
pub unsafe fn array<'a, T>(name: impl Display, data: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    check_array(name, data, len)?;
    // SAFETY: checked above, and promised by the caller.
    Ok(unsafe { std::slice::from_raw_parts(data, len) })
}

/// Copies `items` into the caller's array and stores their number, which alone is done if `data` is null.
///
/// # Safety
/// `data` is null or has room for `capacity` items.
pub unsafe fn write_array<T>(
    items: impl ExactSizeIterator<Item = T>,
    data: *mut T,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> Result<()> {
    let len = *required("count", count)?.write(items.len());
    if !data.is_null() {
        ensure!(len <= capacity, "capacity", "is {capacity}, but there are {len} items");
        check_array("out", data, len)?;
        // SAFETY: the array has room for `len` items.
        items.take(len).enumerate().for_each(|(i, item)| unsafe { data.add(i).write(item) });
    }
    Ok(())
}

/// # Safety
/// `text` is null or ends with a NUL, and stays unchanged for `'a`.
pub unsafe fn text<'a>(name: &str, text: *const c_char) -> Result<&'a str> {
    ensure!(!text.is_null(), name, "is null");
    // SAFETY: promised by the caller.
    unsafe { CStr::from_ptr(text) }.to_str().map_err(|error| Error::invalid(name, error))
}

/// A `repr(C)` struct that starts with `struct_size: usize`, and that later versions may extend at its end.
///
/// # Safety
/// All zeros must be a value of the type.
pub unsafe trait Growing: Sized {
    /// The size in the first version that had the struct.
    const FIRST_SIZE: usize;

    /// The caller's `struct_size`.
    ///
    /// # Safety
    /// `pointer` is null or points to at least a `struct_size`.
    unsafe fn declared_size(name: &str, pointer: *const Self) -> Result<usize> {
        ensure!(!pointer.is_null(), name, "is null");
        // SAFETY: promised by the caller.
        let size = unsafe { pointer.cast::<usize>().read_unaligned() };
        ensure!(
            (Self::FIRST_SIZE..=MAX_STRUCT_SIZE).contains(&size),
            format_args!("{name}.struct_size"),
            "is {size}; set it to the size of the struct, {}",
            size_of::<Self>()
        );
        Ok(size)
    }

    /// Fields that an older caller lacks read as zero. Those of a newer caller must be zero.
    ///
    /// # Safety
    /// `pointer` is null or points to `struct_size` bytes.
    unsafe fn read(name: &str, pointer: *const Self) -> Result<Self> {
        let mut value = MaybeUninit::<Self>::zeroed();
        // SAFETY: both sides hold `known` bytes, the caller's struct holds `size`, and zeros are a valid rest.
        unsafe {
            let size = Self::declared_size(name, pointer)?;
            let bytes = pointer.cast::<u8>();
            let known = size.min(size_of::<Self>());
            if (known..size).any(|offset| bytes.add(offset).read() != 0) {
                let what = format!("a field of {name} past byte {known}");
                return Err(Error::unsupported(what, "link a newer library, or leave that field zero"));
            }
            bytes.copy_to_nonoverlapping(value.as_mut_ptr().cast(), known);
            Ok(value.assume_init())
        }
    }

    /// Fills the caller's struct but for `struct_size`. Fields that this version lacks become zero.
    ///
    /// # Safety
    /// `out` is null or points to `struct_size` writable bytes.
    unsafe fn write(self, out: *mut Self) -> Result<()> {
        // SAFETY: both sides hold `known` bytes, and the caller's struct holds `size`.
        unsafe {
            let size = Self::declared_size("out", out)?;
            let bytes = out.cast::<u8>();
            let known = size.min(size_of::<Self>());
            bytes.copy_from_nonoverlapping((&raw const self).cast(), known);
            bytes.add(known).write_bytes(0, size - known);
            out.cast::<usize>().write_unaligned(size);
        }
        Ok(())
    }
}

/// The size of each struct when it was first released. These numbers never change.
///
/// A new field must start at or past that size, because an older caller's trailing padding may hold anything.
pub const fn first_size(name: &str) -> usize {
    match name.as_bytes() {
        b"SfaAscendOptions" => 40,
        b"SfaBatch" => 64,
        b"SfaCache" => 328,
        b"SfaCommCallbacks" => 40,
        b"SfaCoordinates" => 56,
        b"SfaLayerConfig" => 72,
        b"SfaLimits" => 48,
        b"SfaMetadata" => 400,
        b"SfaMooncakeOptions" => 80,
        b"SfaPoolResult" => 528,
        b"SfaPrefix" => 104,
        b"SfaShape" => 64,
        b"SfaTensors" => 728,
        b"SfaTopologySizes" => 72,
        b"SfaUsage" => 32,
        _ => panic!("list the new struct's size in `first_size`"),
    }
}

/// Implements [`Growing`] for structs of numbers, raw pointers and optional function pointers.
macro_rules! growing {
    ($($name:ident),+) => {$(
        const _: () = assert!(std::mem::offset_of!($name, struct_size) == 0);
        const _: () = assert!(size_of::<$name>() >= <$name as $crate::capi::arguments::Growing>::FIRST_SIZE);
        // SAFETY: zero is a value of each of those kinds of field.
        unsafe impl $crate::capi::arguments::Growing for $name {
            const FIRST_SIZE: usize = $crate::capi::arguments::first_size(stringify!($name));
        }
    )+};
}
pub(super) use growing;
