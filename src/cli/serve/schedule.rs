//! A small scheduler: one request arrives each step, is prefilled in chunks, then decoded.

use std::ops::Range;
use std::time::Instant;

use serde::Serialize;

use crate::cli::output::progress;
use crate::cli::usage::Usage;
use crate::cluster::{Chunk, Cluster, History, RequestId, Tokens};
use crate::error::{Result, ensure};
use crate::memory::{DType, Tensor};
use crate::plan::{LayerConfig, Limits, MAX_POSITIONS, MAX_SPECULATIVE_TOKENS, MAX_STEP_TOKENS};

/// The tokens of history that one step writes.
pub(in crate::cli) const HISTORY_STEP: usize = 4096;

#[derive(clap::Args, Clone, Copy)]
#[command(next_help_heading = "Steps")]
pub(in crate::cli) struct ScheduleArgs {
    /// At most N prompt tokens a request and step [default: the whole prompt]
    #[arg(long, value_name = "N")]
    pub chunk: Option<usize>,
    /// Decode the last N tokens of each request; its first token is always prompt [default: 0]
    #[arg(long, value_name = "N")]
    pub decode: Option<usize>,
    /// N draft tokens a decode step, all of which are accepted
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub spec: usize,
}

impl ScheduleArgs {
    /// The limits that hold requests with these counts of cached and new tokens.
    pub fn limits(&self, requests: &[(usize, usize)]) -> Result<Limits> {
        for (option, value, legal) in [
            ("--chunk", self.chunk.unwrap_or(1), 1..=MAX_POSITIONS),
            ("--decode", self.decode.unwrap_or(0), 0..=MAX_POSITIONS),
            ("--spec", self.spec, 0..=MAX_SPECULATIVE_TOKENS),
        ] {
            ensure!(
                legal.contains(&value),
                option,
                "must be from {} to {}, got {value}",
                legal.start(),
                legal.end()
            );
        }
        let widest = self.chunk.unwrap_or(usize::MAX).max(1 + self.spec);
        let tokens: usize = requests.iter().map(|&(_, new)| new.min(widest)).sum();
        ensure!(tokens <= MAX_STEP_TOKENS, "--chunk", "must keep a step within {MAX_STEP_TOKENS} tokens");
        let history = requests.iter().map(|&(cached, _)| cached.min(HISTORY_STEP));
        let longest = requests.iter().map(|&(cached, new)| cached + new).max().unwrap_or(1);
        let limits = Limits::new(history.fold(tokens, usize::max), requests.len(), longest);
        Ok(Limits { speculative_tokens: self.spec, ..limits })
    }
}

/// A request's inputs: any history that is cached without computing attention, then its tokens.
pub(in crate::cli) struct Request {
    pub history: Option<History>,
    pub tokens: Tokens,
}

impl Request {
    pub fn cached(&self) -> usize {
        self.history.as_ref().map_or(0, |history| history.kv_latent.shape()[0])
    }

    pub fn len(&self) -> usize {
        self.tokens.kv_latent.shape()[0]
    }

    /// Adds it to the cluster and writes its history. `prompt` of its tokens follow as prompt.
    pub fn admit(&self, cluster: &mut Cluster, prompt: usize) -> Result<RequestId> {
        let id = cluster.add_request(self.cached() + prompt);
        if let Some(history) = &self.history {
            cluster.append_history(id, std::slice::from_ref(history), 0..self.cached())?;
        }
        Ok(id)
    }
}

#[derive(Default, Serialize)]
pub(in crate::cli) struct StepCounts {
    pub prefill: usize,
    pub mixed: usize,
    pub decode: usize,
}

/// What serving did, and what it cost each rank. Writing the histories is not counted.
#[derive(Serialize)]
pub(in crate::cli) struct Served {
    /// Each request's `out [T,H,Dc]` and `topk [T,K]`.
    #[serde(skip)]
    pub results: Vec<[Tensor; 2]>,
    pub backend: String,
    pub steps: StepCounts,
    pub seconds: f64,
    #[serde(flatten)]
    pub usage: Usage,
    /// What each rank holds at the end.
    pub workspace_bytes: Vec<usize>,
}

/// How far a request has come.
struct Cursor {
    id: RequestId,
    done: usize,
    prompt: usize,
    len: usize,
}

impl Cursor {
    fn advance(&mut self, args: &ScheduleArgs) -> Range<usize> {
        let start = self.done;
        self.done = match start < self.prompt {
            true => self.prompt.min(start + args.chunk.unwrap_or(self.prompt)),
            false => self.len.min(start + 1 + args.spec),
        };
        start..self.done
    }
}

pub(in crate::cli) fn serve(
    cluster: &mut Cluster,
    config: &LayerConfig,
    requests: &[Request],
    args: &ScheduleArgs,
) -> Result<Served> {
    let shape = config.shape;
    let mut cursors = Vec::new();
    let mut results = Vec::new();
    let bar = progress("serving", requests.iter().map(Request::len).sum());
    for request in requests {
        let len = request.len();
        let prompt = len.saturating_sub(args.decode.unwrap_or(0)).max(1);
        cursors.push(Cursor { id: request.admit(cluster, prompt)?, done: 0, prompt, len });
        let out = Tensor::zeros(config.dtype, &[len, shape.heads, shape.latent_dim])?;
        results.push([out, Tensor::zeros(DType::I32, &[len, config.topk_columns()])?]);
    }
    let before = cluster.usage();
    let started = Instant::now();
    let mut steps = StepCounts::default();
    for arrived in 1.. {
        let mut active: Vec<_> =
            cursors.iter_mut().enumerate().take(arrived).filter(|(_, at)| at.done < at.len).collect();
        // Decodes lead, as in vLLM's batches: PCP ranks then need not exchange them.
        active.sort_by_key(|(_, at)| at.done < at.prompt);
        match active.iter().filter(|(_, at)| at.done < at.prompt).count() {
            _ if active.is_empty() => break,
            0 => steps.decode += 1,
            prefills if prefills == active.len() => steps.prefill += 1,
            _ => steps.mixed += 1,
        }
        let chunk = |(index, at): &mut (usize, &mut Cursor)| Chunk {
            request: at.id,
            layers: std::slice::from_ref(&requests[*index].tokens),
            range: at.advance(args),
        };
        let chunks: Vec<_> = active.iter_mut().map(chunk).collect();
        for ((&(index, _), chunk), layers) in active.iter().zip(&chunks).zip(cluster.step(&chunks)?) {
            for (whole, part) in results[index].iter_mut().zip([&layers[0].out, &layers[0].topk]) {
                let offset = part.bytes().len() / chunk.range.len() * chunk.range.start;
                whole.bytes_mut()[offset..][..part.bytes().len()].copy_from_slice(part.bytes());
            }
            bar.inc(chunk.range.len() as u64);
        }
    }
    let seconds = started.elapsed().as_secs_f64();
    let usage = Usage::since(&before, cluster);
    let workspace_bytes = cluster.workspace_bytes();
    Ok(Served { results, backend: cluster.describe().to_owned(), steps, seconds, usage, workspace_bytes })
}
