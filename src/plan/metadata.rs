//! One rank's metadata, in vllm-ascend's layouts.

/// A block table. A row's columns past its request's blocks are 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Table<'a> {
    /// The rows, one after another.
    pub data: &'a [i32],
    /// The entries in a row, at least 1.
    pub columns: usize,
}

impl<'a> Table<'a> {
    /// One row.
    pub fn row(&self, index: usize) -> &'a [i32] {
        &self.data[index * self.columns..][..self.columns]
    }
}

/// What a model runner needs on one rank for one step.
///
/// With `N` padded tokens, *gathered order* has `pcp * N` entries: entry `p * N + j` is token `j` of PCP rank `p`.
/// *Write order* is the same without the repeats of leading decodes. A slot of -1 is not written.
/// In a captured step the rows are padded with empty ones, and every list's place depends on the shape alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata<'a> {
    /// The buffer that holds every list below, each on a 32-byte boundary. Its address never changes.
    pub words: &'a [i32],
    /// Whether each decode has one PCP owner: with PCP and no DCP.
    pub decode_sharded: bool,
    /// For each request of the batch, 1 if it runs as a prefill.
    pub runs_as_prefill: &'a [i32],
    /// `N`: the largest token count of any PCP rank.
    pub padded_num_tokens: usize,
    /// Gathered order: each entry's token in the unsplit batch, or 0 for padding. None without PCP.
    pub padded_gather_idx: Option<&'a [i32]>,
    /// Gathered order: 0 for padding and for copies of a replicated token, else 1. None without PCP.
    pub gathered_write_mask: Option<&'a [i32]>,
    /// For each token of the unsplit batch, its entry in gathered order. None without PCP.
    pub hidden_restore_idx: Option<&'a [i32]>,
    /// This rank's tokens, without padding.
    pub num_tokens: usize,
    /// Each row's request.
    pub row_request: &'a [i32],
    /// Each row's first position.
    pub row_start_pos: &'a [i32],
    /// Where each row's tokens start, and where the last ends.
    pub query_start_loc: &'a [i32],
    /// The keys that each row's last token sees.
    pub seq_lens: &'a [i32],
    /// How many of those this rank holds. None without DCP.
    pub dcp_seq_lens: Option<&'a [i32]>,
    /// The position of each of the `N` tokens, 0 for padding.
    pub positions: &'a [i32],
    /// The rows before the first prefill row.
    pub num_decodes: usize,
    /// Their tokens.
    pub num_decode_tokens: usize,
    /// All later rows.
    pub num_prefills: usize,
    /// Each row's pages in this rank's main cache.
    pub block_table: Table<'a>,
    /// Each row's pages in this rank's indexer cache.
    pub indexer_block_table: Table<'a>,
    /// The blocks that upstream gathers, ascending. Only in a prefill step under DCP.
    pub kv_gather_block_ids: Option<&'a [i32]>,
    /// Each row's pages in the result of that gather.
    pub kv_gather_block_table: Option<Table<'a>>,
    /// Main-cache slots in gathered order.
    pub slot_mapping: &'a [i32],
    /// Main-cache slots in write order.
    pub kv_write_slots: &'a [i32],
    /// Main-cache slots of this rank's own tokens. None unless PCP ranks exchange new KV.
    pub local_write_slots: Option<&'a [i32]>,
    /// Indexer slots: in gathered order with an exchange, else of this rank's tokens.
    pub indexer_slot_mapping: &'a [i32],
    /// Indexer slots in write order.
    pub indexer_write_slots: &'a [i32],
}
