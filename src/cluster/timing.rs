//! Timing a rank's stages.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::layer::Layer;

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

pub(super) struct Timer(Option<Vec<StageTime>>);

impl Timer {
    pub fn new(on: bool) -> Self {
        Self(on.then(Vec::new))
    }

    pub fn times(&self) -> &[StageTime] {
        self.0.as_deref().unwrap_or_default()
    }

    pub fn time(
        &mut self,
        name: &'static str,
        layer: &mut Layer,
        stage: impl FnOnce(&mut Layer) -> Result<()>,
    ) -> Result<()> {
        let Some(times) = &mut self.0 else { return stage(layer) };
        layer.backend().synchronize()?;
        let start = Instant::now();
        stage(layer)?;
        let queue = start.elapsed();
        layer.backend().synchronize()?;
        let total = start.elapsed();
        match times.iter_mut().find(|time| time.name == name) {
            Some(time) => (time.queue, time.total) = (time.queue + queue, time.total + total),
            None => times.push(StageTime { name, queue, total }),
        }
        Ok(())
    }
}
