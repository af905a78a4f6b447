//! How a rank comes by the top-k of each of its tokens. `strategy::scoring` explains teams and jobs.
//!
//! Each kind of token has a pass of its own. In each tile of it, a rank finds the rows of its job, and its team
//! then delivers them to each other:
//!
//! ```text
//! the tile's tokens   | job of member 0 | job of member 1 | ...
//! ```

use std::ops::Range;

use super::super::op::{Action, Expansion, IndexQueries, Selection, Stage, TransferId};
use super::super::operand::{Argument, Buf, Operand, Pair, Pick, Region, Tensor};
use super::super::program::{PatternKind, Segment, Tenure};
use super::super::strategy::{Route, Scoring, Tiles, even_part};
use super::builder::{Builder, Share, Shipment, inside};
use super::history::PageMap;
use super::rows::Keys;
use super::select_pools::OrderedQueries;
use super::tokens::TokenSet;
use crate::config::CacheKind;
use crate::error::Result;
use crate::plan::{Piece, Span};
use crate::topology::Topology;

/// Every rank's job in one tile.
#[derive(Clone, Copy)]
pub(super) struct Jobs<'a> {
    pub tokens: &'a TokenSet,
    pub scoring: Scoring,
    topology: Topology,
    split: bool,
    balances_pairs: bool,
    tiles: Tiles,
    tile: usize,
}

impl Jobs<'_> {
    pub fn holder(&self, rank: usize) -> usize {
        self.tokens.holder_of(rank / self.topology.tp())
    }

    /// The tile's part of the tokens that `rank` holds.
    fn window(&self, rank: usize) -> Range<usize> {
        self.tiles.window(self.tile, self.tokens.count(self.holder(rank)))
    }

    /// The numbers of the tokens that `rank` selects for.
    pub fn of(&self, rank: usize) -> Range<usize> {
        let team = self.scoring.team(&self.topology, self.split, rank);
        let holder = self.holder(rank);
        let window = self.window(rank);
        let pairs =
            self.tokens.pairs_before(holder, window.start)..self.tokens.pairs_before(holder, window.end);
        let cut = |member: usize| {
            if member == 0 || member == team.size || !self.balances_pairs {
                return window.start + even_part(window.len(), member, team.size).start;
            }
            let share = u128::from(pairs.end - pairs.start) * member as u128 / team.size as u128;
            self.tokens.tokens_with_pairs(holder, pairs.start + share as u64).clamp(window.start, window.end)
        };
        let member = team.member(rank);
        cut(member)..cut(member + 1)
    }
}

/// One of the two sets of buffers that tiles take turns in.
#[derive(Clone, Copy)]
pub(super) struct Buffers {
    pub queries: Buf,
    pub candidates: Buf,
    pub received_candidates: Buf,
    found: Buf,
    delivered: Buf,
    /// Only for pooled keys.
    found_by_row: Buf,
    expanded: Buf,
}

/// A tile's top-k on its way to the ranks that hold its tokens.
struct Delivery {
    id: TransferId,
    rows: Tensor,
    tokens: Pick,
    /// For pooled keys, with its spare buffer.
    expansion: Option<(Expansion, Buf)>,
}

/// What writes the top-k rows of a rank's job, once it is told where.
#[allow(clippy::large_enum_variant, reason = "a box would allocate in every step")]
pub(super) enum Finder {
    Select(Selection),
    Merge {
        candidates: Tensor,
        scores: Tensor,
    },
    /// Puts rows that were selected in another order in their places.
    Reorder {
        rows: Tensor,
        places: Span,
    },
}

impl Finder {
    fn writing(self, indices: Operand) -> Action {
        match self {
            Self::Select(selection) => Action::Select(Selection { indices, ..selection }),
            Self::Merge { candidates, scores } => Action::MergeCandidates { candidates, scores, indices },
            Self::Reorder { rows, places } => {
                Action::ScatterRows { target: indices, source: rows, rows: places }
            }
        }
    }
}

/// The whole keys that a pass scores.
#[derive(Clone, Copy)]
struct WholeKeys<'a> {
    rows: Keys<'a>,
    gathered: Option<Pair>,
}

/// What the rest of the lowering needs of the selection.
#[derive(Default)]
pub(super) struct Selected {
    /// The history's pages, if the write must fill some.
    pub fresh_pages: Option<Pair>,
    /// The rows of this rank's job, if it attends for just those tokens.
    pub own_slice: Option<Tensor>,
}

impl Builder<'_> {
    pub(super) fn select(&mut self, tokens: &mut TokenSet, map: &mut PageMap) -> Result<Selected> {
        self.segment = Segment::Select;
        let gathering = self.strategy.index_gathering;
        let mut selected = Selected::default();
        let own_cache = Keys::Shard(&self.setting.index, self.place.indexer_shard);
        for wave in 0..gathering.wave_count(self.step) {
            let history = self.plan_history(map, &gathering, wave)?;
            let gather = history.as_ref().and_then(|history| self.send_history(history));
            if wave == 0 {
                selected.fresh_pages = history.and_then(|history| history.fresh_pages());
                self.list_unscored()?;
                for scoring in Scoring::ALL.into_iter().filter(|scoring| scoring.in_place) {
                    self.scoring_pass(tokens, scoring, wave, WholeKeys { rows: own_cache, gathered: None })?;
                }
            }
            if let Some((history, gather)) = history.zip(gather) {
                self.receive_history(&history, gather);
            }
            let keys = WholeKeys {
                rows: if history.is_some() { Keys::Gathered(map) } else { own_cache },
                gathered: history.map(|history| history.pages()),
            };
            for scoring in Scoring::ALL.into_iter().filter(|scoring| !scoring.in_place) {
                selected.own_slice = selected.own_slice.or(self.scoring_pass(tokens, scoring, wave, keys)?);
            }
        }
        Ok(selected)
    }

    /// Lists every visible key for the tokens whose row holds all. Scored tokens between them are written again later.
    fn list_unscored(&mut self) -> Result<()> {
        let strategy = self.strategy;
        let short = self.step.pieces(self.place.pcp).map(|piece| piece.part(0..strategy.unscored(&piece)));
        let short = short.filter(|piece| piece.len > 0);
        let Some(hull) = short.clone().map(|piece| piece.tokens()).reduce(|hull, last| hull.start..last.end)
        else {
            return Ok(());
        };
        let counts = self.words.list(hull.len(), |counts| {
            counts.fill(0);
            for piece in short.filter(|piece| piece.request.is_some()) {
                crate::plan::count_from(&mut counts[inside(&piece.tokens(), &hull)], piece.start_pos + 1);
            }
        })?;
        self.push(
            Stage::Select,
            Action::ListVisible { indices: Operand::given(Argument::Topk, hull), counts },
        );
        Ok(())
    }

    /// Fills `tokens` with those that a pass scores.
    fn gather_scored(&self, tokens: &mut TokenSet, scoring: Scoring, wave: usize) {
        let strategy = self.strategy;
        let belongs = |piece: &Piece| {
            let in_place = strategy.routes_of(piece).indexer == Some(Route::MoveQueries);
            strategy.selects_own_slice || scoring == Scoring { replicated: piece.replicated, in_place }
        };
        let scored = |piece: Piece| {
            let part = piece.part(strategy.unscored(&piece)..piece.len);
            self.part_in_wave(CacheKind::Index, &strategy.index_gathering, wave, part)
        };
        // A shard group may span PCP ranks, whose tiles must then keep in step.
        let all_holders = scoring.in_place && !scoring.replicated;
        tokens.clear();
        for pcp_rank in if all_holders { 0..self.topology.pcp() } else { self.place.pcp..self.place.pcp + 1 }
        {
            tokens.push_holder(self.step.pieces(pcp_rank).filter(belongs).map(scored));
        }
    }

    /// Returns the rows of this rank's job if attention is to read them there.
    fn scoring_pass(
        &mut self,
        tokens: &mut TokenSet,
        scoring: Scoring,
        wave: usize,
        keys: WholeKeys<'_>,
    ) -> Result<Option<Tensor>> {
        let strategy = self.strategy;
        let Some(split) = strategy.query_splits[scoring.index()] else { return Ok(None) };
        self.gather_scored(tokens, scoring, wave);
        let topology = self.topology;
        let records = &self.setting.records;
        let room = if strategy.selects_own_slice { strategy.rooms.free } else { strategy.select_room };
        let tiles = Tiles::fit(tokens.most(), room, |held| scoring.bytes(&topology, records, held));
        let sets = [self.scoring_buffers(), self.scoring_buffers()];

        let mut travelling = None;
        let mut found = None;
        for tile in 0..tiles.count {
            let buffers = sets[tile % 2];
            let balances_pairs = strategy.balances_pairs;
            let jobs = Jobs { tokens, scoring, topology, split, balances_pairs, tiles, tile };
            let finder = match scoring.in_place {
                true => self.score_in_place(&jobs, &buffers)?,
                false => self.score_whole(&jobs, &buffers, keys)?,
            };
            let job = Region::new(buffers.found, jobs.of(self.rank).len(), records.selection_bytes);
            found = Some(job.field(records.selection));
            let delivery = self.send_found(&jobs, &buffers, job, finder)?;
            if let Some(earlier) = std::mem::replace(&mut travelling, delivery) {
                self.receive_found(&earlier);
            }
        }
        if let Some(last) = travelling {
            let segment = if strategy.selects_own_slice { Segment::Deliver } else { Segment::Select };
            self.within(segment, |builder| builder.receive_found(&last));
        }
        Ok(found.filter(|_| strategy.selects_own_slice))
    }

    fn scoring_buffers(&mut self) -> Buffers {
        Buffers {
            queries: self.buffer("indexer queries", Tenure::Pass),
            candidates: self.buffer("candidates", Tenure::Pass),
            received_candidates: self.buffer("received candidates", Tenure::Pass),
            found: self.buffer("found top-k", Tenure::Pass),
            delivered: self.buffer("delivered top-k", Tenure::Pass),
            found_by_row: self.buffer("pools in the order of rows", Tenure::Pass),
            expanded: self.buffer("expanded top-k", Tenure::Pass),
        }
    }

    /// The queries `tokens`, in place where they are a range, and else packed into `spare`.
    pub(super) fn index_queries(&mut self, tokens: Pick, spare: Buf) -> IndexQueries {
        if let Pick::Range(range) = tokens {
            return IndexQueries::Given(range);
        }
        let target = Region::new(spare, tokens.len(), self.setting.records.index_query_bytes);
        self.push(Stage::Select, Action::PackIndexQueries { target, tokens });
        IndexQueries::Packed(target)
    }

    /// None if this rank's job is empty.
    fn score_whole(
        &mut self,
        jobs: &Jobs<'_>,
        buffers: &Buffers,
        keys: WholeKeys<'_>,
    ) -> Result<Option<Finder>> {
        let job = jobs.of(self.rank);
        if job.is_empty() {
            return Ok(None);
        }
        let holder = jobs.holder(self.rank);
        let pieces = jobs.tokens.pieces(holder, job.clone());
        let OrderedQueries { queries, rows, places } = if self.setting.index.pooling.is_on() {
            self.pooled_queries(pieces, keys.rows, buffers.queries)?
        } else {
            let tokens = self.pick(pieces.clone())?;
            let queries = self.index_queries(tokens, buffers.queries);
            OrderedQueries { queries, rows: self.row_lists(pieces, 1, keys.rows)?, places: None }
        };
        let finder = Finder::Select(Selection {
            queries,
            gathered_keys: keys.gathered,
            pairs: jobs.tokens.pairs_before(holder, job.end) - jobs.tokens.pairs_before(holder, job.start),
            rows,
            shard: None,
            indices: Operand::given(Argument::Topk, 0..0),
        });
        let Some(places) = places else { return Ok(Some(finder)) };
        let records = &self.setting.records;
        let rows =
            Region::new(buffers.found_by_row, job.len(), records.selection_bytes).field(records.selection);
        self.push(Stage::Select, finder.writing(rows.into()));
        Ok(Some(Finder::Reorder { rows, places }))
    }

    /// Finds the rows of this rank's job, and starts them on their way if it has a team.
    fn send_found(
        &mut self,
        jobs: &Jobs<'_>,
        buffers: &Buffers,
        found: Region,
        finder: Option<Finder>,
    ) -> Result<Option<Delivery>> {
        let rank = self.rank;
        let selection = self.setting.records.selection;
        let is_pooled = self.setting.index.pooling.is_on();
        let window = jobs.window(rank);
        let pieces = jobs.tokens.pieces(jobs.holder(rank), window.clone());
        let tokens = self.pick(pieces.clone())?;
        let Some(axis) =
            jobs.scoring.delivery_axis(&self.topology, jobs.split).filter(|_| !window.is_empty())
        else {
            let rows = found.field(selection);
            match finder {
                Some(finder) if is_pooled => {
                    self.push(Stage::Select, finder.writing(rows.into()));
                    let expansion = self.expansion(pieces, rows)?;
                    self.expand(expansion, &tokens, buffers.expanded);
                }
                Some(finder) => {
                    self.write(Stage::Select, Argument::Topk, &tokens, rows, |rows| finder.writing(rows))
                }
                None => {}
            }
            return Ok(None);
        };
        if let Some(finder) = finder {
            self.push(Stage::Select, finder.writing(found.field(selection).into()));
        }

        let team_of = |rank| jobs.scoring.team(&jobs.topology, jobs.split, rank);
        let team = team_of(rank);
        let group = self.topology.group(axis, rank);
        let even =
            team.size == group.size() && group.ranks().all(|member| jobs.of(member).len() == found.rows);
        let pattern = if even { PatternKind::AllGather } else { PatternKind::Uneven };
        let recv = Region::new(buffers.delivered, window.len(), found.record);
        let shipment = Shipment { name: "top-k indices", axis, pattern, send: found, recv };
        let id = self.start(Stage::Select, shipment, |member| match team_of(member) == team {
            true => Share { send: 0..found.rows, recv: inside(&jobs.of(member), &window) },
            false => Share { send: 0..0, recv: 0..0 },
        });
        let rows = recv.field(selection);
        let expansion = is_pooled.then(|| self.expansion(pieces, rows)).transpose()?;
        Ok(Some(Delivery { id, rows, tokens, expansion: expansion.map(|each| (each, buffers.expanded)) }))
    }

    fn receive_found(&mut self, delivery: &Delivery) {
        self.wait(Stage::Select, delivery.id);
        match delivery.expansion {
            Some((expansion, spare)) => self.expand(expansion, &delivery.tokens, spare),
            None => self.put(Stage::Select, Argument::Topk, &delivery.tokens, delivery.rows),
        }
    }
}
