//! Which new tokens the PCP ranks exchange.
//!
//! Slot lists follow the *write order*: the shared tokens, then the others of each PCP rank, padded alike.
//!
//! ```text
//! | shared | rank 0's sent tokens | rank 1's sent tokens | ...
//! ```

use super::step::{Piece, Step};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Exchange {
    /// The leading tokens that every PCP rank has, and so writes without waiting for another.
    pub shared: usize,
    /// The tokens after those that each PCP rank sends, padding included.
    pub sent: usize,
}

impl Step {
    /// The tokens that vllm-ascend treats as shared: its leading decodes. None if it exchanges nothing.
    pub(super) fn upstream_shared_tokens(&self) -> Option<usize> {
        if self.decodes_are_sharded() {
            return Some(0);
        }
        // A captured step under DCP has only replicated tokens.
        let exchanges = self.topology.pcp() > 1 && self.has_prefill() && self.graph.is_none();
        let decodes = |piece: &Piece| piece.request.is_none_or(|request| !self.requests[request].is_prefill);
        let leading_decodes = || self.pieces(0).take_while(decodes).map(|piece| piece.len).sum();
        exchanges.then(|| self.shared_tokens().min(leading_decodes()))
    }

    /// The least exchange that serves the step, or vllm-ascend's where that is larger.
    pub fn exchange(&self, as_upstream: bool) -> Exchange {
        if let Some(shared) = as_upstream.then(|| self.upstream_shared_tokens()).flatten() {
            return Exchange { shared, sent: self.padded_tokens - shared };
        }
        let shared = self.shared_tokens();
        let has_split = self.requests.iter().any(|entry| entry.seq_len > 0 && !entry.replicated);
        // A runner's rows may put a replicated request after padding that only some ranks have.
        let has_late = self.pieces(0).any(|piece| piece.request.is_some() && piece.token >= shared);
        let may_split = self.graph.is_some() && self.decodes_are_sharded();
        let sent = if has_split || has_late || may_split { self.padded_tokens - shared } else { 0 };
        Exchange { shared, sent }
    }

    /// The leading tokens that every PCP rank has.
    fn shared_tokens(&self) -> usize {
        let leading =
            |rank| self.pieces(rank).take_while(|piece| piece.replicated).map(|piece| piece.len).sum();
        (0..self.topology.pcp()).map(leading).min().unwrap_or(0)
    }
}
