//! `Topology`.

use ascend_sfa::topology::{self, Axis};
use pyo3::prelude::*;

use crate::convert::{choice, optional_size, record, size};
use crate::error::{guarded, raise};
use crate::pickle::{Constructor, Recipe};

const AXES: [Axis; 8] = [
    Axis::Tp,
    Axis::Pcp,
    Axis::Dcp,
    Axis::Pp,
    Axis::Dp,
    Axis::Stage,
    Axis::IndexerShard,
    Axis::IndexerQuerySplit,
];

fn axis_named(name: &str) -> PyResult<Axis> {
    choice("axis", name, &AXES.map(|axis| (axis.name(), axis)))
}

/// A legal arrangement of ranks, and the paging of their caches. `interleave` defaults to the block size.
#[pyclass(module = "ascend_sfa", frozen, eq, hash)]
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Topology(pub topology::Topology);

#[pymethods]
impl Topology {
    #[new]
    #[pyo3(signature = (tp=1, pcp=1, dcp=1, *, pp=1, dp=1, block_size=128, interleave=None, indexer_shards=1))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        tp: i64,
        pcp: i64,
        dcp: i64,
        pp: i64,
        dp: i64,
        block_size: i64,
        interleave: Option<i64>,
        indexer_shards: i64,
    ) -> PyResult<Self> {
        let tp = size("tp", tp)?;
        let pcp = size("pcp", pcp)?;
        let dcp = size("dcp", dcp)?;
        let pp = size("pp", pp)?;
        let dp = size("dp", dp)?;
        let shards = size("indexer_shards", indexer_shards)?;
        let block_size = size("block_size", block_size)?;
        let interleave = optional_size("interleave", interleave)?.unwrap_or(block_size);
        guarded(|| {
            let ranks = topology::Topology::new(tp, pcp, dcp)?.with_replicas(pp, dp)?;
            ranks.with_blocks(block_size, interleave)?.with_indexer_shards(shards).map(Self)
        })
    }

    #[getter]
    fn tp(&self) -> usize {
        self.0.tp()
    }

    #[getter]
    fn pcp(&self) -> usize {
        self.0.pcp()
    }

    #[getter]
    fn dcp(&self) -> usize {
        self.0.dcp()
    }

    #[getter]
    fn pp(&self) -> usize {
        self.0.pp()
    }

    #[getter]
    fn dp(&self) -> usize {
        self.0.dp()
    }

    #[getter]
    fn block_size(&self) -> usize {
        self.0.block_size()
    }

    #[getter]
    fn interleave(&self) -> usize {
        self.0.interleave()
    }

    #[getter]
    fn indexer_shards(&self) -> usize {
        self.0.indexer_shards()
    }

    /// The positions that one block id stands for: a page on each DCP rank.
    #[getter]
    fn block_tokens(&self) -> usize {
        self.0.block_tokens()
    }

    #[getter]
    fn world_size(&self) -> usize {
        self.0.world_size()
    }

    /// Where `rank` stands on each axis.
    fn coordinates<'py>(&self, py: Python<'py>, rank: i64) -> PyResult<Bound<'py, PyAny>> {
        let at = self.0.coordinates(size("rank", rank)?).map_err(raise)?;
        record(py, "Coordinates", (at.tp, at.pcp, at.dcp, at.pp, at.dp, at.indexer_shard))
    }

    /// The members of `rank`'s group along `axis`, in order.
    fn group(&self, axis: &str, rank: i64) -> PyResult<Vec<usize>> {
        let rank = size("rank", rank)?;
        self.0.coordinates(rank).map_err(raise)?;
        Ok(self.0.group(axis_named(axis)?, rank).ranks().collect())
    }

    /// Every group along `axis`.
    fn groups(&self, axis: &str) -> PyResult<Vec<Vec<usize>>> {
        Ok(self.0.groups(axis_named(axis)?))
    }

    /// The axes that a layer communicates on, less single-rank groups and repeats of an earlier axis.
    fn collective_axes(&self) -> Vec<&'static str> {
        self.0.collective_axes().into_iter().map(Axis::name).collect()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Recipe<'py> {
        Constructor::of::<Self>(py)
            .with("tp", self.tp())?
            .with("pcp", self.pcp())?
            .with("dcp", self.dcp())?
            .with("pp", self.pp())?
            .with("dp", self.dp())?
            .with("block_size", self.block_size())?
            .with("interleave", self.interleave())?
            .with("indexer_shards", self.indexer_shards())?
            .recipe()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
