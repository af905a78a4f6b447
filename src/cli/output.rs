//! Standard output, the log, and the formats that reports share.

use std::io::{self, BufWriter, ErrorKind, Write};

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

/// Numbers with their ascending runs folded: `0-3 8 10`.
pub(super) fn folded(values: &[usize]) -> String {
    let runs = values.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        short => short.iter().map(usize::to_string).collect::<Vec<_>>().join(" "),
    });
    runs.collect::<Vec<_>>().join(" ")
}
