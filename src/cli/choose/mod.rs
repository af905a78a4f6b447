//! `choose`: every legal topology of some devices with its capacity and its times, and the one to launch.

mod capacity;
mod launch;
mod obstacles;
mod recommend;
mod report;
mod steps;

use std::cmp::Reverse;
use std::io::Write;
use std::path::PathBuf;

use rayon::prelude::*;
use serde::Serialize;

use super::options::{self, DEFAULT_MODEL, LayerArgs, MODEL_HELP, token_count};
use super::output::{plural, progress, write_json};
use crate::error::{Error, Result, ensure, ensure_size};
use crate::plan::{
    LayerConfig, Limits, MAX_POSITIONS, MAX_STEP_REQUESTS, MAX_STEP_TOKENS, MAX_TABLE_WORDS, Model,
};
use crate::topology::{MAX_RANKS, Topology, divisors};
use capacity::{Capacity, MemoryArgs};
use launch::{HardwareName, Launch};
use steps::Steps;

#[derive(clap::Args)]
pub(super) struct Args {
    #[arg(long, value_name = "NAME|FILE", default_value = DEFAULT_MODEL, help = MODEL_HELP)]
    model: PathBuf,
    /// The devices that serve one replica, without pipeline stages: TP x PCP
    #[arg(long, value_name = "N")]
    devices: usize,
    /// The length of a request, such as 128k
    #[arg(long, value_name = "TOKENS", value_parser = token_count)]
    context: usize,
    /// Requests that are served at once, and so are in the decode step
    #[arg(long, value_name = "N", default_value_t = 16)]
    batch: usize,
    /// Tokens in the prefill step, which ends a request's prompt
    #[arg(long, value_name = "TOKENS", default_value = "4096", value_parser = token_count)]
    chunk: usize,
    /// Tokens in a cache page
    #[arg(long, value_name = "N", default_value_t = 128)]
    block_size: usize,
    /// List only this many indexer shards: 1 replicates the cache, 0 means DCP [default: every count]
    #[arg(long, value_name = "N")]
    indexer_shards: Option<usize>,
    /// Print the list as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    memory: MemoryArgs,
    // This must come before `layer`, whose parsing takes the value away.
    #[command(flatten)]
    hardware_name: HardwareName,
    #[command(flatten)]
    layer: LayerArgs,
}

#[derive(Serialize)]
struct Candidate {
    tp: usize,
    pcp: usize,
    dcp: usize,
    indexer_shards: usize,
    #[serde(flatten)]
    capacity: Capacity,
    #[serde(flatten)]
    steps: Steps,
    /// Whether vllm-ascend with our plugin can run it, and if not, what it cannot run.
    plugin: bool,
    obstacles: Vec<String>,
    #[serde(flatten)]
    launch: Launch,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    args.check()?;
    let model = options::model(&args.model)?;
    let topologies = args.topologies(&model)?;
    if let Some(longest) = model.max_context.filter(|&longest| longest < args.context) {
        log::warn!("the model is made for at most {longest} tokens");
    }
    let mut candidates = args.candidates(&model, &topologies)?;
    candidates
        .sort_by_key(|candidate| (Reverse(candidate.capacity.kv_tokens), candidate.steps.decode.recv_bytes));
    let recommended = recommend::best(&candidates, args.batch);
    if args.json {
        return write_json(out, &serde_json::json!({ "topologies": candidates, "recommended": recommended }));
    }
    Ok(report::write(&args, &model, &candidates, recommended, out)?)
}

/// Otherwise a sharded indexer cache is gathered. vllm-ascend's own indexer for GLM-5.3-Flash merges candidates.
fn scores_shards_in_place(model: &Model, config: &LayerConfig) -> bool {
    model.linear_attention.is_some() || options::npu_returns_scores(config)
}

impl Args {
    fn check(&self) -> Result<()> {
        ensure_size("--devices", self.devices, MAX_RANKS)?;
        ensure_size("--context", self.context, MAX_POSITIONS)?;
        ensure_size("--batch", self.batch, MAX_STEP_REQUESTS)?;
        ensure_size("--chunk", self.chunk, MAX_STEP_TOKENS)?;
        self.memory.check()
    }

    fn prefill_tokens(&self) -> usize {
        self.chunk.min(self.context)
    }

    fn topologies(&self, model: &Model) -> Result<Vec<Topology>> {
        let mut topologies = Vec::new();
        for tp in divisors(self.devices).into_iter().rev().filter(|&tp| model.shape.heads.is_multiple_of(tp))
        {
            let pcp = self.devices / tp;
            for dcp in Topology::legal_dcp_sizes(tp, pcp) {
                let topology = Topology::new(tp, pcp, dcp)?.with_blocks(self.block_size, self.block_size)?;
                let shards = self.indexer_shards.map_or_else(|| divisors(dcp), |shards| vec![shards]);
                topologies.extend(
                    shards.into_iter().filter_map(|shards| topology.with_indexer_shards(shards).ok()),
                );
            }
        }
        ensure!(!topologies.is_empty(), "--indexer-shards", "must divide the {} devices", self.devices);
        let blocks = self.batch * self.context.div_ceil(self.block_size);
        ensure!(
            blocks <= MAX_TABLE_WORDS / 8,
            "--batch",
            "requests of this length would take {blocks} blocks; use fewer"
        );
        Ok(topologies)
    }

    /// Leaves out the topologies that `--workspace` is too small for, unless that is all of them.
    fn candidates(&self, model: &Model, topologies: &[Topology]) -> Result<Vec<Candidate>> {
        let bar = progress("costing", topologies.len());
        let outcomes =
            topologies.par_iter().map(|&topology| self.candidate(model, topology)).inspect(|_| bar.inc(1));
        let outcomes: Vec<_> = outcomes.collect();
        bar.finish_and_clear();

        let lacks_workspace = |outcome: &Result<Candidate>| matches!(outcome, Err(Error::Invalid { field, .. }) if field == "workspace_bytes");
        let (left_out, kept): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(lacks_workspace);
        if kept.is_empty() {
            return left_out.into_iter().collect();
        }
        if !left_out.is_empty() {
            log::warn!("--workspace is too small for {}, not listed", plural(left_out.len(), "layout"));
        }
        kept.into_iter().collect()
    }

    fn candidate(&self, model: &Model, topology: Topology) -> Result<Candidate> {
        let limits = Limits::new(self.prefill_tokens().max(self.batch), self.batch, self.context);
        let config = self.layer.config(topology, model.into(), limits)?;
        let obstacles = obstacles::list(model, &config);
        Ok(Candidate {
            tp: topology.tp(),
            pcp: topology.pcp(),
            dcp: topology.dcp(),
            indexer_shards: topology.indexer_shards(),
            capacity: Capacity::new(&self.memory, model, &config)?,
            steps: Steps::new(model, &config, self.prefill_tokens())?,
            plugin: obstacles.is_empty(),
            obstacles,
            launch: Launch::new(&self.model, model, &config, &self.hardware_name)?,
        })
    }
}
