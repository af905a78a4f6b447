//! Which blocks a history gather takes, where they land, and in how many waves.
//!
//! Each shard sends its pages of all planes in one collective. They then become dense pages of each plane:
//!
//! ```text
//! a shard's share   | latent pages | rope pages | padding |
//! received          | shard 0's share | shard 1's share | ... | fresh latent pages |
//! ```
//!
//! Where a share is a whole number of first-plane pages, that plane is read where it lands, and only the small second
//! one is copied out, to the same page numbers. Otherwise, and where a page's positions interleave with other
//! shards', every plane is copied into position order.
//!
//! Blocks that hold only this step's tokens need not be gathered, since the exchange has just delivered them. They
//! are *fresh* pages, which each rank writes for itself.

use super::super::memory::total;
use crate::config::{CacheLayout, LayerConfig, Plane, Routes};
use crate::plan::Step;

/// The blocks of a request that a gather takes from the shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Taken {
    /// Those with earlier tokens. The rest are fresh pages.
    Earlier,
    All,
    /// What vllm-ascend takes, which under PCP includes the spare ones.
    AsUpstream,
}

impl Taken {
    pub fn blocks(self, step: &Step, request: usize) -> &[i32] {
        let entry = &step.requests[request];
        match self {
            Self::Earlier => step.blocks_of(request, entry.computed.min(entry.seq_len)),
            Self::All => step.blocks_of(request, entry.seq_len),
            Self::AsUpstream => step.upstream_gather_blocks(request),
        }
    }

    pub fn fresh_pages(self, step: &Step, request: usize, cache: &CacheLayout) -> usize {
        let gathered = self.blocks(step, request).len() * step.topology.block_tokens();
        let fresh_tokens = step.requests[request].seq_len.saturating_sub(gathered);
        cache.pooling.keys(fresh_tokens).div_ceil(cache.sharding.page_rows())
    }
}

/// How a step's gathers of one cache are cut into waves, each of which fits the workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waves {
    /// Each request has a wave number below this. One wave, possibly without any gather, is the usual case.
    OfRequests(usize),
    /// In a captured step, a wave is so many consecutive tokens, with room for so many requests of so many blocks.
    OfTokens { tokens: usize, requests: usize, columns: usize },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Gathering {
    pub taken: Taken,
    pub waves: Waves,
    /// The workspace of the largest wave.
    pub bytes: usize,
}

impl Gathering {
    pub const NONE: Self = Self { taken: Taken::All, waves: Waves::OfRequests(1), bytes: 0 };

    pub fn wave_count(&self, step: &Step) -> usize {
        match self.waves {
            Waves::OfRequests(count) => count,
            Waves::OfTokens { tokens, .. } => step.padded_tokens.div_ceil(tokens),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct HistoryLayout {
    pub cache: CacheLayout,
    /// The pages that each shard sends.
    pub sent_pages: usize,
    pub fresh_pages: usize,
    /// Whether the first plane is read where it lands.
    pub lands_in_place: bool,
    /// Where the second plane starts in a shard's share, and the size of the share.
    pub second_offset: usize,
    pub share_bytes: usize,
    /// The page numbers that each shard takes.
    pub shard_pages: usize,
}

impl HistoryLayout {
    pub fn new(config: &LayerConfig, cache: CacheLayout, blocks: usize, fresh_pages: usize) -> Self {
        let page_rows = cache.sharding.page_rows();
        let sent_pages = blocks * cache.sharding.pages_per_block();
        let aligned = |bytes: usize| bytes.checked_next_multiple_of(4).unwrap_or(bytes);
        let first_page = page_rows * cache.first.row_bytes();
        let second_page = cache.second.map_or(0, |plane| page_rows * plane.row_bytes());
        let second_offset = aligned(sent_pages.saturating_mul(first_page));
        let unpadded = second_offset.saturating_add(sent_pages.saturating_mul(second_page));

        // The other routes promise their bytes, so only `auto` pads a share.
        let may_pad = cache.second.is_none() || config.routing.routes == Routes::Auto;
        let lands_in_place =
            cache.sharding.interleave() == page_rows && first_page.is_multiple_of(4) && may_pad;
        let shard_pages = if lands_in_place { unpadded.div_ceil(first_page) } else { sent_pages };
        let share_bytes =
            if lands_in_place { shard_pages.saturating_mul(first_page) } else { aligned(unpadded) };
        Self { cache, sent_pages, fresh_pages, lands_in_place, second_offset, share_bytes, shard_pages }
    }

    pub fn first_fresh_page(&self) -> usize {
        self.shard_pages * self.cache.sharding.shards()
    }

    pub fn pages(&self) -> usize {
        self.first_fresh_page() + self.fresh_pages
    }

    pub fn page_bytes(&self, plane: Plane) -> usize {
        self.cache.sharding.page_rows() * plane.row_bytes()
    }

    /// Its workspace. Pages whose slots int32 cannot address fit none.
    pub fn bytes(&self) -> usize {
        if self.pages().saturating_mul(self.cache.sharding.page_rows()) > 1 << 31 {
            return usize::MAX;
        }
        let received = if self.lands_in_place {
            0
        } else {
            self.share_bytes.saturating_mul(self.cache.sharding.shards())
        };
        let planes = self.cache.planes().map(|plane| self.pages().saturating_mul(self.page_bytes(plane)));
        total([self.share_bytes, received].into_iter().chain(planes))
    }
}
