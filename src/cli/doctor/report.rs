//! The report, written a line at a time so that a hang or a crash shows where it happened.

use std::env::consts::{ARCH, OS};
use std::io::Write;

use super::{Check, Finding, Work};
use crate::backend::ascend::{ASSUMPTIONS, Cann};
use crate::cli::output::{Table, plural};
use crate::error::{Error, Result};

/// From best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    Passed,
    NotRun,
    Failed,
}

struct Entry<'a> {
    check: &'a Check,
    eager: Status,
    in_graph: Status,
}

impl Entry<'_> {
    /// What it says about an assumption, if it tests it.
    fn evidence(&self, assumption: &str) -> Option<Status> {
        match assumption {
            "graphs" => Some(self.in_graph),
            "device kernels" => matches!(self.check.work, Work::Kernel(_)).then_some(self.eager),
            _ => self.check.tests.contains(&assumption).then_some(self.eager),
        }
    }
}

pub(super) struct Report<'a> {
    out: &'a mut dyn Write,
    /// Repeated beside the verdicts, so that an emulator's cannot be taken for an NPU's.
    chip: String,
    runtime: String,
    name_width: usize,
    entries: Vec<Entry<'a>>,
}

impl<'a> Report<'a> {
    pub fn start(out: &'a mut dyn Write, cann: &Cann, checks: &[Check]) -> anyhow::Result<Self> {
        writeln!(out, "ascend-sfa {} on {ARCH} {OS}\n\nInstallation", env!("CARGO_PKG_VERSION"))?;
        let lines = cann.report();
        let mut table = Table::new("<");
        lines.iter().for_each(|(label, value)| table.row([label, value.as_str()]));
        table.write(out)?;
        let find = |wanted| lines.iter().find(|(label, _)| *label == wanted).map_or("?", |(_, value)| value);
        let [chip, runtime] = ["chip", "runtime"].map(|label| find(label).to_owned());
        let name_width = checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
        Ok(Self { out, chip, runtime, name_width, entries: Vec::new() })
    }

    pub fn start_operations(&mut self, devices: &[u32]) -> anyhow::Result<()> {
        Ok(writeln!(self.out, "\nOperations on NPUs {devices:?}, each run directly and then from a graph")?)
    }

    pub fn add(&mut self, check: &'a Check, finding: Result<Finding>) -> anyhow::Result<()> {
        let (eager, in_graph, detail) = match finding {
            Ok(Finding { eager: Ok(closeness), in_graph: None }) => {
                (Status::Passed, Status::Passed, closeness)
            }
            Ok(Finding { eager: Ok(_), in_graph: Some(fault) }) => {
                (Status::Passed, Status::Failed, format!("in a graph: {fault}"))
            }
            Ok(Finding { eager: Err(fault), .. }) => (Status::Failed, Status::NotRun, fault),
            Err(error @ (Error::Unsupported { .. } | Error::Unavailable(_))) if !check.essential => {
                (Status::NotRun, Status::NotRun, error.to_string())
            }
            Err(error) => (Status::Failed, Status::NotRun, error.to_string()),
        };
        let word = ["ok", "not run", "FAILED"][eager.max(in_graph) as usize];
        let detail = detail.split_whitespace().collect::<Vec<_>>().join(" ");
        writeln!(self.out, "  {word:<8} {:<width$}  {detail}", check.name, width = self.name_width)?;
        self.entries.push(Entry { check, eager, in_graph });
        Ok(self.out.flush()?)
    }

    pub fn leave_out(&mut self, check: &'a Check) {
        self.entries.push(Entry { check, eager: Status::NotRun, in_graph: Status::NotRun });
    }

    pub fn finish(self) -> anyhow::Result<()> {
        writeln!(
            self.out,
            "\nAssumptions, with the checks that pass of those that test them, on {}",
            self.chip
        )?;
        let mut table = Table::new("<");
        for (name, sentence) in ASSUMPTIONS {
            let evidence = self.entries.iter().filter_map(|entry| entry.evidence(name));
            let [passed, not_run, failed] = tally(evidence);
            let (word, counted) = match (passed, failed) {
                (0, 0) => ("untested", "-".to_owned()),
                (_, 0) => ("held", format!("{passed}/{}", passed + not_run)),
                _ => ("FAILED", format!("{passed}/{}", passed + not_run + failed)),
            };
            table.row([word, &counted, &format!("{name}: {sentence}")]);
        }
        table.write(self.out)?;

        let [passed, not_run, failed] =
            tally(self.entries.iter().map(|entry| entry.eager.max(entry.in_graph)));
        let chip = &self.chip;
        let runtime = &self.runtime;
        writeln!(
            self.out,
            "\n{passed} passed, {failed} failed, {not_run} not run, on {chip} through {runtime}"
        )?;
        if self.entries.iter().any(|entry| entry.evidence("device kernels") == Some(Status::Failed)) {
            writeln!(
                self.out,
                "ASCEND_SFA_KERNELS=off replaces the device kernels with built-in operators."
            )?;
        }
        anyhow::ensure!(
            failed == 0,
            "{} failed; a bug report needs all of the above",
            plural(failed, "check")
        );
        anyhow::ensure!(passed > 0, "no check could run");
        Ok(())
    }
}

/// How many there are of each status.
fn tally(statuses: impl Iterator<Item = Status>) -> [usize; 3] {
    let mut counts = [0; 3];
    statuses.for_each(|status| counts[status as usize] += 1);
    counts
}
