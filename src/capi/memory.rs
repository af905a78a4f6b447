//! Tensors, caches, and memory for programs that have no allocator for the device.

use std::ffi::c_void;
use std::fmt::Display;
use std::mem::MaybeUninit;

use super::arguments::{Growing, array, create, growing, required, unknown};
use super::layer::SfaLayer;
use super::{SfaStatus, destroy, guard};
use crate::error::{Error, Result, ensure, reserve};
use crate::layer::Cache;
use crate::memory::{Buffer, DType, Device, View};
use crate::plan::Plane;

pub const SFA_DTYPE_BF16: u32 = 0;
pub const SFA_DTYPE_F16: u32 = 1;
pub const SFA_DTYPE_F32: u32 = 2;
pub const SFA_DTYPE_I32: u32 = 3;
pub const SFA_DTYPE_I8: u32 = 4;

const DTYPES: [(u32, DType); 5] = [
    (SFA_DTYPE_BF16, DType::Bf16),
    (SFA_DTYPE_F16, DType::F16),
    (SFA_DTYPE_F32, DType::F32),
    (SFA_DTYPE_I32, DType::I32),
    (SFA_DTYPE_I8, DType::I8),
];

pub(super) fn dtype(name: impl Display, code: u32) -> Result<DType> {
    let found = DTYPES.into_iter().find(|&(listed, _)| listed == code);
    found.map(|(_, dtype)| dtype).ok_or_else(|| unknown(name, code, "SFA_DTYPE_"))
}

/// Memory of a layer's backend.
pub struct SfaBuffer(Buffer);

/// A borrowed tensor in the backend's memory. With 0 axes it is absent.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SfaTensor {
    /// Aligned to the element. It must stay valid until the work queued on it has run.
    pub data: *mut c_void,
    /// An `SFA_DTYPE_`.
    pub dtype: u32,
    pub axes: u32,
    pub shape: [usize; 4],
    /// In elements. All zero means dense.
    pub strides: [usize; 4],
}

/// One layer's paged caches on one rank. `sfa_layer_cache_layout` gives their types and shapes.
#[repr(C)]
pub struct SfaCache {
    pub struct_size: usize,
    /// The latent and the rope cache. The second is absent at rope width 0 and with int8, whose rows are packed.
    pub main: [SfaTensor; 2],
    /// The indexer's keys, and with int8 their scales. A layer without an indexer needs neither.
    pub index: [SfaTensor; 2],
    /// With pooled index keys, in a layer that has an indexer and writes its caches: the tokens of unfinished pools.
    pub index_tail: SfaTensor,
}

growing!(SfaCache);

/// The views of an [`SfaCache`]: the main tensors and the indexer's, each with how many are present.
pub(super) struct Planes<'a>([([View<'a>; 3], usize); 2]);

impl Planes<'_> {
    /// # Safety
    /// `cache` is null, or describes memory on `device`.
    pub(super) unsafe fn read(cache: *const SfaCache, device: Device) -> Result<Self> {
        // SAFETY: promised by the caller.
        let cache = unsafe { SfaCache::read("cache", cache) }?;
        let planes = |name, [first, second]: [SfaTensor; 2], last: SfaTensor| {
            // SAFETY: promised by the caller.
            let mut views =
                unsafe { [first.view(name, device)?, second.view(name, device)?, last.view(name, device)?] };
            ensure!(views[0].is_some() || views[1].is_none(), name, "has a second tensor but no first");
            if views[1].is_none() {
                views.swap(1, 2);
            }
            Ok((views.map(|view| view.unwrap_or(View::of_bytes(&[]))), views.iter().flatten().count()))
        };
        let main = planes("cache.main", cache.main, SfaTensor::ABSENT)?;
        Ok(Self([main, planes("cache.index", cache.index, cache.index_tail)?]))
    }

    pub(super) fn cache(&self) -> Cache<'_> {
        let [main, index] = self.0.each_ref().map(|(views, present)| &views[..*present]);
        Cache { main, index }
    }
}

impl SfaTensor {
    const ABSENT: Self =
        Self { data: std::ptr::null_mut(), dtype: 0, axes: 0, shape: [0; 4], strides: [0; 4] };

    /// # Safety
    /// The tensor describes memory on `device`, as [`View::from_raw`] requires.
    pub(super) unsafe fn view<'a>(&self, name: &str, device: Device) -> Result<Option<View<'a>>> {
        let axes = self.axes as usize;
        if axes == 0 {
            return Ok(None);
        }
        ensure!(axes <= self.shape.len(), name, "has {axes} axes; the most is {}", self.shape.len());
        let dtype = dtype(format_args!("{name}.dtype"), self.dtype)?;
        let shape = &self.shape[..axes];
        let mut strides = self.strides;
        if strides[..axes].iter().all(|&stride| stride == 0) {
            strides[axes - 1] = 1;
            (1..axes).rev().for_each(|axis| strides[axis - 1] = strides[axis].saturating_mul(shape[axis]));
        }
        // SAFETY: promised by the caller.
        let view = unsafe { View::from_raw(self.data.cast(), device, dtype, shape, &strides[..axes]) };
        view.map(Some).map_err(|error| Error::invalid(name, error))
    }
}

/// Describes the dense caches for `blocks` block ids. The caller then sets each `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_layer_cache_layout(
    layer: Option<&SfaLayer>,
    blocks: usize,
    out: *mut SfaCache,
) -> SfaStatus {
    guard(|| {
        let config = required("layer", layer)?.0.config();
        let describe = |plane: Option<(Plane, [usize; 3])>| {
            let Some((plane, [pages, rows, width])) = plane else { return SfaTensor::ABSENT };
            let (dtype, _) =
                DTYPES.into_iter().find(|&(_, dtype)| dtype == plane.dtype).expect("all are listed");
            SfaTensor { dtype, axes: 3, shape: [pages, rows, width, 0], ..SfaTensor::ABSENT }
        };
        let [main, mut index] = config.cache_shapes(blocks)?;
        let index_tail = describe(config.tails().and_then(|_| index.pop()));
        let [main, index] =
            [main, index].map(|planes| std::array::from_fn(|place| describe(planes.get(place).copied())));
        // SAFETY: the module's contract.
        unsafe { SfaCache { struct_size: 0, main, index, index_tail }.write(out) }
    })
}

/// Allocates memory of the layer's backend, with unspecified contents. Destroy it before the layer.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_buffer_create(
    layer: Option<&mut SfaLayer>,
    bytes: usize,
    out: Option<&mut MaybeUninit<*mut SfaBuffer>>,
) -> SfaStatus {
    guard(|| create(out, || required("layer", layer)?.0.backend().allocate(bytes).map(SfaBuffer)))
}

/// Waits for queued work, then frees the memory.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_buffer_destroy(buffer: Option<Box<SfaBuffer>>) {
    destroy(buffer);
}

/// Its address, aligned to 64 bytes; null for null.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_buffer_data(buffer: Option<&SfaBuffer>) -> *mut c_void {
    buffer.map_or(std::ptr::null_mut(), |buffer| buffer.0.bytes().address().cast())
}

/// # Safety
/// As for [`View::from_raw`].
unsafe fn bytes_on<'a>(name: &str, device: Device, address: *const c_void, bytes: usize) -> Result<View<'a>> {
    // SAFETY: promised by the caller.
    let view = unsafe { View::from_raw(address.cast_mut().cast(), device, DType::I8, &[bytes], &[1]) };
    view.map_err(|error| Error::invalid(name, error))
}

/// Queues a copy from the host into the backend's memory. `source` is free again on return.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_layer_upload(
    layer: Option<&mut SfaLayer>,
    target: *mut c_void,
    source: *const c_void,
    bytes: usize,
) -> SfaStatus {
    guard(|| {
        let backend = required("layer", layer)?.0.backend();
        // SAFETY: the module's contract.
        unsafe {
            backend.upload(
                bytes_on("target", backend.device(), target, bytes)?,
                array("source", source.cast(), bytes)?,
            )
        }
    })
}

/// Waits for queued work, then copies from the backend's memory to the host. A failure leaves `target` alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_layer_download(
    layer: Option<&mut SfaLayer>,
    target: *mut c_void,
    source: *const c_void,
    bytes: usize,
) -> SfaStatus {
    guard(|| {
        let backend = required("layer", layer)?.0.backend();
        // SAFETY: the module's contract.
        let source = unsafe { bytes_on("source", backend.device(), source, bytes) }?;
        if bytes == 0 {
            return Ok(());
        }
        ensure!(!target.is_null(), "target", "is null");
        // The target may be uninitialised, so it cannot be a slice, and a failure must leave it as it was.
        let mut copy = reserve(bytes, "a download")?;
        copy.resize(bytes, 0);
        backend.download(&mut copy, source)?;
        // SAFETY: the module's contract.
        unsafe { target.cast::<u8>().copy_from_nonoverlapping(copy.as_ptr(), bytes) };
        Ok(())
    })
}
