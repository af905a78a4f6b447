//! `AttentionShape`, `Limits` and `LayerConfig`.

use ascend_sfa::plan::{self, CacheFormat, QuerySplit, Routes, Routing};
use pyo3::prelude::*;

use crate::convert::{self, choice, dtype_name, name_of, optional_size, size};
use crate::error::guarded;
use crate::pickle::{Constructor, Recipe};
use crate::topology::Topology;

const FORMATS: &[(&str, CacheFormat)] = &[("auto", CacheFormat::Auto), ("int8", CacheFormat::Int8)];
const ROUTES: &[(&str, Routes)] =
    &[("auto", Routes::Auto), ("least-bytes", Routes::LeastBytes), ("gather", Routes::Gather)];
const SPLITS: &[(&str, QuerySplit)] =
    &[("auto", QuerySplit::Auto), ("on", QuerySplit::On), ("off", QuerySplit::Off)];

/// The sizes of one attention layer, before any split.
#[pyclass(module = "ascend_sfa", frozen, eq)]
#[derive(PartialEq)]
pub(crate) struct AttentionShape(pub plan::AttentionShape);

#[pymethods]
impl AttentionShape {
    #[new]
    #[pyo3(signature = (*, heads, latent_dim, rope_dim, index_heads, index_dim, topk, scale))]
    fn new(
        heads: i64,
        latent_dim: i64,
        rope_dim: i64,
        index_heads: i64,
        index_dim: i64,
        topk: i64,
        scale: f32,
    ) -> PyResult<Self> {
        Ok(Self(plan::AttentionShape {
            heads: size("heads", heads)?,
            latent_dim: size("latent_dim", latent_dim)?,
            rope_dim: size("rope_dim", rope_dim)?,
            index_heads: size("index_heads", index_heads)?,
            index_dim: size("index_dim", index_dim)?,
            topk: size("topk", topk)?,
            scale,
        }))
    }

    #[getter]
    fn heads(&self) -> usize {
        self.0.heads
    }

    #[getter]
    fn latent_dim(&self) -> usize {
        self.0.latent_dim
    }

    #[getter]
    fn rope_dim(&self) -> usize {
        self.0.rope_dim
    }

    #[getter]
    fn index_heads(&self) -> usize {
        self.0.index_heads
    }

    #[getter]
    fn index_dim(&self) -> usize {
        self.0.index_dim
    }

    #[getter]
    fn topk(&self) -> usize {
        self.0.topk
    }

    #[getter]
    fn scale(&self) -> f32 {
        self.0.scale
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Recipe<'py> {
        Constructor::of::<Self>(py)
            .with("heads", self.0.heads)?
            .with("latent_dim", self.0.latent_dim)?
            .with("rope_dim", self.0.rope_dim)?
            .with("index_heads", self.0.index_heads)?
            .with("index_dim", self.0.index_dim)?
            .with("topk", self.0.topk)?
            .with("scale", self.0.scale)?
            .recipe()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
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

/// Everything that the ranks of a stage must agree on.
///
/// With `host_writes_cache`, the host program exchanges new tokens and writes both caches itself.
#[pyclass(module = "ascend_sfa", frozen, eq)]
#[derive(PartialEq)]
pub(crate) struct LayerConfig(pub plan::LayerConfig);

#[pymethods]
impl LayerConfig {
    #[new]
    #[pyo3(signature = (
        topology, shape, dtype, limits, *, kv_cache="auto", index_cache="auto", routes="auto", query_split="auto",
        link_gb_per_s=None, collective_latency_us=None, indexer_tflops=None, host_writes_cache=false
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
    ) -> PyResult<Self> {
        let mut routing =
            Routing::new(choice("routes", routes, ROUTES)?, choice("query_split", query_split, SPLITS)?);
        routing.link_gb_per_s = link_gb_per_s.unwrap_or(routing.link_gb_per_s);
        routing.collective_latency_us = collective_latency_us.unwrap_or(routing.collective_latency_us);
        routing.indexer_tflops = indexer_tflops.unwrap_or(routing.indexer_tflops);

        let mut config =
            plan::LayerConfig::new(topology.0, shape.0, convert::dtype("dtype", dtype)?, limits.0);
        config.kv_cache = choice("kv_cache", kv_cache, FORMATS)?;
        config.index_cache = choice("index_cache", index_cache, FORMATS)?;
        config.routing = routing;
        config.host_writes_cache = host_writes_cache;
        guarded(|| config.check()).map(|()| Self(config))
    }

    #[getter]
    fn topology(&self) -> Topology {
        Topology(self.0.topology)
    }

    #[getter]
    fn shape(&self) -> AttentionShape {
        AttentionShape(self.0.shape)
    }

    #[getter]
    fn limits(&self) -> Limits {
        Limits(self.0.limits)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Recipe<'py> {
        let config = &self.0;
        Constructor::of::<Self>(py)
            .with("topology", self.topology())?
            .with("shape", self.shape())?
            .with("dtype", dtype_name(config.dtype))?
            .with("limits", self.limits())?
            .with("kv_cache", name_of(config.kv_cache, FORMATS))?
            .with("index_cache", name_of(config.index_cache, FORMATS))?
            .with("routes", name_of(config.routing.routes, ROUTES))?
            .with("query_split", name_of(config.routing.query_split, SPLITS))?
            .with("link_gb_per_s", config.routing.link_gb_per_s)?
            .with("collective_latency_us", config.routing.collective_latency_us)?
            .with("indexer_tflops", config.routing.indexer_tflops)?
            .with("host_writes_cache", config.host_writes_cache)?
            .recipe()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
