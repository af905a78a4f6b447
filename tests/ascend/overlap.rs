//! Collectives on their own stream: what may run beside them, and the mistakes that the emulator must catch.

use std::ops::Range;
use std::sync::Barrier;

use ascend_sfa::Result;
use ascend_sfa::backend::Backend;
use ascend_sfa::backend::ascend::{Npu, Options};
use ascend_sfa::comm::hccl::ThreadRanks;
use ascend_sfa::comm::{Collective, Communicator, Pattern};
use ascend_sfa::memory::{Buffer, DType, View};
use ascend_sfa::topology::{Axis, Topology};

use crate::common::ranks::on_each_rank;
use crate::emulator::Package::V035;
use crate::emulator::{Counter, Emulator};
use crate::rig::cann;
use crate::streams::{filled, read};

const WORDS: usize = 64;

/// One rank, with a workspace of words that start as `100 * rank + place`.
struct Rank {
    rank: usize,
    topology: Topology,
    npu: Npu,
    workspace: Buffer,
    backend: Box<dyn Backend>,
    communicator: Box<dyn Communicator>,
}

fn on_ranks<T: Send>(sizes: (usize, usize, usize), work: impl Fn(&mut Rank) -> T + Sync) -> Vec<T> {
    let topology = Topology::new(sizes.0, sizes.1, sizes.2).unwrap();
    let ranks = ThreadRanks::new(&cann(V035, true), &topology, None, Options::default()).unwrap();
    // A rank that fails on purpose would end the set-up of the others.
    let set_up = Barrier::new(topology.stage_size());
    on_each_rank(topology.stage_size(), |rank| {
        let (npu, communicator) = ranks.join(rank).unwrap();
        let mut backend = npu.backend();
        let words: Vec<_> = (0..WORDS).map(|place| (100 * rank + place) as i32).collect();
        let workspace = filled(backend.as_mut(), &words);
        set_up.wait();
        work(&mut Rank { rank, topology, npu, workspace, backend, communicator })
    })
}

fn words(workspace: &Buffer, range: Range<usize>) -> View<'_> {
    workspace.view(DType::I32, &[WORDS]).unwrap().narrow(0, range).unwrap()
}

/// An all-gather over `axis` of the word at `from`, to the words from `to` on.
#[derive(Clone, Copy)]
struct Gather {
    axis: Axis,
    from: usize,
    to: usize,
}

impl Rank {
    fn collective(&mut self, gather: Gather, waits: bool) -> Result<()> {
        let group = self.topology.group(gather.axis, self.rank);
        let collective = Collective {
            name: "test",
            axis: gather.axis,
            size: group.size(),
            index: group.index(),
            pattern: Pattern::AllGather,
            send: words(&self.workspace, gather.from..gather.from + 1),
            recv: words(&self.workspace, gather.to..gather.to + group.size()),
        };
        if waits { self.communicator.wait(&collective) } else { self.communicator.start(&collective) }
    }

    fn start(&mut self, gather: Gather) -> Result<()> {
        self.collective(gather, false)
    }

    fn wait(&mut self, gather: Gather) -> Result<()> {
        self.collective(gather, true)
    }

    fn copy(&mut self, to: usize, from: usize) -> Result<()> {
        self.backend.copy(words(&self.workspace, to..to + 1), words(&self.workspace, from..from + 1))
    }

    fn contents(&mut self) -> Vec<i32> {
        read(self.backend.as_mut(), &self.workspace)
    }
}

const OVER_TP: Gather = Gather { axis: Axis::Tp, from: 0, to: 10 };
const OVER_PCP: Gather = Gather { axis: Axis::Pcp, from: 1, to: 20 };

/// Two groups' collectives travel while other work runs. Words 31 and 32 get what the last member of each sent.
fn overlapped(rank: &mut Rank) -> Result<()> {
    rank.copy(OVER_TP.from, 5)?;
    rank.start(OVER_TP)?;
    rank.copy(OVER_PCP.from, 6)?;
    rank.start(OVER_PCP)?;
    rank.copy(30, OVER_TP.from)?;
    rank.wait(OVER_TP)?;
    rank.copy(31, OVER_TP.to + 1)?;
    rank.copy(OVER_TP.from, 7)?;
    rank.wait(OVER_PCP)?;
    rank.copy(32, OVER_PCP.to + 1)
}

#[test]
fn collectives_travel_beside_other_work_directly_and_in_a_graph() {
    let emulator = Emulator::start();
    on_ranks((2, 2, 4), |rank| {
        assert!(rank.communicator.max_in_flight() >= 4);
        let own = rank.rank as i32;
        let last_in_tp = own | 1;
        let last_in_pcp = own | 2;
        let device = Some(rank.rank as u32);
        let counts = || [Counter::Syncs, Counter::Allocations].map(|counter| emulator.count(counter, device));
        let before = counts();
        overlapped(rank).unwrap();
        assert_eq!(counts(), before);
        assert_eq!(rank.contents()[30..33], [100 * own + 5, 100 * last_in_tp + 5, 100 * last_in_pcp + 6]);

        let graph = rank.npu.clone().capture(|| overlapped(rank)).unwrap();
        for base in [1000, 2000] {
            let sent = [base + own, -base - own];
            rank.backend.upload(words(&rank.workspace, 5..7), bytemuck::cast_slice(&sent)).unwrap();
            graph.replay().unwrap();
            assert_eq!(rank.contents()[30..33], [base + own, base + last_in_tp, -base - last_in_pcp]);
        }
        overlapped(rank).unwrap();
        assert_eq!(rank.contents()[31], 2000 + last_in_tp);
    });
}

#[test]
fn more_collectives_than_events_still_arrive_before_their_waits_end() {
    let _emulator = Emulator::start();
    on_ranks((2, 1, 2), |rank| {
        let gathers = (0..20).map(|from| Gather { axis: Axis::Tp, from, to: 20 + 2 * from });
        assert!(gathers.len() > rank.communicator.max_in_flight());
        gathers.clone().for_each(|gather| rank.start(gather).unwrap());
        for gather in gathers {
            rank.wait(gather).unwrap();
            rank.copy(gather.from, gather.to + 1).unwrap();
        }
        assert_eq!(rank.contents()[..20], Vec::from_iter(100..120));
    });
}

type Mistake = fn(&mut Rank) -> Result<()>;

#[test]
fn using_a_buffer_while_it_travels_is_caught_directly_and_in_a_graph() {
    let mistakes: [(Mistake, &str); 5] = [
        (|rank| rank.copy(30, OVER_TP.to + 1), "reads the source while HcclAllGather writes it"),
        (|rank| rank.copy(OVER_TP.to, 30), "writes the target while HcclAllGather writes it"),
        (|rank| rank.copy(OVER_TP.from, 30), "writes the target while HcclAllGather reads it"),
        (
            |rank| {
                let indices = rank.workspace.view(DType::I32, &[1, 4])?;
                rank.backend.list_visible(indices, words(&rank.workspace, 40..41))
            },
            "sfa_launch_list_visible writes indices while HcclAllGather reads it",
        ),
        (
            |rank| {
                // Of rows of 8 words, columns 3 and 6. The first holds word 11.
                let rows = rank.workspace.view(DType::I32, &[8, 8])?;
                rank.backend.copy(rows.narrow(1, 6..7)?, rows.narrow(1, 3..4)?)
            },
            "aclnnInplaceCopy reads",
        ),
    ];
    for (mistake, words) in mistakes {
        for in_graph in [false, true] {
            let emulator = Emulator::start();
            emulator.set("dry", "1");
            on_ranks((2, 1, 2), |rank| {
                if rank.rank == 0 {
                    mistake(rank).unwrap();
                    let npu = rank.npu.clone();
                    let mut work = || rank.start(OVER_TP).and_then(|()| mistake(rank));
                    assert!(if in_graph { npu.capture(work).is_err() } else { work().is_err() });
                }
            });
            let violations = emulator.take_violations();
            assert!(violations.contains("a race") && violations.contains(words), "{words}: {violations}");
            assert_eq!(violations.lines().count(), 1, "{violations}");
        }
    }
}

#[test]
fn work_between_the_words_of_a_travelling_buffer_is_no_race() {
    let _emulator = Emulator::start();
    on_ranks((2, 1, 2), |rank| {
        rank.start(OVER_TP).unwrap();
        let rows = rank.workspace.view(DType::I32, &[8, 8]).unwrap();
        rank.backend.copy(rows.narrow(1, 4..5).unwrap(), rows.narrow(1, 1..2).unwrap()).unwrap();
        rank.wait(OVER_TP).unwrap();
        assert_eq!(rank.contents()[10..13], [0, 100, 100 * rank.rank as i32 + 9]);
    });
}

#[test]
fn a_wait_does_not_cover_a_later_collective() {
    let emulator = Emulator::start();
    emulator.set("dry", "1");
    on_ranks((2, 2, 4), |rank| {
        if rank.rank == 0 {
            rank.start(OVER_TP)
                .and_then(|()| rank.start(OVER_PCP))
                .and_then(|()| rank.wait(OVER_TP))
                .unwrap();
            rank.copy(30, OVER_PCP.to).unwrap_err();
        }
    });
    assert!(emulator.take_violations().contains("a race"));
}

#[test]
fn dropping_a_buffer_waits_for_its_collective() {
    let _emulator = Emulator::start();
    on_ranks((2, 1, 2), |rank| {
        rank.start(OVER_TP).unwrap();
        if rank.rank == 0 {
            rank.workspace = rank.backend.allocate(4).unwrap();
        } else {
            rank.wait(OVER_TP).unwrap();
            assert_eq!(rank.contents()[10..12], [0, 100]);
        }
    });
}

#[test]
fn a_capture_that_leaves_out_a_wait_fails_and_the_next_step_works() {
    let _emulator = Emulator::start();
    on_ranks((2, 2, 4), |rank| {
        let error = rank.npu.clone().capture(|| rank.start(OVER_PCP)).unwrap_err().to_string();
        assert!(error.contains("aclmdlRICaptureEnd") && error.contains("joined"), "{error}");
        overlapped(rank).unwrap();
        assert_eq!(rank.contents()[32], 100 * (rank.rank as i32 | 2) + 6);
    });
}

/// The first member of each group on `axis` sends nothing, the second one word, the others two. Returns how often the
/// host waited in that, on all devices.
fn waits_in_uneven_all_to_all(emulator: &Emulator, sizes: (usize, usize, usize), axis: Axis) -> u64 {
    let waits = on_ranks(sizes, |rank| {
        let group = rank.topology.group(axis, rank.rank);
        let sent = |member: usize| member.min(2);
        let send = vec![0..4 * sent(group.index()); group.size()];
        let recv: Vec<_> = (0..group.size()).map(|from| 8 * from..8 * from + 4 * sent(from)).collect();
        let collective = Collective {
            name: "test",
            axis,
            size: group.size(),
            index: group.index(),
            pattern: Pattern::Uneven { send: &send, recv: &recv },
            send: words(&rank.workspace, 0..2),
            recv: words(&rank.workspace, 2..WORDS),
        };
        let waits = || emulator.count(Counter::Syncs, Some(rank.rank as u32));
        let before = waits();
        rank.communicator.start(&collective).and_then(|()| rank.communicator.wait(&collective)).unwrap();
        let waited = waits() - before;
        let contents = rank.contents();
        for member in 0..group.size() {
            let expected = (0..sent(member)).map(|place| (100 * group.rank(member) + place) as i32);
            assert_eq!(contents[2 + 2 * member..][..sent(member)], Vec::from_iter(expected));
        }
        waited
    });
    waits.into_iter().sum()
}

#[test]
fn an_uneven_all_to_all_never_makes_the_host_wait_on_a2_servers() {
    for (sizes, axis, call) in [
        ((8, 2, 16), Axis::Pcp, "HcclBatchSendRecv"),
        ((6, 2, 12), Axis::Dcp, "HcclBatchSendRecv"),
        ((8, 2, 16), Axis::Dcp, "HcclAlltoAllV"),
        ((8, 2, 16), Axis::Tp, "HcclAlltoAllV"),
    ] {
        let emulator = Emulator::start();
        assert_eq!(waits_in_uneven_all_to_all(&emulator, sizes, axis), 0, "{sizes:?} {axis:?}");
        assert!(emulator.calls().contains(&(Some(1), call.into())), "{sizes:?} {axis:?}");
    }
}

#[test]
fn ranks_that_are_spread_over_more_servers_than_assumed_wait_but_get_their_shares() {
    let emulator = Emulator::start();
    emulator.set("server_devices", "1");
    assert_eq!(waits_in_uneven_all_to_all(&emulator, (3, 1, 3), Axis::Tp), 3);
}
