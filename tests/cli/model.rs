use approx::assert_relative_eq;
use ascend_sfa::plan::Model;
use serde_json::{Value, json};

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
        (json!({"index_kpool": 4}), "pooled index keys (index_kpool = 4)"),
        (json!({"model_type": "glm5_next_text"}), "pooled index keys (index_kpool = 16)"),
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
