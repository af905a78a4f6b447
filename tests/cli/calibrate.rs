//! `bench --calibrate`, and the file that it writes. The fit has its own tests, on times with known answers.

use std::path::Path;

use approx::assert_relative_eq;
use serde_json::{Value, json};

use crate::model::deepseek_config;
use crate::program::{Finished, command, finish, run};

/// A folder with the `config.json` of a model small enough for an emulated CPU.
fn folder_with_model(changes: Value) -> tempfile::TempDir {
    let mut small = json!({"num_attention_heads": 2, "kv_lora_rank": 16, "qk_rope_head_dim": 0, "index_n_heads": 2,
                           "index_head_dim": 16, "index_topk": 32});
    small.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), deepseek_config(small).to_string()).unwrap();
    folder
}

fn calibrate(folder: &Path, options: &str) -> Finished {
    let args = format!("bench --model . --repeats 1 --calibrate {options}");
    finish(command(args.split_whitespace()).current_dir(folder), b"")
}

fn read(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn plan_prices_a_step_with_the_fitted_figures() {
    let folder = folder_with_model(json!({}));
    let report = calibrate(folder.path(), "here.json --tp 2 --json").json();
    let file = folder.path().join("here.json");
    let fitted = read(&file);
    assert_eq!(report["hardware"], fitted);
    let figure = |name: &str| fitted[name].as_f64().unwrap();
    assert!(figure("link_gb_per_s") > 0.0);

    let explain =
        "plan tests/data/steps/prefill16k.json --explain --rank 0 --json --routes gather --hardware";
    let plan = run(&format!("{explain} {}", file.display())).json();
    let ops = plan["ranks"][0]["ops"].as_array().unwrap();
    let at = ops.iter().position(|op| op["op"] == "attend").unwrap();
    let [tokens, heads, end_us] = ["tokens", "heads", "end_us"].map(|key| ops[at][key].as_f64().unwrap());
    let start_us = ops[..at].iter().rfind(|op| op["op"] != "start").unwrap()["end_us"].as_f64().unwrap();
    let token_us = figure("attention_token_us") + figure("attention_head_us") * heads;
    let expected = figure("attention_start_us") + (tokens / figure("attention_cores")).ceil() * token_us;
    assert_relative_eq!(end_us - start_us, expected, max_relative = 1e-6, epsilon = 1e-3);

    let errors = report["errors"].as_array().unwrap();
    let kinds: Vec<_> = errors.iter().map(|error| &error["op"]).collect();
    assert_eq!(json!(kinds), json!(["collective", "copy", "select", "attend"]));
    for error in errors {
        let points = report["points"].as_array().unwrap().iter();
        let checked = points.filter(|point| point["op"] == error["op"] && point["role"] == "check");
        let share =
            |point: &Value| point["modelled_us"].as_f64().unwrap() / point["measured_us"].as_f64().unwrap();
        let worst = checked.map(|point| (share(point) - 1.0).abs()).reduce(f64::max).unwrap();
        assert_relative_eq!(error["worst"].as_f64().unwrap(), worst, epsilon = 1e-9, max_relative = 1e-9);
    }
}

#[test]
fn one_rank_keeps_the_figures_of_collectives() {
    let folder = folder_with_model(json!({"kv_lora_rank": 128, "qk_rope_head_dim": 8}));
    let options = "here.json --backend reference --hardware a2 --kv-cache int8 --index-cache int8";
    let text = calibrate(folder.path(), options).success();
    assert!(text.contains("not fitted"), "{text}");
    let fitted = read(&folder.path().join("here.json"));
    assert_eq!(fitted["link_gb_per_s"], Value::Null);
    assert_eq!(fitted["server_ranks"], 8);
}

#[test]
fn a_file_that_cannot_be_written_is_refused_before_the_backend_starts() {
    let folder = folder_with_model(json!({}));
    std::fs::create_dir(folder.path().join("folder")).unwrap();
    std::fs::write(folder.path().join("old.json"), "old").unwrap();
    for (file, reason) in [
        ("missing/here.json", "cannot write"),
        ("old.json/here.json", "cannot write"),
        ("folder", "not a regular file"),
        ("new/", "folder"),
        ("config.json", "overwrite"),
        ("a3", "another name"),
    ] {
        // No backend starts with no threads.
        calibrate(folder.path(), &format!("{file} --threads 0")).assert_refused(&["--calibrate", reason]);
    }
    calibrate(folder.path(), "old.json --threads 0").assert_refused(&["threads"]);
    assert_eq!(std::fs::read_to_string(folder.path().join("old.json")).unwrap(), "old");
    assert_eq!(folder.path().read_dir().unwrap().count(), 3);
}
