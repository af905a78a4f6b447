//! The groups of ranks along each axis.

use super::Topology;

/// A way to group ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Axis {
    /// Ranks with the same tokens and different heads.
    Tp,
    /// Ranks with the same heads and different prefill tokens.
    Pcp,
    /// Ranks that together hold one main KV cache.
    Dcp,
    /// The same place in each pipeline stage.
    Pp,
    /// The same place in each replica.
    Dp,
    /// All ranks of one pipeline stage.
    Stage,
    /// Ranks that together hold one indexer cache.
    IndexerShard,
    /// Ranks of a pipeline stage that hold the same indexer shard.
    IndexerQuerySplit,
}

impl Axis {
    /// The name used in reports and JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tp => "tp",
            Self::Pcp => "pcp",
            Self::Dcp => "dcp",
            Self::Pp => "pp",
            Self::Dp => "dp",
            Self::Stage => "stage",
            Self::IndexerShard => "indexer_shard",
            Self::IndexerQuerySplit => "indexer_query_split",
        }
    }
}

/// One rank's group along an axis. Members are in ascending rank order, as a collective lays them out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    first: usize,
    /// Members come in runs of `run` consecutive ranks, `stride` apart.
    run: usize,
    stride: usize,
    size: usize,
    index: usize,
}

impl Group {
    /// The number of members.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The place in the group of the rank that it was asked for.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The global rank of member `index`.
    pub fn rank(&self, index: usize) -> usize {
        self.first + index / self.run * self.stride + index % self.run
    }

    /// The members' global ranks.
    pub fn ranks(self) -> impl ExactSizeIterator<Item = usize> + Clone {
        (0..self.size).map(move |index| self.rank(index))
    }
}

/// The axes that a layer's collectives may use, in order of preference among equal ones.
const COLLECTIVE_AXES: [Axis; 5] = [Axis::Tp, Axis::Pcp, Axis::Dcp, Axis::Stage, Axis::IndexerShard];

impl Topology {
    /// The group of `rank` along `axis`.
    pub fn group(&self, axis: Axis, rank: usize) -> Group {
        let stage = self.stage_size();
        let dcp_stride = if self.pcp > 1 && self.dcp == self.pcp { self.tp } else { 1 };
        let shards = self.indexer_shards;
        let (run, stride, runs) = match axis {
            Axis::Tp => (1, 1, self.tp),
            Axis::Pcp => (1, self.tp, self.pcp),
            Axis::Dcp => (1, dcp_stride, self.dcp),
            Axis::Pp => (1, stage, self.pp),
            Axis::Dp => (1, stage * self.pp, self.dp),
            Axis::Stage => (1, 1, stage),
            Axis::IndexerShard => (1, dcp_stride, shards),
            Axis::IndexerQuerySplit => (dcp_stride, dcp_stride * shards, stage / (dcp_stride * shards)),
        };
        let which_run = rank / stride % runs;
        let in_run = rank % run;
        let first = rank - which_run * stride - in_run;
        Group { first, run, stride, size: run * runs, index: which_run * run + in_run }
    }

    /// Every group along `axis`, in the order in which vLLM creates them.
    pub fn groups(&self, axis: Axis) -> Vec<Vec<usize>> {
        let groups = (0..self.world_size()).map(|rank| self.group(axis, rank));
        let mut groups: Vec<_> = groups.filter(|group| group.index == 0).collect();
        // vLLM swaps the axis with TP in its grid of ranks, so TP takes that axis's place in the order.
        match axis {
            Axis::Pp => groups.sort_by_key(|group| (group.first / self.stage_size(), group.first % self.tp)),
            Axis::Dp => groups.sort_by_key(|group| group.first % self.tp),
            _ => {}
        }
        groups.into_iter().map(|group| group.ranks().collect()).collect()
    }

    /// The axes that need a communicator. Single-rank groups and repeats of an earlier axis are left out.
    pub fn collective_axes(&self) -> Vec<Axis> {
        let needed = |&axis: &Axis| self.group(axis, 0).size > 1 && self.collective_axis(axis) == axis;
        COLLECTIVE_AXES.into_iter().filter(needed).collect()
    }

    /// The first collective axis with the same groups as `axis`.
    pub(crate) fn collective_axis(&self, axis: Axis) -> Axis {
        let group = self.group(axis, 0);
        COLLECTIVE_AXES.into_iter().find(|&other| self.group(other, 0) == group).unwrap_or(axis)
    }
}
