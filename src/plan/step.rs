//! The first planning stage's result: a checked copy of the batch, and each PCP rank's rows.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use super::words::MAX_TABLE_WORDS;
use super::{Batch, GraphShape, Limits};
use crate::config::Pooling;
use crate::error::{Result, ensure, reserve};
use crate::topology::Topology;

/// Consecutive tokens of one request on one PCP rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    /// The request's index in the batch.
    pub request: usize,
    /// The position of the first token.
    pub start_pos: usize,
    /// The number of tokens.
    pub len: usize,
}

/// A request, and what the split made of it.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub computed: usize,
    pub scheduled: usize,
    /// 0 for padding and for a request without tokens.
    pub seq_len: usize,
    /// Where its tokens start in the unsplit batch.
    pub first_token: usize,
    pub is_prefill: bool,
    /// Every PCP rank has all of its tokens. Always so without PCP.
    pub replicated: bool,
    blocks: Range<usize>,
}

/// A row, or a part of one, with its place among its PCP rank's tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    /// None for padding.
    pub request: Option<usize>,
    pub start_pos: usize,
    pub len: usize,
    pub token: usize,
    pub replicated: bool,
}

impl Piece {
    /// The positions that its last token sees.
    pub fn seq_len(&self) -> usize {
        if self.request.is_some() { self.start_pos + self.len } else { 0 }
    }

    pub fn positions(&self) -> Range<usize> {
        self.start_pos..self.start_pos + self.len
    }

    pub fn tokens(&self) -> Range<usize> {
        self.token..self.token + self.len
    }

    /// The visible query-key pairs of its first `tokens` tokens.
    pub fn pairs(&self, tokens: usize, pooling: Pooling) -> u64 {
        self.request.map_or(0, |_| pooling.pairs(self.start_pos + tokens) - pooling.pairs(self.start_pos))
    }

    pub fn part(self, range: Range<usize>) -> Self {
        Self {
            start_pos: self.start_pos + range.start,
            token: self.token + range.start,
            len: range.len(),
            ..self
        }
    }
}

pub(crate) struct Step {
    pub topology: Topology,
    pub limits: Limits,
    pub requests: Vec<Entry>,
    pub graph: Option<GraphShape>,
    /// False until a batch has been accepted whole, and again after one is refused.
    pub is_planned: bool,
    /// The block ids that the caches must hold.
    pub blocks_needed: usize,
    /// The largest token count of any PCP rank, or the graph's.
    pub padded_tokens: usize,
    /// Whether a layer also takes the padding up to that count.
    pads_ranks: bool,
    block_ids: Vec<i32>,
    pub(super) rows: Vec<Row>,
    /// Where each PCP rank's rows end.
    pub(super) row_ends: Vec<usize>,
}

impl Step {
    pub fn new(topology: Topology, limits: Limits) -> Result<Self> {
        let mut step = Self {
            topology,
            limits,
            requests: reserve(limits.max_requests, "requests")?,
            graph: None,
            is_planned: false,
            blocks_needed: 0,
            padded_tokens: 0,
            pads_ranks: false,
            block_ids: reserve(limits.block_id_capacity(&topology), "block ids")?,
            rows: reserve(limits.all_rows_capacity(&topology), "rows")?,
            row_ends: reserve(topology.pcp(), "rows")?,
        };
        step.clear();
        Ok(step)
    }

    /// Becomes the empty step.
    pub fn clear(&mut self) {
        self.requests.clear();
        self.block_ids.clear();
        self.rows.clear();
        self.row_ends.clear();
        self.row_ends.resize(self.topology.pcp(), 0);
        self.graph = None;
        self.is_planned = false;
        self.blocks_needed = 0;
        self.padded_tokens = 0;
        self.pads_ranks = false;
    }

    /// Checks and copies the requests. The rows are still to come.
    pub fn take_requests(&mut self, batch: &Batch<'_>) -> Result<()> {
        self.clear();
        self.blocks_needed = batch.check(&self.topology, &self.limits)?;
        self.graph = batch.graph;
        self.padded_tokens = batch.padded_tokens.unwrap_or(0);
        self.pads_ranks = batch.graph.is_some() || batch.padded_tokens.is_some();
        let pcp = self.topology.pcp();
        let dcp = self.topology.dcp();
        let mut first_token = 0;
        for request in batch.requests {
            let computed = request.num_computed;
            let scheduled = request.num_scheduled;
            let seq_len = request.seq_len();
            let tail_decodes = scheduled == 1 && computed > 0 && (pcp == 1 || dcp == 1);
            let is_prefill = seq_len > 0 && computed < request.prompt_len && !tail_decodes;
            let blocks = self.block_ids.len()..self.block_ids.len() + request.block_ids.len();
            ensure!(
                blocks.end <= MAX_TABLE_WORDS,
                "block_ids",
                "a step holds at most {MAX_TABLE_WORDS} of them"
            );
            self.block_ids.extend_from_slice(request.block_ids);
            let computed = if request.is_padding { 0 } else { computed };
            let replicated = pcp == 1;
            self.requests.push(Entry {
                computed,
                scheduled,
                seq_len,
                first_token,
                is_prefill,
                replicated,
                blocks,
            });
            first_token += scheduled;
        }
        Ok(())
    }

    /// Derives the padded size from the rows, and checks them against the graph's shape.
    pub fn finish(&mut self) -> Result<()> {
        let ranks = 0..self.topology.pcp();
        let tokens = ranks.map(|rank| self.real_tokens(rank)).max().unwrap_or(0);
        self.padded_tokens = self.graph.map_or(tokens.max(self.padded_tokens), |shape| shape.tokens);
        if let Some(shape) = self.graph {
            self.check_shape(shape, tokens)?;
        }
        self.is_planned = true;
        Ok(())
    }

    fn check_shape(&self, shape: GraphShape, tokens: usize) -> Result<()> {
        ensure!(
            tokens <= shape.tokens,
            "graph.tokens",
            "is {}, but a rank has {tokens} tokens",
            shape.tokens
        );
        let mut rows = (0..self.topology.pcp()).map(|rank| self.rows(rank).len()).max().unwrap_or(0);
        if !self.decodes_are_sharded() {
            rows = rows.max(self.requests.len());
            let split = self.requests.iter().position(|entry| entry.scheduled > 0 && !entry.replicated);
            if let Some(request) = split {
                let reason =
                    "is split over PCP ranks, which a captured step cannot be under DCP; run it eagerly";
                return Err(crate::Error::invalid(format_args!("requests[{request}]"), reason));
            }
        }
        ensure!(
            rows <= shape.requests,
            "graph.requests",
            "is {}, but a rank has {rows} rows",
            shape.requests
        );
        Ok(())
    }

    /// Whether each decode has one PCP owner.
    pub fn decodes_are_sharded(&self) -> bool {
        self.topology.pcp() > 1 && self.topology.dcp() == 1
    }

    /// The requests that have real tokens.
    pub fn active_requests(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.requests.len()).filter(|&request| self.requests[request].seq_len > 0)
    }

    /// About how many of some `tokens` of a request one PCP rank has.
    pub fn tokens_on_a_rank(&self, entry: &Entry, tokens: usize) -> usize {
        if entry.replicated { tokens } else { tokens.div_ceil(self.topology.pcp()) }
    }

    /// A hash of all that a layer's program depends on.
    pub fn digest(&self) -> u64 {
        let shape = self.graph.map_or([0; 3], |shape| [shape.requests, shape.tokens, shape.context]);
        let sizes = [self.padded_tokens, usize::from(self.pads_ranks)];
        let mut digest = xxh3_64(bytemuck::cast_slice(&self.block_ids));
        // Each value passes through a full-width multiplication, so that none can cancel another.
        let mut add = |value: usize| {
            digest = (digest.rotate_left(23) ^ value as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        shape.into_iter().chain(sizes).chain(self.row_ends.iter().copied()).for_each(&mut add);
        for entry in &self.requests {
            add(entry.computed << 32 | entry.scheduled);
            add(entry.blocks.end << 2 | usize::from(entry.seq_len > 0) << 1 | usize::from(entry.is_prefill));
        }
        // Without PCP the rows are the requests.
        for row in self.rows.iter().filter(|_| self.topology.pcp() > 1) {
            add(row.request << 48 ^ row.start_pos << 22 ^ row.len);
        }
        digest
    }

    pub fn has_prefill(&self) -> bool {
        self.requests.iter().any(|entry| entry.is_prefill)
    }

    #[inline]
    pub fn block_ids(&self, request: usize) -> &[i32] {
        &self.block_ids[self.requests[request].blocks.clone()]
    }

    /// The leading blocks of a request that hold its first `len` positions.
    pub fn blocks_of(&self, request: usize, len: usize) -> &[i32] {
        &self.block_ids(request)[..len.div_ceil(self.topology.block_tokens())]
    }

    /// The blocks that vllm-ascend gathers for a request: under PCP the spare ones too.
    pub fn upstream_gather_blocks(&self, request: usize) -> &[i32] {
        match self.topology.pcp() {
            1 => self.blocks_of(request, self.requests[request].seq_len),
            _ => self.block_ids(request),
        }
    }

    pub fn rows(&self, pcp_rank: usize) -> &[Row] {
        let start = if pcp_rank == 0 { 0 } else { self.row_ends[pcp_rank - 1] };
        &self.rows[start..self.row_ends[pcp_rank]]
    }

    pub fn real_tokens(&self, pcp_rank: usize) -> usize {
        self.rows(pcp_rank).iter().map(|row| row.len).sum()
    }

    /// The tokens that the rank's layer handles, with any padding that the batch asked for.
    pub fn tokens(&self, pcp_rank: usize) -> usize {
        if self.pads_ranks { self.padded_tokens } else { self.real_tokens(pcp_rank) }
    }

    /// A rank's tokens as non-empty pieces, that padding last.
    pub fn pieces(&self, pcp_rank: usize) -> impl Iterator<Item = Piece> + Clone + '_ {
        let rows = self.rows(pcp_rank).iter().scan(0, |token, row| {
            let entry = &self.requests[row.request];
            let request = (entry.seq_len > 0).then_some(row.request);
            *token += row.len;
            Some(Piece {
                request,
                start_pos: row.start_pos,
                len: row.len,
                token: *token - row.len,
                replicated: entry.replicated,
            })
        });
        let padding = self.pads_ranks.then(|| {
            let token = self.real_tokens(pcp_rank);
            let replicated =
                self.topology.pcp() == 1 || (self.graph.is_some() && !self.decodes_are_sharded());
            Piece { request: None, start_pos: 0, len: self.padded_tokens - token, token, replicated }
        });
        rows.chain(padding).filter(|piece| piece.len > 0)
    }
}

impl Limits {
    /// The rows of one PCP rank: a head and a tail for each request, and padding or a placeholder.
    pub(crate) fn row_capacity(&self, topology: &Topology) -> usize {
        self.max_requests * topology.pcp().min(2) + 1
    }

    pub(crate) fn all_rows_capacity(&self, topology: &Topology) -> usize {
        self.row_capacity(topology) * topology.pcp()
    }

    /// The block ids of the longest request.
    pub(crate) fn block_columns(&self, topology: &Topology) -> usize {
        self.max_model_len.div_ceil(topology.block_tokens())
    }

    /// The block ids that a table with an entry for each has room for. Real caches hold fewer; larger ids are sorted.
    pub(crate) fn tabled_block_ids(&self) -> usize {
        self.num_blocks.unwrap_or(usize::MAX).min(1 << 20)
    }

    pub(crate) fn block_id_capacity(&self, topology: &Topology) -> usize {
        (self.max_requests * self.block_columns(topology)).min(MAX_TABLE_WORDS)
    }
}
