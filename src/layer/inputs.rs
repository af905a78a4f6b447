//! A layer's arguments, and the checks that come before anything is sent or written.

use super::Cache;
use super::arguments::{Arguments, IndexQueries, Queries};
use crate::config::{CacheFormat, LayerConfig, Plane};
use crate::error::{Result, ensure};
use crate::memory::{DType, Device, View};

/// One layer's activations on one rank, after the projections and RoPE.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// `[T,H,Dc]`: queries in latent space.
    pub q_nope: View<'a>,
    /// `[T,H,Dr]`; none at rope width 0.
    pub q_rope: Option<View<'a>>,
    /// `[T,Dc]`.
    pub kv_latent: View<'a>,
    /// `[T,Dr]`; none at rope width 0.
    pub k_rope: Option<View<'a>>,
    /// None in a layer that shares an earlier one's top-k.
    pub indexer: Option<IndexerInputs<'a>>,
}

/// The indexer's activations, the same on all ranks of a TP group.
#[derive(Clone, Copy, Debug)]
pub struct IndexerInputs<'a> {
    /// `[T,Hi,Di]`.
    pub q: View<'a>,
    /// `[T,Di]`.
    pub key: View<'a>,
    /// `[T,Hi]`.
    pub weights: View<'a>,
}

/// What a step adds to the caches.
#[derive(Clone, Copy, Debug)]
pub struct NewTokens<'a> {
    /// `[T,Dc]`.
    pub kv_latent: View<'a>,
    /// `[T,Dr]`; none at rope width 0.
    pub k_rope: Option<View<'a>>,
    /// `[T,Di]`; none in a layer without an indexer.
    pub index_key: Option<View<'a>>,
}

/// Which caches a call reads or writes.
#[derive(Clone, Copy, Default)]
pub(super) struct CacheUse {
    pub main: bool,
    pub index: bool,
}

/// Checks arguments against the loaded step, and cuts them to its tokens.
pub(super) struct Checker {
    pub config: LayerConfig,
    pub device: Device,
    pub tokens: usize,
    pub blocks: usize,
}

impl Checker {
    fn rows<'a>(&self, name: &str, view: View<'a>, dtype: DType, row: &[usize]) -> Result<View<'a>> {
        let mut shape = [view.dim(0).max(self.tokens); 3];
        shape[1..=row.len()].copy_from_slice(row);
        self.device.input(name, view, dtype, &shape[..=row.len()])?;
        view.narrow(0, 0..self.tokens)
    }

    /// A tensor of width 0 counts as absent.
    fn rope<'a>(&self, name: &str, view: Option<View<'a>>, row: &[usize]) -> Result<Option<View<'a>>> {
        let width = self.config.shape.rope_dim;
        ensure!(view.is_some() || width == 0, name, "is missing, but the rope width is {width}");
        Ok(view.map(|view| self.rows(name, view, self.config.dtype, row)).transpose()?.filter(|_| width > 0))
    }

    /// Checks every tensor that a call has been given, and the caches that it will use. The others are dropped.
    pub fn all<'a>(&self, given: &Arguments<'a>, uses: CacheUse) -> Result<Arguments<'a>> {
        let mut checked = Arguments {
            new_tokens: given.new_tokens.map(|new| self.new_tokens(&new)).transpose()?,
            queries: given.queries.map(|queries| self.queries(queries)).transpose()?,
            ..Arguments::default()
        };
        let cache = Cache { main: given.main_cache, index: given.index_cache };
        if uses.main {
            self.main_cache(&cache, given.new_tokens.is_some())?;
            checked.main_cache = cache.main;
        }
        checked.index_queries = given.index_queries.map(|queries| self.index_queries(queries)).transpose()?;
        if uses.index {
            self.for_index_cache(&cache).index_cache(&cache, given.writes_index_keys())?;
            checked.index_cache = cache.index;
            let has_scales = given.index_queries.is_some_and(|queries| queries.scales.is_some());
            ensure!(!has_scales || cache.index.len() == 2, "index_q_scale", "needs an int8 indexer cache");
        }
        checked.topk = given.topk.map(|topk| self.topk(topk, given.index_queries.is_some())).transpose()?;
        checked.out = given.out.map(|out| self.out(out)).transpose()?;
        checked.check_overlaps().map(|()| checked)
    }

    /// The checker for this layer's indexer cache, which may be unquantised though others are not.
    fn for_index_cache(&self, cache: &Cache<'_>) -> Self {
        let is_plain = matches!(cache.index, [keys] if keys.dtype() != DType::I8);
        let mut config = self.config;
        if is_plain && config.index_format_may_vary() {
            config.index_cache = CacheFormat::Auto;
        }
        Self { config, ..*self }
    }

    fn new_tokens<'a>(&self, new: &NewTokens<'a>) -> Result<NewTokens<'a>> {
        let LayerConfig { shape, dtype, host_writes_cache, .. } = self.config;
        ensure!(!host_writes_cache, "host_writes_cache", "is set, so the layer neither exchanges nor writes");
        Ok(NewTokens {
            kv_latent: self.rows("kv_latent", new.kv_latent, dtype, &[shape.latent_dim])?,
            k_rope: self.rope("k_rope", new.k_rope, &[shape.rope_dim])?,
            index_key: new
                .index_key
                .map(|key| self.rows("index_k", key, dtype, &[shape.index_dim]))
                .transpose()?,
        })
    }

    fn queries<'a>(&self, queries: Queries<'a>) -> Result<Queries<'a>> {
        let shape = self.config.shape;
        let heads = self.config.local_heads();
        Ok(Queries {
            nope: self.rows("q_nope", queries.nope, self.config.dtype, &[heads, shape.latent_dim])?,
            rope: self.rope("q_rope", queries.rope, &[heads, shape.rope_dim])?,
        })
    }

    fn index_queries<'a>(&self, queries: IndexQueries<'a>) -> Result<IndexQueries<'a>> {
        let LayerConfig { shape, dtype, .. } = self.config;
        let heads = shape.index_heads;
        let is_quantised = queries.scales.is_some();
        let q_type = if is_quantised { DType::I8 } else { dtype };
        let any_float = is_quantised && queries.weights.dtype().is_float();
        let weight_type = if any_float { queries.weights.dtype() } else { dtype };
        Ok(IndexQueries {
            q: self.rows("index_q", queries.q, q_type, &[heads, shape.index_dim])?,
            weights: self.rows("index_weights", queries.weights, weight_type, &[heads])?,
            scales: queries
                .scales
                .map(|scales| self.rows("index_q_scale", scales, DType::F16, &[heads]))
                .transpose()?,
        })
    }

    fn topk<'a>(&self, topk: View<'a>, written: bool) -> Result<View<'a>> {
        ensure!(topk.is_writable() || !written, "topk", "is read-only");
        self.rows("topk", topk, DType::I32, &[self.config.shape.topk])
    }

    fn out<'a>(&self, out: View<'a>) -> Result<View<'a>> {
        ensure!(out.is_writable(), "out", "is read-only");
        self.rows("out", out, self.config.dtype, &[self.config.local_heads(), self.config.shape.latent_dim])
    }

    pub fn main_cache(&self, cache: &Cache<'_>, written: bool) -> Result<()> {
        self.planes("main cache", cache.main, self.config.main_planes(), 1, written)
    }

    pub fn index_cache(&self, cache: &Cache<'_>, written: bool) -> Result<()> {
        let pages_per_block = self.config.topology.indexer_sharding().pages_per_block();
        self.planes("indexer cache", cache.index, self.config.index_planes(), pages_per_block, written)
    }

    fn planes(
        &self,
        name: &str,
        views: &[View<'_>],
        planes: impl Iterator<Item = Plane> + Clone,
        pages_per_block: usize,
        written: bool,
    ) -> Result<()> {
        let names = || planes.clone().map(|plane| plane.name).collect::<Vec<_>>();
        ensure!(
            views.len() == planes.clone().count(),
            name,
            "expected the tensors {:?}, got {}",
            names(),
            views.len()
        );
        let pages = views[0].dim(0);
        let needed = self.blocks * pages_per_block;
        for (view, plane) in views.iter().zip(planes) {
            let shape = [pages, self.config.topology.block_size(), plane.width];
            let checked = match written {
                true => self.device.output(plane.name, *view, plane.dtype, &shape),
                false => self.device.input(plane.name, *view, plane.dtype, &shape),
            };
            checked.map_err(|error| crate::Error::invalid(name, error))?;
        }
        ensure!(pages >= needed, name, "has {pages} pages, but block id {} needs {needed}", self.blocks - 1);
        Ok(())
    }
}
