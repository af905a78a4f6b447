//! The copies and collectives that a save or load needs.

use std::ops::Range;

use super::Pages;
use crate::backend::Backend;
use crate::comm::{Collective, Pattern};
use crate::config::CacheKind;
use crate::error::Result;
use crate::layer::Layer;
use crate::memory::{Buffer, DType, View};
use crate::pool::{LayerPlane, LocalPages, Share};
use crate::topology::Axis;

/// The alignment of a collective's memory, and each rank's share of the one that agrees on a hit.
const ALIGNMENT: usize = 64;

pub(super) struct Mover<'a> {
    layer: &'a mut Layer,
    pages: &'a Pages<'a>,
    /// Host copies need dense memory, so strided pages pass through here.
    scratch: Option<Buffer>,
    /// For collectives, so that a loaded step's workspace stays as it is.
    transit: Option<Buffer>,
}

impl<'a> Mover<'a> {
    pub fn new(layer: &'a mut Layer, pages: &'a Pages<'a>) -> Self {
        Self { layer, pages, scratch: None, transit: None }
    }

    pub fn least_over_stage(&mut self, tokens: usize) -> Result<usize> {
        let ranks = self.layer.config.topology.stage_size();
        if ranks == 1 {
            return Ok(tokens);
        }
        let vote = [tokens as u64; ALIGNMENT / size_of::<u64>()];
        let mut votes = vec![vote; ranks];
        let recv = bytemuck::cast_slice_mut(&mut votes);
        self.collective("pool hit", Axis::Stage, Pattern::AllGather, bytemuck::bytes_of(&vote), recv)?;
        Ok(votes.iter().map(|vote| vote[0] as usize).fold(tokens, usize::min))
    }

    /// Runs one collective from and to host memory.
    fn collective(
        &mut self,
        name: &'static str,
        axis: Axis,
        pattern: Pattern<'_>,
        host_send: &[u8],
        host_recv: &mut [u8],
    ) -> Result<()> {
        let layer = &mut *self.layer;
        let recv_offset = host_send.len().next_multiple_of(ALIGNMENT);
        let bytes = recv_offset + host_recv.len();
        let transit = match self.transit.take().filter(|transit| transit.len() >= bytes) {
            Some(transit) => transit,
            None => layer.collective_memory(bytes)?,
        };
        let transit = self.transit.insert(transit).bytes();
        let send = transit.dense_at(0, DType::I8, &[host_send.len()])?;
        let recv = transit.dense_at(recv_offset, DType::I8, &[host_recv.len()])?;
        let axis = layer.config.topology.collective_axis(axis);
        let group = layer.config.topology.group(axis, layer.rank);
        let collective =
            Collective { name, axis, size: group.size(), index: group.index(), pattern, send, recv };
        layer.backend.upload(send, host_send)?;
        layer.communicator.start(&collective)?;
        layer.communicator.wait(&collective)?;
        layer.backend.download(host_recv, recv)
    }

    /// Calls `copy` with each piece of these rows, a dense stand-in if it is strided, and its place in their bytes.
    ///
    /// A piece is a run of whole pages, or a part of one page.
    fn each_piece(
        &mut self,
        plane: LayerPlane,
        rows: Range<usize>,
        mut copy: impl FnMut(&mut dyn Backend, View<'_>, Option<View<'_>>, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let cache = &self.pages.caches[plane.layer];
        let tensor = match plane.cache {
            CacheKind::Main => cache.main[plane.index],
            CacheKind::Index => cache.index[plane.index],
        };
        let sharding = Share::of(&self.layer.config, self.layer.rank, plane.cache).sharding;
        let block_rows = sharding.block_rows();
        let page_rows = sharding.page_rows();
        let backend = self.layer.backend.as_mut();
        let mut row = rows.start;
        while row < rows.end {
            let slot = self.pages.block_ids[row / block_rows] as usize * block_rows + row % block_rows;
            let page = slot / page_rows;
            let offset = slot % page_rows;
            let left = rows.end - row;
            let piece = if offset == 0 && left >= page_rows {
                tensor.narrow(0, page..page + left / page_rows)?
            } else {
                tensor.narrow(0, page..page + 1)?.narrow(1, offset..page_rows.min(offset + left))?
            };
            let bytes = piece.byte_len();
            let strided = !piece.is_dense();
            if strided && self.scratch.as_ref().is_none_or(|scratch| scratch.len() < bytes) {
                self.scratch = Some(backend.allocate(bytes)?);
            }
            let scratch = self.scratch.as_ref().filter(|_| strided);
            let dense = scratch.map(|scratch| scratch.view(piece.dtype(), piece.shape())).transpose()?;
            let start = (row - rows.start) * plane.row_bytes;
            copy(backend, piece, dense, start..start + bytes)?;
            row += piece.dim(0) * piece.dim(1);
        }
        Ok(())
    }
}

impl LocalPages for Mover<'_> {
    fn read(&mut self, plane: LayerPlane, rows: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        self.each_piece(plane, rows, |backend, piece, dense, span| {
            dense.map_or(Ok(()), |dense| backend.copy(dense, piece))?;
            backend.download(&mut bytes[span], dense.unwrap_or(piece))
        })
    }

    fn write(&mut self, plane: LayerPlane, rows: Range<usize>, bytes: &[u8]) -> Result<()> {
        self.each_piece(plane, rows, |backend, piece, dense, span| {
            backend.upload(dense.unwrap_or(piece), &bytes[span])?;
            dense.map_or(Ok(()), |dense| backend.copy(piece, dense))
        })
    }

    fn exchange(&mut self, axis: Axis, send: &[Vec<u8>], recv: &mut [Vec<u8>]) -> Result<()> {
        let send_ranges = end_to_end(send);
        let recv_ranges = end_to_end(recv);
        // A member with nothing to send or receive still passes memory, since communicators find it by its address.
        let joined = |shares: &[Vec<u8>]| {
            let mut bytes = shares.concat();
            bytes.resize(bytes.len().max(1), 0);
            bytes
        };
        let mut received = joined(recv);
        let pattern = Pattern::Uneven { send: &send_ranges, recv: &recv_ranges };
        self.collective("pool blocks", axis, pattern, &joined(send), &mut received)?;
        for (share, range) in recv.iter_mut().zip(recv_ranges) {
            share.copy_from_slice(&received[range]);
        }
        Ok(())
    }
}

fn end_to_end(shares: &[Vec<u8>]) -> Vec<Range<usize>> {
    let mut end = 0;
    let place = |share: &Vec<u8>| {
        end += share.len();
        end - share.len()..end
    };
    shares.iter().map(place).collect()
}
