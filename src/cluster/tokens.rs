//! The host tensors that go into a cluster and come out of it.

use std::ops::Range;

use strum::{Display, EnumCount, VariantArray};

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
    /// `[T,Di]`, or for pooled keys `[T,2*Di]`: each token's key, then its gate.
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
    /// As [`IndexerTokens::key`]; none in a layer without an indexer.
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
    /// int32 `[n,K]`, or for pooled keys `[n,K+P-1]`: the selected positions, valid ones first, then -1.
    pub topk: Tensor,
}

/// A layer's input tensors.
#[derive(Clone, Copy, Display, EnumCount, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Input {
    KvLatent,
    KRope,
    IndexK,
    QNope,
    QRope,
    IndexQ,
    IndexWeights,
}

impl Input {
    /// Whether it goes into a cache.
    pub fn is_key(self) -> bool {
        matches!(self, Self::KvLatent | Self::KRope | Self::IndexK)
    }

    pub fn is_split_by_heads(self) -> bool {
        matches!(self, Self::QNope | Self::QRope)
    }

    /// The shape of one token, with `heads` attention heads.
    pub fn token_shape(self, config: &LayerConfig, heads: usize) -> Vec<usize> {
        let shape = &config.shape;
        match self {
            Self::KvLatent => vec![shape.latent_dim],
            Self::KRope => vec![shape.rope_dim],
            Self::IndexK => vec![config.index_key_width()],
            Self::QNope => vec![heads, shape.latent_dim],
            Self::QRope => vec![heads, shape.rope_dim],
            Self::IndexQ => vec![shape.index_heads, shape.index_dim],
            Self::IndexWeights => vec![shape.index_heads],
        }
    }
}

/// One layer's tensors of a chunk or a history.
#[derive(Clone, Copy)]
pub(super) enum LayerSource<'a> {
    Tokens(&'a Tokens),
    History(&'a History),
}

impl<'a> LayerSource<'a> {
    pub fn get(self, input: Input) -> Option<&'a Tensor> {
        match (self, input) {
            (
                Self::Tokens(Tokens { kv_latent, .. }) | Self::History(History { kv_latent, .. }),
                Input::KvLatent,
            ) => Some(kv_latent),
            (Self::Tokens(Tokens { k_rope, .. }) | Self::History(History { k_rope, .. }), Input::KRope) => {
                Some(k_rope)
            }
            (Self::History(history), Input::IndexK) => history.index_k.as_ref(),
            (Self::History(_), _) => None,
            (Self::Tokens(tokens), Input::QNope) => Some(&tokens.q_nope),
            (Self::Tokens(tokens), Input::QRope) => Some(&tokens.q_rope),
            (Self::Tokens(tokens), Input::IndexK) => tokens.indexer.as_ref().map(|indexer| &indexer.key),
            (Self::Tokens(tokens), Input::IndexQ) => tokens.indexer.as_ref().map(|indexer| &indexer.q),
            (Self::Tokens(tokens), Input::IndexWeights) => {
                tokens.indexer.as_ref().map(|indexer| &indexer.weights)
            }
        }
    }
}

/// A chunk or a history, as the tensors that each layer has.
pub(super) struct Source<'a> {
    pub request: RequestId,
    pub layers: Vec<LayerSource<'a>>,
    pub range: Range<usize>,
    pub has_queries: bool,
}

impl<'a> Source<'a> {
    pub fn of_chunk(chunk: &Chunk<'a>) -> Self {
        Self {
            request: chunk.request,
            layers: chunk.layers.iter().map(LayerSource::Tokens).collect(),
            range: chunk.range.clone(),
            has_queries: true,
        }
    }

    pub fn of_history(request: RequestId, layers: &'a [History], range: Range<usize>) -> Self {
        Self { request, layers: layers.iter().map(LayerSource::History).collect(), range, has_queries: false }
    }

    pub fn check(&self, config: &LayerConfig, indexer_layers: &[bool], chunk: usize) -> Result<()> {
        let field = format_args!("chunks[{chunk}]");
        let given = self.layers.len();
        let range = &self.range;
        ensure!(
            given == indexer_layers.len(),
            field,
            "expected {} layers, got {given}",
            indexer_layers.len()
        );
        ensure!(range.start <= range.end, field, "the range {range:?} runs backwards");
        for (layer, (tensors, &has_indexer)) in self.layers.iter().zip(indexer_layers).enumerate() {
            let field = format_args!("{field}.layers[{layer}]");
            ensure!(
                tensors.get(Input::IndexK).is_some() == has_indexer,
                field,
                "must have indexer inputs exactly if the layer has an indexer"
            );
            for &input in Input::VARIANTS {
                let Some(tensor) = tensors.get(input) else { continue };
                let shape = input.token_shape(config, config.shape.heads);
                let field = format_args!("{field}.{input}");
                let dtype = config.dtype;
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
    let AttentionShape { heads, latent_dim, .. } = config.shape;
    let of_chunk = |(chunk, source): (usize, &Source<'_>)| {
        source.check(config, indexer_layers, chunk)?;
        let tokens = source.range.len();
        let output = |_| {
            Ok(Output {
                out: Tensor::zeros(config.dtype, &[tokens, heads, latent_dim])?,
                topk: Tensor::zeros(DType::I32, &[tokens, config.topk_columns()])?,
            })
        };
        indexer_layers.iter().map(output).collect()
    };
    sources.iter().enumerate().map(of_chunk).collect()
}
