//! Starts the built program. Other test targets include this file with `#[path = "cli/program.rs"]`.
#![allow(dead_code)] // Each target uses its own part.

#[path = "../common/spawn.rs"]
pub mod spawn;

use std::ffi::OsStr;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

/// The program with these arguments, to be run from the repository's root.
pub fn command(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = spawn::command(env!("CARGO_BIN_EXE_ascend-sfa"));
    command.args(args).current_dir(env!("CARGO_MANIFEST_DIR"));
    command
}

/// Runs the program with arguments split at spaces.
pub fn run(args: &str) -> Finished {
    run_with_input(args, "")
}

/// The same, with bytes on standard input.
pub fn run_with_input(args: &str, input: impl AsRef<[u8]>) -> Finished {
    finish(&mut command(args.split_whitespace()), input.as_ref())
}

/// Runs a prepared command to its end. A panic or a signal fails the test.
pub fn finish(command: &mut Command, input: &[u8]) -> Finished {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        // The program may refuse its input before it has read all of it.
        scope.spawn(move || stdin.write_all(input).is_ok());
        child.wait_with_output().unwrap()
    });
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!stderr.contains("panicked"), "{command:?}: {stderr}");
    let status = output.status.code().unwrap_or_else(|| panic!("{command:?}: {}: {stderr}", output.status));
    Finished { status, stdout, stderr }
}

#[derive(Debug)]
pub struct Finished {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Standard output of a run that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.status, 0, "{}\n{}", self.stdout, self.stderr);
        self.stdout
    }

    /// The one JSON object of a run that must have succeeded.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.success()).unwrap()
    }

    /// Asserts exit status 2, no result, and a message with each of `words`.
    #[track_caller]
    pub fn assert_refused(&self, words: &[&str]) {
        assert_eq!((self.status, &*self.stdout), (2, ""), "{}", self.stderr);
        for word in words {
            assert!(self.stderr.contains(word), "{word:?} is not in: {}", self.stderr);
        }
    }
}
