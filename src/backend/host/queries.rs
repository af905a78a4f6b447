//! Turns rows into each query's visible keys, checking every length and table entry on the way.

use super::scratch::{Scratch, grow};
use crate::backend::Rows;
use crate::error::{Result, ensure};
use crate::memory::View;

/// The keys of one query: the first `visible` of row `row`. The row is meaningless if there are none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Query {
    pub row: usize,
    pub visible: usize,
}

pub(super) fn resolve(
    scratch: &mut Scratch,
    queries: &mut Vec<Query>,
    tokens: usize,
    rows: &Rows<'_>,
    causal: bool,
    pages: View<'_>,
) -> Result<()> {
    let page_count = pages.dim(0);
    let block_size = pages.dim(1);
    queries.clear();
    for row in 0..rows.seq_lens.dim(0) {
        let start = queries.len();
        let end = rows.cum_query_lens.int(row);
        let len = rows.seq_lens.int(row);
        let ordered = usize::try_from(end).is_ok_and(|end| (start..=tokens).contains(&end));
        ensure!(ordered, "cum_query_lens", "entry {row} is {end}, outside {start}..={tokens}");
        ensure!(len >= 0, "seq_lens", "entry {row} is negative: {len}");
        let count = end as usize - start;
        let len = len as usize;
        if count > 0 {
            let used = len.div_ceil(block_size);
            let columns = rows.block_table.dim(1);
            ensure!(
                used <= columns,
                "seq_lens",
                "entry {row} is {len}, but block_table has {columns} columns of {block_size}"
            );
            let table = grow(&mut scratch.ints, used)?;
            rows.block_table.narrow(1, 0..used)?.load_ints(&[row], table);
            for (column, &page) in table.iter().enumerate() {
                let held = usize::try_from(page).is_ok_and(|page| page < page_count);
                ensure!(
                    held,
                    "block_table",
                    "entry [{row},{column}] is {page}, but the cache has {page_count} pages"
                );
            }
        }
        let later = |i| if causal { count - 1 - i } else { 0 };
        queries.extend((0..count).map(|i| Query { row, visible: len.saturating_sub(later(i)) }));
    }
    queries.resize(tokens, Query::default());
    Ok(())
}

/// Cuts each query's keys down to its own count.
pub fn narrow(queries: &mut [Query], counts: View<'_>) -> Result<()> {
    for (token, query) in queries.iter_mut().enumerate() {
        let count = counts.int(token);
        let within = usize::try_from(count).is_ok_and(|count| count <= query.visible);
        ensure!(within, "visible counts", "entry {token} is {count}, outside 0..={}", query.visible);
        query.visible = count as usize;
    }
    Ok(())
}
