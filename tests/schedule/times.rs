//! `plan --explain`, priced here with the published formulas and not by the crate's own model.

use serde_json::Value;

use crate::program::{run, run_with_input};

const UPSTREAM: &str = "--routes gather --query-split off";

/// Each step with its model, and the least gain over vllm-ascend's way on the step's own topology.
const STEPS: [(&str, &str, f64); 6] = [
    ("prefill16k", "deepseek-v3.2", 3.0),
    ("prefill16k-tp16", "deepseek-v3.2", 11.0),
    ("prompt8k-tp16", "glm-5.2", 6.0),
    ("decode256", "deepseek-v3.2", 2.0),
    ("verify64-tp16", "glm-5.2", 4.0),
    ("verify1-tp16", "glm-5.2", 0.95),
];

fn batch(step: &str) -> Value {
    let path = format!("{}/tests/data/steps/{step}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn explain(step: &str, model: &str, options: &str) -> Vec<Vec<Value>> {
    explain_batch(&batch(step), model, options)
}

/// Each rank's operations.
fn explain_batch(batch: &Value, model: &str, options: &str) -> Vec<Vec<Value>> {
    let arguments = format!("plan - --explain --json --model {model} {options}");
    let report = run_with_input(&arguments, batch.to_string()).json();
    report["ranks"].as_array().unwrap().iter().map(|rank| rank["ops"].as_array().unwrap().clone()).collect()
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

/// Interpolates the published table. An uneven collective takes the slower of the two patterns.
fn collective_us(published: &Value, op: &Value) -> f64 {
    let ranks = op["ranks"].as_f64().unwrap();
    let share = op["recv_bytes"].as_f64().unwrap() / (ranks - 1.0);
    let time = |what: &str, input: f64| {
        let mut rows = published.as_array().unwrap().iter().filter(|row| row["what"] == what);
        let row = rows.find(|row| row["shape"]["ranks"].as_f64().unwrap() >= ranks).unwrap();
        let points: Vec<_> =
            numbers(&row["shape"]["input_bytes_per_rank"]).into_iter().zip(numbers(&row["figure"])).collect();
        match points.windows(2).find(|pair| input <= pair[1].0) {
            Some(&[(x0, y0), (x1, y1)]) => y0 + (y1 - y0) * (input - x0).max(0.0) / (x1 - x0),
            _ => points[11].1 * input / points[11].0,
        }
    };
    let gather = time("all_gather", share);
    let all_to_all = time("all_to_all", share * ranks);
    match op["pattern"].as_str().unwrap() {
        "all_gather" => gather,
        "all_to_all" => all_to_all,
        _ => gather.max(all_to_all),
    }
}

/// The slowest rank, with one stream computing and one carrying. The exchange and the write are left out.
/// vllm-ascend's gathers and glue are free.
fn layer_us(ranks: &[Vec<Value>], is_upstream: bool) -> f64 {
    let published = serde_json::from_str(include_str!("../data/device-times.json")).unwrap();
    let rank_us = |ops: &Vec<Value>| {
        let mut computed = 0.0f64;
        let mut carried = 0.0f64;
        let mut ends = std::collections::HashMap::new();
        for op in ops.iter().filter(|op| op["stage"] != "exchange" && op["stage"] != "write") {
            let field = |name: &str| op[name].as_f64().unwrap();
            match op["op"].as_str().unwrap() {
                "select" => computed += 22.0 + 134e-6 * field("pairs") * field("heads") / 64.0,
                "attend" if op["overflow"] == true => computed += 26.0,
                "attend" => {
                    computed += 26.0
                        + (field("tokens") / 24.0).ceil() * (56.8 + 0.192 * field("heads")) * field("slots")
                            / 2048.0;
                }
                "start" => {
                    let is_free = is_upstream && op["stage"] != "merge";
                    carried =
                        carried.max(computed) + if is_free { 0.0 } else { collective_us(&published, op) };
                    ends.insert(op["id"].as_u64(), carried);
                }
                "wait" => computed = computed.max(ends[&op["id"].as_u64()]),
                _ if is_upstream => {}
                _ => computed += 2.5 + 2.0 * field("bytes") / 1.2e6,
            }
        }
        computed
    };
    ranks.iter().map(rank_us).fold(0.0, f64::max)
}

/// The order when the stages are called one by one, as in the plugin: the top-k is whole before any attention.
fn staged(mut ranks: Vec<Vec<Value>>) -> Vec<Vec<Value>> {
    for ops in &mut ranks {
        let first_attend = ops.iter().position(|op| op["op"] == "attend").unwrap_or(ops.len());
        ops[first_attend..].sort_by_key(|op| op["stage"] != "select");
    }
    ranks
}

#[test]
fn the_default_plan_beats_vllm_ascends_way_at_the_published_prices() {
    for (step, model, least) in STEPS {
        let upstream = layer_us(&explain(step, model, UPSTREAM), true);
        let ops = explain(step, model, "");
        for (calls, ours) in [("forward", layer_us(&ops, false)), ("stages", layer_us(&staged(ops), false))] {
            println!("{step} by {calls}: {ours:.0} us against {upstream:.0} us, {:.2}x", upstream / ours);
            assert!(upstream / ours >= least, "{step} by {calls}: {ours} us against {upstream} us");
        }
    }
}

/// The same devices and DCP, divided in every way between TP and PCP.
fn layouts(step: &str) -> impl Iterator<Item = Value> {
    let batch = batch(step);
    let devices = ["tp", "pcp"].map(|size| batch["parallel"][size].as_u64().unwrap()).iter().product::<u64>();
    (1..=devices).filter(move |tp| devices % tp == 0).map(move |tp| {
        let mut batch = batch.clone();
        batch["parallel"]["tp"] = tp.into();
        batch["parallel"]["pcp"] = (devices / tp).into();
        batch
    })
}

#[test]
fn the_default_plan_loses_on_no_layout_of_the_same_devices() {
    for (step, model, _) in STEPS {
        for batch in layouts(step) {
            let ours = layer_us(&staged(explain_batch(&batch, model, "")), false);
            let upstream = layer_us(&explain_batch(&batch, model, UPSTREAM), true);
            let layout = format!("{step} on TP{}/PCP{}", batch["parallel"]["tp"], batch["parallel"]["pcp"]);
            println!("{layout}: {ours:.0} us against {upstream:.0} us, {:.2}x", upstream / ours);
            assert!(upstream / ours >= 0.9, "{layout}: {ours} us against {upstream} us");
        }
    }
}

#[test]
fn the_history_and_the_queries_travel_behind_the_indexer() {
    for ops in explain("prefill16k-tp16", "deepseek-v3.2", "") {
        let last_select = ops.iter().rposition(|op| op["op"] == "select").unwrap();
        let first_select = ops.iter().position(|op| op["op"] == "select").unwrap();
        assert_eq!(ops.iter().filter(|op| op["name"] == "KV history").count(), 1);
        for name in ["KV history", "queries"] {
            let start = ops.iter().position(|op| op["name"] == name).unwrap();
            let wait = ops.iter().position(|op| op["op"] == "wait" && op["id"] == ops[start]["id"]).unwrap();
            assert!(start < first_select && last_select < wait, "{name}");
        }
    }
}

#[test]
fn the_top_k_travels_behind_the_attention_where_one_division_serves_both() {
    let ops = &explain("verify64-tp16", "glm-5.2", "--rank 3")[0];
    let start = ops.iter().position(|op| op["name"] == "top-k indices").unwrap();
    let wait = ops.iter().position(|op| op["op"] == "wait" && op["id"] == ops[start]["id"]).unwrap();
    let attend = ops.iter().position(|op| op["op"] == "attend").unwrap();
    assert!(start < attend && attend < wait);
    assert_eq!([&ops[attend]["tokens"], &ops[attend]["heads"]], [256 / 16, 64]);
}

#[test]
fn the_older_policies_take_no_newer_optimisation_unless_asked() {
    let calls = |step, options: &str| {
        let ops = explain(step, "deepseek-v3.2", &format!("--rank 0 {options}")).remove(0);
        let attends = ops.into_iter().filter(|op| op["op"] == "attend");
        attends
            .map(|op| ["tokens", "heads", "slots"].map(|field| op[field].as_u64().unwrap()))
            .collect::<Vec<_>>()
    };
    for options in [UPSTREAM, "--routes least-bytes"] {
        assert_eq!(calls("prefill16k-tp16", options), [[16384, 8, 2048]]);
        assert_eq!(calls("decode256", options), [[256, 128, 2048]]);
        assert_eq!(
            calls("prompt8k-tp16", &format!("{options} --token-split on --workspace 4g")),
            [[512, 128, 2048]]
        );
    }
    assert_eq!(calls("decode256", ""), [[256, 128, 512], [256, 128, 1536]]);
}

#[test]
fn a_given_figure_replaces_its_part_of_the_model() {
    let cost = |options: &str| {
        run(&format!("plan tests/data/steps/prompt8k-tp16.json --cost --json --model glm-5.2 {options}"))
            .json()
    };
    assert_eq!(cost("--link-gb-per-s 0.01")["collectives"][0], 0);
    assert_eq!(cost("--collective-latency-us 1e6")["collectives"][0], 0);
    // 8192 x 8193 / 2 pairs of 32 x 128 products, at the rate that was the default, and the stock attention.
    let expected = 22.0 + 8192.0 * 8193.0 * 32.0 * 128.0 / 50e6 + 26.0 + 342.0 * (56.8 + 0.192 * 4.0);
    let time = cost("--indexer-tflops 50")["upstream"]["time_us"][0].as_f64().unwrap();
    assert!((time / expected - 1.0).abs() < 0.005, "{time} against {expected}");
    let on = |hardware: &str| cost(&format!("--hardware {hardware}"))["time_us"][0].as_f64().unwrap();
    assert!(on("a2") > 1.2 * on("a3"));
}
