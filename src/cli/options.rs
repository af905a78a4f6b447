//! Options that several commands share.

use crate::Result;
use crate::topology::Topology;

#[derive(clap::Args, Clone, Copy, Default)]
#[command(next_help_heading = "Topology")]
pub(super) struct TopologyArgs {
    /// Tensor-parallel size: splits the attention heads [default: 1]
    #[arg(long, value_name = "N")]
    pub tp: Option<usize>,
    /// Prefill context-parallel size: splits a prefill's tokens [default: 1]
    #[arg(long, value_name = "N")]
    pub pcp: Option<usize>,
    /// Decode context-parallel size: splits the KV cache over existing ranks [default: 1]
    #[arg(long, value_name = "N")]
    pub dcp: Option<usize>,
    /// Tokens in a cache page
    #[arg(long, value_name = "N", default_value_t = 128)]
    pub block_size: usize,
    /// Consecutive positions that stay on one shard [default: the block size]
    #[arg(long, value_name = "N")]
    pub interleave: Option<usize>,
    /// Ranks that share one indexer cache: 1 replicates it, 0 means DCP
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub indexer_shards: usize,
}

impl TopologyArgs {
    pub fn topology(&self) -> Result<Topology> {
        Topology::new(self.tp.unwrap_or(1), self.pcp.unwrap_or(1), self.dcp.unwrap_or(1))?
            .with_blocks(self.block_size, self.interleave.unwrap_or(self.block_size))?
            .with_indexer_shards(self.indexer_shards)
    }
}

/// The short form that reports use: `TP2/PCP2/DCP4`.
pub(super) fn sizes(topology: &Topology) -> String {
    format!("TP{}/PCP{}/DCP{}", topology.tp(), topology.pcp(), topology.dcp())
}

/// The sizes and the paging, as one line of a report.
pub(super) fn describe(topology: &Topology) -> String {
    let indexer = match topology.indexer_shards() {
        1 => "indexer cache replicated".to_owned(),
        shards => format!("indexer cache in {shards} shards"),
    };
    let (block_size, interleave) = (topology.block_size(), topology.interleave());
    format!("{}, block size {block_size}, interleave {interleave}, {indexer}", sizes(topology))
}
