//! `Planner`.

use ascend_sfa::Error;
use ascend_sfa::plan::{self, Row};
use numpy::PyArray2;
use numpy::ndarray::{Array2, ArrayView1, Ix2};
use pyo3::prelude::*;

use crate::batch::Batch;
use crate::config::Limits;
use crate::convert::{record, size};
use crate::error::{OrRaise, guarded, raise, require};
use crate::integers::with_integers;
use crate::metadata::Metadata;
use crate::topology::Topology;

/// Plans steps for one rank: first the batch into rows, then the rows into metadata.
///
/// Its calls take microseconds, so they keep the GIL: taking it back from a busy thread costs milliseconds.
#[pyclass(module = "ascend_sfa")]
pub(crate) struct Planner {
    pub inner: plan::Planner,
    pcp: usize,
}

fn read_rows(value: &Bound<'_, PyAny>, most: usize) -> PyResult<Vec<Row>> {
    with_integers::<Ix2, _>("rows", value, |table| {
        let fits = table.ncols() == 3 || table.nrows() == 0;
        require!(fits, "rows", "expected shape [n,3] for each PCP rank, got {:?}", table.shape());
        require!(table.nrows() <= most, "rows", "{} rows exceed the limit of {most}", table.nrows());
        let row = |row: ArrayView1<'_, i32>| {
            let field = |i: usize| size("rows", row[i].into());
            Ok(Row { request: field(0)?, start_pos: field(1)?, len: field(2)? })
        };
        table.outer_iter().map(row).collect()
    })
}

#[pymethods]
impl Planner {
    #[new]
    #[pyo3(signature = (topology, limits, rank=0))]
    fn new(topology: &Topology, limits: &Limits, rank: i64) -> PyResult<Self> {
        let rank = size("rank", rank)?;
        Ok(Self { inner: guarded(|| plan::Planner::new(topology.0, limits.0, rank))?, pcp: topology.0.pcp() })
    }

    /// Takes a batch, and splits it over the PCP ranks as vllm-ascend does.
    fn split(&mut self, batch: &Batch) -> PyResult<()> {
        guarded(|| batch.lend(|batch| self.inner.split(batch)))
    }

    /// Takes a batch with a model runner's own split: for each PCP rank, `[n,3]` of (request, start_pos, len).
    fn use_rows(&mut self, batch: &Batch, rows: &Bound<'_, PyAny>) -> PyResult<()> {
        let pcp = self.pcp;
        let wrong = || Error::invalid("rows", format_args!("expected a table for each of {pcp} PCP ranks"));
        if rows.len().or_raise(rows.py(), |_| wrong())? != pcp {
            return Err(raise(wrong()));
        }
        let rows: Vec<_> = (0..pcp)
            .map(|rank| read_rows(&rows.get_item(rank)?, self.inner.max_rows()))
            .collect::<PyResult<_>>()?;
        let rows: Vec<_> = rows.iter().map(Vec::as_slice).collect();
        guarded(|| batch.lend(|batch| self.inner.use_rows(batch, &rows)))
    }

    /// A PCP rank's rows in the order of its tokens, as `[n,3]` of (request, start_pos, len).
    fn rows<'py>(&self, py: Python<'py>, pcp_rank: i64) -> PyResult<Bound<'py, PyArray2<i32>>> {
        let rank = size("pcp_rank", pcp_rank)?;
        require!(rank < self.pcp, "pcp_rank", "must be below {}, got {rank}", self.pcp);
        let fields = |row: &Row| [row.request, row.start_pos, row.len].map(|field| field as i32);
        let rows: Vec<_> = self.inner.rows(rank).iter().map(fields).collect();
        Ok(PyArray2::from_owned_array(py, Array2::from(rows)))
    }

    /// Builds this rank's metadata from the rows, over the previous metadata.
    fn metadata(this: &Bound<'_, Self>) -> PyResult<Metadata> {
        let mut planner = this.try_borrow_mut()?;
        guarded(|| planner.inner.metadata().map(|metadata| Metadata::new(&metadata, this.clone().unbind())))
    }

    /// The tokens that this rank's layer takes. In a captured or padded step that includes the padding.
    #[getter]
    fn num_tokens(&self) -> usize {
        self.inner.num_tokens()
    }

    /// The largest `num_tokens` of any PCP rank.
    #[getter]
    fn padded_tokens(&self) -> usize {
        self.inner.padded_tokens()
    }

    /// The key of the graph that can replay this step, if it was planned for capture.
    #[getter]
    fn graph_key<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let key = self.inner.graph_key();
        key.map(|key| record(py, "GraphShape", (key.requests, key.tokens, key.context))).transpose()
    }
}
