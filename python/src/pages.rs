//! The stores of `ascend_sfa.pool`, and a rank's pages to a store and back.

use std::time::Duration;

use ascend_sfa::Error;
use ascend_sfa::layer::{self, Pages};
use ascend_sfa::pool::{self, Keys, MemoryStore, MooncakeOptions, MooncakeStore, Presence, Prompt};
use pyo3::prelude::*;

use crate::convert::{optional_size, size};
use crate::error::{OrRaise, detached, guarded, invalid};
use crate::layer::{Layer, Planes};
use crate::pool::{KeySpace, Miss, prompt};
use crate::tensor::check_outputs;

/// A store of saved pages. Threads may share it.
#[pyclass(module = "ascend_sfa.pool", frozen)]
pub(crate) struct Store(Box<dyn pool::Store>);

#[pymethods]
impl Store {
    /// An empty store in this process's memory.
    #[staticmethod]
    fn memory() -> Self {
        Self(Box::new(MemoryStore::new()))
    }

    /// A client of the Mooncake master at `HOST:PORT` or `etcd://HOST:PORT`. `timeout` bounds each batch, in seconds.
    ///
    /// `protocol="ascend"` reads what vllm-ascend lends, on the calling thread's NPU unless `npu` names one.
    #[staticmethod]
    #[pyo3(signature = (
        master, *, local_host="127.0.0.1", lent_bytes=0, timeout=10.0, protocol="tcp", npu=None,
        metadata_server="P2PHANDSHAKE", buffer_bytes=None, tenant="default",
    ))]
    #[allow(clippy::too_many_arguments)]
    fn mooncake(
        py: Python<'_>,
        master: &str,
        local_host: &str,
        lent_bytes: i64,
        timeout: f64,
        protocol: &str,
        npu: Option<i64>,
        metadata_server: &str,
        buffer_bytes: Option<i64>,
        tenant: &str,
    ) -> PyResult<Self> {
        let mut options = guarded(|| MooncakeOptions::new(master))?;
        options.local_host = local_host.into();
        options.lent_bytes = size("lent_bytes", lent_bytes)?;
        options.timeout = Duration::try_from_secs_f64(timeout).map_err(|error| invalid("timeout", error))?;
        options.protocol = protocol.into();
        options.npu = npu.map(u32::try_from).transpose().map_err(|error| invalid("npu", error))?;
        options.metadata_server = metadata_server.into();
        options.buffer_bytes = optional_size("buffer_bytes", buffer_bytes)?.unwrap_or(options.buffer_bytes);
        options.tenant = tenant.into();
        detached(py, || Ok(Self(Box::new(MooncakeStore::connect(&options)?))))
    }

    /// 1 for each key that is present, 0 for one that is absent, else the store's code. For `KeySpace.lookup`.
    fn exists(&self, py: Python<'_>, keys: Vec<String>) -> PyResult<Vec<i32>> {
        let code = |answer| match answer {
            Presence::Present => 1,
            Presence::Absent => 0,
            Presence::Failed(code) => code,
        };
        detached(py, || Ok(self.0.exists(&Keys::new(keys)?)?.into_iter().map(code).collect()))
    }
}

/// Positions `start` to `end` of a request, rounded down to chunks, in one rank's `caches`: one for each layer.
///
/// `block_ids` has a block for each block size times DCP tokens. Only layerwise keys name `first_layer`.
#[pyclass(module = "ascend_sfa.pool", frozen)]
pub(crate) struct Prefix {
    space: pool::KeySpace,
    prompt: Prompt,
    block_ids: Vec<i32>,
    caches: Vec<Py<PyAny>>,
    tokens: std::ops::Range<usize>,
    first_layer: usize,
}

#[pymethods]
impl Prefix {
    #[new]
    #[pyo3(signature = (space, prompt_tokens, hashes, block_ids, caches, *, start=0, end=None, first_layer=0))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        space: &KeySpace,
        prompt_tokens: i64,
        hashes: &Bound<'_, PyAny>,
        block_ids: &Bound<'_, PyAny>,
        caches: Vec<Py<PyAny>>,
        start: i64,
        end: Option<i64>,
        first_layer: i64,
    ) -> PyResult<Self> {
        let prompt = prompt(prompt_tokens, hashes)?;
        let tokens = size("start", start)?..optional_size("end", end)?.unwrap_or(prompt.tokens());
        let block_ids = block_ids
            .extract()
            .or_raise(block_ids.py(), |_| Error::invalid("block_ids", "expected a list of int32 values"))?;
        Ok(Self {
            space: space.0.clone(),
            prompt,
            block_ids,
            caches,
            tokens,
            first_layer: size("first_layer", first_layer)?,
        })
    }

    /// Saves the chunks that the layer's rank is the writer of, unless they exist.
    ///
    /// It joins no collective, except for portable keys under DCP with an interleave below the block size. Every
    /// rank of the stage must then call it.
    ///
    /// Returns the values written, and the put that failed, if any.
    fn save(&self, py: Python<'_>, layer: &Layer, store: &Store) -> PyResult<(usize, Option<Miss>)> {
        let saved =
            self.run(py, layer, false, |layer, pages| layer.save_pages(pages, &self.space, &*store.0))?;
        Ok((saved.written, saved.failure.as_ref().map(Miss::from)))
    }

    /// Loads the pages of the layer's rank. Every rank of the stage must call it.
    ///
    /// Returns the leading tokens that all of them now have, and what this rank lacked, if anything.
    fn load(&self, py: Python<'_>, layer: &Layer, store: &Store) -> PyResult<(usize, Option<Miss>)> {
        let loaded =
            self.run(py, layer, true, |layer, pages| layer.load_pages(pages, &self.space, &*store.0))?;
        Ok((loaded.tokens, loaded.miss.as_ref().map(Miss::from)))
    }
}

impl Prefix {
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        layer: &Layer,
        writes: bool,
        work: impl FnOnce(&mut layer::Layer, &Pages<'_>) -> ascend_sfa::Result<T> + Send,
    ) -> PyResult<T> {
        let layers =
            self.caches.iter().map(|cache| Planes::new(cache.bind(py))).collect::<PyResult<Vec<_>>>()?;
        check_outputs(layers.iter().flat_map(Planes::operands).filter(|_| writes), [])?;
        layer.with_rust_layer(py, |layer| {
            Planes::lend_all(&layers, |caches| {
                let Self { prompt, block_ids, tokens, first_layer, .. } = self;
                work(
                    layer,
                    &Pages { prompt, tokens: tokens.clone(), block_ids, caches, first_layer: *first_layer },
                )
            })
        })
    }
}
