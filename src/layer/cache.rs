//! One layer's paged caches on one rank.

use super::Layer;
use crate::config::Plane;
use crate::error::Result;
use crate::memory::{Buffer, View};

/// Borrowed caches. [`LayerConfig::cache_shapes`](crate::plan::LayerConfig::cache_shapes) gives their tensors' shapes.
#[derive(Clone, Copy, Debug)]
pub struct Cache<'a> {
    /// As [`LayerConfig::main_planes`](crate::plan::LayerConfig::main_planes) lists them, with a page for each block id.
    pub main: &'a [View<'a>],
    /// As [`LayerConfig::index_planes`](crate::plan::LayerConfig::index_planes) lists them. Without pools it has
    /// `dcp / indexer_shards` pages for each block id. Empty in a layer that shares another's top-k.
    pub index: &'a [View<'a>],
}

/// Caches in memory of a layer's backend, for hosts that have none of their own.
#[derive(Debug)]
pub struct PagedCache {
    pub(super) main_planes: usize,
    /// Each plane with its shape and memory, the main ones first.
    pub(super) planes: Vec<(Plane, [usize; 3], Buffer)>,
}

impl PagedCache {
    /// Lends the caches to `work`.
    pub fn with<T>(&self, work: impl FnOnce(&Cache<'_>) -> Result<T>) -> Result<T> {
        let mut views = [View::of_bytes(&[]); 5];
        for (view, (plane, shape, memory)) in views.iter_mut().zip(&self.planes) {
            *view = memory.view(plane.dtype, shape)?;
        }
        let (main, index) = views[..self.planes.len()].split_at(self.main_planes);
        work(&Cache { main, index })
    }
}

impl Layer {
    /// Allocates one layer's caches for `blocks` block ids. Their contents are unspecified.
    pub fn allocate_cache(&mut self, blocks: usize, has_indexer: bool) -> Result<PagedCache> {
        let [main, mut index] = self.config.cache_shapes(blocks)?;
        if !has_indexer {
            index.clear();
        }
        let allocate = |&(plane, shape @ [pages, rows, _]): &(Plane, [usize; 3])| {
            Ok((plane, shape, self.backend.allocate(pages * rows * plane.row_bytes())?))
        };
        let planes = main.iter().chain(&index).map(allocate).collect::<Result<_>>()?;
        Ok(PagedCache { main_planes: main.len(), planes })
    }
}
