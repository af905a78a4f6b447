//! What keeps vllm-ascend with our plugin from running a layer.

use crate::config::MAX_CALL_HEADS;
use crate::memory::DType;
use crate::plan::{CacheFormat, LayerConfig, LinearAttention, Model, TokenSplit};

const MODEL_TYPES: [&str; 2] = ["deepseek_v32", "glm_moe_dsa"];
const BLOCK_SIZE: usize = 128;
/// The most tokens in a page that an NPU's attention takes.
const MAX_PAGE_SIZE: usize = 1024;

/// Each one completes the sentence "It cannot run ...".
pub(super) fn list(model: &Model, config: &LayerConfig) -> Vec<String> {
    let rules = engine_rules(model, config).into_iter().chain(operator_rules(config));
    rules.filter(|(is_broken, _)| *is_broken).map(|(_, obstacle)| obstacle).collect()
}

/// The rules of vllm-ascend's `platform.py`, and of the plugin's `_modes.py` and `_settings.py`.
fn engine_rules(model: &Model, config: &LayerConfig) -> Vec<(bool, String)> {
    let topology = &config.topology;
    let legal_dcp_sizes = [1, topology.pcp(), topology.stage_size()];
    let mut rules = match model.linear_attention {
        Some(linear) => hybrid_rules(linear, config),
        None => plain_rules(model, config),
    };
    rules.push((!legal_dcp_sizes.contains(&topology.dcp()), "a DCP between 1 and TP".into()));
    rules
}

fn plain_rules(model: &Model, config: &LayerConfig) -> Vec<(bool, String)> {
    let topology = &config.topology;
    let model_type = model.model_type.as_deref().unwrap_or("none");
    vec![
        (!MODEL_TYPES.contains(&model_type), format!("the model type `{model_type}`")),
        (config.pooling().is_on(), "pooled index keys in this model type".into()),
        (config.shape.rope_dim != 64, "a rope width other than 64".into()),
        (topology.block_size() != BLOCK_SIZE, format!("a block size other than {BLOCK_SIZE}")),
        (
            ![1, topology.dcp()].contains(&topology.indexer_shards()),
            "indexer shards between 1 and DCP".into(),
        ),
    ]
}

/// GLM-5.3-Flash keeps vllm-ascend's own indexer, which shards its cache over DCP.
fn hybrid_rules(linear: LinearAttention, config: &LayerConfig) -> Vec<(bool, String)> {
    let topology = &config.topology;
    let has_large_blocks = hybrid_block_size(linear, config) > MAX_PAGE_SIZE;
    vec![
        (!config.pooling().is_on(), "this model type without pooled index keys".into()),
        (config.shape.rope_dim != 0, "this model type with a rope part".into()),
        (config.dtype != DType::Bf16, "this model in another type than bf16".into()),
        (
            !linear.heads.is_multiple_of(topology.stage_size()),
            "a TP x PCP that does not divide the linear-attention heads".into(),
        ),
        (topology.indexer_shards() != topology.dcp(), "this model with fewer indexer shards than DCP".into()),
        (
            topology.dcp() > 1 && has_large_blocks,
            format!("DCP with blocks of more than {MAX_PAGE_SIZE} tokens"),
        ),
    ]
}

/// vllm-ascend enlarges a block until it holds one rank's state of a linear-attention layer.
fn hybrid_block_size(linear: LinearAttention, config: &LayerConfig) -> usize {
    let heads = linear.heads.div_ceil(config.topology.stage_size());
    let width = linear.head_dim;
    let recurrent = width * width * size_of::<f32>();
    // The earlier tokens' queries, keys and values.
    let convolved = 3 * width * (linear.conv_size - 1) * config.dtype.size();
    let least = (heads * (recurrent + convolved)).div_ceil(config.main_layout().row_bytes());
    let asked = if config.kv_cache == CacheFormat::Int8 { 0 } else { config.topology.block_size() };
    let mut block_size = least.max(asked).next_multiple_of(BLOCK_SIZE);
    while !block_size.is_multiple_of(16 * config.index_pool) {
        block_size += BLOCK_SIZE;
    }
    block_size
}

/// The sizes that the NPU's operators take.
fn operator_rules(config: &LayerConfig) -> Vec<(bool, String)> {
    let shape = &config.shape;
    let heads_at_once = match config.token_split {
        TokenSplit::On => shape.heads,
        TokenSplit::Auto | TokenSplit::Off => config.local_heads() * config.topology.dcp_head_groups(),
    };
    let selected = config.selected_keys();
    let is_legal_wide_topk =
        config.index_cache != CacheFormat::Int8 && selected <= 8192 && selected.is_multiple_of(1024);
    vec![
        (config.dtype == DType::F32, "f32".into()),
        (shape.latent_dim != 512, "a latent width other than 512".into()),
        (shape.index_dim != 128, "an indexer width other than 128".into()),
        (shape.index_heads > 64, "more than 64 indexer heads".into()),
        (heads_at_once > MAX_CALL_HEADS, format!("more than {MAX_CALL_HEADS} heads in one attention call")),
        (selected > 2048 && !is_legal_wide_topk, format!("a top-k of {}", shape.topk)),
    ]
}
