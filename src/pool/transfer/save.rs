//! Putting the values that a rank is the writer of.

use std::ops::Range;

use super::{Transfer, Value, carve, in_batches};
use crate::error::Result;
use crate::pool::space::holders;
use crate::pool::store::complete;
use crate::pool::{LocalPages, Miss, Presence, Reason, Store};

/// The result of a save.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Saved {
    /// The values that were put.
    pub written: usize,
    /// The values that were skipped because their key exists.
    pub existing: usize,
    /// The put that failed. Later chunks are of no use without it, so the save stopped there.
    pub failure: Option<Miss>,
}

impl Transfer<'_> {
    /// The positions that a save reads, on all ranks together.
    pub fn saved_positions(&self) -> Range<usize> {
        let lag = self.space.lag();
        self.positions(self.chunks.start.saturating_sub(lag)..self.chunks.end.saturating_sub(lag))
    }

    /// Whether a save joins collectives, because a value's rows lie on several ranks.
    pub fn gathers(&self) -> bool {
        let topology = &self.topology;
        self.space.is_portable() && topology.dcp() > 1 && topology.interleave() < topology.block_size()
    }

    /// Puts the values that this rank is the writer of. Only a failure of `pages` is an error.
    pub fn save(&self, store: &dyn Store, pages: &mut dyn LocalPages) -> Result<Saved> {
        let mut writer = Writer { transfer: self, store, staging: Vec::new(), saved: Saved::default() };
        if self.gathers() {
            // After a failed put the other ranks still need this one's rows.
            for column in self.own_columns() {
                let values = self.values(self.own_chunk(column));
                let gathered = self.gather(column, &values, pages)?;
                writer.put(&values, |index, buffer| {
                    buffer.copy_from_slice(&gathered[index]);
                    Ok(())
                })?;
            }
        } else {
            let values = self.values(self.own_columns().filter_map(|column| self.own_chunk(column)));
            writer.put(&values, |index, buffer| self.read(values[index], pages, buffer))?;
        }
        Ok(writer.saved)
    }

    /// The columns of the request's block table that this rank's DCP group saves. The groups take them in turn.
    fn own_columns(&self) -> impl Iterator<Item = usize> {
        let positions = self.saved_positions();
        let size = self.topology.block_tokens();
        let end = if positions.is_empty() { 0 } else { positions.end.div_ceil(size) };
        let holders = holders(&self.topology, 1, self.main.shard, 0);
        let rank = self.rank % self.topology.stage_size();
        (positions.start / size..end).filter(move |column| holders[column % holders.len()] == rank)
    }

    /// The chunk of a column that this rank writes, if it is to be saved.
    fn own_chunk(&self, column: usize) -> Option<usize> {
        let chunk = match self.space.is_portable() {
            true => column * self.topology.dcp() + self.main.shard + self.space.lag(),
            false => column,
        };
        self.chunks.contains(&chunk).then_some(chunk)
    }

    /// Reads a value whose rows are all on this rank.
    fn read(&self, value: Value<'_>, pages: &mut dyn LocalPages, buffer: &mut [u8]) -> Result<()> {
        if value.form.planes.is_empty() {
            buffer.fill(0);
        }
        for (plane, span) in &value.form.planes {
            pages.read(*plane, self.own_rows(value, plane.cache), &mut buffer[span.clone()])?;
        }
        Ok(())
    }
}

/// A save under way.
struct Writer<'a> {
    transfer: &'a Transfer<'a>,
    store: &'a dyn Store,
    staging: Vec<u8>,
    saved: Saved,
}

impl Writer<'_> {
    /// Puts those of `values` that do not exist, until one fails. `fill` writes the one at an index into a buffer.
    fn put(
        &mut self,
        values: &[Value<'_>],
        mut fill: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut first = 0;
        for batch in in_batches(values) {
            if self.saved.failure.is_some() {
                break;
            }
            self.saved.failure = self.put_batch(batch, |index, buffer| fill(first + index, buffer))?;
            first += batch.len();
        }
        Ok(())
    }

    fn put_batch(
        &mut self,
        values: &[Value<'_>],
        mut fill: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<Option<Miss>> {
        let transfer = self.transfer;
        let keys = transfer.keys(values);
        let answers = match complete(&keys, self.store.exists(&keys)) {
            Ok(answers) => answers,
            Err(error) => return Ok(Some(transfer.miss(values[0], Reason::of_error(error)))),
        };
        let absent: Vec<_> = (0..values.len()).filter(|&index| answers[index] != Presence::Present).collect();
        self.saved.existing += values.len() - absent.len();
        if absent.is_empty() {
            return Ok(None);
        }
        let wanted: Vec<_> = absent.iter().map(|&index| values[index]).collect();
        let mut buffers = carve(&mut self.staging, &wanted)?;
        for (&index, buffer) in absent.iter().zip(&mut buffers) {
            fill(index, buffer)?;
        }
        let keys = keys.pick(absent);
        let buffers: Vec<&[u8]> = buffers.iter().map(|bytes| &**bytes).collect();
        let results =
            complete(&keys, self.store.put(&keys, &buffers)).unwrap_or_else(|error| vec![Err(error)]);
        self.saved.written += results.iter().flatten().count();
        let failure = wanted.iter().zip(results).find_map(|(&value, result)| Some((value, result.err()?)));
        Ok(failure.map(|(value, error)| transfer.miss(value, Reason::of_error(error))))
    }
}
