//! `Layer`.

mod arguments;
mod state;

pub(crate) use arguments::Planes;
use arguments::{Any, Indexer, Keys, Queries, required};
use ascend_sfa::Error;
use ascend_sfa::backend::{self, ascend};
use ascend_sfa::layer::{self, Arguments};
use ascend_sfa::memory::Device;
use ascend_sfa::plan::Plane;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use state::Shared;

use crate::config::LayerConfig;
use crate::convert::{self, choice, optional_size, record, size};
use crate::device::{Stream, cpu};
use crate::error::{detached, invalid, raise, require, text_of};
use crate::planner::Planner;
use crate::tensor::{Library, check_writable, optional_view};

/// Runs the attention layers of a model on one rank: `load` once a step, then `forward` or its stages for each.
///
/// Every rank must make the same calls, even one without tokens. Tensors hold this rank's tokens in the order of
/// `Planner.rows`, and this rank's heads. `device` is the CPU by default, and picks the backend unless that is
/// `reference`. On an NPU, `gather_index_keys` gathers a sharded indexer cache even where exact scores could be
/// merged, and `merge_rounded_scores` merges even by 16-bit scores, which may select other keys.
#[pyclass(module = "ascend_sfa", frozen)]
pub(crate) struct Layer(Shared);

impl Layer {
    /// Runs `work` without the GIL, on torch's current stream.
    pub(crate) fn with_rust_layer<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut layer::Layer) -> ascend_sfa::Result<T> + Send,
    ) -> PyResult<T> {
        self.0.run(py, |state| work(&mut state.layer))
    }
}

#[pymethods]
impl Layer {
    #[new]
    #[pyo3(signature = (
        config, rank=0, communicator=None, *, device=None, backend=None, threads=None, gather_index_keys=false,
        merge_rounded_scores=false
    ))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        config: &Bound<'_, LayerConfig>,
        rank: i64,
        communicator: Option<Any<'_, '_>>,
        device: Option<Any<'_, '_>>,
        backend: Option<&str>,
        threads: Option<i64>,
        gather_index_keys: bool,
        merge_rounded_scores: bool,
    ) -> PyResult<Self> {
        let py = config.py();
        let config = config.get().0;
        let rank = size("rank", rank)?;
        let threads = optional_size("threads", threads)?;
        let device = device.map_or(Ok(Device::Host), |device| convert::device("device", device))?;
        if let Some(name) = backend {
            let on_host = choice("backend", name, &[("cpu", true), ("reference", true), ("ascend", false)])?;
            require!(
                on_host == (device == Device::Host),
                "backend",
                "'{name}' does not run on device {device}"
            );
        }
        let communicator = crate::communicator::for_layer(communicator, config.topology, rank, device)?;
        let stream = Stream::current(py, device)?;
        let mut options = ascend::Options::default();
        options.gather_index_keys = gather_index_keys;
        options.merge_rounded_scores = merge_rounded_scores;
        detached(py, || {
            let npu = (device != Device::Host).then(|| stream.npu(device, options)).transpose()?;
            let backend = match &npu {
                Some(npu) => npu.backend(),
                None if backend == Some("reference") => backend::reference(),
                None => cpu(threads)?,
            };
            Ok(Self(Shared::new(layer::Layer::new(config, rank, backend, communicator)?, npu)))
        })
    }

    /// One layer's caches for `num_blocks` block ids: zeroed tensors `[pages,rows,1,W]` on its device.
    #[pyo3(signature = (num_blocks, *, has_indexer=true, library="torch"))]
    fn allocate_cache<'py>(
        &self,
        py: Python<'py>,
        num_blocks: i64,
        has_indexer: bool,
        library: &str,
    ) -> PyResult<Bound<'py, PyAny>> {
        let library = choice("library", library, &[("torch", Library::Torch), ("numpy", Library::Numpy)])?;
        let [main, indexer] =
            self.0.config.cache_shapes(size("num_blocks", num_blocks)?).map_err(|error| match error {
                Error::Invalid { reason, .. } => invalid("num_blocks", reason),
                other => raise(other),
            })?;
        let tensors = |planes: &[(Plane, [usize; 3])]| {
            let zeros = |&(plane, [pages, rows, width]): &(Plane, [usize; 3])| {
                library.zeros(py, self.0.device, plane.dtype, &[pages, rows, 1, width])
            };
            PyTuple::new(py, planes.iter().map(zeros).collect::<PyResult<Vec<_>>>()?)
        };
        record(py, "Cache", (tensors(&main)?, tensors(if has_indexer { &indexer } else { &[] })?))
    }

    /// Sets aside the workspace and the operators' scratch for every step within the limits. Returns their bytes.
    fn reserve(&self, py: Python<'_>) -> PyResult<usize> {
        self.0.run(py, |state| state.layer.reserve())
    }

    /// Picks the routes for the planner's step and uploads its lists. Call it outside graph capture.
    fn load(&self, py: Python<'_>, planner: &Planner) -> PyResult<()> {
        self.load_draft(py, 0, planner)
    }

    /// Loads a step into buffers of its own and makes it active. 0 is the main step; draft steps count from 1.
    fn load_draft(&self, py: Python<'_>, draft: i64, planner: &Planner) -> PyResult<()> {
        let draft = size("draft", draft)?;
        let planner = &planner.inner;
        self.0.run(py, |state| state.load(draft, planner))
    }

    /// Makes a loaded step the active one.
    fn use_draft(&self, py: Python<'_>, draft: i64) -> PyResult<()> {
        let draft = size("draft", draft)?;
        self.0.run(py, |state| state.use_draft(draft))
    }

    /// Runs all stages, and returns `out [T,H,Dc]` and `topk [T,1,K]`: the given tensors, or new ones.
    ///
    /// Without the indexer's tensors the layer shares a selection: it reads `topk`. With
    /// `host_writes_cache`, `kv_latent`, `k_rope` and `index_k` are not read. `q_scale` is as for `select`.
    #[pyo3(signature = (
        q_nope, q_rope, kv_latent, k_rope, cache, *, index_q=None, index_k=None, index_weights=None, topk=None, out=None,
        q_scale=None
    ))]
    #[allow(clippy::too_many_arguments)]
    fn forward<'py>(
        &self,
        q_nope: Any<'_, 'py>,
        q_rope: Option<Any<'_, 'py>>,
        kv_latent: Option<Any<'_, 'py>>,
        k_rope: Option<Any<'_, 'py>>,
        cache: Any<'_, 'py>,
        index_q: Option<Any<'_, 'py>>,
        index_k: Option<Any<'_, 'py>>,
        index_weights: Option<Any<'_, 'py>>,
        topk: Option<Any<'_, 'py>>,
        out: Option<Any<'_, 'py>>,
        q_scale: Option<Any<'_, 'py>>,
    ) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
        let py = q_nope.py();
        let writes = !self.0.config.host_writes_cache;
        let selects = index_q.or(index_k).or(index_weights).or(q_scale).is_some();
        require!(selects || topk.is_some(), "topk", "is needed without index_q, index_k and index_weights");
        require!(index_k.is_some() || !(selects && writes), "index_k", "is missing");
        let q = Queries::new(q_nope, q_rope)?;
        let cache = Planes::new(cache)?;
        let new =
            writes.then(|| Keys::new(required("kv_latent", kv_latent)?, k_rope, index_k)).transpose()?;
        let heads = self.0.config.shape.index_heads;
        let index = || {
            Indexer::new(
                required("index_q", index_q)?,
                required("index_weights", index_weights)?,
                q_scale,
                heads,
            )
        };
        let index = selects.then(index).transpose()?;
        let topk = self.0.topk(py, topk, &q.nope)?;
        let out = self.0.out(py, out, &q.nope)?;
        check_writable(cache.operands().filter(|_| writes).chain(selects.then_some(&topk)).chain([&out]))?;

        self.0.run(py, |state| {
            cache.lend(|cache| {
                let q_rope = optional_view(&q.rope)?;
                let mut arguments = Arguments::new(q.nope.view()?, q_rope, cache, topk.view()?, out.view()?);
                if let Some(new) = &new {
                    arguments = arguments.with_new_tokens(new.view()?);
                }
                if let Some(index) = &index {
                    arguments = arguments.with_indexer(index.view()?);
                }
                state.layer.forward_with(&arguments)
            })
        })?;
        Ok((out.object(py), topk.object(py)))
    }

    /// Stage 1: checks the new tokens, which travel in `write`.
    #[pyo3(signature = (kv_latent, k_rope, index_k=None))]
    fn exchange(
        &self,
        kv_latent: Any<'_, '_>,
        k_rope: Option<Any<'_, '_>>,
        index_k: Option<Any<'_, '_>>,
    ) -> PyResult<()> {
        let new = Keys::new(kv_latent, k_rope, index_k)?;
        self.0.run(kv_latent.py(), |state| state.layer.exchange(&new.view()?))
    }

    /// Stage 2: shares the new tokens over the PCP group, and writes those that this rank stores.
    #[pyo3(signature = (kv_latent, k_rope, index_k=None, *, cache))]
    fn write(
        &self,
        kv_latent: Any<'_, '_>,
        k_rope: Option<Any<'_, '_>>,
        index_k: Option<Any<'_, '_>>,
        cache: Any<'_, '_>,
    ) -> PyResult<()> {
        let (new, cache) = (Keys::new(kv_latent, k_rope, index_k)?, Planes::new(cache)?);
        check_writable(cache.operands())?;
        self.0.run(kv_latent.py(), |state| cache.lend(|cache| state.layer.write(&new.view()?, cache)))
    }

    /// Starts gathering `cache.main`'s history, so that it travels while `select` runs. It is optional.
    fn send_history(&self, cache: Any<'_, '_>) -> PyResult<()> {
        let planes = Planes::new(cache)?;
        self.0.run(cache.py(), |state| planes.lend(|cache| state.layer.send_history(cache)))
    }

    /// Starts moving the queries, likewise. The next attention must be given the same tensors, unchanged.
    fn send_queries(&self, q_nope: Any<'_, '_>, q_rope: Option<Any<'_, '_>>) -> PyResult<()> {
        let q = Queries::new(q_nope, q_rope)?;
        self.0.run(q_nope.py(), |state| state.layer.send_queries(q.nope.view()?, optional_view(&q.rope)?))
    }

    /// Stage 3: returns each token's selected positions, `[T,1,K]`. It reads only `cache.indexer`.
    ///
    /// With float16 `q_scale`, `[T,Hi]` or `[T*Hi]`, `index_q` is int8 already and may be `[T*Hi,Di]`.
    #[pyo3(signature = (index_q, index_weights, cache, *, topk=None, q_scale=None))]
    fn select<'py>(
        &self,
        index_q: Any<'_, 'py>,
        index_weights: Any<'_, 'py>,
        cache: Any<'_, 'py>,
        topk: Option<Any<'_, 'py>>,
        q_scale: Option<Any<'_, 'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = index_q.py();
        let index = Indexer::new(index_q, index_weights, q_scale, self.0.config.shape.index_heads)?;
        let cache = Planes::new(cache)?;
        let topk = self.0.topk(py, topk, &index.q)?;
        check_writable([&topk])?;
        self.0.run(py, |state| {
            cache.lend(|cache| state.layer.select_with(&index.view()?, cache, topk.view()?))
        })?;
        Ok(topk.object(py))
    }

    /// Stage 4: checks the selection. `attend` gives each shard its part of the one that it gets.
    fn remap(&self, py: Python<'_>, topk: Any<'_, '_>) -> PyResult<()> {
        let topk = arguments::topk(topk)?;
        self.0.run(py, |state| state.layer.remap(topk.view()?))
    }

    /// Stage 5: returns `out [T,H,Dc]`. It reads only `cache.main`.
    #[pyo3(signature = (q_nope, q_rope, cache, topk, *, out=None))]
    fn attend<'py>(
        &self,
        q_nope: Any<'_, 'py>,
        q_rope: Option<Any<'_, 'py>>,
        cache: Any<'_, 'py>,
        topk: Any<'_, 'py>,
        out: Option<Any<'_, 'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.0.attend(Queries::new(q_nope, q_rope)?, [cache, topk], out, layer::Layer::attend)
    }

    /// Stage 6: checks `out`, into which `attend` has merged the shards' results.
    fn merge(&self, py: Python<'_>, out: Any<'_, '_>) -> PyResult<()> {
        let out = arguments::out(out)?;
        check_writable([&out])?;
        self.0.run(py, |state| state.layer.merge(out.view()?))
    }

    /// `remap`, `attend` and `merge` in one call. `topk` is always read afresh, so `reuse_remap` has no effect.
    #[pyo3(signature = (q_nope, q_rope, cache, topk, *, out=None, reuse_remap=false))]
    fn attention<'py>(
        &self,
        q_nope: Any<'_, 'py>,
        q_rope: Option<Any<'_, 'py>>,
        cache: Any<'_, 'py>,
        topk: Any<'_, 'py>,
        out: Option<Any<'_, 'py>>,
        reuse_remap: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.0.attend(
            Queries::new(q_nope, q_rope)?,
            [cache, topk],
            out,
            |layer, q_nope, q_rope, cache, topk, out| {
                layer.attention(q_nope, q_rope, cache, topk, out, reuse_remap)
            },
        )
    }

    /// Tells the other ranks, where the communicator can, that this one has failed and will not join them.
    #[pyo3(signature = (cause=None))]
    fn abort(&self, py: Python<'_>, cause: Option<Any<'_, '_>>) -> PyResult<()> {
        let cause = cause.map(text_of).transpose()?;
        let cause = Error::collective("host program", cause.as_deref().unwrap_or("aborted"));
        // Not on torch's stream: the device may be what has failed.
        let layer = &mut self.0.lock()?.layer;
        detached(py, || {
            layer.abort(&cause);
            Ok(())
        })
    }

    /// The backend and what it runs on.
    #[getter]
    fn backend(&self) -> PyResult<String> {
        Ok(self.0.lock()?.layer.backend().describe())
    }

    /// The workspace that it holds now, in bytes.
    #[getter]
    fn workspace_bytes(&self) -> PyResult<usize> {
        Ok(self.0.lock()?.layer.workspace_bytes())
    }

    /// What its layers' collectives have carried so far, as `cost` predicts it. The check of each step is left out.
    #[getter]
    fn traffic<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let usage = self.0.lock()?.layer.usage();
        record(py, "Traffic", (usage.recv_bytes, usage.collectives))
    }

    /// The visible query-key pairs that its indexer has scored so far.
    #[getter]
    fn scored_pairs(&self) -> PyResult<u64> {
        Ok(self.0.lock()?.layer.usage().scored_pairs)
    }
}
