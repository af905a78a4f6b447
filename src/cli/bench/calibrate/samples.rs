//! The operations that are timed, and the timing.

use std::time::Instant;

use serde::Serialize;
use strum::IntoStaticStr;

use crate::backend::Backend;
use crate::error::Result;
use crate::schedule::PatternKind;

/// One operation, in the terms of the time model.
#[derive(Clone, Copy, Debug, Serialize, IntoStaticStr)]
#[serde(tag = "op", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub(super) enum Operation {
    Attend { tokens: usize, heads: usize, slots: usize },
    Select { pairs: u64, keys: usize },
    Copy { bytes: usize },
    Collective { pattern: PatternKind, recv_bytes: usize },
}

/// What a sample is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Role {
    Fit,
    /// The fit does not see it, and is judged by it.
    Check,
}

impl Role {
    /// Along growing sizes, every third is kept for the check.
    pub fn of_step(step: usize) -> Self {
        if step % 3 == 1 { Self::Check } else { Self::Fit }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Sample {
    #[serde(flatten)]
    pub operation: Operation,
    pub role: Role,
    pub measured_us: f64,
}

/// The time of one call in the fastest of `rounds`, since noise only ever adds time. A round queues `calls` and
/// then waits once, as a layer does.
pub(super) fn least_us(
    backend: &mut dyn Backend,
    rounds: usize,
    calls: usize,
    call: &mut dyn FnMut(&mut dyn Backend) -> Result<()>,
) -> Result<f64> {
    let mut least = f64::INFINITY;
    for _ in 0..rounds {
        backend.synchronize()?;
        let started = Instant::now();
        (0..calls).try_for_each(|_| call(backend))?;
        backend.synchronize()?;
        least = least.min(started.elapsed().as_secs_f64() * 1e6 / calls as f64);
    }
    // A coarse clock may show no time at all, and errors are reckoned as shares of this.
    Ok(least.max(1e-3))
}
