//! The emulator's rules for two streams, broken through CANN's own calls, where the backend cannot break them.

use crate::emulator::{self, Counter, Emulator, Package};

/// Calls a function whose arguments are all integers or pointers.
macro_rules! call {
    ($library:literal: $name:literal $(, $argument:expr)*) => {{
        let path = emulator::home(Package::BuiltIn).join("lib64").join($library);
        let function: extern "C" fn($(call!(@word $argument)),*) -> i32 = emulator::function_of(&path, $name);
        function($($argument as usize),*)
    }};
    (@word $argument:expr) => { usize };
    ($name:literal $(, $argument:expr)*) => { call!("libascendcl.so": $name $(, $argument)*) };
}

/// Calls a function that creates a handle through its first argument.
macro_rules! create {
    ($name:literal $(, $argument:expr)*) => {{
        let mut handle = 0usize;
        assert_eq!(call!($name, &raw mut handle $(, $argument)*), 0);
        handle
    }};
}

const FOR_STREAMS: u32 = 1;
const FOR_HOST: u32 = 2;

/// A device with two streams, an event, 64 bytes, and a group of which it is the only member.
struct Device {
    emulator: Emulator,
    compute: usize,
    side: usize,
    event: usize,
    memory: usize,
    group: usize,
}

impl Device {
    fn open() -> Self {
        let emulator = Emulator::start();
        call!("aclInit", 0);
        create!("aclrtCreateContext", 0);
        let mut root = [0u8; 4108];
        let mut group = 0usize;
        call!("libhccl.so": "HcclGetRootInfo", root.as_mut_ptr());
        assert_eq!(call!("libhccl.so": "HcclCommInitRootInfo", 1, root.as_ptr(), 0, &raw mut group), 0);
        Self {
            emulator,
            compute: create!("aclrtCreateStream"),
            side: create!("aclrtCreateStream"),
            event: create!("aclrtCreateEventExWithFlag", FOR_STREAMS),
            memory: create!("aclrtMalloc", 64, 0),
            group,
        }
    }

    fn fill(&self, stream: usize, offset: usize) -> i32 {
        call!("aclrtMemsetAsync", self.memory + offset, 4, 7, 4, stream)
    }

    /// Moves the 4 bytes at `offset` to the next 4.
    fn gather(&self, stream: usize, offset: usize) -> i32 {
        let send = self.memory + offset;
        call!("libhccl.so": "HcclAllGather", send, send + 4, 4, 0, self.group, stream)
    }

    fn order(&self, first: usize, then: usize) {
        assert_eq!(call!("aclrtRecordEvent", self.event, first), 0);
        assert_eq!(call!("aclrtStreamWaitEvent", then, self.event), 0);
    }

    #[track_caller]
    fn assert_noticed(&self, status: i32, words: &str) {
        let violations = self.emulator.take_violations();
        assert!(status != 0 && violations.contains(words), "status {status}, violations: {violations}");
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        call!("libhccl.so": "HcclCommDestroy", self.group);
        call!("aclrtResetDevice", 0);
    }
}

#[test]
fn a_missing_event_is_caught_on_either_side_of_a_collective() {
    let device = Device::open();
    assert_eq!(device.fill(device.compute, 0), 0);
    device
        .assert_noticed(device.gather(device.side, 0), "reads the send buffer while aclrtMemsetAsync writes");
    device.order(device.compute, device.side);
    assert_eq!(device.gather(device.side, 0), 0);
    device.assert_noticed(
        device.fill(device.compute, 4),
        "while HcclAllGather writes it as the receive buffer",
    );
    device.order(device.side, device.compute);
    assert_eq!(device.fill(device.compute, 4), 0);
    assert_eq!(device.emulator.count(Counter::Memsets, Some(0)), 2);
}

#[test]
fn an_event_covers_only_the_work_before_its_record() {
    let device = Device::open();
    call!("aclrtRecordEvent", device.event, device.compute);
    device.fill(device.compute, 0);
    call!("aclrtStreamWaitEvent", device.side, device.event);
    call!("aclrtRecordEvent", device.event, device.compute);
    device.assert_noticed(device.gather(device.side, 0), "a race");
    // The host's own wait orders all that it queues later.
    call!("aclrtSynchronizeStreamWithTimeout", device.compute, 1000);
    assert_eq!(device.gather(device.side, 0), 0);
}

#[test]
fn freeing_a_buffer_that_travels_is_caught() {
    let device = Device::open();
    assert_eq!(device.gather(device.side, 0), 0);
    call!("aclrtSynchronizeStreamWithTimeout", device.compute, 1000);
    device.assert_noticed(call!("aclrtFree", device.memory), "may still travel");
}

#[test]
fn collectives_out_of_one_order_are_caught() {
    let device = Device::open();
    assert_eq!(device.gather(device.side, 0), 0);
    device.assert_noticed(device.gather(device.compute, 32), "collectives must keep one order");
}

#[test]
fn a_replay_is_checked_against_work_that_still_travels() {
    let device = Device::open();
    let mut graph = 0usize;
    call!("aclmdlRICaptureBegin", device.compute, 1);
    device.fill(device.compute, 0);
    assert_eq!(call!("aclmdlRICaptureEnd", device.compute, &raw mut graph), 0);
    assert_eq!(device.gather(device.side, 0), 0);
    device.assert_noticed(call!("aclmdlRIExecuteAsync", graph, device.compute), "a race");
}

#[test]
fn a_stream_can_wait_only_for_an_event_of_the_right_kind_and_capture() {
    let device = Device::open();
    let for_host = create!("aclrtCreateEventExWithFlag", FOR_HOST);
    device.assert_noticed(call!("aclrtStreamWaitEvent", device.side, for_host), "lacks ACL_EVENT_SYNC");
    call!("aclrtRecordEvent", device.event, device.side);
    call!("aclmdlRICaptureBegin", device.compute, 1);
    device.assert_noticed(call!("aclrtStreamWaitEvent", device.compute, device.event), "recorded outside it");
}
