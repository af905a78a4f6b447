//! One rank's part in one collective.

use std::ops::Range;

use super::builder::{Builder, Region, coalesce};
use crate::error::Result;
use crate::plan::words::Span;
use crate::topology::Axis;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shares {
    AllGather,
    AllToAll,
    /// The members' send ranges start here in the schedule's shares, and their receive ranges follow.
    Uneven(usize),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub name: &'static str,
    pub axis: Axis,
    pub size: usize,
    pub index: usize,
    pub shares: Shares,
    /// Fills `send` with these rows of that region first, where a member's share is not already in one piece.
    pub pack: Option<(Span, Region)>,
    pub send: Region,
    pub recv: Region,
}

impl Transfer {
    /// The bytes that come from other ranks.
    pub fn recv_bytes(&self, shares: &[Range<usize>]) -> usize {
        match self.shares {
            Shares::AllGather | Shares::AllToAll => self.recv.bytes() / self.size * (self.size - 1),
            Shares::Uneven(first) => {
                let members = shares[first + self.size..][..self.size].iter().enumerate();
                members.filter(|&(member, _)| member != self.index).map(|(_, share)| share.len()).sum()
            }
        }
    }
}

impl Builder<'_> {
    /// A collective in which `recv` holds an equal share from each member.
    pub fn even(
        &self,
        name: &'static str,
        axis: Axis,
        shares: Shares,
        send: Region,
        recv: Region,
    ) -> Transfer {
        let (axis, group) = (self.topology.collective_axis(axis), self.topology.group(axis, self.rank));
        Transfer { name, axis, size: group.size(), index: group.index(), shares, pack: None, send, recv }
    }

    /// A collective in which each member gets the rows `sends(member)` of `source`, and gives the rows
    /// `recvs(member)` of `target`.
    pub fn uneven<const N: usize>(
        &mut self,
        (name, axis): (&'static str, Axis),
        (source, sends): (Region, impl Fn(usize) -> [Range<usize>; N] + Clone),
        (target, recvs): (Region, impl FnMut(usize) -> Range<usize>),
    ) -> Result<Transfer> {
        let first = self.shares.len();
        let mut transfer = self.even(name, axis, Shares::Uneven(first), source, target);
        let members = 0..transfer.size;
        let bytes = |rows: Range<usize>| {
            rows.start.saturating_mul(source.record)..rows.end.saturating_mul(source.record)
        };
        self.shares
            .extend(members.clone().map_while(|member| coalesce(sends(member).into_iter())).map(bytes));
        if self.shares.len() < first + transfer.size {
            self.shares.truncate(first);
            let counts = members.clone().map(|member| sends(member).iter().map(Range::len).sum());
            self.shares.extend(consecutive(counts).map(bytes));
            let rows = self.list(members.clone().flat_map(sends))?;
            (transfer.pack, transfer.send) = (Some((rows, source)), self.region(rows.len, source.record));
        }
        self.shares.extend(members.map(recvs).map(bytes));
        Ok(transfer)
    }
}

/// Ranges of these lengths, one after another from 0.
pub(super) fn consecutive(lengths: impl Iterator<Item = usize>) -> impl Iterator<Item = Range<usize>> {
    lengths.scan(0, |next, len| Some(advance(next, len)))
}

/// The `len` rows at `next`, which moves past them.
pub(super) fn advance(next: &mut usize, len: usize) -> Range<usize> {
    *next += len;
    *next - len..*next
}
