//! The bound on a rank's workspace, and how a step shares it out.
//!
//! ```text
//! | indexer history | main history | early queries | tiles of the indexer |
//!                                  | tiles of attention                   |
//!                                  | tiles of the write                   |
//! ```
//!
//! The shares come from upper bounds that are the same on every rank, since ranks must cut the same tiles.

use super::super::memory::total;
use super::super::records::Records;
use super::division::{Attending, Division};
use super::history::HistoryLayout;
use super::pools::StagedPools;
use super::scoring::Scoring;
use super::tiles::Tiles;
use crate::config::LayerConfig;
use crate::error::{Result, ensure};

const MIB: usize = 1 << 20;

/// The most tiles in a pass. Each tile repeats a row of its block table, so passes with wide tables get fewer.
const MOST_WIDE_TILES: usize = 64;
const MOST_NARROW_TILES: usize = 8192;

/// A communicator that provides the workspace may add this much to align it, and must still keep the bound.
const ALIGNMENT_SLACK: usize = 64;

/// The size of what ranks compare once a step.
pub(crate) const FINGERPRINT_BYTES: usize = 128;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    /// None for vllm-ascend's way, unless a bound is given.
    pub bound: Option<usize>,
    /// The workspace that serves every step within the limits. Without a bound it serves those that fit the default.
    pub enough: usize,
    /// The indexer history of the longest request, if the backend can do nothing but gather it.
    required_history: usize,
    /// What histories must leave for tiles.
    tile_reserve: usize,
    least_select: usize,
    least_attention: usize,
}

/// A step's room for the tiles of each stage, when nothing else is under way.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rooms {
    pub free: usize,
    pub attention: usize,
}

impl Budget {
    /// Refuses a bound that some step within the limits would not fit.
    pub fn new(config: &LayerConfig, records: &Records, index_scores: bool) -> Result<Self> {
        let topology = &config.topology;
        let tokens = config.limits.token_capacity();
        let columns = config.limits.block_columns(topology);

        let least_select =
            Scoring::ALL.into_iter().filter(|scoring| scoring.is_possible(topology)).map(|scoring| {
                let most_tiles = if scoring.in_place { MOST_NARROW_TILES } else { MOST_WIDE_TILES };
                Tiles::least_room(tokens, most_tiles, |held| scoring.bytes(topology, records, held))
            });
        let least_select = least_select.max().unwrap_or(0);
        let divisions = Attending::ALL.into_iter().flat_map(|attending| Division::options(config, attending));
        let least_attention = divisions.map(|division| {
            let most_tiles = if division.shards > 1 { MOST_NARROW_TILES } else { MOST_WIDE_TILES };
            Tiles::least_room(tokens, most_tiles, |held| division.bytes(config, records, held))
        });
        let least_attention = least_attention.max().unwrap_or(0);
        let least_write =
            Tiles::least_room(tokens, MOST_NARROW_TILES, |sent| write_bytes(config, records, sent));
        let agreement = total([FINGERPRINT_BYTES, FINGERPRINT_BYTES * topology.stage_size()]);
        let least_tiles = least_select.saturating_add(least_attention).max(least_write).max(agreement);

        let must_gather = topology.indexer_shards() > 1 && !index_scores;
        let required_history = if must_gather {
            HistoryLayout::new(config, config.index_layout(), columns, 0).bytes()
        } else {
            0
        };
        let least = least_tiles.saturating_add(required_history).saturating_add(ALIGNMENT_SLACK);

        let bound = match config.workspace_bytes {
            Some(given) => {
                ensure!(
                    given >= least,
                    "workspace_bytes",
                    "must be at least {least} for these limits, got {given}"
                );
                Some(given)
            }
            None if config.routing.is_upstream() => None,
            None => Some(default_bound(config).max(least)),
        };
        // Tiles that only just fit are slow, so histories leave them more where there is more.
        let spare = bound.unwrap_or(usize::MAX) - ALIGNMENT_SLACK - required_history;
        let tile_reserve = least_tiles.max((spare / 4).min(128 * MIB));
        let most = bound.unwrap_or_else(|| default_bound(config)) - ALIGNMENT_SLACK;
        let enough = untiled_bytes(config, records).max(least).min(most);
        Ok(Self { bound, enough, required_history, tile_reserve, least_select, least_attention })
    }

    fn limit(&self) -> usize {
        self.bound.unwrap_or(usize::MAX) - ALIGNMENT_SLACK
    }

    /// The room for both histories together.
    pub fn history_room(&self) -> usize {
        self.limit() - self.tile_reserve
    }

    /// The indexer's part of that. Its rows are less than a quarter the size of the main cache's.
    pub fn index_history_room(&self) -> usize {
        (self.history_room() / 4).max(self.required_history)
    }

    /// The rooms beside histories of `history_bytes`. Attention leaves the indexer a quarter, as their tiles meet.
    pub fn rooms(&self, history_bytes: usize) -> Rooms {
        let free = self.limit() - history_bytes;
        let select = (free / 4).clamp(self.least_select, free - self.least_attention);
        Rooms { free, attention: free - select }
    }
}

/// The workspace of a tile in which each PCP rank sends `sent` new tokens.
pub(crate) fn write_bytes(config: &LayerConfig, records: &Records, sent: usize) -> usize {
    let gathered = if config.topology.pcp() > 1 { config.topology.pcp() * sent } else { 0 };
    let tokens = if config.host_writes_cache { [0, 0] } else { [sent, gathered] };
    let tile = total(tokens.map(|rows| rows.saturating_mul(records.new_token.bytes)));
    tile.saturating_add(StagedPools::most_bytes(config))
}

/// An upper bound on the workspace of any step that is cut into neither waves nor tiles.
fn untiled_bytes(config: &LayerConfig, records: &Records) -> usize {
    let topology = &config.topology;
    let tokens = config.limits.token_capacity();
    let blocks = config.limits.block_id_capacity(topology);
    let fresh_pages = tokens / topology.block_size() + config.limits.max_requests;
    let sharded =
        [config.main_layout(), config.index_layout()].into_iter().filter(|cache| cache.sharding.shards() > 1);
    let histories = sharded.map(|cache| HistoryLayout::new(config, cache, blocks, fresh_pages).bytes());
    let scorings = Scoring::ALL.into_iter().filter(|scoring| scoring.is_possible(topology));
    let select = scorings.map(|scoring| scoring.bytes(topology, records, tokens)).max();
    let divisions = Attending::ALL.into_iter().flat_map(|attending| Division::options(config, attending));
    let attention = divisions.map(|division| division.bytes(config, records, tokens)).max();
    let passes = total(select.into_iter().chain(attention)).max(write_bytes(config, records, tokens));
    total(histories.chain([passes]))
}

/// 512 MiB, and under DCP room to gather the longest request.
fn default_bound(config: &LayerConfig) -> usize {
    let longest = config.limits.max_model_len * config.main_layout().row_bytes();
    let history = if config.topology.dcp() > 1 { longest + longest / 5 } else { 0 };
    512 * MIB + history
}
