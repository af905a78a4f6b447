//! `Batch`.

use ascend_sfa::plan::{self, GraphShape, MAX_STEP_REQUESTS, MAX_TABLE_WORDS, Request};
use ascend_sfa::{Error, Result};
use numpy::PyArray1;
use numpy::ndarray::{ArrayView1, Ix1, Ix2};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::convert::{optional_size, size};
use crate::error::{OrRaise, raise, require};
use crate::integers::{sizes, with_integers};
use crate::pickle::{Constructor, Recipe};

/// One step's requests, with an entry for each in every list. It keeps a copy of what it is given.
///
/// A request's blocks are the first `num_blocks` (default: all) of its row of `block_table`, which is a 2-D array
/// or a list of lists. `table_rows` names that row (default: the request's index). Where `padding` is true, the
/// tokens only fill space. `graph` pads a step for capture or replay; `padded_tokens` pads an eager one.
#[pyclass(module = "ascend_sfa", frozen)]
pub(crate) struct Batch {
    num_computed: Vec<usize>,
    num_scheduled: Vec<usize>,
    prompt_len: Vec<usize>,
    padding: Option<Vec<usize>>,
    blocks: Blocks,
    graph: Option<GraphShape>,
    padded_tokens: Option<usize>,
}

/// Every request's block ids, end to end.
struct Blocks {
    ids: Vec<i32>,
    bounds: Vec<usize>,
    counts: Option<Vec<usize>>,
    table_rows: Option<Vec<usize>>,
}

impl Blocks {
    fn of(&self, request: usize) -> &[i32] {
        &self.ids[self.bounds[request]..self.bounds[request + 1]]
    }

    fn read(&mut self, table: &Bound<'_, PyAny>, requests: usize) -> PyResult<()> {
        if table.is_instance_of::<PyList>() || table.is_instance_of::<PyTuple>() {
            return (0..requests).try_for_each(|request| {
                let row = table.get_item(self.row_of(request, requests, table.len()?)?)?;
                with_integers::<Ix1, _>("block_table", &row, |row| self.push(request, row))
            });
        }
        with_integers::<Ix2, _>("block_table", table, |table| {
            let all = self.counts.as_ref().map_or(requests * table.ncols(), |counts| counts.iter().sum());
            // Only a hint: `push` reports a failure.
            let _ = self.ids.try_reserve(all.min(table.len()));
            (0..requests).try_for_each(|i| self.push(i, table.row(self.row_of(i, requests, table.nrows())?)))
        })
    }

    fn row_of(&self, request: usize, requests: usize, rows: usize) -> PyResult<usize> {
        let Some(row) = self.table_rows.as_ref().map(|rows| rows[request]) else {
            require!(
                rows == requests,
                "block_table",
                "expected a row for each of {requests} requests, got {rows}"
            );
            return Ok(request);
        };
        require!(row < rows, "table_rows", "entry {request} is {row}, but block_table has {rows} rows");
        Ok(row)
    }

    fn push(&mut self, request: usize, row: ArrayView1<'_, i32>) -> PyResult<()> {
        let count = self.counts.as_ref().map_or(row.len(), |counts| counts[request]);
        let columns = row.len();
        require!(
            count <= columns,
            "num_blocks",
            "entry {request} is {count}, but block_table has {columns} there"
        );
        let total = self.ids.len() + count;
        require!(total <= MAX_TABLE_WORDS, "block_table", "has more than {MAX_TABLE_WORDS} entries");
        let refused = |_| raise(Error::OutOfMemory { bytes: 4 * total, purpose: "block ids".into() });
        self.ids.try_reserve(count).map_err(refused)?;
        match row.as_slice() {
            Some(row) => self.ids.extend_from_slice(&row[..count]),
            None => self.ids.extend(row.iter().take(count)),
        }
        self.bounds.push(total);
        Ok(())
    }
}

fn graph_shape(value: &Bound<'_, PyAny>) -> PyResult<GraphShape> {
    let [requests, tokens, context] =
        value.extract().or_raise(value.py(), |_| Error::invalid("graph", "expected a GraphShape"))?;
    Ok(GraphShape {
        requests: size("graph.requests", requests)?,
        tokens: size("graph.tokens", tokens)?,
        context: size("graph.context", context)?,
    })
}

#[pymethods]
impl Batch {
    #[new]
    #[pyo3(signature = (
        num_computed, num_scheduled, prompt_len, block_table, num_blocks=None, *,
        table_rows=None, padding=None, graph=None, padded_tokens=None
    ))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        num_computed: &Bound<'_, PyAny>,
        num_scheduled: &Bound<'_, PyAny>,
        prompt_len: &Bound<'_, PyAny>,
        block_table: &Bound<'_, PyAny>,
        num_blocks: Option<&Bound<'_, PyAny>>,
        table_rows: Option<&Bound<'_, PyAny>>,
        padding: Option<&Bound<'_, PyAny>>,
        graph: Option<&Bound<'_, PyAny>>,
        padded_tokens: Option<i64>,
    ) -> PyResult<Self> {
        let num_computed = sizes("num_computed", num_computed, MAX_STEP_REQUESTS)?;
        let requests = num_computed.len();
        let list = |name, value| {
            let list = sizes(name, value, MAX_STEP_REQUESTS)?;
            let got = list.len();
            require!(got == requests, name, "expected {requests} entries, as in num_computed, got {got}");
            Ok(list)
        };
        let optional = |name, value: Option<_>| value.map(|value| list(name, value)).transpose();
        let num_scheduled = list("num_scheduled", num_scheduled)?;
        let prompt_len = list("prompt_len", prompt_len)?;
        let mut blocks = Blocks {
            ids: Vec::new(),
            bounds: vec![0],
            counts: optional("num_blocks", num_blocks)?,
            table_rows: optional("table_rows", table_rows)?,
        };
        blocks.read(block_table, requests)?;
        Ok(Self {
            num_computed,
            num_scheduled,
            prompt_len,
            padding: optional("padding", padding)?,
            blocks,
            graph: graph.map(graph_shape).transpose()?,
            padded_tokens: optional_size("padded_tokens", padded_tokens)?,
        })
    }

    fn __len__(&self) -> usize {
        self.num_computed.len()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Recipe<'py> {
        // Each request keeps only its own blocks, so `num_blocks` and `table_rows` have done their work.
        let row = |request| PyArray1::from_slice(py, self.blocks.of(request));
        let rows: Vec<_> = (0..self.__len__()).map(row).collect();
        Constructor::of::<Self>(py)
            .with("num_computed", &self.num_computed)?
            .with("num_scheduled", &self.num_scheduled)?
            .with("prompt_len", &self.prompt_len)?
            .with("block_table", rows)?
            .with("padding", &self.padding)?
            .with("graph", self.graph.map(|graph| (graph.requests, graph.tokens, graph.context)))?
            .with("padded_tokens", self.padded_tokens)?
            .recipe()
    }
}

impl Batch {
    /// Lends `work` the crate's form of this batch.
    pub fn lend<T>(&self, work: impl FnOnce(&plan::Batch<'_>) -> Result<T>) -> Result<T> {
        let request = |i: usize| {
            if self.padding.as_ref().is_some_and(|padding| padding[i] != 0) {
                return Request::padding(self.num_scheduled[i]);
            }
            Request::new(self.num_computed[i], self.num_scheduled[i], self.prompt_len[i], self.blocks.of(i))
        };
        let requests: Vec<_> = (0..self.num_computed.len()).map(request).collect();
        let mut batch = plan::Batch::new(&requests);
        batch.graph = self.graph;
        batch.padded_tokens = self.padded_tokens;
        work(&batch)
    }
}
