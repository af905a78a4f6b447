//! What `run`, `demo` and `bench` share: starting a cluster, and serving requests on it.

pub(super) mod check;
mod report;
pub(super) mod request_file;
mod schedule;
pub(super) mod synthetic;
mod tensor_file;

use std::path::PathBuf;

use super::options::{LayerArgs, TopologyArgs};
use crate::Result;
use crate::backend::ascend::{Cann, Location, Options};
use crate::backend::{self, CpuOptions};
use crate::cluster::Cluster;
use crate::comm::hccl::ThreadRanks;
use crate::plan::LayerConfig;
use crate::topology::Topology;

pub(super) use report::{Outcome, OutputFiles, report, write_setup};
pub(super) use schedule::{HISTORY_STEP, Request, ScheduleArgs, Served, serve};

/// The options of `run` and `demo`.
#[derive(clap::Args)]
pub(super) struct ServeArgs {
    /// Print the report as one JSON object
    #[arg(long)]
    pub json: bool,
    /// Write each request's `out` and `topk` to a safetensors file in this folder
    #[arg(long, value_name = "DIR")]
    pub out_dir: Option<PathBuf>,
    #[command(flatten)]
    pub topology: TopologyArgs,
    #[command(flatten)]
    pub schedule: ScheduleArgs,
    #[command(flatten)]
    pub backend: BackendArgs,
    #[command(flatten)]
    pub layer: LayerArgs,
}

/// The single device that a layer's results are compared with. The block size stays, as it holds whole pools.
pub(super) fn one_rank(config: &LayerConfig) -> Result<Topology> {
    let block_size = config.topology.block_size();
    Topology::new(1, 1, 1)?.with_blocks(block_size, block_size)
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq, Eq)]
pub(super) enum BackendKind {
    /// SIMD and threads
    Cpu,
    /// Short, obvious and slow
    Reference,
    /// An NPU for each rank, joined by HCCL
    Ascend,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Backend")]
pub(super) struct BackendArgs {
    /// What computes
    #[arg(long = "backend", value_name = "BACKEND", default_value = "cpu")]
    pub kind: BackendKind,
    /// Threads of each rank on `cpu` [default: the cores, shared among the ranks]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The NPU of each rank on `ascend` [default: 0,1,...]
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    devices: Option<Vec<u32>>,
    /// On `ascend`, merge indexer shards even by 16-bit scores: fewer bytes, but close scores may select other keys
    #[arg(long, conflicts_with = "gather_index_keys")]
    merge_rounded_scores: bool,
    /// On `ascend`, gather a sharded indexer cache even where the indexer returns exact scores
    #[arg(long)]
    gather_index_keys: bool,
}

impl BackendArgs {
    pub fn reference() -> Self {
        Self {
            kind: BackendKind::Reference,
            threads: None,
            devices: None,
            merge_rounded_scores: false,
            gather_index_keys: false,
        }
    }

    pub fn cpu() -> Self {
        Self { kind: BackendKind::Cpu, ..Self::reference() }
    }

    /// Starts all ranks of one layer, with caches for requests of these lengths.
    pub fn start(&self, config: LayerConfig, lengths: impl IntoIterator<Item = usize>) -> Result<Cluster> {
        let topology = config.topology;
        let blocks = lengths.into_iter().map(|len| len.div_ceil(topology.block_tokens())).sum();
        match self.kind {
            BackendKind::Reference => Cluster::new(config, &[true], blocks, |_| Ok(backend::reference())),
            BackendKind::Cpu => {
                let cores = std::thread::available_parallelism().map_or(1, usize::from);
                let threads = Some(self.threads.unwrap_or(cores.div_ceil(topology.stage_size())));
                Cluster::new(config, &[true], blocks, move |_| {
                    backend::cpu(CpuOptions { threads, ..Default::default() })
                })
            }
            BackendKind::Ascend => {
                let cann = Cann::load(&Location::default())?;
                let options = Options {
                    merge_rounded_scores: self.merge_rounded_scores,
                    gather_index_keys: self.gather_index_keys,
                    ..Options::default()
                };
                let ranks = ThreadRanks::new(&cann, &topology, self.devices.as_deref(), options)?;
                Cluster::with_communicators(config, &[true], blocks, move |rank| ranks.open(rank))
            }
        }
    }
}
