//! Bringing a tile's queries and top-k rows to the ranks that work on them.

use super::super::op::{Action, Stage, TransferId};
use super::super::operand::{Argument, Operand, Pair, Pick, Region};
use super::super::program::PatternKind;
use super::builder::{Builder, Share, Shipment, inside, shifted};
use super::tile::Tile;
use crate::error::Result;
use crate::topology::Axis;

/// A tile whose queries are on their way.
pub(super) struct SentQueries<'a> {
    pub tile: Tile<'a>,
    /// This rank's tokens in it.
    pub held: Pick,
    /// Where the queries that it works on will be.
    pub queries: Pair,
    pub transfer: Option<TransferId>,
}

impl Builder<'_> {
    pub(super) fn send_queries<'t>(&mut self, tile: Tile<'t>) -> Result<SentQueries<'t>> {
        let division = tile.division;
        let query = self.setting.records.query;
        let held_numbers = tile.held(self.rank);
        let held = self.pick(tile.pieces(held_numbers.clone()))?;
        let send = Region::new(tile.buffers.held_queries, held.len(), query.bytes);
        if !division.sends_queries() {
            let first = self.read(Stage::Attend, Argument::QNope, &held, send.field(query.nope));
            let second =
                query.rope.map(|rope| self.read(Stage::Attend, Argument::QRope, &held, send.field(rope)));
            return Ok(SentQueries { tile, held, queries: Pair { first, second }, transfer: None });
        }

        self.take(Stage::Attend, send.field(query.nope), Argument::QNope, &held);
        if let Some(rope) = query.rope {
            self.take(Stage::Attend, send.field(rope), Argument::QRope, &held);
        }
        let worked = tile.worked(self.rank);
        let recv = Region::new(tile.buffers.queries, division.head_groups * worked.len(), query.bytes);
        let axis = division.query_axis(&self.topology);
        let pattern = division.query_pattern(&self.topology, tile.total);
        let mut held_by = tile.holdings();
        let id =
            self.start(Stage::Attend, Shipment { name: "queries", axis, pattern, send, recv }, |member| {
                Share {
                    send: inside(&tile.worked(member), &held_numbers),
                    recv: shifted(inside(&held_by(member), &worked), tile.head_group(member) * worked.len()),
                }
            });
        let by_token = |field| recv.field(field).by_token(division.head_groups);
        let queries = Pair::in_workspace(by_token(query.nope), query.rope.map(by_token));
        Ok(SentQueries { tile, held, queries, transfer: Some(id) })
    }

    /// The index rows of the tokens that this rank works on, as positions among the keys that it has.
    pub(super) fn worked_indices(&mut self, tile: &Tile<'_>, held: &Pick) -> Result<Operand> {
        let records = &self.setting.records;
        let worked = tile.worked(self.rank);
        let rows = |buf, rows| Region::new(buf, rows, records.indices_bytes);
        let recv = rows(tile.buffers.topk, worked.len());
        let positions = if tile.division.holders == 1 {
            let tokens = self.pick(tile.pieces(worked.clone()))?;
            self.read(Stage::Remap, Argument::Topk, &tokens, recv.field(records.indices))
        } else {
            let send = rows(tile.buffers.held_topk, held.len());
            self.take(Stage::Remap, send.field(records.indices), Argument::Topk, held);
            // The members of a PCP group all work on the same slice.
            let wanted = inside(&worked, &tile.held(self.rank));
            let mut held_by = tile.holdings();
            let pattern = PatternKind::Uneven;
            let shipment = Shipment { name: "top-k of moved queries", axis: Axis::Pcp, pattern, send, recv };
            let id = self.start(Stage::Remap, shipment, |member| Share {
                send: wanted.clone(),
                recv: inside(&held_by(member), &worked),
            });
            self.wait(Stage::Remap, id);
            recv.field(records.indices).into()
        };
        if tile.division.shards == 1 || worked.is_empty() {
            return Ok(positions);
        }
        let local = rows(tile.buffers.shard_topk, worked.len()).field(records.indices);
        self.push(Stage::Remap, Action::Remap { local, positions });
        Ok(local.into())
    }
}
