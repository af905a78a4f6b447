//! `bench`: times the layer's stages in a prefill and a decode step, over caches that are filled first.

mod calibrate;

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::options::{self, DEFAULT_MODEL, LayerArgs, MODEL_HELP, TopologyArgs, token_count};
use super::output::{self, Table, plural, progress, write_json};
use super::serve::synthetic::Synthetic;
use super::serve::{BackendArgs, HISTORY_STEP, write_setup};
use super::usage::Usage;
use crate::cluster::{Chunk, Cluster, RequestId, StageTime, Tokens};
use crate::error::{Result, ensure, ensure_size};
use crate::plan::{
    LayerConfig, Limits, MAX_POSITIONS, MAX_SPECULATIVE_TOKENS, MAX_STEP_REQUESTS, MAX_STEP_TOKENS,
};

const MAX_REPEATS: usize = 100_000;

#[derive(clap::Args)]
pub(super) struct Args {
    #[arg(long, value_name = "NAME|FILE", default_value = DEFAULT_MODEL, help = MODEL_HELP)]
    model: PathBuf,
    /// The length of each request's prompt, such as 32k or 1m
    #[arg(long, value_name = "TOKENS", default_value = "32k", value_parser = token_count)]
    context: usize,
    /// Requests in the decode step
    #[arg(long, value_name = "N", default_value_t = 1)]
    batch: usize,
    /// Tokens in the prefill step, which ends one request's prompt
    #[arg(long, value_name = "TOKENS", default_value = "64", value_parser = token_count)]
    chunk: usize,
    /// Draft tokens of each request in the decode step
    #[arg(long, value_name = "N", default_value_t = 0)]
    spec: usize,
    /// Timed runs of each step, after one to warm up; the median is reported
    #[arg(long, value_name = "N", default_value_t = 5)]
    repeats: usize,
    /// Time single operations instead, and write the fitted time model to FILE, for --hardware. Each operation
    /// takes the fastest of --repeats runs, at sizes of its own
    #[arg(long, value_name = "FILE")]
    calibrate: Option<PathBuf>,
    /// Print the figures as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    topology: TopologyArgs,
    #[command(flatten)]
    backend: BackendArgs,
    #[command(flatten)]
    layer: LayerArgs,
}

#[derive(Serialize)]
struct Report {
    backend: String,
    /// One layer's caches on each rank.
    cache_bytes: usize,
    prefill: StepFigures,
    decode: StepFigures,
}

#[derive(Serialize)]
struct StepFigures {
    tokens: usize,
    /// The sum of the stages on the slowest rank.
    layer_s: f64,
    /// The whole call: with planning, and copying activations from and to the host.
    step_s: f64,
    stages: Vec<StageFigures>,
    #[serde(flatten)]
    usage: Usage,
}

/// One stage on the slowest rank.
#[derive(Serialize)]
struct StageFigures {
    name: &'static str,
    queue_s: f64,
    total_s: f64,
}

/// One timed run of a step.
struct Sample {
    step: Duration,
    slowest_rank: Vec<StageTime>,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    ensure_size("--repeats", args.repeats, MAX_REPEATS)?;
    if let Some(path) = &args.calibrate {
        return calibrate::run(&args, path, out);
    }
    let config = args.layer.config(
        args.topology.topology()?,
        (&options::model(&args.model)?).into(),
        args.limits()?,
    )?;
    let length = config.limits.max_model_len;
    let mut cluster = args.backend.start(config, std::iter::repeat_n(length, args.batch))?;
    let mut synthetic = Synthetic::new(&config);
    let tokens = synthetic.tokens(args.chunk.max(args.batch * (1 + args.spec)))?;

    let requests: Vec<_> = (0..args.batch).map(|_| cluster.add_request(args.context)).collect();
    fill(&mut cluster, &mut synthetic, &requests, args.context - args.chunk)?;
    let prefill = measure(&mut cluster, &requests[..1], &tokens, args.chunk, args.repeats)?;
    fill(&mut cluster, &mut synthetic, &requests, args.chunk)?;
    let decode = measure(&mut cluster, &requests, &tokens, 1 + args.spec, args.repeats)?;

    let (main, indexer) = config.cache_bytes_per_block();
    let cache_bytes = args.batch * length.div_ceil(config.topology.block_tokens()) * (main + indexer);
    let report = Report { backend: cluster.describe().to_owned(), cache_bytes, prefill, decode };
    if args.json { write_json(out, &report) } else { Ok(args.write(&config, &report, out)?) }
}

impl Args {
    fn limits(&self) -> Result<Limits> {
        let Self { context, batch, chunk, spec, .. } = *self;
        ensure!(
            spec <= MAX_SPECULATIVE_TOKENS,
            "--spec",
            "must be at most {MAX_SPECULATIVE_TOKENS}, got {spec}"
        );
        ensure_size("--context", context, MAX_POSITIONS - 1 - spec)?;
        ensure_size("--chunk", chunk, context.min(MAX_STEP_TOKENS))?;
        ensure_size("--batch", batch, MAX_STEP_REQUESTS)?;
        let tokens = chunk.max(batch * (1 + spec)).max(HISTORY_STEP);
        Ok(Limits { speculative_tokens: spec, ..Limits::new(tokens, batch, context + 1 + spec) })
    }

    fn write(&self, config: &LayerConfig, report: &Report, out: &mut dyn Write) -> std::io::Result<()> {
        write_setup(config, &report.backend, out)?;
        let requests = plural(self.batch, "request");
        let held = output::bytes(report.cache_bytes as u64);
        writeln!(out, "caches    {requests} of {} tokens, {held} on each rank", self.context)?;
        for (kind, step) in [("prefill", &report.prefill), ("decode", &report.decode)] {
            let busiest = step.usage.busiest();
            let bytes = output::bytes(busiest.recv_bytes);
            let pairs = output::count(busiest.scored_pairs);
            writeln!(
                out,
                "\n{kind} of {}: the busiest rank receives {bytes} and scores {pairs} pairs",
                plural(step.tokens, "token")
            )?;
            let mut table = Table::new("<>");
            table.row(["stage", "to queue", "to finish"]);
            for StageFigures { name, queue_s, total_s } in &step.stages {
                table.row([*name, &output::seconds(*queue_s), &output::seconds(*total_s)]);
            }
            let queue_s = step.stages.iter().map(|stage| stage.queue_s).sum();
            table.row(["layer", &output::seconds(queue_s), &output::seconds(step.layer_s)]);
            table.row(["with host copies", "", &output::seconds(step.step_s)]);
            table.write(out)?;
        }
        writeln!(
            out,
            "\nThe slowest rank in the median of {}, waiting for the device after each stage.",
            plural(self.repeats, "run")
        )
    }
}

/// Appends `len` tokens of history to each request.
fn fill(
    cluster: &mut Cluster,
    synthetic: &mut Synthetic<'_>,
    requests: &[RequestId],
    len: usize,
) -> Result<()> {
    let bar = progress("filling the caches", len);
    let mut history = [synthetic.history(len.min(HISTORY_STEP))?];
    for first in (0..len).step_by(HISTORY_STEP) {
        // Repeated index keys would tie, which no real selection does. Repeated KV costs the same to attend to.
        history[0].index_k = Some(synthetic.index_keys(len.min(HISTORY_STEP))?);
        let rows = HISTORY_STEP.min(len - first);
        requests.iter().try_for_each(|&request| cluster.append_history(request, &history, 0..rows))?;
        bar.inc(rows as u64);
    }
    Ok(())
}

/// Times a step of `len` tokens a request, taking them back after each run.
fn measure(
    cluster: &mut Cluster,
    requests: &[RequestId],
    tokens: &Tokens,
    len: usize,
    repeats: usize,
) -> Result<StepFigures> {
    let layers = std::slice::from_ref(tokens);
    let cached = cluster.cached_tokens(requests[0])?;
    let chunk = |(index, &request): (usize, &RequestId)| Chunk {
        request,
        layers,
        range: index * len..(index + 1) * len,
    };
    let chunks: Vec<_> = requests.iter().enumerate().map(chunk).collect();
    let layer_time = |stages: &Vec<StageTime>| stages.iter().map(|stage| stage.total).sum::<Duration>();
    let sample = |cluster: &mut Cluster| -> Result<Sample> {
        cluster.time_stages(true);
        let started = Instant::now();
        cluster.step(&chunks)?;
        let step = started.elapsed();
        requests.iter().try_for_each(|&request| cluster.truncate(request, cached))?;
        Ok(Sample {
            step,
            slowest_rank: cluster.stage_times().into_iter().max_by_key(layer_time).unwrap_or_default(),
        })
    };

    let bar = progress("timing", repeats);
    let before = cluster.usage();
    sample(cluster)?;
    let usage = Usage::since(&before, cluster);
    let mut samples = bar.wrap_iter(0..repeats).map(|_| sample(cluster)).collect::<Result<Vec<_>>>()?;
    samples.sort_by_key(|sample| layer_time(&sample.slowest_rank));
    let Sample { step, slowest_rank } = &samples[repeats / 2];
    let figures = |stage: &StageTime| StageFigures {
        name: stage.name,
        queue_s: stage.queue.as_secs_f64(),
        total_s: stage.total.as_secs_f64(),
    };
    Ok(StepFigures {
        tokens: requests.len() * len,
        layer_s: layer_time(slowest_rank).as_secs_f64(),
        step_s: step.as_secs_f64(),
        stages: slowest_rank.iter().map(figures).collect(),
        usage,
    })
}
