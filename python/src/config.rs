//! `AttentionShape`, `Limits` and `LayerConfig`.

use ascend_sfa::plan::{self, Hardware, Routing};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::convert::{self, dtype_name, optional_size, size, variant};
use crate::error::guarded;
use crate::pickle::{Constructor, Recipe};
use crate::topology::Topology;

/// The sizes of one attention layer, before any split. `index_pool` consecutive tokens share one indexer key.
#[pyclass(module = "ascend_sfa", frozen, eq)]
#[derive(PartialEq)]
pub(crate) struct AttentionShape {
    pub sizes: plan::AttentionShape,
    pub index_pool: usize,
}

#[pymethods]
impl AttentionShape {
    #[new]
    #[pyo3(signature = (*, heads, latent_dim, rope_dim, index_heads, index_dim, topk, scale, index_pool=1))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        heads: i64,
        latent_dim: i64,
        rope_dim: i64,
        index_heads: i64,
        index_dim: i64,
        topk: i64,
        scale: f32,
        index_pool: i64,
    ) -> PyResult<Self> {
        let sizes = plan::AttentionShape {
            heads: size("heads", heads)?,
            latent_dim: size("latent_dim", latent_dim)?,
            rope_dim: size("rope_dim", rope_dim)?,
            index_heads: size("index_heads", index_heads)?,
            index_dim: size("index_dim", index_dim)?,
            topk: size("topk", topk)?,
            scale,
        };
        Ok(Self { sizes, index_pool: size("index_pool", index_pool)? })
    }

    #[getter]
    fn heads(&self) -> usize {
        self.sizes.heads
    }

    #[getter]
    fn latent_dim(&self) -> usize {
        self.sizes.latent_dim
    }

    #[getter]
    fn rope_dim(&self) -> usize {
        self.sizes.rope_dim
    }

    #[getter]
    fn index_heads(&self) -> usize {
        self.sizes.index_heads
    }

    #[getter]
    fn index_dim(&self) -> usize {
        self.sizes.index_dim
    }

    #[getter]
    fn topk(&self) -> usize {
        self.sizes.topk
    }

    #[getter]
    fn scale(&self) -> f32 {
        self.sizes.scale
    }

    #[getter]
    fn index_pool(&self) -> usize {
        self.index_pool
    }

    /// The width of a layer's top-k: `topk + index_pool - 1`.
    #[getter]
    fn topk_columns(&self) -> usize {
        self.sizes.topk + self.index_pool.saturating_sub(1)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Recipe<'py> {
        Constructor::of::<Self>(py)
            .with("heads", self.sizes.heads)?
            .with("latent_dim", self.sizes.latent_dim)?
            .with("rope_dim", self.sizes.rope_dim)?
            .with("index_heads", self.sizes.index_heads)?
            .with("index_dim", self.sizes.index_dim)?
            .with("topk", self.sizes.topk)?
            .with("scale", self.sizes.scale)?
            .with("index_pool", self.index_pool)?
            .recipe()
    }

    fn __repr__(&self) -> String {
        let sizes = format!("{:?}", self.sizes);
        if self.index_pool == 1 {
            sizes
        } else {
            sizes.replace(" }", &format!(", index_pool: {} }}", self.index_pool))
        }
    }
}

/// The largest step that buffers are sized for. A block id from `num_blocks` on is refused.
#[pyclass(module = "ascend_sfa", frozen, eq)]
#[derive(PartialEq)]
pub(crate) struct Limits(pub plan::Limits);

#[pymethods]
impl Limits {
    #[new]
    #[pyo3(signature = (max_tokens, max_requests, max_model_len, *, speculative_tokens=0, num_blocks=None))]
    fn new(
        max_tokens: i64,
        max_requests: i64,
        max_model_len: i64,
        speculative_tokens: i64,
        num_blocks: Option<i64>,
    ) -> PyResult<Self> {
        let mut limits = plan::Limits::new(
            size("max_tokens", max_tokens)?,
            size("max_requests", max_requests)?,
            size("max_model_len", max_model_len)?,
        );
        limits.speculative_tokens = size("speculative_tokens", speculative_tokens)?;
        limits.num_blocks = optional_size("num_blocks", num_blocks)?;
        Ok(Self(limits))
    }

    #[getter]
    fn max_tokens(&self) -> usize {
        self.0.max_tokens
    }

    #[getter]
    fn max_requests(&self) -> usize {
        self.0.max_requests
    }

    #[getter]
    fn max_model_len(&self) -> usize {
        self.0.max_model_len
    }

    #[getter]
    fn speculative_tokens(&self) -> usize {
        self.0.speculative_tokens
    }

    #[getter]
    fn num_blocks(&self) -> Option<usize> {
        self.0.num_blocks
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Recipe<'py> {
        Constructor::of::<Self>(py)
            .with("max_tokens", self.0.max_tokens)?
            .with("max_requests", self.0.max_requests)?
            .with("max_model_len", self.0.max_model_len)?
            .with("speculative_tokens", self.0.speculative_tokens)?
            .with("num_blocks", self.0.num_blocks)?
            .recipe()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// From `a2`, `a3`, the path of a calibration file, or that file's contents as a dict.
fn hardware_of(value: &Bound<'_, PyAny>) -> PyResult<Hardware> {
    if value.is_instance_of::<PyDict>() {
        let text: String = value.py().import("json")?.call_method1("dumps", (value,))?.extract()?;
        return guarded(|| Hardware::from_json(&text));
    }
    let name_or_path: std::path::PathBuf = value.extract()?;
    guarded(|| Hardware::open(&name_or_path))
}

/// Everything that the ranks of a stage must agree on.
///
/// With `host_writes_cache`, the host program exchanges new tokens and writes both caches itself.
/// `workspace_bytes` bounds a rank's workspace. `hardware` is `a2`, `a3`, or the path or the contents of a file from
/// `ascend-sfa bench --calibrate`.
#[pyclass(module = "ascend_sfa", frozen, eq)]
#[derive(PartialEq)]
pub(crate) struct LayerConfig(pub plan::LayerConfig);

#[pymethods]
impl LayerConfig {
    #[new]
    #[pyo3(signature = (
        topology, shape, dtype, limits, *, kv_cache="auto", index_cache="auto", routes="auto", query_split="auto",
        link_gb_per_s=None, collective_latency_us=None, indexer_tflops=None, host_writes_cache=false,
        workspace_bytes=None, token_split="auto", batch_invariant=false, hardware=None, check_steps=true
    ))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        topology: &Topology,
        shape: &AttentionShape,
        dtype: &Bound<'_, PyAny>,
        limits: &Limits,
        kv_cache: &str,
        index_cache: &str,
        routes: &str,
        query_split: &str,
        link_gb_per_s: Option<f64>,
        collective_latency_us: Option<f64>,
        indexer_tflops: Option<f64>,
        host_writes_cache: bool,
        workspace_bytes: Option<i64>,
        token_split: &str,
        batch_invariant: bool,
        hardware: Option<&Bound<'_, PyAny>>,
        check_steps: bool,
    ) -> PyResult<Self> {
        let routing = Routing::new(variant("routes", routes)?, variant("query_split", query_split)?);
        let mut config =
            plan::LayerConfig::new(topology.0, shape.sizes, convert::dtype("dtype", dtype)?, limits.0);
        config.index_pool = shape.index_pool;
        config.kv_cache = variant("kv_cache", kv_cache)?;
        config.index_cache = variant("index_cache", index_cache)?;
        config.routing = routing.with_figures(link_gb_per_s, collective_latency_us, indexer_tflops);
        config.host_writes_cache = host_writes_cache;
        config.workspace_bytes = optional_size("workspace_bytes", workspace_bytes)?;
        config.token_split = variant("token_split", token_split)?;
        config.batch_invariant = batch_invariant;
        config.hardware = hardware.map(hardware_of).transpose()?;
        config.check_steps = check_steps;
        guarded(|| config.check()).map(|()| Self(config))
    }

    #[getter]
    fn topology(&self) -> Topology {
        Topology(self.0.topology)
    }

    #[getter]
    fn shape(&self) -> AttentionShape {
        AttentionShape { sizes: self.0.shape, index_pool: self.0.index_pool }
    }

    #[getter]
    fn limits(&self) -> Limits {
        Limits(self.0.limits)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Recipe<'py> {
        let config = &self.0;
        let routing = config.routing;
        let defaults = Routing::default();
        let given = |figure: f64, default: f64| (figure != default).then_some(figure);
        // By content, since a worker may lack the file.
        let figures = |hardware: Hardware| py.import("json")?.call_method1("loads", (hardware.to_json(),));
        Constructor::of::<Self>(py)
            .with("topology", self.topology())?
            .with("shape", self.shape())?
            .with("dtype", dtype_name(config.dtype))?
            .with("limits", self.limits())?
            .with("kv_cache", config.kv_cache.to_string())?
            .with("index_cache", config.index_cache.to_string())?
            .with("routes", config.routing.routes.to_string())?
            .with("query_split", config.routing.query_split.to_string())?
            .with("link_gb_per_s", given(routing.link_gb_per_s, defaults.link_gb_per_s))?
            .with(
                "collective_latency_us",
                given(routing.collective_latency_us, defaults.collective_latency_us),
            )?
            .with("indexer_tflops", given(routing.indexer_tflops, defaults.indexer_tflops))?
            .with("host_writes_cache", config.host_writes_cache)?
            .with("workspace_bytes", config.workspace_bytes)?
            .with("token_split", config.token_split.to_string())?
            .with("batch_invariant", config.batch_invariant)?
            .with("hardware", config.hardware.map(figures).transpose()?)?
            .with("check_steps", config.check_steps)?
            .recipe()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
