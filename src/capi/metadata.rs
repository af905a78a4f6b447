//! One rank's metadata, as pointers into the planner's buffer.

use super::arguments::{Growing, growing, required};
use super::planner::SfaPlanner;
use super::{SfaStatus, guard};
use crate::plan::Table;

/// A list in the planner's buffer. `data` is null if the list is absent.
#[repr(C)]
pub struct SfaList {
    pub data: *const i32,
    pub len: usize,
}

/// A row-major block table in the planner's buffer. `data` is null if the table is absent.
#[repr(C)]
pub struct SfaTable {
    pub data: *const i32,
    pub rows: usize,
    pub columns: usize,
}

/// What a model runner needs on one rank for one step, in vllm-ascend's layouts.
///
/// With `N` padded tokens, entry `p * N + j` of *gathered order* is token `j` of PCP rank `p`. *Write order* is
/// the same without the repeats of leading decodes. A slot of -1 is not written.
#[repr(C)]
pub struct SfaMetadata {
    pub struct_size: usize,
    /// The buffer that holds every list below, each on a 32-byte boundary. Its address never changes.
    pub words: SfaList,
    /// Whether each decode has one PCP owner: with PCP and no DCP.
    pub decode_sharded: bool,
    /// For each request of the batch, 1 if it runs as a prefill.
    pub runs_as_prefill: SfaList,
    /// `N`: the largest token count of any PCP rank.
    pub padded_num_tokens: usize,
    /// Gathered order: each entry's token in the unsplit batch, or 0 for padding. Absent without PCP.
    pub padded_gather_idx: SfaList,
    /// Gathered order: 0 for padding and for copies of a replicated token, else 1. Absent without PCP.
    pub gathered_write_mask: SfaList,
    /// For each token of the unsplit batch, its entry in gathered order. Absent without PCP.
    pub hidden_restore_idx: SfaList,
    /// This rank's tokens, without padding.
    pub num_tokens: usize,
    /// Each row's request.
    pub row_request: SfaList,
    /// Each row's first position.
    pub row_start_pos: SfaList,
    /// Where each row's tokens start, and where the last ends.
    pub query_start_loc: SfaList,
    /// The keys that each row's last token sees.
    pub seq_lens: SfaList,
    /// How many of those this rank holds. Absent without DCP.
    pub dcp_seq_lens: SfaList,
    /// The position of each of the `N` tokens, 0 for padding.
    pub positions: SfaList,
    /// The rows before the first prefill row.
    pub num_decodes: usize,
    /// Their tokens.
    pub num_decode_tokens: usize,
    /// All later rows.
    pub num_prefills: usize,
    /// Each row's pages in this rank's main cache.
    pub block_table: SfaTable,
    /// Each row's pages in this rank's indexer cache.
    pub indexer_block_table: SfaTable,
    /// The blocks that upstream gathers, ascending. Only in a prefill step under DCP.
    pub kv_gather_block_ids: SfaList,
    /// Each row's pages in the result of that gather.
    pub kv_gather_block_table: SfaTable,
    /// Main-cache slots in gathered order.
    pub slot_mapping: SfaList,
    /// Main-cache slots in write order.
    pub kv_write_slots: SfaList,
    /// Main-cache slots of this rank's own tokens. Absent unless PCP ranks exchange new KV.
    pub local_write_slots: SfaList,
    /// Indexer slots: in gathered order with an exchange, else of this rank's tokens.
    pub indexer_slot_mapping: SfaList,
    /// Indexer slots in write order.
    pub indexer_write_slots: SfaList,
}

growing!(SfaMetadata);

fn list<'a>(list: impl Into<Option<&'a [i32]>>) -> SfaList {
    let (data, len) = list.into().map_or((std::ptr::null(), 0), |list| (list.as_ptr(), list.len()));
    SfaList { data, len }
}

fn table<'a>(table: impl Into<Option<Table<'a>>>) -> SfaTable {
    match table.into() {
        Some(Table { data, columns }) => {
            SfaTable { data: data.as_ptr(), rows: data.len() / columns, columns }
        }
        None => SfaTable { data: std::ptr::null(), rows: 0, columns: 0 },
    }
}

/// Builds the metadata of the planned step. Its lists are valid until the next such call on this planner.
/// A program that runs an `SfaLayer` does not need them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_planner_metadata(
    planner: Option<&mut SfaPlanner>,
    out: *mut SfaMetadata,
) -> SfaStatus {
    guard(|| {
        let m = required("planner", planner)?.planner.metadata()?;
        let metadata = SfaMetadata {
            struct_size: 0,
            words: list(m.words),
            decode_sharded: m.decode_sharded,
            runs_as_prefill: list(m.runs_as_prefill),
            padded_num_tokens: m.padded_num_tokens,
            padded_gather_idx: list(m.padded_gather_idx),
            gathered_write_mask: list(m.gathered_write_mask),
            hidden_restore_idx: list(m.hidden_restore_idx),
            num_tokens: m.num_tokens,
            row_request: list(m.row_request),
            row_start_pos: list(m.row_start_pos),
            query_start_loc: list(m.query_start_loc),
            seq_lens: list(m.seq_lens),
            dcp_seq_lens: list(m.dcp_seq_lens),
            positions: list(m.positions),
            num_decodes: m.num_decodes,
            num_decode_tokens: m.num_decode_tokens,
            num_prefills: m.num_prefills,
            block_table: table(m.block_table),
            indexer_block_table: table(m.indexer_block_table),
            kv_gather_block_ids: list(m.kv_gather_block_ids),
            kv_gather_block_table: table(m.kv_gather_block_table),
            slot_mapping: list(m.slot_mapping),
            kv_write_slots: list(m.kv_write_slots),
            local_write_slots: list(m.local_write_slots),
            indexer_slot_mapping: list(m.indexer_slot_mapping),
            indexer_write_slots: list(m.indexer_write_slots),
        };
        // SAFETY: the module's contract.
        unsafe { metadata.write(out) }
    })
}
