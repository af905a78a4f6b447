//! Builds C and C++ programs against the public header and the shared library, and runs them.
#![cfg(feature = "capi")]

#[path = "../emulator/mod.rs"]
mod emulator;
#[path = "../common/spawn.rs"]
mod spawn;

use std::path::{Path, PathBuf};
use std::process::Command;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout
}

/// Compiles `source` into `folder`, which is also searched for includes.
fn build(source: &str, folder: &Path) -> PathBuf {
    // Cargo leaves the shared library beside the test programs.
    let libraries = std::env::current_exe().unwrap().with_file_name("");
    let (cpp, program) = (source.ends_with(".cpp"), folder.join("program"));
    let compiler = cc::Build::new()
        .cpp(cpp)
        .std(if cpp { "c++17" } else { "c11" })
        .warnings_into_errors(true)
        .opt_level(0)
        .debug(false)
        .target(env!("ASCEND_SFA_TARGET"))
        .host(env!("ASCEND_SFA_HOST"))
        .out_dir(folder)
        .cargo_metadata(false)
        .includes([Path::new("csrc"), folder])
        .define("VERSION", concat!('"', env!("CARGO_PKG_VERSION"), '"'))
        .get_compiler();
    let mut command = compiler.to_command();
    command.current_dir(ROOT).arg(source).arg("-o").arg(&program);
    succeed(command.arg(libraries.join("libascend_sfa.so")).args(["-pthread", "-lm", "-ldl"]));
    program
}

#[test]
fn the_example_matches_plain_attention() {
    let folder = tempfile::tempdir().unwrap();
    let report = succeed(&mut spawn::command(build("examples/c/step.c", folder.path())));
    // 21 prompt tokens in quarters of 6, 6, 6 and 3, then the decode on both ranks.
    assert!(report.contains("rank 0: 10 tokens") && report.contains("rank 1: 13 tokens"), "{report}");
}

#[test]
fn wrong_arguments_are_refused_by_name() {
    let header = std::fs::read_to_string(Path::new(ROOT).join("csrc/ascend_sfa.h")).unwrap();
    let declarations = header.lines().filter(|line| line.starts_with(char::is_alphabetic));
    let calls: Vec<_> = declarations
        .filter_map(|line| line.split_once('(')?.0.split_once("sfa_"))
        .map(|(result, name)| {
            format!("{}(sfa_{name})\n", if result.contains("Status") { "STATUS" } else { "OTHER" })
        })
        .collect();
    assert!(calls.len() > 40, "{calls:?}");
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("functions.inc"), calls.concat()).unwrap();
    succeed(&mut spawn::command(build("tests/capi/arguments.cpp", folder.path())));
}

#[test]
fn steps_match_the_formula_with_every_backend_and_communicator() {
    let folder = tempfile::tempdir().unwrap();
    let program = build("tests/capi/steps.cpp", folder.path());
    for words in [
        "cpu",
        "cpu callbacks split int8",
        "reference stages no-rope",
        "cpu callbacks tuned stages early",
        "cpu invariant disagree",
        "cpu pools",
        "cpu pools split int8 stages",
        "ascend pools no-rope",
        "ascend borrow",
        "ascend tuned stages early",
        "ascend split int8 no-rope stages",
    ] {
        let mut command = spawn::command(&program);
        command.env("ASCEND_HOME_PATH", emulator::home(emulator::Package::V035));
        command.env("ASCEND_SFA_KERNELS", emulator::kernels()).env_remove("ASCEND_CUSTOM_OPP_PATH");
        succeed(command.args(words.split(' ')));
    }
}
