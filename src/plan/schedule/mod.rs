//! Everything that one rank's layer does in a step: each list, workspace region and collective, fully resolved.
//!
//! Whether a collective happens, and its pattern, is decided from the global batch alone, so its members agree.

mod attention;
mod builder;
mod delivery;
mod exchange;
mod history;
mod in_place;
mod jobs;
mod records;
mod routes;
mod rows;
mod selection;
mod transfer;

use std::ops::Range;

pub(crate) use attention::{Attention, Shards};
pub(crate) use builder::{Pick, Region};
pub(crate) use exchange::Exchange;
pub(crate) use history::History;
pub(crate) use in_place::InPlace;
pub(crate) use records::{Field, Records};
pub use routes::{RequestRoutes, Route};
pub(crate) use rows::RowLists;
pub(crate) use selection::{Scoring, Selection};
pub(crate) use transfer::{Shares, Transfer};

use super::step::Step;
use super::tables::BlockSet;
use super::words::Words;
use super::{GraphShape, LayerConfig, MAX_TABLE_WORDS};
use crate::error::{Result, ensure, reserve};
use builder::Builder;

#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    /// The rank's tokens.
    pub tokens: usize,
    pub graph: Option<GraphShape>,
    /// The block ids that the caches must hold.
    pub blocks_needed: usize,
    pub workspace_bytes: usize,
    /// None if the host writes the caches.
    pub exchange: Option<Exchange>,
    pub selection: Selection,
    pub attention: Attention,
}

impl Schedule {
    /// The collectives of a layer with an indexer.
    pub fn transfers(&self) -> impl Iterator<Item = Transfer> {
        let exchange = self.exchange.as_ref().and_then(|exchange| exchange.transfer);
        exchange.into_iter().chain(self.selection.transfers()).chain(self.attention.transfers())
    }
}

/// Builds schedules, without allocating.
pub(crate) struct Scheduler {
    config: LayerConfig,
    records: Records,
    index_scores: bool,
    words: Words,
    shares: Vec<Range<usize>>,
    routes: routes::Chosen,
    gather: history::Scratch,
    jobs: jobs::Jobs,
    /// For each PCP rank, where its own tokens lie among those that go to the shards.
    shard_tokens: Vec<Range<usize>>,
}

impl Scheduler {
    /// `index_scores` says whether the backend's indexer can return scores.
    pub fn new(config: &LayerConfig, index_scores: bool) -> Result<Self> {
        config.check()?;
        let LayerConfig { topology, limits, .. } = config;
        Ok(Self {
            config: *config,
            records: Records::new(config),
            index_scores,
            words: Words::new(word_capacity(config))?,
            shares: reserve(Self::share_capacity(config), "collectives")?,
            routes: routes::Chosen::new(limits.max_requests)?,
            gather: history::Scratch {
                blocks: BlockSet::new(topology, limits)?,
                first_fresh_page: reserve(limits.max_requests, "requests")?,
            },
            jobs: jobs::Jobs::new(config)?,
            shard_tokens: reserve(topology.pcp(), "ranks")?,
        })
    }

    /// About the address space that one scheduler and a layer's copies of its lists reserve.
    pub fn footprint(config: &LayerConfig) -> usize {
        let lists = word_capacity(config).min(MAX_TABLE_WORDS) * (2 + config.limits.speculative_tokens);
        lists * size_of::<i32>() + 512 * config.topology.stage_size()
    }

    /// A send and a receive range for each member of each of at most six uneven collectives.
    pub fn share_capacity(config: &LayerConfig) -> usize {
        12 * config.topology.stage_size()
    }

    /// The schedule of `rank`. Its lists are in [`words`](Self::words) and its shares in [`shares`](Self::shares).
    pub fn build(&mut self, step: &Step, rank: usize) -> Result<Schedule> {
        let LayerConfig { topology, limits, .. } = self.config;
        ensure!(
            step.topology == topology,
            "planner",
            "has {:?}, but the layer has {topology:?}",
            step.topology
        );
        // The number of blocks may be learnt late: only the planner needs it.
        let same_limits = super::Limits { num_blocks: limits.num_blocks, ..step.limits } == limits;
        ensure!(same_limits, "planner", "has {:?}, but the layer has {limits:?}", step.limits);
        self.words.clear();
        self.shares.clear();
        let mut builder =
            Builder::new(step, &self.config, &self.records, rank, &mut self.words, &mut self.shares)?;
        self.routes.choose(&builder, self.index_scores, &mut self.gather.blocks);
        let exchange = (!self.config.host_writes_cache).then(|| builder.exchange()).transpose()?;
        let selection = builder.selection(&self.routes, &mut self.jobs, &mut self.gather)?;
        let attention = builder.attention(&self.routes, &mut self.shard_tokens, &mut self.gather)?;
        // A replay skips the check of the caches' sizes, so they must hold any block that a later step may name.
        let blocks_needed = step
            .graph
            .map_or(step.blocks_needed, |_| step.limits.num_blocks.unwrap_or(step.blocks_needed).max(1));
        Ok(Schedule {
            tokens: step.tokens(builder.place.pcp),
            graph: step.graph,
            blocks_needed,
            workspace_bytes: builder.workspace_bytes,
            exchange,
            selection,
            attention,
        })
    }

    pub fn records(&self) -> &Records {
        &self.records
    }

    pub fn words(&self) -> &Words {
        &self.words
    }

    pub fn shares(&self) -> &[Range<usize>] {
        &self.shares
    }

    pub fn routes(&self) -> &[RequestRoutes] {
        self.routes.requests()
    }
}

/// An upper bound on the lists of any step.
fn word_capacity(config: &LayerConfig) -> usize {
    let LayerConfig { topology, limits, .. } = config;
    let (tokens, rows) = (limits.token_capacity(), limits.row_capacity(topology) + 1);
    let (columns, shards) = (limits.block_columns(topology), topology.indexer_shards());
    let (dcp, pcp, stage) = (topology.dcp(), topology.pcp(), topology.stage_size());
    let row_lists = |rows: usize, pages_per_block: usize| rows * (columns * pages_per_block + 2);
    let gathers = limits.block_id_capacity(topology) * (1 + dcp / shards);
    let slots_and_picks = tokens * (8 * pcp + 4);
    let mut words = slots_and_picks + 2 * row_lists(rows, dcp);
    if dcp > 1 {
        words += gathers + row_lists(pcp * rows, 1) + (dcp + 1) * tokens;
    }
    if shards > 1 {
        words += row_lists(pcp * rows + 2 * shards, dcp / shards) + (stage + pcp) * tokens;
    }
    words
}
