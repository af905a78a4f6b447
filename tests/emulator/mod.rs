//! Builds the CANN emulator and controls it. README.md describes its rules and settings.
#![allow(dead_code, unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use libloading::Library;

/// The operator package that is installed in a CANN home.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Package {
    /// vllm-ascend 0.35.0rc1.
    V035,
    /// vllm-ascend 0.23.0.
    V023,
    /// None: only CANN's own operators.
    BuiltIn,
    /// One whose attention operator has a known name and another signature.
    Unknown,
}

/// What the emulator counts. Launches and collectives count when queued or captured, not when replayed.
#[derive(Clone, Copy, Debug)]
pub enum Counter {
    Calls,
    Launches,
    Collectives,
    Uploads,
    Downloads,
    Syncs,
    /// Of device memory and of pinned memory.
    Allocations,
    DeviceAllocations,
    /// Calls of `aclrtMemsetAsync`, which are launches too.
    Memsets,
    /// Operators that run on the AI CPU, wholly or in part.
    AiCpu,
    Replays,
    ScoredPairs,
    RecvBytes,
}

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut build = cc::Build::new();
    build.cpp(true).cargo_metadata(false).opt_level(1);
    let compiler = build.target(env!("ASCEND_SFA_TARGET")).host(env!("ASCEND_SFA_HOST")).get_compiler();
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emulator/build"))
        .env("CXX", compiler.path())
        .output()
        .expect("tests/emulator/build starts");
    assert!(
        output.status.success(),
        "cannot build the emulator:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap().trim_end().into()
});

/// A CANN installation. All of them share one runtime, so a process may use several.
pub fn home(package: Package) -> PathBuf {
    FOLDER.join(match package {
        Package::V035 => "0.35.0rc1",
        Package::V023 => "0.23.0",
        Package::BuiltIn => "built-in",
        Package::Unknown => "unknown",
    })
}

/// The package's own folder, as `ASCEND_CUSTOM_OPP_PATH` would name it.
pub fn package(package: Package) -> Option<PathBuf> {
    (package != Package::BuiltIn).then(|| home(package).join("opp/vendors/custom_transformer"))
}

/// The stand-in for the library of our own kernels.
pub fn kernels() -> PathBuf {
    FOLDER.join("libascend_sfa_kernels.so")
}

/// The same, but one of its symbols is defined nowhere.
pub fn unresolved_kernels() -> PathBuf {
    FOLDER.join("libunresolved_kernels.so")
}

/// Makes a program find the emulator as it would find CANN, and nothing else that this machine may have.
pub fn install(command: &mut Command, package: Package, with_kernels: bool) -> &mut Command {
    let kernels = if with_kernels { kernels() } else { "off".into() };
    command.env("ASCEND_HOME_PATH", home(package)).env("ASCEND_SFA_KERNELS", kernels);
    command.env_remove("ASCEND_CUSTOM_OPP_PATH").env_remove("ASCEND_OPP_PATH")
}

/// Where programs leave what the emulator found in them. Dropping it fails the test if that is anything.
pub struct ExitReports(tempfile::TempDir);

impl ExitReports {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn watch<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("CANN_EMULATOR_REPORT", self.0.path().join("report"))
    }
}

impl Drop for ExitReports {
    fn drop(&mut self) {
        let report = std::fs::read_to_string(self.0.path().join("report"));
        expect_no_faults(&report.unwrap_or_else(|_| "nothing: no program has loaded it".into()));
    }
}

fn expect_no_faults(faults: &str) {
    if std::thread::panicking() {
        eprint!("{faults}");
    } else {
        assert!(faults.is_empty(), "the emulator found:\n{faults}");
    }
}

/// Sole use of this process's emulator. Dropping it fails the test if a rule was broken or anything leaked.
pub struct Emulator(MutexGuard<'static, ()>);

impl Emulator {
    /// Waits for other tests to finish with it, then resets it.
    pub fn start() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let emulator = Self(TURN.lock().unwrap_or_else(PoisonError::into_inner));
        function::<extern "C" fn()>("cann_emulator_reset")();
        emulator
    }

    pub fn set(&self, name: &str, value: &str) {
        let set = function::<extern "C" fn(*const c_char, *const c_char)>("cann_emulator_set");
        set(c_string(name).as_ptr(), c_string(value).as_ptr());
    }

    /// The total since the start, on one device or all.
    pub fn count(&self, counter: Counter, device: Option<u32>) -> u64 {
        let name = match counter {
            Counter::ScoredPairs => "scored_pairs".into(),
            Counter::RecvBytes => "recv_bytes".into(),
            Counter::DeviceAllocations => "device_allocations".into(),
            one_word => format!("{one_word:?}").to_lowercase(),
        };
        let count = function::<extern "C" fn(*const c_char, i32) -> u64>("cann_emulator_count");
        count(c_string(&name).as_ptr(), device.map_or(-1, |device| device as i32))
    }

    /// Every call since the start, with the device of its thread's context.
    pub fn calls(&self) -> Vec<(Option<u32>, String)> {
        let entry =
            |line: &str| line.split_once(' ').map(|(device, name)| (device.parse().ok(), name.into()));
        self.report("calls").lines().filter_map(entry).collect()
    }

    /// The sizes of a device's attention, indexer and HCCL calls as they were queued, and a line
    /// `scored pairs=N` for each indexer call that has run.
    pub fn trace(&self, device: u32) -> Vec<String> {
        let prefix = format!("{device} ");
        self.report("trace").lines().filter_map(|line| line.strip_prefix(&prefix)).map(Into::into).collect()
    }

    /// Fails one call, after `after` others, counting those of one device or all.
    pub fn fail_call(&self, after: u64, device: Option<u32>) {
        self.fail("any", after, device);
    }

    /// Fails one call of a function, after `after` others of it.
    pub fn fail_named(&self, name: &str, after: u64) {
        self.fail(name, after, None);
    }

    /// The function that has failed on demand, if it has come to that.
    pub fn failed(&self) -> Option<String> {
        Some(self.report("failed")).filter(|name| !name.is_empty())
    }

    /// The rules broken so far, which are thereby forgiven.
    pub fn take_violations(&self) -> String {
        self.report("violations")
    }

    /// What is live now, a line for each kind.
    pub fn leaks(&self) -> String {
        self.report("leaks")
    }

    fn fail(&self, name: &str, after: u64, device: Option<u32>) {
        self.set("fail_after", &after.to_string());
        self.set("fail_device", &device.map_or(String::new(), |device| device.to_string()));
        self.set("fail", name);
    }

    fn report(&self, topic: &str) -> String {
        let report = function::<extern "C" fn(*const c_char) -> *const c_char>("cann_emulator_report");
        // SAFETY: the text is terminated, and lasts until this thread's next report.
        unsafe { CStr::from_ptr(report(c_string(topic).as_ptr())) }.to_string_lossy().into_owned()
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        expect_no_faults(&(self.take_violations() + &self.leaks()));
    }
}

/// A function of one of the emulator's libraries. `F` must be its type.
pub fn function_of<F: Copy>(library: &Path, name: &str) -> F {
    // SAFETY: the libraries are linked to stay loaded, and callers give the type that the emulator defines.
    unsafe { *Library::new(library).unwrap().get::<F>(name.as_bytes()).unwrap() }
}

fn function<F: Copy>(name: &str) -> F {
    function_of(&FOLDER.join("lib64/libascendcl.so"), name)
}

fn c_string(text: &str) -> CString {
    CString::new(text).unwrap()
}
