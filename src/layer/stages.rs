//! The public stages: each checks its arguments and its turn, then runs its segments of the program.
//!
//! Three stages do the work: the write, the selection and the attention. Each works from the tensors that it is
//! given, tile by tile, so nothing that an earlier call left behind can be stale. `exchange`, `remap` and `merge`
//! only check.

use super::arguments::{Arguments, IndexQueries, Queries};
use super::inputs::CacheUse;
use super::{Cache, Inputs, Layer, NewTokens};
use crate::config::CacheKind;
use crate::error::{Result, ensure};
use crate::memory::View;
use crate::schedule::Segment;

/// What has been called for the active step, so that a stage out of turn is refused.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    /// Whether the tokens had indexer keys.
    exchanged: Option<bool>,
    /// The caches that were written last. The workspace's fresh pages belong to them.
    written_main: Option<Identity>,
    written_index: Option<Identity>,
    remapped: bool,
    attended: bool,
    /// What is on its way for the next attention.
    pub sent_history: Option<Identity>,
    pub sent_queries: Option<Identity>,
}

/// Tells one tensor from another by its address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Identity(usize);

impl Identity {
    fn of(view: View<'_>) -> Self {
        Self(if view.extent() == 0 { 0 } else { view.address().addr() })
    }

    fn of_cache(planes: &[View<'_>]) -> Option<Self> {
        planes.first().copied().map(Self::of)
    }

    fn of_queries(arguments: &Arguments<'_>) -> Option<Self> {
        arguments.queries.map(|queries| Self::of(queries.nope))
    }
}

const MAIN_CACHE: CacheUse = CacheUse { main: true, index: false };
const INDEX_CACHE: CacheUse = CacheUse { main: false, index: true };
const NO_CACHE: CacheUse = CacheUse { main: false, index: false };

impl Layer {
    /// Runs all stages of one layer, and writes `out [T,H,Dc]`.
    ///
    /// With `inputs.indexer`, int32 `topk [T,K]` is an output. Without, the layer shares an earlier one's selection,
    /// and `topk` must hold it. With pooled keys it has [`topk_columns`](crate::plan::LayerConfig::topk_columns).
    pub fn forward(
        &mut self,
        inputs: &Inputs<'_>,
        cache: &Cache<'_>,
        topk: View<'_>,
        out: View<'_>,
    ) -> Result<()> {
        let mut arguments = Arguments::of_inputs(inputs, cache, topk, out);
        if self.config.host_writes_cache {
            arguments.new_tokens = None;
        }
        self.forward_with(&arguments)
    }

    /// The same, for any [`Arguments`].
    pub fn forward_with(&mut self, arguments: &Arguments<'_>) -> Result<()> {
        let has_indexer = arguments.index_queries.is_some();
        ensure!(arguments.out.is_some(), "arguments", "must be made by `Arguments::new`");
        if !self.config.host_writes_cache {
            ensure!(
                arguments.new_tokens.is_some(),
                "kv_latent",
                "is missing, but the layer writes the caches"
            );
            let both = arguments.writes_index_keys() == has_indexer;
            ensure!(both, "index_k", "must be given exactly when the indexer's queries are");
        }
        let arguments = self.checker()?.all(arguments, CacheUse { main: true, index: has_indexer })?;
        self.abandon_sends()?;
        self.run(if has_indexer { &Segment::LAYER } else { &Segment::SHARING_LAYER }, &arguments)?;
        self.progress = Progress { remapped: true, ..Progress::default() };
        self.note_written(&arguments);
        Ok(())
    }

    /// The stages after the selection, for a host that selects separately.
    ///
    /// `topk` is read afresh in any case, so `_reuse_remap` has no effect.
    pub fn attention(
        &mut self,
        q_nope: View<'_>,
        q_rope: Option<View<'_>>,
        cache: &Cache<'_>,
        topk: View<'_>,
        out: View<'_>,
        _reuse_remap: bool,
    ) -> Result<()> {
        let arguments = self.attention_arguments(&Arguments::new(q_nope, q_rope, cache, topk, out))?;
        self.run_attention(&arguments)?;
        self.progress.remapped = true;
        self.progress.attended = false;
        Ok(())
    }

    /// Stage 1: checks the new tokens. They travel in [`write`](Self::write), which has the caches to put them in.
    pub fn exchange(&mut self, new: &NewTokens<'_>) -> Result<()> {
        self.checker()?.all(&Arguments::default().with_new_tokens(*new), NO_CACHE)?;
        self.progress.exchanged = Some(new.index_key.is_some());
        Ok(())
    }

    /// Stage 2: shares the new tokens over the PCP group, quantised if a cache needs it, and writes those that this
    /// rank stores.
    pub fn write(&mut self, new: &NewTokens<'_>, cache: &Cache<'_>) -> Result<()> {
        let with_index = new.index_key.is_some();
        let arguments =
            Arguments { main_cache: cache.main, index_cache: cache.index, ..Arguments::default() };
        let uses = CacheUse { main: true, index: with_index };
        let arguments = self.checker()?.all(&arguments.with_new_tokens(*new), uses)?;
        ensure!(
            self.progress.exchanged == Some(with_index),
            "write",
            "must follow `exchange` of the same tokens"
        );
        self.abandon_sends()?;
        self.run(&[if with_index { Segment::Write } else { Segment::WriteMain }], &arguments)?;
        self.progress.exchanged = None;
        self.note_written(&arguments);
        Ok(())
    }

    /// Starts gathering the main cache's history, so that it travels while the indexer runs.
    ///
    /// It is optional, and comes after the write and before [`select`](Self::select). The next attention must be
    /// given the same cache.
    pub fn send_history(&mut self, cache: &Cache<'_>) -> Result<()> {
        let arguments =
            self.checker()?.all(&Arguments { main_cache: cache.main, ..Arguments::default() }, MAIN_CACHE)?;
        self.check_written("send_history", CacheKind::Main, arguments.main_cache)?;
        if self.progress.sent_history.is_some() {
            self.abandon_sends()?;
        }
        self.run(&[Segment::SendHistory], &arguments)?;
        self.progress.sent_history = Identity::of_cache(arguments.main_cache);
        Ok(())
    }

    /// Starts moving the queries, likewise. The next attention must be given the same ones, unchanged.
    pub fn send_queries(&mut self, q_nope: View<'_>, q_rope: Option<View<'_>>) -> Result<()> {
        let queries = Some(Queries { nope: q_nope, rope: q_rope });
        let arguments = self.checker()?.all(&Arguments { queries, ..Arguments::default() }, NO_CACHE)?;
        if self.progress.sent_queries.is_some() {
            self.abandon_sends()?;
        }
        self.run(&[Segment::SendQueries], &arguments)?;
        self.progress.sent_queries = Identity::of_queries(&arguments);
        Ok(())
    }

    /// Stage 3: writes each token's selected positions to int32 `topk [T,K]`, valid ones first, then -1.
    ///
    /// Takes `q [T,Hi,Di]` and `weights [T,Hi]`, and reads only the indexer cache.
    pub fn select(
        &mut self,
        q: View<'_>,
        weights: View<'_>,
        cache: &Cache<'_>,
        topk: View<'_>,
    ) -> Result<()> {
        self.select_with(&IndexQueries::new(q, weights), cache, topk)
    }

    /// The same, for queries that may be quantised already.
    pub fn select_with(
        &mut self,
        queries: &IndexQueries<'_>,
        cache: &Cache<'_>,
        topk: View<'_>,
    ) -> Result<()> {
        let arguments = Arguments { index_cache: cache.index, topk: Some(topk), ..Arguments::default() };
        let arguments = self.checker()?.all(&arguments.with_indexer(*queries), INDEX_CACHE)?;
        self.check_written("select", CacheKind::Index, arguments.index_cache)?;
        self.progress.remapped = false;
        self.run(&[Segment::Select, Segment::Deliver], &arguments)
    }

    /// Stage 4: checks the selection. [`attend`](Self::attend) gives each shard its part of the one that it gets.
    pub fn remap(&mut self, topk: View<'_>) -> Result<()> {
        self.checker()?.all(&Arguments { topk: Some(topk), ..Arguments::default() }, NO_CACHE)?;
        self.progress.remapped = true;
        Ok(())
    }

    /// Stage 5: attends with `q_nope [T,H,Dc]` and `q_rope [T,H,Dr]`, and reads only the main cache.
    pub fn attend(
        &mut self,
        q_nope: View<'_>,
        q_rope: Option<View<'_>>,
        cache: &Cache<'_>,
        topk: View<'_>,
        out: View<'_>,
    ) -> Result<()> {
        let arguments = self.attention_arguments(&Arguments::new(q_nope, q_rope, cache, topk, out))?;
        ensure!(self.progress.remapped, "attend", "must follow `remap`");
        self.run_attention(&arguments)?;
        self.progress.attended = true;
        Ok(())
    }

    /// Stage 6: checks the output. [`attend`](Self::attend) has merged the shards' results into it, tile by tile.
    pub fn merge(&mut self, out: View<'_>) -> Result<()> {
        self.checker()?.all(&Arguments { out: Some(out), ..Arguments::default() }, NO_CACHE)?;
        ensure!(self.progress.attended, "merge", "must follow `attend`");
        self.progress.attended = false;
        Ok(())
    }

    fn attention_arguments<'a>(&self, arguments: &Arguments<'a>) -> Result<Arguments<'a>> {
        let arguments = self.checker()?.all(arguments, MAIN_CACHE)?;
        self.check_written("attend", CacheKind::Main, arguments.main_cache)?;
        let Progress { sent_history, sent_queries, .. } = self.progress;
        let same_cache = sent_history.is_none() || sent_history == Identity::of_cache(arguments.main_cache);
        ensure!(same_cache, "main cache", "is not the one that `send_history` was given");
        let same_queries = sent_queries.is_none() || sent_queries == Identity::of_queries(&arguments);
        ensure!(same_queries, "q_nope", "is not the one that `send_queries` was given");
        Ok(arguments)
    }

    fn run_attention(&mut self, arguments: &Arguments<'_>) -> Result<()> {
        if self.progress.sent_history.take().is_none() {
            self.run(&[Segment::SendHistory], arguments)?;
        }
        if self.progress.sent_queries.take().is_none() {
            self.run(&[Segment::SendQueries], arguments)?;
        }
        self.run(&[Segment::Attend, Segment::Finish], arguments)
    }

    fn note_written(&mut self, arguments: &Arguments<'_>) {
        self.progress.written_main = Identity::of_cache(arguments.main_cache);
        self.progress.written_index = Identity::of_cache(arguments.index_cache);
    }

    /// Checks that `stage` may read this cache.
    fn check_written(&self, stage: &str, kind: CacheKind, planes: &[View<'_>]) -> Result<()> {
        if self.config.host_writes_cache {
            return Ok(());
        }
        let (written, what) = match kind {
            CacheKind::Main => (self.progress.written_main, ""),
            CacheKind::Index => (self.progress.written_index, " of the indexer keys"),
        };
        ensure!(written.is_some(), stage, "must follow `write`{what}");
        ensure!(
            written == Identity::of_cache(planes) || !self.steps[self.active].program.has_fresh_pages(kind),
            stage,
            "must follow `write` of the same cache, with no other layer's write between: this step keeps the new \
             tokens of its gathered requests in the workspace"
        );
        Ok(())
    }
}
