use serde_json::{Value, json};

use crate::cases;
use crate::program::run;

fn topology_of(case: &Value) -> String {
    let flags = case["input"].as_object().unwrap().iter().map(|(name, size)| format!(" --{name} {size}"));
    format!("topology --json{}", flags.collect::<String>())
}

#[test]
fn groups_equal_vllms() {
    let cases: Vec<_> = cases("topology.jsonl").into_iter().filter(|case| case["kind"] == "groups").collect();
    assert!(!cases.is_empty());
    for case in cases {
        let groups = run(&topology_of(&case)).json();
        for (axis, expected) in case["expected"].as_object().unwrap() {
            assert_eq!(&groups[axis], expected, "{axis} of {}", case["input"]);
        }
    }
}

#[test]
fn indexer_groups_are_listed() {
    let groups = run("topology --tp 8 --dcp 8 --indexer-shards 4 --json").json();
    assert_eq!(groups["indexer_shard"], json!([[0, 1, 2, 3], [4, 5, 6, 7]]));
    assert_eq!(groups["indexer_query_split"], json!([[0, 4], [1, 5], [2, 6], [3, 7]]));
    let drawing = run("topology --tp 8 --dcp 8 --indexer-shards 4").success();
    assert!(drawing.contains("{0-3} {4-7}") && drawing.contains("{0 4} {1 5}"), "{drawing}");
}

#[test]
fn a_refusal_names_the_rule_and_the_legal_values() {
    run("topology --tp 4 --pcp 2 --dcp 4").assert_refused(&["dcp", "TP x PCP", "1, 2, 8"]);
    run("topology --block-size 16 --interleave 3").assert_refused(&["interleave", "1, 2, 4, 8, 16"]);
    run("topology --tp 0").assert_refused(&["tp"]);
    run("topology --tp 4000 --pcp 4000").assert_refused(&["4096"]);
}
