//! Timing a rank's stages.

use std::time::{Duration, Instant};

use strum::VariantArray;

use crate::backend::Backend;
use crate::error::Result;
use crate::schedule::Stage;

/// The time that one rank has spent in one stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StageTime {
    /// `load`, `exchange`, `write`, `select`, `remap`, `attend` or `merge`.
    pub name: &'static str,
    /// Until the call returned: on an NPU, the host's time to queue it.
    pub queue: Duration,
    /// Until the device had finished.
    pub total: Duration,
}

/// Empty while timing is off.
#[derive(Default)]
pub(crate) struct Timer(Vec<StageTime>);

impl Timer {
    pub const LOAD: &str = "load";

    pub fn new(on: bool) -> Self {
        let names = std::iter::once(Self::LOAD).chain(Stage::VARIANTS.iter().map(<&str>::from));
        let zero = |name| StageTime { name, queue: Duration::ZERO, total: Duration::ZERO };
        Self(names.filter(|_| on).map(zero).collect())
    }

    pub fn times(&self) -> &[StageTime] {
        &self.0
    }

    /// Waits for the device, if timing is on.
    pub(super) fn start(&self, backend: &mut dyn Backend) -> Result<Option<Instant>> {
        (!self.0.is_empty()).then(|| backend.synchronize().map(|()| Instant::now())).transpose()
    }

    pub(super) fn stop(
        &mut self,
        name: &str,
        start: Option<Instant>,
        backend: &mut dyn Backend,
    ) -> Result<()> {
        let Some(start) = start else { return Ok(()) };
        let queue = start.elapsed();
        backend.synchronize()?;
        if let Some(time) = self.0.iter_mut().find(|time| time.name == name) {
            time.queue += queue;
            time.total += start.elapsed();
        }
        Ok(())
    }
}
