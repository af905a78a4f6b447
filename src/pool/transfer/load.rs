//! Reading the values of which a rank holds any row.

use std::ops::Range;

use super::{Transfer, Value, bytes_of, carve, in_batches};
use crate::error::Result;
use crate::pool::space::Content;
use crate::pool::store::complete;
use crate::pool::{LocalPages, Miss, Reason, Store};

/// The result of a load.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loaded {
    /// The prompt's leading tokens that are now cached on every rank.
    pub tokens: usize,
    /// What cut the hit back, if it is known here: a layer knows only its own rank's keys.
    pub miss: Option<Miss>,
}

impl Transfer<'_> {
    /// The positions that a load may write, on all ranks together.
    pub fn loaded_positions(&self) -> Range<usize> {
        self.positions(self.chunks.clone()).start..self.tokens_before(self.chunks.end)
    }

    /// The tokens that are cached once the keys of all chunks before this one have been read.
    fn tokens_before(&self, chunk: usize) -> usize {
        let read = self.positions(self.chunks.start..chunk);
        self.space.usable_tokens(read.end).max(read.start)
    }

    /// Loads this rank's values up to the first that fails. Only a failure of `pages` is an error.
    ///
    /// A value reaches the cache only if it came whole. The chunk that failed may be partly written.
    pub fn load(&self, store: &dyn Store, pages: &mut dyn LocalPages) -> Result<Loaded> {
        let mut values = self.values(self.chunks.start + self.space.lag()..self.chunks.end);
        values.retain(|&value| match value.form.content {
            Content::Shard { .. } => true,
            Content::Whole(cache) => !self.own_rows(value, cache).is_empty(),
        });
        let mut staging = Vec::new();
        for batch in in_batches(&values) {
            let keys = self.keys(batch);
            let mut buffers = carve(&mut staging, batch)?;
            let results =
                complete(&keys, store.get(&keys, &mut buffers)).unwrap_or_else(|error| vec![Err(error)]);
            for (index, result) in results.into_iter().enumerate() {
                let value = batch[index];
                let expected = value.form.bytes;
                let reason = match result {
                    Ok(got) if got == expected => {
                        self.write(value, buffers[index], pages)?;
                        continue;
                    }
                    Ok(got) => Reason::WrongSize { expected, got },
                    // A value that is too large fails like any other read.
                    Err(error) => match store.size(keys.at(index)) {
                        Some(got) if got != expected => Reason::WrongSize { expected, got },
                        _ => Reason::of_error(error),
                    },
                };
                return Ok(Loaded {
                    tokens: self.tokens_before(value.chunk),
                    miss: Some(self.miss(value, reason)),
                });
            }
        }
        Ok(Loaded { tokens: self.tokens_before(self.chunks.end), miss: None })
    }

    /// Writes this rank's rows of a value.
    fn write(&self, value: Value<'_>, bytes: &[u8], pages: &mut dyn LocalPages) -> Result<()> {
        let positions = self.positions_of(value);
        // With draft layers, the last chunk is read only to vouch for the one before it.
        if positions.end > self.loaded_positions().end {
            return Ok(());
        }
        let mut picked = Vec::new();
        for (plane, span) in &value.form.planes {
            let rows = self.own_rows(value, plane.cache);
            let stored = &bytes[span.clone()];
            if rows.len() * plane.row_bytes == stored.len() {
                pages.write(*plane, rows, stored)?;
                continue;
            }
            picked.clear();
            for place in self.share(plane.cache).places(positions.clone()) {
                picked.extend_from_slice(&stored[bytes_of(&place, *plane)]);
            }
            pages.write(*plane, rows, &picked)?;
        }
        Ok(())
    }
}
