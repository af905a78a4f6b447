//! NEON. A vector is two registers, so that AVX2's tile shape fills the 32 that there are.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Simd, intrinsics, load};

type Pair = [float32x4_t; 2];

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

macro_rules! both {
    ($intrinsic:ident($($pair:ident),+)) => {
        [$intrinsic($($pair[0]),+), $intrinsic($($pair[1]),+)]
    };
}

impl Simd for Neon {
    type V = Pair;

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    intrinsics! {
        fn splat(value: f32) -> Pair { [vdupq_n_f32(value); 2] }
        fn add(a: Pair, b: Pair) -> Pair { both!(vaddq_f32(a, b)) }
        fn sub(a: Pair, b: Pair) -> Pair { both!(vsubq_f32(a, b)) }
        fn mul(a: Pair, b: Pair) -> Pair { both!(vmulq_f32(a, b)) }
        fn mul_add(a: Pair, b: Pair, c: Pair) -> Pair { both!(vfmaq_f32(c, a, b)) }
        fn max(a: Pair, b: Pair) -> Pair { both!(vmaxq_f32(a, b)) }
        fn and(a: Pair, b: Pair) -> Pair {
            let a = both!(vreinterpretq_u32_f32(a));
            let b = both!(vreinterpretq_u32_f32(b));
            bytemuck::cast(both!(vandq_u32(a, b)))
        }
        fn shift_to_exponent(a: Pair) -> Pair {
            let [low, high] = both!(vreinterpretq_u32_f32(a));
            bytemuck::cast([vshlq_n_u32::<23>(low), vshlq_n_u32::<23>(high)])
        }
        fn sum(a: Pair) -> f32 { vaddvq_f32(vaddq_f32(a[0], a[1])) }
        fn widen_bf16(bytes: &[u8]) -> Pair {
            let halves: uint16x8_t = load(bytes);
            bytemuck::cast([vshll_n_u16::<16>(vget_low_u16(halves)), vshll_high_n_u16::<16>(halves)])
        }
        fn widen_f16(bytes: &[u8]) -> Pair {
            let (low, high);
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) load::<uint16x8_t>(bytes),
                low = out(vreg) low,
                high = out(vreg) high,
                options(pure, nomem, nostack),
            );
            [low, high]
        }
        fn widen_i8(bytes: &[u8]) -> Pair {
            let shorts = vmovl_s8(load(bytes));
            [vcvtq_f32_s32(vmovl_s16(vget_low_s16(shorts))), vcvtq_f32_s32(vmovl_high_s16(shorts))]
        }
        fn prefetch(address: usize) -> () {
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
        }
    }
}
