//! Which rows of each cache a rank holds, and how the pool reaches them.

use std::ops::Range;

use crate::config::{CacheKind, LayerConfig, Pooling};
use crate::error::Result;
use crate::topology::{Axis, Sharding};

/// One shard of one cache.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Share {
    pub pooling: Pooling,
    pub sharding: Sharding<()>,
    /// The ranks that together hold one copy of the cache. A rank's place among them is its shard.
    pub axis: Axis,
    pub shard: usize,
}

impl Share {
    /// The one that `rank` holds.
    pub fn of(config: &LayerConfig, rank: usize, cache: CacheKind) -> Self {
        let layout = match cache {
            CacheKind::Main => config.main_layout(),
            CacheKind::Index => config.index_layout(),
        };
        let shard = config.topology.group(layout.axis, rank).index();
        Self { pooling: layout.pooling, sharding: layout.sharding, axis: layout.axis, shard }
    }

    /// Its rows for these positions of a request, counted from its first row of the request.
    pub(super) fn rows(&self, positions: Range<usize>) -> Range<usize> {
        let all = self.rows_of_all_shards(positions);
        self.sharding.local_len(self.shard, all.start)..self.sharding.local_len(self.shard, all.end)
    }

    fn rows_of_all_shards(&self, positions: Range<usize>) -> Range<usize> {
        self.pooling.keys(positions.start)..self.pooling.keys(positions.end)
    }

    /// Where those rows belong among all shards' rows for the positions, counted from the first of them.
    pub(super) fn places(&self, positions: Range<usize>) -> Vec<Range<usize>> {
        let mut places = Vec::new();
        let mut start = 0;
        for run in self.sharding.runs(self.rows_of_all_shards(positions)) {
            if run.shard == self.shard {
                places.push(start..start + run.len);
            }
            start += run.len;
        }
        places
    }
}

/// One tensor of one layer's caches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerPlane {
    /// Counted from the first layer given.
    pub layer: usize,
    pub cache: CacheKind,
    /// Its place among the tensors of that cache.
    pub index: usize,
    pub row_bytes: usize,
}

/// A rank's pages of a request. The rows of one call are [`Share::rows`], and lie within one block id.
pub(crate) trait LocalPages {
    /// Copies rows to the host.
    fn read(&mut self, plane: LayerPlane, rows: Range<usize>, bytes: &mut [u8]) -> Result<()>;

    /// Overwrites them.
    fn write(&mut self, plane: LayerPlane, rows: Range<usize>, bytes: &[u8]) -> Result<()>;

    /// Sends `send[i]` to member `i` of the group along `axis`, and fills `recv[i]` with what that member sent.
    fn exchange(&mut self, axis: Axis, send: &[Vec<u8>], recv: &mut [Vec<u8>]) -> Result<()>;
}
