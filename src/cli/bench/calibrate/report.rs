//! The fitted figures, and their error on the samples that the fit did not see.

use std::io::Write;
use std::path::Path;

use serde::Serialize;

use super::ranks::Measured;
use super::samples::{Operation, Role, Sample};
use crate::cli::output::Table;
use crate::cli::serve::write_setup;
use crate::error::Result;
use crate::plan::{Hardware, LayerConfig};
use crate::schedule::Setting;
use crate::topology::Axis;

#[derive(Serialize)]
pub(super) struct Report {
    backend: String,
    hardware: Hardware,
    errors: Vec<FitError>,
    points: Vec<Point>,
}

#[derive(Serialize)]
struct Point {
    #[serde(flatten)]
    sample: Sample,
    modelled_us: f64,
}

/// For one kind of operation. The errors are shares of the measured times.
#[derive(Serialize)]
struct FitError {
    op: &'static str,
    fitted: usize,
    checked: usize,
    median: f64,
    worst: f64,
}

impl Report {
    pub fn new(config: &LayerConfig, hardware: Hardware, measured: Measured) -> Result<Self> {
        // These are the planner's own prices, and making them checks the figures.
        let prices = Setting::new(&LayerConfig { hardware: Some(hardware), ..*config }, true)?.prices;
        let point = |sample: Sample| {
            let modelled_us = match sample.operation {
                Operation::Attend { tokens, heads, slots } => prices.attention(tokens, heads, slots),
                Operation::Select { pairs, keys } => prices.indexer(pairs as f64, keys as f64),
                Operation::Copy { bytes } => prices.other(bytes as f64),
                Operation::Collective { pattern, recv_bytes } => {
                    prices.collective(pattern, Axis::Stage, recv_bytes as f64)
                }
            };
            Point { sample, modelled_us }
        };
        let points: Vec<_> = measured.samples.into_iter().map(point).collect();
        let errors = points.chunk_by(|a, b| a.op() == b.op()).filter_map(FitError::of).collect();
        Ok(Self { backend: measured.backend, hardware, errors, points })
    }

    pub fn write(&self, config: &LayerConfig, path: &Path, out: &mut dyn Write) -> std::io::Result<()> {
        write_setup(config, &self.backend, out)?;
        writeln!(out, "\n{}\n", self.hardware.to_json())?;
        let percent = |share: f64| format!("{:.0}%", share * 100.0);
        let mut table = Table::new("<>");
        table.row(["operation", "points fitted", "points checked", "median error", "worst error"]);
        for FitError { op, fitted, checked, median, worst } in &self.errors {
            table.row([*op, &fitted.to_string(), &checked.to_string(), &percent(*median), &percent(*worst)]);
        }
        table.write(out)?;
        writeln!(out, "\nThe errors are those of the checked points, which the fit did not see.")?;
        if config.topology.stage_size() == 1 {
            writeln!(out, "One rank has no collectives to time, so their figures are not fitted. Add --tp.")?;
        }
        writeln!(out, "Wrote {}, for --hardware.", path.display())
    }
}

impl Point {
    fn op(&self) -> &'static str {
        self.sample.operation.into()
    }
}

impl FitError {
    fn of(points: &[Point]) -> Option<Self> {
        let checked = points.iter().filter(|point| point.sample.role == Role::Check);
        let mut errors: Vec<_> =
            checked.map(|point| (point.modelled_us / point.sample.measured_us - 1.0).abs()).collect();
        errors.sort_by(f64::total_cmp);
        let worst = *errors.last()?;
        let median = errors[(errors.len() - 1) / 2].midpoint(errors[errors.len() / 2]);
        Some(Self {
            op: points[0].op(),
            fitted: points.len() - errors.len(),
            checked: errors.len(),
            median,
            worst,
        })
    }
}
