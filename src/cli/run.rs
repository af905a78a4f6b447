//! `run`: serves safetensors files as requests, and compares with the answers that they hold.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;

use super::options::{LayerArgs, describe_shape};
use super::serve::check::{Check, Pair, Tolerance};
use super::serve::request_file::{Answers, RequestFile};
use super::serve::{self, Outcome, OutputFiles, Request, ServeArgs};
use crate::error::{Result, ensure};
use crate::memory::{DType, Tensor};
use crate::plan::LayerConfig;

#[derive(clap::Args)]
pub(super) struct Args {
    /// One request a file, with the tensors q_nope, q_rope, kv_latent, k_rope, index_q, index_k and
    /// index_weights, and the metadata scale and topk
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    serve: ServeArgs,
}

pub(super) fn run(Args { files: paths, serve: args }: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    let topology = args.topology.topology()?;
    let name = |index: usize| paths[index].display().to_string();
    let mut files: Vec<RequestFile> = Vec::new();
    for (index, path) in paths.iter().enumerate() {
        let file = RequestFile::open(path).with_context(|| name(index))?;
        check_fit(&file, files.first().unwrap_or(&file), &name(0), args.layer.dtype)
            .with_context(|| name(index))?;
        files.push(file);
    }
    let sizes: Vec<_> = files.iter().map(|file| (0, file.tokens)).collect();
    let layer = LayerArgs { dtype: args.layer.dtype.or(Some(files[0].dtype)), ..args.layer };
    let config = layer.config(topology, files[0].shape, args.schedule.limits(&sizes)?)?;

    let (mut requests, mut answers) = (Vec::new(), Vec::new());
    for (index, file) in files.into_iter().enumerate() {
        let (tokens, expected) = file.load(config.dtype).with_context(|| name(index))?;
        requests.push(Request { history: None, tokens });
        answers.push(expected);
    }
    let mut cluster = args.backend.start(config, requests.iter().map(Request::len))?;
    let outputs = OutputFiles::prepare(args.out_dir.as_deref(), &paths, &paths)?;
    let served = serve::serve(&mut cluster, &config, &requests, &args.schedule)?;
    outputs.write(&config, &served)?;

    let mut outcomes = Vec::new();
    for (index, (answers, results)) in answers.iter().zip(&served.results).enumerate() {
        let check = compare(&config, results, answers);
        outcomes.push(Outcome { name: name(index), cached_tokens: 0, tokens: requests[index].len(), check });
    }
    serve::report(&config, &served, &outcomes, args.json, out)
}

/// Requests share one layer, so they need the same shapes, and one type unless `--dtype` converts them.
fn check_fit(file: &RequestFile, first: &RequestFile, first_name: &str, dtype: Option<DType>) -> Result<()> {
    let layer = |file: &RequestFile| format!("{}, scale {}", describe_shape(&file.shape), file.shape.scale);
    ensure!(
        file.shape == first.shape,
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

fn compare(config: &LayerConfig, [out, topk]: &[Tensor; 2], answers: &Answers) -> Option<Check> {
    answers.out.as_ref().or(answers.topk.as_ref())?;
    let stored_as = answers.out.as_ref().map_or(DType::F32, Tensor::dtype);
    let mut check = Check::new(Tolerance::new(config, &answers.input_types, stored_as));
    for token in 0..out.shape()[0] {
        let pair = |got, expected| Pair { got: (got, token), expected: (expected, token) };
        let topk = answers.topk.as_ref().map(|expected| pair(topk, expected));
        check.token(token, topk, answers.out.as_ref().map(|expected| pair(out, expected)));
    }
    Some(check)
}
