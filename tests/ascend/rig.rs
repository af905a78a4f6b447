//! Installations to test on, and a way to run one operation on any backend with awkward strides.
#![allow(unsafe_code)]

use ascend_sfa::Result;
use ascend_sfa::backend::ascend::{Cann, Kernels, Location, Npu, Options};
use ascend_sfa::backend::{Backend, reference};
use ascend_sfa::memory::{DType, Tensor, View};
use fastrand::Rng;

use crate::emulator::{self, Package};

pub fn cann(package: Package, kernels: bool) -> Cann {
    let kernels = if kernels { Kernels::At(emulator::kernels()) } else { Kernels::Off };
    let cann = Cann::load(&Location::new(emulator::home(package), kernels.clone())).unwrap();
    assert_eq!(cann.has_kernels(), kernels != Kernels::Off, "{:?}", cann.report());
    cann
}

pub fn npu(package: Package, kernels: bool) -> Npu {
    Npu::open(&cann(package, kernels), 0, Options::default()).unwrap()
}

pub fn floats(dtype: DType, shape: &[usize], mut value: impl FnMut() -> f32) -> Tensor {
    let values: Vec<_> = (0..shape.iter().product()).map(|_| value()).collect();
    Tensor::from_f32(dtype, shape, &values).unwrap()
}

pub fn uniform(dtype: DType, shape: &[usize], rng: &mut Rng) -> Tensor {
    let range = if dtype.is_float() { 1.0 } else { 100.0 };
    floats(dtype, shape, || (rng.f32() * 2.0 - 1.0) * range)
}

pub fn ints(shape: &[usize], values: &[i32]) -> Tensor {
    Tensor::from_slice(shape, values).unwrap()
}

/// An output that shows where it was not written: NaN, or a large integer.
pub fn unwritten(dtype: DType, shape: &[usize]) -> Tensor {
    let mut tensor = Tensor::zeros(dtype, shape).unwrap();
    tensor.bytes_mut().chunks_mut(2).for_each(|pair| pair.copy_from_slice(&[0xff, 0x7f][..pair.len()]));
    tensor
}

/// Compares floats. An NPU may give any log-sum-exp up to -1e38 for -inf.
#[track_caller]
pub fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f32, case: &str) {
    for (i, (found, expected)) in found.to_f32().into_iter().zip(expected.to_f32()).enumerate() {
        let close = if expected == f32::NEG_INFINITY {
            found <= -1e38
        } else {
            (found - expected).abs() <= tolerance
        };
        assert!(close, "{case}: element {i} is {found}, expected {expected}");
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Strides {
    Dense,
    /// Dense, but aligned only to the element.
    Shifted,
    /// Also with gaps between rows.
    Padded,
    /// Also with gaps between elements.
    Spread,
}

pub const STRIDES: [Strides; 4] = [Strides::Dense, Strides::Shifted, Strides::Padded, Strides::Spread];

impl Strides {
    /// The strides of a tensor, the place of each element, and the elements that its buffer must hold.
    fn lay_out(self, shape: &[usize]) -> (Vec<usize>, Vec<usize>, usize) {
        let (first, gap, mut stride) = match self {
            Self::Dense => (0, 0, 1),
            // Lists are dense by contract.
            Self::Shifted => (3, 0, 1),
            _ if shape.len() == 1 => (1, 0, 1),
            Self::Padded => (1, 3, 1),
            Self::Spread => (5, 1, 2),
        };
        let mut strides = vec![0; shape.len()];
        for axis in (0..shape.len()).rev() {
            strides[axis] = stride;
            stride = stride * shape[axis] + gap;
        }
        let along = |places: Vec<usize>, (&n, &stride): (&usize, &usize)| {
            places.into_iter().flat_map(|place| (0..n).map(move |i| place + i * stride)).collect()
        };
        let places = shape.iter().zip(&strides).fold(vec![first], along);
        (strides, places, first + stride + 1)
    }

    /// Runs `operation` on copies of `tensors` in the backend's memory, and returns what they hold
    /// afterwards. Nothing between their elements may change.
    pub fn run<const N: usize>(
        self,
        backend: &mut dyn Backend,
        tensors: &[Tensor; N],
        operation: impl Fn(&mut dyn Backend, [View<'_>; N]) -> Result<()>,
    ) -> Result<[Tensor; N]> {
        let layouts = tensors.each_ref().map(|tensor| self.lay_out(tensor.shape()));
        let stored = |tensor: &Tensor, (_, places, len): &(_, Vec<usize>, usize)| {
            let (size, mut stored) = (tensor.dtype().size(), unwritten(tensor.dtype(), &[*len]));
            let (bytes, values) = (stored.bytes_mut(), tensor.bytes().chunks(size));
            places
                .iter()
                .zip(values)
                .for_each(|(place, value)| bytes[place * size..][..size].copy_from_slice(value));
            stored
        };
        let mut buffers = Vec::new();
        for (tensor, layout) in tensors.iter().zip(&layouts) {
            let stored = stored(tensor, layout);
            buffers.push(backend.allocate(stored.bytes().len())?);
            backend.upload(buffers.last().unwrap().bytes(), stored.bytes())?;
        }
        let views = std::array::from_fn(|i| {
            let ((strides, places, _), dtype) = (&layouts[i], tensors[i].dtype());
            let first =
                buffers[i].bytes().address().wrapping_add(places.first().unwrap_or(&0) * dtype.size());
            // SAFETY: the buffer holds every place, and outlives the view.
            unsafe { View::from_raw(first, backend.device(), dtype, tensors[i].shape(), strides) }.unwrap()
        });
        operation(backend, views)?;
        let mut results = tensors.clone();
        for ((result, layout), buffer) in results.iter_mut().zip(&layouts).zip(&buffers) {
            let (size, mut bytes) = (result.dtype().size(), vec![0; buffer.len()]);
            backend.download(&mut bytes, buffer.bytes())?;
            let values = result.bytes_mut().chunks_mut(size);
            values
                .zip(&layout.1)
                .for_each(|(value, place)| value.copy_from_slice(&bytes[place * size..][..size]));
            assert!(bytes == stored(result, layout).bytes(), "a gap of {result:?} was written");
        }
        Ok(results)
    }
}

/// Runs `operation` on the reference, and on `backend` with each kind of strides. `check` gets the case's
/// name, what the backend left in the tensors, and what the reference did.
pub fn compare<const N: usize>(
    backend: &mut dyn Backend,
    tensors: &[Tensor; N],
    operation: impl Fn(&mut dyn Backend, [View<'_>; N]) -> Result<()>,
    check: impl Fn(&str, &[Tensor; N], &[Tensor; N]),
) {
    let expected = Strides::Dense.run(reference().as_mut(), tensors, &operation).unwrap();
    for strides in STRIDES {
        let case = format!("{strides:?} {tensors:?} on {}", backend.describe());
        let found =
            strides.run(backend, tensors, &operation).unwrap_or_else(|error| panic!("{case}: {error}"));
        check(&case, &found, &expected);
    }
}

/// A `check` for [`compare`].
pub fn identical<const N: usize>(case: &str, found: &[Tensor; N], expected: &[Tensor; N]) {
    (0..N).for_each(|i| assert!(found[i] == expected[i], "{case}: tensor {i} differs"));
}
