//! The passes of attention: wave by wave for the tokens that stay at home, then for those that go to the shards.

use std::ops::Range;

use super::super::op::{Action, Attention, Stage, TransferId};
use super::super::operand::{Argument, Operand, Pair, Tensor};
use super::super::program::{Segment, Tenure};
use super::super::strategy::{Attending, Division, Route, Tiles};
use super::builder::{Builder, cache_planes};
use super::history::{History, PageMap};
use super::rows::{Keys, PassKeys};
use super::tile::{Buffers, Tile};
use super::tokens::TokenSet;
use crate::config::CacheKind;
use crate::error::Result;
use crate::plan::Piece;

struct Pass<'a> {
    division: Division,
    keys: PassKeys<'a>,
    /// The gather that brings those keys.
    arriving: Option<(History, TransferId)>,
    /// The rows that this rank selected, if it attends for just those tokens.
    own_selection: Option<Tensor>,
    /// Whether its first queries travel behind the indexer.
    sends_early: bool,
}

impl Builder<'_> {
    /// Returns the history's pages, if the write must fill some.
    pub(super) fn attend(
        &mut self,
        tokens: &mut TokenSet,
        map: &mut PageMap,
        own_selection: Option<Tensor>,
    ) -> Result<Option<Pair>> {
        self.segment = Segment::Attend;
        let strategy = self.strategy;
        let main = &self.setting.main;
        let own_cache = PassKeys { pages: cache_planes(main), rows: Keys::Shard(main, self.place.dcp) };
        let travels =
            |attending: &Attending| strategy.divisions[*attending as usize].is_some_and(|d| !d.stays_put());
        let early = Attending::ALL.into_iter().find(travels);
        let mut fresh_pages = None;

        if let Some(division) = strategy.divisions[Attending::AtHome as usize] {
            for wave in 0..strategy.main_gathering.wave_count(self.step) {
                let history = self.plan_history(map, &strategy.main_gathering, wave)?;
                fresh_pages = fresh_pages.or(history.and_then(|history| history.fresh_pages()));
                let segment = if wave == 0 { Segment::SendHistory } else { Segment::Attend };
                let gather = history
                    .and_then(|history| self.within(segment, |builder| builder.send_history(&history)));
                let gathered =
                    |history: History| PassKeys { pages: history.pages(), rows: Keys::Gathered(map) };
                let keys = history.map_or(own_cache, gathered);
                let sends_early = wave == 0 && early == Some(Attending::AtHome);
                let pass = Pass { division, keys, arriving: history.zip(gather), own_selection, sends_early };
                if division.stays_put() {
                    self.attend_in_place(pass, wave)?;
                } else {
                    self.gather_attending(tokens, Attending::AtHome, wave);
                    self.attend_in_tiles(pass, tokens)?;
                }
            }
        }
        for attending in [Attending::MovedReplicated, Attending::MovedOwn] {
            let Some(division) = strategy.divisions[attending as usize] else { continue };
            self.gather_attending(tokens, attending, 0);
            let sends_early = early == Some(attending);
            let pass = Pass { division, keys: own_cache, arriving: None, own_selection: None, sends_early };
            self.attend_in_tiles(pass, tokens)?;
        }
        Ok(fresh_pages)
    }

    fn way_of(&self, piece: &Piece) -> Attending {
        Attending::of(self.strategy.routes_of(piece).attention == Route::MoveQueries, piece.replicated)
    }

    /// Fills `tokens` with those of a pass.
    fn gather_attending(&self, tokens: &mut TokenSet, attending: Attending, wave: usize) {
        let belongs = |piece: &Piece| {
            self.way_of(piece) == attending && self.strategy.wave_of(CacheKind::Main, piece) == wave
        };
        let own = self.place.pcp;
        tokens.clear();
        for pcp_rank in if attending == Attending::MovedOwn { 0..self.topology.pcp() } else { own..own + 1 } {
            tokens.push_holder(self.step.pieces(pcp_rank).filter(belongs));
        }
    }

    /// Attends on the caller's tensors, in a call for each run of the wave's tokens.
    ///
    /// A run may span tokens that go to the shards. They get a row without keys, which costs less than another call,
    /// and their output is written later.
    fn attend_in_place(&mut self, pass: Pass<'_>, wave: usize) -> Result<()> {
        if let Some((history, gather)) = pass.arriving {
            self.receive_history(&history, gather);
        }
        let mut run: Option<Range<usize>> = None;
        for piece in self.step.pieces(self.place.pcp) {
            if self.way_of(&piece) != Attending::AtHome {
                continue;
            }
            if self.strategy.wave_of(CacheKind::Main, &piece) == wave {
                run = Some(run.map_or(piece.token, |run| run.start)..piece.tokens().end);
            } else if let Some(run) = run.take() {
                self.attend_for_run(pass.keys, run)?;
            }
        }
        run.map_or(Ok(()), |run| self.attend_for_run(pass.keys, run))
    }

    fn attend_for_run(&mut self, keys: PassKeys<'_>, run: Range<usize>) -> Result<()> {
        let strategy = self.strategy;
        let config = &self.setting.config;
        let pieces = self.step.pieces(self.place.pcp).filter(|piece| run.contains(&piece.token));
        let pieces = pieces.map(|piece| match strategy.routes_of(&piece).attention {
            Route::MoveQueries => Piece { request: None, ..piece },
            Route::Local | Route::GatherHistory => piece,
        });
        let given = |argument| Operand::given(argument, run.clone());
        let rope = (config.shape.rope_dim > 0).then(|| given(Argument::QRope));
        let attention = Attention {
            queries: Pair { first: given(Argument::QNope), second: rope },
            keys: keys.pages,
            indices: given(Argument::Topk),
            own_selection: None,
            rows: self.row_lists(pieces, 1, keys.rows)?,
            out: given(Argument::Out),
            lse: None,
            tokens: run.len(),
            heads: config.local_heads(),
            slots: config.topk_columns(),
            is_overflow: false,
        };
        self.push(Stage::Attend, Action::Attend(attention));
        Ok(())
    }

    /// While a tile is computed, the next one's queries and the last one's results travel.
    fn attend_in_tiles(&mut self, mut pass: Pass<'_>, tokens: &TokenSet) -> Result<()> {
        let setting = self.setting;
        let division = pass.division;
        let bytes = |held| division.bytes(&setting.config, &setting.records, held);
        let tiles =
            Tiles::fit_in_slices(tokens.most(), division.slices, self.strategy.rooms.attention, bytes);
        let first_queries = if pass.sends_early { Tenure::EarlyQueries } else { Tenure::Pass };
        let sets = [Buffers::new(self, first_queries), Buffers::new(self, Tenure::Pass)];
        let topology = self.topology;
        let tile = |index| {
            (index < tiles.count)
                .then(|| Tile::new(topology, division, tokens, tiles, index, sets[index % 2]))
        };

        let segment = if pass.sends_early { Segment::SendQueries } else { Segment::Attend };
        let mut next =
            tile(0).map(|tile| self.within(segment, |builder| builder.send_queries(tile))).transpose()?;
        let mut returning = None;
        let mut index = 0;
        while let Some(queries) = next {
            let indices = self.worked_indices(&queries.tile, &queries.held)?;
            index += 1;
            next = tile(index).map(|tile| self.send_queries(tile)).transpose()?;
            if let Some((history, gather)) = pass.arriving.take() {
                self.receive_history(&history, gather);
            }
            self.work(&queries, indices, pass.keys, pass.own_selection)?;
            if let Some(earlier) = returning.replace(self.send_results(queries)) {
                self.receive_results(&earlier);
            }
        }
        // A rank without tokens has still joined the gather.
        if let Some((_, gather)) = pass.arriving {
            self.wait(Stage::Attend, gather);
        }
        if let Some(last) = returning {
            let segment = if pass.own_selection.is_some() { Segment::Finish } else { Segment::Attend };
            self.within(segment, |builder| builder.receive_results(&last));
        }
        Ok(())
    }
}
