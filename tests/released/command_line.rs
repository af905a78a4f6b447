//! The release's flags and JSON fields. More may be added, and none may be lost.

use serde::Deserialize;
use serde_json::Value;

use crate::program::run;

const TOPOLOGY: &str = "--tp=2 --pcp=2 --dcp=4 --block-size=16 --interleave=4 --indexer-shards=0";
const BACKEND: &str =
    "--backend=cpu --backend=reference --backend=ascend --threads=2 --devices=0,1 --devices=3";
const TYPES: &str = "--dtype=bf16 --dtype=f16 --dtype=f32 --kv-cache=auto --kv-cache=int8 --index-cache=auto \
                     --index-cache=int8";
const ROUTES: &str = "--routes=auto --routes=least-bytes --routes=gather --query-split=auto --query-split=on \
                      --query-split=off --link-gb-per-s=12.5 --collective-latency-us=7.5 --indexer-tflops=2.5";
const SERVE: &str = "--json --out-dir=a --chunk=64 --decode=2 --spec=1";

const FLAGS: [(&str, &[&str]); 11] = [
    ("", &["-v -vv --verbose -V --version -h"]),
    ("demo", &["--model=glm-5", SERVE, TOPOLOGY, BACKEND, TYPES, ROUTES]),
    ("run a b", &[SERVE, TOPOLOGY, BACKEND, TYPES, ROUTES]),
    ("plan a", &["--json --cost --model=glm-5 --indexer-shards=0 --request=1 --all", TYPES, ROUTES]),
    (
        "choose",
        &[
            "--model=glm-5 --devices=16 --context=128k --cache-gb=2.5 --batch=4 --chunk=4k --block-size=16",
            "--indexer-shards=0 --json",
            TYPES,
            ROUTES,
        ],
    ),
    ("topology", &["--json --pp=2 --dp=2", TOPOLOGY]),
    (
        "bench",
        &[
            "--model=glm-5 --context=1m --batch=2 --chunk=1k --spec=1 --repeats=1 --json",
            TOPOLOGY,
            BACKEND,
            TYPES,
            ROUTES,
        ],
    ),
    ("pool keys a", &["-v"]),
    ("pool lookup a", &["--keys=a --store=mooncake://127.0.0.1:1 --local-tokens=4 --timeout=2 --json"]),
    ("doctor", &["--devices=0,1 --only=merge --timeout=2"]),
    ("build-kernels", &["--out=a"]),
];

/// The parser refuses a bad flag or value as it meets it, so `--help` at the end checks one and runs nothing.
fn parses(command: &str, flag: &str) -> bool {
    run(&format!("{command} {flag} --help")).status == 0
}

#[test]
fn every_released_flag_and_value_is_accepted() {
    assert!(!parses("run a", "--no-such-flag") && !parses("run a", "--dtype=f8"));
    for (command, groups) in FLAGS {
        for flag in groups.iter().flat_map(|group| group.split_whitespace()) {
            assert!(parses(command, flag), "{command} {flag}");
        }
    }
}

/// Asserts that `today` has every field of `released`, with the same kind of value.
fn assert_has_fields(today: Option<&Value>, released: &Value, path: &str) {
    let today = today.unwrap_or_else(|| panic!("{path} is gone"));
    match (released, today) {
        (Value::Null, _) => {}
        (Value::Object(fields), Value::Object(_)) => {
            for (name, value) in fields {
                assert_has_fields(today.get(name), value, &format!("{path}.{name}"));
            }
        }
        (Value::Array(items), Value::Array(_)) => {
            if let Some(first) = items.first() {
                assert_has_fields(today.get(0), first, &format!("{path}[0]"));
            }
        }
        (Value::Number(then), Value::Number(now)) if then.is_f64() || !now.is_f64() => {}
        (Value::String(_), Value::String(_)) | (Value::Bool(_), Value::Bool(_)) => {}
        _ => panic!("{path} was like {released}, and is now {today}"),
    }
}

#[derive(Deserialize)]
struct Report {
    command: String,
    output: Value,
}

#[test]
fn every_released_json_field_is_printed() {
    let reports = crate::released("reports.jsonl");
    for report in serde_json::Deserializer::from_slice(&reports).into_iter() {
        let Report { command, output } = report.unwrap();
        assert_has_fields(Some(&run(&command).json()), &output, &format!("`{command}`: "));
    }
}
