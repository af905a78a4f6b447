//! Starts programs built for the target, which in a cross-test may need an emulator.

// Each test crate uses its own part of this file.
#![allow(dead_code)]

use std::ffi::OsStr;
use std::process::Command;

/// The emulator's command line, as words. Cargo applies its own runner to test binaries only.
const RUNNER: &str = "ASCEND_SFA_TEST_RUNNER";

/// Like `Command::new`, through the emulator if there is one.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let runner = std::env::var(RUNNER).unwrap_or_default();
    let mut words = runner.split_whitespace();
    let Some(emulator) = words.next() else { return Command::new(program) };
    let mut command = Command::new(emulator);
    command.args(words).arg(program);
    command
}

/// Whether the CPU is emulated, and so tens of times slower.
pub fn emulated() -> bool {
    std::env::var_os(RUNNER).is_some()
}
