//! The room for the pools that one step finishes. `lower::pools` draws the layout.

use super::super::memory::total;
use crate::config::{LayerConfig, Pooling};
use crate::plan::{GraphShape, Step};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StagedPools {
    /// Those that an earlier step began.
    pub resumed: usize,
    /// Those that lie wholly in this step.
    pub whole: usize,
}

impl StagedPools {
    /// Room for any step of so many requests and tokens.
    fn at_most(pooling: Pooling, requests: usize, tokens: usize) -> Self {
        Self { resumed: requests.min(tokens), whole: pooling.keys(tokens) }
    }

    pub fn of_graph(pooling: Pooling, step: &Step, shape: GraphShape) -> Self {
        let holders = if step.decodes_are_sharded() { step.topology.pcp() } else { 1 };
        let requests = (holders * shape.requests).min(step.limits.max_requests);
        let tokens = (holders * shape.tokens).min(step.limits.token_capacity());
        Self::at_most(pooling, requests, tokens)
    }

    pub fn total(self) -> usize {
        self.resumed + self.whole
    }

    /// An upper bound on the workspace that pooling takes in any step. A pool's tokens may come in different tiles
    /// of the exchange, so this part is not tiled.
    pub fn most_bytes(config: &LayerConfig) -> usize {
        let Some((tail, _)) = config.tails() else { return 0 };
        let limits = &config.limits;
        let pools = Self::at_most(config.pooling(), limits.max_requests, limits.token_capacity()).total();
        let tokens = config.index_pool * tail.row_bytes();
        let key = config.shape.index_dim * config.dtype.size();
        let cache = config.index_layout();
        let quantised = cache.planes().filter(|_| cache.second.is_some()).map(|plane| plane.row_bytes());
        total([tokens, key].into_iter().chain(quantised).map(|bytes| pools.saturating_mul(bytes)))
    }
}
