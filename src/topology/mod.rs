//! Sizes to ranks and groups, and positions to shards and slots.

mod address;
mod group;

pub use address::{Indexer, LocalPosition, Main, Placement, Position, Sharding, Slot};
pub use group::{Axis, Group};

use crate::error::{Result, ensure, ensure_size};

/// The most ranks that a topology may have.
pub const MAX_RANKS: usize = 4096;
/// The most tokens that a cache page may hold.
pub const MAX_BLOCK_SIZE: usize = 1 << 16;

/// A legal arrangement of ranks, and the paging of their caches.
///
/// `rank = ((dp_rank * pp + pp_rank) * pcp + pcp_rank) * tp + tp_rank`. DCP adds no ranks: it regroups them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Topology {
    tp: usize,
    pcp: usize,
    dcp: usize,
    pp: usize,
    dp: usize,
    block_size: usize,
    interleave: usize,
    indexer_shards: usize,
}

/// Where one rank stands on each axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Coordinates {
    /// Which attention heads it holds.
    pub tp: usize,
    /// Which prefill tokens it holds.
    pub pcp: usize,
    /// Which shard of the main cache it holds.
    pub dcp: usize,
    /// Its pipeline stage.
    pub pp: usize,
    /// Its replica.
    pub dp: usize,
    /// Which shard of the indexer cache it holds.
    pub indexer_shard: usize,
}

impl Topology {
    /// One pipeline stage with 128-token blocks and a replicated indexer cache.
    ///
    /// Accepts what vLLM accepts: with PCP, DCP is 1, PCP or TP x PCP; without, any divisor of TP.
    pub fn new(tp: usize, pcp: usize, dcp: usize) -> Result<Self> {
        ensure_size("tp", tp, MAX_RANKS)?;
        ensure_size("pcp", pcp, MAX_RANKS)?;
        let legal = Self::legal_dcp_sizes(tp, pcp);
        let rule = match pcp {
            1 => format!("without PCP, DCP must divide TP = {tp}"),
            _ => format!("with PCP, DCP must be 1, PCP = {pcp} or TP x PCP = {}", tp * pcp),
        };
        ensure!(legal.contains(&dcp), "dcp", "{rule}; got {dcp} (legal values: {})", list(&legal));
        Self { tp, pcp, dcp, pp: 1, dp: 1, block_size: 128, interleave: 128, indexer_shards: 1 }
            .with_replicas(1, 1)
    }

    /// Sets the numbers of pipeline stages and data-parallel replicas.
    pub fn with_replicas(self, pp: usize, dp: usize) -> Result<Self> {
        ensure_size("pp", pp, MAX_RANKS)?;
        ensure_size("dp", dp, MAX_RANKS)?;
        let topology = Self { pp, dp, ..self };
        ensure_size("tp x pcp x pp x dp", topology.world_size(), MAX_RANKS)?;
        Ok(topology)
    }

    /// Sets the tokens in a cache page, and how many consecutive positions stay on one shard.
    pub fn with_blocks(self, block_size: usize, interleave: usize) -> Result<Self> {
        ensure_size("block_size", block_size, MAX_BLOCK_SIZE)?;
        ensure!(
            interleave > 0 && block_size.is_multiple_of(interleave),
            "interleave",
            "must divide the block size {block_size}; got {interleave} (legal values: {})",
            list(&divisors(block_size))
        );
        Ok(Self { block_size, interleave, ..self })
    }

    /// Sets how many ranks share one indexer cache: 1 replicates it, and 0 means DCP.
    pub fn with_indexer_shards(self, shards: usize) -> Result<Self> {
        let indexer_shards = if shards == 0 { self.dcp } else { shards };
        ensure!(
            self.dcp.is_multiple_of(indexer_shards),
            "indexer_shards",
            "must divide DCP = {}, or be 0 for DCP itself; got {shards} (legal values: 0, {})",
            self.dcp,
            list(&divisors(self.dcp))
        );
        Ok(Self { indexer_shards, ..self })
    }

    pub(crate) fn legal_dcp_sizes(tp: usize, pcp: usize) -> Vec<usize> {
        let mut sizes = if pcp == 1 { divisors(tp) } else { vec![1, pcp, tp * pcp] };
        sizes.dedup();
        sizes
    }

    /// The tensor-parallel size.
    pub fn tp(&self) -> usize {
        self.tp
    }

    /// The prefill context-parallel size.
    pub fn pcp(&self) -> usize {
        self.pcp
    }

    /// The decode context-parallel size.
    pub fn dcp(&self) -> usize {
        self.dcp
    }

    /// The number of pipeline stages.
    pub fn pp(&self) -> usize {
        self.pp
    }

    /// The number of data-parallel replicas.
    pub fn dp(&self) -> usize {
        self.dp
    }

    /// The tokens in one cache page.
    pub fn block_size(&self) -> usize {
        self.block_size
    }

    /// How many consecutive positions stay on one shard.
    pub fn interleave(&self) -> usize {
        self.interleave
    }

    /// How many ranks share one indexer cache.
    pub fn indexer_shards(&self) -> usize {
        self.indexer_shards
    }

    /// The positions that one block id stands for: a page on each DCP rank.
    pub fn block_tokens(&self) -> usize {
        self.block_size * self.dcp
    }

    /// The ranks of one pipeline stage, which run a layer together.
    pub fn stage_size(&self) -> usize {
        self.tp * self.pcp
    }

    /// All ranks.
    pub fn world_size(&self) -> usize {
        self.stage_size() * self.pp * self.dp
    }

    /// Where `rank` stands on each axis.
    pub fn coordinates(&self, rank: usize) -> Result<Coordinates> {
        ensure!(rank < self.world_size(), "rank", "must be below {}, got {rank}", self.world_size());
        let dcp = self.group(Axis::Dcp, rank).index();
        Ok(Coordinates {
            tp: rank % self.tp,
            pcp: rank / self.tp % self.pcp,
            dcp,
            pp: rank / self.stage_size() % self.pp,
            dp: rank / self.stage_size() / self.pp,
            indexer_shard: dcp % self.indexer_shards,
        })
    }

    /// How the main KV cache is spread over a DCP group.
    pub fn main_sharding(&self) -> Sharding<Main> {
        Sharding::new(self, self.dcp)
    }

    /// How the indexer cache is spread over a shard group.
    pub fn indexer_sharding(&self) -> Sharding<Indexer> {
        Sharding::new(self, self.indexer_shards)
    }

    /// The TP ranks in one DCP group: the head groups that meet on a shard.
    pub(crate) fn dcp_head_groups(&self) -> usize {
        if self.pcp == 1 { self.dcp } else { (self.dcp / self.pcp).max(1) }
    }
}

pub(crate) fn divisors(n: usize) -> Vec<usize> {
    (1..=n).filter(|&d| n.is_multiple_of(d)).collect()
}

fn list(values: &[usize]) -> String {
    values.iter().map(usize::to_string).collect::<Vec<_>>().join(", ")
}
