//! `bench --calibrate`: times single operations, and fits the figures of the time model to them.

mod compute;
mod file;
mod fit;
mod ranks;
mod report;
mod samples;

use std::io::Write;
use std::path::Path;

use super::Args;
use crate::cli::options::{self, LayerSizes};
use crate::cli::output::write_json;
use crate::plan::{Hardware, LayerConfig, Limits, Routing};
use file::HardwareFile;
use report::Report;

pub(super) fn run(args: &Args, path: &Path, out: &mut dyn Write) -> anyhow::Result<()> {
    let shape = options::model(&args.model)?.shape;
    let limits = Limits::new(compute::MOST_TOKENS, 1, compute::MOST_KEYS);
    // The operators cost the same for a key, whatever it stands for.
    let config = args.layer.config(args.topology.topology()?, LayerSizes { shape, index_pool: 1 }, limits)?;
    // The planning figures would hide the fitted ones when the fit is judged.
    let config = LayerConfig { routing: Routing::default(), workspace_bytes: None, ..config };
    let file = HardwareFile::prepare(path, &args.model)?;

    let measured = ranks::measure(&args.backend, &config, args.repeats)?;
    let prior = config.hardware.or(measured.chip).unwrap_or(Hardware::A3);
    let hardware = fit::hardware(&measured.samples, shape.index_heads, prior);
    let report = Report::new(&config, hardware, measured)?;
    file.write(&hardware)?;
    if args.json { write_json(out, &report) } else { Ok(report.write(&config, path, out)?) }
}
