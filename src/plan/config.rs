//! What a layer is: its shape, cache formats, capacities and routing policy.

use crate::error::{Result, ensure, ensure_size};
use crate::memory::DType;
use crate::topology::Topology;

/// The longest request, in tokens.
pub const MAX_POSITIONS: usize = 1 << 26;
/// The most tokens in one step.
pub const MAX_STEP_TOKENS: usize = 1 << 22;
/// The most requests in one step.
pub const MAX_STEP_REQUESTS: usize = 1 << 16;
/// The most draft tokens of a request in one step.
pub const MAX_SPECULATIVE_TOKENS: usize = 255;
/// The largest head count or width.
pub const MAX_WIDTH: usize = 1 << 14;
/// The largest top-k.
pub const MAX_TOPK: usize = 1 << 16;

/// The latent values that share one scale in an int8 cache row.
pub(crate) const QUANT_GROUP: usize = 128;

/// The sizes of one attention layer, before any split.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionShape {
    /// Attention heads over all TP ranks.
    pub heads: usize,
    /// The width of a latent row (`kv_lora_rank`).
    pub latent_dim: usize,
    /// The width of a rotated key (`qk_rope_head_dim`). May be 0.
    pub rope_dim: usize,
    /// Indexer heads, which every rank has in full.
    pub index_heads: usize,
    /// The width of an indexer key.
    pub index_dim: usize,
    /// The keys that each query attends to.
    pub topk: usize,
    /// The factor on attention logits.
    pub scale: f32,
}

impl AttentionShape {
    pub(crate) fn check(&self) -> Result<()> {
        ensure_size("heads", self.heads, MAX_WIDTH)?;
        ensure_size("latent_dim", self.latent_dim, MAX_WIDTH)?;
        ensure!(self.rope_dim <= MAX_WIDTH, "rope_dim", "must be at most {MAX_WIDTH}, got {}", self.rope_dim);
        ensure_size("index_heads", self.index_heads, MAX_WIDTH)?;
        ensure_size("index_dim", self.index_dim, MAX_WIDTH)?;
        ensure_size("topk", self.topk, MAX_TOPK)?;
        ensure!(
            self.scale.is_finite() && self.scale > 0.0,
            "scale",
            "must be positive and finite, got {}",
            self.scale
        );
        Ok(())
    }
}

/// How a cache stores its rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CacheFormat {
    /// In the activation type.
    #[default]
    Auto,
    /// As int8 with scales, in the vendor's layout.
    Int8,
}

/// One tensor of a paged cache, shaped `[pages, block_size, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plane {
    /// What it holds: `latent`, `rope`, `packed`, `index_key` or `index_scale`.
    pub name: &'static str,
    /// Its element type.
    pub dtype: DType,
    /// The elements of one token.
    pub width: usize,
}

impl Plane {
    /// The bytes of one token.
    pub fn row_bytes(&self) -> usize {
        self.width * self.dtype.size()
    }
}

/// The largest step that buffers are sized for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The scheduler's token budget for a step (`max_num_batched_tokens`).
    pub max_tokens: usize,
    /// The most requests in a step, padding ones included (`max_num_seqs`).
    pub max_requests: usize,
    /// The longest request.
    pub max_model_len: usize,
    /// The most draft tokens of a request in a step.
    pub speculative_tokens: usize,
    /// The block ids that the caches hold, if known. A larger id is refused.
    pub num_blocks: Option<usize>,
}

impl Limits {
    /// Limits without speculation, for caches of unknown size.
    pub fn new(max_tokens: usize, max_requests: usize, max_model_len: usize) -> Self {
        Self { max_tokens, max_requests, max_model_len, speculative_tokens: 0, num_blocks: None }
    }

    /// The tokens that every buffer has room for. Draft steps add tokens that the budget does not count.
    pub fn token_capacity(&self) -> usize {
        let drafts = self.speculative_tokens.saturating_sub(1).saturating_mul(self.max_requests);
        self.max_tokens.saturating_add(drafts)
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure_size("max_tokens", self.max_tokens, MAX_STEP_TOKENS)?;
        ensure_size("max_requests", self.max_requests, MAX_STEP_REQUESTS)?;
        ensure_size("max_model_len", self.max_model_len, MAX_POSITIONS)?;
        let drafts = self.speculative_tokens;
        ensure!(
            drafts <= MAX_SPECULATIVE_TOKENS,
            "num_speculative_tokens",
            "must be at most {MAX_SPECULATIVE_TOKENS}, got {drafts}"
        );
        self.num_blocks.map_or(Ok(()), |blocks| ensure_size("num_blocks", blocks, 1 << 31))
    }
}

/// How each request's queries meet its sharded history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Routes {
    /// The least estimated time, from bytes, link rate and collective latency.
    #[default]
    Auto,
    /// The fewest bytes.
    LeastBytes,
    /// As vllm-ascend does: a step with any prefill gathers the history of every request.
    Gather,
}

/// Whether ranks that hold the same queries divide the indexer's work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QuerySplit {
    /// Where the scoring saved outweighs gathering the indices.
    #[default]
    Auto,
    /// Always: each query-key pair has one scorer.
    On,
    /// Never.
    Off,
}

/// The policy that picks routes, and the figures that it weighs. Every rank must use the same.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Routing {
    /// How queries meet history.
    pub routes: Routes,
    /// Whether indexer work is divided.
    pub query_split: QuerySplit,
    /// The rate at which a rank receives, in GB/s. Default 100.
    pub link_gb_per_s: f64,
    /// The fixed cost of a collective, in microseconds. Default 30.
    pub collective_latency_us: f64,
    /// The rate at which a rank's indexer scores, in TFLOP/s. Default 50.
    pub indexer_tflops: f64,
}

impl Default for Routing {
    fn default() -> Self {
        Self::new(Routes::Auto, QuerySplit::Auto)
    }
}

impl Routing {
    /// A policy with the default figures.
    pub fn new(routes: Routes, query_split: QuerySplit) -> Self {
        Self { routes, query_split, link_gb_per_s: 100.0, collective_latency_us: 30.0, indexer_tflops: 50.0 }
    }

    /// vllm-ascend's behaviour.
    pub fn upstream() -> Self {
        Self::new(Routes::Gather, QuerySplit::Off)
    }

    fn check(&self) -> Result<()> {
        for (field, rate) in [("link_gb_per_s", self.link_gb_per_s), ("indexer_tflops", self.indexer_tflops)]
        {
            ensure!(rate.is_finite() && rate > 0.0, field, "must be positive and finite, got {rate}");
        }
        let latency = self.collective_latency_us;
        ensure!(
            latency.is_finite() && latency >= 0.0,
            "collective_latency_us",
            "must be 0 or more, got {latency}"
        );
        Ok(())
    }
}

/// Everything that the ranks of a stage must agree on.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerConfig {
    /// The ranks and their paging.
    pub topology: Topology,
    /// The layer's sizes.
    pub shape: AttentionShape,
    /// The type of activations.
    pub dtype: DType,
    /// The largest step.
    pub limits: Limits,
    /// The format of the main cache.
    pub kv_cache: CacheFormat,
    /// The format of the indexer cache.
    pub index_cache: CacheFormat,
    /// The routing policy.
    pub routing: Routing,
    /// The host program exchanges new tokens and writes both caches itself, so the layer reads only the caches.
    pub host_writes_cache: bool,
}

impl LayerConfig {
    /// A layer with unquantised caches and automatic routes.
    pub fn new(topology: Topology, shape: AttentionShape, dtype: DType, limits: Limits) -> Self {
        let (kv_cache, index_cache, routing) = Default::default();
        Self { topology, shape, dtype, limits, kv_cache, index_cache, routing, host_writes_cache: false }
    }

    /// Checks every field, and that TP divides the heads.
    pub fn check(&self) -> Result<()> {
        self.shape.check()?;
        self.limits.check()?;
        self.routing.check()?;
        ensure!(self.dtype.is_float(), "dtype", "must be bf16, f16 or f32, got {}", self.dtype);
        let (heads, tp) = (self.shape.heads, self.topology.tp());
        ensure!(heads.is_multiple_of(tp), "heads", "TP = {tp} must divide the {heads} attention heads");
        Ok(())
    }

    /// The attention heads of one rank.
    pub fn local_heads(&self) -> usize {
        self.shape.heads / self.topology.tp()
    }

    /// The tensors of the main cache: latent and rope, latent alone at rope width 0, or one packed int8 tensor.
    ///
    /// A packed row is the int8 latent, the rope values unquantised, then an f32 scale for each 128 latent values.
    pub fn main_planes(&self) -> impl Iterator<Item = Plane> + Clone + use<> {
        let AttentionShape { latent_dim, rope_dim, .. } = self.shape;
        let plane = |name, dtype, width| Plane { name, dtype, width };
        let planes = match self.kv_cache {
            CacheFormat::Auto => {
                [plane("latent", self.dtype, latent_dim), plane("rope", self.dtype, rope_dim)]
            }
            CacheFormat::Int8 => [
                plane("packed", DType::I8, packed_row_bytes(latent_dim, rope_dim, self.dtype)),
                plane("rope", self.dtype, 0),
            ],
        };
        planes.into_iter().filter(|plane| plane.width > 0)
    }

    /// The tensors of the indexer cache: the keys, and with int8 an f16 scale for each.
    pub fn index_planes(&self) -> impl Iterator<Item = Plane> + Clone + use<> {
        let quantised = self.index_cache == CacheFormat::Int8;
        let dtype = if quantised { DType::I8 } else { self.dtype };
        let keys = Plane { name: "index_key", dtype, width: self.shape.index_dim };
        [keys].into_iter().chain(quantised.then_some(Plane {
            name: "index_scale",
            dtype: DType::F16,
            width: 1,
        }))
    }
}

/// The bytes of a packed int8 cache row: 656 for DeepSeek-V3.2 in bf16.
pub(crate) fn packed_row_bytes(latent_dim: usize, rope_dim: usize, dtype: DType) -> usize {
    latent_dim + rope_dim * dtype.size() + latent_dim.div_ceil(QUANT_GROUP) * size_of::<f32>()
}
