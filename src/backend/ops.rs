//! The arguments of the larger operations, and the shape checks that every backend shares.

use crate::config::{MAX_TOPK, MAX_WIDTH, packed_row_bytes};
use crate::error::{Result, ensure, ensure_size};
use crate::memory::{DType, Device, View};

/// Runs of consecutive queries, each over one sequence of keys in a paged cache.
///
/// A row may have no queries, or length 0, anywhere in the list. Its table entries are then never read, nor are
/// those past a row's length. Queries past the last row see no keys.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    /// `[R,columns]`: the pages of each row's keys.
    pub block_table: View<'a>,
    /// `[R]`: where each row's queries end.
    pub cum_query_lens: View<'a>,
    /// `[R]`: each row's keys. Causally, query `i` of `q` sees the first `seq_len - q + i + 1`, or none.
    pub seq_lens: View<'a>,
    /// What the plan knows of the lengths, which spares a device clearing outputs that no row writes.
    pub(crate) coverage: Coverage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Coverage {
    Unknown,
    /// Every query lies in a row.
    InRows,
    /// And by the causal rule it sees a key.
    SeeKeys,
}

/// A paged indexer cache.
#[derive(Clone, Copy, Debug)]
pub struct IndexKeys<'a> {
    /// `[pages,block_size,Di]`, in the queries' type or int8.
    pub keys: View<'a>,
    /// f16 `[pages,block_size,1]`, with int8 keys. Each query head is then quantised as a key is.
    pub scales: Option<View<'a>>,
}

/// Each query's key count, where the causal rule cannot express it, as on an interleaved shard.
#[derive(Clone, Copy, Debug)]
pub struct Visible<'a> {
    /// `[T]`: the leading keys of its row that each query sees, at most the row's length.
    pub counts: View<'a>,
    /// `[T]`: each query's row, for backends that must give each query a row of its own.
    pub rows: View<'a>,
}

/// `score[t,s] = sum over h of weights[t,h] * relu(q[t,h] . key[s])`, then the K best visible `s`.
///
/// Host backends order by score descending, then position ascending; -0.0 ties with 0.0, and NaN with -inf.
#[derive(Clone, Copy, Debug)]
pub struct Select<'a> {
    /// `[T,Hi,Di]`.
    pub q: View<'a>,
    /// `[T,Hi]`, in the queries' type or f32.
    pub weights: View<'a>,
    /// The keys.
    pub cache: IndexKeys<'a>,
    /// Which keys each query may see.
    pub rows: Rows<'a>,
    /// Replaces the causal rule.
    pub visible: Option<Visible<'a>>,
    /// Output, int32 `[T,K]`: positions in the row, valid ones first, then -1.
    pub indices: View<'a>,
    /// Output, f32 `[T,K]`: their scores, up to a positive factor that is the same on every rank, then -inf.
    /// Pairs need not be sorted.
    pub scores: Option<View<'a>>,
    /// The visible pairs by the plan, for the count of a backend whose lengths are out of the host's reach.
    pub planned_pairs: u64,
}

/// The best K of the shards' candidates, in the order of [`Select`].
#[derive(Clone, Copy, Debug)]
pub struct MergeCandidates<'a> {
    /// int32 `[S,T,K]`: what this backend's `select` gave on each shard, as local positions.
    pub candidates: View<'a>,
    /// f32 `[S,T,K]`: their scores.
    pub scores: View<'a>,
    /// Local position `y` of shard `s` is position `(y / interleave * S + s) * interleave + y % interleave`.
    pub interleave: usize,
    /// Output, int32 `[T,K]`: global positions, valid ones first, then -1.
    pub indices: View<'a>,
}

/// Turns each query's selected pools into its row of positions.
///
/// ```text
/// | the P positions of pools[t,0] | ... of pools[t,N-1] | P - 1 from tail_starts[t] |, then -1 from lengths[t] on
/// ```
///
/// A query that sees fewer than N pools selects them all. The -1 in column `n` then stands for pool `n`, which puts
/// the unfinished pool straight after the others.
#[derive(Clone, Copy, Debug)]
pub struct ExpandPools<'a> {
    /// int32 `[T,N]`, valid ones first, then -1.
    pub pools: View<'a>,
    /// P.
    pub size: usize,
    /// int32 `[T]`.
    pub tail_starts: View<'a>,
    /// int32 `[T]`.
    pub lengths: View<'a>,
    /// Whether every query is known to see N pools or more.
    pub all_full: bool,
    /// Output, int32 `[T,(N+1)*P-1]`.
    pub indices: View<'a>,
}

/// A paged main cache.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum MainKeys<'a> {
    /// In the queries' type.
    Plain {
        /// `[pages,block_size,Dc]`.
        latent: View<'a>,
        /// `[pages,block_size,Dr]`; none at rope width 0.
        rope: Option<View<'a>>,
    },
    /// int8 `[pages,block_size,W]`, as [`pack_int8`](super::Backend::pack_int8) writes it.
    Packed(View<'a>),
}

/// `out[t,h] = softmax over s in indices[t] of scale * (q_nope . latent[s] + q_rope . rope[s])`, applied to `latent`.
///
/// Heads come in `G` groups of `H`, so that gathered queries are read, and partial results written, in place.
/// An index that is negative or not visible is dropped. A query without keys gets output 0 and log-sum-exp -inf.
///
/// On a host, a logit of -inf only takes its key's weight away. A head with a NaN or +inf logit, or with a value
/// that is not finite under any weight, is NaN throughout, and so is its log-sum-exp. A head with keys but no
/// weight is NaN with log-sum-exp -9e37. Merging any split of the keys gives the same.
#[derive(Clone, Copy, Debug)]
pub struct Attend<'a> {
    /// `[T,G,H,Dc]`.
    pub q_nope: View<'a>,
    /// `[T,G,H,Dr]`; none at rope width 0.
    pub q_rope: Option<View<'a>>,
    /// The keys.
    pub cache: MainKeys<'a>,
    /// int32 `[T,K]`: positions in the row. On an NPU valid entries must come first.
    pub indices: View<'a>,
    /// Which keys each query may see.
    pub rows: Rows<'a>,
    /// Whether the causal rule applies. If not, each query sees its whole row.
    pub causal: bool,
    /// The factor on logits.
    pub scale: f32,
    /// Output, `[T,G,H,Dc]`.
    pub out: View<'a>,
    /// Output, f32 `[T,G,H]`: the natural log of the softmax's denominator. An NPU may give at most -1e38 for -inf.
    pub lse: Option<View<'a>>,
}

/// `out = sum over s of softmax(part_lse)[s] * parts[s]`.
///
/// A part whose log-sum-exp is at most -1e38, or +inf, is empty and its values are ignored, NaN or not.
/// If all are empty the output is 0, with log-sum-exp -inf (on an NPU, at most -1e38).
/// A NaN log-sum-exp makes the head NaN. On a host, a part at exactly -9e37 has keys but no weight, and counts
/// only if no part lies above it.
#[derive(Clone, Copy, Debug)]
pub struct MergePartials<'a> {
    /// `[S,T,H,Dc]`.
    pub parts: View<'a>,
    /// f32 `[S,T,H]`.
    pub part_lse: View<'a>,
    /// Output, `[T,H,Dc]`.
    pub out: View<'a>,
    /// Output, f32 `[T,H]`, for a further merge.
    pub lse: Option<View<'a>>,
}

impl<'a> Rows<'a> {
    /// Rows from their three lists.
    pub fn new(block_table: View<'a>, cum_query_lens: View<'a>, seq_lens: View<'a>) -> Self {
        Self { block_table, cum_query_lens, seq_lens, coverage: Coverage::Unknown }
    }

    fn check(&self, device: Device) -> Result<()> {
        let count = self.cum_query_lens.dim(0);
        device.input("cum_query_lens", self.cum_query_lens, DType::I32, &[count])?;
        device.input("seq_lens", self.seq_lens, DType::I32, &[count])?;
        device.input("block_table", self.block_table, DType::I32, &[count, self.block_table.dim(1)])
    }
}

fn axes<const N: usize>(name: &str, view: View<'_>) -> Result<[usize; N]> {
    ensure!(view.shape().len() == N, name, "expected {N} axes, got shape {:?}", view.shape());
    Ok(std::array::from_fn(|axis| view.dim(axis)))
}

fn float_type(name: &str, view: View<'_>) -> Result<DType> {
    ensure!(view.dtype().is_float(), name, "expected dtype bf16, f16 or f32, got {}", view.dtype());
    Ok(view.dtype())
}

fn pages(name: &str, view: View<'_>) -> Result<[usize; 2]> {
    let [pages, block_size, _] = axes(name, view)?;
    ensure!(block_size > 0, name, "has block size 0");
    Ok([pages, block_size])
}

impl Select<'_> {
    pub(crate) fn check(&self, device: Device) -> Result<()> {
        let dtype = float_type("q", self.q)?;
        let weight_type = if self.weights.dtype() == DType::F32 { DType::F32 } else { dtype };
        self.check_shapes(device, weight_type)
    }

    /// The checks for int8 queries with f16 `q_scales [T,Hi]`. The weights may have any float type.
    pub(crate) fn check_quantized(&self, q_scales: View<'_>, device: Device) -> Result<()> {
        let shape = axes::<3>("q", self.q)?;
        self.q.expect("q", DType::I8, &shape)?;
        device.input("q_scales", q_scales, DType::F16, &shape[..2])?;
        ensure!(self.cache.scales.is_some(), "key_scales", "int8 queries need an int8 cache with scales");
        self.check_shapes(device, float_type("weights", self.weights)?)
    }

    fn check_shapes(&self, device: Device, weight_type: DType) -> Result<()> {
        let [tokens, heads, width] = axes("q", self.q)?;
        self.q.expect_on("q", device)?;
        ensure_size("q (heads)", heads, MAX_WIDTH)?;
        ensure_size("q (width)", width, MAX_WIDTH)?;
        device.input("weights", self.weights, weight_type, &[tokens, heads])?;
        let [pages, block_size] = pages("key_cache", self.cache.keys)?;
        let key_type = if self.cache.scales.is_some() { DType::I8 } else { self.q.dtype() };
        device.input("key_cache", self.cache.keys, key_type, &[pages, block_size, width])?;
        if let Some(scales) = self.cache.scales {
            device.input("key_scales", scales, DType::F16, &[pages, block_size, 1])?;
        }
        self.rows.check(device)?;
        if let Some(Visible { counts, rows }) = self.visible {
            device.input("visible counts", counts, DType::I32, &[tokens])?;
            device.input("visible rows", rows, DType::I32, &[tokens])?;
        }
        let topk = self.indices.dim(1);
        ensure_size("topk", topk, MAX_TOPK)?;
        device.output("indices", self.indices, DType::I32, &[tokens, topk])?;
        self.scores.map_or(Ok(()), |scores| device.output("scores", scores, DType::F32, &[tokens, topk]))
    }
}

impl MergeCandidates<'_> {
    pub(crate) fn check(&self, device: Device) -> Result<()> {
        let shape @ [_, tokens, topk] = axes("candidates", self.candidates)?;
        ensure!(self.interleave > 0, "interleave", "must be positive");
        device.input("candidates", self.candidates, DType::I32, &shape)?;
        device.input("scores", self.scores, DType::F32, &shape)?;
        device.output("indices", self.indices, DType::I32, &[tokens, topk])
    }
}

impl ExpandPools<'_> {
    pub(crate) fn check(&self, device: Device) -> Result<()> {
        let shape @ [tokens, selected] = axes("pools", self.pools)?;
        device.input("pools", self.pools, DType::I32, &shape)?;
        device.input("tail_starts", self.tail_starts, DType::I32, &[tokens])?;
        device.input("lengths", self.lengths, DType::I32, &[tokens])?;
        device.output("indices", self.indices, DType::I32, &[tokens, (selected + 1) * self.size - 1])
    }
}

pub(crate) fn check_pool_keys(keys: View<'_>, tokens: View<'_>, device: Device) -> Result<()> {
    let shape @ [pools, width] = axes("pooled keys", keys)?;
    let dtype = float_type("pooled keys", keys)?;
    device.input("tokens of pools", tokens, dtype, &[pools, tokens.dim(1), 2 * width])?;
    device.output("pooled keys", keys, dtype, &shape)
}

impl Attend<'_> {
    pub(crate) fn rope_dim(&self) -> usize {
        self.q_rope.map_or(0, |rope| rope.dim(3))
    }

    pub(crate) fn check(&self, device: Device) -> Result<()> {
        let shape @ [tokens, groups, heads, width] = axes("q_nope", self.q_nope)?;
        let dtype = float_type("q_nope", self.q_nope)?;
        let rope_dim = self.rope_dim();
        self.q_nope.expect_on("q_nope", device)?;
        ensure_size("q_nope (heads)", groups * heads, MAX_WIDTH)?;
        ensure_size("q_nope (width)", width, MAX_WIDTH)?;
        if let Some(rope) = self.q_rope {
            ensure_size("q_rope (width)", rope_dim, MAX_WIDTH)?;
            device.input("q_rope", rope, dtype, &[tokens, groups, heads, rope_dim])?;
        }
        match self.cache {
            MainKeys::Plain { latent, rope } => {
                let [pages, block_size] = pages("latent_cache", latent)?;
                device.input("latent_cache", latent, dtype, &[pages, block_size, width])?;
                ensure!(
                    rope.is_some() == (rope_dim > 0),
                    "rope_cache",
                    "must be given exactly when q_rope is"
                );
                if let Some(rope) = rope {
                    device.input("rope_cache", rope, dtype, &[pages, block_size, rope_dim])?;
                }
            }
            MainKeys::Packed(packed) => {
                let [pages, block_size] = pages("latent_cache", packed)?;
                let row = packed_row_bytes(width, rope_dim, dtype);
                device.input("latent_cache", packed, DType::I8, &[pages, block_size, row])?;
            }
        }
        ensure_size("topk_indices (width)", self.indices.dim(1), MAX_TOPK)?;
        device.input("topk_indices", self.indices, DType::I32, &[tokens, self.indices.dim(1)])?;
        self.rows.check(device)?;
        ensure!(self.scale.is_finite(), "scale", "must be finite, got {}", self.scale);
        device.output("out", self.out, dtype, &shape)?;
        self.lse.map_or(Ok(()), |lse| device.output("lse", lse, DType::F32, &shape[..3]))
    }
}

impl MergePartials<'_> {
    pub(crate) fn check(&self, device: Device) -> Result<()> {
        let shape = axes::<4>("parts", self.parts)?;
        let dtype = float_type("parts", self.parts)?;
        self.parts.expect_on("parts", device)?;
        device.input("part_lse", self.part_lse, DType::F32, &shape[..3])?;
        device.output("out", self.out, dtype, &shape[1..])?;
        self.lse.map_or(Ok(()), |lse| device.output("lse", lse, DType::F32, &shape[1..3]))
    }
}
