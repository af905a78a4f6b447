//! What the stages share: views of the schedule's lists and regions, collectives, and history gathers.

use std::ops::Range;

use crate::backend::{Backend, Coverage, Rows};
use crate::comm::{Collective, Communicator, Pattern};
use crate::error::Result;
use crate::memory::{DType, View};
use crate::plan::schedule::{Field, History, Pick, Records, Region, RowLists, Schedule, Shares, Transfer};
use crate::plan::{LayerConfig, Span};

/// A cache's one or two tensors.
pub(super) type Planes<'a> = (View<'a>, Option<View<'a>>);

pub(super) struct Run<'a> {
    pub config: &'a LayerConfig,
    /// This rank's shard of the main cache.
    pub shard: usize,
    pub records: &'a Records,
    pub schedule: &'a Schedule,
    pub shares: &'a [Range<usize>],
    pub lists: View<'a>,
    pub workspace: View<'a>,
    pub backend: &'a mut dyn Backend,
    pub communicator: &'a mut dyn Communicator,
}

impl<'a> Run<'a> {
    pub fn list(&self, span: Span) -> Result<View<'a>> {
        self.lists.dense_at(span.start * DType::I32.size(), DType::I32, &[span.len])
    }

    pub fn rows(&self, rows: &RowLists) -> Result<Rows<'a>> {
        Ok(Rows {
            block_table: self.list(rows.block_table)?.dense_at(
                0,
                DType::I32,
                &[rows.seq_lens.len, rows.columns],
            )?,
            cum_query_lens: self.list(rows.cum_query_lens)?,
            seq_lens: self.list(rows.seq_lens)?,
            coverage: if rows.all_see_keys { Coverage::SeeKeys } else { Coverage::InRows },
        })
    }

    /// One field of each record of a region.
    pub fn field(&self, region: Region, Field { offset, dtype, heads, width }: Field) -> Result<View<'a>> {
        let (offset, stride) = (region.offset + offset, region.record / dtype.size());
        match heads {
            Some(heads) => {
                self.workspace.strided_at(offset, dtype, &[region.rows, heads, width], &[stride, width, 1])
            }
            None => self.workspace.strided_at(offset, dtype, &[region.rows, width], &[stride, 1]),
        }
    }

    pub fn fields(&self, region: Region, [first, second]: [Field; 2]) -> Result<[View<'a>; 2]> {
        Ok([self.field(region, first)?, self.field(region, second)?])
    }

    /// A region of top-k rows.
    pub fn indices(&self, region: Region) -> Result<View<'a>> {
        self.field(region, self.records.indices.fields[0])
    }

    /// `target = source[pick]`.
    pub fn take(&mut self, target: View<'_>, source: View<'_>, pick: &Pick) -> Result<()> {
        match pick {
            _ if target.byte_len() == 0 => Ok(()),
            Pick::Range(rows) => self.backend.copy(target, source.narrow(0, rows.clone())?),
            Pick::List(rows) => self.backend.gather_rows(target, source, self.list(*rows)?),
        }
    }

    /// `source[pick]`: in place if there is no region to stage it in, else copied to the front of one.
    /// Returns the whole region.
    pub fn stage<'v>(
        &mut self,
        source: View<'v>,
        pick: &Pick,
        region: Option<Region>,
        field: Field,
    ) -> Result<View<'v>>
    where
        'a: 'v,
    {
        match (region, pick) {
            (None, Pick::Range(rows)) => source.narrow(0, rows.clone()),
            _ => {
                let staged = self.field(region.unwrap_or_default(), field)?;
                self.take(staged.narrow(0, 0..pick.len())?, source, pick).map(|()| staged)
            }
        }
    }

    fn collective(&self, transfer: &Transfer) -> Result<Collective<'a>> {
        let &Transfer { name, axis, size, index, .. } = transfer;
        let pattern = match transfer.shares {
            Shares::AllGather => Pattern::AllGather,
            Shares::AllToAll => Pattern::AllToAll,
            Shares::Uneven(first) => {
                let (send, recv) = self.shares[first..][..2 * size].split_at(size);
                Pattern::Uneven { send, recv }
            }
        };
        let bytes = |region: Region| self.workspace.dense_at(region.offset, DType::I8, &[region.bytes()]);
        Ok(Collective {
            name,
            axis,
            size,
            index,
            pattern,
            send: bytes(transfer.send)?,
            recv: bytes(transfer.recv)?,
        })
    }

    pub fn start(&mut self, transfer: &Transfer) -> Result<()> {
        if let Some((rows, source)) = transfer.pack {
            let whole =
                Field { offset: 0, dtype: DType::I32, heads: None, width: source.record / DType::I32.size() };
            self.take(self.field(transfer.send, whole)?, self.field(source, whole)?, &Pick::List(rows))?;
        }
        self.communicator.start(&self.collective(transfer)?)
    }

    pub fn wait(&mut self, transfer: &Transfer) -> Result<()> {
        self.communicator.wait(&self.collective(transfer)?)
    }

    pub fn transfer(&mut self, transfer: &Transfer) -> Result<()> {
        self.start(transfer).and_then(|()| self.wait(transfer))
    }

    /// The workspace pages of a history.
    pub fn history_pages(&self, history: &History) -> Result<Planes<'a>> {
        let block_size = self.config.topology.block_size();
        let [first, second] = history.planes.map(|plane| {
            plane.map(|plane| {
                self.workspace.dense_at(
                    plane.pages.offset,
                    plane.plane.dtype,
                    &[plane.pages.rows, block_size, plane.plane.width],
                )
            })
        });
        Ok((first.expect("a cache has a plane")?, second.transpose()?))
    }

    /// The pages to read: the cache's own, or, after gathering them, those of the history.
    pub fn gather<'v>(&mut self, history: Option<&History>, cache: &[View<'v>]) -> Result<Planes<'v>>
    where
        'a: 'v,
    {
        let Some(history) = history else { return Ok((cache[0], cache.get(1).copied())) };
        let (topology, workspace) = (self.config.topology, self.workspace);
        for (plane, &source) in history.planes.iter().flatten().zip(cache) {
            let Some(transfer) = &plane.transfer else { continue };
            let (dtype, width, pages) = (plane.plane.dtype, plane.plane.width, transfer.send.rows);
            let send =
                workspace.dense_at(transfer.send.offset, dtype, &[pages, topology.block_size(), width])?;
            self.take(send, source, &Pick::List(history.sent_pages))?;
            self.transfer(transfer)?;
            if transfer.recv.offset != plane.pages.offset {
                let (runs, run) =
                    (pages * topology.block_size() / topology.interleave(), topology.interleave() * width);
                let by_shard =
                    workspace.dense_at(transfer.recv.offset, dtype, &[transfer.size, runs, run])?;
                let by_position =
                    workspace.dense_at(plane.pages.offset, dtype, &[runs, transfer.size, run])?;
                self.backend.copy(by_position, by_shard.swap_axes(0, 1))?;
            }
        }
        self.history_pages(history)
    }
}
