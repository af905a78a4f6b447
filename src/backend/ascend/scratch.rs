//! The most scratch memory that one job of a layer can need.
//!
//! The bounds hold for dense caches, a dense `out` and a dense top-k. Other inputs may have any strides.

use super::glue::TILE_BYTES;
use super::limits::{self, AttentionSizes, Indexer, IndexerSizes};
use super::pools::expansion_bytes;
use crate::cann::{Libraries, Operators, Origin, PIECE_BYTES, ScratchSize, WorkSplit};
use crate::config::{CacheFormat, LayerConfig, MAX_CALL_HEADS};
use crate::error::Result;
use crate::memory::DType;

/// The most that the vendor's attention and indexer tilings ask for on a chip of 24 cube cores. Suite `vendor`
/// compares them with the emulator's figures.
const SPARSE_WORKSPACE: usize = 121_004_032;
/// What the int8 attention of vllm-ascend 0.35 may add to that, to dequantise a small cache whole.
const UNPACKED_CACHE: usize = 256 << 20;
/// A utility operator's workspace: CANN's own 16 MB, and three dense copies of a piece.
const UTILITY_WORKSPACE: usize = (16 << 20) + 3 * PIECE_BYTES;
/// Each of a job's temporaries is rounded up to 512 bytes.
const ROUNDING: usize = 32 * 512;
const WORD: usize = 4;

pub fn size(libraries: &Libraries, config: &LayerConfig, workspace_bytes: usize) -> Result<ScratchSize> {
    let operators = &libraries.operators;
    let LayerConfig { topology, shape, limits, .. } = *config;
    // PCP pads each request to a multiple of twice its size.
    let tokens = limits.token_capacity() + 2 * topology.pcp() * limits.max_requests;

    let mut temporaries = (tokens + topology.block_size()) * cache_write_row(config);
    let mut workspace = SPARSE_WORKSPACE.max(UTILITY_WORKSPACE);
    // A call has the rank's own heads, those of its DCP group, or with the token split all.
    let head_counts = [config.local_heads(), config.local_heads() * topology.dcp_head_groups(), shape.heads];
    for heads in head_counts.into_iter().filter(|&heads| heads <= MAX_CALL_HEADS) {
        temporaries = temporaries.max(attention(operators, config, heads, tokens, workspace_bytes)?);
        if may_unpack_cache(operators, config, heads) {
            workspace = SPARSE_WORKSPACE + UNPACKED_CACHE;
        }
    }
    temporaries = temporaries.max(selection(operators, config, config.index_cache, tokens)?);
    // A host that writes an int8 cache may keep some layers' keys unquantised.
    if config.host_writes_cache
        && let Ok(unquantised) = selection(operators, config, CacheFormat::Auto, tokens)
    {
        temporaries = temporaries.max(unquantised);
    }
    if !libraries.kernels.as_ref().is_ok_and(|kernels| kernels.serve_topk(config.topk_columns())) {
        // No tile is larger than its step: 32 bytes for each candidate, or an f32 for each partial value.
        let widest = (32 * config.topk_columns()).max(2 * WORD * shape.heads * shape.latent_dim);
        let whole_step = (tokens * topology.dcp().max(2)).saturating_mul(widest);
        temporaries = temporaries.max(whole_step.min(TILE_BYTES) + config.topk_columns() * WORD);
    }
    if config.pooling().is_on() {
        temporaries = temporaries.max(pooling(config, tokens));
    }

    let iota_len = (config.topk_columns() + 1).max(tokens + 1).max(topology.dcp());
    Ok(ScratchSize { temporaries: temporaries + ROUNDING, workspace, iota_len })
}

/// Three f32 copies of the keys that are pooled, or the expansion of the selected pools. Both work in tiles.
fn pooling(config: &LayerConfig, tokens: usize) -> usize {
    let staged_tokens = tokens + config.index_pool * config.limits.max_requests;
    let columns = config.topk_columns();
    let whole_step =
        (staged_tokens * 3 * WORD * config.shape.index_dim).max(tokens * expansion_bytes(columns));
    whole_step.min(TILE_BYTES) + columns * WORD
}

fn may_unpack_cache(operators: &Operators, config: &LayerConfig, heads: usize) -> bool {
    config.kv_cache == CacheFormat::Int8
        && matches!(limits::attention_origin(operators, true), Ok(Origin::Renamed))
        && (heads, config.dtype, config.topology.block_size()) == (64, DType::Bf16, 128)
}

/// A new token's dense row, and its slot in a stand-in for the pages. Quantising it takes less.
fn cache_write_row(config: &LayerConfig) -> usize {
    let shape = config.shape;
    2 * (shape.latent_dim + shape.rope_dim) * config.dtype.size()
}

/// Dense queries, indices, output and statistics for a call with `heads` heads.
fn attention(
    operators: &Operators,
    config: &LayerConfig,
    heads: usize,
    tokens: usize,
    workspace_bytes: usize,
) -> Result<usize> {
    let shape = config.shape;
    let padded = limits::attention_heads(operators, &AttentionSizes::of(config, heads))?;
    let query_bytes = (shape.latent_dim + shape.rope_dim) * config.dtype.size();
    let out_bytes = shape.latent_dim * config.dtype.size();
    let all_staged = padded * (query_bytes + out_bytes + 2 * WORD) + config.topk_columns() * WORD;
    if heads > config.local_heads() {
        // Other ranks' heads lie in the workspace, queries and results alike.
        return Ok(tokens.min(workspace_bytes / (heads * (query_bytes + out_bytes))) * all_staged);
    }
    // A call on the caller's own tensors may have every token. Only a shard's results lie in the workspace.
    let direct = tokens * padded * (query_bytes + if padded > heads { out_bytes } else { 0 });
    let on_shard =
        if config.topology.dcp() > 1 { tokens.min(workspace_bytes / (heads * out_bytes)) } else { 0 };
    Ok(direct.max(on_shard * all_staged))
}

/// Dense queries and weights, their int8 form, and the results.
fn selection(
    operators: &Operators,
    config: &LayerConfig,
    format: CacheFormat,
    tokens: usize,
) -> Result<usize> {
    let LayerConfig { topology, shape, limits, dtype, .. } = *config;
    let mut sizes = IndexerSizes::of(config, format);
    let (_, mut heads) = limits::indexer(operators, &sizes)?;
    // The results, which may be fields of the workspace's records.
    let mut token_bytes = config.selected_keys() * WORD;
    sizes.scores = true;
    if topology.indexer_shards() > 1
        && let Ok((indexer, scoring_heads)) = limits::indexer(operators, &sizes)
    {
        heads = heads.max(scoring_heads);
        token_bytes += config.selected_keys() * WORD;
        if indexer == Indexer::Plain {
            // Each query gets a block table of its own.
            token_bytes += limits.max_model_len.div_ceil(topology.block_size()) * WORD;
        }
    }
    let element_bytes = dtype.size() + usize::from(sizes.int8);
    // A head's weight and its two forms of scale take at most a word each.
    token_bytes += heads * (shape.index_dim * element_bytes + 3 * WORD);
    Ok(tokens * token_bytes + WorkSplit::words(tokens) * WORD)
}
