//! A layer's arguments, and the checks that come before anything is sent or written.

use super::Cache;
use super::arguments::{Arguments, IndexQueries, Queries};
use crate::config::{CacheFormat, CacheLayout, LayerConfig, Plane};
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
    /// `[T,Di]`, or for pooled keys `[T,2*Di]`: each token's key, then its gate.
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
    /// As [`IndexerInputs::key`]; none in a layer without an indexer.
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
            (checked.index_cache, checked.tails) =
                self.for_index_cache(&cache).index_cache(&cache, given.writes_index_keys())?;
            let has_scales = given.index_queries.is_some_and(|queries| queries.scales.is_some());
            ensure!(
                !has_scales || checked.index_cache.len() == 2,
                "index_q_scale",
                "needs an int8 indexer cache"
            );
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
            index_key: new.index_key.map(|key| self.index_key(key)).transpose()?,
        })
    }

    fn index_key<'a>(&self, key: View<'a>) -> Result<View<'a>> {
        let width = self.config.index_key_width();
        ensure!(
            !self.config.pooling().is_on() || key.shape().last() != Some(&self.config.shape.index_dim),
            "index_k",
            "lacks the gates of pooled keys; give {width} values a token: its key, then its gate"
        );
        self.rows("index_k", key, self.config.dtype, &[width])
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
        self.rows("topk", topk, DType::I32, &[self.config.topk_columns()])
    }

    fn out<'a>(&self, out: View<'a>) -> Result<View<'a>> {
        ensure!(out.is_writable(), "out", "is read-only");
        self.rows("out", out, self.config.dtype, &[self.config.local_heads(), self.config.shape.latent_dim])
    }

    pub fn main_cache(&self, cache: &Cache<'_>, written: bool) -> Result<()> {
        let name = "main cache";
        expect_tensors(name, cache.main, self.config.main_planes())?;
        self.pages(name, cache.main, &self.config.main_layout(), written)
    }

    /// Returns the tensors that hold blocks, and the one for unfinished pools if there is one.
    pub fn index_cache<'a>(
        &self,
        cache: &Cache<'a>,
        written: bool,
    ) -> Result<(&'a [View<'a>], Option<View<'a>>)> {
        let name = "indexer cache";
        let layout = self.config.index_layout();
        expect_tensors(name, cache.index, self.config.index_planes())?;
        let (pages, rest) = cache.index.split_at(layout.planes().count());
        self.pages(name, pages, &layout, written)?;
        let tails = rest.first().copied();
        if let Some((tails, (plane, shape))) = tails.zip(self.config.tails()) {
            self.plane(name, tails, plane, shape, written)?;
        }
        Ok((pages, tails))
    }

    fn pages(&self, name: &str, views: &[View<'_>], layout: &CacheLayout, written: bool) -> Result<()> {
        let pages = views[0].dim(0);
        let needed = self.blocks * layout.sharding.pages_per_block();
        for (&view, plane) in views.iter().zip(layout.planes()) {
            self.plane(name, view, plane, [pages, layout.sharding.page_rows(), plane.width], written)?;
        }
        ensure!(pages >= needed, name, "has {pages} pages, but block id {} needs {needed}", self.blocks - 1);
        Ok(())
    }

    fn plane(
        &self,
        name: &str,
        view: View<'_>,
        plane: Plane,
        shape: [usize; 3],
        written: bool,
    ) -> Result<()> {
        let checked = match written {
            true => self.device.output(plane.name, view, plane.dtype, &shape),
            false => self.device.input(plane.name, view, plane.dtype, &shape),
        };
        checked.map_err(|error| crate::Error::invalid(name, error))
    }
}

fn expect_tensors(name: &str, views: &[View<'_>], planes: impl Iterator<Item = Plane> + Clone) -> Result<()> {
    let names = || planes.clone().map(|plane| plane.name).collect::<Vec<_>>();
    ensure!(
        views.len() == planes.clone().count(),
        name,
        "expected the tensors {:?}, got {}",
        names(),
        views.len()
    );
    Ok(())
}
