//! What moves bytes between the ranks of a pipeline stage.

pub mod hccl;
mod local;

use std::ops::Range;

pub use local::local_ranks;
pub(crate) use local::{Hub, Local};

use crate::error::{Error, Result};
use crate::memory::{Buffer, View};
use crate::topology::Axis;

/// Who sends what to whom. Every member of a group uses the same variant.
#[derive(Clone, Copy, Debug)]
pub enum Pattern<'a> {
    /// Every member sends all of `send`; `recv` holds the members' shares in order.
    AllGather,
    /// `send` and `recv` each hold one equal share for every member, in order.
    AllToAll,
    /// Shares of any size, 0 included, as a byte range for each member.
    ///
    /// `send` ranges may overlap or repeat, which makes this the uneven all-gather too. `recv` ranges are disjoint.
    Uneven {
        /// What goes to each member.
        send: &'a [Range<usize>],
        /// Where each member's share lands.
        recv: &'a [Range<usize>],
    },
}

/// One collective, as one member sees it. A member's share to itself is copied like any other.
#[derive(Clone, Copy, Debug)]
pub struct Collective<'a> {
    /// What it carries, for error messages.
    pub name: &'static str,
    /// The group: one of [`Topology::collective_axes`](crate::topology::Topology::collective_axes).
    pub axis: Axis,
    /// The number of members.
    pub size: usize,
    /// This member's place among them.
    pub index: usize,
    /// The shares.
    pub pattern: Pattern<'a>,
    /// Dense bytes inside the workspace. They stay unchanged until the wait.
    pub send: View<'a>,
    /// Dense bytes inside the workspace, apart from `send`. They are valid after the wait.
    pub recv: View<'a>,
}

impl Collective<'_> {
    /// The bytes of `send` that go to `member`.
    pub fn send_range(&self, member: usize) -> Range<usize> {
        match self.pattern {
            Pattern::AllGather => 0..self.send.extent(),
            Pattern::AllToAll => self.equal_share(self.send, member),
            Pattern::Uneven { send, .. } => send[member].clone(),
        }
    }

    /// The bytes of `recv` that come from `member`.
    pub fn recv_range(&self, member: usize) -> Range<usize> {
        match self.pattern {
            Pattern::AllGather | Pattern::AllToAll => self.equal_share(self.recv, member),
            Pattern::Uneven { recv, .. } => recv[member].clone(),
        }
    }

    fn equal_share(&self, bytes: View<'_>, member: usize) -> Range<usize> {
        let share = bytes.extent() / self.size;
        member * share..(member + 1) * share
    }
}

/// What a communicator has carried so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes from other ranks, padding included.
    pub recv_bytes: u64,
    /// Collectives joined.
    pub collectives: u64,
}

impl Traffic {
    /// Adds one collective.
    pub fn count(&mut self, collective: &Collective<'_>) {
        let others = (0..collective.size).filter(|&member| member != collective.index);
        self.recv_bytes += others.map(|member| collective.recv_range(member).len() as u64).sum::<u64>();
        self.collectives += 1;
    }
}

/// One rank's end of the collectives.
///
/// Each [`start`](Self::start) is followed by a [`wait`](Self::wait) with the same argument, and only work on other
/// memory comes between. At most [`max_in_flight`](Self::max_in_flight) are under way, and they are waited for in
/// the order of their starts. No call may block without a time-out.
pub trait Communicator: Send {
    /// Provides the layer's workspace, if collectives can only use memory that the communicator knows.
    ///
    /// It must be on the backend's device and aligned to 64 bytes. `None` leaves the allocation to the backend.
    /// Called again when a step needs more; earlier workspaces stay in use until they are dropped.
    fn workspace(&mut self, _bytes: usize) -> Result<Option<Buffer>> {
        Ok(None)
    }

    /// How many collectives may be under way at once. They must still run one after another, in the order started.
    fn max_in_flight(&self) -> usize {
        1
    }

    /// Begins a collective, ordered after the backend's queued work.
    fn start(&mut self, collective: &Collective<'_>) -> Result<()>;

    /// Orders the backend's later work after the collective. On a device this need not block the host.
    fn wait(&mut self, collective: &Collective<'_>) -> Result<()>;

    /// Tells the other ranks, where that is possible, that this one has failed and will not join them.
    fn abort(&mut self, _cause: &Error) {}

    /// What it has carried so far.
    fn traffic(&self) -> Traffic;
}
