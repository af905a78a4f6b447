//! The two-phase aclnn protocol, and the descriptors that a call's arguments become.

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::ptr;

use super::Libraries;
use super::library::{Function, Library, Nullable, functions};
use super::sys::{self, aclIntArray, aclScalar, aclTensor, aclTensorList};
use super::tensor::{Scalar, Tensor};
use crate::error::Result;

/// What aclnn asks of a tensor's base address.
const ALIGNMENT: usize = 32;

functions! {
    /// libnnopbase.so.
    Descriptors {
        aclCreateTensor: aclCreateTensor_fn,
        aclCreateScalar: aclCreateScalar_fn,
        aclCreateTensorList: aclCreateTensorList_fn,
        aclDestroyTensor: aclDestroyTensor_fn,
        aclDestroyScalar: aclDestroyScalar_fn,
        aclDestroyTensorList: aclDestroyTensorList_fn,
        aclDestroyAclOpExecutor: aclDestroyAclOpExecutor_fn,
    }
}

/// Both phases of an operator, from one library.
pub struct Operator<Plan: Nullable> {
    pub name: &'static str,
    pub file: PathBuf,
    pub(super) plan: Function<Plan>,
    pub(super) launch: Function<sys::aclnnLaunch_fn>,
}

impl<Plan: Nullable> Operator<Plan> {
    /// # Safety
    /// `Plan` must be the type of this library's first phase.
    pub(super) unsafe fn load(library: &Library, name: &'static str) -> Option<Self> {
        // SAFETY: the caller vouches for the first phase, and the second has one type everywhere.
        let (plan, launch) = unsafe { (library.function(&first_phase(name))?, library.function(name)?) };
        Some(Self { name, file: library.path().to_owned(), plan, launch })
    }
}

pub fn first_phase(name: &str) -> String {
    format!("{name}GetWorkspaceSize")
}

/// Queues an operator in a job. The arguments are those of its first phase, less the last two.
macro_rules! launch {
    ($job:expr, $operator:expr, $($argument:expr),+ $(,)?) => {{
        use $crate::cann::call::{Call, Lower};
        let operator = $operator;
        let mut call = Call::new($job.libraries());
        let mut bytes = 0;
        let mut executor = std::ptr::null_mut();
        // SAFETY: the types are the declaration's, and `call` keeps the descriptors until after the launch.
        let status = unsafe {
            (operator.plan)($(Lower::lower($argument, &mut call)?,)+ &mut bytes, &mut executor)
        };
        // SAFETY: these are the results of this operator's first phase.
        unsafe { $job.second_phase(operator.name, operator.launch, status, bytes, executor) }
    }};
}
pub(super) use launch;

/// The descriptors of one call.
pub struct Call<'a> {
    libraries: &'a Libraries,
    tensors: Vec<*const aclTensor>,
    scalars: Vec<*const aclScalar>,
    lists: Vec<*const aclTensorList>,
}

impl<'a> Call<'a> {
    pub fn new(libraries: &'a Libraries) -> Self {
        Self { libraries, tensors: Vec::new(), scalars: Vec::new(), lists: Vec::new() }
    }

    fn created<T>(&self, call: &str, descriptor: *mut T) -> Result<*mut T> {
        if descriptor.is_null() { Err(self.libraries.runtime.failure(call, -1)) } else { Ok(descriptor) }
    }

    fn tensor(&mut self, tensor: Tensor) -> Result<*mut aclTensor> {
        let tensor = tensor.with_plain_unit_axes();
        let wide = |values: &[usize]| -> [i64; 4] {
            std::array::from_fn(|i| values.get(i).map_or(0, |&n| n as i64))
        };
        let shape = wide(tensor.shape());
        let strides = wide(tensor.strides());
        let axes = tensor.shape().len();
        let skew = tensor.address().addr() % ALIGNMENT;
        let offset = skew / tensor.dtype().size();
        let span = [(offset + tensor.span()) as i64];
        let storage = if offset == 0 && tensor.is_dense() { &shape[..axes] } else { &span };
        // SAFETY: the arrays have the stated lengths and are copied. Allocations are aligned, so the base is
        // in one.
        let descriptor = unsafe {
            (self.libraries.descriptors.aclCreateTensor)(
                shape.as_ptr(),
                axes as u64,
                tensor.dtype().code(),
                strides.as_ptr(),
                offset as i64,
                sys::ACL_FORMAT_ND,
                storage.as_ptr(),
                storage.len() as u64,
                tensor.address().wrapping_sub(skew).cast(),
            )
        };
        self.created("aclCreateTensor", descriptor).inspect(|&descriptor| self.tensors.push(descriptor))
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let api = &self.libraries.descriptors;
        // SAFETY: each descriptor is ours and is listed once. These calls only free host memory.
        unsafe {
            self.tensors.iter().for_each(|&tensor| _ = (api.aclDestroyTensor)(tensor));
            self.scalars.iter().for_each(|&scalar| _ = (api.aclDestroyScalar)(scalar));
            self.lists.iter().for_each(|&list| _ = (api.aclDestroyTensorList)(list));
        }
    }
}

/// A value that can be passed as the C type `C`.
pub trait Lower<C> {
    fn lower(self, call: &mut Call<'_>) -> Result<C>;
}

/// An optional argument that is left out.
#[derive(Clone, Copy)]
pub struct Absent;

macro_rules! lower {
    ($($rust:ty => $c:ty, |$value:pat_param, $call:pat_param| $body:expr;)+) => {
        $(impl Lower<$c> for $rust {
            fn lower(self, $call: &mut Call<'_>) -> Result<$c> {
                let $value = self;
                $body
            }
        })+
    };
}

lower! {
    i64 => i64, |value, _| Ok(value);
    f32 => f32, |value, _| Ok(value);
    f32 => f64, |value, _| Ok(value.into());
    bool => bool, |value, _| Ok(value);
    // The operators declare their strings mutable but only read them.
    &'static CStr => *mut c_char, |text, _| Ok(text.as_ptr().cast_mut());
    Absent => *const aclTensor, |_, _| Ok(ptr::null());
    Absent => *const aclIntArray, |_, _| Ok(ptr::null());
    Tensor => *mut aclTensor, |tensor, call| call.tensor(tensor);
    Tensor => *const aclTensor, |tensor, call| Ok(call.tensor(tensor)?);
    Option<Tensor> => *mut aclTensor, |given, call| given.map_or(Ok(ptr::null_mut()), |t| t.lower(call));
    Option<Tensor> => *const aclTensor, |given, call| given.map_or(Ok(ptr::null()), |t| t.lower(call));
}

impl Lower<*const aclScalar> for Scalar {
    fn lower(self, call: &mut Call<'_>) -> Result<*const aclScalar> {
        let mut number = self;
        let (value, dtype) = match &mut number {
            Self::Int(value) => (ptr::from_mut(value).cast(), sys::ACL_INT32),
            Self::Long(value) => (ptr::from_mut(value).cast(), sys::ACL_INT64),
            Self::Float(value) => (ptr::from_mut(value).cast(), sys::ACL_FLOAT),
        };
        // SAFETY: the value has the stated type, and is copied.
        let scalar = unsafe { (call.libraries.descriptors.aclCreateScalar)(value, dtype) };
        call.scalars.push(call.created("aclCreateScalar", scalar)?);
        Ok(scalar)
    }
}

impl Lower<*const aclTensorList> for &[Tensor] {
    fn lower(self, call: &mut Call<'_>) -> Result<*const aclTensorList> {
        let first = call.tensors.len();
        self.iter().try_for_each(|&tensor| call.tensor(tensor).map(drop))?;
        let members = &call.tensors[first..];
        // SAFETY: the array has the stated length, and is copied.
        let list = unsafe {
            (call.libraries.descriptors.aclCreateTensorList)(members.as_ptr(), members.len() as u64)
        };
        call.lists.push(call.created("aclCreateTensorList", list)?);
        // The list now owns its members.
        call.tensors.truncate(first);
        Ok(list)
    }
}
