//! The tensors of one call.

use super::{Cache, Inputs, NewTokens};
use crate::error::Result;
use crate::memory::{View, check_outputs};
use crate::schedule::Argument;

/// The tensors of one layer on one rank, for [`Layer::forward_with`](super::Layer::forward_with).
///
/// Unlike [`Inputs`] it can leave the new tokens out, for a host that writes the caches, and take indexer queries
/// that are already quantised.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arguments<'a> {
    pub(super) new_tokens: Option<NewTokens<'a>>,
    pub(super) queries: Option<Queries<'a>>,
    pub(super) index_queries: Option<IndexQueries<'a>>,
    pub(super) main_cache: &'a [View<'a>],
    pub(super) index_cache: &'a [View<'a>],
    /// The indexer cache's tensor for unfinished pools, once the check has taken it from the others.
    pub(super) tails: Option<View<'a>>,
    pub(super) topk: Option<View<'a>>,
    pub(super) out: Option<View<'a>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Queries<'a> {
    pub nope: View<'a>,
    pub rope: Option<View<'a>>,
}

/// The indexer's queries, the same on all ranks of a TP group.
#[derive(Clone, Copy, Debug)]
pub struct IndexQueries<'a> {
    pub(super) q: View<'a>,
    pub(super) weights: View<'a>,
    pub(super) scales: Option<View<'a>>,
}

impl<'a> IndexQueries<'a> {
    /// `q [T,Hi,Di]` and `weights [T,Hi]`, in the activation type.
    pub fn new(q: View<'a>, weights: View<'a>) -> Self {
        Self { q, weights, scales: None }
    }

    /// For an int8 indexer cache: int8 `q [T,Hi,Di]`, each head of which stands for its values times its entry of
    /// f16 `scales [T,Hi]`. The `weights [T,Hi]` may have any float type.
    pub fn quantized(q: View<'a>, scales: View<'a>, weights: View<'a>) -> Self {
        Self { q, weights, scales: Some(scales) }
    }
}

impl<'a> Arguments<'a> {
    /// A layer that shares an earlier one's `topk` and whose caches the host writes. The tensors are as for
    /// [`Layer::forward`](super::Layer::forward).
    pub fn new(
        q_nope: View<'a>,
        q_rope: Option<View<'a>>,
        cache: &Cache<'a>,
        topk: View<'a>,
        out: View<'a>,
    ) -> Self {
        Self {
            queries: Some(Queries { nope: q_nope, rope: q_rope }),
            main_cache: cache.main,
            index_cache: cache.index,
            topk: Some(topk),
            out: Some(out),
            ..Self::default()
        }
    }

    /// Adds what the layer is to write to the caches.
    pub fn with_new_tokens(self, new: NewTokens<'a>) -> Self {
        Self { new_tokens: Some(new), ..self }
    }

    /// Adds an indexer, which makes `topk` an output.
    pub fn with_indexer(self, queries: IndexQueries<'a>) -> Self {
        Self { index_queries: Some(queries), ..self }
    }

    pub(super) fn of_inputs(inputs: &Inputs<'a>, cache: &Cache<'a>, topk: View<'a>, out: View<'a>) -> Self {
        let index_key = inputs.indexer.map(|indexer| indexer.key);
        Self {
            new_tokens: Some(NewTokens { kv_latent: inputs.kv_latent, k_rope: inputs.k_rope, index_key }),
            index_queries: inputs.indexer.map(|indexer| IndexQueries::new(indexer.q, indexer.weights)),
            ..Self::new(inputs.q_nope, inputs.q_rope, cache, topk, out)
        }
    }

    pub(super) fn writes_index_keys(&self) -> bool {
        self.new_tokens.is_some_and(|new| new.index_key.is_some())
    }

    pub(super) fn get(&self, argument: Argument) -> Option<View<'a>> {
        match argument {
            Argument::KvLatent => self.new_tokens.map(|new| new.kv_latent),
            Argument::KRope => self.new_tokens.and_then(|new| new.k_rope),
            Argument::IndexKey => self.new_tokens.and_then(|new| new.index_key),
            Argument::QNope => self.queries.map(|queries| queries.nope),
            Argument::QRope => self.queries.and_then(|queries| queries.rope),
            Argument::Topk => self.topk,
            Argument::Out => self.out,
        }
    }

    /// Refuses an output that shares memory with anything else. One rank alone might get away with it, but the
    /// order of reads and writes changes with the routes.
    pub(super) fn check_overlaps(&self) -> Result<()> {
        let get = |argument| self.get(argument);
        let index = self.index_queries;
        let read = false;
        let written = true;
        let tensors = [
            ("kv_latent", get(Argument::KvLatent), read),
            ("k_rope", get(Argument::KRope), read),
            ("index_k", get(Argument::IndexKey), read),
            ("q_nope", get(Argument::QNope), read),
            ("q_rope", get(Argument::QRope), read),
            ("index_q", index.map(|index| index.q), read),
            ("index_weights", index.map(|index| index.weights), read),
            ("index_q_scale", index.and_then(|index| index.scales), read),
            ("main cache", self.main_cache.first().copied(), self.new_tokens.is_some()),
            ("main cache", self.main_cache.get(1).copied(), self.new_tokens.is_some()),
            ("indexer cache", self.index_cache.first().copied(), self.writes_index_keys()),
            ("indexer cache", self.index_cache.get(1).copied(), self.writes_index_keys()),
            ("indexer cache", self.tails, self.writes_index_keys()),
            ("topk", self.topk, index.is_some()),
            ("out", self.out, written),
        ];
        let those = |wanted: bool| {
            let given = tensors.iter().filter(move |&&(_, _, is_written)| is_written == wanted);
            given.filter_map(|&(name, view, _)| Some((name, view?)))
        };
        check_outputs(those(written), those(read))
    }
}
