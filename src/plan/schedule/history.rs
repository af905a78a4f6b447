//! Bringing whole requests of a sharded cache into the workspace, as pages in position order.
//!
//! Blocks with earlier tokens are gathered from the shards. Later blocks hold only what the exchange has just
//! delivered, so they are *fresh* pages that each rank writes for itself.

use super::builder::{Builder, Region};
use super::{Shares, Transfer};
use crate::error::{Result, ensure};
use crate::plan::step::Step;
use crate::plan::tables::{BlockSet, fill_cache_pages, fill_pages};
use crate::plan::words::{Span, count_from};
use crate::plan::{LayerConfig, Plane, Routes};
use crate::topology::{Axis, Sharding};

#[derive(Clone, Copy, Debug)]
pub(crate) struct History {
    /// This rank's cache pages to send.
    pub sent_pages: Span,
    /// The slots of the fresh pages, in write order.
    pub fresh_slots: Option<Span>,
    pub planes: [Option<HistoryPlane>; 2],
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct HistoryPlane {
    pub plane: Plane,
    /// A record for each page: gathered ones, then fresh ones.
    pub pages: Region,
    /// If it does not land in `pages`, its runs of interleaved positions are still to be put in order.
    pub transfer: Option<Transfer>,
}

impl History {
    pub fn transfers(history: Option<Self>) -> impl Iterator<Item = Transfer> {
        history.into_iter().flat_map(|history| history.planes).flatten().filter_map(|plane| plane.transfer)
    }
}

pub(super) struct Scratch {
    pub blocks: BlockSet,
    pub first_fresh_page: Vec<usize>,
}

/// The blocks of a request that a gather takes from the shards.
pub(super) fn gathered_blocks<'s>(step: &'s Step, config: &LayerConfig, request: usize) -> &'s [i32] {
    let entry = &step.requests[request];
    match config.routing.routes {
        _ if step.graph.is_some() => step.blocks_of(request, entry.seq_len),
        Routes::Gather => step.upstream_gather_blocks(request),
        _ if config.host_writes_cache => step.blocks_of(request, entry.seq_len),
        _ => step.blocks_of(request, entry.computed.min(entry.seq_len)),
    }
}

/// Where the pages of gathered requests lie.
pub(super) struct Gathered<'a> {
    config: &'a LayerConfig,
    scratch: &'a Scratch,
    shards: usize,
    /// The blocks gathered.
    blocks: usize,
    /// In a captured step each request has this many blocks of its own, so that sizes ignore shared prefixes.
    fixed_columns: Option<usize>,
}

impl Gathered<'_> {
    /// Writes the pages of a request's first `len` positions, and zeros after them.
    pub fn fill_pages(&self, row: &mut [i32], step: &Step, request: usize, len: usize) {
        let (topology, shards) = (step.topology, self.shards);
        let (dcp, used) = (topology.dcp(), len.div_ceil(topology.block_size()));
        let ids = gathered_blocks(step, self.config, request);
        let places =
            ids.iter().enumerate().take(used.div_ceil(dcp)).map(|(column, &id)| match self.fixed_columns {
                Some(columns) => request * columns + column,
                None => self.scratch.blocks.place(id).expect("the set holds every gathered block"),
            });
        let (gathered, per_shard) = (places.len() * dcp, dcp / shards);
        if topology.interleave() < topology.block_size() {
            fill_pages(row, places.map(|place| (place * dcp) as i32), dcp, 1);
        } else {
            // Pages stay where the all-gather put them: by shard, then by block.
            let firsts = places.flat_map(|place| place * per_shard..(place + 1) * per_shard);
            row[gathered..].fill(0);
            for (pages, first) in row.chunks_exact_mut(shards).zip(firsts) {
                pages
                    .iter_mut()
                    .zip(0..)
                    .for_each(|(page, shard)| *page = (first + shard * self.blocks * per_shard) as i32);
            }
        }
        if used > gathered {
            count_from(&mut row[gathered..used], self.scratch.first_fresh_page[request]);
        }
    }
}

impl<'a> Builder<'a> {
    /// Gathers the requests for which `wanted` holds, over the `axis` that shares the cache.
    pub fn history<'s, Cache>(
        &mut self,
        (name, axis): (&'static str, Axis),
        (sharding, planes): (Sharding<Cache>, impl Iterator<Item = Plane>),
        wanted: impl Fn(usize) -> bool,
        scratch: &'s mut Scratch,
    ) -> Result<(History, Gathered<'s>)>
    where
        'a: 's,
    {
        let (step, config, topology) = (self.step, self.config, self.topology);
        let (block_size, per_shard) = (topology.block_size(), sharding.pages_per_block());
        let from_shards =
            |request| if wanted(request) { gathered_blocks(step, config, request) } else { &[] };
        let fixed_columns = step.graph.map(|shape| shape.context.div_ceil(topology.block_tokens()));
        let sent_pages = match step.graph.zip(fixed_columns) {
            Some((shape, columns)) => {
                self.words.list(shape.requests.saturating_mul(columns * per_shard), |list| {
                    for (request, pages) in list.chunks_exact_mut(columns * per_shard).enumerate() {
                        fill_cache_pages(
                            pages,
                            if request < step.requests.len() { from_shards(request) } else { &[] },
                            per_shard,
                        );
                    }
                })
            }
            None => {
                scratch.blocks.fill((0..step.requests.len()).map(from_shards), step.blocks_needed);
                let ids = scratch.blocks.ids();
                self.words.list(ids.len() * per_shard, |list| fill_cache_pages(list, ids, per_shard))
            }
        }?;

        let gathered_pages = sent_pages.len * sharding.shards();
        let first_fresh = |request| from_shards(request).len() * topology.block_tokens();
        let mut page_count = gathered_pages;
        scratch.first_fresh_page.clear();
        for (request, entry) in step.requests.iter().enumerate() {
            scratch.first_fresh_page.push(page_count);
            if wanted(request) {
                page_count += entry.seq_len.saturating_sub(first_fresh(request)).div_ceil(block_size);
            }
        }
        let slots = page_count * block_size;
        ensure!(
            slots <= 1 << 31,
            "requests",
            "the step would gather {slots} tokens, more than int32 slots can address"
        );
        let fresh_slots = (page_count > gathered_pages).then(|| {
            self.write_order(|slots, piece| {
                let Some(request) = piece.request.filter(|&request| wanted(request)) else { return };
                let fresh_from = first_fresh(request).max(piece.start_pos);
                let fresh = &mut slots[(fresh_from - piece.start_pos).min(piece.len)..];
                count_from(
                    fresh,
                    scratch.first_fresh_page[request] * block_size + fresh_from - first_fresh(request),
                );
            })
        });

        let mut history = History { sent_pages, fresh_slots: fresh_slots.transpose()?, planes: [None; 2] };
        for (place, plane) in history.planes.iter_mut().zip(planes) {
            let page = block_size * plane.row_bytes();
            let pages = self.region(page_count, page);
            let transfer = (gathered_pages > 0).then(|| {
                let in_order = topology.interleave() == block_size;
                let recv =
                    if in_order { pages.rows(0..gathered_pages) } else { self.region(gathered_pages, page) };
                let send = self.region(sent_pages.len, page);
                self.even(name, axis, Shares::AllGather, send, recv)
            });
            *place = Some(HistoryPlane { plane, pages, transfer });
        }
        let blocks = sent_pages.len / per_shard;
        Ok((history, Gathered { config, scratch, shards: sharding.shards(), blocks, fixed_columns }))
    }
}
