//! The verifier passes real programs, and fails each one that is spoiled.

use strum::VariantArray;

use super::super::forecast::all_programs;
use super::super::{Scheduler, memory};
use super::*;
use crate::config::{LayerConfig, Limits, QuerySplit, TokenSplit};
use crate::memory::DType;
use crate::plan::{Batch, Model, Planner, Request};

/// Two decodes, a short extension and a long chunk at production sizes, in a workspace that needs tiles.
fn programs() -> (Vec<Program>, Topology) {
    let topology = Topology::new(2, 2, 4).unwrap().with_indexer_shards(2).unwrap();
    let shape = Model::named("deepseek-v3.2").unwrap().shape;
    let mut config = LayerConfig::new(topology, shape, DType::Bf16, Limits::new(4096, 4, 65536));
    config.workspace_bytes = Some(200 << 20);
    config.token_split = TokenSplit::On;
    config.routing.query_split = QuerySplit::On;
    let blocks: Vec<i32> = (0..512).collect();
    let requests = [
        Request::new(60_000, 1, 100, &blocks[..128]),
        Request::new(50_000, 1, 100, &blocks[128..256]),
        Request::new(60_000, 32, 65_000, &blocks[256..384]),
        Request::new(4096, 3000, 9000, &blocks[384..]),
    ];
    let mut planner = Planner::new(topology, config.limits, 0).unwrap();
    planner.split(&Batch::new(&requests)).unwrap();
    (all_programs(&mut Scheduler::new(&config, true).unwrap(), planner.step()).unwrap(), topology)
}

#[test]
fn dropping_any_wait_or_start_fails() {
    let (mut programs, topology) = programs();
    assert_eq!(verify(&programs, &topology), Ok(()));
    let mut dropped = 0;
    for &segment in Segment::VARIANTS {
        for place in 0..programs[1].ops(segment).len() {
            let op = programs[1].ops_mut(segment).remove(place);
            if matches!(op.action, Action::Wait(_) | Action::Start(_)) {
                assert!(verify(&programs, &topology).is_err(), "{segment:?} {op:?}");
                dropped += 1;
            }
            programs[1].ops_mut(segment).insert(place, op);
        }
    }
    assert!(dropped >= 30, "{dropped}");
}

#[test]
fn a_wait_that_comes_after_its_reader_fails() {
    let (mut programs, topology) = programs();
    let attend = programs[0].ops_mut(Segment::Attend);
    let wait = attend.iter().position(|op| matches!(op.action, Action::Wait(_))).unwrap();
    attend[wait..].rotate_left(1);
    assert!(verify(&programs, &topology).unwrap_err().to_string().contains("travels"));
}

#[test]
fn shortening_a_lifetime_fails_wherever_the_memory_is_then_reused() {
    let (mut programs, topology) = programs();
    let whole = programs[0].buffers.clone();
    let mut reused = 0;
    for victim in (0..whole.len()).filter(|&victim| whole[victim].bytes > 0) {
        let program = &mut programs[0];
        program.buffers.clone_from(&whole);
        program.buffers[victim].lifetime.end = whole[victim].lifetime.start;
        memory::place(program, &mut Vec::new());
        let bytes = |buffer: usize| {
            let buffer = &program.buffers[buffer];
            buffer.offset..buffer.offset + buffer.bytes
        };
        let collides = (0..whole.len()).any(|other| {
            other != victim
                && meet(&whole[other].lifetime, &whole[victim].lifetime)
                && meet(&bytes(other), &bytes(victim))
        });
        let verdict = verify(&programs, &topology);
        assert!(collides || verdict.is_ok(), "{:?}: {verdict:?}", whole[victim]);
        reused += usize::from(verdict.is_err());
        let lasts_the_layer = whole[victim].lifetime.end == usize::MAX;
        assert!(verdict.is_err() || !(collides && lasts_the_layer), "{:?}", whole[victim]);
    }
    assert!(reused >= 10, "{reused}");
}

#[test]
fn a_share_that_one_side_miscounts_fails() {
    let (mut programs, topology) = programs();
    let share = programs[2].shares.iter_mut().find(|share| share.start < share.end).unwrap();
    share.end -= 4;
    assert!(verify(&programs, &topology).unwrap_err().to_string().contains("disagree"));
}
