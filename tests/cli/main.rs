//! The program, run as a user runs it.

mod calibrate;
mod choose;
mod cost;
mod input;
mod limits;
mod model;
mod plan;
mod program;
mod run;
mod topology;

use serde_json::Value;

/// The objects of a file under `tests/data` that has one a line.
fn cases(file: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(format!("{}/tests/data/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
