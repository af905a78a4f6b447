//! How a rank comes by the top-k of each of its tokens.

use super::Transfer;
use super::builder::{Builder, Pick, Region};
use super::history::{History, Scratch};
use super::in_place::InPlace;
use super::jobs::{Jobs, LANES, Lane, pairs};
use super::routes::{Chosen, Route};
use super::rows::{Keys, RowLists};
use crate::error::Result;
use crate::plan::words::Span;
use crate::topology::Axis;

#[derive(Clone, Debug)]
pub(crate) struct Selection {
    /// The visible keys of each token that needs no scoring. Their rows come first in the pool.
    pub unscored: Span,
    /// The gather of a sharded indexer cache.
    pub history: Option<History>,
    pub whole: Option<Scoring>,
    pub in_place: Option<InPlace>,
    /// Brings this rank's results, if it does not write them to the pool, and its teams' to the end of the pool.
    pub delivery: Option<Transfer>,
    /// This rank's results: those over whole keys, then those merged.
    pub found: Region,
    /// All rows, and each token's among them. None if they are the caller's top-k tensor as they stand.
    pub pool: Option<(Region, Pick)>,
}

/// One call of the indexer.
#[derive(Clone, Debug)]
pub(crate) struct Scoring {
    /// The queries that this rank holds.
    pub held: Pick,
    /// Those, then the ones received. None if the caller's tensors are read in place.
    pub staged: Option<Region>,
    pub rows: RowLists,
    pub pairs: u64,
}

impl Selection {
    pub fn transfers(&self) -> impl Iterator<Item = Transfer> + use<> {
        let in_place =
            self.in_place.as_ref().map_or([None; 2], |stage| [stage.queries, Some(stage.transfer)]);
        History::transfers(self.history).chain(in_place.into_iter().flatten()).chain(self.delivery)
    }

    pub fn pairs(&self) -> u64 {
        self.whole
            .iter()
            .chain(self.in_place.as_ref().map(|stage| &stage.scoring))
            .map(|scoring| scoring.pairs)
            .sum()
    }
}

impl Builder<'_> {
    pub fn selection(
        &mut self,
        routes: &Chosen,
        jobs: &mut Jobs,
        scratch: &mut Scratch,
    ) -> Result<Selection> {
        jobs.assign(self, routes);
        let (step, topology, place) = (self.step, self.topology, self.place);
        let gathers = |request: usize| routes.requests()[request].indexer == Some(Route::GatherHistory);
        let cache = (topology.indexer_sharding(), self.config.index_planes());
        let gather = routes.any(|routes| routes.indexer == Some(Route::GatherHistory));
        let gather = gather
            .then(|| self.history(("indexer keys", Axis::IndexerShard), cache, gathers, scratch))
            .transpose()?;
        let keys = Keys {
            sharding: topology.indexer_sharding(),
            shard: place.indexer_shard,
            gathered: gather.as_ref().map(|g| &g.1),
        };
        let whole = self.whole_scoring(routes, jobs, &keys)?;
        let in_place = self.in_place_scoring(routes, jobs)?;

        let short = step.pieces(place.pcp).map(|piece| piece.part(0..routes.unscored(&piece)));
        let counts = short
            .clone()
            .flat_map(|piece| piece.positions().map(move |x| piece.request.map_or(0, |_| x + 1)));
        let unscored = self.words.padded(short.map(|piece| piece.len).sum(), counts, 0)?;
        let (pool, found, delivery) = self.delivery(jobs, unscored.len)?;
        let order = self.pool_order(routes, jobs)?;
        let direct = delivery.is_none() && order == Pick::Range(0..pool.rows);
        let history = gather.map(|(history, _)| history);
        Ok(Selection {
            unscored,
            history,
            whole,
            in_place,
            delivery,
            found,
            pool: (!direct).then_some((pool, order)),
        })
    }

    fn whole_scoring<Cache>(
        &mut self,
        routes: &Chosen,
        jobs: &Jobs,
        keys: &Keys<'_, Cache>,
    ) -> Result<Option<Scoring>> {
        let (step, rank, pcp_rank) = (self.step, self.rank, self.place.pcp);
        let job =
            |lane: &Lane| lane.job_pieces((step, routes), pcp_rank, jobs.get(*lane, rank).tokens.clone());
        let pieces = LANES.iter().filter(|lane| !lane.in_place).flat_map(job);
        let held = self.pick(pieces.clone().map(|piece| piece.tokens()))?;
        if held.len() == 0 {
            return Ok(None);
        }
        let staged =
            matches!(held, Pick::List(_)).then(|| self.region(held.len(), self.records.index_query.bytes));
        let pairs = pieces.clone().map(|piece| pairs(&piece, piece.len)).sum();
        Ok(Some(Scoring { held, staged, rows: self.row_lists(pieces, 1, keys)?, pairs }))
    }
}
