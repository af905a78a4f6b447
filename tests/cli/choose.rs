//! `choose`: capacity, times, what can be launched, and the launch line.

use std::path::Path;
use std::process::Command;

use approx::assert_relative_eq;
use serde_json::{Value, json};

use crate::model::deepseek_config;
use crate::program::{command, finish, run, run_with_input};

fn choose(options: &str) -> Value {
    run(&format!("choose {options} --json")).json()
}

/// Runs it on DeepSeek-V3.2's `config.json` with some keys changed.
fn choose_for(changes: Value, options: &str) -> Value {
    run_with_input(&format!("choose --model - {options} --json"), deepseek_config(changes).to_string()).json()
}

fn rows(answer: &Value) -> &[Value] {
    answer["topologies"].as_array().unwrap()
}

fn layout(row: &Value) -> [u64; 4] {
    ["tp", "pcp", "dcp", "indexer_shards"].map(|key| row[key].as_u64().unwrap())
}

fn row(answer: &Value, wanted: [u64; 4]) -> &Value {
    rows(answer).iter().find(|row| layout(row) == wanted).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn it_lists_the_legal_topologies_with_their_capacity() {
    let answer = choose("--model glm-5.2 --devices 6 --context 64k --cache-gb 10 --indexer-shards 1");
    let mut layouts: Vec<_> = rows(&answer).iter().map(layout).collect();
    layouts.sort_unstable();
    assert_eq!(layouts, [[1, 6, 1, 1], [1, 6, 6, 1], [2, 3, 1, 1], [2, 3, 3, 1], [2, 3, 6, 1]]);
    // A token takes 1152 bytes in each of 78 layers and 256 more in 21.
    assert_eq!(rows(&answer)[4]["kv_tokens"], 10_000_000_000_u64 / (128 * (78 * 1152 + 21 * 256)) * 128);
    run("choose --model llama --devices 8 --context 4k").assert_refused(&["llama", "glm-5.2"]);
}

#[test]
fn weights_and_workspace_come_out_of_a_devices_memory() {
    let answer =
        choose("--devices 8 --context 8k --weights-gb 340 --dense-gb 20 --device-gb 58 --workspace 256m");
    let wide = row(&answer, [8, 1, 1, 1]);
    assert_eq!(wide["weight_bytes"], 42_500_000_000_u64);
    assert_eq!(wide["workspace_bound"], 256 << 20);
    // The last 64 bytes of the bound are left to a communicator that aligns the memory.
    let left = 15_500_000_000_u64 - ((256 << 20) - 64);
    assert_eq!(wide["cache_bytes"], left);
    assert_eq!(wide["kv_tokens"], left / (128 * 61 * (1152 + 256)) * 128);
    // Without TP each device has all 20 GB, and an eighth of the other 320.
    let narrow = row(&answer, [1, 8, 8, 1]);
    assert_eq!(narrow["weight_bytes"], 60_000_000_000_u64);
    assert_eq!(narrow["requests"], 0);
}

#[test]
fn bad_memory_sizes_are_refused() {
    for (options, option) in [
        ("--cache-gb 0", "--cache-gb"),
        ("--weights-gb nan", "--weights-gb"),
        ("--weights-gb 10 --device-gb -1", "--device-gb"),
        ("--weights-gb 10 --dense-gb 11", "--dense-gb"),
        ("--weights-gb 10 --cache-gb 11", "--cache-gb"),
        ("--device-gb 32", "--weights-gb"),
        ("--device-gb 32 --cache-gb 11", "--cache-gb"),
        ("--workspace 1k", "at least"),
    ] {
        run(&format!("choose --devices 2 --context 4k {options}")).assert_refused(&[option]);
    }
}

#[test]
fn layouts_that_the_workspace_is_too_small_for_are_left_out() {
    // A sharded indexer cache is gathered whole, which takes 256 bytes a token.
    let finished =
        run("choose --model glm-5.2 --devices 2 --context 1m --batch 1 --chunk 64 --workspace 64m --json");
    assert!(finished.stderr.contains("too small for 2 layouts"), "{}", finished.stderr);
    let shards: Vec<_> = rows(&finished.json()).iter().map(|row| layout(row)[3]).collect();
    assert_eq!(shards, [1; 4]);
}

/// `plan --cost` of one request's `scheduled` last tokens, which prices every rank.
fn planned(row: &Value, context: u64, scheduled: u64, options: &str) -> Value {
    let [tp, pcp, dcp, shards] = layout(row);
    let request = json!({"num_computed": context - scheduled, "num_scheduled": scheduled, "prompt_len": context,
                         "block_ids": Vec::from_iter(0..context.div_ceil(128 * dcp))});
    let batch = json!({"parallel": {"tp": tp, "pcp": pcp, "dcp": dcp, "block_size": 128},
                       "max_model_len": context, "requests": [request]});
    let plan = format!("plan - --cost --json --indexer-shards {shards} {options}");
    run_with_input(&plan, batch.to_string()).json()
}

#[test]
fn a_few_ranks_of_many_give_the_cost_of_the_busiest() {
    let options = "--model deepseek-v3.2 --index-cache int8";
    let answer = choose(&format!("--devices 32 --context 20000 --chunk 1000 --batch 1 {options}"));
    for row in rows(&answer).iter().step_by(3) {
        let plan = planned(row, 20_000, 1000, options);
        let most = |field: &str| plan[field].as_array().unwrap().iter().map(number).fold(0.0, f64::max);
        for (got, expected) in [
            (&row["prefill_ms"], 61.0 * most("time_us") / 1e3),
            (&row["prefill"]["recv_bytes"], most("recv_bytes")),
            (&row["prefill"]["scored_pairs"], most("scored_pairs")),
        ] {
            let share = number(got) / expected;
            assert!((0.95..=1.000_001).contains(&share), "{:?}: {got} against {expected}", layout(row));
        }
    }
}

#[test]
fn a_layer_that_shares_a_top_k_costs_no_indexer() {
    let prefill_ms = |pattern: &str| {
        let layers = json!({"num_hidden_layers": pattern.len(), "index_topk_pattern": pattern});
        number(&choose_for(layers, "--devices 1 --context 64k --chunk 240")["recommended"]["prefill_ms"])
    };
    // By the published formulas, with up to 1% more for writing the caches.
    let attention_ms = (26.0 + 10.0 * (56.8 + 0.192 * 128.0)) / 1e3;
    let indexer_ms = (22.0 + 134e-6 * 240.0 * (65_536.0 - 119.5)) / 1e3;
    let selecting = prefill_ms("F");
    assert_relative_eq!(selecting, attention_ms + indexer_ms, max_relative = 0.01);
    assert_relative_eq!(prefill_ms("FSSS") - selecting, 3.0 * attention_ms, max_relative = 0.01);
}

#[test]
fn the_plugin_shards_each_cache_wholly_or_not_at_all() {
    let answer = choose("--devices 4 --context 4k");
    let mut refused: Vec<_> = rows(&answer).iter().filter(|row| row["plugin"] == false).map(layout).collect();
    refused.sort_unstable();
    assert_eq!(refused, [[1, 4, 4, 2], [2, 2, 4, 2], [4, 1, 2, 1], [4, 1, 2, 2], [4, 1, 4, 2]]);
    let flags = row(&answer, [4, 1, 4, 4])["flags"].as_str().unwrap();
    assert!(flags.contains(" ASCEND_SFA_INDEXER_SHARDS=0 "), "{flags}");
}

#[test]
fn glm_5_3_flash_is_launched_with_vllm_ascends_shards_and_blocks() {
    let launchable = |options: &str| {
        let answer = choose(&format!("--model glm-5.3-flash --context 64k {options}"));
        assert!(rows(&answer).iter().all(|row| !row["flags"].as_str().unwrap().contains("SHARDS")));
        let mut layouts: Vec<_> =
            rows(&answer).iter().filter(|row| row["plugin"] == true).map(layout).collect();
        layouts.retain(|[_, pcp, ..]| *pcp == 1);
        layouts.sort_unstable();
        layouts
    };
    assert_eq!(launchable("--devices 8"), [[8, 1, 1, 1], [8, 1, 8, 8]]);
    // vllm-ascend makes these blocks of 1,152 tokens, which is more than a page.
    assert_eq!(launchable("--devices 4"), [[4, 1, 1, 1]]);
    assert_eq!(launchable("--devices 8 --kv-cache int8"), [[8, 1, 1, 1]]);

    // In each of 11 layers, a token takes 1024 bytes and a quarter of a key's 256.
    let answer = choose("--model glm-5.3-flash --devices 1 --context 64k --cache-gb 10");
    assert_eq!(rows(&answer)[0]["kv_tokens"], 10_000_000_000_u64 / (128 * 11 * (1024 + 64)) * 128);
}

#[test]
fn the_linear_layers_sizes_are_read_under_both_spellings() {
    let runs_dcp_4 = |mut changes: Value| {
        changes["model_type"] = json!("glm5_next_text");
        changes["qk_rope_head_dim"] = json!(0);
        row(&choose_for(changes, "--devices 4 --context 4k"), [4, 1, 4, 4])["plugin"] == true
    };
    // With half the heads, a rank has as much state as on eight devices, whose block fits a page.
    assert!(!runs_dcp_4(json!({})));
    assert!(runs_dcp_4(json!({"linear_num_heads": 32.0})));
    assert!(runs_dcp_4(json!({"linear_num_heads": 64, "linear_attn_config": {"num_heads": 32.0}})));
    assert!(!runs_dcp_4(json!({"linear_num_heads": 32, "linear_attn_config": {"head_dim": 256.0}})));
}

#[test]
fn what_the_plugin_or_the_npu_cannot_run_is_named() {
    for (changes, options, obstacle) in [
        (json!({}), "--block-size 64", "block size"),
        (json!({}), "--dtype f32", "f32"),
        (json!({"model_type": "axk2"}), "", "axk2"),
        (json!({"kv_lora_rank": 256}), "", "latent"),
        (json!({"qk_rope_head_dim": 0}), "", "rope"),
        (json!({"index_kpool": 4}), "", "pooled"),
        (json!({"index_head_dim": 64}), "", "indexer width"),
        (json!({"index_n_heads": 96}), "", "indexer heads"),
        (json!({"num_attention_heads": 192}), "", "128 heads"),
        (json!({"index_topk": 4096}), "--index-cache int8", "top-k"),
    ] {
        let answer = choose_for(changes, &format!("--devices 1 --context 4k {options}"));
        let only = &rows(&answer)[0];
        assert_eq!(only["plugin"], false);
        assert!(only["obstacles"][0].as_str().unwrap().contains(obstacle), "{only}");
        assert_eq!(answer["recommended"], Value::Null);
    }
}

#[test]
fn the_recommendation_follows_the_memory() {
    let recommended = |options: &str| {
        let answer = choose(&format!("--devices 8 --context 128k --indexer-shards 1 {options}"));
        assert!(rows(&answer).contains(&answer["recommended"]), "{options}");
        assert_eq!(answer["recommended"]["plugin"], true);
        layout(&answer["recommended"])
    };
    // A request takes 11.3 GB on each device, or 3.2 GB with DCP8 and 4.4 GB with DCP4.
    assert_eq!(recommended("--batch 1 --cache-gb 16"), [8, 1, 1, 1]);
    assert_eq!(recommended("--batch 1 --cache-gb 4")[2], 8);
    assert_eq!(recommended("--batch 16 --cache-gb 17")[2], 8);
}

#[test]
fn a_sharded_indexer_is_recommended_where_it_pays() {
    let shards =
        |options: &str| layout(&choose(&format!("--devices 8 --context 128k {options}"))["recommended"])[3];
    // Sharding makes room for 11 requests in place of 5, but without int8 each decode gathers their keys.
    assert_eq!(shards("--cache-gb 16"), 1);
    assert_eq!(shards("--cache-gb 16 --index-cache int8"), 8);
    assert_eq!(shards("--cache-gb 2"), 8);
}

#[test]
fn the_text_gives_the_line_or_says_that_nothing_fits() {
    let text = run("choose --devices 1 --context 4k --batch 8 --chunk 1k").success();
    let line = "ASCEND_SFA_ENABLE=1 vllm serve MODEL --tensor-parallel-size 1 --prefill-context-parallel-size 1 \
                --decode-context-parallel-size 1 --block-size 128 --max-model-len 4096 --max-num-seqs 8 \
                --max-num-batched-tokens 1024";
    assert_eq!(text.lines().last(), Some(line));
    for (options, verdict) in [
        ("--cache-gb 0.01", "Nothing fits"),
        ("--weights-gb 700", "Nothing fits"),
        ("--dtype f32", "none of these layouts can be launched"),
    ] {
        let text = run(&format!("choose --devices 2 --context 4k {options}")).success();
        assert!(text.contains(verdict) && !text.contains("vllm serve"), "{text}");
    }
}

#[test]
fn the_flags_carry_the_options_to_the_plugin() {
    let answer = choose(
        "--devices 4 --context 200k --batch 2 --chunk 1 --dtype f16 --kv-cache int8 --index-cache int8 \
         --routes least-bytes --query-split on --token-split off --workspace 1g --hardware A2 --batch-invariant",
    );
    let flags = "ASCEND_SFA_ENABLE=1 ASCEND_SFA_ROUTES=least-bytes ASCEND_SFA_QUERY_SPLIT=on \
                 ASCEND_SFA_TOKEN_SPLIT=off ASCEND_SFA_WORKSPACE=1073741824 ASCEND_SFA_HARDWARE=a2 \
                 VLLM_BATCH_INVARIANT=1 VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 --tensor-parallel-size 2 \
                 --prefill-context-parallel-size 2 --decode-context-parallel-size 4 --block-size 128 \
                 --max-model-len 204800 --max-num-seqs 2 --max-num-batched-tokens 2 --dtype float16 \
                 --kv-cache-dtype int8 --attention-config.indexer_kv_dtype int8";
    assert_eq!(row(&answer, [2, 2, 4, 1])["flags"], flags);
}

/// The hardware variable and the checkpoint that `vllm` gets when a shell runs the recommended line.
fn as_a_shell_reads_it(folder: &Path, model: &str, hardware: &str) -> Vec<String> {
    let mut choose = command("choose --devices 1 --context 4k --json".split(' '));
    choose.arg(format!("--model={model}")).arg(format!("--hardware={hardware}")).current_dir(folder);
    let answer = finish(&mut choose, b"").json();
    let line = answer["recommended"]["command"].as_str().unwrap();
    let script = format!(r#"vllm() {{ printf '%s\0' "$ASCEND_SFA_HARDWARE" "$2"; }}; {line}"#);
    let printed = finish(Command::new("bash").args(["-c", &script]).current_dir(folder), b"").success();
    printed.split_terminator('\0').map(String::from).collect()
}

#[test]
fn paths_reach_vllm_as_they_are() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path().canonicalize().unwrap();
    for name in ["my model's \"$HOME\" `copy` (1); *", "--v2", "模型\n2"] {
        let hardware = format!("{name}.json");
        std::fs::create_dir(folder.join(name)).unwrap();
        std::fs::write(folder.join(name).join("config.json"), deepseek_config(json!({})).to_string())
            .unwrap();
        std::fs::write(folder.join(&hardware), ascend_sfa::plan::Hardware::A2.to_json()).unwrap();
        let expected = [folder.join(&hardware).display().to_string(), format!("./{name}")];
        assert_eq!(as_a_shell_reads_it(&folder, name, &hardware), expected);
        assert_eq!(as_a_shell_reads_it(&folder, &format!("{name}/config.json"), &hardware), expected);
    }
}
