//! A rank's cache pages to the KV pool and back, through the backend's copies.

use std::ops::Range;

use super::inputs::Checker;
use super::{Cache, Layer, PagedCache};
use crate::backend::Backend;
use crate::comm::{Collective, Pattern};
use crate::error::{Error, Result, ensure};
use crate::memory::{Buffer, DType, View};
use crate::pool::{KeySpace, Loaded, LocalPages, Prompt, Saved, Store, Transfer};
use crate::topology::Axis;

/// Each rank's share of the collective that agrees on a hit: one count, padded to the usual alignment.
const VOTE_BYTES: usize = 64;

/// Some of a request's tokens in one rank's caches.
#[derive(Clone, Debug)]
pub struct Pages<'a> {
    /// The request's length and hashes.
    pub prompt: &'a Prompt,
    /// The positions to save or load. Both ends are rounded down to whole chunks.
    pub tokens: Range<usize>,
    /// The request's blocks, one for each chunk.
    pub block_ids: &'a [i32],
    /// The caches of the stage's layers, in order. Under layerwise keys, any run of them will do.
    pub caches: &'a [Cache<'a>],
    /// The number of the first of those layers in the whole model. Only layerwise keys name it.
    pub first_layer: usize,
}

impl Layer {
    /// Saves the chunks whose keys this rank is the writer of, unless they exist. It joins no collective.
    ///
    /// Every rank must do so for the chunks to count. A store that fails is reported in the result, not as an error.
    pub fn save_pages(&mut self, pages: &Pages<'_>, space: &KeySpace, store: &dyn Store) -> Result<Saved> {
        self.transfer(pages, space, false)?.save(store, &mut self.mover(pages))
    }

    /// Loads this rank's pages, then agrees with the stage's other ranks on how far all of them got.
    ///
    /// A value that is gone, cannot be read or has the wrong size cuts the result back to its chunk on every rank;
    /// the blocks from there on hold nothing of use. Every rank of the stage must call this, between steps. With
    /// several pipeline stages, the host takes the least of their results.
    pub fn load_pages(&mut self, pages: &Pages<'_>, space: &KeySpace, store: &dyn Store) -> Result<Loaded> {
        let loaded = self.transfer(pages, space, true)?.load(store, &mut self.mover(pages));
        loaded
            .and_then(|own| Ok(Loaded { tokens: self.least_over_stage(own.tokens)?, ..own }))
            .inspect_err(|error| self.communicator.abort(error))
    }

    /// The same without the collective, for a caller that sees every rank's result.
    pub(crate) fn load_own_pages(
        &mut self,
        pages: &Pages<'_>,
        space: &KeySpace,
        store: &dyn Store,
    ) -> Result<Loaded> {
        let loaded = self.transfer(pages, space, true)?.load(store, &mut self.mover(pages))?;
        self.backend.synchronize().map(|()| loaded)
    }

    /// Checks the arguments.
    fn transfer<'a>(&self, pages: &Pages<'a>, space: &'a KeySpace, written: bool) -> Result<Transfer<'a>> {
        space.check_layer(&self.config)?;
        let (chunks, given) = (pages.tokens.end / space.chunk_tokens(), pages.block_ids.len());
        ensure!(given >= chunks, "block_ids", "expected one for each of {chunks} chunks, got {given}");
        let used = pages.block_ids.get(pages.tokens.start / space.chunk_tokens()..chunks).unwrap_or_default();
        if let Some(id) = used.iter().find(|&&id| id < 0) {
            return Err(Error::invalid("block_ids", format_args!("must not be negative, got {id}")));
        }
        let blocks = used.iter().max().map_or(0, |&id| id as usize + 1);
        let check = Checker { config: self.config, device: self.backend.device(), tokens: 0, blocks };
        let index_pages = self.config.topology.indexer_sharding().pages_per_block();
        let layer_bytes = |cache: &Cache<'_>| {
            check.main_cache(cache, written)?;
            if !cache.index.is_empty() {
                check.index_cache(cache, written)?;
            }
            let bytes = |(plane, pages): (View<'_>, usize)| {
                pages * plane.dim(1) * plane.dim(2) * plane.dtype().size()
            };
            Ok(planes(cache, index_pages).map(bytes).sum())
        };
        let layer_bytes = pages.caches.iter().map(layer_bytes).collect::<Result<_>>()?;
        Transfer::new(space, pages.prompt, pages.tokens.clone(), self.rank, pages.first_layer, layer_bytes)
    }

    fn mover<'a>(&'a mut self, pages: &'a Pages<'a>) -> Mover<'a> {
        let index_pages = self.config.topology.indexer_sharding().pages_per_block();
        Mover { backend: self.backend.as_mut(), pages, index_pages, scratch: None }
    }

    fn least_over_stage(&mut self, tokens: usize) -> Result<usize> {
        let axis = self.config.topology.collective_axis(Axis::Stage);
        let group = self.config.topology.group(axis, self.rank);
        if group.size() == 1 {
            return Ok(tokens);
        }
        // Memory of its own, so that a loaded step's workspace stays as it is.
        let bytes = (1 + group.size()) * VOTE_BYTES;
        let memory = self.collective_memory(bytes)?;
        let send = memory.bytes().dense_at(0, DType::I8, &[VOTE_BYTES])?;
        let recv = memory.bytes().dense_at(VOTE_BYTES, DType::I8, &[bytes - VOTE_BYTES])?;
        let mut votes = vec![[tokens as u64; VOTE_BYTES / size_of::<u64>()]; group.size()];
        self.backend.upload(send, bytemuck::bytes_of(&votes[0]))?;
        let (size, index, pattern) = (group.size(), group.index(), Pattern::AllGather);
        let collective = Collective { name: "pool hit", axis, size, index, pattern, send, recv };
        self.communicator.start(&collective)?;
        self.communicator.wait(&collective)?;
        self.backend.download(bytemuck::cast_slice_mut(&mut votes), recv)?;
        Ok(votes.iter().map(|vote| vote[0] as usize).fold(tokens, usize::min))
    }
}

/// A layer's tensors in the order of a value, each with the pages that one block id takes.
fn planes<'a>(cache: &Cache<'a>, index_pages: usize) -> impl Iterator<Item = (View<'a>, usize)> + use<'a> {
    let main = cache.main.iter().map(|&plane| (plane, 1));
    main.chain(cache.index.iter().map(move |&plane| (plane, index_pages)))
}

struct Mover<'a> {
    backend: &'a mut dyn Backend,
    pages: &'a Pages<'a>,
    index_pages: usize,
    /// Host copies need dense memory, so strided pages pass through here.
    scratch: Option<Buffer>,
}

impl Mover<'_> {
    /// Calls `copy` with each piece of a layer's share of a chunk, its place in the value, and a dense stand-in.
    fn each_piece(
        &mut self,
        chunk: usize,
        layer: usize,
        mut copy: impl FnMut(&mut dyn Backend, View<'_>, Option<View<'_>>, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let (block, mut end) = (self.pages.block_ids[chunk] as usize, 0);
        for (plane, pages) in planes(&self.pages.caches[layer], self.index_pages) {
            let piece = plane.narrow(0, block * pages..(block + 1) * pages)?;
            let (bytes, strided) = (piece.byte_len(), !piece.is_dense());
            if strided && self.scratch.as_ref().is_none_or(|scratch| scratch.len() < bytes) {
                self.scratch = Some(self.backend.allocate(bytes)?);
            }
            let scratch = self.scratch.as_ref().filter(|_| strided);
            let dense = scratch.map(|scratch| scratch.view(piece.dtype(), piece.shape())).transpose()?;
            copy(self.backend, piece, dense, end..end + bytes)?;
            end += bytes;
        }
        Ok(())
    }
}

impl LocalPages for Mover<'_> {
    fn read(&mut self, chunk: usize, layer: usize, bytes: &mut [u8]) -> Result<()> {
        self.each_piece(chunk, layer, |backend, piece, dense, span| {
            dense.map_or(Ok(()), |dense| backend.copy(dense, piece))?;
            backend.download(&mut bytes[span], dense.unwrap_or(piece))
        })
    }

    fn write(&mut self, chunk: usize, layer: usize, bytes: &[u8]) -> Result<()> {
        self.each_piece(chunk, layer, |backend, piece, dense, span| {
            backend.upload(dense.unwrap_or(piece), &bytes[span])?;
            dense.map_or(Ok(()), |dense| backend.copy(piece, dense))
        })
    }
}

impl PagedCache {
    /// Lends the caches of several layers to `work` at once, as [`Pages`] needs them.
    pub fn with_all<T>(layers: &[Self], work: impl FnOnce(&[Cache<'_>]) -> Result<T>) -> Result<T> {
        let planes =
            layers.iter().flat_map(|layer| layer.planes.iter().map(|plane| (plane, layer.block_size)));
        let views = planes
            .map(|((plane, pages, memory), rows)| memory.view(plane.dtype, &[*pages, rows, plane.width]));
        let views = views.collect::<Result<Vec<_>>>()?;
        let mut rest = views.as_slice();
        let caches = layers.iter().filter_map(|layer| {
            let (main, index) = rest.split_off(..layer.planes.len())?.split_at(layer.main_planes);
            Some(Cache { main, index })
        });
        work(&caches.collect::<Vec<_>>())
    }
}
