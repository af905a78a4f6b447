//! `choose`: every legal topology of some devices, with its KV capacity and its costs.

use std::io::Write;
use std::path::PathBuf;

use serde::Serialize;

use super::options::{self, DEFAULT_MODEL, LayerArgs, MODEL_HELP, token_count};
use super::output::{self, Table, plural, progress, write_json};
use super::usage::Usage;
use crate::error::{Result, ensure, ensure_size};
use crate::plan::{
    self, Batch, LayerConfig, Limits, MAX_POSITIONS, MAX_STEP_REQUESTS, MAX_STEP_TOKENS, MAX_TABLE_WORDS,
    Model, Request,
};
use crate::topology::{MAX_RANKS, Topology, divisors};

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
    /// The memory that each device has left for caches, in GB
    #[arg(long, value_name = "GB", default_value_t = 16.0)]
    cache_gb: f64,
    /// Requests in the decode step that is costed
    #[arg(long, value_name = "N", default_value_t = 16)]
    batch: usize,
    /// Tokens in the prefill step that is costed, which ends a request's prompt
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
    layer: LayerArgs,
}

#[derive(Serialize)]
struct Candidate {
    tp: usize,
    pcp: usize,
    dcp: usize,
    indexer_shards: usize,
    /// The tokens that the caches of all layers hold.
    kv_tokens: u64,
    /// How many requests of the whole context that is.
    requests: u64,
    decode: StepCost,
    prefill: StepCost,
}

/// One layer's cost on the busiest rank.
#[derive(Serialize)]
struct StepCost {
    recv_bytes: u64,
    collectives: u64,
    scored_pairs: u64,
    upstream_recv_bytes: u64,
    upstream_scored_pairs: u64,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    let model = options::model(&args.model)?;
    let topologies = args.topologies(&model)?;
    if let Some(longest) = model.max_context.filter(|&longest| longest < args.context) {
        log::warn!("the model is made for at most {longest} tokens");
    }
    let candidates = progress("costing", topologies.len()).wrap_iter(topologies.into_iter());
    let mut candidates =
        candidates.map(|topology| args.candidate(&model, topology)).collect::<Result<Vec<_>>>()?;
    candidates.sort_by_key(|candidate| (std::cmp::Reverse(candidate.kv_tokens), candidate.decode.recv_bytes));
    if args.json {
        return write_json(out, &serde_json::json!({ "topologies": candidates }));
    }
    Ok(args.write(&model, &candidates, out)?)
}

impl Args {
    fn topologies(&self, model: &Model) -> Result<Vec<Topology>> {
        ensure_size("--devices", self.devices, MAX_RANKS)?;
        ensure_size("--context", self.context, MAX_POSITIONS)?;
        ensure_size("--batch", self.batch, MAX_STEP_REQUESTS)?;
        ensure_size("--chunk", self.chunk, MAX_STEP_TOKENS)?;
        ensure!(
            self.cache_gb > 0.0 && self.cache_gb <= 1e6,
            "--cache-gb",
            "must be above 0 and at most 1000000, got {}",
            self.cache_gb
        );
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

    fn candidate(&self, model: &Model, topology: Topology) -> Result<Candidate> {
        let (context, chunk) = (self.context, self.chunk.min(self.context));
        let limits = Limits::new(chunk.max(self.batch), self.batch, context);
        let config = self.layer.config(topology, model.shape, limits)?;
        let (main, indexer) = config.cache_bytes_per_block();
        let block_bytes: usize =
            model.indexer_layers.iter().map(|&has_indexer| main + indexer * usize::from(has_indexer)).sum();
        let blocks = (self.cache_gb * 1e9) as u64 / block_bytes as u64;

        let request_blocks = context.div_ceil(topology.block_tokens());
        let ids: Vec<i32> = (0..).take(self.batch * request_blocks).collect();
        let decodes: Vec<_> =
            ids.chunks(request_blocks).map(|ids| Request::new(context - 1, 1, context - 1, ids)).collect();
        let prefill = [Request::new(context - chunk, chunk, context, &ids[..request_blocks])];
        Ok(Candidate {
            tp: topology.tp(),
            pcp: topology.pcp(),
            dcp: topology.dcp(),
            indexer_shards: topology.indexer_shards(),
            kv_tokens: blocks * topology.block_tokens() as u64,
            requests: blocks / request_blocks as u64,
            decode: StepCost::new(&config, &decodes)?,
            prefill: StepCost::new(&config, &prefill)?,
        })
    }

    fn write(&self, model: &Model, candidates: &[Candidate], out: &mut dyn Write) -> std::io::Result<()> {
        let indexers = model.indexer_layers.iter().filter(|&&has_indexer| has_indexer).count();
        let (layers, shape) = (model.indexer_layers.len(), options::describe_shape(&model.shape));
        writeln!(out, "{}: {shape}; {layers} layers, {indexers} with an indexer", self.model.display())?;
        let (devices, chunk) = (plural(self.devices, "device"), self.chunk.min(self.context));
        writeln!(
            out,
            "{devices} with {} GB each for caches; requests of {} tokens",
            self.cache_gb, self.context
        )?;
        writeln!(out, "A step's cost is one layer's on the busiest rank, with upstream's in brackets.")?;
        writeln!(
            out,
            "decode: {}; prefill: the last {chunk} tokens of one\n",
            plural(self.batch, "request")
        )?;
        let mut table = Table::new(">");
        let step = ["received", "calls", "pairs"];
        table.row(["", "", "", "indexer", "KV", "", "decode", "", "", "prefill"]);
        table.row(["TP", "PCP", "DCP", "shards", "tokens", "requests"].into_iter().chain(step).chain(step));
        for candidate in candidates {
            let sizes = [candidate.tp, candidate.pcp, candidate.dcp, candidate.indexer_shards]
                .map(|size| size.to_string());
            let capacity = [output::count(candidate.kv_tokens), candidate.requests.to_string()];
            table
                .row([&sizes[..], &capacity, &candidate.decode.cells(), &candidate.prefill.cells()].concat());
        }
        table.write(out)
    }
}

impl StepCost {
    fn new(config: &LayerConfig, requests: &[Request<'_>]) -> Result<Self> {
        let busiest =
            |config| plan::cost(config, &Batch::new(requests)).map(|costs| Usage::from_iter(costs).busiest());
        let upstream = options::upstream(config)?;
        let (ours, theirs) = (busiest(config)?, busiest(&upstream)?);
        Ok(Self {
            recv_bytes: ours.recv_bytes,
            collectives: ours.collectives,
            scored_pairs: ours.scored_pairs,
            upstream_recv_bytes: theirs.recv_bytes,
            upstream_scored_pairs: theirs.scored_pairs,
        })
    }

    fn cells(&self) -> [String; 3] {
        [
            format!("{} ({})", output::bytes(self.recv_bytes), output::bytes(self.upstream_recv_bytes)),
            self.collectives.to_string(),
            format!("{} ({})", output::count(self.scored_pairs), output::count(self.upstream_scored_pairs)),
        ]
    }
}
