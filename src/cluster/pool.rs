//! A request's prefix to the KV pool and back.

use std::ops::Range;

use super::{Cluster, RequestId, threads};
use crate::error::{Result, ensure};
use crate::layer::{Layer, PagedCache, Pages};
use crate::pool::{KeySpace, Loaded, Prompt, Saved, Store};

impl Cluster {
    /// Saves the whole chunks of `prompt` that the request has so far. A store that fails is no error.
    ///
    /// `space` comes from [`KeySpace::for_layer`] with this cluster's configuration.
    pub fn save_prefix(
        &mut self,
        request: RequestId,
        prompt: &Prompt,
        space: &KeySpace,
        store: &dyn Store,
    ) -> Result<Saved> {
        let cached = self.check_prefix(request, prompt, space)?;
        let tokens = 0..cached.min(prompt.tokens());
        let ranks =
            self.each_rank(request, prompt, tokens, |layer, pages| layer.save_pages(pages, space, store))?;
        Ok(Saved {
            written: ranks.iter().map(|saved| saved.written).sum(),
            existing: ranks.iter().map(|saved| saved.existing).sum(),
            failure: ranks.into_iter().filter_map(|saved| saved.failure).min_by_key(|miss| miss.chunk),
        })
    }

    /// Looks `prompt` up, and extends the request by what every rank could load. A store that fails is no error.
    ///
    /// The request's next chunk starts at the result's `tokens`. The prompt's last token is always left to run.
    pub fn load_prefix(
        &mut self,
        request: RequestId,
        prompt: &Prompt,
        space: &KeySpace,
        store: &dyn Store,
    ) -> Result<Loaded> {
        let cached = self.check_prefix(request, prompt, space)?;
        let hit = space.lookup(prompt, cached, store)?;
        if hit.new_tokens == 0 {
            return Ok(Loaded { tokens: cached, miss: hit.miss });
        }
        let usable = space.usable_tokens(hit.tokens);
        self.requests.reserve(&[(request, usable - cached)], self.config.limits.max_model_len)?;
        let load = |layer: &mut Layer, pages: &Pages<'_>| layer.load_own_pages(pages, space, store);
        let least = self.each_rank(request, prompt, cached..hit.tokens, load).map(|ranks| {
            let whole = Loaded { tokens: usable, miss: hit.miss };
            let least = ranks
                .into_iter()
                .fold(whole, |least, own| if own.tokens < least.tokens { own } else { least });
            Loaded { tokens: least.tokens.clamp(cached, cached + hit.new_tokens), ..least }
        });
        let gained = least.as_ref().map_or(0, |loaded| loaded.tokens - cached);
        self.requests.settle(&[(request, gained)], true);
        least
    }

    /// Returns the request's cached tokens.
    fn check_prefix(&self, request: RequestId, prompt: &Prompt, space: &KeySpace) -> Result<usize> {
        space.check_layer(&self.config)?;
        space.check(prompt)?;
        let layers = self.indexer_layers.len();
        let named = space.layers;
        ensure!(
            named.is_none_or(|named| named == layers),
            "space",
            "its layerwise keys must be for the cluster's {layers} layers"
        );
        self.cached_tokens(request)
    }

    fn each_rank<T: Send>(
        &mut self,
        request: RequestId,
        prompt: &Prompt,
        tokens: Range<usize>,
        work: impl Fn(&mut Layer, &Pages<'_>) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let block_ids = &self.requests.get(request)?.blocks;
        threads::each(self.ranks.iter_mut(), self.hub.as_deref(), |_, rank| {
            PagedCache::with_all(&rank.caches, |caches| {
                work(
                    &mut rank.layer,
                    &Pages { prompt, tokens: tokens.clone(), block_ids, caches, first_layer: 0 },
                )
            })
        })
    }
}
