//! `run`: serves safetensors files as requests, and compares with the answers that they hold.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;

use super::options::LayerArgs;
use super::serve::check::{Check, Pair, Tolerance};
use super::serve::request_file::{Answers, MetadataArgs, RequestFile, in_type};
use super::serve::{self, BackendArgs, Outcome, OutputFiles, Request, ScheduleArgs, ServeArgs};
use crate::cluster::Tokens;
use crate::error::{Result, ensure};
use crate::memory::{DType, Tensor};
use crate::plan::LayerConfig;

#[derive(clap::Args)]
pub(super) struct Args {
    /// One request a file, with the tensors q_nope, q_rope, kv_latent, k_rope, index_q, index_k and
    /// index_weights, with pooled keys index_gate, and perhaps the answers out and topk
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    metadata: MetadataArgs,
    #[command(flatten)]
    serve: ServeArgs,
}

pub(super) fn run(
    Args { files: paths, metadata, serve: args }: Args,
    out: &mut dyn Write,
) -> anyhow::Result<()> {
    let topology = args.topology.topology()?;
    let name = |index: usize| paths[index].display().to_string();
    let mut files: Vec<RequestFile> = Vec::new();
    for (index, path) in paths.iter().enumerate() {
        let file = RequestFile::open(path, metadata).with_context(|| name(index))?;
        check_fit(&file, files.first().unwrap_or(&file), &name(0), args.layer.dtype)
            .with_context(|| name(index))?;
        files.push(file);
    }
    let sizes: Vec<_> = files.iter().map(|file| (0, file.tokens)).collect();
    let layer = LayerArgs { dtype: args.layer.dtype.or(Some(files[0].dtype)), ..args.layer };
    let config = layer.config(topology, files[0].sizes, args.schedule.limits(&sizes)?)?;

    let mut requests = Vec::new();
    let mut expectations = Vec::new();
    for (index, file) in files.into_iter().enumerate() {
        let (inputs, answers) = file.load().with_context(|| name(index))?;
        expectations.push(Expectation::new(&config, &inputs, answers));
        requests.push(Request { history: None, tokens: in_type(inputs, config.dtype)? });
    }
    let mut cluster = args.backend.start(config, requests.iter().map(Request::len))?;
    let outputs = OutputFiles::prepare(args.out_dir.as_deref(), &paths, &paths)?;
    let served = serve::serve(&mut cluster, &config, &requests, &args.schedule)?;
    drop(cluster);
    outputs.write(&config, &served)?;

    let mut outcomes = Vec::new();
    for (index, (expected, results)) in expectations.into_iter().zip(&served.results).enumerate() {
        let check = expected.compare(results, &config, &args.schedule)?;
        outcomes.push(Outcome { name: name(index), cached_tokens: 0, tokens: requests[index].len(), check });
    }
    serve::report(&config, &served, &outcomes, args.json, out)
}

/// Requests share one layer, so they need the same shapes, and one type unless `--dtype` converts them.
fn check_fit(file: &RequestFile, first: &RequestFile, first_name: &str, dtype: Option<DType>) -> Result<()> {
    let layer = |file: &RequestFile| format!("{}, scale {}", file.sizes, file.sizes.shape.scale);
    ensure!(
        file.sizes == first.sizes,
        "shape",
        "is {}, but {first_name} has {}; requests of one run share a layer",
        layer(file),
        layer(first)
    );
    for (tensor, own) in file.input_types().filter(|_| dtype.is_none()) {
        let common = first.dtype;
        ensure!(
            own == common,
            tensor,
            "is {own}, but q_nope of {first_name} is {common}; pass --dtype to convert"
        );
    }
    Ok(())
}

/// What the results of one request are compared with.
struct Expectation {
    answers: Answers,
    tolerance: Tolerance,
    /// The inputs as the file has them, kept if only they can tell which keys its `out` was computed from.
    unrounded: Option<Tokens>,
}

impl Expectation {
    fn new(config: &LayerConfig, inputs: &Tokens, answers: Answers) -> Self {
        let stored_as = answers.out.as_ref().map_or(DType::F32, Tensor::dtype);
        let tolerance = Tolerance::new(config, &answers.input_types, stored_as);
        let keys_unknown = answers.out.is_some() && answers.topk.is_none() && tolerance.allows_other_keys();
        Self { answers, tolerance, unrounded: keys_unknown.then(|| inputs.clone()) }
    }

    /// None if the file has no answers.
    fn compare(
        self,
        [out, topk]: &[Tensor; 2],
        config: &LayerConfig,
        schedule: &ScheduleArgs,
    ) -> anyhow::Result<Option<Check>> {
        let Self { answers, tolerance, unrounded } = self;
        if answers.out.is_none() && answers.topk.is_none() {
            return Ok(None);
        }
        let exact = unrounded.map(|inputs| serve_exactly(inputs, config, schedule)).transpose()?;
        let exact_out = exact.as_ref().map(|[out, _]| out);
        let expected_topk = answers.topk.as_ref().or(exact.as_ref().map(|[_, topk]| topk));

        let mut check = Check::new(tolerance);
        for token in 0..out.shape()[0] {
            let pair = |got: Option<_>, expected: Option<_>| {
                Some(Pair { got: (got?, token), expected: (expected?, token) })
            };
            check.token_with_fallback(
                token,
                pair(Some(topk), expected_topk),
                pair(Some(out), answers.out.as_ref()),
                pair(exact_out, answers.out.as_ref()),
            );
        }
        Ok(Some(check))
    }
}

/// `out` and `topk` from one CPU rank, in f32 with unquantised caches.
fn serve_exactly(
    inputs: Tokens,
    config: &LayerConfig,
    schedule: &ScheduleArgs,
) -> anyhow::Result<[Tensor; 2]> {
    let one_rank = serve::one_rank(config)?;
    let exact = LayerConfig {
        index_pool: config.index_pool,
        ..LayerConfig::new(one_rank, config.shape, DType::F32, config.limits)
    };
    let request = Request { history: None, tokens: in_type(inputs, DType::F32)? };
    let mut cluster = BackendArgs::cpu().start(exact, [request.len()])?;
    Ok(serve::serve(&mut cluster, &exact, &[request], schedule)?.results.remove(0))
}
