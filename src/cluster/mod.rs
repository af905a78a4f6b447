//! All ranks of a stage in one process, a thread each, with a block allocator. Host tensors go in and come out.

mod activations;
mod blocks;
mod pool;
mod rank;
mod threads;
mod tokens;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub use blocks::RequestId;
pub use tokens::{Chunk, History, IndexerTokens, Output, Tokens};

use crate::backend::Backend;
use crate::comm::{Communicator, Hub, Local};
use crate::error::{Result, ensure};
pub use crate::layer::timing::StageTime;
use crate::layer::timing::Timer;
use crate::plan::{Batch, Cost, GraphShape, LayerConfig, Planner, Request};
use crate::schedule::Scheduler;
use blocks::Requests;
use rank::Rank;
use tokens::Source;

/// A whole stage, serving requests through one or more attention layers.
///
/// When a rank fails, every rank stops and the call returns the first cause. The requests are then as they were.
pub struct Cluster {
    config: LayerConfig,
    indexer_layers: Vec<bool>,
    planner: Planner,
    requests: Requests,
    ranks: Vec<Rank>,
    hub: Option<Arc<Hub>>,
}

impl Cluster {
    /// Only a backstop: failed, finished and deadlocked ranks are noticed at once, and a CPU step can take long.
    const TIMEOUT: Duration = Duration::from_secs(3600);

    /// A cluster of host backends, which `backend` makes for each rank.
    ///
    /// `indexer_layers` says of each layer whether it has an indexer; one without shares the last top-k.
    /// The caches hold `blocks` block ids, each for [`block_tokens`](crate::topology::Topology::block_tokens) tokens.
    pub fn new(
        config: LayerConfig,
        indexer_layers: &[bool],
        blocks: usize,
        backend: impl Fn(usize) -> Result<Box<dyn Backend>> + Sync,
    ) -> Result<Self> {
        let hub = Hub::new(config.topology, Self::TIMEOUT);
        let connect = |rank| Ok((backend(rank)?, Box::new(Local::new(&hub, rank)) as Box<dyn Communicator>));
        let cluster = Self::with_communicators(config, indexer_layers, blocks, connect)?;
        Ok(Self { hub: Some(hub), ..cluster })
    }

    /// A cluster with communicators of the caller's. `connect` runs on all ranks' threads at once.
    pub fn with_communicators(
        mut config: LayerConfig,
        indexer_layers: &[bool],
        blocks: usize,
        connect: impl Fn(usize) -> Result<(Box<dyn Backend>, Box<dyn Communicator>)> + Sync,
    ) -> Result<Self> {
        config.limits.num_blocks = Some(blocks);
        config.check()?;
        ensure!(
            !config.host_writes_cache,
            "host_writes_cache",
            "cannot be set: a cluster writes its own caches"
        );
        ensure!(
            indexer_layers.first() == Some(&true),
            "indexer_layers",
            "the first layer must have an indexer"
        );
        let planner = Planner::new(config.topology, config.limits, 0)?;
        threads::ensure_room(config.topology.stage_size(), Scheduler::footprint(&config)?)?;
        let start = |rank, ()| Rank::new(config, rank, connect(rank)?, indexer_layers, blocks);
        let ranks = threads::each(std::iter::repeat_n((), config.topology.stage_size()), None, start)?;
        let requests = Requests::new(blocks, config.topology.block_tokens());
        Ok(Self { config, indexer_layers: indexer_layers.to_vec(), planner, requests, ranks, hub: None })
    }

    /// Its configuration.
    pub fn config(&self) -> &LayerConfig {
        &self.config
    }

    /// What rank 0's backend runs on.
    pub fn describe(&self) -> &str {
        &self.ranks[0].description
    }

    /// Starts an empty request.
    pub fn add_request(&mut self, prompt_len: usize) -> RequestId {
        self.requests.add(prompt_len)
    }

    /// Lets the empty `request` reuse the whole blocks among the first `tokens` of `source`.
    /// Returns how many tokens it now has.
    pub fn share_prefix(&mut self, request: RequestId, source: RequestId, tokens: usize) -> Result<usize> {
        self.requests.share_prefix(request, source, tokens)
    }

    /// The tokens of a request that are in the caches.
    pub fn cached_tokens(&self, request: RequestId) -> Result<usize> {
        self.requests.get(request).map(|state| state.len)
    }

    /// Forgets the tokens from position `len` on, such as rejected drafts. The next step overwrites them.
    ///
    /// With pooled index keys, a `len` inside a pool may lie at most twice `speculative_tokens` back.
    pub fn truncate(&mut self, request: RequestId, len: usize) -> Result<()> {
        self.requests.truncate(request, len)
    }

    /// Ends a request, and frees the blocks that it does not share.
    pub fn release(&mut self, request: RequestId) -> Result<()> {
        self.requests.release(request)
    }

    /// Appends each chunk to its request, and returns the results by chunk, then by layer.
    pub fn step(&mut self, chunks: &[Chunk<'_>]) -> Result<Vec<Vec<Output>>> {
        self.serve(chunks, None)
    }

    /// The same, padded and routed as a graph of `shape` would be. It still runs eagerly.
    pub fn step_padded(&mut self, chunks: &[Chunk<'_>], shape: GraphShape) -> Result<Vec<Vec<Output>>> {
        self.serve(chunks, Some(shape))
    }

    fn serve(&mut self, chunks: &[Chunk<'_>], graph: Option<GraphShape>) -> Result<Vec<Vec<Output>>> {
        let sources: Vec<_> = chunks.iter().map(Source::of_chunk).collect();
        let mut outputs = tokens::outputs(&self.config, &sources, &self.indexer_layers)?;
        self.run(&sources, graph)?;
        for rank in &self.ranks {
            rank.collect(&self.planner, &mut outputs)?;
        }
        Ok(outputs)
    }

    /// Appends the rows `range` of each layer's keys to a request without attending, as for transferred KV.
    pub fn append_history(
        &mut self,
        request: RequestId,
        layers: &[History],
        range: Range<usize>,
    ) -> Result<()> {
        let whole = Source::of_history(request, layers, range.clone());
        whole.check(&self.config, &self.indexer_layers, 0)?;
        let before = self.cached_tokens(request)?;
        let most = self.config.limits.max_tokens;
        let parts = range.clone().step_by(most).map(|start| start..range.end.min(start + most));
        let appended = parts
            .into_iter()
            .try_for_each(|part| self.run(&[Source::of_history(request, layers, part)], None));
        appended.or_else(|error| self.truncate(request, before).and(Err(error)))
    }

    /// Runs one step over checked sources. The requests grow only if it succeeds.
    fn run(&mut self, sources: &[Source<'_>], graph: Option<GraphShape>) -> Result<()> {
        let growth: Vec<_> = sources.iter().map(|source| (source.request, source.range.len())).collect();
        self.requests.reserve(&growth, self.config.limits.max_model_len)?;
        let outcome = self.plan(&growth, graph).and_then(|()| {
            let planner = &self.planner;
            threads::each(self.ranks.iter_mut(), self.hub.as_deref(), |_, rank| rank.step(planner, sources))
        });
        self.requests.settle(&growth, outcome.is_ok());
        outcome.map(drop)
    }

    fn plan(&mut self, growth: &[(RequestId, usize)], graph: Option<GraphShape>) -> Result<()> {
        let request = |&(id, tokens): &(RequestId, usize)| {
            self.requests
                .get(id)
                .map(|state| Request::new(state.len, tokens, state.prompt_len, &state.blocks))
        };
        let requests = growth.iter().map(request).collect::<Result<Vec<_>>>()?;
        let batch = Batch::new(&requests);
        self.planner.split(&graph.map_or(batch, |shape| batch.captured(shape)))
    }

    /// Each rank's work so far, over all layers, as counted in its communicator and its backend.
    pub fn usage(&self) -> Vec<Cost> {
        self.ranks.iter().map(|rank| rank.layer.usage()).collect()
    }

    /// The workspace that each rank holds, in bytes.
    pub fn workspace_bytes(&self) -> Vec<usize> {
        self.ranks.iter().map(|rank| rank.layer.workspace_bytes()).collect()
    }

    /// Starts timing the stages afresh, which waits for the device after each, or stops.
    pub fn time_stages(&mut self, on: bool) {
        self.ranks.iter_mut().for_each(|rank| rank.layer.timer = Timer::new(on));
    }

    /// Each rank's time in each stage since [`time_stages`](Self::time_stages).
    pub fn stage_times(&self) -> Vec<Vec<StageTime>> {
        self.ranks.iter().map(|rank| rank.layer.timer.times().to_vec()).collect()
    }

    /// Runs `work` on every rank's thread at once, outside any step.
    #[cfg(feature = "cli")]
    pub(crate) fn on_each_rank<T: Send>(
        &mut self,
        work: impl Fn(usize, &mut dyn Backend, &mut dyn Communicator) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        threads::each(self.ranks.iter_mut(), self.hub.as_deref(), |number, rank| {
            let (backend, communicator) = rank.layer.backend_and_communicator();
            crate::Error::catch_panic(|| work(number, backend, communicator))
                .inspect_err(|error| rank.layer.abort(error))
        })
    }
}
