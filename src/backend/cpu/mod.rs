//! The tuned CPU backend: threads, and SIMD that is chosen at run time.

mod attend;
mod floats;
mod keys;
mod math;
mod panels;
mod prefetch;
mod reader;
mod scratch;
mod screen;
mod select;
#[allow(unsafe_code)]
mod simd;
mod threads;
mod tiles;
mod topk;

use std::fmt;

use self::math::Math;
use self::scratch::Wave;
use self::screen::Screen;
use self::threads::Threads;
use self::tiles::Tiled;
use super::host::{Algorithms, Host, Query};
use super::{Attend, Backend, Select};
use crate::error::{Error, Result, ensure_size};
use crate::memory::View;

const MAX_THREADS: usize = 1024;

/// An instruction set of the [`cpu`] backend. Results are bit-identical within a level, not between levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SimdLevel {
    /// AVX-512F. The indexer also uses VNNI where the CPU has it, for the same results.
    Avx512,
    /// AVX2, with FMA and F16C.
    Avx2,
    /// Arm's NEON.
    Neon,
    /// Plain Rust, for any CPU.
    Portable,
    /// Plain Rust in AVX-512's tile shapes, so that any machine can test those.
    #[doc(hidden)]
    Portable16,
}

impl SimdLevel {
    /// The levels that this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        let levels = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];
        levels.into_iter().filter(|level| level.math().is_some()).collect()
    }

    fn math(self) -> Option<Box<dyn Math>> {
        Some(match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Box::new(Tiled::<_, 12>(simd::Avx512::detect()?)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Box::new(Tiled::<_, 6>(simd::Avx2::detect()?)),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Box::new(Tiled::<_, 6>(simd::Neon::detect()?)),
            Self::Portable => Box::new(Tiled::<_, 4>(simd::Portable::<4>)),
            Self::Portable16 => Box::new(Tiled::<_, 12>(simd::Portable::<16>)),
            _ => return None,
        })
    }

    /// The integer indexer, where the CPU multiplies 16-bit integers faster than floats.
    fn screen(self) -> Option<Box<dyn Screen>> {
        Some(match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Box::new(Tiled::<_, 12>(simd::Avx512::detect()?.with_vnni()?)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Box::new(Tiled::<_, 6>(simd::Avx2::detect()?)),
            Self::Portable16 => Box::new(Tiled::<_, 12>(simd::Portable::<16>)),
            _ => return None,
        })
    }
}

impl fmt::Display for SimdLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Avx512 => "AVX-512",
            Self::Avx2 => "AVX2",
            Self::Neon => "NEON",
            Self::Portable => "portable",
            Self::Portable16 => "portable, 16 lanes",
        })
    }
}

/// How the [`cpu`] backend runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuOptions {
    /// The threads to compute on, the caller's included. By default, one for each core that the process may use.
    pub threads: Option<usize>,
    /// The instruction set. By default, the fastest that the CPU has.
    pub simd: Option<SimdLevel>,
}

/// The fast backend in host memory. It accepts any type, head count, width and block size.
///
/// On one SIMD level, no bit of a result depends on the thread count, the batch or the page layout.
pub fn cpu(options: CpuOptions) -> Result<Box<dyn Backend>> {
    let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
    let threads = options.threads.unwrap_or_else(cores);
    ensure_size("threads", threads, MAX_THREADS)?;
    let level = options.simd.unwrap_or_else(|| SimdLevel::available()[0]);
    let math = level.math().ok_or_else(|| {
        Error::unsupported(format!("{level} on this CPU"), format!("use one of {:?}", SimdLevel::available()))
    })?;
    Ok(Host::boxed(Cpu {
        level,
        math,
        screen: level.screen(),
        screen_pause: 0,
        threads: Threads::new(threads),
        wave: Wave::default(),
    }))
}

struct Cpu {
    level: SimdLevel,
    math: Box<dyn Math>,
    screen: Option<Box<dyn Screen>>,
    /// The waves until screening is tried again. No result depends on it.
    screen_pause: usize,
    threads: Threads,
    wave: Wave,
}

impl Algorithms for Cpu {
    fn describe(&self) -> String {
        let threads = self.threads.workers.len();
        format!("cpu ({}, {threads} thread{})", self.level, if threads == 1 { "" } else { "s" })
    }

    fn select(&mut self, op: &Select<'_>, q_scales: Option<View<'_>>, queries: &[Query]) -> Result<()> {
        self.select_in_waves(op, q_scales, queries)
    }

    fn attend(&mut self, op: &Attend<'_>, queries: &[Query]) -> Result<()> {
        self.attend_in_waves(op, queries)
    }
}
