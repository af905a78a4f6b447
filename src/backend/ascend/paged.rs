//! Rows and caches as the attention and indexer operators take them.

use super::movement::Needs;
use crate::backend::Rows;
use crate::cann::{Job, PagedRows, Tensor};
use crate::error::Result;
use crate::memory::View;

/// The operators refuse a call without rows, table columns or pages.
pub fn has_keys(rows: &Rows<'_>, pages: View<'_>) -> bool {
    rows.block_table.extent() > 0 && pages.extent() > 0
}

pub fn rows(job: &mut Job<'_>, rows: &Rows<'_>, causal: bool) -> Result<PagedRows> {
    Ok(PagedRows {
        block_table: Needs::Dense.input(job, rows.block_table)?,
        cum_query_lens: Needs::Dense.input(job, rows.cum_query_lens)?,
        seq_lens: Needs::Dense.input(job, rows.seq_lens)?,
        causal,
    })
}

/// A cache that is not dense is copied whole, as the operators themselves would.
pub fn cache(job: &mut Job<'_>, pages: View<'_>) -> Result<Tensor> {
    Ok(Needs::Dense.input(job, pages)?.insert_axis(2))
}
