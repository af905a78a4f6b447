//! The host backends, one operation at a time.

mod against_reference;
mod case;
mod faults;
mod glue;
mod non_finite;
mod quantized_queries;
#[path = "../common/refusal.rs"]
mod refusal;
mod reproducible;
mod screening;
mod threads;
mod transformers;

use ascend_sfa::backend::{self, Backend, CpuOptions, SimdLevel};

/// Each level that this machine has, and AVX-512's tile shapes in any case.
fn levels() -> Vec<SimdLevel> {
    [SimdLevel::available(), vec![SimdLevel::Portable16]].concat()
}

fn cpu(level: SimdLevel, threads: usize) -> Box<dyn Backend> {
    backend::cpu(CpuOptions { threads: Some(threads), simd: Some(level) }).unwrap()
}

fn cpu_backends() -> Vec<Box<dyn Backend>> {
    levels().into_iter().map(|level| cpu(level, 2)).collect()
}

fn all_backends() -> impl Iterator<Item = Box<dyn Backend>> {
    cpu_backends().into_iter().chain([backend::reference()])
}

/// Checks each value to within `tolerance` of the largest finite one expected. The others must be the same.
#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, context: &str) {
    assert_eq!(actual.len(), expected.len(), "{context}");
    let largest = expected.iter().filter(|x| x.is_finite()).fold(0.0f32, |peak, x| peak.max(x.abs()));
    for (i, (&a, &e)) in actual.iter().zip(expected).enumerate() {
        let close = a == e || (a - e).abs() <= tolerance * largest || (a.is_nan() && e.is_nan());
        assert!(close, "{context}: value {i} is {a}, expected {e}");
    }
}

#[test]
fn options_that_cannot_be_served_are_refused_by_name() {
    let refusal = |options| backend::cpu(options).err().expect("refused").to_string();
    assert!(refusal(CpuOptions { threads: Some(0), simd: None }).starts_with("threads: must be from 1"));
    let foreign = if cfg!(target_arch = "aarch64") { SimdLevel::Avx2 } else { SimdLevel::Neon };
    assert!(
        refusal(CpuOptions { threads: None, simd: Some(foreign) }).contains("is not supported: use one of")
    );
}

#[test]
fn the_default_level_is_the_fastest_that_the_cpu_has() {
    let expected = if cfg!(target_arch = "aarch64") { "NEON" } else { "portable" };
    #[cfg(target_arch = "x86_64")]
    let expected = match (is_x86_feature_detected!("avx512f"), is_x86_feature_detected!("avx2")) {
        (true, _) => "AVX-512",
        (_, true) => "AVX2",
        _ => expected,
    };
    let description = backend::cpu(CpuOptions::default()).unwrap().describe();
    assert!(description.contains(expected), "{description}");
}
