//! Options that several commands share.

use std::path::Path;

use anyhow::Context;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::json;
use crate::memory::DType;
use crate::plan::{AttentionShape, CacheFormat, LayerConfig, Limits, Model, QuerySplit, Routes, Routing};
use crate::topology::Topology;
use crate::{Error, Result};

#[derive(clap::Args, Clone, Copy)]
#[command(next_help_heading = "Topology")]
pub(super) struct TopologyArgs {
    /// Tensor-parallel size: splits the attention heads [default: 1]
    #[arg(long, value_name = "N")]
    pub tp: Option<usize>,
    /// Prefill context-parallel size: splits a prefill's tokens [default: 1]
    #[arg(long, value_name = "N")]
    pub pcp: Option<usize>,
    /// Decode context-parallel size: splits the KV cache over existing ranks [default: 1]
    #[arg(long, value_name = "N")]
    pub dcp: Option<usize>,
    /// Tokens in a cache page
    #[arg(long, value_name = "N", default_value_t = 128)]
    pub block_size: usize,
    /// Consecutive positions that stay on one shard [default: the block size]
    #[arg(long, value_name = "N")]
    pub interleave: Option<usize>,
    /// Ranks that share one indexer cache: 1 replicates it, 0 means DCP
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub indexer_shards: usize,
}

impl TopologyArgs {
    pub fn topology(&self) -> Result<Topology> {
        Topology::new(self.tp.unwrap_or(1), self.pcp.unwrap_or(1), self.dcp.unwrap_or(1))?
            .with_blocks(self.block_size, self.interleave.unwrap_or(self.block_size))?
            .with_indexer_shards(self.indexer_shards)
    }
}

/// Parses one of `choices` by name, for library types that do not know clap.
fn one_of<T: Copy + Send + Sync>(choices: &'static [(&str, T)]) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|&(name, _)| name)).try_map(|given| {
        choices.iter().find(|(name, _)| *name == given).map(|&(_, value)| value).ok_or("unknown value")
    })
}

const DTYPES: &[(&str, DType)] = &[("bf16", DType::Bf16), ("f16", DType::F16), ("f32", DType::F32)];
const FORMATS: &[(&str, CacheFormat)] = &[("auto", CacheFormat::Auto), ("int8", CacheFormat::Int8)];
const ROUTES: &[(&str, Routes)] =
    &[("auto", Routes::Auto), ("least-bytes", Routes::LeastBytes), ("gather", Routes::Gather)];
const SPLITS: &[(&str, QuerySplit)] =
    &[("auto", QuerySplit::Auto), ("on", QuerySplit::On), ("off", QuerySplit::Off)];

/// What a layer is beside its topology and shape.
#[derive(clap::Args, Clone, Copy)]
#[command(next_help_heading = "Types and routes")]
pub(super) struct LayerArgs {
    /// The type of activations [default: bf16, or for `run` the file's]
    #[arg(long, value_parser = one_of(DTYPES))]
    pub dtype: Option<DType>,
    /// The format of the main KV cache; `auto` is the activations' type
    #[arg(long, value_name = "FORMAT", default_value = "auto", value_parser = one_of(FORMATS))]
    pub kv_cache: CacheFormat,
    /// The format of the indexer cache
    #[arg(long, value_name = "FORMAT", default_value = "auto", value_parser = one_of(FORMATS))]
    pub index_cache: CacheFormat,
    /// How queries meet sharded history; `auto` weighs bytes and latency, `gather` is vllm-ascend's way
    #[arg(long, default_value = "auto", value_parser = one_of(ROUTES))]
    pub routes: Routes,
    /// Whether ranks with the same queries divide the indexer's work; `off` is vllm-ascend's way
    #[arg(long, value_name = "WHEN", default_value = "auto", value_parser = one_of(SPLITS))]
    pub query_split: QuerySplit,
    /// The rate at which a rank receives, in GB/s
    #[arg(long, value_name = "RATE", default_value_t = Routing::default().link_gb_per_s)]
    pub link_gb_per_s: f64,
    /// The fixed cost of a collective, in microseconds
    #[arg(long, value_name = "TIME", default_value_t = Routing::default().collective_latency_us)]
    pub collective_latency_us: f64,
    /// The rate at which a rank's indexer scores, in TFLOP/s
    #[arg(long, value_name = "RATE", default_value_t = Routing::default().indexer_tflops)]
    pub indexer_tflops: f64,
}

impl LayerArgs {
    pub fn config(&self, topology: Topology, shape: AttentionShape, limits: Limits) -> Result<LayerConfig> {
        let &Self { kv_cache, index_cache, routes, query_split, .. } = self;
        let &Self { link_gb_per_s, collective_latency_us, indexer_tflops, .. } = self;
        let config = LayerConfig {
            kv_cache,
            index_cache,
            routing: Routing { routes, query_split, link_gb_per_s, collective_latency_us, indexer_tflops },
            ..LayerConfig::new(topology, shape, self.dtype.unwrap_or(DType::Bf16), limits)
        };
        config.check().map(|()| config)
    }
}

/// The same layer as vllm-ascend runs it.
pub(super) fn upstream(config: &LayerConfig) -> Result<LayerConfig> {
    Ok(LayerConfig {
        topology: config.topology.with_indexer_shards(1)?,
        routing: Routing::upstream(),
        ..*config
    })
}

pub(super) const DEFAULT_MODEL: &str = "deepseek-v3.2";
pub(super) const MODEL_HELP: &str =
    "deepseek-v3.2, glm-5, glm-5.2, or a Hugging Face config.json or its folder";

/// The model that `--model` names.
pub(super) fn model(name_or_path: &Path) -> anyhow::Result<Model> {
    if let Ok(model) = Model::named(&name_or_path.to_string_lossy()) {
        return Ok(model);
    }
    if name_or_path != "-" && !name_or_path.exists() {
        let (given, names) = (name_or_path.display(), Model::NAMES.join(", "));
        return Err(
            Error::invalid("model", format_args!("`{given}` is neither a file nor one of {names}")).into()
        );
    }
    let path = if name_or_path.is_dir() { &name_or_path.join("config.json") } else { name_or_path };
    Model::from_config_json(&json::read_text(path)?).with_context(|| json::origin(path))
}

/// Parses a token count, in which `k` stands for 1024 and `m` for 1024 k.
pub(super) fn token_count(text: &str) -> Result<usize, String> {
    let text = text.to_lowercase();
    let scaled = |suffix, unit| Some((text.strip_suffix(suffix)?, unit));
    let (digits, unit) = scaled('k', 1 << 10).or(scaled('m', 1 << 20)).unwrap_or((&text, 1));
    let count = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(unit));
    count.ok_or_else(|| "expected a whole number of tokens, such as 4096, 128k or 1m".to_owned())
}

/// The activations' type and any quantised cache, as part of a report's line.
pub(super) fn describe_types(config: &LayerConfig) -> String {
    let int8 = |format, cache| if format == CacheFormat::Int8 { cache } else { "" };
    let (main, index) =
        (int8(config.kv_cache, ", int8 KV cache"), int8(config.index_cache, ", int8 indexer cache"));
    format!("{}{main}{index}", config.dtype)
}

pub(super) fn describe_shape(shape: &AttentionShape) -> String {
    let AttentionShape { heads, latent_dim, rope_dim, index_heads, index_dim, topk, .. } = shape;
    format!("{heads} heads x ({latent_dim} + {rope_dim}), indexer {index_heads} x {index_dim}, top {topk}")
}

/// The sizes and the paging, as one line of a report.
pub(super) fn describe(topology: &Topology) -> String {
    let indexer = match topology.indexer_shards() {
        1 => "indexer cache replicated".to_owned(),
        shards => format!("indexer cache in {shards} shards"),
    };
    let (block_size, interleave) = (topology.block_size(), topology.interleave());
    let (tp, pcp, dcp) = (topology.tp(), topology.pcp(), topology.dcp());
    format!("TP{tp}/PCP{pcp}/DCP{dcp}, block size {block_size}, interleave {interleave}, {indexer}")
}
