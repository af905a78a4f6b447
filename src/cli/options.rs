//! Options that several commands share.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use anyhow::Context;
use clap::builder::{PathBufValueParser, PossibleValuesParser, TypedValueParser};
use strum::VariantNames;

use super::json;
use crate::memory::DType;
use crate::plan::{
    AttentionShape, CacheFormat, Hardware, LayerConfig, Limits, Model, QuerySplit, Routes, Routing,
    TokenSplit,
};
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

/// Parses a library enum by the names of its variants.
fn named<T>() -> impl TypedValueParser<Value = T>
where
    T: FromStr<Err = strum::ParseError> + VariantNames + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse::<T>())
}

fn float_type() -> impl TypedValueParser<Value = DType> {
    PossibleValuesParser::new(["bf16", "f16", "f32"]).try_map(|name| name.parse::<DType>())
}

/// What a layer is beside its topology and shape.
#[derive(clap::Args, Clone, Copy)]
#[command(next_help_heading = "Types and routes")]
pub(super) struct LayerArgs {
    /// The type of activations [default: bf16, or for `run` the file's]
    #[arg(long, value_parser = float_type())]
    pub dtype: Option<DType>,
    /// The format of the main KV cache; `auto` is the activations' type
    #[arg(long, value_name = "FORMAT", default_value = "auto", value_parser = named::<CacheFormat>())]
    pub kv_cache: CacheFormat,
    /// The format of the indexer cache
    #[arg(long, value_name = "FORMAT", default_value = "auto", value_parser = named::<CacheFormat>())]
    pub index_cache: CacheFormat,
    /// How queries meet sharded history; `auto` takes the least modelled time, `gather` is vllm-ascend's way
    #[arg(long, default_value = "auto", value_parser = named::<Routes>())]
    pub routes: Routes,
    /// Whether ranks with the same queries divide the indexer's work; `off` is vllm-ascend's way
    #[arg(long, value_name = "WHEN", default_value = "auto", value_parser = named::<QuerySplit>())]
    pub query_split: QuerySplit,
    /// Whether a TP group swaps heads for tokens to attend; `auto` does so only with `--routes auto`
    #[arg(long, value_name = "WHEN", default_value = "auto", value_parser = named::<TokenSplit>())]
    pub token_split: TokenSplit,
    /// Keep each request's output bits independent of the rest of the batch
    #[arg(long)]
    pub batch_invariant: bool,
    /// The most workspace that a rank may hold, in bytes or with k, m or g [default: 512m, and under DCP room to
    /// gather the longest request]
    #[arg(long, value_name = "SIZE", value_parser = byte_count)]
    pub workspace: Option<usize>,
    /// The time model: a2, a3, or a file from `bench --calibrate` [default: the NPU's, or a3]
    #[arg(long, value_name = "NAME|FILE", value_parser = PathBufValueParser::new().try_map(|path| Hardware::open(&path)))]
    pub hardware: Option<Hardware>,
    /// The rate at which a rank receives, in GB/s [default: the time model's]
    #[arg(long, value_name = "RATE")]
    pub link_gb_per_s: Option<f64>,
    /// The fixed cost of a collective, in microseconds [default: the time model's]
    #[arg(long, value_name = "TIME")]
    pub collective_latency_us: Option<f64>,
    /// The rate at which a rank's indexer scores, in TFLOP/s [default: the time model's]
    #[arg(long, value_name = "RATE")]
    pub indexer_tflops: Option<f64>,
}

/// What a model or a run file says of a layer.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct LayerSizes {
    pub shape: AttentionShape,
    pub index_pool: usize,
}

impl From<&Model> for LayerSizes {
    fn from(model: &Model) -> Self {
        Self { shape: model.shape, index_pool: model.index_pool }
    }
}

impl From<&LayerConfig> for LayerSizes {
    fn from(config: &LayerConfig) -> Self {
        Self { shape: config.shape, index_pool: config.index_pool }
    }
}

impl fmt::Display for LayerSizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let AttentionShape { heads, latent_dim, rope_dim, index_heads, index_dim, topk, .. } = self.shape;
        write!(
            f,
            "{heads} heads x ({latent_dim} + {rope_dim}), indexer {index_heads} x {index_dim}, top {topk}"
        )?;
        if self.index_pool > 1 { write!(f, " in pools of {}", self.index_pool) } else { Ok(()) }
    }
}

impl LayerArgs {
    pub fn config(&self, topology: Topology, sizes: LayerSizes, limits: Limits) -> Result<LayerConfig> {
        let routing = Routing::new(self.routes, self.query_split);
        let config = LayerConfig {
            kv_cache: self.kv_cache,
            index_cache: self.index_cache,
            index_pool: sizes.index_pool,
            routing: routing.with_figures(
                self.link_gb_per_s,
                self.collective_latency_us,
                self.indexer_tflops,
            ),
            token_split: self.token_split,
            batch_invariant: self.batch_invariant,
            workspace_bytes: self.workspace,
            hardware: self.hardware,
            ..LayerConfig::new(topology, sizes.shape, self.dtype.unwrap_or(DType::Bf16), limits)
        };
        config.check().map(|()| config)
    }
}

/// Of the NPU's indexers, only the int8 one returns scores that are exact enough to merge.
pub(super) fn npu_returns_scores(config: &LayerConfig) -> bool {
    config.index_cache == CacheFormat::Int8
}

/// The same layer as vllm-ascend runs it.
pub(super) fn upstream(config: &LayerConfig) -> Result<LayerConfig> {
    Ok(LayerConfig {
        topology: config.topology.with_indexer_shards(1)?,
        routing: Routing { routes: Routes::Gather, query_split: QuerySplit::Off, ..config.routing },
        token_split: TokenSplit::Off,
        batch_invariant: false,
        workspace_bytes: None,
        ..*config
    })
}

pub(super) const DEFAULT_MODEL: &str = "deepseek-v3.2";
pub(super) const MODEL_HELP: &str =
    "deepseek-v3.2, glm-5, glm-5.2, glm-5.3-flash, or a Hugging Face config.json or its folder";

/// The model that `--model` names.
pub(super) fn model(name_or_path: &Path) -> anyhow::Result<Model> {
    if let Ok(model) = Model::named(&name_or_path.to_string_lossy()) {
        return Ok(model);
    }
    if name_or_path != "-" && !name_or_path.exists() {
        let given = name_or_path.display();
        let names = Model::NAMES.join(", ");
        return Err(
            Error::invalid("model", format_args!("`{given}` is neither a file nor one of {names}")).into()
        );
    }
    let path = if name_or_path.is_dir() { &name_or_path.join("config.json") } else { name_or_path };
    Model::from_config_json(&json::read_text(path)?).with_context(|| json::origin(path))
}

/// Parses a whole number, in which `k` stands for 1024, `m` for 1024 k and `g` for 1024 m.
fn scaled_count(text: &str) -> Option<usize> {
    let text = text.to_lowercase();
    let scaled = |suffix, unit| Some((text.strip_suffix(suffix)?, unit));
    let (digits, unit) =
        scaled('k', 1 << 10).or(scaled('m', 1 << 20)).or(scaled('g', 1 << 30)).unwrap_or((&text, 1));
    digits.parse::<usize>().ok()?.checked_mul(unit)
}

pub(super) fn token_count(text: &str) -> Result<usize, &'static str> {
    scaled_count(text).ok_or("expected a whole number of tokens, such as 4096, 128k or 1m")
}

fn byte_count(text: &str) -> Result<usize, &'static str> {
    scaled_count(text).ok_or("expected a whole number of bytes, such as 700000000, 384m or 2g")
}

/// The activations' type and any quantised cache, as part of a report's line.
pub(super) fn describe_types(config: &LayerConfig) -> String {
    let int8 = |format, cache| if format == CacheFormat::Int8 { cache } else { "" };
    let main = int8(config.kv_cache, ", int8 KV cache");
    let index = int8(config.index_cache, ", int8 indexer cache");
    format!("{}{main}{index}", config.dtype)
}

/// The sizes and the paging, as one line of a report.
pub(super) fn describe(topology: &Topology) -> String {
    let indexer = match topology.indexer_shards() {
        1 => "indexer cache replicated".to_owned(),
        shards => format!("indexer cache in {shards} shards"),
    };
    let block_size = topology.block_size();
    let interleave = topology.interleave();
    let tp = topology.tp();
    let pcp = topology.pcp();
    let dcp = topology.dcp();
    format!("TP{tp}/PCP{pcp}/DCP{dcp}, block size {block_size}, interleave {interleave}, {indexer}")
}
