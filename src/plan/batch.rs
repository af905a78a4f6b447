//! One step's requests, as the scheduler hands them over.

use super::{Limits, MAX_POSITIONS, MAX_STEP_REQUESTS, MAX_STEP_TOKENS};
use crate::error::{Result, ensure};
use crate::topology::Topology;

/// One request's share of a step: positions `num_computed..num_computed + num_scheduled`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request<'a> {
    /// Tokens already in the cache.
    pub num_computed: usize,
    /// Tokens in this step, drafts included. May be 0.
    pub num_scheduled: usize,
    /// The length of the prompt.
    pub prompt_len: usize,
    /// Its blocks in order, each for [`Topology::block_tokens`] positions. Spare ones may follow.
    pub block_ids: &'a [i32],
    /// Its tokens only fill space: they are not written, see no keys and give zeros.
    pub is_padding: bool,
}

impl<'a> Request<'a> {
    /// A real request.
    pub fn new(num_computed: usize, num_scheduled: usize, prompt_len: usize, block_ids: &'a [i32]) -> Self {
        Self { num_computed, num_scheduled, prompt_len, block_ids, is_padding: false }
    }

    /// Padding tokens, which may stand anywhere in a batch.
    pub fn padding(tokens: usize) -> Self {
        Self { is_padding: true, ..Self::new(0, tokens, 0, &[]) }
    }

    /// The positions that must be in the cache after the step.
    pub(super) fn seq_len(&self) -> usize {
        let idle = self.is_padding || self.num_scheduled == 0;
        if idle { 0 } else { self.num_computed.saturating_add(self.num_scheduled) }
    }
}

/// The padded shape of a step that is captured in a graph, and so the graph's key.
///
/// Steps of one shape have the same routes, buffers and collectives, whatever their lengths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GraphShape {
    /// The most rows on a PCP rank.
    pub requests: usize,
    /// The tokens on each PCP rank, padding included.
    pub tokens: usize,
    /// The longest request.
    pub context: usize,
}

/// The global batch of one step. Every rank of a stage plans from the same one. It may be empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch<'a> {
    /// The requests, in the order of their tokens.
    pub requests: &'a [Request<'a>],
    /// The shape to pad to, if the step is captured or replayed.
    pub graph: Option<GraphShape>,
    /// If set, every PCP rank of an eager step is padded to the same token count, and to at least this.
    pub padded_tokens: Option<usize>,
}

impl<'a> Batch<'a> {
    /// A step that runs eagerly.
    pub fn new(requests: &'a [Request<'a>]) -> Self {
        Self { requests, graph: None, padded_tokens: None }
    }

    /// The same eager step, with each PCP rank padded to at least `tokens`, as piecewise graphs need.
    pub fn padded_to(self, tokens: usize) -> Self {
        Self { padded_tokens: Some(tokens), ..self }
    }

    /// The same step, padded to `shape` for capture or replay.
    pub fn captured(self, shape: GraphShape) -> Self {
        Self { graph: Some(shape), ..self }
    }

    /// Refuses a request that grows past `max_model_len`.
    pub fn check_length(&self, max_model_len: usize) -> Result<()> {
        for (i, request) in self.requests.iter().enumerate() {
            let Request { num_computed, num_scheduled, prompt_len, .. } = *request;
            ensure!(
                num_computed.saturating_add(num_scheduled) <= max_model_len || request.is_padding,
                format_args!("requests[{i}]"),
                "num_computed {num_computed} + num_scheduled {num_scheduled} exceeds max_model_len {max_model_len}"
            );
            ensure!(
                prompt_len <= MAX_POSITIONS,
                format_args!("requests[{i}].prompt_len"),
                "must be at most {MAX_POSITIONS}, got {prompt_len}"
            );
        }
        Ok(())
    }

    fn num_tokens(&self) -> usize {
        self.requests.iter().fold(0, |sum, request| sum.saturating_add(request.num_scheduled))
    }

    /// Checks all that does not depend on the split, and returns how many block ids the caches must hold.
    pub(super) fn check(&self, topology: &Topology, limits: &Limits) -> Result<usize> {
        let count = self.requests.len();
        let tokens = self.num_tokens();
        let capacity = limits.token_capacity();
        ensure!(
            count <= limits.max_requests,
            "requests",
            "{count} exceed the limit of {}",
            limits.max_requests
        );
        self.check_length(limits.max_model_len)?;
        ensure!(
            tokens <= capacity,
            "num_scheduled",
            "the step has {tokens} tokens, above the limit of {capacity}"
        );
        let padded = self.padded_tokens.unwrap_or(0);
        ensure!(padded <= capacity, "padded_tokens", "{padded} exceed the limit of {capacity}");
        if let Some(shape) = self.graph {
            self.check_shape(shape, limits)?;
        }
        let mut blocks = 0;
        for (i, request) in self.requests.iter().enumerate() {
            blocks = blocks.max(check_blocks(i, request, topology, limits)?);
        }
        Ok(blocks)
    }

    fn check_shape(&self, shape: GraphShape, limits: &Limits) -> Result<()> {
        for (field, size, limit) in [
            ("graph.requests", shape.requests, limits.max_requests),
            ("graph.tokens", shape.tokens, limits.token_capacity()),
            ("graph.context", shape.context, limits.max_model_len),
        ] {
            crate::error::ensure_size(field, size, limit)?;
        }
        let longest = self.requests.iter().map(Request::seq_len).max().unwrap_or(0);
        ensure!(
            longest <= shape.context,
            "graph.context",
            "is {}, but a request has {longest} tokens",
            shape.context
        );
        Ok(())
    }
}

fn check_blocks(i: usize, request: &Request<'_>, topology: &Topology, limits: &Limits) -> Result<usize> {
    let ids = request.block_ids;
    let block_tokens = topology.block_tokens();
    let len = request.seq_len();
    let field = format_args!("requests[{i}].block_ids");
    ensure!(
        len <= ids.len().saturating_mul(block_tokens),
        field,
        "{len} tokens need {} blocks of {block_tokens}, got {}",
        len.div_ceil(block_tokens),
        ids.len()
    );
    ensure!(
        ids.len().saturating_sub(1).saturating_mul(block_tokens) < limits.max_model_len,
        field,
        "{} blocks of {block_tokens} reach past max_model_len {}",
        ids.len(),
        limits.max_model_len
    );
    // As u32, a negative id is larger than any other, so one maximum finds every fault.
    let Some(highest) = ids.iter().map(|&id| id as u32).max() else { return Ok(0) };
    ensure!(highest as i32 >= 0, field, "id {} is negative", highest as i32);
    let blocks = highest as usize + 1;
    let held = limits.num_blocks.unwrap_or(usize::MAX);
    ensure!(blocks <= held, field, "id {highest} is outside the cache's {held} blocks");
    let usable = topology.indexer_sharding().max_blocks();
    ensure!(
        blocks <= usable,
        field,
        "the slots of id {highest} do not fit int32; the largest usable id is {}",
        usable - 1
    );
    Ok(blocks)
}

impl Limits {
    /// The smallest limits that hold `batch`, within the crate's own.
    pub fn for_batch(topology: &Topology, batch: &Batch<'_>) -> Self {
        let shape = batch.graph.unwrap_or(GraphShape { requests: 1, tokens: 1, context: 1 });
        let reach = |request: &Request<'_>| {
            let allocated = request.block_ids.len().saturating_mul(topology.block_tokens());
            allocated.max(request.num_computed.saturating_add(request.num_scheduled))
        };
        let longest = batch.requests.iter().map(reach).fold(shape.context, usize::max);
        Self::new(
            batch
                .num_tokens()
                .max(shape.tokens)
                .max(batch.padded_tokens.unwrap_or(0))
                .clamp(1, MAX_STEP_TOKENS),
            batch.requests.len().max(shape.requests).clamp(1, MAX_STEP_REQUESTS),
            longest.clamp(1, MAX_POSITIONS),
        )
    }
}
