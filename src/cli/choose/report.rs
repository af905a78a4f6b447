//! The text that `choose` prints.

use std::collections::BTreeSet;
use std::io::{Result, Write};

use super::launch::PLACEHOLDER;
use super::recommend::RULE;
use super::{Args, Candidate};
use crate::cli::options;
use crate::cli::output::{self, Table, plural};
use crate::plan::Model;

pub(super) fn write(
    args: &Args,
    model: &Model,
    candidates: &[Candidate],
    recommended: Option<&Candidate>,
    out: &mut dyn Write,
) -> Result<()> {
    write_question(args, model, out)?;
    write_table(candidates, recommended, out)?;
    match recommended {
        Some(best) => write_recommendation(args, best, out),
        None => write_nothing_fits(args, candidates, out),
    }
}

fn write_question(args: &Args, model: &Model, out: &mut dyn Write) -> Result<()> {
    let shape = options::LayerSizes::from(model);
    let layers = model.indexer_layers.len();
    let indexers = model.indexer_layers.iter().filter(|&&has_indexer| has_indexer).count();
    writeln!(out, "{}: {shape}; {layers} layers, {indexers} with an indexer", args.model.display())?;
    let devices = plural(args.devices, "device");
    writeln!(out, "{devices} {}; requests of {} tokens", args.memory.describe(), args.context)?;
    let requests = plural(args.batch, "request");
    writeln!(out, "prefill: the last {} tokens of one request; decode: {requests}", args.prefill_tokens())?;
    writeln!(
        out,
        "Times are modelled, for one step of all attention layers, without projections or experts."
    )?;
    if model.linear_attention.is_some() {
        writeln!(out, "The linear-attention layers are left out of the times and of the memory.")?;
        writeln!(out, "The times are with our indexer, but the plugin keeps vllm-ascend's for this model.")?;
    }
    writeln!(out)
}

fn write_table(candidates: &[Candidate], recommended: Option<&Candidate>, out: &mut dyn Write) -> Result<()> {
    let mut table = Table::new(">>>>>>>>>><");
    table.row(["", "", "", "indexer", "", "", "KV"]);
    table.row([
        "TP",
        "PCP",
        "DCP",
        "shards",
        "workspace",
        "caches",
        "tokens",
        "requests",
        "prefill",
        "decode",
        "plugin",
    ]);
    for candidate in candidates {
        let Candidate { capacity, steps, .. } = candidate;
        let verdict = match recommended {
            Some(best) if std::ptr::eq(best, candidate) => "yes, recommended",
            _ if candidate.plugin => "yes",
            _ => "no",
        };
        table.row([
            candidate.tp.to_string(),
            candidate.pcp.to_string(),
            candidate.dcp.to_string(),
            candidate.indexer_shards.to_string(),
            output::bytes(capacity.workspace_bytes),
            output::bytes(capacity.cache_bytes),
            output::count(capacity.kv_tokens),
            capacity.requests.to_string(),
            output::seconds(steps.prefill_ms / 1e3),
            output::seconds(steps.decode_ms / 1e3),
            verdict.to_owned(),
        ]);
    }
    table.write(out)?;

    let obstacles: BTreeSet<_> =
        candidates.iter().flat_map(|each| &each.obstacles).map(String::as_str).collect();
    if !obstacles.is_empty() {
        writeln!(
            out,
            "\nvllm-ascend with the plugin cannot run {}.",
            Vec::from_iter(obstacles).join(", or ")
        )?;
    }
    Ok(())
}

fn write_recommendation(args: &Args, best: &Candidate, out: &mut dyn Write) -> Result<()> {
    let Candidate { tp, pcp, dcp, .. } = best;
    let held = plural(best.capacity.requests as usize, "request");
    let shortfall = match best.capacity.requests < args.batch as u64 {
        true => format!(", fewer than the {} of --batch", args.batch),
        false => String::new(),
    };
    writeln!(out, "\nRecommended: TP{tp}/PCP{pcp}/DCP{dcp}, which holds {held} of this length{shortfall}.")?;
    writeln!(out, "{RULE}")?;
    if best.launch.command.contains(&format!("vllm serve {PLACEHOLDER} ")) {
        writeln!(out, "Put your checkpoint in place of {PLACEHOLDER}.")?;
    }
    writeln!(out, "\n{}", best.launch.command)
}

fn write_nothing_fits(args: &Args, candidates: &[Candidate], out: &mut dyn Write) -> Result<()> {
    let launchable = candidates.iter().filter(|candidate| candidate.plugin);
    let Some(most_tokens) = launchable.map(|candidate| candidate.capacity.kv_tokens).max() else {
        return writeln!(out, "\nNothing is recommended: none of these layouts can be launched.");
    };
    writeln!(
        out,
        "\nNothing fits: no layout that can be launched holds a request of {} tokens.",
        args.context
    )?;
    match most_tokens {
        0 => writeln!(out, "None has memory left for caches. Use more devices or smaller weights."),
        _ => writeln!(
            out,
            "The largest holds {most_tokens}. Use more devices, int8 caches or a shorter context."
        ),
    }
}
