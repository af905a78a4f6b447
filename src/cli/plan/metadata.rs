//! `plan --json`: every rank's metadata under vllm-ascend's names.
//!
//! It is written rank by rank, since all of it together can be far larger than memory.

use std::io::{BufWriter, Write};

use super::input::Step;
use crate::plan::{Planner, Table};

/// Writes `"key":value` pairs with commas between them.
macro_rules! write_fields {
    ($out:expr, $($key:ident: $value:expr),+ $(,)?) => {{
        let mut separator = "";
        $(
            write!($out, "{}\"{}\":", std::mem::replace(&mut separator, ","), stringify!($key))?;
            serde_json::to_writer(&mut $out, &$value)?;
        )+
    }};
}

pub(super) fn write(step: &Step<'_>, planner: &mut Planner, out: &mut dyn Write) -> anyhow::Result<()> {
    let (topology, mut out) = (step.topology, BufWriter::with_capacity(1 << 16, out));
    let meta = planner.metadata_of(0)?;
    write!(out, "{{")?;
    write_fields!(out,
        decode_sharded: meta.decode_sharded,
        runs_as_prefill: meta.runs_as_prefill.iter().map(|&flag| flag == 1).collect::<Vec<_>>(),
        padded_num_tokens: meta.padded_num_tokens,
        padded_gather_idx: meta.padded_gather_idx,
        hidden_restore_idx: meta.hidden_restore_idx,
        gathered_write_mask: meta.gathered_write_mask,
        kv_gather_block_ids: meta.kv_gather_block_ids,
        indexer_slot_mapping: meta.indexer_slot_mapping,
        indexer_write_slots: meta.indexer_write_slots,
    );

    write!(out, ",\"pcp_ranks\":[")?;
    for pcp_rank in 0..topology.pcp() {
        let meta = planner.metadata_of(pcp_rank * topology.tp())?;
        let cut = |table, pages_per_block| allocated_columns(table, pages_per_block, meta.row_request, step);
        write!(out, "{}{{", if pcp_rank == 0 { "" } else { "," })?;
        write_fields!(out,
            pcp_rank: pcp_rank,
            num_tokens: meta.num_tokens,
            row_request: meta.row_request,
            row_start_pos: meta.row_start_pos,
            query_start_loc: meta.query_start_loc,
            seq_lens: meta.seq_lens,
            positions: meta.positions,
            num_decodes: meta.num_decodes,
            num_decode_tokens: meta.num_decode_tokens,
            num_prefills: meta.num_prefills,
            block_table: cut(meta.block_table, 1),
            indexer_block_table: cut(meta.indexer_block_table, topology.indexer_sharding().pages_per_block()),
            kv_gather_block_table: meta.kv_gather_block_table.map(|table| cut(table, topology.dcp())),
        );
        write!(out, "}}")?;
    }

    write!(out, "],\"ranks\":[")?;
    for rank in 0..topology.stage_size() {
        let (place, meta) = (topology.coordinates(rank)?, planner.metadata_of(rank)?);
        write!(out, "{}{{", if rank == 0 { "" } else { "," })?;
        write_fields!(out,
            rank: rank,
            tp_rank: place.tp,
            pcp_rank: place.pcp,
            dcp_rank: place.dcp,
            dcp_seq_lens: meta.dcp_seq_lens,
            slot_mapping: meta.slot_mapping,
            kv_write_slots: meta.kv_write_slots,
            local_write_slots: meta.local_write_slots,
        );
        // Upstream replicates the indexer cache, so its format has these lists only once.
        if topology.indexer_shards() > 1 {
            write!(out, ",")?;
            write_fields!(out,
                indexer_shard: place.indexer_shard,
                indexer_slot_mapping: meta.indexer_slot_mapping,
                indexer_write_slots: meta.indexer_write_slots,
            );
        }
        write!(out, "}}")?;
    }
    writeln!(out, "]}}")?;
    Ok(out.flush()?)
}

fn allocated_columns<'a>(
    table: Table<'a>,
    pages_per_block: usize,
    row_request: &[i32],
    step: &Step<'_>,
) -> Vec<&'a [i32]> {
    let columns = |&request: &i32| step.requests[request as usize].block_ids.len() * pages_per_block;
    row_request.iter().map(columns).enumerate().map(|(row, columns)| &table.row(row)[..columns]).collect()
}
