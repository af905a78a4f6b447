//! The ways in which ranks can divide the selection of some tokens, with the memory and the time of each.
//!
//! The ranks that hold the same queries form *teams*. A team selects for all of those tokens once, a consecutive
//! *job* on each member, and shares the result. With the query split all holders are one team. Without it a team is
//! one rank, or the holders within one shard group where the shards score in place.

use super::super::memory::total;
use super::super::program::PatternKind;
use super::super::records::Records;
use super::super::time::{Estimate, Prices};
use crate::topology::{Axis, Topology};

/// Which tokens a pass of the indexer is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scoring {
    /// They are on every PCP rank. Otherwise each PCP rank has its own.
    pub replicated: bool,
    /// Each shard scores its keys, and the job's rank merges. Otherwise that rank scores all keys.
    pub in_place: bool,
}

/// Ranks of a stage, `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Team {
    first: usize,
    stride: usize,
    pub size: usize,
}

impl Team {
    /// The place in the team of one of its ranks.
    pub fn member(&self, rank: usize) -> usize {
        (rank - self.first) / self.stride
    }
}

/// The scoring that some tokens need, on one PCP rank.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub tokens: usize,
    pub pairs: f64,
    /// The keys of their requests: of all together, and of the longest.
    pub keys: f64,
    pub longest: usize,
}

impl Scoring {
    pub const ALL: [Self; 4] = [
        Self { replicated: true, in_place: false },
        Self { replicated: false, in_place: false },
        Self { replicated: true, in_place: true },
        Self { replicated: false, in_place: true },
    ];

    /// Its place in [`ALL`](Self::ALL).
    pub fn index(self) -> usize {
        2 * usize::from(self.in_place) + usize::from(!self.replicated)
    }

    pub fn is_possible(self, topology: &Topology) -> bool {
        (self.replicated || topology.pcp() > 1) && (!self.in_place || topology.indexer_shards() > 1)
    }

    pub fn team(self, topology: &Topology, split: bool, rank: usize) -> Team {
        let tp = topology.tp();
        let holders =
            if self.replicated { 0..topology.stage_size() } else { rank / tp * tp..(rank / tp + 1) * tp };
        if split {
            return Team { first: holders.start, stride: 1, size: holders.len() };
        }
        let alone = Team { first: rank, stride: 1, size: 1 };
        if !self.in_place {
            return alone;
        }
        let shards = topology.group(Axis::IndexerShard, rank);
        let stride = shards.rank(1) - shards.rank(0);
        if self.replicated {
            Team { first: shards.rank(0), stride, size: shards.size() }
        } else if stride == 1 {
            let first = shards.rank(0).max(holders.start);
            let end = (shards.rank(0) + shards.size()).min(holders.end);
            Team { first, stride, size: end - first }
        } else {
            alone
        }
    }

    /// The group in which the teams share their results. None if every team is one rank.
    pub fn delivery_axis(self, topology: &Topology, split: bool) -> Option<Axis> {
        let axis = match (self.replicated, split) {
            (true, true) => Axis::Stage,
            (true, false) => Axis::IndexerShard,
            (false, _) => Axis::Tp,
        };
        // Rank 0's team is never smaller than another's.
        (self.team(topology, split, 0).size > 1).then_some(axis)
    }

    /// The most PCP ranks whose different tokens one shard group scores.
    pub fn holders_in_shard_group(self, topology: &Topology) -> usize {
        let tp = topology.tp();
        let shards = topology.indexer_shards();
        match () {
            () if self.replicated || !self.in_place => 1,
            () if topology.dcp() == topology.pcp() => shards,
            () if tp.is_multiple_of(shards) => 1,
            () => (shards.div_ceil(tp) + 1).min(topology.pcp()),
        }
    }

    /// An upper bound on the workspace of a tile in which each holder has at most `held` tokens. Jobs are cut by
    /// pairs, so one job may have nearly all of them.
    pub fn bytes(self, topology: &Topology, records: &Records, held: usize) -> usize {
        let scored = held * self.holders_in_shard_group(topology);
        let in_place = |rows: usize| if self.in_place { rows } else { 0 };
        let pooled = if records.expands_selection() { held } else { 0 };
        let buffers = [
            (scored, records.index_query_bytes),
            (in_place(scored), records.candidates.bytes),
            (in_place(held * topology.indexer_shards()), records.candidates.bytes),
            (held, records.selection_bytes),
            (held, records.selection_bytes),
            (pooled, records.selection_bytes),
            (pooled, records.indices_bytes),
        ];
        total(buffers.map(|(rows, record)| rows.saturating_mul(record)))
    }

    pub fn estimate(
        self,
        topology: &Topology,
        records: &Records,
        prices: &Prices,
        split: bool,
        load: &Load,
    ) -> Estimate {
        let team = self.team(topology, split, 0).size;
        let plain_team = self.team(topology, false, 0).size;
        let ways = team.div_ceil(plain_team).min(load.tokens).max(1) as f64;
        let shards = if self.in_place { topology.indexer_shards() as f64 } else { 1.0 };
        let keys = (load.keys / ways).max(load.longest as f64);
        let work = prices.indexer(load.pairs / ways / shards, keys / shards);
        let delivery = self.delivery_axis(topology, split).map_or(0.0, |axis| {
            let bytes = load.tokens as f64 * records.selection_bytes as f64;
            let received = bytes * (team - 1) as f64 / team as f64;
            prices.collective(PatternKind::AllGather, axis, received) + prices.other(bytes)
        });
        Estimate { work, overhead: delivery }
    }
}
