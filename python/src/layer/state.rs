//! A layer behind a lock, and the tensors that are made for its results.

use std::sync::{Mutex, MutexGuard, TryLockError};

use ascend_sfa::Result;
use ascend_sfa::backend::ascend::Npu;
use ascend_sfa::layer::{Cache, Layer};
use ascend_sfa::memory::{DType, Device, View};
use ascend_sfa::plan::{LayerConfig, Planner};
use pyo3::prelude::*;
use pyo3::types::PySlice;

use super::arguments::{self, Any, Planes, Queries};
use crate::device::Stream;
use crate::error::{detached, invalid, require};
use crate::tensor::{Operand, check_writable, optional_view};

pub(super) struct Shared {
    pub config: LayerConfig,
    pub device: Device,
    npu: Option<Npu>,
    process: u32,
    state: Option<Mutex<State>>,
}

pub(super) struct State {
    pub layer: Layer,
    /// The tokens of each loaded step.
    tokens: Vec<usize>,
    active: usize,
}

impl State {
    pub fn load(&mut self, draft: usize, planner: &Planner) -> Result<()> {
        self.use_draft(draft)?;
        self.tokens[draft] = planner.num_tokens();
        self.layer.load_draft(draft, planner)
    }

    pub fn use_draft(&mut self, draft: usize) -> Result<()> {
        self.layer.use_draft(draft).map(|()| self.active = draft)
    }
}

impl Shared {
    pub fn new(mut layer: Layer, npu: Option<Npu>) -> Self {
        let config = *layer.config();
        let device = layer.backend().device();
        let state = State { layer, tokens: vec![0; config.limits.speculative_tokens + 1], active: 0 };
        Self { config, device, npu, process: std::process::id(), state: Some(Mutex::new(state)) }
    }

    /// Never waits: the holder may itself be waiting for the GIL.
    pub fn lock(&self) -> PyResult<MutexGuard<'_, State>> {
        require!(self.process == std::process::id(), "layer", "was made before a fork, and lost its threads");
        match self.state.as_ref().map(Mutex::try_lock) {
            Some(Ok(state)) => Ok(state),
            Some(Err(TryLockError::Poisoned(state))) => Ok(state.into_inner()),
            _ => Err(invalid("layer", "is in use by another call")),
        }
    }

    /// Runs `work` without the GIL, on torch's current stream.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut State) -> Result<T> + Send,
    ) -> PyResult<T> {
        let mut state = self.lock()?;
        let stream = Stream::current(py, self.device)?;
        let state = &mut *state;
        detached(py, || self.npu.iter().try_for_each(|npu| stream.receive(npu)).and_then(|()| work(state)))
    }

    /// Runs `stages`, which take the arguments of [`Layer::attend`], and returns `out`.
    pub fn attend<'py>(
        &self,
        q: Queries,
        [cache, topk]: [Any<'_, 'py>; 2],
        out: Option<Any<'_, 'py>>,
        stages: impl FnOnce(&mut Layer, View<'_>, Option<View<'_>>, &Cache<'_>, View<'_>, View<'_>) -> Result<()>
        + Send,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = cache.py();
        let cache = Planes::new(cache)?;
        let topk = arguments::topk(topk)?;
        let out = self.out(py, out, &q.nope)?;
        check_writable([&out])?;
        self.run(py, |state| {
            let q_nope = q.nope.view()?;
            let q_rope = optional_view(&q.rope)?;
            cache.lend(|cache| stages(&mut state.layer, q_nope, q_rope, cache, topk.view()?, out.view()?))
        })?;
        Ok(out.object(py))
    }

    /// The caller's `topk`, or a new one with as many rows as `q`.
    pub fn topk(&self, py: Python<'_>, given: Option<Any<'_, '_>>, q: &Operand) -> PyResult<Operand> {
        let made = || self.result(py, q, DType::I32, &[q.shape()[0], 1, self.config.topk_columns()], -1);
        given.map_or_else(|| arguments::topk(&made()?), arguments::topk)
    }

    /// The caller's `out`, or a new one like `q`.
    pub fn out(&self, py: Python<'_>, given: Option<Any<'_, '_>>, q: &Operand) -> PyResult<Operand> {
        given.map_or_else(|| arguments::out(&self.result(py, q, q.dtype(), q.shape(), 0)?), arguments::out)
    }

    /// The layer leaves rows past the step's tokens alone, so they get `padding` here.
    fn result<'py>(
        &self,
        py: Python<'py>,
        like: &Operand,
        dtype: DType,
        shape: &[usize],
        padding: i32,
    ) -> PyResult<Bound<'py, PyAny>> {
        let tokens = self.lock().map(|state| state.tokens[state.active])?;
        let result = like.empty(py, dtype, shape)?;
        if tokens < shape[0] {
            result.set_item(PySlice::new(py, tokens as isize, shape[0] as isize, 1), padding)?;
        }
        Ok(result)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A forked child would wait for threads that it does not have.
        if self.process != std::process::id() {
            std::mem::forget(self.state.take());
        }
    }
}
