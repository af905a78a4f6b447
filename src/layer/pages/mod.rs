//! A rank's cache pages to the KV pool and back, through the backend's copies.

mod mover;

use std::ops::Range;

use self::mover::Mover;
use super::inputs::Checker;
use super::{Cache, Layer, PagedCache};
use crate::config::CacheKind;
use crate::error::{Error, Result, ensure};
use crate::pool::{KeySpace, LayerPlane, Loaded, Prompt, Saved, Store, Transfer};

/// Some of a request's tokens in one rank's caches.
#[derive(Clone, Debug)]
pub struct Pages<'a> {
    /// The request's length and hashes.
    pub prompt: &'a Prompt,
    /// The positions to save or load. Both ends are rounded down to whole chunks.
    pub tokens: Range<usize>,
    /// The request's blocks, one for each `block_size x DCP` tokens.
    pub block_ids: &'a [i32],
    /// The caches of the stage's layers, in order. Under layerwise keys, any run of them will do.
    pub caches: &'a [Cache<'a>],
    /// The number of the first of those layers in the whole model. Only layerwise keys name it.
    pub first_layer: usize,
}

impl Layer {
    /// Saves the chunks whose keys this rank is the writer of, unless they exist.
    ///
    /// Every rank must do so for the chunks to count. A store that fails is reported in the result, not as an error.
    ///
    /// It joins no collective, with one exception. Under DCP with an interleave below the block size, no rank holds a
    /// whole block, so portable keys gather each block to its writer. Every rank of the stage must then call this
    /// with the same tokens, between steps.
    pub fn save_pages(&mut self, pages: &Pages<'_>, space: &KeySpace, store: &dyn Store) -> Result<Saved> {
        let transfer = self.transfer(pages, space, false)?;
        let saved = transfer.save(store, &mut Mover::new(self, pages));
        if let Err(error) = &saved
            && transfer.gathers()
        {
            self.communicator.abort(error);
        }
        saved
    }

    /// Loads this rank's pages, then agrees with the stage's other ranks on how far all of them got.
    ///
    /// A value that is gone, cannot be read or has the wrong size cuts the result back to its chunk on every rank;
    /// the blocks from there on hold nothing of use. Every rank of the stage must call this, between steps. With
    /// several pipeline stages, the host takes the least of their results.
    pub fn load_pages(&mut self, pages: &Pages<'_>, space: &KeySpace, store: &dyn Store) -> Result<Loaded> {
        let transfer = self.begin_load(pages, space)?;
        let mut mover = Mover::new(self, pages);
        let loaded = transfer.load(store, &mut mover);
        let agreed = loaded.and_then(|own| Ok(Loaded { tokens: mover.least_over_stage(own.tokens)?, ..own }));
        agreed.inspect_err(|error| self.communicator.abort(error))
    }

    /// The same without the collective, for a caller that sees every rank's result.
    pub(crate) fn load_own_pages(
        &mut self,
        pages: &Pages<'_>,
        space: &KeySpace,
        store: &dyn Store,
    ) -> Result<Loaded> {
        let loaded = self.begin_load(pages, space)?.load(store, &mut Mover::new(self, pages))?;
        self.backend.synchronize().map(|()| loaded)
    }

    fn begin_load<'a>(&mut self, pages: &Pages<'a>, space: &'a KeySpace) -> Result<Transfer<'a>> {
        let transfer = self.transfer(pages, space, true)?;
        // The request's own tokens stay valid, and it goes on from them if the load fails.
        let loaded = transfer.loaded_positions();
        self.scheduler.forget_tails(pages.block_ids, loaded.start.max(pages.tokens.start)..loaded.end);
        Ok(transfer)
    }

    /// Checks the arguments.
    fn transfer<'a>(&self, pages: &Pages<'a>, space: &'a KeySpace, written: bool) -> Result<Transfer<'a>> {
        space.check_layer(&self.config)?;
        // First their shapes, from which the transfer follows, and then their sizes.
        self.check_caches(pages.caches, 0, written)?;
        let planes = planes_of(pages.caches, self.config.index_layout().planes().count());
        let tokens = pages.tokens.clone();
        let transfer =
            Transfer::new(space, pages.prompt, tokens, &self.config, self.rank, pages.first_layer, &planes)?;
        let touched = if written { transfer.loaded_positions() } else { transfer.saved_positions() };
        self.check_caches(pages.caches, self.blocks_needed(pages.block_ids, touched)?, written)?;
        Ok(transfer)
    }

    fn check_caches(&self, caches: &[Cache<'_>], blocks: usize, written: bool) -> Result<()> {
        let check = Checker { config: self.config, device: self.backend.device(), tokens: 0, blocks };
        for cache in caches {
            check.main_cache(cache, written)?;
            if !cache.index.is_empty() {
                check.index_cache(cache, written)?;
            }
        }
        Ok(())
    }

    /// Checks the block ids of these positions, and returns how many the caches must hold.
    fn blocks_needed(&self, block_ids: &[i32], positions: Range<usize>) -> Result<usize> {
        let size = self.config.topology.block_tokens();
        let needed = positions.end.div_ceil(size);
        ensure!(
            block_ids.len() >= needed,
            "block_ids",
            "expected {needed}, one for each {size} of {} tokens; got {}",
            positions.end,
            block_ids.len()
        );
        let used = &block_ids[positions.start / size..needed];
        if let Some(id) = used.iter().find(|&&id| id < 0) {
            return Err(Error::invalid("block_ids", format_args!("must not be negative, got {id}")));
        }
        Ok(used.iter().max().map_or(0, |&id| id as usize + 1))
    }
}

/// The layers' tensors, in the order of a value. An indexer cache has `index_planes` that hold blocks.
fn planes_of(caches: &[Cache<'_>], index_planes: usize) -> Vec<LayerPlane> {
    let mut planes = Vec::new();
    for (layer, given) in caches.iter().enumerate() {
        let index_pages = given.index.get(..index_planes).unwrap_or_default();
        for (cache, tensors) in [(CacheKind::Main, given.main), (CacheKind::Index, index_pages)] {
            for (index, tensor) in tensors.iter().enumerate() {
                planes.push(LayerPlane {
                    layer,
                    cache,
                    index,
                    row_bytes: tensor.dim(2) * tensor.dtype().size(),
                });
            }
        }
    }
    planes
}

impl PagedCache {
    /// Lends the caches of several layers to `work` at once, as [`Pages`] needs them.
    pub fn with_all<T>(layers: &[Self], work: impl FnOnce(&[Cache<'_>]) -> Result<T>) -> Result<T> {
        let planes = layers.iter().flat_map(|layer| &layer.planes);
        let views = planes.map(|(plane, shape, memory)| memory.view(plane.dtype, shape));
        let views = views.collect::<Result<Vec<_>>>()?;
        let mut rest = views.as_slice();
        let caches = layers.iter().filter_map(|layer| {
            let (main, index) = rest.split_off(..layer.planes.len())?.split_at(layer.main_planes);
            Some(Cache { main, index })
        });
        work(&caches.collect::<Vec<_>>())
    }
}
