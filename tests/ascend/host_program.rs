//! Inside a host program: its context, its streams, its graphs, its allocator and its exit.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use std::thread;

use ascend_sfa::Error;
use ascend_sfa::backend::ascend::{Cann, Npu, Options};
use ascend_sfa::memory::{Buffer, Device};

use crate::common::refusal::assert_refused;
use crate::emulator::Package::V035;
use crate::emulator::{self, Emulator};
use crate::rig::{cann, npu};
use crate::streams::{filled, read, remap};

type Handle = *mut c_void;

fn runtime<F: Copy>(name: &str) -> F {
    emulator::function_of(&emulator::home(V035).join("lib64/libascendcl.so"), name)
}

/// Calls a function that gives a handle, and takes a device or nothing.
fn get(name: &str, device: i32) -> Handle {
    let mut handle = null_mut();
    assert_eq!(runtime::<extern "C" fn(&mut Handle, i32) -> i32>(name)(&mut handle, device), 0, "{name}");
    handle
}

fn call(name: &str, handle: Handle) {
    assert_eq!(runtime::<extern "C" fn(Handle) -> i32>(name)(handle), 0, "{name}");
}

fn reset_device(device: i32) {
    assert_eq!(runtime::<extern "C" fn(i32) -> i32>("aclrtResetDevice")(device), 0);
}

/// Sets device 0 up as a host program would, and borrows it. It lasts until the device is reset.
fn borrowed() -> (Npu, Handle) {
    let cann = cann(V035, false);
    get("aclrtCreateContext", 0);
    let stream = get("aclrtCreateStream", 0);
    // SAFETY: the stream goes only with its context.
    (unsafe { Npu::borrow(&cann, stream, Options::default()) }.unwrap(), stream)
}

#[test]
fn its_context_and_streams_are_used_and_left_intact() {
    let emulator = Emulator::start();
    let cann = cann(V035, true);
    // SAFETY: it is refused, because a new thread has no context.
    let without_context =
        || assert_refused(unsafe { Npu::borrow(&cann, null_mut(), Options::default()) }, &["context"]);
    thread::scope(|scope| scope.spawn(without_context).join().unwrap());

    let context = get("aclrtCreateContext", 3);
    let streams = [0; 2].map(|_| get("aclrtCreateStream", 0));
    // SAFETY: the context and both streams are destroyed last.
    let npu = unsafe { Npu::borrow(&cann, streams[0], Options::default()) }.unwrap();
    assert_eq!(npu.device(), Device::Npu(3));
    let other = get("aclrtCreateContext", 1);
    let mut backend = npu.backend();
    let local = filled(backend.as_mut(), &[0; 4]);
    let positions = filled(backend.as_mut(), &[3, 2, 1, 0]);
    backend.synchronize().unwrap();
    // SAFETY: the first stream is idle.
    unsafe { npu.set_stream(streams[1]) }.unwrap();
    call("aclrtSetCurrentContext", context);
    call("aclrtDestroyStream", streams[0]);
    call("aclrtSetCurrentContext", other);
    remap(backend.as_mut(), &local, &positions).unwrap();
    assert_eq!(read(backend.as_mut(), &local), [1, 0, -1, -1]);
    drop((npu, backend, local, positions));

    assert_eq!(get("aclrtGetCurrentContext", 0), other);
    assert!(emulator.leaks().contains("context"));
    call("aclrtDestroyContext", other);
    call("aclrtSetCurrentContext", context);
    call("aclrtDestroyStream", streams[1]);
    call("aclrtDestroyContext", context);
}

#[test]
fn nothing_is_released_on_a_device_that_it_has_reset() {
    let emulator = Emulator::start();
    let (npu, _) = borrowed();
    let mut backend = npu.backend();
    let local = filled(backend.as_mut(), &[0; 4]);
    let positions = filled(backend.as_mut(), &[3, 2, 1, 0]);
    remap(backend.as_mut(), &local, &positions).unwrap();
    let graph = npu.capture(|| remap(backend.as_mut(), &local, &positions)).unwrap();
    reset_device(0);

    let before = emulator.calls().len();
    assert!(matches!(backend.synchronize(), Err(Error::Device { .. })));
    drop((graph, backend, local, positions, npu));
    let later = emulator.calls().split_off(before);
    assert!(later.iter().all(|(_, name)| name.ends_with("CurrentContext")), "{later:?}");
}

#[test]
fn its_graph_keeps_scratch_that_is_outgrown() {
    let _emulator = Emulator::start();
    let (npu, stream) = borrowed();
    let mut backend = npu.backend();
    let local = filled(backend.as_mut(), &[0; 4]);
    let positions = filled(backend.as_mut(), &[0; 4]);
    remap(backend.as_mut(), &local, &positions).unwrap();

    let mut graph = null_mut();
    assert_eq!(runtime::<extern "C" fn(Handle, i32) -> i32>("aclmdlRICaptureBegin")(stream, 1), 0);
    remap(backend.as_mut(), &local, &positions).unwrap();
    let end = runtime::<extern "C" fn(Handle, &mut Handle) -> i32>("aclmdlRICaptureEnd");
    assert_eq!(end(stream, &mut graph), 0);

    let large = [0; 2].map(|_| filled(backend.as_mut(), &vec![1; 1 << 15]));
    remap(backend.as_mut(), &large[0], &large[1]).unwrap();
    backend.upload(positions.bytes(), bytemuck::cast_slice(&[9, 8, 1, 5])).unwrap();
    assert_eq!(runtime::<extern "C" fn(Handle, Handle) -> i32>("aclmdlRIExecuteAsync")(graph, stream), 0);
    assert_eq!(read(backend.as_mut(), &local), [4, 0, 2, -1]);

    call("aclmdlRIDestroy", graph);
    drop((backend, local, positions, large, npu));
    call("aclrtDestroyStream", stream);
    call("aclrtDestroyContext", get("aclrtGetCurrentContext", 0));
}

#[test]
fn its_allocator_serves_when_it_holds_all_the_devices_memory() {
    const POOL: usize = 32 << 20;
    let emulator = Emulator::start();
    emulator.set("memory_mb", "32");
    let (npu, _) = borrowed();
    let mut pool = null_mut();
    assert_eq!(
        runtime::<extern "C" fn(&mut Handle, usize, i32) -> i32>("aclrtMalloc")(&mut pool, POOL, 0),
        0
    );
    assert!(matches!(npu.backend().allocate(16), Err(Error::OutOfMemory { .. })));

    // Each buffer holds a count of this.
    let lent = Arc::new(());
    let next = Mutex::new(pool.addr());
    let counted = Arc::downgrade(&lent);
    let allocate = move |bytes: usize| {
        let mut next = next.lock().unwrap();
        let address = std::ptr::without_provenance_mut(*next);
        *next += bytes.next_multiple_of(512);
        // SAFETY: no range is given twice, and the emulator refuses one that leaves the pool.
        Ok(unsafe { Buffer::from_raw(address, bytes, Device::Npu(0), Box::new(counted.upgrade())) })
    };
    npu.set_allocator(allocate).unwrap();
    assert_refused(npu.set_allocator(Buffer::host), &["allocator", "already"]);

    let mut backend = npu.backend();
    let local = filled(backend.as_mut(), &[0; 4]);
    let positions = filled(backend.as_mut(), &[3, 2, 1, 0]);
    remap(backend.as_mut(), &local, &positions).unwrap();
    assert_eq!(read(backend.as_mut(), &local), [1, 0, -1, -1]);
    assert!(Arc::strong_count(&lent) > 3, "scratch comes from it too");
    drop((backend, local, positions));
    assert_eq!(Arc::strong_count(&lent), 1);
    reset_device(0);
}

#[test]
fn an_allocator_that_gives_other_memory_is_refused() {
    let _emulator = Emulator::start();
    let npu = npu(V035, false);
    npu.set_allocator(Buffer::host).unwrap();
    assert_refused(npu.backend().allocate(16), &["allocator", "npu:0"]);
}

#[test]
fn cann_is_not_finalised_under_an_npu_in_use() {
    let _emulator = Emulator::start();
    let _buffer = npu(V035, false).backend().allocate(16).unwrap();
    assert_refused(Cann::finalize(), &["still in use"]);
}
