//! What holds for every step of a layer.

use super::super::records::Records;
use super::super::time::{Estimate, Prices, fastest};
use super::budget::Budget;
use super::division::{Attending, Division};
use crate::config::{CacheLayout, LayerConfig, Routes};
use crate::error::Result;
use crate::plan::MAX_TABLE_WORDS;

/// A captured table is uploaded whole if it is small, or if more than one part in so many is in use.
const LEAST_SPARSE_ENTRIES: usize = 1024;
const SPARSE_SHARE: usize = 4;

pub(crate) struct Setting {
    pub config: LayerConfig,
    pub main: CacheLayout,
    pub index: CacheLayout,
    pub records: Records,
    pub budget: Budget,
    pub prices: Prices,
    pub(super) byte_prices: Prices,
    /// Whether the backend's indexer can return scores. Without them a sharded indexer cache is gathered.
    pub index_scores: bool,
    /// For each of [`Attending::ALL`], the divisions to choose from.
    divisions: [Vec<Division>; 3],
}

impl Setting {
    pub fn new(config: &LayerConfig, index_scores: bool) -> Result<Self> {
        config.check()?;
        let records = Records::new(config);
        Ok(Self {
            config: *config,
            main: config.main_layout(),
            index: config.index_layout(),
            records,
            budget: Budget::new(config, &records, index_scores)?,
            prices: Prices::new(config),
            byte_prices: Prices::bytes_only(config),
            index_scores,
            divisions: Attending::ALL.map(|attending| Division::options(config, attending).collect()),
        })
    }

    /// The most entries of a captured table that are uploaded apart from the rest of it.
    pub fn largest_table_corner(&self) -> usize {
        let LayerConfig { topology, limits, .. } = &self.config;
        let widest = (limits.max_requests + 1) * limits.block_columns(topology) * topology.dcp();
        widest.min(MAX_TABLE_WORDS).div_ceil(SPARSE_SHARE)
    }

    /// The most entries in use for which a table of `entries` counts as sparse.
    pub fn sparse_limit(&self, entries: usize) -> usize {
        if entries < LEAST_SPARSE_ENTRIES {
            0
        } else {
            (entries / SPARSE_SHARE).min(self.largest_table_corner())
        }
    }

    /// What routes and divisions of attention are chosen by.
    pub(super) fn route_prices(&self) -> &Prices {
        if self.config.routing.routes == Routes::LeastBytes { &self.byte_prices } else { &self.prices }
    }

    pub fn divisions(&self, attending: Attending) -> &[Division] {
        &self.divisions[attending as usize]
    }

    pub(super) fn best_division(
        &self,
        prices: &Prices,
        attending: Attending,
        held: usize,
        context: usize,
    ) -> Option<(Division, Estimate)> {
        let estimate =
            |division: &Division| division.estimate(&self.config, &self.records, prices, held, context);
        fastest(self.divisions(attending).iter().map(|division| (*division, estimate(division))))
    }
}
