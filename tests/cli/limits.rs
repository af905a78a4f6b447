//! The stated limits lie above real use, and hold under a 4 GB memory cap.

use std::process::Command;

use serde_json::json;

use crate::program::{Finished, finish, run_with_input, spawn};

fn capped(args: &str, input: &str) -> Finished {
    // An emulator needs more address space than the cap for itself.
    if spawn::emulated() {
        return run_with_input(args, input);
    }
    let mut shell = Command::new("bash");
    shell.args(["-c", r#"ulimit -v 4194304 && exec "$@""#, "bash", env!("CARGO_BIN_EXE_ascend-sfa")]);
    finish(shell.args(args.split_whitespace()), input.as_bytes())
}

fn batch([tp, pcp, dcp]: [u64; 3], computed: u64, scheduled: u64, blocks: u64) -> String {
    let length = computed + scheduled;
    let ids: Vec<_> = (0..blocks).collect();
    let request =
        json!({"num_computed": computed, "num_scheduled": scheduled, "prompt_len": length, "block_ids": ids});
    let parallel = json!({"tp": tp, "pcp": pcp, "dcp": dcp, "block_size": 128});
    json!({"parallel": parallel, "max_model_len": length, "requests": [request]}).to_string()
}

#[test]
fn sixteen_million_positions_and_1024_ranks_are_accepted() {
    let last = (1 << 24) - 1;
    let plan = capped("plan - --json", &batch([1, 1, 1], last, 1, 1 << 17)).json();
    assert_eq!(plan["ranks"][0]["slot_mapping"], json!([last]));
    let wide = batch([64, 16, 1024], last - 63, 64, 128);
    assert_eq!(capped("plan - --json", &wide).json()["ranks"][1023]["dcp_rank"], 1023);
    assert!(capped("plan - --cost --json", &wide).json()["recv_bytes"][1023].as_u64() > Some(0));
}

#[test]
fn absurd_sizes_are_refused() {
    for mode in ["plan -", "plan - --json", "plan - --cost"] {
        capped(mode, &batch([1 << 40, 1, 1], 0, 1, 1)).assert_refused(&["tp"]);
        capped(mode, &batch([1, 1, 1], 0, 1 << 40, 1)).assert_refused(&["max_model_len"]);
        capped(mode, &batch([8, 8, 64], 0, 1 << 25, 4096)).assert_refused(&["num_scheduled"]);
    }
    for (args, option) in [
        ("demo --block-size 1000000000000", "block_size"),
        ("demo --spec 1000000000000", "--spec"),
        ("demo --threads 1000000000000", "threads"),
        ("bench --context 1000000m", "--context"),
        ("bench --batch 1000000000000", "--batch"),
        ("choose --devices 1000000000000 --context 4k", "--devices"),
        ("choose --devices 8 --context 64m --batch 65536", "--batch"),
    ] {
        capped(args, "").assert_refused(&[option]);
    }
}

#[test]
fn more_ranks_than_the_address_space_holds_are_an_error_not_an_abort() {
    let run = "run tests/data/attention/dsv32_small.safetensors --tp 8 --pcp 128 --dcp 1024 --block-size 1";
    if spawn::emulated() {
        return eprintln!("not run under an emulator, where the cap cannot be set");
    }
    let finished = capped(run, "");
    assert!(finished.status == 1 && finished.stderr.contains("1024 ranks in one process"), "{finished:?}");
}
