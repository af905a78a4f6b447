//! The emulator is only worth having if it notices mistakes, so these tests make them.

mod emulator;

use ascend_sfa::backend::ascend::{Cann, Kernels, Location, Npu, Options};
use ascend_sfa::backend::{Attend, IndexKeys, MainKeys, Rows, Select};
use ascend_sfa::memory::{DType, Tensor};
use emulator::{Counter, Emulator, Package};

/// Calls a function whose arguments are all integers or pointers.
macro_rules! call {
    ($library:literal, $name:literal -> $result:ty $(, $argument:expr)*) => {{
        let path = emulator::home(Package::BuiltIn).join("lib64").join($library);
        let function: extern "C" fn($(call!(@word $argument)),*) -> $result =
            emulator::function_of(&path, $name);
        function($($argument as usize),*)
    }};
    (@word $argument:expr) => { usize };
    ($name:literal $(, $argument:expr)*) => { call!("libascendcl.so", $name -> i32 $(, $argument)*) };
}

/// Calls a function that creates a handle through its first argument.
macro_rules! create {
    ($name:literal $(, $argument:expr)*) => {{
        let mut handle = 0usize;
        assert_eq!(call!($name, &raw mut handle $(, $argument)*), 0);
        handle
    }};
}

const UPLOAD: i32 = 1;
const DOWNLOAD: i32 = 2;
const DEVICE_FAULT: i32 = 507015;

/// A context, a stream and 64 bytes of device memory.
struct Device {
    context: usize,
    stream: usize,
    memory: usize,
}

impl Device {
    fn open(id: i32) -> Self {
        call!("aclInit", 0);
        let context = create!("aclrtCreateContext", id);
        Self { context, stream: create!("aclrtCreateStream"), memory: create!("aclrtMalloc", 64, 0) }
    }

    fn fill(&self, address: usize, value: u8, bytes: usize) -> i32 {
        call!("aclrtMemsetAsync", address, bytes, value, bytes, self.stream)
    }

    fn synchronize(&self) -> i32 {
        call!("aclrtSynchronizeStreamWithTimeout", self.stream, 1000)
    }

    fn read(&self) -> [u8; 4] {
        let mut bytes = [0; 4];
        assert_eq!(call!("aclrtMemcpyAsync", &raw mut bytes, 4, self.memory, 4, DOWNLOAD, self.stream), 0);
        bytes
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        call!("aclrtSetCurrentContext", self.context);
        call!("aclrtDestroyStreamForce", self.stream);
        call!("aclrtFree", self.memory);
        call!("aclrtDestroyContext", self.context);
    }
}

#[track_caller]
fn assert_noticed(emulator: &Emulator, status: i32, words: &str) {
    let violations = emulator.take_violations();
    assert!(status != 0 && violations.contains(words), "status {status}, violations: {violations}");
}

#[test]
fn device_memory_starts_as_nan_and_is_not_mapped_on_the_host() {
    let _emulator = Emulator::start();
    let device = Device::open(0);
    assert!(f32::from_le_bytes(device.read()).is_nan());
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    for range in maps.lines().map(|line| line.split([' ', '-']).take(2)) {
        let range: Vec<_> = range.map(|bound| usize::from_str_radix(bound, 16).unwrap()).collect();
        assert!(!(range[0]..range[1]).contains(&device.memory));
    }
}

#[test]
fn freeing_memory_under_queued_work_is_a_device_fault() {
    let emulator = Emulator::start();
    let device = Device::open(0);
    let (pinned, other) = (create!("aclrtMallocHost", 4), Device::open(0));
    assert_eq!(call!("aclrtMemcpyAsync", other.memory, 4, pinned, 4, UPLOAD, other.stream), 0);
    call!("aclrtFreeHost", pinned);
    assert_noticed(&emulator, other.synchronize(), "pinned memory has been freed");
    drop(other);

    call!("aclrtSetCurrentContext", device.context);
    let memory = create!("aclrtMalloc", 8, 0);
    assert_eq!(device.fill(memory, 1, 8), 0);
    call!("aclrtFree", memory);
    assert_noticed(&emulator, device.synchronize(), "not in live device memory");
    assert_eq!(device.synchronize(), DEVICE_FAULT);
}

#[test]
fn bounds_alignment_and_contexts_are_checked() {
    let emulator = Emulator::start();
    let (first, second) = (Device::open(0), Device::open(1));
    assert_noticed(&emulator, second.fill(second.memory + 60, 0, 5), "from offset 60 of an allocation of 64");
    assert_noticed(&emulator, second.fill(first.memory, 0, 4), "on device 0, not 1");
    assert_noticed(&emulator, first.fill(first.memory, 0, 4), "another context");
    let elsewhere = std::thread::scope(|scope| scope.spawn(|| second.synchronize()).join().unwrap());
    assert_noticed(&emulator, elsewhere, "no context");

    let one = 1i64;
    let (size, data) = (&raw const one, second.memory + 4);
    let tensor = call!("libnnopbase.so", "aclCreateTensor" -> usize, size, 1, 3, size, 0, 2, size, 1, data);
    assert_noticed(&emulator, i32::from(tensor == 0), "not aligned to 32 bytes");
}

#[test]
fn a_graph_runs_only_when_replayed_and_forbids_waiting() {
    let emulator = Emulator::start();
    let (device, mut graph) = (Device::open(0), 0usize);
    device.fill(device.memory, 1, 4);
    call!("aclmdlRICaptureBegin", device.stream, 1);
    device.fill(device.memory, 2, 4);
    assert_eq!(call!("aclmdlRICaptureEnd", device.stream, &raw mut graph), 0);
    assert_eq!(device.read(), [1; 4]);
    call!("aclmdlRIExecuteAsync", graph, device.stream);
    assert_eq!(device.read(), [2; 4]);
    call!("aclmdlRIDestroy", graph);

    call!("aclmdlRICaptureBegin", device.stream, 1);
    assert_noticed(&emulator, device.synchronize(), "while a graph is being captured");
    assert_noticed(&emulator, call!("aclmdlRICaptureEnd", device.stream, &raw mut graph), "invalidated");
}

#[test]
fn calls_are_counted_and_fail_on_demand() {
    let emulator = Emulator::start();
    let device = Device::open(3);
    emulator.fail_call(1, Some(3));
    assert_eq!([0, 1, 2].map(|_| device.fill(device.memory, 0, 4) == 0), [true, false, true]);
    assert_eq!(emulator.failed().as_deref(), Some("aclrtMemsetAsync"));
    assert_eq!([3, 2].map(|id| emulator.count(Counter::Launches, Some(id))), [2, 0]);
    assert_eq!(emulator.calls().pop(), Some((Some(3), "aclrtMemsetAsync".into())));
}

#[test]
#[should_panic(expected = "leaked: 1 device allocation")]
fn a_leak_fails_the_test() {
    let _emulator = Emulator::start();
    let _device = Device::open(0);
    create!("aclrtMalloc", 8, 0);
}

#[test]
fn a_collective_waits_for_its_peers_and_compares_their_sizes() {
    let emulator = Emulator::start();
    let mut root = [0u8; 4108];
    let first = Device::open(0);
    call!("libhccl.so", "HcclGetRootInfo" -> i32, root.as_mut_ptr());
    let join = |rank: usize| {
        let mut comm = 0usize;
        call!("libhccl.so", "HcclCommInitRootInfo" -> i32, 2, root.as_ptr(), rank, &raw mut comm);
        comm
    };
    let (comm, (second, peer)) = std::thread::scope(|scope| {
        let other = scope.spawn(|| (Device::open(1), join(1)));
        (join(0), other.join().unwrap())
    });
    let gather = |device: &Device, comm: usize, value: u8, bytes: usize| {
        call!("aclrtSetCurrentContext", device.context);
        device.fill(device.memory + 32, value, bytes);
        let (send, recv) = (device.memory + 32, device.memory);
        call!("libhccl.so", "HcclAllGather" -> i32, send, recv, bytes, 0, comm, device.stream)
    };
    gather(&first, comm, 7, 2);
    assert_eq!(call!("aclrtSynchronizeStreamWithTimeout", first.stream, 20), 507046);
    gather(&second, peer, 9, 2);
    assert_eq!(second.read(), [7, 7, 9, 9]);

    gather(&first, comm, 7, 2);
    gather(&second, peer, 9, 3);
    assert_noticed(&emulator, second.synchronize(), "expects 3 bytes, but rank 0 sent 2");
    for comm in [comm, peer] {
        call!("libhccl.so", "HcclCommDestroy" -> i32, comm);
    }
}

const INT8: usize = 2;
const INT32: usize = 3;
const TILING_REFUSED: i32 = 561002;

/// Descriptors of a device's 64 bytes, and the calls of built-in operators on them.
struct Operands<'a> {
    device: &'a Device,
    tensors: Vec<usize>,
}

impl<'a> Operands<'a> {
    fn new(device: &'a Device, words: [i32; 16]) -> Self {
        assert_eq!(
            call!("aclrtMemcpyAsync", device.memory, 64, words.as_ptr(), 64, UPLOAD, device.stream),
            0
        );
        Self { device, tensors: Vec::new() }
    }

    /// A view from element `offset` on.
    fn tensor(&mut self, dtype: usize, offset: usize, shape: &[i64], strides: &[i64]) -> usize {
        let storage = [64i64];
        let tensor = call!(
            "libnnopbase.so", "aclCreateTensor" -> usize,
            shape.as_ptr(), shape.len(), dtype, strides.as_ptr(), offset, 2, storage.as_ptr(), 1, self.device.memory
        );
        self.tensors.push(tensor);
        tensor
    }

    /// Runs both phases, of which `plan` is the first. Gives the memory afterwards, or the status of a refusal.
    fn run(&self, name: &str, plan: impl FnOnce(*mut usize, *mut usize) -> i32) -> Result<[i32; 16], i32> {
        let mut bytes = 0;
        let mut executor = 0;
        match plan(&raw mut bytes, &raw mut executor) {
            0 => {}
            status => return Err(status),
        }
        let library = emulator::home(Package::BuiltIn).join("lib64/libopapi.so");
        let launch: extern "C" fn(usize, usize, usize, usize) -> i32 = emulator::function_of(&library, name);
        let Device { memory, stream, .. } = *self.device;
        let workspace = create!("aclrtMalloc", bytes + 1, 0);
        assert_eq!(launch(workspace, bytes, executor, stream), 0);
        let mut words = [0; 16];
        assert_eq!(call!("aclrtMemcpyAsync", &raw mut words, 64, memory, 64, DOWNLOAD, stream), 0);
        call!("aclrtFree", workspace);
        Ok(words)
    }
}

impl Drop for Operands<'_> {
    fn drop(&mut self) {
        for &tensor in &self.tensors {
            call!("libnnopbase.so", "aclDestroyTensor" -> i32, tensor);
        }
    }
}

#[test]
fn the_cache_write_ignores_row_strides_and_counts_skipped_rows() {
    let _emulator = Emulator::start();
    let device = Device::open(0);
    // A cache of two slots of one word, the slot list, and rows that have a word between them.
    let mut operands = Operands::new(&device, [0, 0, 0, 1, -1, 10, 99, 20, 99, 30, 0, 0, 0, 0, 0, 0]);
    let mut write = |count: i64| {
        let cache = operands.tensor(INT8, 0, &[1, 2, 1, 4], &[8, 4, 4, 1]);
        let slots = operands.tensor(INT32, 2, &[count], &[1]);
        let rows = operands.tensor(INT8, 20, &[count, 1, 4], &[8, 4, 1]);
        operands.run("aclnnScatterPaKvCache", |bytes, executor| {
            call!(
                "libopapi.so", "aclnnScatterPaKvCacheGetWorkspaceSize" -> i32,
                rows, cache, slots, rows, cache, 0, 0, 0, c"Norm".as_ptr(), c"None".as_ptr(), 0, 0, bytes, executor
            )
        })
    };
    assert_eq!(write(2).unwrap()[..2], [10, 99]);
    assert_eq!(write(3), Err(TILING_REFUSED));
}

#[test]
fn int32_goes_through_f32_with_a_factor_and_in_a_division() {
    let _emulator = Emulator::start();
    let device = Device::open(0);
    let mut operands = Operands::new(&device, [(1 << 26) + 3; 16]);
    let [input, out] = [0, 8].map(|offset| operands.tensor(INT32, offset, &[1], &[1]));
    let mut value = 2i32;
    let two = call!("libnnopbase.so", "aclCreateScalar" -> usize, &raw mut value, INT32);
    let sum = operands.run("aclnnAdd", |bytes, executor| {
        call!("libopapi.so", "aclnnAddGetWorkspaceSize" -> i32, input, input, two, out, bytes, executor)
    });
    let half = operands.run("aclnnFloorDivides", |bytes, executor| {
        call!("libopapi.so", "aclnnFloorDividesGetWorkspaceSize" -> i32, input, two, out, bytes, executor)
    });
    call!("libnnopbase.so", "aclDestroyScalar" -> i32, two);
    assert_eq!([sum.unwrap()[8], half.unwrap()[8]], [3 << 26, 1 << 25]);
}

#[test]
fn some_strided_outputs_fall_to_the_ai_cpu_or_are_refused() {
    let emulator = Emulator::start();
    let device = Device::open(0);
    let mut operands = Operands::new(&device, [0; 16]);
    let source = operands.tensor(INT8, 48, &[2, 2, 2], &[4, 2, 1]);
    // One level of gaps, a transposition, two levels, and one level with the axes out of order.
    for (strides, on_ai_cpu) in [([6, 3, 1], 0), ([2, 4, 1], 0), ([7, 3, 1], 1), ([3, 6, 1], 1)] {
        let target = operands.tensor(INT8, 0, &[2, 2, 2], &strides);
        let before = emulator.count(Counter::AiCpu, None);
        let copied = operands.run("aclnnInplaceCopy", |bytes, executor| {
            call!("libopapi.so", "aclnnInplaceCopyGetWorkspaceSize" -> i32, target, source, bytes, executor)
        });
        assert!(copied.is_ok());
        assert_eq!(emulator.count(Counter::AiCpu, None) - before, on_ai_cpu, "{strides:?}");
    }

    let target = operands.tensor(INT8, 0, &[2, 2, 2], &[6, 3, 1]);
    let index = operands.tensor(INT32, 8, &[2, 1], &[1, 1]);
    let scattered = operands.run("aclnnScatterNdUpdate", |bytes, executor| {
        call!("libopapi.so", "aclnnScatterNdUpdateGetWorkspaceSize" -> i32, target, index, source, bytes, executor)
    });
    assert_eq!(scattered, Err(TILING_REFUSED));
}

#[test]
fn the_operators_break_ties_their_own_way_and_lose_keys_after_a_hole() -> ascend_sfa::Result<()> {
    let _emulator = Emulator::start();
    let cann = Cann::load(&Location::new(emulator::home(Package::V035), Kernels::Off))?;
    let mut backend = Npu::open(&cann, 0, Options::default())?.backend();
    let [ones, numbers, result] = [(); 3].map(|()| backend.allocate(1 << 14).unwrap());
    backend.upload(ones.bytes(), Tensor::from_f32(DType::Bf16, &[1 << 13], &[1.0; 1 << 13])?.bytes())?;
    // A table, a query count, a key count, and then a selection with a hole at its start.
    let numbers = numbers.view(DType::I32, &[1, 11])?;
    backend.upload(numbers, bytemuck::cast_slice(&[0i32, 1, 16, -1, 1, 2, 3, 4, 5, 6, 7]))?;
    let number = |at: usize| numbers.narrow(1, at..at + 1);
    let rows = Rows::new(number(0)?, number(1)?.remove_axis(0)?, number(2)?.remove_axis(0)?);
    let all_ones = |shape: &[usize]| ones.view(DType::Bf16, shape);

    let (indices, mut selected) = (result.view(DType::I32, &[1, 2])?, [0i32; 2]);
    let (q, weights) = (all_ones(&[1, 1, 128])?, all_ones(&[1, 1])?);
    let cache = IndexKeys { keys: all_ones(&[1, 16, 128])?, scales: None };
    backend.select(&Select {
        q,
        weights,
        cache,
        rows,
        visible: None,
        indices,
        scores: None,
        planned_pairs: 0,
    })?;
    backend.download(bytemuck::cast_slice_mut(&mut selected), indices)?;
    assert_eq!(selected, [15, 14]);

    let (lse, mut got) = (result.view(DType::F32, &[1, 1, 1])?, [0f32]);
    backend.attend(&Attend {
        q_nope: all_ones(&[1, 1, 1, 512])?,
        q_rope: None,
        cache: MainKeys::Plain { latent: all_ones(&[1, 16, 512])?, rope: None },
        indices: numbers.narrow(1, 3..11)?,
        rows,
        causal: true,
        scale: 0.0,
        out: result.view(DType::Bf16, &[2, 1, 1, 512])?.narrow(0, 1..2)?,
        lse: Some(lse),
    })?;
    backend.download(bytemuck::cast_slice_mut(&mut got), lse)?;
    approx::assert_relative_eq!(got[0].exp(), 4.0, epsilon = 1e-5);
    Ok(())
}
