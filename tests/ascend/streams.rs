//! Threads, uploads, time-outs, and what a graph keeps alive.

use std::sync::{Barrier, OnceLock};
use std::thread;
use std::time::Duration;

use ascend_sfa::backend::ascend::{Npu, Options};
use ascend_sfa::backend::{Backend, Shard};
use ascend_sfa::comm::hccl::{self, ThreadRanks};
use ascend_sfa::comm::{Collective, Communicator, Pattern};
use ascend_sfa::memory::{Buffer, DType};
use ascend_sfa::topology::{Axis, Topology};
use ascend_sfa::{Error, Result};

use crate::common::refusal::assert_refused;
use crate::emulator::Package::V035;
use crate::emulator::{Counter, Emulator, Package};
use crate::rig::{cann, npu};

pub fn filled(backend: &mut dyn Backend, values: &[i32]) -> Buffer {
    let buffer = backend.allocate(size_of_val(values)).unwrap();
    backend.upload(buffer.bytes(), bytemuck::cast_slice(values)).unwrap();
    buffer
}

pub fn read(backend: &mut dyn Backend, buffer: &Buffer) -> Vec<i32> {
    let mut values = vec![0; buffer.len() / 4];
    backend.download(bytemuck::cast_slice_mut(&mut values), buffer.bytes()).unwrap();
    values
}

/// Keeps the odd positions, halved. Without our kernels this takes many temporaries.
pub fn remap(backend: &mut dyn Backend, local: &Buffer, positions: &Buffer) -> Result<()> {
    let [local, positions] =
        [local, positions].map(|buffer| buffer.view(DType::I32, &[buffer.len() / 16, 4]).unwrap());
    backend.remap(local, positions, Shard { index: 1, count: 2, interleave: 1 })
}

#[test]
fn every_call_may_come_on_another_thread() {
    let _emulator = Emulator::start();
    fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| scope.spawn(work).join().unwrap())
    }
    let mut backend = elsewhere(|| npu(V035, false).backend());
    let buffers = elsewhere(|| [filled(backend.as_mut(), &[0; 4]), filled(backend.as_mut(), &[2, 7, 4, 3])]);
    let buffers = elsewhere(|| remap(backend.as_mut(), &buffers[0], &buffers[1]).map(|()| buffers)).unwrap();
    let (local, buffers) = elsewhere(|| (read(backend.as_mut(), &buffers[0]), buffers));
    assert_eq!(local, [3, 1, -1, -1]);
    elsewhere(move || drop(backend));
    elsewhere(move || drop(buffers));
}

#[test]
fn uploads_keep_their_order_and_neither_wait_nor_allocate() {
    let emulator = Emulator::start();
    let mut backend = npu(V035, false).backend();
    let (latest, all) = (filled(backend.as_mut(), &[0]), filled(backend.as_mut(), &[0; 100]));
    let counts = || [Counter::Syncs, Counter::Allocations].map(|counter| emulator.count(counter, None));
    let before = counts();
    for i in 0..100 {
        backend.upload(latest.bytes(), &(i as i32).to_ne_bytes()).unwrap();
        backend.copy(all.bytes().narrow(0, 4 * i..4 * i + 4).unwrap(), latest.bytes()).unwrap();
    }
    assert_eq!(counts(), before);
    assert_eq!(read(backend.as_mut(), &all), Vec::from_iter(0..100));
}

#[test]
fn a_copy_longer_than_one_pinned_piece_arrives_whole() {
    let _emulator = Emulator::start();
    let (mut backend, values) = (npu(V035, false).backend(), Vec::from_iter(0..9 << 20));
    let buffer = filled(backend.as_mut(), &values);
    assert!(read(backend.as_mut(), &buffer) == values);
}

#[test]
fn wrong_memory_is_refused_and_the_backend_goes_on() {
    let emulator = Emulator::start();
    emulator.set("memory_mb", "64");
    let mut backend = npu(V035, false).backend();
    let (device, host) = (filled(backend.as_mut(), &[5; 4]), Buffer::host(16).unwrap());
    assert_refused(remap(backend.as_mut(), &device, &host), &["positions", "npu:0"]);
    assert_refused(backend.upload(device.bytes(), &[0; 15]), &["16 bytes", "15"]);
    assert!(matches!(backend.allocate(1 << 40), Err(Error::OutOfMemory { bytes, .. }) if bytes == 1 << 40));
    assert_eq!(read(backend.as_mut(), &device), [5; 4]);
}

#[test]
fn a_graph_survives_the_growth_of_scratch_and_the_drop_of_its_buffers() {
    let _emulator = Emulator::start();
    let npu = npu(V035, false);
    let mut backend = npu.backend();
    let (local, positions) = (filled(backend.as_mut(), &[0; 4]), filled(backend.as_mut(), &[0; 4]));
    assert_refused(npu.capture(|| remap(backend.as_mut(), &local, &positions)), &["once before capturing"]);
    assert_refused(npu.capture(|| backend.upload(local.bytes(), &[0; 16])), &["during graph capture"]);
    assert_refused(npu.capture(|| backend.synchronize()), &["during graph capture"]);

    remap(backend.as_mut(), &local, &positions).unwrap();
    let graph = npu.capture(|| remap(backend.as_mut(), &local, &positions)).unwrap();
    let large = [0; 2].map(|_| filled(backend.as_mut(), &vec![1; 1 << 15]));
    remap(backend.as_mut(), &large[0], &large[1]).unwrap();
    backend.upload(positions.bytes(), bytemuck::cast_slice(&[9, 8, 1, 5])).unwrap();
    drop((positions, backend));
    graph.replay().unwrap();
    assert_eq!(read(npu.backend().as_mut(), &local), [4, 0, 2, -1]);
}

/// Queues an all-gather of one value from each of two ranks, and reads the result.
fn gather(npu: &Npu, communicator: &mut dyn Communicator, index: usize) -> Result<[i32; 2]> {
    let (mut backend, mut values) = (npu.backend(), [0; 2]);
    let (send, recv) = (backend.allocate(4)?, backend.allocate(8)?);
    backend.upload(send.bytes(), &(index as i32 + 10).to_ne_bytes())?;
    let (send, recv) = (send.bytes(), recv.bytes());
    let collective = Collective {
        name: "test",
        axis: Axis::Stage,
        size: 2,
        index,
        pattern: Pattern::AllGather,
        send,
        recv,
    };
    communicator.start(&collective).and_then(|()| communicator.wait(&collective))?;
    backend.download(bytemuck::cast_slice_mut(&mut values), recv).map(|()| values)
}

/// Runs `work` on a thread for each item.
pub fn on_both<T: Send, R: Send>(items: [T; 2], work: impl Fn(usize, T) -> R + Sync) -> [R; 2] {
    let [first, second] = items;
    thread::scope(|scope| {
        let other = scope.spawn(|| work(1, second));
        [work(0, first), other.join().unwrap()]
    })
}

/// Two ranks of TP 2 and DCP 2 that share nothing but the root info, as processes would.
pub fn join_apart(packages: [Package; 2], options: Options) -> [(Npu, Box<dyn Communicator>); 2] {
    let topology = Topology::new(2, 1, 2).unwrap();
    let posted = OnceLock::new();
    on_both(packages, |rank, package| {
        let npu = Npu::open(&cann(package, false), rank as u32, options).unwrap();
        let broadcast = |_, _, info: &mut [u8]| {
            match rank {
                0 => posted.set(info.to_vec()).unwrap(),
                _ => info.copy_from_slice(posted.wait()),
            }
            Ok(())
        };
        let communicator = hccl::connect(&npu, &topology, rank, broadcast).unwrap();
        (npu, communicator)
    })
}

fn apart<T: Send>(
    timeout: Duration,
    work: impl Fn(&Npu, &mut dyn Communicator, usize) -> T + Sync,
) -> [T; 2] {
    let mut options = Options::default();
    options.timeout = timeout;
    let done = Barrier::new(2);
    on_both(join_apart([V035; 2], options), |rank, (npu, mut communicator)| {
        let result = work(&npu, communicator.as_mut(), rank);
        done.wait();
        result
    })
}

#[test]
fn ranks_join_through_root_info_that_the_caller_carries() {
    let _emulator = Emulator::start();
    assert_eq!(apart(Duration::from_secs(60), gather), [Ok([10, 11]), Ok([10, 11])]);
}

#[test]
fn a_peer_that_never_comes_ends_in_a_time_out() {
    let _emulator = Emulator::start();
    let [error, _] = apart(Duration::from_millis(200), |npu, communicator, rank| {
        let error = (rank == 0).then(|| gather(npu, communicator, rank).unwrap_err())?;
        assert_eq!(npu.backend().synchronize(), Err(error.clone()));
        Some(error.to_string())
    });
    assert!(error.unwrap().contains("npu:0 timed out after 200ms"));
}

#[test]
fn one_threads_failure_ends_the_others_wait_with_its_cause() {
    let _emulator = Emulator::start();
    let (cann, topology) = (cann(V035, false), Topology::new(2, 1, 2).unwrap());
    assert_refused(
        ThreadRanks::new(&cann, &topology, Some(&[4, 4]), Options::default()),
        &["a device for each rank"],
    );
    let ranks = ThreadRanks::new(&cann, &topology, Some(&[4, 2]), Options::default()).unwrap();
    let joined = Barrier::new(2);
    let error = thread::scope(|scope| {
        scope.spawn(|| {
            let (_npu, mut communicator) = ranks.join(1).unwrap();
            joined.wait();
            thread::sleep(Duration::from_millis(50));
            communicator.abort(&Error::Internal("the cause".into()));
        });
        let (npu, mut communicator) = ranks.join(0).unwrap();
        joined.wait();
        gather(&npu, communicator.as_mut(), 0).unwrap_err().to_string()
    });
    assert!(error.contains("npu:2 failed: internal error: the cause"), "{error}");
}
