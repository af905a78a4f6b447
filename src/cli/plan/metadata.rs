//! `plan --json`: every rank's metadata under vllm-ascend's names.
//!
//! Each rank is planned as it is written, since all of them together can be far larger than memory.

use std::cell::RefCell;
use std::io::Write;

use serde::ser::{Error as _, SerializeSeq};
use serde::{Serialize, Serializer};

use super::input::Step;
use crate::cli::output::write_json;
use crate::plan::{Metadata, Planner, Table};
use crate::topology::Coordinates;

pub(super) fn write(step: &Step<'_>, planner: &mut Planner, out: &mut dyn Write) -> anyhow::Result<()> {
    let common = Common::new(&planner.metadata_of(0)?);
    let planner = &RefCell::new(planner);
    let report = Report {
        common,
        pcp_ranks: List { step, planner, of: Entries::PcpRanks },
        ranks: List { step, planner, of: Entries::Ranks },
    };
    write_json(out, &report)
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    common: Common,
    pcp_ranks: List<'a>,
    ranks: List<'a>,
}

struct List<'a> {
    step: &'a Step<'a>,
    planner: &'a RefCell<&'a mut Planner>,
    of: Entries,
}

enum Entries {
    PcpRanks,
    Ranks,
}

impl Serialize for List<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let topology = self.step.topology;
        let stride = match self.of {
            Entries::PcpRanks => topology.tp(),
            Entries::Ranks => 1,
        };
        let mut planner = self.planner.borrow_mut();
        let mut list = serializer.serialize_seq(None)?;
        for rank in (0..topology.stage_size()).step_by(stride) {
            let place = topology.coordinates(rank).map_err(S::Error::custom)?;
            let metadata = planner.metadata_of(rank).map_err(S::Error::custom)?;
            match self.of {
                Entries::PcpRanks => list.serialize_element(&PcpRank::new(self.step, place, &metadata))?,
                Entries::Ranks => list.serialize_element(&Rank::new(self.step, rank, place, &metadata))?,
            }
        }
        list.end()
    }
}

/// What all ranks share. The indexer's slots are those of shard 0.
#[derive(Serialize)]
struct Common {
    decode_sharded: bool,
    runs_as_prefill: Vec<bool>,
    padded_num_tokens: usize,
    padded_gather_idx: Option<Vec<i32>>,
    hidden_restore_idx: Option<Vec<i32>>,
    gathered_write_mask: Option<Vec<i32>>,
    kv_gather_block_ids: Option<Vec<i32>>,
    indexer_slot_mapping: Vec<i32>,
    indexer_write_slots: Vec<i32>,
}

impl Common {
    fn new(metadata: &Metadata<'_>) -> Self {
        Self {
            decode_sharded: metadata.decode_sharded,
            runs_as_prefill: metadata.runs_as_prefill.iter().map(|&flag| flag == 1).collect(),
            padded_num_tokens: metadata.padded_num_tokens,
            padded_gather_idx: metadata.padded_gather_idx.map(Vec::from),
            hidden_restore_idx: metadata.hidden_restore_idx.map(Vec::from),
            gathered_write_mask: metadata.gathered_write_mask.map(Vec::from),
            kv_gather_block_ids: metadata.kv_gather_block_ids.map(Vec::from),
            indexer_slot_mapping: metadata.indexer_slot_mapping.into(),
            indexer_write_slots: metadata.indexer_write_slots.into(),
        }
    }
}

/// What the ranks of one TP group share.
#[derive(Serialize)]
struct PcpRank<'a> {
    pcp_rank: usize,
    num_tokens: usize,
    row_request: &'a [i32],
    row_start_pos: &'a [i32],
    query_start_loc: &'a [i32],
    seq_lens: &'a [i32],
    positions: &'a [i32],
    num_decodes: usize,
    num_decode_tokens: usize,
    num_prefills: usize,
    block_table: Vec<&'a [i32]>,
    indexer_block_table: Vec<&'a [i32]>,
    kv_gather_block_table: Option<Vec<&'a [i32]>>,
}

impl<'a> PcpRank<'a> {
    fn new(step: &Step<'_>, place: Coordinates, metadata: &Metadata<'a>) -> Self {
        let allocated_columns = |table: Table<'a>, pages_per_block: usize| {
            let blocks =
                metadata.row_request.iter().map(|&request| step.requests[request as usize].block_ids.len());
            blocks.enumerate().map(|(row, blocks)| &table.row(row)[..blocks * pages_per_block]).collect()
        };
        let index_pages = step.topology.indexer_sharding().pages_per_block();
        Self {
            pcp_rank: place.pcp,
            num_tokens: metadata.num_tokens,
            row_request: metadata.row_request,
            row_start_pos: metadata.row_start_pos,
            query_start_loc: metadata.query_start_loc,
            seq_lens: metadata.seq_lens,
            positions: metadata.positions,
            num_decodes: metadata.num_decodes,
            num_decode_tokens: metadata.num_decode_tokens,
            num_prefills: metadata.num_prefills,
            block_table: allocated_columns(metadata.block_table, 1),
            indexer_block_table: allocated_columns(metadata.indexer_block_table, index_pages),
            kv_gather_block_table: metadata
                .kv_gather_block_table
                .map(|table| allocated_columns(table, step.topology.dcp())),
        }
    }
}

#[derive(Serialize)]
struct Rank<'a> {
    rank: usize,
    tp_rank: usize,
    pcp_rank: usize,
    dcp_rank: usize,
    dcp_seq_lens: Option<&'a [i32]>,
    slot_mapping: &'a [i32],
    kv_write_slots: &'a [i32],
    local_write_slots: Option<&'a [i32]>,
    /// Upstream replicates the indexer cache, so its format has these lists only once.
    #[serde(flatten)]
    own_shard: Option<IndexerShard<'a>>,
}

#[derive(Serialize)]
struct IndexerShard<'a> {
    indexer_shard: usize,
    indexer_slot_mapping: &'a [i32],
    indexer_write_slots: &'a [i32],
}

impl<'a> Rank<'a> {
    fn new(step: &Step<'_>, rank: usize, place: Coordinates, metadata: &Metadata<'a>) -> Self {
        Self {
            rank,
            tp_rank: place.tp,
            pcp_rank: place.pcp,
            dcp_rank: place.dcp,
            dcp_seq_lens: metadata.dcp_seq_lens,
            slot_mapping: metadata.slot_mapping,
            kv_write_slots: metadata.kv_write_slots,
            local_write_slots: metadata.local_write_slots,
            own_shard: (step.topology.indexer_shards() > 1).then_some(IndexerShard {
                indexer_shard: place.indexer_shard,
                indexer_slot_mapping: metadata.indexer_slot_mapping,
                indexer_write_slots: metadata.indexer_write_slots,
            }),
        }
    }
}
