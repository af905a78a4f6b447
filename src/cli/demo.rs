//! `demo`: serves a synthetic trace at a real model's shapes, and checks sampled tokens against the reference.

use std::io::Write;
use std::path::PathBuf;

use super::options::{self, DEFAULT_MODEL, MODEL_HELP, TopologyArgs};
use super::output::progress;
use super::serve::check::{Check, Pair, Tolerance};
use super::serve::synthetic::Synthetic;
use super::serve::{self, BackendArgs, BackendKind, Outcome, OutputFiles, Request, ScheduleArgs, ServeArgs};
use crate::Result;
use crate::cluster::{Chunk, History, Tokens};
use crate::memory::Tensor;
use crate::plan::{CacheFormat, LayerConfig};

/// Each request's cached and new tokens: a long extension, a fresh prompt, and a short extension.
/// Cached history lets queries choose among more keys than the top-k without a long prefill first.
const TRACE: [(usize, usize); 3] = [(6000, 200), (0, 400), (20_000, 24)];
/// The same for the reference backend, which is many times slower.
const SHORT_TRACE: [(usize, usize); 3] = [(2100, 10), (0, 24), (500, 8)];
const DECODED_TOKENS: usize = 6;
const SAMPLES: usize = 4;

#[derive(clap::Args)]
#[command(mut_arg("tp", |arg| arg.help("Tensor-parallel size: splits the attention heads [default: 2]")))]
#[command(mut_arg("pcp", |arg| arg.help("Prefill context-parallel size: splits a prefill's tokens [default: 2]")))]
#[command(mut_arg("dcp", |arg| arg.help("Decode context-parallel size: splits the KV cache [default: TP x PCP]")))]
#[command(mut_arg("decode", |arg| arg.help("Decode the last N tokens of each request [default: 6]")))]
pub(super) struct Args {
    #[arg(long, value_name = "NAME|FILE", default_value = DEFAULT_MODEL, help = MODEL_HELP)]
    model: PathBuf,
    #[command(flatten)]
    serve: ServeArgs,
}

pub(super) fn run(Args { model, serve: args }: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    let tp = args.topology.tp.unwrap_or(2);
    let pcp = args.topology.pcp.unwrap_or(2);
    let dcp = args.topology.dcp.or(tp.checked_mul(pcp));
    let topology = TopologyArgs { tp: Some(tp), pcp: Some(pcp), dcp, ..args.topology }.topology()?;
    let schedule = ScheduleArgs { decode: args.schedule.decode.or(Some(DECODED_TOKENS)), ..args.schedule };
    let trace = if args.backend.kind == BackendKind::Reference { SHORT_TRACE } else { TRACE };
    let config = args.layer.config(topology, (&options::model(&model)?).into(), schedule.limits(&trace)?)?;
    let mut cluster = args.backend.start(config, trace.map(|(cached, new)| cached + new))?;
    let names: Vec<_> = (0..trace.len()).map(|index| format!("request-{index}.safetensors").into()).collect();
    let outputs = OutputFiles::prepare(args.out_dir.as_deref(), &names, &[])?;

    let mut synthetic = Synthetic::new(&config);
    let mut requests = Vec::new();
    for (cached, new) in trace {
        requests.push(Request { history: Some(synthetic.history(cached)?), tokens: synthetic.tokens(new)? });
    }
    let served = serve::serve(&mut cluster, &config, &requests, &schedule)?;
    drop(cluster);
    outputs.write(&config, &served)?;

    let mut outcomes = Vec::new();
    for (index, request) in progress("checking", trace.len()).wrap_iter(requests.iter().enumerate()) {
        let name = format!("request {index}");
        let check = check_samples(&config, request, &served.results[index])?;
        outcomes.push(Outcome {
            name,
            cached_tokens: request.cached(),
            tokens: request.len(),
            check: Some(check),
        });
    }
    let verdict = serve::report(&config, &served, &outcomes, args.json, out);
    if !args.json {
        writeln!(
            out,
            "\n{SAMPLES} tokens of each request were compared with the reference backend on one rank."
        )?;
    }
    verdict
}

/// Computes some tokens again, from the first to the last, on one rank with unquantised caches.
fn check_samples(config: &LayerConfig, request: &Request, [out, topk]: &[Tensor; 2]) -> Result<Check> {
    let kv_cache = CacheFormat::Auto;
    let index_cache = CacheFormat::Auto;
    let single = LayerConfig { topology: serve::one_rank(config)?, kv_cache, index_cache, ..*config };
    let mut cluster = BackendArgs::reference().start(single, [request.cached() + request.len()])?;
    let id = request.admit(&mut cluster, request.len())?;
    let layers = std::slice::from_ref(&request.tokens);
    let mut check = Check::new(Tolerance::new(config, &[], config.dtype));
    let mut written = 0;
    let Tokens { kv_latent, k_rope, indexer, .. } = &request.tokens;
    let index_k = indexer.as_ref().map(|indexer| indexer.key.clone());
    let keys = [History { kv_latent: kv_latent.clone(), k_rope: k_rope.clone(), index_k }];
    for token in (0..SAMPLES).map(|sample| sample * (request.len() - 1) / (SAMPLES - 1)) {
        cluster.append_history(id, &keys, written..token)?;
        written = token + 1;
        let results = cluster.step(&[Chunk { request: id, layers, range: token..written }])?;
        let pair = |got, expected| Some(Pair { got: (got, token), expected: (expected, 0) });
        check.token(request.cached() + token, pair(topk, &results[0][0].topk), pair(out, &results[0][0].out));
    }
    Ok(check)
}
