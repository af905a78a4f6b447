//! The file that the release's `run --out-dir` wrote.

use std::path::Path;

use safetensors::SafeTensors;
use serde_json::Value;

use crate::program::run;
use crate::request::Request;

const TOKENS: usize = 56;

/// Saves the release's inputs in `folder`, with the tensors and the metadata of its output file.
fn with_released_answers(folder: &Path) -> String {
    let request = Request::new("dsv32_small", TOKENS);
    let answers = crate::released("run.safetensors");
    let mut tensors = SafeTensors::deserialize(&answers).unwrap().tensors();
    tensors.extend(Request::INPUTS.map(|name| (name.to_owned(), request.view(name))));
    let metadata = SafeTensors::read_metadata(&answers).unwrap().1.metadata().clone();
    let path = folder.join("request");
    safetensors::serialize_to_file(tensors, metadata, &path).unwrap();
    path.display().to_string()
}

fn header(file: &[u8]) -> Value {
    let (length, rest) = file.split_first_chunk().unwrap();
    serde_json::from_slice(&rest[..u64::from_le_bytes(*length) as usize]).unwrap()
}

#[test]
fn released_answers_pass_and_are_written_in_the_same_layout() {
    let folder = tempfile::tempdir().unwrap();
    let request = with_released_answers(folder.path());
    let outputs = folder.path().join("outputs");
    let report = run(&format!("run {request} --tp 2 --dcp 2 --json --out-dir {}", outputs.display())).json();
    let check = &report["requests"][0]["check"];
    assert_eq!(check["same_topk"], TOKENS);
    assert!(check["max_error"].as_f64().unwrap() <= 0.015, "{check}");

    let written = std::fs::read(outputs.join("request")).unwrap();
    assert_eq!(header(&written), header(&crate::released("run.safetensors")));
}
