//! The two public planning stages: batch to rows, and rows to metadata.

use super::step::{Row, Step};
use super::tables::BlockSet;
use super::words::Words;
use super::{Batch, GraphShape, Limits, Metadata, metadata_lists};
use crate::error::{Result, reserve};
use crate::topology::{Coordinates, Topology};

/// Plans steps for one rank. The result is a pure function of the batch, and nothing is allocated after
/// [`new`](Self::new). After an error the planner holds no plan: it has no rows, and a layer refuses to load it.
///
/// ```
/// use ascend_sfa::plan::{Batch, Limits, Planner, Request};
/// use ascend_sfa::topology::Topology;
///
/// let topology = Topology::new(1, 2, 2)?.with_blocks(4, 4)?;
/// let mut planner = Planner::new(topology, Limits::new(64, 4, 16), 0)?;
/// planner.split(&Batch::new(&[Request::new(5, 1, 3, &[7]), Request::new(3, 7, 10, &[5, 2])]))?;
/// assert_eq!(planner.metadata()?.positions, [5, 3, 4, 9, 0]);
/// # Ok::<(), ascend_sfa::Error>(())
/// ```
pub struct Planner {
    step: Step,
    place: Coordinates,
    words: Words,
    gathered_blocks: BlockSet,
    sorted_rows: Vec<(Row, usize)>,
}

impl Planner {
    /// Reserves the buffers for any step within `limits`.
    pub fn new(topology: Topology, limits: Limits, rank: usize) -> Result<Self> {
        limits.check()?;
        Ok(Self {
            place: topology.coordinates(rank)?,
            step: Step::new(topology, limits)?,
            words: Words::new(metadata_lists::capacity(&topology, &limits))?,
            gathered_blocks: BlockSet::new(&topology, &limits)?,
            sorted_rows: reserve(limits.all_rows_capacity(&topology), "rows")?,
        })
    }

    /// Takes a batch, and splits it over the PCP ranks as vllm-ascend does.
    pub fn split(&mut self, batch: &Batch<'_>) -> Result<()> {
        let step = &mut self.step;
        step.take_requests(batch)
            .map(|()| step.split())
            .and_then(|()| step.finish())
            .inspect_err(|_| step.clear())
    }

    /// Takes a batch with a model runner's own split: a list of rows for each PCP rank, at most two a request.
    ///
    /// Each request is either whole on every rank, or cut into pieces that hold each of its tokens once.
    pub fn use_rows(&mut self, batch: &Batch<'_>, rows: &[&[Row]]) -> Result<()> {
        let step = &mut self.step;
        let taken = step.take_requests(batch).and_then(|()| step.take_rows(rows, &mut self.sorted_rows));
        taken.and_then(|()| step.finish()).inspect_err(|_| step.clear())
    }

    /// The most rows that [`use_rows`](Self::use_rows) takes for one PCP rank.
    pub fn max_rows(&self) -> usize {
        self.step.limits.row_capacity(&self.step.topology)
    }

    /// The rows of a PCP rank, in the order of its tokens. Empty if there is no such rank.
    pub fn rows(&self, pcp_rank: usize) -> &[Row] {
        if pcp_rank < self.step.topology.pcp() { self.step.rows(pcp_rank) } else { &[] }
    }

    /// The tokens that this rank's layer takes. In a captured or padded step that includes the padding.
    pub fn num_tokens(&self) -> usize {
        self.step.tokens(self.place.pcp)
    }

    /// The largest [`num_tokens`](Self::num_tokens) of any PCP rank.
    pub fn padded_tokens(&self) -> usize {
        self.step.padded_tokens
    }

    /// The key of the graph that can replay this step, if it was planned for capture.
    pub fn graph_key(&self) -> Option<GraphShape> {
        self.step.graph
    }

    /// Builds this rank's metadata from the rows.
    pub fn metadata(&mut self) -> Result<Metadata<'_>> {
        metadata_lists::build(&self.step, self.place, &mut self.words, &mut self.gathered_blocks)
    }

    /// Builds the metadata of any rank, for tools that show them all.
    pub fn metadata_of(&mut self, rank: usize) -> Result<Metadata<'_>> {
        let place = self.step.topology.coordinates(rank)?;
        metadata_lists::build(&self.step, place, &mut self.words, &mut self.gathered_blocks)
    }

    pub(crate) fn step(&self) -> &Step {
        &self.step
    }
}
