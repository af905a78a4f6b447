//! The tensors of one call of a layer.

use ascend_sfa::Result;
use ascend_sfa::layer::{Cache, IndexQueries, NewTokens};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::convert::type_name;
use crate::error::{invalid, require};
use crate::operators::PAGES;
use crate::tensor::{Operand, optional_view};

pub(crate) type Any<'a, 'py> = &'a Bound<'py, PyAny>;

pub(super) fn required<'a, 'py>(name: &str, value: Option<Any<'a, 'py>>) -> PyResult<Any<'a, 'py>> {
    value.ok_or_else(|| invalid(name, "is missing"))
}

pub(super) struct Queries {
    pub nope: Operand,
    pub rope: Option<Operand>,
}

impl Queries {
    pub fn new(nope: Any<'_, '_>, rope: Option<Any<'_, '_>>) -> PyResult<Self> {
        let nope = Operand::with_axes("q_nope", nope, "T,H,Dc")?;
        Ok(Self { nope, rope: Operand::optional("q_rope", rope, "T,H,Dr")? })
    }
}

pub(super) struct Indexer {
    pub q: Operand,
    weights: Operand,
    scales: Option<Operand>,
}

impl Indexer {
    /// With `scales`, `q` is int8, and both may have their tokens and `heads` on one axis.
    pub fn new(
        q: Any<'_, '_>,
        weights: Any<'_, '_>,
        scales: Option<Any<'_, '_>>,
        heads: usize,
    ) -> PyResult<Self> {
        let weights = Operand::with_axes("index_weights", weights, "T,Hi")?;
        let Some(scales) = scales else {
            return Ok(Self { q: Operand::with_axes("index_q", q, "T,Hi,Di")?, weights, scales: None });
        };
        let q = Operand::new("index_q", q)?.with_heads(heads, 3);
        require!(
            q.shape().len() == 3,
            "index_q",
            "expected shape [T,Hi,Di] or [T*Hi,Di], got {:?}",
            q.shape()
        );
        Ok(Self { q, weights, scales: Some(Operand::new("index_q_scale", scales)?.with_heads(heads, 2)) })
    }

    pub fn view(&self) -> Result<IndexQueries<'_>> {
        let q = self.q.view()?;
        let weights = self.weights.view()?;
        Ok(match optional_view(&self.scales)? {
            Some(scales) => IndexQueries::quantized(q, scales, weights),
            None => IndexQueries::new(q, weights),
        })
    }
}

/// What a step adds to the caches.
pub(super) struct Keys {
    latent: Operand,
    rope: Option<Operand>,
    index: Option<Operand>,
}

impl Keys {
    pub fn new(latent: Any<'_, '_>, rope: Option<Any<'_, '_>>, index: Option<Any<'_, '_>>) -> PyResult<Self> {
        Ok(Self {
            latent: Operand::with_axes("kv_latent", latent, "T,1,Dc")?,
            rope: Operand::optional("k_rope", rope, "T,1,Dr")?,
            index: index.map(|index| Operand::with_axes("index_k", index, "T,1,Di")).transpose()?,
        })
    }

    pub fn view(&self) -> Result<NewTokens<'_>> {
        let k_rope = optional_view(&self.rope)?;
        let index_key = optional_view(&self.index)?;
        Ok(NewTokens { kv_latent: self.latent.view()?, k_rope, index_key })
    }
}

pub(crate) struct Planes {
    main: Vec<Operand>,
    indexer: Vec<Operand>,
}

fn is_short_sequence(value: Any<'_, '_>) -> bool {
    let is_sequence = value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>();
    is_sequence && value.len().is_ok_and(|len| len <= 3)
}

impl Planes {
    pub fn new(cache: Any<'_, '_>) -> PyResult<Self> {
        let is_pair = is_short_sequence(cache) && cache.len()? == 2;
        require!(is_pair, "cache", "expected a Cache(main, indexer), got {}", type_name(cache));
        let planes = |name, place: usize| {
            let planes = cache.get_item(place)?;
            let got = || type_name(&planes);
            require!(
                is_short_sequence(&planes),
                name,
                "expected a tuple of at most 3 tensors, got {}",
                got()
            );
            // A runner may keep a rope tensor of width 0.
            let plane = |plane: PyResult<_>| Operand::optional(name, Some(&plane?), PAGES);
            planes.try_iter()?.map(plane).filter_map(PyResult::transpose).collect()
        };
        Ok(Self { main: planes("main cache", 0)?, indexer: planes("indexer cache", 1)? })
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.main.iter().chain(&self.indexer)
    }

    pub fn lend(&self, work: impl FnOnce(&Cache<'_>) -> Result<()>) -> Result<()> {
        let views: Vec<_> = self.operands().map(Operand::view).collect::<Result<_>>()?;
        let (main, index) = views.split_at(self.main.len());
        work(&Cache { main, index })
    }

    /// Lends the caches of several layers at once.
    pub fn lend_all<T>(layers: &[Self], work: impl FnOnce(&[Cache<'_>]) -> Result<T>) -> Result<T> {
        let views = layers.iter().map(|layer| layer.operands().map(Operand::view).collect());
        let views: Vec<Vec<_>> = views.collect::<Result<_>>()?;
        let parts = views.iter().zip(layers).map(|(views, layer)| views.split_at(layer.main.len()));
        work(&parts.map(|(main, index)| Cache { main, index }).collect::<Vec<_>>())
    }
}

pub(super) fn topk(value: Any<'_, '_>) -> PyResult<Operand> {
    Operand::with_axes("topk", value, "T,1,K")
}

pub(super) fn out(value: Any<'_, '_>) -> PyResult<Operand> {
    Operand::with_axes("out", value, "T,H,Dc")
}
