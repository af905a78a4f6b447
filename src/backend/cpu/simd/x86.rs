//! AVX2 and AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Pairs, Simd, intrinsics, load};

#[inline(always)]
pub fn transpose_tile(tile: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    let [mut a, mut b, mut c, mut d]: [__m128; 4] = bytemuck::cast(tile);
    // SAFETY: every x86-64 CPU has SSE.
    unsafe { _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
    bytemuck::cast([a, b, c, d])
}

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type V = __m256;

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { with_avx2(work) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn and(a: __m256, b: __m256) -> __m256 { _mm256_and_ps(a, b) }
        fn shift_to_exponent(a: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)))
        }
        fn sum(a: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn widen_bf16(bytes: &[u8]) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(load(bytes))))
        }
        fn widen_f16(bytes: &[u8]) -> __m256 { _mm256_cvtph_ps(load(bytes)) }
        fn widen_i8(bytes: &[u8]) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load(bytes))))
        }
        fn prefetch(address: usize) -> () { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
    }
}

/// In assembly, because the compiler reorders the sums of integer intrinsics until a tile's registers spill.
/// It would do the same to a block marked `pure`.
#[inline]
#[target_feature(enable = "avx2")]
fn mul_add_pairs_in_order(a: __m256, b: __m256, mut sum: __m256) -> __m256 {
    // SAFETY: both instructions belong to AVX2, and touch only these registers.
    unsafe {
        asm!(
            "vpmaddwd {products}, {a}, {b}",
            "vpaddd {sum}, {sum}, {products}",
            a = in(ymm_reg) a,
            b = in(ymm_reg) b,
            sum = inout(ymm_reg) sum,
            products = out(ymm_reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl Pairs for Avx2 {
    intrinsics! {
        fn pair(low: __m256, high: __m256) -> __m256 {
            let high = _mm256_slli_epi32::<16>(_mm256_castps_si256(high));
            _mm256_castsi256_ps(_mm256_blend_epi16::<0b1010_1010>(_mm256_castps_si256(low), high))
        }
        fn mul_add_pairs(a: __m256, b: __m256, sum: __m256) -> __m256 { mul_add_pairs_in_order(a, b, sum) }
        fn to_floats(a: __m256) -> __m256 { _mm256_cvtepi32_ps(_mm256_castps_si256(a)) }
    }
}

/// AVX-512F, and its instructions for neural networks if `VNNI`.
#[derive(Clone, Copy)]
pub struct Avx512<const VNNI: bool>(Avx2);

impl Avx512<false> {
    pub fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avx512f")).map(Self)
    }

    pub fn with_vnni(self) -> Option<Avx512<true>> {
        is_x86_feature_detected!("avx512vnni").then_some(Avx512(self.0))
    }
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type V = __m512;

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f")]
        fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx512f,avx512vnni")]
        fn with_vnni<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { if VNNI { with_vnni(work) } else { with_avx512(work) } }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn and(a: __m512, b: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(a), _mm512_castps_si512(b)))
        }
        fn shift_to_exponent(a: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)))
        }
        fn widen_bf16(bytes: &[u8]) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(load(bytes))))
        }
        fn widen_f16(bytes: &[u8]) -> __m512 { _mm512_cvtph_ps(load(bytes)) }
        fn widen_i8(bytes: &[u8]) -> __m512 { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load(bytes))) }
    }

    /// Not `_mm512_reduce_add_ps`, whose order is the compiler's choice at each call.
    #[inline(always)]
    fn sum(self, a: __m512) -> f32 {
        let [low, high]: [__m256; 2] = bytemuck::cast(a);
        self.0.sum(self.0.add(low, high))
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        self.0.prefetch(address);
    }
}

impl Pairs for Avx512<true> {
    intrinsics! {
        fn pair(low: __m512, high: __m512) -> __m512 {
            let low = _mm512_and_si512(_mm512_castps_si512(low), _mm512_set1_epi32(0xffff));
            _mm512_castsi512_ps(_mm512_or_si512(low, _mm512_slli_epi32::<16>(_mm512_castps_si512(high))))
        }
        fn mul_add_pairs(a: __m512, b: __m512, sum: __m512) -> __m512 {
            let sum = _mm512_castps_si512(sum);
            _mm512_castsi512_ps(_mm512_dpwssd_epi32(sum, _mm512_castps_si512(a), _mm512_castps_si512(b)))
        }
        fn to_floats(a: __m512) -> __m512 { _mm512_cvtepi32_ps(_mm512_castps_si512(a)) }
    }
}
