//! `plan --cost`, `demo` and `bench`.

use serde_json::{Value, json};

use crate::model::deepseek_config;
use crate::program::{run, run_with_input};

fn per_rank(list: &Value) -> impl Iterator<Item = f64> {
    list.as_array().unwrap().iter().map(|value| value.as_f64().unwrap())
}

fn busiest(list: &Value) -> f64 {
    per_rank(list).fold(0.0, f64::max)
}

fn cost(step: &str, options: &str) -> Value {
    run(&format!("plan tests/data/steps/{step}.json --cost --model deepseek-v3.2 --json {options}")).json()
}

#[test]
fn the_busiest_rank_receives_far_less_than_upstream() {
    // Upstream's bytes are those of its gather formula. The token split spends bytes to save time, so it is off.
    for (step, upstream_bytes, saving) in [("mixed", 4256e6, 30.0), ("extend64", 132e6, 6.0)] {
        let cost = cost(step, "--token-split off");
        approx::assert_relative_eq!(
            busiest(&cost["upstream"]["recv_bytes"]),
            upstream_bytes,
            max_relative = 0.01
        );
        assert!(busiest(&cost["recv_bytes"]) * saving <= upstream_bytes, "{step}: {}", cost["recv_bytes"]);
    }
}

#[test]
fn the_explained_operations_add_up_to_the_cost() {
    let cost = cost("mixed", "");
    let explained = run("plan tests/data/steps/mixed.json --explain --rank 3 --json").json();
    let rank = &explained["ranks"][0];
    let total = |field: &str| -> u64 {
        rank["ops"].as_array().unwrap().iter().filter_map(|op| op[field].as_u64()).sum()
    };
    assert_eq!(cost["recv_bytes"][3], total("recv_bytes"));
    assert_eq!(cost["scored_pairs"][3], total("pairs"));
    assert_eq!(cost["workspace_bytes"][3], rank["workspace_bytes"]);
    assert!(rank["workspace_bytes"].as_u64().unwrap() <= cost["workspace_bound"].as_u64().unwrap());
}

#[test]
fn each_pair_is_scored_once_and_evenly() {
    for step in ["prefill16k", "decode256"] {
        let batch = crate::cases(&format!("steps/{step}.json")).remove(0);
        let visible_pairs = |request: &Value| {
            let [cached, new] = ["num_computed", "num_scheduled"].map(|key| request[key].as_f64().unwrap());
            cached * new + new * (new + 1.0) / 2.0
        };
        let one_device: f64 = batch["requests"].as_array().unwrap().iter().map(visible_pairs).sum();
        for shards in [1, 2, 4, 0] {
            let pairs = &cost(step, &format!("--query-split on --indexer-shards {shards}"))["scored_pairs"];
            let share = per_rank(pairs).sum::<f64>() / one_device;
            assert!((0.9..=1.05).contains(&share), "{step}, {shards} shards: {share}");
        }
        let pairs = &cost(step, "")["scored_pairs"];
        assert!(busiest(pairs) <= 1.1 * one_device / per_rank(pairs).count() as f64, "{step}: {pairs}");
    }
}

/// Runs a command on a model small enough for an emulated CPU.
fn on_small_model(args: &str) -> Value {
    let small = json!({"num_attention_heads": 2, "kv_lora_rank": 16, "qk_rope_head_dim": 0, "index_n_heads": 2,
                       "index_head_dim": 16, "index_topk": 32});
    run_with_input(&format!("{args} --model - --json"), deepseek_config(small).to_string()).json()
}

#[test]
fn demo_serves_every_kind_of_step_and_checks_samples() {
    for options in ["", "--backend reference --dcp 2 --chunk 7 --spec 1 --dtype f32"] {
        let report = on_small_model(&format!("demo {options}"));
        assert_eq!(per_rank(&report["recv_bytes"]).count(), 4);
        assert!(
            ["prefill", "mixed", "decode"].iter().all(|kind| report["steps"][kind].as_u64() > Some(0)),
            "{report}"
        );
        assert_eq!(report["requests"][2]["check"]["same_topk"], 4);
    }
}

#[test]
fn bench_times_each_stage_over_the_filled_cache() {
    let report = on_small_model("bench --context 5000 --batch 3 --chunk 2 --repeats 1");
    assert_eq!(report["decode"]["scored_pairs"], json!([3 * 5001]));
    assert_eq!(report["prefill"]["scored_pairs"], json!([4999 + 5000]));
    let stages: Vec<_> =
        report["decode"]["stages"].as_array().unwrap().iter().map(|stage| &stage["name"]).collect();
    assert_eq!(json!(stages), json!(["load", "exchange", "write", "select", "remap", "attend", "merge"]));
}
