use serde_json::{Value, json};

use crate::cases;
use crate::program::{command, run, run_with_input};

pub fn worked_example() -> Value {
    cases("plan.jsonl").swap_remove(0)["input"].take()
}

/// Blanks the two gather fields, which must have been filled in.
fn without_gather_fields(ours: &mut Value) {
    assert!(ours["kv_gather_block_ids"].take().is_array());
    for rank in ours["pcp_ranks"].as_array_mut().unwrap() {
        assert!(rank["kv_gather_block_table"].take().is_array());
    }
}

#[test]
fn json_equals_vllm_ascends_metadata() {
    let cases = cases("plan.jsonl");
    let inputs: String = cases.iter().map(|case| format!("{}\n", case["input"])).collect();
    let printed = run_with_input("plan - --json --routes gather", inputs).success();
    assert_eq!(printed, run("plan tests/data/plan.jsonl --json --routes gather").success());
    assert_eq!(printed.lines().count(), cases.len());
    for (line, mut case) in printed.lines().zip(cases) {
        let (mut ours, mut expected) = (serde_json::from_str(line).unwrap(), case["expected"].take());
        let fields = expected.as_object_mut().unwrap();
        fields.retain(|key, _| key != "builder" && key != "impl");
        if fields.remove("kv_gather_refused").unwrap() == true {
            without_gather_fields(&mut ours);
        }
        assert_eq!(ours, expected, "{}", case["name"]);
    }
}

#[test]
fn a_sharded_indexer_has_slots_for_each_rank() {
    let plan = run_with_input("plan - --json --indexer-shards 0", worked_example().to_string()).json();
    // With as many shards as DCP ranks, both caches have the same addresses.
    assert_eq!(plan["ranks"][1]["indexer_slot_mapping"], json!([29, -1, 20, -1, -1, -1, 21, 22, 23, -1]));
}

#[test]
fn the_drawing_shows_ranks_and_slots() {
    let drawing = run_with_input("plan -", worked_example().to_string()).success();
    let lines: Vec<_> =
        drawing.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    // The rows and slots are those of the case's `expected`.
    for line in [
        "0 0 4 1 0:5 1:3-4 1:9",
        "1 1 5 0 0:5 1:5-6 1:7-8",
        "5 all 7 1 29 all 61",
        "computed on PCP 0 ##....#",
        "stored on DCP 1 .####..",
        "5-6 1 5 1 21-22 all 45-46",
        "9 0 2 0 9 all 17",
    ] {
        assert!(lines.iter().any(|drawn| drawn == line), "{line:?} is not in\n{drawing}");
    }
}

#[test]
fn every_batch_can_be_drawn_and_a_large_one_fits_two_screens() {
    run("plan tests/data/plan.jsonl --all --indexer-shards 0").success();
    for step in ["decode256", "extend64", "mixed", "prefill16k"] {
        let drawing = run(&format!("plan tests/data/steps/{step}.json")).success();
        assert!(drawing.lines().count() < 80 && drawing.lines().all(|line| line.len() <= 110), "{drawing}");
    }
    let one = run("plan tests/data/steps/decode256.json --request 200").success();
    assert!(one.contains("request 200:") && !one.contains("request 0:"), "{one}");
    run("plan tests/data/steps/decode256.json --request 256").assert_refused(&["--request", "256"]);
}

#[test]
fn a_closed_pipe_is_not_an_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = command(["plan", "tests/data/plan.jsonl", "--json"]).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
}
