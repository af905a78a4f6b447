//! What must hold of a layer's loaded step for a graph to be replayed on it.
//!
//! A graph freezes sizes and addresses, and reads the step's lists anew. Lists of another shape, or block ids
//! past the captured caches, would send its operators outside their tensors.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::{Error, Result, ensure};
use crate::plan::GraphShape;

#[derive(Clone, Copy)]
struct Step {
    shape: Option<GraphShape>,
    /// One more than its highest block id.
    blocks_needed: usize,
}

#[derive(Clone, Copy, Default)]
struct Contents {
    /// How often the lists have been loaded.
    loads: u64,
    step: Option<Step>,
}

/// What one set of a layer's lists holds now. Clones share it, which is how a graph sees later loads.
#[derive(Clone, Default)]
pub struct StepRecord(Arc<Mutex<Contents>>);

impl StepRecord {
    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A load begins, and may fail.
    pub fn clear(&self) {
        self.contents().step = None;
    }

    /// A load has succeeded.
    pub fn set(&self, shape: Option<GraphShape>, blocks_needed: usize) {
        let mut contents = self.contents();
        contents.loads += 1;
        contents.step = Some(Step { shape, blocks_needed });
    }
}

struct CapturedStep {
    record: StepRecord,
    at_capture: Contents,
    /// The block ids in the smallest of the captured caches.
    cache_blocks: usize,
}

impl CapturedStep {
    fn check(&self) -> Result<()> {
        let now = *self.record.contents();
        let Some(step) = now.step else {
            return Err(Error::invalid("replay", "the layer's last `load` failed; load a step first"));
        };
        match self.at_capture.step.and_then(|captured| captured.shape) {
            Some(captured) => ensure!(
                step.shape == Some(captured),
                "replay",
                "the graph was captured for {captured:?}, but the loaded step has {}",
                step.shape.map_or("no graph shape".to_owned(), |shape| format!("{shape:?}"))
            ),
            None => ensure!(
                now.loads == self.at_capture.loads,
                "replay",
                "the captured step had no graph shape, and another has been loaded since; \
                 give the batch a `GraphShape`"
            ),
        }
        ensure!(
            step.blocks_needed <= self.cache_blocks,
            "replay",
            "the loaded step uses block id {}, but a captured cache holds only {} blocks",
            step.blocks_needed - 1,
            self.cache_blocks
        );
        Ok(())
    }
}

/// The steps whose work one graph holds: one for each layer object and draft step.
#[derive(Default)]
pub(super) struct CapturedSteps(Vec<CapturedStep>);

impl CapturedSteps {
    pub fn add(&mut self, record: &StepRecord, cache_blocks: usize) {
        match self.0.iter_mut().find(|known| Arc::ptr_eq(&known.record.0, &record.0)) {
            Some(known) => known.cache_blocks = known.cache_blocks.min(cache_blocks),
            None => {
                let at_capture = *record.contents();
                self.0.push(CapturedStep { record: record.clone(), at_capture, cache_blocks });
            }
        }
    }

    pub fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(CapturedStep::check)
    }
}
