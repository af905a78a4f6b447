//! The exchange of new tokens between PCP ranks, and their way into the caches and the fresh pages.

use std::ops::Range;

use super::super::op::{Action, Stage};
use super::super::operand::{Argument, Buf, Operand, Pair, Region, Tensor};
use super::super::program::{PatternKind, Segment, Tenure};
use super::super::records::{CacheRow, NewToken};
use super::super::strategy::{Tiles, write_bytes};
use super::super::tails::Tails;
use super::builder::{Builder, Shipment, cache_planes};
use super::history::PageMap;
use super::pools::PoolStage;
use crate::config::{CacheFormat, CacheKind, CacheLayout};
use crate::error::Result;
use crate::plan::{Exchange, Piece, Span};
use crate::topology::Axis;

/// A history that has pages for the write to fill.
#[derive(Clone, Copy)]
pub(super) struct FreshPages<'a> {
    pub pages: Pair,
    pub map: &'a PageMap,
}

/// Pages, and each new token's slot in them. Slots are in write order, but with the exchanged tokens tile by tile.
#[derive(Clone, Copy)]
struct Target {
    pages: Pair,
    slots: Span,
}

/// All that the new tokens' rows for one cache go to.
#[derive(Clone, Copy)]
struct Destination {
    kind: CacheKind,
    /// The format that they travel and arrive in.
    format: CacheFormat,
    /// In the caller's memory.
    stored: Target,
    in_workspace: Option<Target>,
}

impl Builder<'_> {
    pub(super) fn write_caches(
        &mut self,
        main: Option<FreshPages<'_>>,
        index: Option<FreshPages<'_>>,
        pools: &mut PoolStage,
    ) -> Result<()> {
        let setting = self.setting;
        let bytes = |tokens| write_bytes(&setting.config, &setting.records, tokens);
        let Exchange { shared, sent } = self.strategy.exchange;
        let shared_tiles = Tiles::fit(shared, self.strategy.rooms.free, bytes);
        let sent_tiles = Tiles::fit(sent, self.strategy.rooms.free, bytes);

        self.program.fresh_main_pages = main.is_some();
        self.program.fresh_index_pages = index.is_some();
        let main = self.destination(setting.main, self.place.dcp, main, &sent_tiles)?;
        self.segment = Segment::Write;
        let (index_rows, pool_tokens) = match self.tails {
            Some(tails) => self.pool_destination(tails, pools, &sent_tiles)?,
            None => (self.destination(setting.index, self.place.indexer_shard, index, &sent_tiles)?, None),
        };
        for (segment, record) in [
            (Segment::Write, setting.records.new_token),
            (Segment::WriteMain, setting.records.new_main_token),
        ] {
            self.segment = segment;
            let parts = [Some((main, record.main)), record.index.map(|row| (index_rows, row))];
            let staged = self.buffer("new tokens", Tenure::Pass);
            let writer =
                Writer { parts, record, staged, gathered: self.buffer("gathered tokens", Tenure::Pass) };
            writer.write_shared(self, &shared_tiles);
            for tile in 0..sent_tiles.count {
                writer.exchange(self, sent_tiles.window(tile, sent));
            }
        }
        self.segment = Segment::Write;
        pool_tokens.map_or(Ok(()), |tokens| self.finish_pools(pools, tokens, index))
    }

    /// The tails and the stage of pooled index keys. Returns the stage's tensor too, if the step finishes a pool.
    fn pool_destination(
        &mut self,
        tails: &Tails,
        pools: &mut PoolStage,
        tiles: &Tiles,
    ) -> Result<(Destination, Option<Tensor>)> {
        let step = self.step;
        let pooling = self.setting.index.pooling;
        pools.lay_out(step);
        let tokens = self.begin_pools(pools, tails)?;
        let slots = self.slots(tiles, |slots, piece| tails.fill_slots(slots, step, piece, pooling))?;
        let stored = Target { pages: Pair { first: Operand::Tails, second: None }, slots };
        let mut destination =
            Destination { kind: CacheKind::Index, format: CacheFormat::Auto, stored, in_workspace: None };
        if let Some(tokens) = tokens {
            let slots = self.slots(tiles, |slots, piece| pools.fill_slots(slots, piece))?;
            destination.in_workspace = Some(Target { pages: Pair::in_workspace(tokens, None), slots });
        }
        Ok((destination, tokens))
    }

    fn destination(
        &mut self,
        cache: CacheLayout,
        shard: usize,
        fresh: Option<FreshPages<'_>>,
        tiles: &Tiles,
    ) -> Result<Destination> {
        let step = self.step;
        let slots = self.slots(tiles, |slots, piece| step.fill_slots(slots, piece, cache.sharding, shard))?;
        let stored = Target { pages: cache_planes(&cache), slots };
        let mut destination =
            Destination { kind: cache.kind, format: cache.format, stored, in_workspace: None };
        if let Some(FreshPages { pages, map }) = fresh {
            let slots = self.slots(tiles, |slots, piece| {
                if let Some(request) = piece.request {
                    map.fill_fresh_slots(slots, step, request, piece.positions());
                }
            })?;
            destination.in_workspace = Some(Target { pages, slots });
        }
        Ok(destination)
    }

    /// A list of slots. `fill` writes the entries of one piece that are not -1.
    fn slots(&mut self, tiles: &Tiles, mut fill: impl FnMut(&mut [i32], Piece)) -> Result<Span> {
        let step = self.step;
        let Exchange { shared, sent } = self.strategy.exchange;
        let pcp = self.topology.pcp();
        self.words.list(shared + pcp * sent, |list| {
            let (local, mut rest) = list.split_at_mut(shared);
            step.fill_segment(local, 0, 0, &mut fill);
            for window in (0..tiles.count).map(|tile| tiles.window(tile, sent)) {
                for pcp_rank in 0..pcp {
                    let segment = rest.split_off_mut(..window.len()).expect("the tiles cover the list");
                    step.fill_segment(segment, pcp_rank, shared + window.start, &mut fill);
                }
            }
        })
    }
}

/// The write of a layer with or without an indexer.
struct Writer {
    parts: [Option<(Destination, CacheRow)>; 2],
    record: NewToken,
    staged: Buf,
    gathered: Buf,
}

impl Writer {
    fn write_shared(&self, builder: &mut Builder<'_>, tiles: &Tiles) {
        let shared = builder.strategy.exchange.shared;
        for (destination, row) in self.parts.iter().flatten() {
            match destination.format {
                CacheFormat::Auto => {
                    let rows = given(builder, destination.kind, 0..shared);
                    write_rows(builder, destination, rows, 0..shared);
                }
                CacheFormat::Int8 => {
                    for tokens in (0..tiles.count).map(|tile| tiles.window(tile, shared)) {
                        let records = Region::new(self.staged, tokens.len(), self.record.bytes);
                        pack(builder, destination, *row, records, tokens.clone());
                        write_rows(builder, destination, fields(records, *row), tokens);
                    }
                }
            }
        }
    }

    /// Exchanges and writes one tile of the tokens after the shared ones.
    fn exchange(&self, builder: &mut Builder<'_>, window: Range<usize>) {
        let shared = builder.strategy.exchange.shared;
        let pcp = builder.topology.pcp();
        let send = Region::new(self.staged, window.len(), self.record.bytes);
        let recv = Region::new(self.gathered, pcp * window.len(), self.record.bytes);
        let held = builder.program.tokens;
        let tokens = (shared + window.start).min(held)..(shared + window.end).min(held);
        for (destination, row) in self.parts.iter().flatten().filter(|_| !tokens.is_empty()) {
            pack(builder, destination, *row, send.rows(0..tokens.len()), tokens.clone());
        }
        let shipment =
            Shipment { name: "new KV", axis: Axis::Pcp, pattern: PatternKind::AllGather, send, recv };
        let id = builder.start_even(Stage::Exchange, shipment);
        builder.program.transfers[id.0].sends_padding = tokens.is_empty();
        builder.wait(Stage::Exchange, id);
        for (destination, row) in self.parts.iter().flatten() {
            let slots = shared + pcp * window.start..shared + pcp * window.end;
            write_rows(builder, destination, fields(recv, *row), slots);
        }
    }
}

/// Some of the caller's new rows for one cache.
fn given(builder: &Builder<'_>, kind: CacheKind, tokens: Range<usize>) -> Pair {
    let rows = |argument| Operand::given(argument, tokens.clone());
    let has_rope = builder.setting.config.shape.rope_dim > 0;
    match kind {
        CacheKind::Main => {
            Pair { first: rows(Argument::KvLatent), second: has_rope.then(|| rows(Argument::KRope)) }
        }
        CacheKind::Index => Pair { first: rows(Argument::IndexKey), second: None },
    }
}

fn fields(records: Region, row: CacheRow) -> Pair {
    Pair::in_workspace(records.field(row.first), row.second.map(|field| records.field(field)))
}

/// Puts `tokens` into records, in the destination's format.
fn pack(
    builder: &mut Builder<'_>,
    destination: &Destination,
    row: CacheRow,
    records: Region,
    tokens: Range<usize>,
) {
    let source = given(builder, destination.kind, tokens);
    match (destination.format, destination.kind) {
        (CacheFormat::Auto, _) => {
            for (&target, &source) in fields(records, row).operands().zip(source.operands()) {
                builder.push(Stage::Exchange, Action::Copy { target, source });
            }
        }
        (CacheFormat::Int8, CacheKind::Main) => {
            builder.push(Stage::Exchange, Action::PackInt8 { packed: records.field(row.first), source });
        }
        (CacheFormat::Int8, CacheKind::Index) => {
            let keys = records.field(row.first);
            let scales = records.field(row.second.expect("int8 keys have scales"));
            builder.push(Stage::Exchange, Action::QuantizeKeys { keys, scales, source: source.first });
        }
    }
}

/// Writes `rows`, whose slots are the entries `slots` of each target's list.
fn write_rows(builder: &mut Builder<'_>, destination: &Destination, rows: Pair, slots: Range<usize>) {
    if slots.is_empty() {
        return;
    }
    for target in std::iter::once(destination.stored).chain(destination.in_workspace) {
        let slots = Span { start: target.slots.start + slots.start, len: slots.len() };
        builder.push(Stage::Write, Action::WriteSlots { pages: target.pages, rows, slots });
    }
}
