//! One rank's work in one layer of a step, as a list of operations over virtual buffers.

use std::ops::Range;

use serde::Serialize;
use strum::{Display, EnumCount, VariantArray};

use super::op::{Access, Action, Op};
use super::operand::{Operand, Region, Tensor};
use crate::config::CacheKind;
use crate::error::{Result, reserve};
use crate::plan::{GraphShape, Span};
use crate::topology::Axis;

/// A run of operations that a layer executes whole or not at all. Lifetimes are reckoned in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, VariantArray)]
pub(crate) enum Segment {
    /// Once a step: gathers every rank's fingerprint.
    Agree,
    /// Exchanges the new tokens, and writes both caches.
    Write,
    /// The same for a layer without an indexer.
    WriteMain,
    /// Starts gathering the main cache's history. It runs before `Select` if the cache is at hand by then.
    SendHistory,
    /// Starts moving the first queries, likewise.
    SendQueries,
    Select,
    Attend,
    /// Completes a top-k that attention did not have to wait for. A caller who asks for the top-k alone runs it
    /// straight after `Select`.
    Deliver,
    /// What is left of the attention after that.
    Finish,
}

impl Segment {
    /// A whole layer with an indexer.
    pub const LAYER: [Self; 7] = [
        Self::Write,
        Self::SendHistory,
        Self::SendQueries,
        Self::Select,
        Self::Attend,
        Self::Deliver,
        Self::Finish,
    ];
    /// A whole layer that shares an earlier one's top-k.
    pub const SHARING_LAYER: [Self; 5] =
        [Self::WriteMain, Self::SendHistory, Self::SendQueries, Self::Attend, Self::Finish];
}

/// How long a buffer may have to last. Longer-lived ones are placed first, which is what bounds the workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub(crate) enum Tenure {
    /// From the write to the end of the layer, however often the stages in between are called.
    Layer,
    /// A wave's history.
    Wave,
    /// Queries that travel while the indexer runs.
    EarlyQueries,
    /// Within one pass over the tokens.
    Pass,
}

#[derive(Clone, Debug)]
pub(crate) struct Allocation {
    pub name: &'static str,
    pub tenure: Tenure,
    pub bytes: usize,
    /// The operations from its first use to its last, counted through all segments.
    pub lifetime: Range<usize>,
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum PatternKind {
    AllGather,
    AllToAll,
    Uneven,
}

/// One rank's part in one collective.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub name: &'static str,
    pub axis: Axis,
    pub size: usize,
    pub index: usize,
    pub pattern: PatternKind,
    /// For an uneven one, where the members' send ranges start in the program's shares. Their receive ranges follow.
    pub first_share: usize,
    pub send: Region,
    pub recv: Region,
    /// This rank has nothing to send but must send as much as the others.
    pub sends_padding: bool,
}

/// A captured step's block table of which only a corner is in use. That corner lies dense at the start of its list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SparseTable {
    pub entries: Span,
    pub columns: usize,
    pub used_rows: usize,
    pub used_columns: usize,
}

pub(crate) struct Program {
    segments: [Vec<Op>; Segment::COUNT],
    pub buffers: Vec<Allocation>,
    pub transfers: Vec<Transfer>,
    /// The byte ranges of uneven collectives.
    pub shares: Vec<Range<usize>>,
    pub sparse_tables: Vec<SparseTable>,
    pub workspace_bytes: usize,
    /// The rank's tokens.
    pub tokens: usize,
    pub graph: Option<GraphShape>,
    /// The block ids that the caches must hold.
    pub blocks_needed: usize,
    /// Where the write leaves pages in the workspace that a later stage reads as part of that cache.
    pub fresh_main_pages: bool,
    pub fresh_index_pages: bool,
    /// Where `Agree` leaves the fingerprints.
    pub fingerprints: Option<Region>,
}

impl Program {
    /// Has room for ordinary steps. One with very many tiles makes it grow, and it then stays that size.
    pub fn new(ranks: usize) -> Result<Self> {
        let mut segments: [Vec<Op>; Segment::COUNT] = Default::default();
        for ops in &mut segments {
            *ops = reserve(32, "operations")?;
        }
        Ok(Self {
            segments,
            buffers: reserve(128, "buffers")?,
            transfers: reserve(32, "collectives")?,
            shares: reserve(24 * ranks, "collectives")?,
            sparse_tables: reserve(8, "tables")?,
            workspace_bytes: 0,
            tokens: 0,
            graph: None,
            blocks_needed: 0,
            fresh_main_pages: false,
            fresh_index_pages: false,
            fingerprints: None,
        })
    }

    pub fn clear(&mut self) {
        self.segments.iter_mut().for_each(Vec::clear);
        self.buffers.clear();
        self.transfers.clear();
        self.shares.clear();
        self.sparse_tables.clear();
        self.fresh_main_pages = false;
        self.fresh_index_pages = false;
        self.fingerprints = None;
    }

    pub fn ops(&self, segment: Segment) -> &[Op] {
        &self.segments[segment as usize]
    }

    pub fn ops_mut(&mut self, segment: Segment) -> &mut Vec<Op> {
        &mut self.segments[segment as usize]
    }

    /// The operations of a layer with an indexer, in the order queued.
    pub fn layer_ops(&self) -> impl Iterator<Item = &Op> {
        Segment::LAYER.into_iter().flat_map(|segment| self.ops(segment))
    }

    pub fn has_fresh_pages(&self, kind: CacheKind) -> bool {
        match kind {
            CacheKind::Main => self.fresh_main_pages,
            CacheKind::Index => self.fresh_index_pages,
        }
    }

    /// Visits what an operation touches in the workspace. A collective holds both its regions from start to wait.
    pub fn each_tensor(&self, op: &Op, mut visit: impl FnMut(Access, Tensor)) {
        if let Action::Start(id) | Action::Wait(id) = op.action {
            visit(Access::Read, self.transfers[id.0].send.whole());
            visit(Access::Write, self.transfers[id.0].recv.whole());
        }
        op.action.each_operand(|access, operand| {
            if let Operand::Workspace(tensor) = operand {
                visit(access, tensor);
            }
        });
    }

    /// The send ranges and the receive ranges of an uneven collective.
    pub fn uneven_shares(&self, transfer: &Transfer) -> (&[Range<usize>], &[Range<usize>]) {
        self.shares[transfer.first_share..][..2 * transfer.size].split_at(transfer.size)
    }

    /// The bytes that this rank sends to a member, and receives from it.
    pub fn share_bytes(&self, transfer: &Transfer, member: usize) -> (usize, usize) {
        if transfer.pattern == PatternKind::Uneven {
            let (sends, receives) = self.uneven_shares(transfer);
            return (sends[member].len(), receives[member].len());
        }
        let sent = match transfer.pattern {
            PatternKind::AllGather => transfer.send.bytes(),
            _ => transfer.send.bytes() / transfer.size,
        };
        (sent, transfer.recv.bytes() / transfer.size)
    }

    /// The bytes that come from other ranks.
    pub fn recv_bytes(&self, transfer: &Transfer) -> usize {
        let others = (0..transfer.size).filter(|&member| member != transfer.index);
        others.map(|member| self.share_bytes(transfer, member).1).fold(0, usize::saturating_add)
    }
}
