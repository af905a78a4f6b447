//! `plan --explain`: the program of one layer, as each rank queues it.

use std::io::Write;

use serde::Serialize;

use super::input::Step;
use crate::cli::options::npu_returns_scores;
use crate::cli::output::{self, Table};
use crate::config::LayerConfig;
use crate::error::{Result, ensure};
use crate::schedule::{Detail, Line, Preview};

#[derive(Serialize)]
pub(super) struct Report {
    ranks: Vec<RankProgram>,
}

#[derive(Serialize)]
struct RankProgram {
    rank: usize,
    workspace_bytes: usize,
    ops: Vec<Line>,
}

impl Report {
    /// The programs of `ranks`, or of every rank of the stage.
    pub fn new(config: &LayerConfig, step: &Step<'_>, rank: Option<usize>) -> Result<Self> {
        let count = config.topology.stage_size();
        ensure!(
            rank.is_none_or(|rank| rank < count),
            "--rank",
            "must be below {count}, got {}",
            rank.unwrap_or(0)
        );
        let mut preview = Preview::for_backend(config, &step.batch(), npu_returns_scores(config))?;
        let program = |rank| {
            let ops = preview.lines(rank)?;
            Ok(RankProgram { rank, workspace_bytes: preview.workspace_bytes(), ops })
        };
        let ranks = rank.map_or(0..count, |rank| rank..rank + 1);
        Ok(Self { ranks: ranks.map(program).collect::<Result<_>>()? })
    }

    pub fn write(&self, out: &mut dyn Write) -> std::io::Result<()> {
        for RankProgram { rank, workspace_bytes, ops } in &self.ranks {
            writeln!(out, "rank {rank}, in a workspace of {}", output::bytes(*workspace_bytes as u64))?;
            let mut table = Table::new("<<<>");
            table.row(["stage", "operation", "size", "modelled end"]);
            for line in ops {
                let end = output::seconds(line.end_us / 1e6);
                table.row([<&str>::from(line.stage), line.op, &describe(&line.detail), &end]);
            }
            table.write(out)?;
        }
        Ok(())
    }
}

fn describe(detail: &Detail) -> String {
    match *detail {
        Detail::Select { tokens, pairs, heads } => {
            format!("{}, {} pairs, {heads} heads", output::plural(tokens, "token"), output::count(pairs))
        }
        Detail::Attend { tokens, heads, slots, overflow } => {
            let note = if overflow { ", only on overflow" } else { "" };
            format!("{}, {heads} heads, {slots} slots{note}", output::plural(tokens, "token"))
        }
        Detail::Start { id, name, pattern, ranks, recv_bytes } => {
            format!("#{id} {name}: {pattern} of {ranks} ranks, {} in", output::bytes(recv_bytes as u64))
        }
        Detail::Wait { id } => format!("#{id}"),
        Detail::Other { bytes } => output::bytes(bytes as u64),
    }
}
