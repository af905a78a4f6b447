//! The host tensors that go into a cluster and come out of it.

use std::ops::Range;

use super::RequestId;
use crate::error::{Result, ensure};
use crate::memory::{DType, Tensor};
use crate::plan::{AttentionShape, LayerConfig};

/// One layer's activations for some tokens of a request, with all heads.
#[derive(Clone, Debug)]
pub struct Tokens {
    /// `[T,H,Dc]`.
    pub q_nope: Tensor,
    /// `[T,H,Dr]`. `Dr` may be 0.
    pub q_rope: Tensor,
    /// `[T,Dc]`.
    pub kv_latent: Tensor,
    /// `[T,Dr]`.
    pub k_rope: Tensor,
    /// None in a layer that shares an earlier one's top-k.
    pub indexer: Option<IndexerTokens>,
}

/// The indexer's part of [`Tokens`].
#[derive(Clone, Debug)]
pub struct IndexerTokens {
    /// `[T,Hi,Di]`.
    pub q: Tensor,
    /// `[T,Di]`.
    pub key: Tensor,
    /// `[T,Hi]`.
    pub weights: Tensor,
}

/// One layer's keys for some tokens of a request, without queries.
#[derive(Clone, Debug)]
pub struct History {
    /// `[T,Dc]`.
    pub kv_latent: Tensor,
    /// `[T,Dr]`.
    pub k_rope: Tensor,
    /// `[T,Di]`; none in a layer without an indexer.
    pub index_k: Option<Tensor>,
}

/// A request's share of one step.
#[derive(Clone, Debug)]
pub struct Chunk<'a> {
    /// The request, which the tokens extend.
    pub request: RequestId,
    /// The activations of each layer.
    pub layers: &'a [Tokens],
    /// The rows of those tensors to take.
    pub range: Range<usize>,
}

/// One layer's result for one chunk.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// `[n,H,Dc]`, in the activation type.
    pub out: Tensor,
    /// int32 `[n,K]`: the selected positions, valid ones first, then -1.
    pub topk: Tensor,
}

/// A layer's input tensors, in this order throughout.
pub(super) const INPUT_NAMES: [&str; 7] =
    ["kv_latent", "k_rope", "index_k", "q_nope", "q_rope", "index_q", "index_weights"];

/// The shape of one token in each input, with `heads` attention heads.
pub(super) fn token_shapes(shape: &AttentionShape, heads: usize) -> [Vec<usize>; 7] {
    let AttentionShape { latent_dim, rope_dim, index_heads, index_dim, .. } = *shape;
    [
        vec![latent_dim],
        vec![rope_dim],
        vec![index_dim],
        vec![heads, latent_dim],
        vec![heads, rope_dim],
        vec![index_heads, index_dim],
        vec![index_heads],
    ]
}

/// A chunk or a history, as the tensors that each layer has.
pub(super) struct Source<'a> {
    pub request: RequestId,
    pub layers: Vec<[Option<&'a Tensor>; 7]>,
    pub range: Range<usize>,
    pub has_queries: bool,
}

impl<'a> Source<'a> {
    pub fn of_chunk(chunk: &Chunk<'a>) -> Self {
        let tensors = |Tokens { q_nope, q_rope, kv_latent, k_rope, indexer }: &'a Tokens| {
            let [key, q, weights] = indexer
                .as_ref()
                .map_or([None; 3], |indexer| [&indexer.key, &indexer.q, &indexer.weights].map(Some));
            [Some(kv_latent), Some(k_rope), key, Some(q_nope), Some(q_rope), q, weights]
        };
        Self {
            request: chunk.request,
            layers: chunk.layers.iter().map(tensors).collect(),
            range: chunk.range.clone(),
            has_queries: true,
        }
    }

    pub fn of_history(request: RequestId, layers: &'a [History], range: Range<usize>) -> Self {
        let tensors = |layer: &'a History| {
            [Some(&layer.kv_latent), Some(&layer.k_rope), layer.index_k.as_ref(), None, None, None, None]
        };
        Self { request, layers: layers.iter().map(tensors).collect(), range, has_queries: false }
    }

    pub fn check(&self, config: &LayerConfig, indexer_layers: &[bool], chunk: usize) -> Result<()> {
        let (field, given, range) = (format_args!("chunks[{chunk}]"), self.layers.len(), &self.range);
        ensure!(
            given == indexer_layers.len(),
            field,
            "expected {} layers, got {given}",
            indexer_layers.len()
        );
        ensure!(range.start <= range.end, field, "the range {range:?} runs backwards");
        let shapes = token_shapes(&config.shape, config.shape.heads);
        for (layer, (tensors, &has_indexer)) in self.layers.iter().zip(indexer_layers).enumerate() {
            let field = format_args!("{field}.layers[{layer}]");
            ensure!(
                tensors[2].is_some() == has_indexer,
                field,
                "must have indexer inputs exactly if the layer has an indexer"
            );
            for ((tensor, name), shape) in tensors.iter().zip(INPUT_NAMES).zip(&shapes) {
                let Some(tensor) = tensor else { continue };
                let (field, dtype) = (format_args!("{field}.{name}"), config.dtype);
                ensure!(tensor.dtype() == dtype, field, "expected dtype {dtype}, got {}", tensor.dtype());
                let fits = tensor.shape()[0] >= range.end && tensor.shape()[1..] == shape[..];
                ensure!(
                    fits,
                    field,
                    "expected {} or more rows of shape {shape:?}, got {:?}",
                    range.end,
                    tensor.shape()
                );
            }
        }
        Ok(())
    }
}

/// Checks the chunks, and makes room for their results.
pub(super) fn outputs(
    config: &LayerConfig,
    sources: &[Source<'_>],
    indexer_layers: &[bool],
) -> Result<Vec<Vec<Output>>> {
    let AttentionShape { heads, latent_dim, topk, .. } = config.shape;
    let of_chunk = |(chunk, source): (usize, &Source<'_>)| {
        source.check(config, indexer_layers, chunk)?;
        let tokens = source.range.len();
        let output = |_| {
            Ok(Output {
                out: Tensor::zeros(config.dtype, &[tokens, heads, latent_dim])?,
                topk: Tensor::zeros(DType::I32, &[tokens, topk])?,
            })
        };
        indexer_layers.iter().map(output).collect()
    };
    sources.iter().enumerate().map(of_chunk).collect()
}
