//! Bringing each block to its writer, where the interleave has spread it over several ranks.
//!
//! A column of the block table has `DCP` blocks, and DCP rank `d` writes block `d`. The ranks that share a cache have
//! consecutive DCP ranks, so they write consecutive blocks, and one exchange gives each the rows of its own.

use std::ops::Range;

use super::{Transfer, Value, bytes_of, zeros};
use crate::config::CacheKind;
use crate::error::Result;
use crate::pool::space::CACHES;
use crate::pool::{LayerPlane, LocalPages, Share};

impl Transfer<'_> {
    /// The bytes of `values`, which are those of this rank's block in `column`, or none if that is not saved.
    pub(super) fn gather(
        &self,
        column: usize,
        values: &[Value<'_>],
        pages: &mut dyn LocalPages,
    ) -> Result<Vec<Vec<u8>>> {
        let mut gathered = values.iter().map(|value| zeros(value.form.bytes)).collect::<Result<Vec<_>>>()?;
        for cache in CACHES {
            let own = self.share(cache);
            let blocks = self.blocks_of_group(column, own);
            let own_block = &blocks[own.shard];
            for (shard, received) in self.swap_rows(cache, &blocks, pages)?.iter().enumerate() {
                let places = Share { shard, ..own }.places(own_block.clone());
                let mut rest = received.as_slice();
                for (value, bytes) in values.iter().zip(&mut gathered) {
                    for (plane, span) in value.form.planes.iter().filter(|(plane, _)| plane.cache == cache) {
                        for place in &places {
                            let target = &mut bytes[span.clone()][bytes_of(place, *plane)];
                            let (rows, later) = rest.split_at(target.len());
                            target.copy_from_slice(rows);
                            rest = later;
                        }
                    }
                }
            }
        }
        Ok(gathered)
    }

    /// For each rank that shares a cache with this one, the positions that it saves of `column`. They may be none.
    fn blocks_of_group(&self, column: usize, own: Share) -> Vec<Range<usize>> {
        let first = column * self.topology.dcp() + self.main.shard - own.shard;
        let members = own.sharding.shards();
        let saved = self.saved_positions();
        let within = |position: usize| position.clamp(saved.start, saved.end);
        let blocks = (first..first + members).map(|block| self.positions(block..block + 1));
        blocks.map(|block| within(block.start)..within(block.end)).collect()
    }

    /// Gives each member this rank's rows of its block, and returns each member's rows of this rank's block.
    ///
    /// A member's rows come tensor after tensor.
    fn swap_rows(
        &self,
        cache: CacheKind,
        blocks: &[Range<usize>],
        pages: &mut dyn LocalPages,
    ) -> Result<Vec<Vec<u8>>> {
        let planes = self.forms.iter().flat_map(|form| &form.planes).map(|(plane, _)| *plane);
        let planes: Vec<LayerPlane> = planes.filter(|plane| plane.cache == cache).collect();
        let positions = blocks[0].start..blocks[blocks.len() - 1].end;
        if planes.is_empty() || positions.is_empty() {
            return Ok(Vec::new());
        }
        let own = self.share(cache);
        let all_rows = own.rows(positions);
        let mut send = vec![Vec::new(); blocks.len()];
        for &plane in &planes {
            let mut bytes = zeros(all_rows.len() * plane.row_bytes)?;
            pages.read(plane, all_rows.clone(), &mut bytes)?;
            for (sent, block) in send.iter_mut().zip(blocks) {
                let rows = own.rows(block.clone());
                let rows = rows.start - all_rows.start..rows.end - all_rows.start;
                sent.extend_from_slice(&bytes[bytes_of(&rows, plane)]);
            }
        }
        if blocks.len() == 1 {
            return Ok(send);
        }
        let token_bytes: usize = planes.iter().map(|plane| plane.row_bytes).sum();
        let room = |shard| zeros(Share { shard, ..own }.rows(blocks[own.shard].clone()).len() * token_bytes);
        let mut recv = (0..blocks.len()).map(room).collect::<Result<Vec<_>>>()?;
        pages.exchange(own.axis, &send, &mut recv)?;
        Ok(recv)
    }
}
