//! The few bytes that the device posts to the host.

use crate::common::refusal::assert_refused;
use crate::emulator::Package::V035;
use crate::emulator::{Counter, Emulator};
use crate::rig::npu;

#[test]
fn a_post_arrives_without_a_wait_or_an_allocation_and_is_replayed() {
    let emulator = Emulator::start();
    let npu = npu(V035, false);
    let mut backend = npu.backend();
    let source = backend.allocate(4).unwrap();
    let mut received = [9; 4];
    backend.read_mailbox(&mut received);
    assert_eq!(received, [0; 4]);
    assert_refused(npu.capture(|| backend.post(source.bytes())), &["first post", "during graph capture"]);

    backend.upload(source.bytes(), &[1, 2, 3, 4]).unwrap();
    backend.post(source.bytes()).unwrap();
    let counts = || [Counter::Syncs, Counter::Allocations].map(|counter| emulator.count(counter, None));
    let before = counts();
    backend.post(source.bytes()).unwrap();
    backend.read_mailbox(&mut received);
    assert_eq!(received, [0; 4], "the emulator runs nothing until something waits");
    assert_eq!(counts(), before);
    backend.synchronize().unwrap();
    backend.read_mailbox(&mut received);
    assert_eq!(received, [1, 2, 3, 4]);

    let graph = npu.capture(|| backend.post(source.bytes())).unwrap();
    backend.upload(source.bytes(), &[5, 6, 7, 8]).unwrap();
    graph.replay().unwrap();
    backend.synchronize().unwrap();
    backend.read_mailbox(&mut received);
    assert_eq!(received, [5, 6, 7, 8]);
    assert_refused(backend.post(source.bytes().narrow(0, 0..3).unwrap()), &["3 bytes", "first post had 4"]);

    // The graph keeps the mailbox alive.
    drop(backend);
    graph.replay().unwrap();
    npu.backend().synchronize().unwrap();
}
