//! Bringing whole requests of a sharded cache into the workspace. `strategy::history` draws the layout.

use std::ops::Range;

use super::super::op::{Action, Stage, TransferId};
use super::super::operand::{Operand, Pair, Region, Tensor};
use super::super::program::{PatternKind, Tenure};
use super::super::strategy::{Gathering, HistoryLayout, Taken, Waves};
use super::builder::{Builder, Shipment, inside};
use crate::config::{CacheKind, CacheLayout, LayerConfig, Plane};
use crate::error::{Result, reserve};
use crate::memory::Layout;
use crate::plan::{BlockSet, Piece, Span, Step, count_from, fill_cache_pages, fill_pages};

/// Where the pages of one wave's requests lie.
pub(crate) struct PageMap {
    layout: HistoryLayout,
    taken: Taken,
    requests: Vec<usize>,
    /// The blocks gathered, in an eager step. Requests that share one share its pages.
    pub blocks: BlockSet,
    /// In a captured step, for each request, the first of the blocks that are its alone.
    own_blocks: Vec<usize>,
    is_captured: bool,
    /// For each request.
    first_fresh_page: Vec<Option<usize>>,
}

impl PageMap {
    pub fn new(config: &LayerConfig, cache: CacheLayout) -> Result<Self> {
        let requests = config.limits.max_requests;
        Ok(Self {
            layout: HistoryLayout::new(config, cache, 0, 0),
            taken: Taken::All,
            requests: reserve(requests, "requests")?,
            blocks: BlockSet::new(&config.topology, &config.limits)?,
            own_blocks: reserve(requests, "requests")?,
            is_captured: false,
            first_fresh_page: reserve(requests, "requests")?,
        })
    }

    pub fn cache(&self) -> &CacheLayout {
        &self.layout.cache
    }

    /// Writes the pages of a request's first `len` positions, and zeros after them.
    pub fn fill_pages(&self, row: &mut [i32], step: &Step, request: usize, len: usize) {
        let CacheLayout { pooling, sharding, .. } = self.layout.cache;
        let per_block = self.layout.cache.pages_of_whole_block();
        let used = pooling.keys(len).div_ceil(sharding.page_rows());
        let ids = self.taken.blocks(step, request).iter().enumerate().take(used.div_ceil(per_block));
        let places = ids.map(|(column, &id)| match self.is_captured {
            true => self.own_blocks[request] + column,
            false => self.blocks.place(id).expect("the set holds every gathered block"),
        });
        let gathered = places.len() * per_block;
        let per_shard = sharding.pages_per_block();
        let shard_pages = self.layout.shard_pages as i32;
        if !self.layout.lands_in_place {
            fill_pages(row, places.map(|place| (place * per_block) as i32), per_block, 1);
        } else if per_shard == 1 {
            fill_pages(row, places.map(|place| place as i32), per_block, shard_pages);
        } else {
            row[gathered..].fill(0);
            let firsts = places.flat_map(|place| place * per_shard..(place + 1) * per_shard);
            for (pages, first) in row.chunks_exact_mut(sharding.shards()).zip(firsts) {
                pages
                    .iter_mut()
                    .zip(0..)
                    .for_each(|(page, shard)| *page = first as i32 + shard * shard_pages);
            }
        }
        if let Some(first) = self.first_fresh_page[request].filter(|_| used > gathered) {
            count_from(&mut row[gathered..used], first);
        }
    }

    /// Writes where some of a request's keys lie in the fresh pages. The entries of the others are left alone.
    pub fn fill_fresh_slots(&self, slots: &mut [i32], step: &Step, request: usize, keys: Range<usize>) {
        let CacheLayout { pooling, sharding, .. } = self.layout.cache;
        let Some(first_page) = self.first_fresh_page[request] else { return };
        let gathered = pooling.keys(self.taken.blocks(step, request).len() * step.topology.block_tokens());
        let first = gathered.max(keys.start);
        let fresh = &mut slots[(first - keys.start).min(keys.len())..];
        count_from(fresh, first_page * sharding.page_rows() + first - gathered);
    }
}

/// One wave's history in the workspace.
#[derive(Clone, Copy)]
pub(super) struct History {
    layout: HistoryLayout,
    sent_pages: Span,
    send: Region,
    recv: Region,
    first: Tensor,
    second: Option<Tensor>,
}

impl History {
    pub fn pages(&self) -> Pair {
        Pair::in_workspace(self.first, self.second)
    }

    /// The pages, if the write must fill some.
    pub fn fresh_pages(&self) -> Option<Pair> {
        (self.layout.fresh_pages > 0).then(|| self.pages())
    }

    fn stage(&self) -> Stage {
        match self.layout.cache.kind {
            CacheKind::Main => Stage::Attend,
            CacheKind::Index => Stage::Select,
        }
    }

    /// Each plane with its offset in a shard's share, and its pages.
    fn planes(&self) -> impl Iterator<Item = (Plane, usize, Tensor)> + use<> {
        let cache = self.layout.cache;
        let second =
            cache.second.zip(self.second).map(|(plane, pages)| (plane, self.layout.second_offset, pages));
        std::iter::once((cache.first, 0, self.first)).chain(second)
    }
}

impl Builder<'_> {
    /// The part of one of this step's pieces that a wave serves. It may be empty.
    pub(super) fn part_in_wave(
        &self,
        kind: CacheKind,
        gathering: &Gathering,
        wave: usize,
        piece: Piece,
    ) -> Piece {
        match gathering.waves {
            Waves::OfRequests(_) if self.strategy.wave_of(kind, &piece) == wave => piece,
            Waves::OfRequests(_) => piece.part(0..0),
            Waves::OfTokens { tokens, .. } => {
                piece.part(inside(&(wave * tokens..(wave + 1) * tokens), &piece.tokens()))
            }
        }
    }

    /// Lays out a wave's history and fills `map`. None if the wave gathers nothing.
    pub(super) fn plan_history(
        &mut self,
        map: &mut PageMap,
        gathering: &Gathering,
        wave: usize,
    ) -> Result<Option<History>> {
        let step = self.step;
        let cache = map.layout.cache;
        let per_shard = cache.sharding.pages_per_block();
        let taken = gathering.taken;
        map.taken = taken;
        map.requests.clear();
        let sent_pages = match gathering.waves {
            Waves::OfRequests(_) => {
                map.requests.extend(self.strategy.gathered_requests(cache.kind, wave));
                if map.requests.is_empty() {
                    return Ok(None);
                }
                map.is_captured = false;
                map.blocks.fill(
                    map.requests.iter().map(|&request| taken.blocks(step, request)),
                    step.blocks_needed,
                );
                let ids = map.blocks.ids();
                self.words.list(ids.len() * per_shard, |list| fill_cache_pages(list, ids, per_shard))?
            }
            Waves::OfTokens { requests, columns, .. } => {
                let parts = step
                    .pieces(self.place.pcp)
                    .map(|piece| self.part_in_wave(cache.kind, gathering, wave, piece));
                map.requests.extend(parts.filter(|part| part.len > 0).filter_map(|part| part.request));
                map.is_captured = true;
                map.own_blocks.resize(step.requests.len(), 0);
                for (turn, &request) in map.requests.iter().enumerate() {
                    map.own_blocks[request] = turn * columns;
                }
                self.words.list(requests * columns * per_shard, |list| {
                    for (turn, pages) in list.chunks_exact_mut(columns * per_shard).enumerate() {
                        let ids = map.requests.get(turn).map(|&request| taken.blocks(step, request));
                        fill_cache_pages(pages, ids.unwrap_or_default(), per_shard);
                    }
                })?
            }
        };

        let fresh_pages = map.requests.iter().map(|&request| taken.fresh_pages(step, request, &cache)).sum();
        map.layout = HistoryLayout::new(&self.setting.config, cache, sent_pages.len / per_shard, fresh_pages);
        map.first_fresh_page.clear();
        map.first_fresh_page.resize(step.requests.len(), None);
        let mut next_page = map.layout.first_fresh_page();
        for &request in &map.requests {
            map.first_fresh_page[request] = Some(next_page);
            next_page += taken.fresh_pages(step, request, &cache);
        }
        Ok(Some(self.history_buffers(map.layout, sent_pages)))
    }

    fn history_buffers(&mut self, layout: HistoryLayout, sent_pages: Span) -> History {
        let tenure = if layout.fresh_pages > 0 { Tenure::Layer } else { Tenure::Wave };
        let page_rows = layout.cache.sharding.page_rows();
        let mut pages = |plane: Plane| {
            Tensor::dense(
                self.buffer(plane.name, tenure),
                plane.dtype,
                [layout.pages(), page_rows, plane.width],
            )
        };
        let first = pages(layout.cache.first);
        let second = layout.cache.second.map(pages);
        let received =
            if layout.lands_in_place { first.buf } else { self.buffer("received history", Tenure::Wave) };
        History {
            layout,
            sent_pages,
            send: Region::new(self.buffer("sent history", Tenure::Wave), 1, layout.share_bytes),
            recv: Region::new(received, layout.cache.sharding.shards(), layout.share_bytes),
            first,
            second,
        }
    }

    /// Starts the gather. None if all pages are fresh.
    pub(super) fn send_history(&mut self, history: &History) -> Option<TransferId> {
        let History { layout, sent_pages, send, recv, .. } = *history;
        if sent_pages.len == 0 {
            return None;
        }
        let kind = layout.cache.kind;
        for (index, (plane, offset, _)) in history.planes().enumerate() {
            let shape = [sent_pages.len, layout.cache.sharding.page_rows(), plane.width];
            let target = Tensor { offset, ..Tensor::dense(send.buf, plane.dtype, shape) };
            let source = Operand::Cache { kind, plane: index };
            self.push(history.stage(), Action::GatherRows { target, source, rows: sent_pages });
        }
        let name = match kind {
            CacheKind::Main => "KV history",
            CacheKind::Index => "indexer keys",
        };
        let shipment =
            Shipment { name, axis: layout.cache.axis, pattern: PatternKind::AllGather, send, recv };
        Some(self.start_even(history.stage(), shipment))
    }

    /// Waits for the gather, and copies each plane that is not read where it lands.
    pub(super) fn receive_history(&mut self, history: &History, gather: TransferId) {
        let layout = history.layout;
        let shards = layout.cache.sharding.shards();
        let interleave = layout.cache.sharding.interleave();
        // A run is the consecutive rows that one shard holds.
        let runs = layout.sent_pages * layout.cache.sharding.page_rows() / interleave;
        self.wait(history.stage(), gather);
        for (plane, offset, pages) in history.planes().skip(usize::from(layout.lands_in_place)) {
            let run = interleave * plane.width;
            let shape = [runs, shards, run];
            let share = layout.share_bytes / plane.dtype.size();
            let source = Tensor {
                buf: history.recv.buf,
                offset,
                layout: Layout::strided(plane.dtype, shape, [run, share, 1]),
            };
            let strides = if layout.lands_in_place {
                [run, layout.shard_pages * run, 1]
            } else {
                [shards * run, run, 1]
            };
            let target = Tensor { layout: Layout::strided(plane.dtype, shape, strides), ..pages };
            self.push(history.stage(), Action::Copy { target: target.into(), source: source.into() });
        }
    }
}
