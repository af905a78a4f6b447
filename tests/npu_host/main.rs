//! What a user runs on an NPU host, run on the emulator: the program and the examples.

#[path = "../emulator/mod.rs"]
mod emulator;
#[path = "../cli/program.rs"]
mod program;

mod doctor;
mod environment;
mod examples;
mod run;

use emulator::{ExitReports, Package};
use program::Finished;

/// Runs the program with the emulator's settings, and fails if it broke a rule, leaked, or left CANN
/// initialised.
fn run(args: &[&str], package: Package, kernels: bool, settings: &[(&str, &str)]) -> Finished {
    let (mut command, reports) = (program::command(args), ExitReports::new());
    command.env("CANN_EMULATOR_MUST_FINALIZE", "1");
    command.envs(settings.iter().map(|(name, value)| (format!("CANN_EMULATOR_{name}"), value)));
    program::finish(reports.watch(emulator::install(&mut command, package, kernels)), b"")
}
