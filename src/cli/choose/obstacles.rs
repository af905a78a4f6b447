//! What keeps vllm-ascend with our plugin from running a layer.

use crate::memory::DType;
use crate::plan::{CacheFormat, LayerConfig, Model, TokenSplit};

const MODEL_TYPES: [&str; 2] = ["deepseek_v32", "glm_moe_dsa"];
const BLOCK_SIZE: usize = 128;

/// Each one completes the sentence "It cannot run ...".
pub(super) fn list(model: &Model, config: &LayerConfig) -> Vec<String> {
    let rules = engine_rules(model, config).into_iter().chain(operator_rules(config));
    rules.filter(|(is_broken, _)| *is_broken).map(|(_, obstacle)| obstacle).collect()
}

/// The rules of vllm-ascend's `platform.py`, and of the plugin's `_modes.py` and `_settings.py`.
fn engine_rules(model: &Model, config: &LayerConfig) -> Vec<(bool, String)> {
    let topology = &config.topology;
    let model_type = model.model_type.as_deref().unwrap_or("none");
    let legal_dcp_sizes = [1, topology.pcp(), topology.stage_size()];
    vec![
        (!MODEL_TYPES.contains(&model_type), format!("the model type `{model_type}`")),
        (!legal_dcp_sizes.contains(&topology.dcp()), "a DCP between 1 and TP".into()),
        (topology.block_size() != BLOCK_SIZE, format!("a block size other than {BLOCK_SIZE}")),
        (
            ![1, topology.dcp()].contains(&topology.indexer_shards()),
            "indexer shards between 1 and DCP".into(),
        ),
    ]
}

/// The sizes that the NPU's operators take.
fn operator_rules(config: &LayerConfig) -> Vec<(bool, String)> {
    let shape = &config.shape;
    let heads_at_once = match config.token_split {
        TokenSplit::On => shape.heads,
        TokenSplit::Auto | TokenSplit::Off => config.local_heads() * config.topology.dcp_head_groups(),
    };
    let is_legal_wide_topk =
        config.index_cache != CacheFormat::Int8 && shape.topk <= 8192 && shape.topk.is_multiple_of(1024);
    vec![
        (config.dtype == DType::F32, "f32".into()),
        (shape.latent_dim != 512, "a latent width other than 512".into()),
        (shape.rope_dim != 64, "a rope width other than 64".into()),
        (shape.index_dim != 128, "an indexer width other than 128".into()),
        (shape.index_heads > 64, "more than 64 indexer heads".into()),
        (heads_at_once > 128, "more than 128 heads in one attention call".into()),
        (shape.topk > 2048 && !is_legal_wide_topk, format!("a top-k of {}", shape.topk)),
    ]
}
