//! The ways in which ranks can divide the attention of some tokens, with the memory and the time of each.
//!
//! A rank *holds* one group of heads, its TP share, of its PCP rank's tokens. It *works* on one slice of the
//! tokens, with some head groups, over one shard of the keys:
//!
//! ```text
//!                              slices    head groups            shards
//! where the queries lie        1         1                      1
//! token split                  TP        TP                     1
//! moved queries                1         those in a DCP group   DCP
//! moved queries, token split   the rest  TP                     DCP
//! ```

use super::super::memory::total;
use super::super::program::PatternKind;
use super::super::records::{Output, Records};
use super::super::time::{Estimate, Prices};
use crate::config::{LayerConfig, MAX_CALL_HEADS, Routes, TokenSplit};
use crate::topology::{Axis, Topology};

/// Which tokens a pass of attention is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Attending {
    /// Those whose keys are all on their own ranks, in the cache or gathered.
    AtHome,
    /// Those that go to the shards and are on every PCP rank.
    MovedReplicated,
    /// Those that go to the shards and are on one PCP rank.
    MovedOwn,
}

impl Attending {
    pub const ALL: [Self; 3] = [Self::AtHome, Self::MovedReplicated, Self::MovedOwn];

    pub fn of(moves: bool, replicated: bool) -> Self {
        match (moves, replicated) {
            (false, _) => Self::AtHome,
            (true, true) => Self::MovedReplicated,
            (true, false) => Self::MovedOwn,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Division {
    /// The PCP ranks whose different tokens take part.
    pub holders: usize,
    pub slices: usize,
    pub head_groups: usize,
    pub shards: usize,
    /// A shard attends over this many leading columns of each index row, and over the rest only where they hold keys.
    pub narrow_slots: Option<usize>,
    /// Each PCP rank merges a part of the replicated tokens and shares the result. Otherwise each merges them all.
    pub shares_merge: bool,
}

impl Division {
    /// vllm-ascend's way.
    pub fn plain(topology: &Topology, attending: Attending) -> Self {
        let moves = attending != Attending::AtHome;
        Self {
            holders: if attending == Attending::MovedOwn { topology.pcp() } else { 1 },
            slices: 1,
            head_groups: if moves { topology.dcp_head_groups() } else { 1 },
            shards: if moves { topology.dcp() } else { 1 },
            narrow_slots: None,
            shares_merge: false,
        }
    }

    /// Every division that the configuration allows, the plainest first. None if no token can attend that way.
    pub fn options(config: &LayerConfig, attending: Attending) -> impl Iterator<Item = Self> + use<> {
        let topology = config.topology;
        let routes = config.routing.routes;
        let plain = Self::plain(&topology, attending);
        let possible = match attending {
            Attending::AtHome => true,
            Attending::MovedReplicated => topology.dcp() > 1,
            Attending::MovedOwn => topology.dcp() > 1 && topology.pcp() > 1,
        };
        let slices = topology.tp() / plain.head_groups;
        let narrow_slots = narrow_slots(config, plain.shards).filter(|_| routes == Routes::Auto);

        // The heads of a call and the width of its rows can change its rounding, so an invariant layer fixes them.
        let invariant = config.batch_invariant;
        let splits: &[bool] = match config.token_split {
            _ if slices == 1 => &[false],
            TokenSplit::On => &[true],
            TokenSplit::Auto
                if routes == Routes::Auto && !invariant && config.shape.heads <= MAX_CALL_HEADS =>
            {
                &[false, true]
            }
            TokenSplit::Auto | TokenSplit::Off => &[false],
        };
        let narrows: &[bool] = match narrow_slots {
            None => &[false],
            Some(_) if invariant => &[true],
            Some(_) => &[false, true],
        };
        let may_share =
            attending == Attending::MovedReplicated && topology.pcp() > 1 && routes != Routes::Gather;
        let shares: &[bool] = if may_share { &[false, true] } else { &[false] };

        let division = move |split: bool, narrow: bool, shares_merge: bool| Self {
            slices: if split { slices } else { 1 },
            head_groups: if split { topology.tp() } else { plain.head_groups },
            narrow_slots: narrow_slots.filter(|_| narrow),
            shares_merge,
            ..plain
        };
        splits.iter().filter(move |_| possible).flat_map(move |&split| {
            narrows
                .iter()
                .flat_map(move |&narrow| shares.iter().map(move |&share| division(split, narrow, share)))
        })
    }

    /// Whether each rank attends for what it holds, and nothing travels.
    pub fn stays_put(&self) -> bool {
        self.slices == 1 && self.shards == 1
    }

    pub fn sends_queries(&self) -> bool {
        self.head_groups > 1 || self.holders > 1
    }

    /// The ranks that work on each other's queries.
    pub fn team_axis(&self) -> Axis {
        match (self.shards, self.slices) {
            (1, _) => Axis::Tp,
            (_, 1) => Axis::Dcp,
            _ => Axis::Stage,
        }
    }

    /// Where the queries travel. Every PCP rank has the replicated ones already.
    pub fn query_axis(&self, topology: &Topology) -> Axis {
        if self.holders == 1 && topology.pcp() > 1 { Axis::Tp } else { self.team_axis() }
    }

    pub fn query_pattern(&self, topology: &Topology, tokens: usize) -> PatternKind {
        match self.slices {
            _ if self.holders > 1 => PatternKind::Uneven,
            1 => PatternKind::AllGather,
            slices if slices == topology.tp() && tokens.is_multiple_of(slices) => PatternKind::AllToAll,
            _ => PatternKind::Uneven,
        }
    }

    pub fn result_pattern(&self, topology: &Topology, tokens: usize) -> PatternKind {
        let even_if = |even: bool| if even { PatternKind::AllToAll } else { PatternKind::Uneven };
        if self.shards == 1 {
            even_if(tokens.is_multiple_of(self.slices))
        } else if self.holders > 1 || self.slices > 1 {
            PatternKind::Uneven
        } else if self.shares_merge {
            even_if(self.head_groups == 1 && tokens.is_multiple_of(topology.pcp()))
        } else if self.head_groups == 1 {
            PatternKind::AllGather
        } else {
            even_if(topology.pcp() == 1)
        }
    }

    pub fn shared_merge_pattern(topology: &Topology, tokens: usize) -> PatternKind {
        if tokens.is_multiple_of(topology.pcp()) { PatternKind::AllGather } else { PatternKind::Uneven }
    }

    /// What a rank sends back for one token and head group.
    pub fn result_record(&self, records: &Records) -> Output {
        if self.shards > 1 { records.partial } else { records.output }
    }

    /// The most tokens that a rank works on, when each holder has `held`.
    fn worked(&self, held: usize) -> usize {
        (held * self.holders).div_ceil(self.slices)
    }

    /// The most tokens whose results a rank receives.
    fn merged(&self, topology: &Topology, held: usize) -> usize {
        if self.shares_merge { held.div_ceil(topology.pcp()) } else { held }
    }

    /// The workspace of the queries, on the way out and on the way in.
    pub fn query_bytes(&self, records: &Records, held: usize) -> usize {
        let received = if self.sends_queries() { self.head_groups * self.worked(held) } else { 0 };
        total([held, received].map(|rows| rows.saturating_mul(records.query.bytes)))
    }

    /// An upper bound on the workspace of a tile in which each holder has at most `held` tokens.
    pub fn bytes(&self, config: &LayerConfig, records: &Records, held: usize) -> usize {
        if self.stays_put() {
            return 0;
        }
        let topology = &config.topology;
        let worked = self.worked(held);
        let merged = self.merged(topology, held);
        let only_if = |needed: bool, rows: usize| if needed { rows } else { 0 };
        let narrow = self.narrow_slots.is_some();
        let table_row = config.limits.block_columns(topology) * size_of::<i32>();
        let result = self.result_record(records).bytes;
        let buffers = [
            (only_if(self.holders > 1, held), records.indices_bytes),
            (worked, records.indices_bytes),
            (only_if(self.shards > 1, worked), records.indices_bytes),
            (only_if(narrow, worked), table_row),
            (only_if(narrow, worked), size_of::<i32>()),
            (only_if(narrow, 2 * self.head_groups * worked), records.output.bytes),
            (only_if(narrow, 2 * self.head_groups * worked), config.local_heads() * size_of::<f32>()),
            (self.head_groups * worked, result),
            (self.shards * merged, result),
            (only_if(self.shards > 1, merged), records.output.bytes),
            (only_if(self.shares_merge, held), records.output.bytes),
        ];
        let rest = total(buffers.map(|(rows, record)| rows.saturating_mul(record)));
        rest.saturating_add(self.query_bytes(records, held))
    }

    /// The time for `held` tokens on each holder, of which the longest sees `context` keys.
    pub fn estimate(
        &self,
        config: &LayerConfig,
        records: &Records,
        prices: &Prices,
        held: usize,
        context: usize,
    ) -> Estimate {
        let topology = &config.topology;
        let worked = self.worked(held);
        let slots = self.narrow_slots.unwrap_or(config.topk_columns()).min(context.div_ceil(self.shards));
        let work = prices.attention(worked, self.head_groups * config.local_heads(), slots);
        if self.stays_put() {
            return Estimate { work, overhead: 0.0 };
        }

        let bytes = |rows: usize, record: usize| rows as f64 * record as f64;
        let collective = |pattern, axis, bytes: f64| {
            let members = topology.group(axis, 0).size() as f64;
            prices.collective(pattern, axis, bytes * (members - 1.0) / members)
        };
        let result = self.result_record(records).bytes;
        let mut overhead = 0.0;
        if self.sends_queries() {
            let received = bytes(self.head_groups * worked, records.query.bytes);
            overhead += prices.other(bytes(held, records.query.bytes)) + prices.other(0.0);
            overhead += collective(self.query_pattern(topology, held), self.query_axis(topology), received);
        }
        if self.holders > 1 {
            overhead += collective(PatternKind::Uneven, Axis::Pcp, bytes(worked, records.indices_bytes));
        }
        if self.narrow_slots.is_some() {
            overhead += prices.attention(0, 0, 0) + (1 + self.head_groups) as f64 * prices.other(0.0);
            overhead += prices.other(bytes(2 * self.head_groups * worked, result));
        }
        let parts = bytes(self.shards * self.merged(topology, held), result);
        overhead +=
            collective(self.result_pattern(topology, held), self.team_axis(), parts) + prices.other(parts);
        if self.shares_merge {
            let outputs = bytes(held, records.output.bytes);
            overhead += collective(Self::shared_merge_pattern(topology, held), Axis::Pcp, outputs);
            overhead += prices.other(outputs);
        }
        Estimate { work, overhead }
    }
}

/// The width of a narrow index row, if that is narrower than the top-k.
///
/// A shard holds `K / shards` of the selected keys on average. Selections favour runs of neighbours, such as the
/// latest tokens, so there is room for two more whole runs of one shard, and for a quarter more in any case.
fn narrow_slots(config: &LayerConfig, shards: usize) -> Option<usize> {
    /// The vendor's kernel takes an index row in blocks of this many.
    const BLOCK: usize = 128;
    let topk = config.topk_columns();
    // An unfinished pool is among the latest tokens, so it needs no room of its own.
    let mean = config.shape.topk.div_ceil(shards);
    let roomy = mean + (2 * config.topology.interleave()).max(mean / 4);
    let slots = if topk > BLOCK { roomy.next_multiple_of(BLOCK) } else { roomy };
    // With one shard there is no remap to make the narrow rows.
    (shards > 1 && slots < topk).then_some(slots)
}
