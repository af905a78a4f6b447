//! The operations of a program. Most are one call of the backend, whose method of that name says what they do.

use serde::Serialize;
use strum::{IntoStaticStr, VariantArray};

use super::operand::{Operand, Pair, Pick, Region, Tensor};
use crate::plan::Span;

/// The part of a layer's work that an operation belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray, Serialize)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub(crate) enum Stage {
    Exchange,
    Write,
    Select,
    Remap,
    Attend,
    Merge,
}

#[derive(Clone, Debug)]
pub(crate) struct Op {
    pub stage: Stage,
    pub action: Action,
}

/// A collective's place among the program's transfers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TransferId(pub usize);

#[derive(Clone, Debug, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[allow(clippy::large_enum_variant, reason = "a box would allocate in every step")]
pub(crate) enum Action {
    Copy {
        target: Operand,
        source: Operand,
    },
    GatherRows {
        target: Tensor,
        source: Operand,
        rows: Span,
    },
    ScatterRows {
        target: Operand,
        source: Tensor,
        rows: Span,
    },
    PackInt8 {
        packed: Tensor,
        source: Pair,
    },
    QuantizeKeys {
        keys: Tensor,
        scales: Tensor,
        source: Operand,
    },
    PoolKeys {
        keys: Tensor,
        tokens: Tensor,
    },
    WriteSlots {
        pages: Pair,
        rows: Pair,
        slots: Span,
    },
    ListVisible {
        indices: Operand,
        counts: Span,
    },
    /// Copies some of the caller's indexer queries into records, whatever their types.
    PackIndexQueries {
        target: Region,
        tokens: Pick,
    },
    Select(Selection),
    MergeCandidates {
        candidates: Tensor,
        scores: Tensor,
        indices: Operand,
    },
    ExpandPools {
        indices: Operand,
        expansion: Expansion,
    },
    Remap {
        local: Tensor,
        positions: Operand,
    },
    GateLengths {
        gated: Tensor,
        lengths: Span,
        first: Tensor,
    },
    Attend(Attention),
    MergePartials {
        parts: Tensor,
        part_lse: Tensor,
        out: Operand,
        lse: Option<Tensor>,
    },
    Start(TransferId),
    Wait(TransferId),
}

/// The lengths and pages of one operator call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RowLists {
    pub cum_query_lens: Span,
    pub seq_lens: Operand,
    pub block_table: Operand,
    /// Whether every query sees a key by the causal rule. A captured step cannot tell.
    pub all_see_keys: bool,
    /// The keys of the longest row, and of all rows.
    pub longest: usize,
    pub total_keys: usize,
}

#[derive(Clone, Debug)]
pub(crate) enum IndexQueries {
    Given(std::ops::Range<usize>),
    Packed(Region),
}

#[derive(Clone, Debug)]
pub(crate) struct Selection {
    pub queries: IndexQueries,
    /// None for the caller's indexer cache, whose format may differ by layer.
    pub gathered_keys: Option<Pair>,
    pub rows: RowLists,
    /// Set where a shard is scored in place.
    pub shard: Option<ShardScores>,
    pub indices: Operand,
    pub pairs: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ShardScores {
    /// For each query, the keys that it sees on this shard, and its row.
    pub visible_counts: Span,
    pub visible_rows: Span,
    pub scores: Tensor,
}

/// The inputs of [`ExpandPools`](crate::backend::ExpandPools).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expansion {
    pub pools: Tensor,
    pub tail_starts: Span,
    pub lengths: Span,
    pub all_full: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub queries: Pair,
    pub keys: Pair,
    pub indices: Operand,
    /// The same rows as this rank has just selected them. They serve while the whole top-k is still on its way.
    pub own_selection: Option<Tensor>,
    pub rows: RowLists,
    pub out: Operand,
    /// Set over a shard, whose result is partial and where the causal rule does not hold.
    pub lse: Option<Tensor>,
    pub tokens: usize,
    pub heads: usize,
    /// The columns of an index row.
    pub slots: usize,
    /// It has keys only where a narrower call was too narrow.
    pub is_overflow: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

impl Action {
    /// Visits the tensors that it reads, then those that it writes. Lists are left out, and so are the
    /// regions of a collective, which its transfer holds.
    pub fn each_operand(&self, mut visit: impl FnMut(Access, Operand)) {
        let mut read = |operand: Operand| visit(Access::Read, operand);
        match self {
            Self::Copy { source, .. }
            | Self::GatherRows { source, .. }
            | Self::QuantizeKeys { source, .. } => {
                read(*source);
            }
            Self::ScatterRows { source, .. }
            | Self::PoolKeys { tokens: source, .. }
            | Self::ExpandPools { expansion: Expansion { pools: source, .. }, .. } => read((*source).into()),
            Self::PackInt8 { source: rows, .. } | Self::WriteSlots { rows, .. } => {
                rows.operands().copied().for_each(read);
            }
            Self::Select(selection) => {
                if let IndexQueries::Packed(records) = selection.queries {
                    read(records.whole().into());
                }
                selection.gathered_keys.iter().flat_map(Pair::operands).copied().for_each(read);
            }
            Self::MergeCandidates { candidates, scores, .. } => {
                read((*candidates).into());
                read((*scores).into());
            }
            Self::Remap { positions, .. } => read(*positions),
            Self::GateLengths { first, .. } => read((*first).into()),
            Self::Attend(attention) => {
                attention.queries.operands().chain(attention.keys.operands()).copied().for_each(&mut read);
                read(attention.indices);
                read(attention.rows.seq_lens);
                read(attention.rows.block_table);
                attention.own_selection.into_iter().map(Operand::from).for_each(read);
            }
            Self::MergePartials { parts, part_lse, .. } => {
                read((*parts).into());
                read((*part_lse).into());
            }
            Self::ListVisible { .. } | Self::PackIndexQueries { .. } | Self::Start(_) | Self::Wait(_) => {}
        }

        let mut write = |operand: Operand| visit(Access::Write, operand);
        match self {
            Self::Copy { target, .. } | Self::ScatterRows { target, .. } => write(*target),
            Self::ListVisible { indices, .. }
            | Self::MergeCandidates { indices, .. }
            | Self::ExpandPools { indices, .. } => write(*indices),
            Self::GatherRows { target, .. }
            | Self::PackInt8 { packed: target, .. }
            | Self::PoolKeys { keys: target, .. }
            | Self::Remap { local: target, .. }
            | Self::GateLengths { gated: target, .. } => write((*target).into()),
            Self::QuantizeKeys { keys, scales, .. } => {
                write((*keys).into());
                write((*scales).into());
            }
            Self::WriteSlots { pages, .. } => pages.operands().copied().for_each(write),
            Self::PackIndexQueries { target, .. } => write(target.whole().into()),
            Self::Select(selection) => {
                write(selection.indices);
                selection.shard.iter().for_each(|shard| write(shard.scores.into()));
            }
            Self::Attend(Attention { out, lse, .. }) | Self::MergePartials { out, lse, .. } => {
                write(*out);
                lse.iter().for_each(|&lse| write(lse.into()));
            }
            Self::Start(_) | Self::Wait(_) => {}
        }
    }
}
