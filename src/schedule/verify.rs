//! Checks a step's programs without running them, on their real offsets in the workspace.
//!
//! On each rank, in every order in which callers may run the segments: nothing is read before it is written, after
//! another buffer has taken its memory, or while it travels, and every start meets its wait. Between ranks: the
//! members of each collective agree on it, and no circle of waits can form.

use std::ops::Range;

use super::memory::meet;
use super::op::{Access, Action, Op, TransferId};
use super::operand::Tensor;
use super::program::{Program, Segment, Transfer};
use crate::error::{Error, Result};
use crate::topology::Topology;

/// Whole layers, then a caller who runs the stages one by one: once sending early, and then repeating stages.
const ORDERS: [&[Segment]; 4] = {
    use Segment::{Attend, Deliver, Finish, Select, SendHistory, SendQueries, Write};
    [
        &Segment::LAYER,
        &Segment::SHARING_LAYER,
        &[Write, SendQueries, SendHistory, Select, Deliver, Attend, Finish],
        &[
            Write,
            Select,
            Deliver,
            SendHistory,
            SendQueries,
            Attend,
            Finish,
            Select,
            Deliver,
            SendHistory,
            SendQueries,
            Attend,
            Finish,
        ],
    ]
};

pub(super) fn verify(programs: &[Program], topology: &Topology) -> Result<()> {
    for order in ORDERS {
        for (rank, program) in programs.iter().enumerate() {
            let checked = Walk::new(program, order == Segment::LAYER).through(order);
            checked.map_err(|fault| Error::Internal(format!("rank {rank}, running {order:?}: {fault}")))?;
        }
        ranks_agree(programs, topology, order).map_err(Error::Internal)?;
    }
    Ok(())
}

fn ops<'p>(program: &'p Program, order: &'p [Segment]) -> impl Iterator<Item = &'p Op> {
    std::iter::once(&Segment::Agree).chain(order).flat_map(|&segment| program.ops(segment))
}

struct Walk<'p> {
    program: &'p Program,
    /// Whether attention reads this rank's own selection, in place of the caller's top-k.
    reads_own_selection: bool,
    /// For each buffer, whether its memory holds what was last written to it.
    intact: Vec<bool>,
    travelling: Vec<TransferId>,
}

impl<'p> Walk<'p> {
    fn new(program: &'p Program, reads_own_selection: bool) -> Self {
        Self {
            program,
            reads_own_selection,
            intact: vec![false; program.buffers.len()],
            travelling: Vec::new(),
        }
    }

    fn through(mut self, order: &[Segment]) -> Result<(), String> {
        for op in ops(self.program, order) {
            self.step(op).map_err(|fault| format!("{}: {fault}", <&str>::from(&op.action)))?;
        }
        match self.travelling.first() {
            Some(id) => Err(format!("`{}` is never waited for", self.program.transfers[id.0].name)),
            None => Ok(()),
        }
    }

    fn step(&mut self, op: &Op) -> Result<(), String> {
        let mut op = op.clone();
        match &mut op.action {
            Action::Start(id) => {
                let transfer = self.program.transfers[id.0];
                let send = transfer.send.whole();
                self.access(if transfer.sends_padding { Access::Write } else { Access::Read }, send)?;
                self.access(Access::Write, transfer.recv.whole())?;
                if meet(&self.bytes(send), &self.bytes(transfer.recv.whole())) {
                    return Err(format!("`{}` is received over what it sends", transfer.name));
                }
                self.travelling.push(*id);
                return Ok(());
            }
            Action::Wait(id) => {
                let place = self.travelling.iter().position(|travelling| travelling == id);
                self.travelling.remove(place.ok_or("nothing was started")?);
                return Ok(());
            }
            Action::Attend(attention) if !self.reads_own_selection => attention.own_selection = None,
            _ => {}
        }
        let mut accesses = Vec::new();
        self.program.each_tensor(&op, |access, tensor| accesses.push((access, tensor)));
        for &(access, tensor) in &accesses {
            self.access(access, tensor)?;
        }
        // An output that lies over one of the operation's own inputs has just spoiled it.
        accesses.iter().try_for_each(|&(_, tensor)| self.access(Access::Read, tensor))
    }

    fn bytes(&self, tensor: Tensor) -> Range<usize> {
        let offset = self.program.buffers[tensor.buf.0].offset;
        offset + tensor.span().start..offset + tensor.span().end
    }

    fn access(&mut self, access: Access, tensor: Tensor) -> Result<(), String> {
        let bytes = self.bytes(tensor);
        let name = self.program.buffers[tensor.buf.0].name;
        if bytes.is_empty() {
            return Ok(());
        }
        if bytes.end > self.program.workspace_bytes {
            return Err(format!("`{name}` lies outside the workspace"));
        }
        for transfer in self.travelling.iter().map(|id| &self.program.transfers[id.0]) {
            let spoils_send = access == Access::Write && meet(&bytes, &self.bytes(transfer.send.whole()));
            if spoils_send || meet(&bytes, &self.bytes(transfer.recv.whole())) {
                return Err(format!("`{name}` is used while `{}` travels", transfer.name));
            }
        }
        match access {
            Access::Read if !self.intact[tensor.buf.0] => {
                return Err(format!("`{name}` is read before it is written, or after its memory was reused"));
            }
            Access::Read => {}
            Access::Write => {
                for (other, intact) in self.program.buffers.iter().zip(&mut self.intact) {
                    *intact &= !meet(&bytes, &(other.offset..other.offset + other.bytes));
                }
                self.intact[tensor.buf.0] = true;
            }
        }
        Ok(())
    }
}

/// Runs each rank's collectives in its order. One can go ahead when it is the next on all its members.
fn ranks_agree(programs: &[Program], topology: &Topology, order: &[Segment]) -> Result<(), String> {
    let starts = |program: &Program| -> Vec<Transfer> {
        let started =
            |op: &Op| if let Action::Start(id) = op.action { Some(program.transfers[id.0]) } else { None };
        ops(program, order).filter_map(started).collect()
    };
    let queues: Vec<_> = programs.iter().map(starts).collect();
    let mut done = vec![0; programs.len()];
    loop {
        let next = |rank: usize| queues[rank].get(done[rank]);
        let is_ready = |&rank: &usize| {
            next(rank).is_some_and(|own| {
                topology
                    .group(own.axis, rank)
                    .ranks()
                    .all(|member| next(member).is_some_and(|t| t.axis == own.axis))
            })
        };
        let Some((rank, own)) = (0..programs.len()).find(is_ready).and_then(|rank| Some((rank, next(rank)?)))
        else {
            let stuck = (0..programs.len()).find_map(|rank| Some((rank, next(rank)?.name)));
            return stuck
                .map_or(Ok(()), |(rank, name)| Err(format!("rank {rank} would wait for ever in `{name}`")));
        };
        let group = topology.group(own.axis, rank);
        let members: Vec<_> = group.ranks().map(|rank| (rank, &queues[rank][done[rank]])).collect();
        for &(sender, sent) in &members {
            for &(receiver, received) in &members {
                let (bytes, _) = programs[sender].share_bytes(sent, received.index);
                let (_, expected) = programs[receiver].share_bytes(received, sent.index);
                if (sent.name, sent.pattern, bytes) != (received.name, received.pattern, expected) {
                    return Err(format!("ranks {sender} and {receiver} disagree about `{}`", sent.name));
                }
            }
        }
        group.ranks().for_each(|member| done[member] += 1);
    }
}

#[cfg(test)]
mod tests;
