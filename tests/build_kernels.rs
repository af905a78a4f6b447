//! `ascend-sfa build-kernels`, with a stand-in for CANN's compiler.
#![cfg(feature = "cli")]

#[path = "cli/program.rs"]
mod program;

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

struct Host(TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::Builder::new().prefix("with space, and comma").tempdir().unwrap());
        fs::create_dir_all(host.path("cann/tools/ccec_compiler/bin")).unwrap();
        let compiler = host.path("cann/tools/ccec_compiler/bin/bisheng");
        std::os::unix::fs::symlink(Path::new(ROOT).join("tests/simulator/bisheng"), compiler).unwrap();
        fs::create_dir_all(host.path("cann/include/pto")).unwrap();
        fs::write(host.path("cann/include/pto/pto-inst.hpp"), "").unwrap();
        host
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    fn build(&self, args: &[&str], variables: &[(&str, &Path)]) -> program::Finished {
        let mut command = program::command(["build-kernels"].iter().chain(args));
        command.current_dir(self.0.path()).env_remove("ASCEND_SFA_PTO_INCLUDE");
        command.env("ASCEND_HOME_PATH", "cann").env("XDG_CACHE_HOME", self.path("cache"));
        program::finish(command.envs(variables.iter().copied()), b"")
    }
}

#[track_caller]
fn assert_failed(finished: program::Finished, words: &[&str]) {
    assert_eq!((finished.status, &*finished.stdout), (1, ""), "{}", finished.stderr);
    assert!(words.iter().all(|word| finished.stderr.contains(word)), "{}", finished.stderr);
}

#[test]
fn compiles_every_source_into_the_users_cache() {
    let host = Host::new();
    let library = host.path(concat!("cache/ascend-sfa/kernels/", env!("CARGO_PKG_VERSION")));
    let library = library.join("libascend_sfa_kernels.so");
    assert_eq!(Path::new(host.build(&[], &[]).success().trim_end()), library);

    let built = fs::read_to_string(library).unwrap();
    let libraries = host.path("cann/lib64").display().to_string();
    for argument in ["-xcce", "--cce-aicore-arch=dav-c220-vec", "-DMEMORY_BASE", "-lruntime", &libraries] {
        assert!(built.lines().any(|line| line == argument), "{argument} was not passed");
    }
    for folder in ["include", "pkg_inc", "pkg_inc/profiling", "pkg_inc/runtime", "pkg_inc/runtime/runtime"] {
        let path = host.path("cann").join(folder);
        assert!(built.contains(&format!("-I\n{}\n", path.display())), "{folder} is not searched");
    }
    for source in fs::read_dir(Path::new(ROOT).join("kernels")).unwrap() {
        let path = source.unwrap().path();
        assert!(built.contains(&fs::read_to_string(&path).unwrap()), "{path:?} is not embedded");
    }
}

#[test]
fn a_failed_build_shows_the_compilers_message_and_keeps_the_old_library() {
    let host = Host::new();
    host.build(&["--out", "lib/k.so"], &[]).success();
    fs::write(host.path("lib/k.so"), "old").unwrap();
    let finished = host.build(&["--out", "lib/k.so"], &[("STAND_IN_ERROR", Path::new("no such intrinsic"))]);
    assert_failed(finished, &["bisheng failed", "no such intrinsic", "built-in operators"]);
    assert_eq!(fs::read_to_string(host.path("lib/k.so")).unwrap(), "old");
    assert_eq!(fs::read_dir(host.path("lib")).unwrap().count(), 1);
    host.build(&["--out", "lib"], &[]).assert_refused(&["--out", "directory"]);
}

#[test]
fn what_is_missing_is_named_with_its_remedy() {
    let host = Host::new();
    let elsewhere = host.path("elsewhere");
    assert_failed(host.build(&[], &[("ASCEND_HOME_PATH", &elsewhere)]), &["no bisheng", "ASCEND_HOME_PATH"]);

    fs::rename(host.path("cann/include"), &elsewhere).unwrap();
    assert_failed(host.build(&[], &[]), &["pto-inst.hpp", "ASCEND_SFA_PTO_INCLUDE"]);
    host.build(&["--out", "k.so"], &[("ASCEND_SFA_PTO_INCLUDE", &elsewhere)]).success();
    let built = fs::read_to_string(host.path("k.so")).unwrap();
    assert_eq!(built.lines().skip_while(|&line| line != "-I").nth(1), elsewhere.to_str());
}
