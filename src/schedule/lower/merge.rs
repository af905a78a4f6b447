//! Bringing a tile's results back to the ranks that hold its tokens, and merging the shards' parts.
//!
//! The parts always merge at once and in the order of the shards, so every division gives the same bits.

use super::super::op::{Action, Stage, TransferId};
use super::super::operand::{Argument, Operand, Pick, Region};
use super::super::strategy::Division;
use super::builder::{Builder, Share, Shipment, inside, shifted};
use super::queries::SentQueries;
use super::tile::Tile;
use crate::topology::Axis;

/// A tile whose results are on their way.
pub(super) struct SentResults<'a> {
    tile: Tile<'a>,
    held: Pick,
    /// A part of each merged token from each shard, one shard after another.
    parts: Region,
    transfer: TransferId,
}

impl Builder<'_> {
    pub(super) fn send_results<'t>(&mut self, sent: SentQueries<'t>) -> SentResults<'t> {
        let SentQueries { tile, held, .. } = sent;
        let division = tile.division;
        let worked = tile.worked(self.rank);
        let merged = tile.merged(self.rank, tile.held(self.rank));
        let send = self.results(&tile);
        let parts = Region::new(tile.buffers.parts, division.shards * merged.len(), send.record);
        let shipment = Shipment {
            name: if division.shards > 1 { "partial results" } else { "outputs" },
            axis: division.team_axis(),
            pattern: division.result_pattern(&self.topology, tile.total),
            send,
            recv: parts,
        };
        let mut held_by = tile.holdings();
        let transfer = self.start(Stage::Merge, shipment, |member| {
            let wanted = tile.merged(member, held_by(member));
            Share {
                send: shifted(inside(&wanted, &worked), tile.head_group(member) * worked.len()),
                recv: shifted(inside(&tile.worked(member), &merged), tile.shard(member) * merged.len()),
            }
        });
        SentResults { tile, held, parts, transfer }
    }

    pub(super) fn receive_results(&mut self, sent: &SentResults<'_>) {
        let SentResults { tile, held, parts, transfer } = sent;
        let output = self.setting.records.output;
        let record = tile.division.result_record(&self.setting.records);
        self.wait(Stage::Merge, *transfer);
        let Some(lse) = record.lse else {
            return self.put(Stage::Merge, Argument::Out, held, parts.field(record.out));
        };

        let shards = tile.division.shards;
        let merge_into = |out: Operand| Action::MergePartials {
            parts: parts.field(record.out).split_rows(shards),
            part_lse: parts.field(lse).split_rows(shards),
            out,
            lse: None,
        };
        let merged = Region::new(tile.buffers.merged, parts.rows / shards, output.bytes);
        if !tile.division.shares_merge {
            return self.write(Stage::Merge, Argument::Out, held, merged.field(output.out), merge_into);
        }

        if merged.rows > 0 {
            self.push(Stage::Merge, merge_into(merged.field(output.out).into()));
        }
        let recv = Region::new(tile.buffers.outputs, tile.total, output.bytes);
        let pattern = Division::shared_merge_pattern(&self.topology, tile.total);
        let shipment = Shipment { name: "merged results", axis: Axis::Pcp, pattern, send: merged, recv };
        let id = self.start(Stage::Merge, shipment, |member| Share {
            send: 0..merged.rows,
            recv: tile.merged(member, 0..tile.total),
        });
        self.wait(Stage::Merge, id);
        self.put(Stage::Merge, Argument::Out, held, recv.field(output.out));
    }
}
