//! Batches and their split over PCP ranks.

use std::mem::MaybeUninit;

use super::arguments::{Growing, array, create, given, growing, required, write_array};
use super::topology::SfaTopology;
use super::{SfaStatus, destroy, guard};
use crate::error::{Result, ensure, reserve};
use crate::plan::{Batch, GraphShape, Limits, Planner, Request, Row};

/// Plans steps for one rank.
pub struct SfaPlanner {
    pub(super) planner: Planner,
    pcp: usize,
    max_requests: usize,
    /// Room to convert a batch. Empty between calls, so the lifetime is never relied on.
    requests: Vec<Request<'static>>,
}

/// The largest step that buffers are sized for.
#[repr(C)]
pub struct SfaLimits {
    pub struct_size: usize,
    /// The scheduler's token budget for a step.
    pub max_tokens: usize,
    /// The most requests in a step, padding ones included.
    pub max_requests: usize,
    /// The longest request.
    pub max_model_len: usize,
    /// The most draft tokens of a request in a step.
    pub speculative_tokens: usize,
    /// The block ids that the caches hold, so that a larger one is refused when planning. By default unknown.
    pub num_blocks: usize,
}

/// One request's share of a step: `num_scheduled` positions from `num_computed` on.
#[repr(C)]
pub struct SfaRequest {
    pub num_computed: usize,
    /// Drafts included. May be 0.
    pub num_scheduled: usize,
    pub prompt_len: usize,
    /// Its blocks in order. Spare ones may follow.
    pub block_ids: *const i32,
    pub num_block_ids: usize,
    /// If not 0, the `num_scheduled` tokens only fill space: they are not written, see no keys and give zeros.
    pub is_padding: u32,
}

/// Consecutive tokens of one request, on one PCP rank.
#[repr(C)]
pub struct SfaRow {
    /// The request's place in the batch.
    pub request: usize,
    pub start_pos: usize,
    pub len: usize,
}

/// One PCP rank's rows, in the order of its tokens.
#[repr(C)]
pub struct SfaRowList {
    pub rows: *const SfaRow,
    pub num_rows: usize,
}

/// The padded shape of a captured step, and so the graph's key. Steps of one shape can replay one graph.
#[repr(C)]
pub struct SfaGraphShape {
    /// The most rows on a PCP rank.
    pub requests: usize,
    /// The tokens on each PCP rank, padding included.
    pub tokens: usize,
    /// The longest request.
    pub context: usize,
}

/// The global batch of one step. Every rank of a pipeline stage plans from the same one.
#[repr(C)]
pub struct SfaBatch {
    pub struct_size: usize,
    pub requests: *const SfaRequest,
    pub num_requests: usize,
    /// The shape to pad to for capture or replay. By default the step is eager.
    pub graph: SfaGraphShape,
    /// Pads every PCP rank of an eager step to one token count, at least this. By default none is padded.
    pub padded_tokens: usize,
    /// A model runner's own split, a list for each PCP rank. By default the split is vllm-ascend's.
    pub split: *const SfaRowList,
}

growing!(SfaLimits, SfaBatch);

impl From<SfaLimits> for Limits {
    fn from(limits: SfaLimits) -> Self {
        let SfaLimits { max_tokens, max_requests, max_model_len, speculative_tokens, num_blocks, .. } =
            limits;
        Self { max_tokens, max_requests, max_model_len, speculative_tokens, num_blocks: given(num_blocks) }
    }
}

impl SfaPlanner {
    /// # Safety
    /// The module's contract.
    unsafe fn plan(&mut self, batch: *const SfaBatch) -> Result<()> {
        // SAFETY: promised by the caller.
        let batch = unsafe { SfaBatch::read("batch", batch) }?;
        let count = batch.num_requests;
        let limit = self.max_requests;
        ensure!(count <= limit, "num_requests", "{count} exceed the limit of {limit}");
        // SAFETY: promised by the caller.
        for (i, request) in unsafe { array("requests", batch.requests, count) }?.iter().enumerate() {
            let SfaRequest { num_computed, num_scheduled, prompt_len, block_ids, num_block_ids, .. } =
                *request;
            self.requests.push(if request.is_padding != 0 {
                Request::padding(num_scheduled)
            } else {
                // SAFETY: promised by the caller.
                let ids =
                    unsafe { array(format_args!("requests[{i}].block_ids"), block_ids, num_block_ids) }?;
                Request::new(num_computed, num_scheduled, prompt_len, ids)
            });
        }
        let SfaGraphShape { requests, tokens, context } = batch.graph;
        let graph =
            ([requests, tokens, context] != [0; 3]).then_some(GraphShape { requests, tokens, context });
        let step = Batch { graph, padded_tokens: given(batch.padded_tokens), ..Batch::new(&self.requests) };
        if batch.split.is_null() {
            return self.planner.split(&step);
        }

        let mut split = Vec::new();
        // SAFETY: promised by the caller.
        for (rank, list) in unsafe { array("split", batch.split, self.pcp) }?.iter().enumerate() {
            let name = format_args!("split[{rank}].rows");
            let len = list.num_rows;
            let most = self.planner.max_rows();
            ensure!(len <= most, name, "{len} rows exceed the limit of {most}");
            // SAFETY: promised by the caller.
            let rows = unsafe { array(name, list.rows, len) }?.iter();
            split.push(Vec::from_iter(rows.map(|&SfaRow { request, start_pos, len }| Row {
                request,
                start_pos,
                len,
            })));
        }
        self.planner.use_rows(&step, &Vec::from_iter(split.iter().map(Vec::as_slice)))
    }
}

/// Reserves the buffers for any step within `limits`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_planner_create(
    topology: Option<&SfaTopology>,
    limits: *const SfaLimits,
    rank: usize,
    out: Option<&mut MaybeUninit<*mut SfaPlanner>>,
) -> SfaStatus {
    guard(|| {
        create(out, || {
            let topology = required("topology", topology)?.0;
            // SAFETY: the module's contract.
            let limits = Limits::from(unsafe { SfaLimits::read("limits", limits) }?);
            let planner = Planner::new(topology, limits, rank)?;
            let max_requests = limits.max_requests;
            Ok(SfaPlanner {
                planner,
                pcp: topology.pcp(),
                max_requests,
                requests: reserve(max_requests, "requests")?,
            })
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn sfa_planner_destroy(planner: Option<Box<SfaPlanner>>) {
    destroy(planner);
}

/// Plans a step. It keeps no pointer into `batch`. After a failure the planner holds the empty step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_planner_plan(
    planner: Option<&mut SfaPlanner>,
    batch: *const SfaBatch,
) -> SfaStatus {
    guard(|| {
        let handle = required("planner", planner)?;
        // SAFETY: the module's contract.
        let outcome = unsafe { handle.plan(batch) };
        handle.requests.clear();
        outcome.or_else(|error| handle.planner.split(&Batch::new(&[])).and(Err(error)))
    })
}

/// T: the tokens that this rank's layer takes, with the padding of a captured or padded step.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_planner_num_tokens(
    planner: Option<&SfaPlanner>,
    out: Option<&mut MaybeUninit<usize>>,
) -> SfaStatus {
    guard(|| {
        required("out", out)?.write(required("planner", planner)?.planner.num_tokens());
        Ok(())
    })
}

/// Lists the rows of a PCP rank, in the order of its tokens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_planner_rows(
    planner: Option<&SfaPlanner>,
    pcp_rank: usize,
    out: *mut SfaRow,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> SfaStatus {
    guard(|| {
        let SfaPlanner { planner, pcp, .. } = required("planner", planner)?;
        ensure!(pcp_rank < *pcp, "pcp_rank", "must be below {pcp}, got {pcp_rank}");
        let rows = planner.rows(pcp_rank).iter();
        let rows = rows.map(|&Row { request, start_pos, len }| SfaRow { request, start_pos, len });
        // SAFETY: the module's contract.
        unsafe { write_array(rows, out, capacity, count) }
    })
}
