//! The `ascend-sfa` program: one file a command, each a thin front over the library.
//!
//! A command has `Args` and `run(args, out)`. It writes results to `out`, and warnings through `log`. An error
//! whose chain holds a bad-input [`Error`] ends the program with status 2, any other with status 1.

mod bench;
mod build_kernels;
mod choose;
mod demo;
mod doctor;
mod json;
mod options;
mod output;
mod plan;
mod pool;
mod run;
mod serve;
mod topology;
mod usage;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{Parser, Subcommand};

use crate::Error;
use output::Stdout;

const DONE: u8 = 0;
const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;

/// Sparse flash attention with prefill and decode context parallelism, for Ascend NPUs.
#[derive(Parser)]
#[command(name = "ascend-sfa", bin_name = "ascend-sfa", version)]
#[command(after_help = "Exit status: 0 done, 1 a check or the run failed, 2 bad usage or input.")]
// So that `--tp -1` is a bad value of `--tp`, not an unknown option.
#[command(mut_subcommands = |command| command.allow_negative_numbers(true))]
struct Program {
    #[command(subcommand)]
    command: Command,
    /// Log more to standard error; repeat for more still
    #[arg(short, long, global = true, action = clap::ArgAction::Count, display_order = 900)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a synthetic trace at a real model's shapes, and check it against the reference
    Demo(demo::Args),
    /// Serve safetensors files as requests, and compare with the answers that they hold
    Run(run::Args),
    /// Time the layer's stages in a prefill and a decode step
    Bench(bench::Args),
    /// Recommend a layout for a model and a device count, and print its `vllm serve` line
    Choose(choose::Args),
    /// Draw which rank holds which tokens and slots of a batch, or print its metadata or cost
    Plan(plan::Args),
    /// Check parallel sizes and print their rank groups
    Topology(topology::Args),
    /// Print a prompt's KV pool keys, or find which shard breaks its prefix
    Pool(pool::Args),
    /// Report the CANN installation, and check each device operation against the reference
    Doctor(doctor::Args),
    /// Compile the device kernels with the installed CANN
    BuildKernels(build_kernels::Args),
}

impl Command {
    fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        match self {
            Self::Demo(args) => demo::run(args, out),
            Self::Run(args) => run::run(args, out),
            Self::Bench(args) => bench::run(args, out),
            Self::Choose(args) => choose::run(args, out),
            Self::Plan(args) => plan::run(args, out),
            Self::BuildKernels(args) => build_kernels::run(args, out),
            Self::Doctor(args) => doctor::run(args, out),
            Self::Pool(args) => pool::run(args, out),
            Self::Topology(args) => topology::run(args, out),
        }
    }
}

/// Runs the program and returns its exit status. `args` starts with the program's name.
pub fn main(args: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    let program = match Program::try_parse_from(args) {
        Ok(program) => program,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { BAD_INPUT } else { DONE };
        }
    };
    output::start_log(program.verbose);
    let outcome = Error::catch_panic(|| Ok(program.command.run(&mut Stdout)));
    let flushed = Stdout.flush();
    match outcome.unwrap_or_else(|panic| Err(panic.into())).and_then(|()| Ok(flushed?)) {
        Ok(()) => DONE,
        Err(error) => {
            // Not `eprintln!`, which panics when standard error is closed.
            let _ = writeln!(io::stderr(), "error: {error:#}");
            let bad_input = error.chain().filter_map(|cause| cause.downcast_ref()).any(Error::is_bad_input);
            if bad_input { BAD_INPUT } else { FAILED }
        }
    }
}
