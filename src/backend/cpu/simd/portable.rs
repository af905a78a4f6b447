//! Plain arrays, for any CPU.

use std::array::from_fn;

use super::{Pairs, Simd, load};
use crate::memory::DType;

#[derive(Clone, Copy)]
pub struct Portable<const LANES: usize>;

impl<const LANES: usize> Portable<LANES> {
    #[inline]
    fn widen(dtype: DType, bytes: &[u8]) -> [f32; LANES] {
        let mut lanes = [0.0; LANES];
        dtype.decode(&bytes[..LANES * dtype.size()], &mut lanes);
        lanes
    }
}

impl<const LANES: usize> Simd for Portable<LANES> {
    type V = [f32; LANES];

    #[inline]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline]
    fn splat(self, value: f32) -> Self::V {
        [value; LANES]
    }

    #[inline]
    fn add(self, a: Self::V, b: Self::V) -> Self::V {
        from_fn(|i| a[i] + b[i])
    }

    #[inline]
    fn sub(self, a: Self::V, b: Self::V) -> Self::V {
        from_fn(|i| a[i] - b[i])
    }

    #[inline]
    fn mul(self, a: Self::V, b: Self::V) -> Self::V {
        from_fn(|i| a[i] * b[i])
    }

    /// Rounds twice: without the instruction, a fused one is a slow library call.
    #[inline]
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V {
        from_fn(|i| a[i] * b[i] + c[i])
    }

    #[inline]
    fn max(self, a: Self::V, b: Self::V) -> Self::V {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    #[inline]
    fn and(self, a: Self::V, b: Self::V) -> Self::V {
        from_fn(|i| f32::from_bits(a[i].to_bits() & b[i].to_bits()))
    }

    #[inline]
    fn shift_to_exponent(self, a: Self::V) -> Self::V {
        a.map(|lane| f32::from_bits(lane.to_bits() << 23))
    }

    #[inline]
    fn sum(self, a: Self::V) -> f32 {
        a.iter().sum()
    }

    #[inline]
    fn widen_bf16(self, bytes: &[u8]) -> Self::V {
        from_fn(|i| f32::from_bits(u32::from(load::<u16>(&bytes[2 * i..])) << 16))
    }

    #[inline]
    fn widen_f16(self, bytes: &[u8]) -> Self::V {
        Self::widen(DType::F16, bytes)
    }

    #[inline]
    fn widen_i8(self, bytes: &[u8]) -> Self::V {
        Self::widen(DType::I8, bytes)
    }
}

impl<const LANES: usize> Pairs for Portable<LANES> {
    #[inline]
    fn pair(self, low: Self::V, high: Self::V) -> Self::V {
        from_fn(|i| f32::from_bits(low[i].to_bits() & 0xffff | high[i].to_bits() << 16))
    }

    #[inline]
    fn mul_add_pairs(self, a: Self::V, b: Self::V, sum: Self::V) -> Self::V {
        let low = |lane: f32| i32::from(lane.to_bits() as i16);
        let high = |lane: f32| lane.to_bits() as i32 >> 16;
        from_fn(|i| {
            let products = (low(a[i]) * low(b[i])).wrapping_add(high(a[i]) * high(b[i]));
            f32::from_bits(sum[i].to_bits().wrapping_add_signed(products))
        })
    }

    #[inline]
    fn to_floats(self, a: Self::V) -> Self::V {
        a.map(|lane| lane.to_bits() as i32 as f32)
    }
}
