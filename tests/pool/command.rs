//! `ascend-sfa pool`.

use serde_json::{Value, json};

use crate::program::{self, Finished};
use crate::vectors::cases;

pub const CASE: &str = r#"{"config": {"model": "org/m", "tp": 2, "dcp": 2}, "prompt_tokens": 600, "hashes": ["c0ffee", "DECADE"]}"#;

/// A key of [`CASE`].
pub fn key(shard: usize, hash: &str) -> String {
    format!("m@dcp:{shard}@head_or_tp_rank:0@pp_rank:0@group:0@cache_role:kv@cache_family:default@{hash}")
}

fn lookup(case: &str, list: impl AsRef<[u8]>, options: &str) -> Finished {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, list).unwrap();
    let args = ["pool", "lookup", "-", "--keys", file.path().to_str().unwrap()];
    program::finish(program::command(args).args(options.split_whitespace()), case.as_bytes())
}

#[test]
fn prints_upstreams_keys_and_hits() {
    for (number, (case, line)) in cases().into_iter().enumerate() {
        let mut question: Value = serde_json::from_str(line).unwrap();
        question
            .as_object_mut()
            .unwrap()
            .retain(|field, _| !["keys", "writes", "checks"].contains(&&**field));
        let question = question.to_string();
        let printed = program::run_with_input("pool keys -", &question).success();
        assert_eq!(printed.lines().collect::<Vec<_>>(), case.keys, "{}", case.id);

        let check =
            case.checks.iter().filter(|check| check.hit_tokens.is_some()).cycle().nth(number).unwrap();
        let present = case.keys.iter().zip(check.present.chars()).filter(|&(_, state)| state == '1');
        let list = present.map(|(key, _)| key.as_str()).collect::<Vec<_>>().join("\n");
        let report = lookup(&question, list, &format!("--json --local-tokens {}", check.local_tokens)).json();
        let expected = [json!(check.hit_tokens), json!(check.new_tokens)];
        assert_eq!([report["hit_tokens"].clone(), report["new_tokens"].clone()], expected, "{}", case.id);
    }
}

#[test]
fn names_the_shard_however_the_list_was_saved() {
    let keys = [key(0, "c0ffee"), key(0, "decade"), key(1, "c0ffee")];
    let utf16 = format!("\u{feff}{}", keys.join("\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let lists = [keys.join("\n"), format!("\u{feff}{}\r\n", keys.join("\r\n\r\n")), keys.join(" \r\t")];
    let missing = json!({"chunk": 1, "pp_rank": 0, "layer": null, "dcp": 1, "head": 0,
                         "key": key(1, "decade"), "reason": "absent"});
    for list in lists.map(String::into_bytes).into_iter().chain([utf16]) {
        let run = lookup(CASE, list, "--json --local-tokens 128");
        assert_eq!(run.stderr, "");
        assert_eq!(run.json(), json!({"hit_tokens": 256, "new_tokens": 128, "first_missing": missing}));
    }
    let text = lookup(CASE, keys.join("\n"), "").success();
    assert!(text.starts_with("hit_tokens: 256\nnew_tokens: 256\n") && text.contains("DCP shard 1"), "{text}");
    assert_eq!(lookup(CASE, "", "--json").json()["hit_tokens"], 0);
}

#[test]
fn portable_keys_of_one_layout_are_found_under_another() {
    let case = |mut config: Value, draft_layers: bool| {
        config["model"] = json!("m");
        let hashes = ["0a", "0b", "0c"];
        json!({"config": config, "portable": true, "draft_layers": draft_layers, "prompt_tokens": 400, "hashes": hashes})
            .to_string()
    };
    let keys = |draft| {
        let prefill = json!({"tp": 2, "pcp": 2, "dcp": 4, "interleave": 1, "indexer_shards": 2});
        program::run_with_input("pool keys -", case(prefill, draft)).success()
    };
    let decode = case(json!({"tp": 2, "dcp": 2}), false);
    assert_eq!(lookup(&decode, keys(false), "--json").json()["new_tokens"], 384);
    assert_eq!(lookup(&case(json!({}), true), keys(true), "--json").json()["new_tokens"], 256);

    let all_but_the_last = keys(false).trim_end().rsplit_once('\n').unwrap().0.to_owned();
    let text = lookup(&decode, all_but_the_last, "").success();
    assert!(
        text.starts_with("hit_tokens: 256\n") && text.contains("chunk 2, PP stage 0, indexer cache"),
        "{text}"
    );

    let report =
        lookup(&case(json!({"dtype": "f16", "kv_cache": "int8"}), false), keys(false), "--json").json();
    assert_eq!(report["hit_tokens"], 0);
    assert!(
        report["note"].as_str().unwrap().contains("used cache_family sfa2-f16-kv.int8-index.auto"),
        "{report}"
    );
}

#[test]
fn explains_keys_that_nearly_match() {
    for (from, to, words) in [
        ("@dcp:", "@pcp0@dcp", "old key format"),
        ("@dcp:", "@pcp:0@dcp:", "under format with_pcp"),
        ("m@", "other@", "under model other"),
        ("default", "c4", "under cache_family c4"),
    ] {
        let list = [key(0, "c0ffee"), key(1, "c0ffee")].join("\n").replace(from, to);
        let report = lookup(CASE, list, "--json").json();
        assert_eq!(report["hit_tokens"], 0);
        assert!(report["note"].as_str().unwrap().contains(words), "{report}");
    }
    let quoted = lookup(CASE, json!([key(0, "c0ffee")]).to_string(), "");
    assert!(quoted.stderr.contains("ignored 1 of its lines"), "{}", quoted.stderr);
}

#[test]
fn refuses_bad_input_by_name() {
    for (from, to, word) in [
        ("\"dcp\"", "\"dpc\"", "dpc"),
        ("\"dcp\": 2", "\"dcp\": 3", "dcp"),
        ("\"dcp\": 2", "\"dcp\": 1", "hashes"),
        ("\"dcp\": 2", "\"dcp\": 2, \"kv_heads\": 2", "mla"),
        ("600", "-1", "prompt_tokens"),
        ("600", "600, \"layerwise\": true", "layers"),
        ("600", "600, \"format\": \"new\"", "format"),
        ("600", "600, \"portable\": true", "chunk of block_size = 128"),
        ("\"dcp\": 2", "\"dcp\": 2, \"dtype\": \"f8\"", "dtype"),
        ("\"dcp\": 2", "\"dcp\": 2, \"index_cache\": \"f8\"", "index_cache"),
        ("c0ffee", "tea", "hashes[0]"),
    ] {
        program::run_with_input("pool keys -", CASE.replace(from, to)).assert_refused(&[word]);
    }
    for (options, word) in [
        ("", "--keys"),
        ("--keys no-such-file", "no-such-file"),
        ("--keys -", "standard input"),
        ("--store nowhere", "mooncake://HOST:PORT"),
    ] {
        program::run_with_input(&format!("pool lookup - {options}"), CASE).assert_refused(&[word]);
    }
}

#[test]
fn says_how_to_get_a_missing_mooncake_library() {
    let mut command = program::command(["pool", "lookup", "-", "--store", "mooncake://127.0.0.1:1"]);
    let run = program::finish(command.env("ASCEND_SFA_MOONCAKE_LIBRARY", "/no/such.so"), CASE.as_bytes());
    assert_eq!(run.status, 1);
    assert!(
        run.stderr.contains("/no/such.so") && run.stderr.contains("transfer-engine-npu"),
        "{}",
        run.stderr
    );
}
