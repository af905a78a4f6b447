//! Builds portable.cpp against the public header and the shared library, and runs it.
#![cfg(feature = "capi")]

use crate::program::spawn;
use crate::server::Server;

fn run(arguments: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("portable");
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").warnings_into_errors(true).opt_level(0).debug(false).cargo_metadata(false);
    build.target(env!("ASCEND_SFA_TARGET")).host(env!("ASCEND_SFA_HOST")).out_dir(folder.path());
    let mut compile = build.get_compiler().to_command();
    compile.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-Icsrc", "-pthread", "tests/pool/portable.cpp"]);
    // Cargo leaves the shared library beside the test programs.
    compile.arg(std::env::current_exe().unwrap().with_file_name("libascend_sfa.so")).arg("-o").arg(&program);
    for command in [&mut compile, spawn::command(&program).args(arguments)] {
        let output = command.output().unwrap();
        assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn pages_move_between_layouts() {
    run(&[]);
}

#[test]
#[ignore = "needs Mooncake: scripts/test pool"]
fn pages_move_between_layouts_through_mooncake() {
    let server = Server::start(16, &[]);
    run(&[&server.address]);
}
