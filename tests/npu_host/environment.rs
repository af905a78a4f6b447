//! The variables that CANN and HCCL read.

use std::os::unix::fs::symlink;

use crate::emulator::{self, Package};
use crate::program;

#[test]
fn an_installation_whose_operators_cannot_be_found_is_refused_before_any_runs() {
    // Unlike the emulator's own homes, and like a real one, it has a folder of operator code.
    let home = tempfile::tempdir().unwrap();
    let operators = home.path().join("opp");
    std::fs::create_dir_all(operators.join("built-in")).unwrap();
    symlink(emulator::home(Package::BuiltIn).join("lib64"), home.path().join("lib64")).unwrap();
    let mut doctor = program::command(["doctor", "--only", "gather rows"]);
    emulator::install(&mut doctor, Package::BuiltIn, false).env("ASCEND_HOME_PATH", home.path());

    let finished = program::finish(&mut doctor, b"");
    let remedy = format!("set ASCEND_OPP_PATH to {}", operators.display());
    assert!(finished.status == 1 && finished.stderr.contains(&remedy), "{finished:?}");
    assert!(!finished.stdout.contains("FAILED"), "{finished:?}");

    program::finish(doctor.env("ASCEND_OPP_PATH", &operators), b"").success();
}

#[test]
fn doctor_reports_the_mode_of_the_collectives() {
    let report = |mode: &str| {
        let mut doctor = program::command(["doctor", "--only", "HCCL all-gather"]);
        emulator::install(&mut doctor, Package::BuiltIn, false).env("HCCL_OP_EXPANSION_MODE", mode);
        program::finish(&mut doctor, b"").success()
    };
    assert!(report("").contains("HCCL_OP_EXPANSION_MODE is not set"));
    assert!(report("AIV").contains("HCCL_OP_EXPANSION_MODE=AIV: no two communicators may run at once"));
    assert!(report("HOST").contains("HCCL_OP_EXPANSION_MODE=HOST\n"));
}

#[test]
fn doctor_tries_the_calls_that_ranks_on_different_servers_make() {
    let args = ["doctor", "--only", "pair by pair"];
    crate::run(&args, Package::BuiltIn, false, &[]).success();
    let finished = crate::run(&args, Package::BuiltIn, false, &[("WRONG", "HcclBatchSendRecv")]);
    assert!(finished.status == 1 && finished.stdout.contains("has a wrong byte"), "{finished:?}");
}
