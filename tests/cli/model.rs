use approx::assert_relative_eq;
use ascend_sfa::plan::Model;
use serde_json::{Value, json};

use crate::program::{run, run_with_input};

/// The attention keys of DeepSeek-V3.2's `config.json`, with `changes` applied.
pub fn deepseek_config(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "deepseek_v32", "num_hidden_layers": 61, "num_attention_heads": 128, "kv_lora_rank": 512,
        "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048, "max_position_embeddings": 163_840,
        "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn read(changes: Value) -> ascend_sfa::Result<Model> {
    Model::from_config_json(&deepseek_config(changes).to_string())
}

fn indexers(model: &Model) -> Vec<usize> {
    (0..model.indexer_layers.len()).filter(|&layer| model.indexer_layers[layer]).collect()
}

#[test]
fn deepseek_has_the_scale_that_transformers_used() {
    let model = read(json!({})).unwrap();
    // From the metadata of tests/data/attention/dsv32_real_dims.safetensors.
    assert_relative_eq!(model.shape.scale, 0.135_233_78);
    assert_eq!(model, Model::named("DeepSeek-V3.2").unwrap());
    let renamed = json!({"rope_type": "yarn", "factor": 40.0, "mscale_all_dim": 1});
    assert_eq!(model, read(json!({"rope_scaling": null, "rope_parameters": renamed})).unwrap());
}

#[test]
fn glm_5_2_has_an_indexer_in_21_layers() {
    let model = read(json!({
        "num_hidden_layers": 78, "num_attention_heads": 64, "qk_nope_head_dim": 192, "index_n_heads": 32,
        "index_topk_freq": 4, "index_skip_topk_offset": 3, "max_position_embeddings": 1_048_576,
        "rope_scaling": null, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }))
    .unwrap();
    assert_eq!(indexers(&model), [0, 1].into_iter().chain((2..=74).step_by(4)).collect::<Vec<_>>());
    assert_eq!(model.shape.scale, 0.0625);
    assert_eq!(model, Model::named("glm-5.2").unwrap());
}

#[test]
fn glm_5_3_flash_has_11_sparse_layers_with_pools_of_4() {
    // The defaults of transformers' Glm5NextTextConfig, and the pool size of zai-org/GLM-5.3-Flash.
    let kind = |layer| if layer % 4 == 3 { "deepseek_sparse_attention" } else { "linear_attention" };
    let text = json!({
        "model_type": "glm5_next_text", "num_hidden_layers": 45, "num_attention_heads": 64, "kv_lora_rank": 512,
        "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "index_n_heads": 32, "index_head_dim": 128,
        "index_topk": 2048, "index_kpool": 4, "index_kpool_always_select_tail": true,
        "max_position_embeddings": 1_048_576, "indexer_types": vec!["full"; 45],
        "layer_types": (0..45).map(kind).collect::<Vec<_>>(),
    });
    let without = |keys: &[&str]| {
        let mut text = text.clone();
        text.as_object_mut().unwrap().retain(|key, _| !keys.contains(&key.as_str()));
        Model::from_config_json(&json!({"model_type": "glm5_next", "text_config": text}).to_string()).unwrap()
    };
    let model = without(&[]);
    assert_eq!((model.index_pool, model.indexer_layers.len(), model.shape.scale), (4, 11, 0.0625));
    assert_eq!(model, Model::named("glm-5.3-flash").unwrap());
    assert_eq!(model, without(&["layer_types", "model_type"]));
    assert_eq!(without(&["index_kpool"]).index_pool, 16);
}

#[test]
fn listed_layer_kinds_override_the_frequency() {
    let pattern = json!({"num_hidden_layers": 4, "index_topk_freq": 2, "index_topk_pattern": "FSSF"});
    assert_eq!(indexers(&read(pattern).unwrap()), [0, 3]);
    let hybrid = json!({
        "num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"],
        "layer_types": ["linear_attention", "indexed_attention", "indexed_attention"],
    });
    assert_eq!(read(hybrid).unwrap().indexer_layers, [true, false]);
}

#[test]
fn a_nested_text_config_may_have_rope_width_zero() {
    let text = deepseek_config(json!({"qk_rope_head_dim": 0, "qk_nope_head_dim": 256, "rope_scaling": null}));
    let shape = Model::from_config_json(&format!("\u{feff}{}", json!({"text_config": text}))).unwrap().shape;
    assert_eq!((shape.rope_dim, shape.scale), (0, 0.0625));
}

#[test]
fn what_cannot_be_served_is_refused_by_name() {
    for (changes, words) in [
        (json!({"index_kpool": 3}), "index_topk: must be whole pools of index_kpool = 3"),
        (json!({"index_kpool": 4096}), "index_kpool: must be from 0 to 128"),
        (json!({"index_kpool": 4, "index_kpool_always_select_tail": false}), "always_select_tail is false"),
        (
            json!({"model_type": "glm5_next_text", "linear_attn_config": {"num_heads": 0}}),
            "linear_attn_config.num_heads: must be from 1",
        ),
        (json!({"compress_ratios": [0, 4, 128]}), "compress_ratios"),
        (json!({"index_topk": null}), "index_topk: is missing"),
        (json!({"index_topk_frq": 4}), "index_topk_frq: looks like a misspelt `index_topk_freq`"),
        (json!({"index_topk_freq": 0}), "index_topk_freq"),
        (json!({"kv_lora_rank": -512}), "kv_lora_rank"),
        (json!({"num_hidden_layers": 1e12}), "num_hidden_layers"),
        (json!({"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}), "sliding_attention"),
        (json!({"num_hidden_layers": 2, "index_topk_pattern": "SF"}), "first layer"),
        (json!({"indexer_types": ["full"]}), "each of 61 layers"),
    ] {
        let error = read(changes).unwrap_err();
        assert!(error.is_bad_input() && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_sink_or_forced_tokens_are_refused_under_every_spelling() {
    let sinks = json!({
        "learnable_sink": true, "learnable_sink_init": 0.0, "model_type": "hy_v4", "softmax_type": "learnable",
        "attention_sinks": true, "attn_sink": 1, "sink": true, "use_sinks": true, "num_sink_tokens": 4,
        "param_sink_number": 128, "add_swa_attention_sink_bias": true, "add_full_attention_sink_bias": true,
        "swa_attention_sink_enabled": true,
    });
    let forced = json!({
        "index_init_tokens": 16, "index_local_tokens": 1024, "num_init_tokens": 16, "num_local_tokens": 1024,
        "index_local_blocks": 1, "sparse_init_block": 1, "sparse_local_block": 1, "init_blocks": [0, 1],
    });
    for (spellings, what) in [(sinks, "attention sink"), (forced, "forced first or last tokens")] {
        for (key, value) in spellings.as_object().unwrap() {
            let flat = deepseek_config(json!({key: value}));
            let in_settings = deepseek_config(json!({"sparse_attention_config": {key: value}}));
            for config in [json!({"text_config": flat}), flat, in_settings] {
                let error = Model::from_config_json(&config.to_string()).unwrap_err();
                let message = error.to_string();
                assert!(error.is_bad_input() && message.contains(what) && message.contains(key), "{message}");
            }
        }
    }
    let both = read(json!({"index_init_tokens": 16, "index_local_tokens": 1024})).unwrap_err();
    assert!(both.to_string().contains("(index_init_tokens, index_local_tokens)"), "{both}");
}

#[test]
fn a_sink_or_forced_tokens_that_are_switched_off_change_nothing() {
    let off = json!({
        "model_type": "hy_v4", "learnable_sink": false, "learnable_sink_init": 0.5, "param_sink_number": 0,
        "index_init_tokens": 0, "index_local_tokens": null, "sliding_window": null,
    });
    let read_back = Model::with_warnings(&deepseek_config(off).to_string());
    assert_eq!(read_back, Ok((Model::named("deepseek-v3.2").unwrap(), Vec::new())));
}

/// The expected layers are those for which vllm-ascend 0.35's `should_reuse_topk` is false.
#[test]
fn the_pattern_or_the_frequency_decides_which_layers_select() {
    let with_six_layers = |mut changes: Value| {
        changes["num_hidden_layers"] = json!(6);
        read(changes)
    };
    let all = ["full"; 6];
    let some = ["full", "full", "shared", "full", "Shared", "full"];
    for (changes, expected) in [
        (json!({"indexer_types": all, "use_index_cache": true, "index_topk_freq": 4}), &[0, 1, 5][..]),
        (json!({"indexer_types": all, "index_topk_freq": 2, "index_skip_topk_offset": 3}), &[0, 1, 2, 4]),
        (json!({"indexer_types": all, "index_topk_freq": 4, "index_topk_pattern": "FSFSSS"}), &[0, 2]),
        (json!({"indexer_types": some, "index_topk_freq": 2, "index_topk_pattern": null}), &[0, 1, 3, 5]),
        (json!({"indexer_types": some, "index_topk_freq": 4}), &[0, 1, 5]),
        (json!({"index_topk_pattern": "FSS"}), &[0, 3, 4, 5]),
        (json!({"index_topk_pattern": "FSSSSSFS"}), &[0]),
    ] {
        assert_eq!(indexers(&with_six_layers(changes.clone()).unwrap()), expected, "{changes}");
    }
    for (rule, value) in [("index_topk_freq", json!(3)), ("index_topk_pattern", json!("FSSSFS"))] {
        let message = with_six_layers(json!({"indexer_types": some, rule: value})).unwrap_err().to_string();
        assert!(message.starts_with("indexer_types: layer 4") && message.contains(rule), "{message}");
    }
}

/// DeepSeek-V3.2's `config.json` with more entries, which need not be valid JSON.
fn with_entries(entries: &str) -> String {
    deepseek_config(json!({})).to_string().replacen('{', &format!("{{{entries}, "), 1)
}

#[test]
fn an_unrelated_key_is_neither_an_error_nor_a_warning() {
    let nested = format!(r#""tree": {}{}"#, "[".repeat(500), "]".repeat(500));
    for entries in [
        r#""time_step_limit": [0.0, Infinity], "floor": -Infinity, "loss":NaN"#,
        r#""limit": {"__float__": "Infinity"}, "huge": 1e999, "seed": 340282366920938463463374607431768211456"#,
        r#""note": "a \" NaN \\", "other": Infinity, "half": "\ud800", "twice": 1, "twice": 2"#,
        r#""hc_sinkhorn_iters": 20, "num_local_experts": 8, "first_k_dense_replace": 3, "topk_group": 4"#,
        r#""image_token_index": 7, "decoder_sparse_step": 1, "attention_dropout": 0.1, "qk_head_dim": 192"#,
        r#""vision_config": {"attention_sinks": true}, "indexer_rope_interleave": true, "use_index_cache": true"#,
        &nested,
    ] {
        let expected = (Model::named("deepseek-v3.2").unwrap(), Vec::new());
        assert_eq!(Model::with_warnings(&with_entries(entries)), Ok(expected), "{entries}");
    }
    let error = Model::from_config_json(&with_entries(r#""index_topk_freq": Infinity"#)).unwrap_err();
    assert_eq!(error.to_string(), "index_topk_freq: number out of range");
}

#[test]
fn a_repeated_key_has_its_last_value_as_in_python() {
    assert_eq!(Model::from_config_json(&with_entries(r#""index_topk": 7"#)).unwrap().shape.topk, 2048);
}

#[test]
fn a_tp_that_does_not_divide_the_heads_is_told_the_padding() {
    run("demo --model glm-5 --tp 6 --pcp 1").assert_refused(&["TP = 6", "pad them to 66"]);
}

#[test]
fn an_unknown_type_or_attention_key_is_a_warning() {
    for (key, value) in [
        ("model_type", json!("deepseek_v9")),
        ("attn_logit_softcapping", json!(30.0)),
        ("sliding_window", json!(4096)),
        ("index_block_size", json!(64)),
        ("shared_expert_sink", json!(true)),
        ("layer_type", json!("moe")),
    ] {
        let config = deepseek_config(json!({key: value})).to_string();
        let finished = run_with_input("choose --model - --devices 1 --context 1k", config);
        assert_eq!(finished.status, 0, "{}", finished.stderr);
        assert_eq!(finished.stderr.lines().count(), 1, "{}", finished.stderr);
        assert!(finished.stderr.contains(&format!("config.json: {key}: ")), "{}", finished.stderr);
    }
}

#[test]
fn the_program_reads_a_file_as_python_and_powershell_save_it() {
    let choose =
        |bytes: Vec<u8>| run_with_input("choose --model - --devices 1 --context 1k --json", bytes).json();
    let text = format!("\u{feff}{}\r\n", with_entries(r#""time_step_limit": [0.0, Infinity]"#));
    let expected = choose(deepseek_config(json!({})).to_string().into_bytes());
    assert_eq!(choose(text.encode_utf16().flat_map(u16::to_le_bytes).collect()), expected);
}
