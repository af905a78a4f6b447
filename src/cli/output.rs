//! Standard output, the log, and the formats that reports share.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::ops::Range;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use log::LevelFilter;
use serde::Serialize;

/// Standard output that drops what nobody reads any more, so `| head` does not change the exit status.
pub(super) struct Stdout;

impl Stdout {
    fn unless_closed<T>(result: io::Result<T>, dropped: T) -> io::Result<T> {
        match result {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(dropped),
            Err(error) => Err(io::Error::new(error.kind(), format!("cannot write standard output: {error}"))),
            written => written,
        }
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Self::unless_closed(io::stdout().write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Self::unless_closed(io::stdout().flush(), ())
    }
}

/// Sends the library's log to standard error: warnings, and one level more for each `-v`.
pub(super) fn start_log(verbose: u8) {
    let level = LevelFilter::iter().nth(LevelFilter::Warn as usize + usize::from(verbose));
    // A host program that calls us may have its own logger already.
    let _ = env_logger::Builder::new()
        .filter_level(level.unwrap_or(LevelFilter::Trace))
        .format(|line, record| {
            let level = record.level().as_str().to_lowercase().replace("warn", "warning");
            writeln!(line, "{level}: {}", record.args())
        })
        .try_init();
}

/// Writes `value` as one line of JSON.
pub(super) fn write_json(out: &mut dyn Write, value: &impl Serialize) -> anyhow::Result<()> {
    let mut line = BufWriter::with_capacity(1 << 16, out);
    serde_json::to_writer(&mut line, value)?;
    writeln!(line)?;
    Ok(line.flush()?)
}

/// `5`, `3-9`, or `none`.
pub(super) fn span(range: Range<usize>) -> String {
    match range.len() {
        0 => "none".to_owned(),
        1 => range.start.to_string(),
        _ => format!("{}-{}", range.start, range.end - 1),
    }
}

/// Numbers with their ascending runs folded: `0-3 8 10`.
pub(super) fn folded(values: &[usize]) -> String {
    let runs = values.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        short => short.iter().map(usize::to_string).collect::<Vec<_>>().join(" "),
    });
    runs.collect::<Vec<_>>().join(" ")
}

/// A bar on standard error, drawn only on a terminal and cleared when dropped.
pub(super) fn progress(work: &'static str, total: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% ({elapsed}, {eta} left)");
    let bar = ProgressBar::new(total as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(work)
        .with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(250));
    }
    bar
}

/// `value` to three digits, in the largest of `units` that it reaches. Each unit is 1000 of the one before.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= 1000.0;
        unit += 1;
    }
    let decimals = if unit == 0 { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$}{}", units[unit])
}

pub(super) fn bytes(count: u64) -> String {
    scaled(count as f64, &[" B", " kB", " MB", " GB", " TB", " PB"])
}

pub(super) fn count(count: u64) -> String {
    scaled(count as f64, &["", "k", "M", "G", "T", "P"])
}

pub(super) fn seconds(seconds: f64) -> String {
    scaled(seconds * 1e9, &[" ns", " us", " ms", " s"])
}

/// `1 step`, `2 steps`.
pub(super) fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Rows of cells in aligned columns.
pub(super) struct Table {
    /// For each column, `<` to align it left or `>` to align it right. The last one holds for any further columns.
    alignment: &'static str,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(alignment: &'static str) -> Self {
        Self { alignment, rows: Vec::new() }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = impl ToString>) {
        self.rows.push(cells.into_iter().map(|cell| cell.to_string()).collect());
    }

    /// Adds each rank's cells after its number. Neighbours that read the same share a row.
    pub fn rank_rows(&mut self, cells: impl Iterator<Item = Vec<String>>) {
        let mut first = 0;
        for same in cells.collect::<Vec<_>>().chunk_by(PartialEq::eq) {
            self.row([&span(first..first + same.len())].into_iter().chain(&same[0]));
            first += same.len();
        }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let columns = self.rows.iter().map(Vec::len).max().unwrap_or(0);
        let width = |column| {
            self.rows.iter().filter_map(|row| row.get(column)).map(|cell: &String| cell.chars().count()).max()
        };
        let widths: Vec<_> = (0..columns).filter_map(width).collect();
        for row in &self.rows {
            let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
                match self.alignment.chars().take(column + 1).last() {
                    Some('<') => format!("  {cell:<width$}"),
                    _ => format!("  {cell:>width$}"),
                }
            });
            writeln!(out, "{}", cells.collect::<String>().trim_end())?;
        }
        Ok(())
    }
}
