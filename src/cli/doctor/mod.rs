//! `doctor`: reports the CANN installation, then checks each device operation against the reference.

mod collectives;
mod compare;
mod glue;
mod keys;
mod movement;
mod pools;
mod report;
mod trial;

use std::io::Write;
use std::time::Duration;

use crate::backend::ascend::{Cann, Kernels, Location, Npu, Options};
use crate::error::{Result, ensure};
use report::Report;
use trial::Setup;

/// The most devices that the collectives are tried on, unless more are named.
const DEFAULT_DEVICES: u32 = 4;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The NPUs to use: operations run on the first, collectives on all [default: the first four]
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    devices: Vec<u32>,
    /// Run only the checks whose name contains TEXT
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// The longest wait for a device
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=86400))]
    timeout: u32,
}

/// One line of the report.
struct Check {
    name: String,
    /// The entries of [`ASSUMPTIONS`](crate::backend::ascend::ASSUMPTIONS) that it tests.
    tests: &'static [&'static str],
    /// Whether every layer needs it, so that an installation without it is broken.
    essential: bool,
    work: Work,
}

#[derive(Clone, Copy)]
enum Work {
    Operation(Setup),
    /// An operation that our device kernels perform.
    Kernel(Setup),
    /// The same on CANN's operators, whether or not the kernels are there.
    BuiltIn(Setup),
    Collective(collectives::Kind),
}

impl Check {
    fn new(name: impl Into<String>, tests: &'static [&'static str], work: Work) -> Self {
        Self { name: name.into(), tests, essential: false, work }
    }

    fn essential(self) -> Self {
        Self { essential: true, ..self }
    }
}

/// What a check that has run has found.
struct Finding {
    /// How close the result came, or what is wrong with it.
    eager: Result<String, String>,
    /// What went wrong when the same work was captured and replayed.
    in_graph: Option<String>,
}

struct Host {
    cann: Cann,
    without_kernels: Cann,
    devices: Vec<u32>,
    options: Options,
}

impl Host {
    /// An error of the kind `Unsupported` or `Unavailable` means that the check cannot run here.
    fn examine(&self, work: Work) -> Result<Finding> {
        // A stream for each check, because a device fault ends the one that it happens on.
        let open = |cann| Npu::open(cann, self.devices[0], self.options);
        match work {
            Work::Kernel(_) if !self.cann.has_kernels() => {
                Err(crate::Error::Unavailable("the device kernels are not loaded".into()))
            }
            Work::Operation(setup) | Work::Kernel(setup) => trial::examine(&open(&self.cann)?, setup),
            Work::BuiltIn(setup) => trial::examine(&open(&self.without_kernels)?, setup),
            Work::Collective(kind) => collectives::examine(&self.cann, &self.devices, self.options, kind),
        }
    }
}

fn default_devices(cann: &Cann) -> anyhow::Result<Vec<u32>> {
    let count = cann.device_count()?;
    anyhow::ensure!(count > 0, "CANN is installed but sees no NPU; check the driver with `npu-smi info`");
    Ok((0..count.min(DEFAULT_DEVICES)).collect())
}

fn check_devices(named: &[u32], count: u32) -> Result<()> {
    for (place, device) in named.iter().enumerate() {
        ensure!(*device < count, "--devices", "names NPU {device}, but CANN sees only {count}");
        ensure!(!named[..place].contains(device), "--devices", "names NPU {device} twice");
    }
    Ok(())
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    let checks: Vec<_> =
        [movement::checks(), keys::checks(), pools::checks(), glue::checks(), collectives::checks()]
            .into_iter()
            .flatten()
            .collect();
    let only = args.only.unwrap_or_default();
    if !checks.iter().any(|check| check.name.contains(&only)) {
        return Err(crate::Error::invalid("--only", format_args!("no check has `{only}` in its name")).into());
    }

    let cann = Cann::load(&Location::default())?;
    let without_kernels = Cann::load(&Location { kernels: Kernels::Off, ..Location::default() })?;
    if !args.devices.is_empty() {
        check_devices(&args.devices, cann.device_count()?)?;
    }
    let mut report = Report::start(out, &cann, &checks)?;
    let devices = if args.devices.is_empty() { default_devices(&cann)? } else { args.devices };
    report.start_operations(&devices)?;
    let options = Options { timeout: Duration::from_secs(args.timeout.into()), ..Options::default() };
    let host = Host { cann, without_kernels, devices, options };
    for check in &checks {
        match check.name.contains(&only) {
            true => report.add(check, host.examine(check.work))?,
            false => report.leave_out(check),
        }
    }
    report.finish()
}
