//! What the release stored and printed, against today's code. `scripts/test released` adds its callers.
#![cfg(feature = "cli")]

mod command_line;
mod pool;
#[path = "../cli/program.rs"]
mod program;
mod request;
mod run_file;

use std::path::Path;

/// A file of the repository.
fn read(path: &str) -> Vec<u8> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    std::fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// A file that the release wrote.
fn released(name: &str) -> Vec<u8> {
    read(&format!("tests/released/data/{name}"))
}
