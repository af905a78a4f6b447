//! What the loaded operators can serve, and the remedy where they cannot.

use std::fmt::Display;

use super::Options;
use crate::backend::Support;
use crate::cann::{
    AttentionCall, IndexerCall, Job, Operators, Origin, PackedAttention, PagedRows, QuantIndexer, Softmax,
    Type, installed,
};
use crate::config::{CacheFormat, LayerConfig, MAX_CALL_HEADS, QUANT_GROUP, TokenSplit};
use crate::error::{Error, Result};
use crate::memory::DType;

/// The most shards, and the longest interleave.
pub const MAX_COUNT: usize = 1 << 24;
const LATENT_DIM: usize = 512;
const ROPE_DIM: usize = 64;
const INDEX_DIM: usize = 128;
const MAX_INDEX_HEADS: usize = 64;

/// The remedy where an operator package is lacking or too old.
fn newer_package(operators: &Operators) -> &str {
    let usual = "put the operator package of vllm-ascend 0.35 in ASCEND_CUSTOM_OPP_PATH";
    operators.passed_over.first().map_or(usual, String::as_str)
}

fn require(holds: bool, what: impl Display, remedy: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::unsupported(format_args!("{what} on an NPU"), remedy)) }
}

pub fn activations(dtype: DType) -> Result<()> {
    require(matches!(dtype, DType::Bf16 | DType::F16), format_args!("dtype {dtype}"), "use bf16 or f16")
}

pub fn whole_groups(width: usize) -> Result<()> {
    let remedy = format_args!("use a multiple of {QUANT_GROUP}");
    require(width.is_multiple_of(QUANT_GROUP), format_args!("an int8 cache of latent_dim {width}"), remedy)
}

fn pages(block_size: usize) -> Result<()> {
    let holds = block_size.is_multiple_of(16) && block_size <= 1024;
    require(holds, format_args!("block_size {block_size}"), "use a multiple of 16, up to 1024")
}

/// Pools make the indexer cache's pages smaller than the block size.
fn pooled_pages(config: &LayerConfig) -> Result<()> {
    let cache = config.index_layout();
    let pool = cache.pooling.size;
    let block_size = config.topology.block_size();
    let keys = cache.sharding.block_rows();
    let pages_a_block = config.topology.indexer_sharding().pages_per_block();
    let fits = |size: &usize| size.is_multiple_of(pool) && (size / pool * pages_a_block).is_multiple_of(16);
    let least = (16..).step_by(16).find(fits).expect("16 pools fit");
    require(
        keys.is_multiple_of(16),
        format_args!("block_size {block_size} with pools of {pool} index keys"),
        format_args!(
            "a block then has {keys} keys on a rank, but the indexer takes multiples of 16; use a multiple of {least}"
        ),
    )
}

fn fixed_width(name: &str, width: usize, only: usize) -> Result<()> {
    require(
        width == only,
        format_args!("{name} {width}"),
        format_args!("its operators take {only}; use the cpu backend"),
    )
}

pub fn built_in_merge(shards: usize, width: usize) -> Result<()> {
    require(
        shards <= 128 && width <= LATENT_DIM && width.is_multiple_of(8),
        format_args!("merging {shards} partial results of width {width} with built-in operators"),
        "they take 128, of a multiple of 8 up to 512; run `ascend-sfa build-kernels`",
    )
}

pub struct AttentionSizes {
    pub dtype: DType,
    pub heads: usize,
    pub latent_dim: usize,
    pub rope_dim: usize,
    pub block_size: usize,
    pub packed: bool,
    pub lse: bool,
}

pub fn attention_origin(operators: &Operators, packed: bool) -> Result<Origin> {
    Ok(match packed {
        false => installed(&operators.attention)?.origin,
        true => match installed(&operators.packed_attention)? {
            PackedAttention::WithLse(found) => found.origin,
            PackedAttention::WithoutLse(found) => found.origin,
        },
    })
}

/// The heads that the attention operator must be given: those asked for, and zeros up to a count that it
/// takes.
pub fn attention_heads(operators: &Operators, sizes: &AttentionSizes) -> Result<usize> {
    let &AttentionSizes { dtype, heads, latent_dim, rope_dim, block_size, packed, lse } = sizes;
    activations(dtype)?;
    fixed_width("latent_dim", latent_dim, LATENT_DIM)?;
    pages(block_size)?;
    let origin = attention_origin(operators, packed)?;
    match rope_dim {
        0 => require(origin == Origin::Renamed, "rope_dim 0 with these operators", newer_package(operators))?,
        _ => fixed_width("rope_dim", rope_dim, ROPE_DIM)?,
    }
    let remedy = format_args!("its operators take {MAX_CALL_HEADS}; raise TP, or lower DCP");
    require(heads <= MAX_CALL_HEADS, format_args!("attention over {heads} heads at once"), remedy)?;
    require(
        !lse || origin != Origin::BuiltIn,
        "log-sum-exp from CANN's built-in attention, which DCP needs,",
        format_args!("use DCP 1, or {}", newer_package(operators)),
    )?;
    Ok(match (origin, packed) {
        (Origin::Renamed, true) => heads,
        (Origin::Renamed | Origin::Package, false) if heads <= 64 => heads,
        _ => heads.next_power_of_two(),
    })
}

impl AttentionSizes {
    /// A layer's call with `heads` heads.
    pub fn of(config: &LayerConfig, heads: usize) -> Self {
        Self {
            dtype: config.dtype,
            heads,
            latent_dim: config.shape.latent_dim,
            rope_dim: config.shape.rope_dim,
            block_size: config.topology.block_size(),
            packed: config.kv_cache == CacheFormat::Int8,
            lse: config.topology.dcp() > 1,
        }
    }
}

pub struct IndexerSizes {
    pub heads: usize,
    pub width: usize,
    pub topk: usize,
    pub block_size: usize,
    pub int8: bool,
    pub scores: bool,
}

impl IndexerSizes {
    /// A layer's call without scores, on a cache of this format.
    pub fn of(config: &LayerConfig, format: CacheFormat) -> Self {
        Self {
            heads: config.shape.index_heads,
            width: config.shape.index_dim,
            topk: config.selected_keys(),
            block_size: config.index_layout().sharding.page_rows(),
            int8: format == CacheFormat::Int8,
            scores: false,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Indexer {
    Plain,
    Quant,
    Scoring,
}

/// The operator to use, and the heads that it must be given.
pub fn indexer(operators: &Operators, sizes: &IndexerSizes) -> Result<(Indexer, usize)> {
    let &IndexerSizes { heads, width, topk, block_size, int8, scores } = sizes;
    fixed_width("index_dim", width, INDEX_DIM)?;
    pages(block_size)?;
    let remedy = format_args!("its indexers take {MAX_INDEX_HEADS}; use the cpu backend");
    require(heads <= MAX_INDEX_HEADS, format_args!("index_heads {heads}"), remedy)?;
    require(
        topk <= 2048 || (!int8 && topk <= 8192 && topk.is_multiple_of(1024)),
        format_args!("topk {topk}"),
        "use at most 2048, or with an unquantised indexer cache a multiple of 1024 up to 8192",
    )?;
    if !int8 {
        let origin = installed(&operators.indexer)?.origin;
        let remedy = "gather the keys, or use an int8 indexer cache with the operators of vllm-ascend 0.35";
        require(!scores || origin != Origin::BuiltIn, "scores from CANN's built-in indexer", remedy)?;
        return Ok((Indexer::Plain, heads));
    }
    if scores || (operators.quant_indexer.is_err() && operators.scoring_indexer.is_ok()) {
        return installed(&operators.scoring_indexer).map(|_| (Indexer::Scoring, heads.next_multiple_of(32)));
    }
    Ok(match installed(&operators.quant_indexer)? {
        QuantIndexer::BuiltIn(_) => (Indexer::Quant, heads),
        QuantIndexer::Package(_) => (Indexer::Quant, MAX_INDEX_HEADS),
    })
}

pub fn accept(job: &mut Job<'_>, config: &LayerConfig, options: Options) -> Result<Support> {
    let LayerConfig { topology, shape, dtype, .. } = *config;
    let operators = &job.libraries().operators;
    let attention = AttentionSizes::of(config, config.local_heads() * topology.dcp_head_groups());
    attention_heads(operators, &attention)?;
    if config.token_split == TokenSplit::On {
        let what = format_args!("the token split of {} heads", shape.heads);
        require(
            shape.heads <= MAX_CALL_HEADS,
            what,
            format_args!("its operators take {MAX_CALL_HEADS}; turn it off"),
        )?;
    }
    pooled_pages(config)?;
    indexer(operators, &IndexerSizes::of(config, config.index_cache))?;
    if job.libraries().kernels.is_err() {
        built_in_merge(topology.dcp(), shape.latent_dim)?;
    }
    // A package that reuses CANN's name may also have kept its refusal of log-sum-exp over a paged cache.
    if attention.lse && !attention.packed && attention_origin(operators, false)? == Origin::Package {
        let package = newer_package(operators);
        let remedy = format_args!("DCP needs log-sum-exp over a paged cache: use DCP 1, or {package}");
        probe(job, dtype.into(), probe_attention, remedy)?;
    }
    Ok(Support { index_scores: topology.indexer_shards() > 1 && merges_by_scores(job, config, options)? })
}

/// Whether indexer shards may score their own keys and merge the candidates. If not, the keys are gathered.
fn merges_by_scores(job: &mut Job<'_>, config: &LayerConfig, options: Options) -> Result<bool> {
    let dtype = config.dtype;
    let sizes = IndexerSizes { scores: true, ..IndexerSizes::of(config, config.index_cache) };
    let gathered = "the sharded indexer cache is gathered for each step, because";
    match indexer(&job.libraries().operators, &sizes) {
        _ if options.gather_index_keys => log::info!("{gathered} the options ask for it"),
        Err(_) => log::warn!("{gathered} the loaded indexer returns no scores"),
        Ok((Indexer::Plain, _)) if !options.merge_rounded_scores => log::warn!(
            "{gathered} the loaded indexer rounds its scores to {dtype}; the option `merge_rounded_scores` \
             moves fewer bytes, but may select other keys than one device"
        ),
        Ok((Indexer::Plain, _)) => {
            let remedy = "Merging indexer shards needs scores: leave out `merge_rounded_scores`";
            probe(job, dtype.into(), probe_indexer, remedy)?;
            log::warn!(
                "indexer shards merge their candidates by {dtype} scores, as `merge_rounded_scores` allows, \
                 so keys that tie after that rounding may be chosen differently than on one device"
            );
            return Ok(true);
        }
        Ok(_) => {
            log::info!("indexer shards merge their candidates by exact f32 scores");
            return Ok(true);
        }
    }
    Ok(false)
}

/// Has the operator check a one-token call, without launching it.
///
/// A failure is final. Falling back instead would let one rank's passing fault change its collectives.
fn probe(
    job: &mut Job<'_>,
    dtype: Type,
    call: fn(&mut Job<'_>, Type, PagedRows) -> Result<()>,
    remedy: impl Display,
) -> Result<()> {
    let block_table = job.temporary(Type::I32, &[1, 1])?;
    let lens = block_table.reshape(&[1]);
    job.probing = true;
    let verdict =
        call(job, dtype, PagedRows { block_table, cum_query_lens: lens, seq_lens: lens, causal: false });
    job.probing = false;
    verdict.map_err(|error| match error {
        Error::Device { call, code, message } => {
            Error::Device { call, code, message: format!("{message}. {remedy}") }
        }
        error => error,
    })
}

fn probe_attention(job: &mut Job<'_>, dtype: Type, rows: PagedRows) -> Result<()> {
    let call = AttentionCall {
        q: job.temporary(dtype, &[1, 1, LATENT_DIM])?,
        keys: job.temporary(dtype, &[1, 16, 1, LATENT_DIM])?,
        rope: Some((job.temporary(dtype, &[1, 1, ROPE_DIM])?, job.temporary(dtype, &[1, 16, 1, ROPE_DIM])?)),
        indices: job.temporary(Type::I32, &[1, 1, 16])?,
        rows,
        scale: 1.0,
        out: job.temporary(dtype, &[1, 1, LATENT_DIM])?,
        softmax: Some(Softmax {
            max: job.temporary(Type::F32, &[1; 3])?,
            sum: job.temporary(Type::F32, &[1; 3])?,
        }),
    };
    job.attention(&call)
}

fn probe_indexer(job: &mut Job<'_>, dtype: Type, rows: PagedRows) -> Result<()> {
    let call = IndexerCall {
        q: job.temporary(dtype, &[1, MAX_INDEX_HEADS, INDEX_DIM])?,
        weights: job.temporary(dtype, &[1, MAX_INDEX_HEADS])?,
        keys: job.temporary(dtype, &[1, 16, 1, INDEX_DIM])?,
        rows,
        indices: job.temporary(Type::I32, &[1, 1, 16])?,
        scores: Some(job.temporary(dtype, &[1, 1, 16])?),
    };
    job.indexer(&call)
}
