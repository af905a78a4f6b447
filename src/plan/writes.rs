//! Refusing a step whose cache writes would spoil each other.

use super::step::Step;
use crate::config::Limits;
use crate::error::{Error, Result, reserve};
use crate::topology::Topology;

/// The positions of one block that one request writes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Written {
    block: i32,
    start: usize,
    end: usize,
    request: usize,
}

pub(crate) struct WriteCheck {
    written: Vec<Written>,
    /// For each block id, the visit in which it was last seen. Each request of each step is a visit.
    seen_in: Vec<u32>,
    visit: u32,
    /// One request's ids, where they are too large for that table.
    sorted: Vec<i32>,
}

impl WriteCheck {
    pub fn new(topology: &Topology, limits: &Limits) -> Result<Self> {
        let written = 2 * limits.max_requests + limits.token_capacity() / topology.block_tokens();
        Ok(Self {
            written: reserve(written, "written blocks")?,
            seen_in: reserve(limits.tabled_block_ids(), "block ids")?,
            visit: 0,
            sorted: reserve(limits.block_columns(topology), "block ids")?,
        })
    }

    /// Requests may share blocks, and one may read what another writes. Spare blocks are not looked at.
    pub fn check(&mut self, step: &Step) -> Result<()> {
        let block_tokens = step.topology.block_tokens();
        self.written.clear();
        for request in step.active_requests() {
            let entry = &step.requests[request];
            let blocks = step.blocks_of(request, entry.seq_len);
            if let Some(id) = self.repeated(blocks, step.blocks_needed) {
                let field = format_args!("requests[{request}].block_ids");
                return Err(Error::invalid(field, format_args!("lists block {id} twice")));
            }
            for (column, &block) in blocks.iter().enumerate().skip(entry.computed / block_tokens) {
                let first = column * block_tokens;
                let start = entry.computed.saturating_sub(first);
                let end = (entry.seq_len - first).min(block_tokens);
                self.written.push(Written { block, start, end, request });
            }
        }
        self.written.sort_unstable();
        for pair in self.written.windows(2) {
            let [a, b] = [pair[0], pair[1]];
            if a.block == b.block && b.start < a.end {
                let field = format_args!("requests[{}].block_ids", a.request.max(b.request));
                let other = a.request.min(b.request);
                let reason = format_args!("writes the same slot of block {} as requests[{other}]", a.block);
                return Err(Error::invalid(field, reason));
            }
        }
        Ok(())
    }

    /// An id that `blocks` lists twice. All are below `end`.
    fn repeated(&mut self, blocks: &[i32], end: usize) -> Option<i32> {
        if end > self.seen_in.capacity() {
            self.sorted.clear();
            self.sorted.extend_from_slice(blocks);
            self.sorted.sort_unstable();
            return self.sorted.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0]);
        }
        if self.visit == u32::MAX {
            self.seen_in.clear();
            self.visit = 0;
        }
        self.visit += 1;
        self.seen_in.resize(self.seen_in.len().max(end), 0);
        let visit = self.visit;
        let seen_in = self.seen_in.as_mut_slice();
        blocks.iter().copied().find(|&id| std::mem::replace(&mut seen_in[id as usize], visit) == visit)
    }
}
