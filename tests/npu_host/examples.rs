use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::emulator::{self, ExitReports, Package};
use crate::program::{self, Finished, spawn};

/// Cargo builds the examples only when it is asked for all tests, so ask it here.
static EXECUTABLES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--offline", "--message-format=json", "--example", "npu_*"]);
    let (target, host) = (env!("ASCEND_SFA_TARGET"), env!("ASCEND_SFA_HOST"));
    let mut folder = Path::new(env!("CARGO_BIN_EXE_ascend-sfa")).ancestors().nth(2).unwrap();
    if target != host {
        cargo.args(["--target", target]);
        folder = folder.parent().unwrap();
    }
    cargo.arg("--target-dir").arg(folder);
    let messages = program::finish(cargo.current_dir(env!("CARGO_MANIFEST_DIR")), b"").success();
    let executable =
        |line| serde_json::from_str::<Value>(line).unwrap()["executable"].as_str().map(PathBuf::from);
    messages.lines().filter_map(executable).collect()
});

fn example(name: &str, package: Package, kernels: bool) -> Command {
    let mut command = spawn::command(EXECUTABLES.iter().find(|path| path.ends_with(name)).unwrap());
    emulator::install(&mut command, package, kernels).env("CANN_EMULATOR_MUST_FINALIZE", "1");
    command
}

fn finish(command: &mut Command) -> Finished {
    program::finish(ExitReports::new().watch(command), b"")
}

#[test]
fn one_device_needs_no_operator_package() {
    let printed = finish(&mut example("npu_one_device", Package::BuiltIn, false)).success();
    assert!(printed.contains("154 tokens match the reference on ascend: Ascend910B-emulator"), "{printed}");
}

#[test]
fn four_devices_share_one_process() {
    let printed = finish(&mut example("npu_four_devices", Package::V035, true)).success();
    assert!(printed.contains("154 tokens match") && printed.contains("rank 3 received"), "{printed}");
}

#[test]
fn an_example_notices_a_wrong_result() {
    let mut command = example("npu_four_devices", Package::V035, true);
    let finished = finish(command.env("CANN_EMULATOR_WRONG", "sfa_launch_merge_partials"));
    assert!(finished.status == 1 && finished.stderr.contains("where the reference has"), "{finished:?}");
}

#[test]
fn each_rank_runs_in_a_process_of_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let run_rank = |rank: usize| {
        let mut command = example("npu_processes", Package::V023, false);
        command.arg(folder.path()).env("TMPDIR", folder.path()).env_remove("LOCAL_RANK");
        let printed = finish(command.env("RANK", rank.to_string()).env("WORLD_SIZE", "4")).success();
        assert!(printed.starts_with(&format!("rank {rank} of 4 matches")), "{printed}");
    };
    std::thread::scope(|scope| (0..4).for_each(|rank| drop(scope.spawn(move || run_rank(rank)))));
    assert_eq!(folder.path().read_dir().unwrap().count(), 0, "every message was read");
}
