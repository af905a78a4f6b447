//! JSON input as people save it, and with their mistakes.

use serde_json::{Value, json};

use crate::plan::worked_example;
use crate::program::{Finished, run, run_with_input};

fn plan(input: impl AsRef<[u8]>) -> Finished {
    run_with_input("plan - --json --routes gather", input)
}

/// The worked example with the value at a JSON pointer replaced.
fn with(pointer: &str, value: Value) -> String {
    let mut input = worked_example();
    *input.pointer_mut(pointer).unwrap() = value;
    input.to_string()
}

#[test]
fn ordinary_ways_to_save_a_file_read_the_same() {
    let (line, pretty) = (worked_example().to_string(), format!("{:#}\n", worked_example()));
    let windows = format!("\u{feff}{}", pretty.replace('\n', "\r\n"));
    let expected = plan(&line).json();
    assert_eq!(expected["kv_gather_block_ids"], json!([2, 5, 7]));
    for (form, bytes) in [
        ("pretty", pretty.clone().into_bytes()),
        ("byte-order mark and CRLF", windows.clone().into_bytes()),
        ("UTF-16LE", windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16BE", windows.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("whole numbers with a point", with("/requests/1/block_ids", json!([5.0, 2.0])).into_bytes()),
    ] {
        assert_eq!(plan(bytes).json(), expected, "{form}");
    }
    for two in [format!("{line}\r\n\r\n{line}"), format!("[{line}, {pretty}]"), windows.repeat(2)] {
        assert_eq!(plan(two).success(), plan(&line).success().repeat(2));
    }
}

#[test]
fn a_misspelt_missing_or_repeated_key_is_named_with_its_line() {
    let line = worked_example().to_string();
    let second = |from, to| plan(format!("{line}\n{}", line.replacen(from, to, 1)));
    second("interleave", "interleaf").assert_refused(&["line 2", "parallel.interleaf", "`interleave`"]);
    second("num_speculative", "num_spec").assert_refused(&["line 2", "num_spec_tokens"]);
    second("\"prompt_len\":3", "\"prompt_len\":3,\"prompt_len\":4").assert_refused(&[
        "requests[0]",
        "`prompt_len`",
        "twice",
    ]);
    second("\"block_ids\":[7],", "").assert_refused(&["requests[0]", "block_ids"]);
}

#[test]
fn a_bad_value_is_named() {
    for (pointer, value, words) in [
        ("/requests/1/block_ids", json!([5]), &["requests[1].block_ids", "need 2 blocks"][..]),
        ("/requests/1/block_ids", json!([5, -2]), &["requests[1].block_ids", "negative"]),
        ("/requests/1/block_ids", json!([5, 1 << 28]), &["requests[1].block_ids", "int32"]),
        ("/requests/1/block_ids", json!([5, 1_u64 << 32]), &["requests[1].block_ids[1]", "too large"]),
        ("/requests/0/num_computed", json!(-1), &["requests[0].num_computed", "negative"]),
        ("/requests/0/num_computed", json!(u64::MAX), &["requests[0]", "num_computed"]),
        ("/requests/0/num_scheduled", json!(1.5), &["requests[0].num_scheduled", "whole"]),
        ("/requests/0/num_scheduled", json!(12), &["requests[0]", "max_model_len"]),
        ("/requests/0/prompt_len", json!("3"), &["requests[0].prompt_len", "number"]),
        ("/requests/0/prompt_len", json!(null), &["requests[0].prompt_len", "null"]),
        ("/max_model_len", json!(1e15), &["max_model_len"]),
        ("/num_speculative_tokens", json!(1e9), &["num_speculative_tokens"]),
        ("/parallel/tp", json!(0), &["tp"]),
        ("/parallel/dcp", json!(3), &["dcp", "legal values"]),
        ("/parallel/block_size", json!(1_u64 << 40), &["block_size"]),
    ] {
        plan(with(pointer, value)).assert_refused(words);
    }
}

#[test]
fn what_is_not_a_batch_is_refused() {
    let line = worked_example().to_string();
    plan("").assert_refused(&["standard input", "empty"]);
    plan(&line[..line.len() - 9]).assert_refused(&["not valid JSON"]);
    plan(format!("{line}\n42")).assert_refused(&["line 2", "object"]);
    plan("{\"requests\":".repeat(10_000) + "0" + &"}".repeat(10_000)).assert_refused(&["recursion"]);
    plan([0x80, 0x81]).assert_refused(&["UTF-8"]);
    plan(Vec::from_iter(line.encode_utf16().flat_map(u16::to_le_bytes))).assert_refused(&["byte-order mark"]);
    run("plan no-such-file.json").assert_refused(&["no-such-file.json"]);
    run("plan tests").assert_refused(&["tests", "cannot be read"]);
}
