//! What a user runs on an NPU host, run on the emulator: the program and the examples.

#[path = "../emulator/mod.rs"]
mod emulator;
#[path = "../cli/program.rs"]
mod program;

mod doctor;
mod examples;
mod run;

use emulator::{ExitReports, Package};
use program::Finished;

/// Runs the program with the emulator's settings, and fails if it broke a rule or leaked.
fn run(args: &[&str], package: Package, kernels: bool, settings: &[(&str, &str)]) -> Finished {
    let (mut command, reports) = (program::command(args), ExitReports::new());
    command.envs(settings.iter().map(|(name, value)| (format!("CANN_EMULATOR_{name}"), value)));
    program::finish(reports.watch(emulator::install(&mut command, package, kernels)), b"")
}
