//! A program in the terms of the time model: the size of each operation, and when it ends.

use serde::Serialize;

use super::op::{Access, Action, IndexQueries, Op, Stage};
use super::operand::{Argument, Operand};
use super::program::{PatternKind, Program, Segment};
use super::strategy::Setting;
use crate::memory::DType;

/// One operation, as `plan --explain` shows it.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Line {
    pub op: &'static str,
    pub stage: Stage,
    #[serde(flatten)]
    pub detail: Detail,
    /// The modelled time at which it is done. For a `start`, that is when its collective is.
    pub end_us: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(untagged)]
pub(crate) enum Detail {
    Select {
        tokens: usize,
        pairs: u64,
        heads: usize,
    },
    Attend {
        tokens: usize,
        heads: usize,
        slots: usize,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        overflow: bool,
    },
    Start {
        id: usize,
        name: &'static str,
        pattern: PatternKind,
        ranks: usize,
        recv_bytes: usize,
    },
    Wait {
        id: usize,
    },
    Other {
        /// The larger of those read and written.
        bytes: usize,
    },
}

/// The operations of `segments`, with one stream computing and one carrying.
pub(super) fn lines(program: &Program, segments: &[Segment], setting: &Setting) -> Vec<Line> {
    let prices = &setting.prices;
    let mut computed = 0.0;
    let mut carried = 0.0;
    // For each transfer, its number in the order of starts and the time at which it ends.
    let mut started = vec![(0, 0.0); program.transfers.len()];
    let mut starts = 0;
    let mut lines = Vec::new();
    for op in segments.iter().flat_map(|&segment| program.ops(segment)) {
        let detail = match &op.action {
            Action::Select(selection) => {
                computed += prices.indexer(selection.pairs as f64, selection.rows.total_keys as f64);
                let tokens = match &selection.queries {
                    IndexQueries::Given(tokens) => tokens.len(),
                    IndexQueries::Packed(records) => records.rows,
                };
                Detail::Select { tokens, pairs: selection.pairs, heads: setting.config.shape.index_heads }
            }
            Action::Attend(call) => {
                let multiplied = if call.is_overflow { 0 } else { call.slots.min(call.rows.longest) };
                computed += prices.attention(call.tokens, call.heads, multiplied);
                Detail::Attend {
                    tokens: call.tokens,
                    heads: call.heads,
                    slots: call.slots,
                    overflow: call.is_overflow,
                }
            }
            Action::Start(id) => {
                let transfer = &program.transfers[id.0];
                let recv_bytes = program.recv_bytes(transfer);
                carried = f64::max(carried, computed)
                    + prices.collective(transfer.pattern, transfer.axis, recv_bytes as f64);
                started[id.0] = (starts, carried);
                starts += 1;
                let name = transfer.name;
                let pattern = transfer.pattern;
                Detail::Start { id: starts - 1, name, pattern, ranks: transfer.size, recv_bytes }
            }
            Action::Wait(id) => {
                let (id, end) = started[id.0];
                computed = f64::max(computed, end);
                Detail::Wait { id }
            }
            _ => {
                let bytes = bytes_moved(op, setting);
                computed += prices.other(bytes as f64);
                Detail::Other { bytes }
            }
        };
        let end_us = if matches!(detail, Detail::Start { .. }) { carried } else { computed };
        lines.push(Line { op: (&op.action).into(), stage: op.stage, detail, end_us });
    }
    lines
}

fn bytes_moved(op: &Op, setting: &Setting) -> usize {
    let bytes = |operand: Operand| operand_bytes(operand, setting);
    match &op.action {
        // These touch only some rows of their other side.
        Action::GatherRows { target: rows, .. } | Action::ScatterRows { source: rows, .. } => {
            rows.layout.byte_len()
        }
        Action::WriteSlots { rows, .. } => rows.operands().copied().map(bytes).sum(),
        action => {
            let mut read = 0;
            let mut written = 0;
            action.each_operand(|access, operand| match access {
                Access::Read => read += bytes(operand),
                Access::Write => written += bytes(operand),
            });
            usize::max(read, written)
        }
    }
}

fn operand_bytes(operand: Operand, setting: &Setting) -> usize {
    let config = &setting.config;
    let shape = config.shape;
    let activations = |width: usize| width * config.dtype.size();
    match operand {
        Operand::Given { argument, rows, .. } => {
            rows * match argument {
                Argument::KvLatent => activations(shape.latent_dim),
                Argument::KRope => activations(shape.rope_dim),
                Argument::IndexKey => activations(config.index_key_width()),
                Argument::QNope | Argument::Out => activations(config.local_heads() * shape.latent_dim),
                Argument::QRope => activations(config.local_heads() * shape.rope_dim),
                Argument::Topk => config.topk_columns() * DType::I32.size(),
            }
        }
        Operand::List(entries) | Operand::Table { entries, .. } => entries.len * DType::I32.size(),
        Operand::Workspace(tensor) => tensor.layout.byte_len(),
        Operand::Cache { .. } | Operand::Tails => 0,
    }
}
