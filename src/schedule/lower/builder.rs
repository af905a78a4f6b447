//! What every part of the lowering appends with: buffers, lists, copies and collectives.

use std::ops::Range;

use super::super::op::{Action, Op, Stage, TransferId};
use super::super::operand::{Argument, Buf, Operand, Pair, Pick, Region, Tensor};
use super::super::program::{Allocation, PatternKind, Program, Segment, Tenure, Transfer};
use super::super::strategy::{Setting, Strategy};
use super::super::tails::Tails;
use crate::config::CacheLayout;
use crate::error::Result;
use crate::plan::{Piece, Step, Words, count_from};
use crate::topology::{Axis, Coordinates, Topology};

pub(crate) struct Builder<'a> {
    pub setting: &'a Setting,
    pub strategy: &'a Strategy,
    /// None unless the layer writes pooled index keys.
    pub tails: Option<&'a Tails>,
    pub step: &'a Step,
    pub topology: Topology,
    /// The rank within its pipeline stage.
    pub rank: usize,
    pub place: Coordinates,
    pub program: &'a mut Program,
    pub words: &'a mut Words,
    /// Where operations go.
    pub segment: Segment,
}

/// A collective that is about to start.
#[derive(Clone, Copy)]
pub(super) struct Shipment {
    pub name: &'static str,
    pub axis: Axis,
    pub pattern: PatternKind,
    pub send: Region,
    pub recv: Region,
}

/// The rows that go to one member of a collective, and those that come from it.
pub(super) struct Share {
    pub send: Range<usize>,
    pub recv: Range<usize>,
}

impl Builder<'_> {
    pub(super) fn buffer(&mut self, name: &'static str, tenure: Tenure) -> Buf {
        self.program.buffers.push(Allocation { name, tenure, bytes: 0, lifetime: 0..0, offset: 0 });
        Buf(self.program.buffers.len() - 1)
    }

    pub(super) fn push(&mut self, stage: Stage, action: Action) {
        self.program.ops_mut(self.segment).push(Op { stage, action });
    }

    /// Appends to another segment for the length of `lower`.
    pub(super) fn within<T>(&mut self, segment: Segment, lower: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.segment, segment);
        let lowered = lower(self);
        self.segment = outer;
        lowered
    }

    /// The rank's tokens that `pieces` are, in their order.
    pub(super) fn pick(&mut self, pieces: impl Iterator<Item = Piece> + Clone) -> Result<Pick> {
        let mut ranges = pieces.clone().map(|piece| piece.tokens());
        let first = ranges.next().unwrap_or(0..0);
        let joined = ranges
            .try_fold(first, |joined, next| (joined.end == next.start).then_some(joined.start..next.end));
        if let Some(range) = joined {
            return Ok(Pick::Range(range));
        }
        let list = self.words.list(pieces.clone().map(|piece| piece.len).sum(), |mut rest| {
            for piece in pieces {
                count_from(rest.split_off_mut(..piece.len).expect("the lengths were summed"), piece.token);
            }
        });
        list.map(Pick::List)
    }

    /// All rows of one of the caller's tensors.
    fn all_of(&self, argument: Argument) -> Operand {
        Operand::given(argument, 0..self.program.tokens)
    }

    /// `target = argument[pick]`.
    pub(super) fn take(&mut self, stage: Stage, target: Tensor, argument: Argument, pick: &Pick) {
        let action = match pick {
            _ if pick.len() == 0 => return,
            Pick::Range(rows) => {
                Action::Copy { target: target.into(), source: Operand::given(argument, rows.clone()) }
            }
            Pick::List(rows) => Action::GatherRows { target, source: self.all_of(argument), rows: *rows },
        };
        self.push(stage, action);
    }

    /// `argument[pick] = source`.
    pub(super) fn put(&mut self, stage: Stage, argument: Argument, pick: &Pick, source: Tensor) {
        let action = match pick {
            _ if pick.len() == 0 => return,
            Pick::Range(rows) => {
                Action::Copy { target: Operand::given(argument, rows.clone()), source: source.into() }
            }
            Pick::List(rows) => Action::ScatterRows { target: self.all_of(argument), source, rows: *rows },
        };
        self.push(stage, action);
    }

    /// `argument[pick]`, in place where that is a range, and else copied to `spare`.
    pub(super) fn read(&mut self, stage: Stage, argument: Argument, pick: &Pick, spare: Tensor) -> Operand {
        if let Pick::Range(rows) = pick {
            return Operand::given(argument, rows.clone());
        }
        self.take(stage, spare, argument, pick);
        spare.into()
    }

    /// Has `produce` write `argument[pick]`: in place where that is a range, and else by way of `spare`.
    pub(super) fn write(
        &mut self,
        stage: Stage,
        argument: Argument,
        pick: &Pick,
        spare: Tensor,
        produce: impl FnOnce(Operand) -> Action,
    ) {
        match pick {
            _ if pick.len() == 0 => {}
            Pick::Range(rows) => self.push(stage, produce(Operand::given(argument, rows.clone()))),
            Pick::List(_) => {
                self.push(stage, produce(spare.into()));
                self.put(stage, argument, pick, spare);
            }
        }
    }

    /// Starts an all-gather, or an all-to-all of equal shares.
    pub(super) fn start_even(&mut self, stage: Stage, shipment: Shipment) -> TransferId {
        let Shipment { name, axis, pattern, send, recv } = shipment;
        let group = self.topology.group(axis, self.rank);
        let id = TransferId(self.program.transfers.len());
        self.program.transfers.push(Transfer {
            name,
            axis: self.topology.collective_axis(axis),
            size: group.size(),
            index: group.index(),
            pattern,
            first_share: self.program.shares.len(),
            send,
            recv,
            sends_padding: false,
        });
        self.push(stage, Action::Start(id));
        id
    }

    /// Starts a collective of any pattern. An uneven one takes each member's `share` by its rank.
    pub(super) fn start(
        &mut self,
        stage: Stage,
        shipment: Shipment,
        mut share: impl FnMut(usize) -> Share,
    ) -> TransferId {
        let id = self.start_even(stage, shipment);
        if shipment.pattern != PatternKind::Uneven {
            return id;
        }
        let group = self.topology.group(shipment.axis, self.rank);
        let record = shipment.send.record;
        let bytes =
            |rows: Range<usize>| if rows.is_empty() { 0..0 } else { rows.start * record..rows.end * record };
        let first = self.program.shares.len();
        self.program.shares.resize(first + 2 * group.size(), 0..0);
        let (sends, receives) = self.program.shares[first..].split_at_mut(group.size());
        for (member, rank) in group.ranks().enumerate() {
            let Share { send, recv } = share(rank);
            sends[member] = bytes(send);
            receives[member] = bytes(recv);
        }
        id
    }

    pub(super) fn wait(&mut self, stage: Stage, id: TransferId) {
        self.push(stage, Action::Wait(id));
    }
}

/// The planes of the caller's cache.
pub(super) fn cache_planes(cache: &CacheLayout) -> Pair {
    let plane = |plane| Operand::Cache { kind: cache.kind, plane };
    Pair { first: plane(0), second: cache.second.map(|_| plane(1)) }
}

/// The part of `range` that lies in `window`, counted from the window's start.
pub(super) fn inside(range: &Range<usize>, window: &Range<usize>) -> Range<usize> {
    let clamp = |at: usize| at.clamp(window.start, window.end) - window.start;
    clamp(range.start)..clamp(range.end)
}

pub(super) fn shifted(range: Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

/// The `len` rows at `next`, which moves past them.
pub(super) fn advance(next: &mut usize, len: usize) -> Range<usize> {
    *next += len;
    *next - len..*next
}
