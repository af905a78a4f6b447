//! The few vector operations that the kernels are written in, once for each instruction set.
//!
//! The trait is our own because the kernels need three things that portable SIMD crates leave to each level
//! anyway: widening loads of bf16, f16 and int8, a maximum with a defined NaN rule, and prefetch.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512, transpose_tile};

/// An instruction set. A value of the type proves that this CPU has it.
pub trait Simd: Copy + Send + Sync + 'static {
    /// A vector of `f32`.
    type V: bytemuck::Pod;
    const LANES: usize = size_of::<Self::V>() / size_of::<f32>();

    /// Runs `work`, which must be `#[inline(always)]` all the way down, compiled for this instruction set.
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`.
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// The greater one, and NaN where `b` is NaN.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// The bits that both have.
    fn and(self, a: Self::V, b: Self::V) -> Self::V;
    /// Shifts each lane's bits left by 23, which makes its lowest ones the exponent.
    fn shift_to_exponent(self, a: Self::V) -> Self::V;
    /// The sum of the lanes, in a fixed order.
    fn sum(self, a: Self::V) -> f32;

    /// These widen the first `LANES` elements of `bytes`.
    fn widen_bf16(self, bytes: &[u8]) -> Self::V;
    fn widen_f16(self, bytes: &[u8]) -> Self::V;
    fn widen_i8(self, bytes: &[u8]) -> Self::V;

    /// Asks for the cache line at `address`, which need not be valid, in the second-level cache.
    #[inline(always)]
    fn prefetch(self, _address: usize) {}

    /// `e^x` for `x <= 0`, within a few units in the last place. It gives 1 at 0, 0 from -88 down, and keeps NaN.
    #[inline(always)]
    fn exp(self, x: Self::V) -> Self::V {
        // Adding this rounds to a whole number, and leaves it with the exponent's bias in the lowest bits.
        const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
        // ln 2 in two parts, the first so short that its multiples are exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
        let x = self.max(self.splat(-88.0), x);
        let biased = self.mul_add(x, self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDER));
        let power = self.sub(biased, self.splat(ROUNDER));
        let rest = self.mul_add(power, self.splat(-LN_2[0]), x);
        let rest = self.mul_add(power, self.splat(-LN_2[1]), rest);
        let mut series = self.splat(1.0 / 720.0);
        for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = self.mul_add(series, rest, self.splat(1.0 / factorial));
        }
        self.mul(series, self.shift_to_exponent(biased))
    }
}

/// Products of 16-bit integers, two in a lane. The vectors keep their type and only carry the bits.
pub trait Pairs: Simd {
    /// The low 16 bits of each lane of `low`, under those of `high`.
    fn pair(self, low: Self::V, high: Self::V) -> Self::V;
    /// Adds both products of each lane's pairs to its 32-bit `sum`, wrapping round.
    fn mul_add_pairs(self, a: Self::V, b: Self::V, sum: Self::V) -> Self::V;
    /// Converts 32-bit integers.
    fn to_floats(self, a: Self::V) -> Self::V;
}

/// The first bytes of `bytes`, as a register.
#[inline(always)]
pub fn load<T: bytemuck::Pod>(bytes: &[u8]) -> T {
    bytemuck::pod_read_unaligned(&bytes[..size_of::<T>()])
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub fn transpose_tile(tile: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    std::array::from_fn(|column| tile.map(|row| row[column]))
}

/// Defines methods of [`Simd`] whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)+) => {
        $(#[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the CPU has the instructions, and none of them accesses memory.
            unsafe { $body }
        })+
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
