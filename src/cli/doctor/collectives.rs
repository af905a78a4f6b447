//! Checks of HCCL between the devices of this process, a thread each.

use std::ops::Range;
use std::thread;

use super::{Check, Finding, Work};
use crate::backend::Backend;
use crate::backend::ascend::{Cann, Npu, Options};
use crate::comm::hccl::ThreadRanks;
use crate::comm::{Collective, Communicator, Pattern};
use crate::error::{Error, Result};
use crate::topology::{Axis, Topology};

const SHARE: usize = 4100;
const UNWRITTEN: u8 = 0xff;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    AllGather,
    AllToAll,
    Uneven,
    /// The same shares, moved as they are between A2 servers.
    Pairwise,
}

pub(super) fn checks() -> Vec<Check> {
    vec![
        Check::new("HCCL all-gather", &[], Work::Collective(Kind::AllGather)),
        Check::new("HCCL all-to-all", &["two streams"], Work::Collective(Kind::AllToAll)),
        Check::new("HCCL uneven all-to-all", &["uneven collectives"], Work::Collective(Kind::Uneven)),
        Check::new("uneven shares, pair by pair", &["uneven collectives"], Work::Collective(Kind::Pairwise)),
    ]
}

impl Kind {
    /// The bytes of the sender's buffer that go to the receiver.
    fn sent(self, from: usize, to: usize) -> Range<usize> {
        match self {
            Self::AllGather => 0..SHARE,
            Self::AllToAll => to * SHARE..(to + 1) * SHARE,
            // Rank 1 neither sends nor receives. The others' shares overlap.
            Self::Uneven | Self::Pairwise if from == 1 || to == 1 => 0..0,
            Self::Uneven | Self::Pairwise => to..SHARE - from,
        }
    }
}

fn byte_of(rank: usize, at: usize) -> u8 {
    ((rank * 37 + at) % 251) as u8
}

fn exchange(
    npu: &Npu,
    communicator: &mut dyn Communicator,
    kind: Kind,
    rank: usize,
    size: usize,
) -> Result<Finding> {
    let send: Vec<_> = (0..size).map(|to| kind.sent(rank, to)).collect();
    let recv: Vec<_> =
        (0..size).map(|from| from * SHARE..from * SHARE + kind.sent(from, rank).len()).collect();
    let mut expected = vec![UNWRITTEN; size * SHARE];
    for (from, place) in recv.iter().enumerate() {
        place.clone().zip(kind.sent(from, rank)).for_each(|(to, at)| expected[to] = byte_of(from, at));
    }
    let (pattern, send_bytes) = match kind {
        Kind::AllGather => (Pattern::AllGather, SHARE),
        Kind::AllToAll => (Pattern::AllToAll, size * SHARE),
        Kind::Uneven | Kind::Pairwise => (Pattern::Uneven { send: &send, recv: &recv }, SHARE),
    };

    let mut backend = npu.backend();
    let buffers = [backend.allocate(send_bytes)?, backend.allocate(expected.len())?];
    let send = buffers[0].bytes();
    let recv = buffers[1].bytes();
    let collective =
        Collective { name: "a test pattern", axis: Axis::Dcp, size, index: rank, pattern, send, recv };
    let mut queue = || communicator.start(&collective).and_then(|()| communicator.wait(&collective));
    backend.upload(send, &(0..send_bytes).map(|at| byte_of(rank, at)).collect::<Vec<_>>())?;
    let observe = |backend: &mut dyn Backend, run: &mut dyn FnMut() -> Result<()>| {
        let mut got = vec![UNWRITTEN; expected.len()];
        backend.upload(recv, &got).and_then(|()| run()).and_then(|()| backend.download(&mut got, recv))?;
        let wrong = got.iter().zip(&expected).position(|(got, expected)| got != expected);
        Ok(wrong.map(|at| format!("rank {rank} has a wrong byte {} from rank {}", at % SHARE, at / SHARE)))
    };

    let eager = observe(backend.as_mut(), &mut queue)?.map_or_else(|| Ok("exact".into()), Err);
    let replayed = npu.capture(queue).and_then(|graph| observe(backend.as_mut(), &mut || graph.replay()));
    let in_graph = replayed.inspect_err(|error| communicator.abort(error));
    Ok(Finding { eager, in_graph: in_graph.unwrap_or_else(|error| Some(error.to_string())) })
}

/// The worst finding of any rank.
pub(super) fn examine(cann: &Cann, devices: &[u32], options: Options, kind: Kind) -> Result<Finding> {
    let size = devices.len();
    if size < 2 {
        return Err(Error::Unavailable("it needs two NPUs".into()));
    }
    let mut ranks = ThreadRanks::new(cann, &Topology::new(size, 1, size)?, Some(devices), options)?;
    if matches!(kind, Kind::Pairwise) {
        ranks = ranks.with_a_server_each();
    }
    let on_rank = |rank| {
        let (npu, mut communicator) = ranks.join(rank)?;
        exchange(&npu, communicator.as_mut(), kind, rank, size).inspect_err(|error| communicator.abort(error))
    };
    let findings = thread::scope(|scope| {
        let threads: Vec<_> =
            (0..size).map(|rank| scope.spawn(move || Error::catch_panic(|| on_rank(rank)))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("panics are caught"))
            .collect::<Result<Vec<_>>>()
    })?;
    let worst =
        findings.into_iter().min_by_key(|finding| (finding.eager.is_ok(), finding.in_graph.is_none()));
    Ok(worst.expect("there are ranks"))
}
