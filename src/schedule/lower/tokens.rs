//! The tokens of one pass, numbered in the order in which each PCP rank holds them.

use std::ops::Range;

use crate::config::Pooling;
use crate::error::{Result, reserve};
use crate::plan::Piece;

/// A piece, and what comes before it on its holder.
#[derive(Clone, Copy)]
struct Stretch {
    piece: Piece,
    tokens_before: usize,
    pairs_before: u64,
}

/// One list for each *holder*: every PCP rank where their tokens meet in the pass, or else only this rank's own.
pub(crate) struct TokenSet {
    stretches: Vec<Stretch>,
    /// Where each holder's stretches end.
    ends: Vec<usize>,
    /// Of the keys that pairs are counted over.
    pooling: Pooling,
}

impl TokenSet {
    pub fn new(pieces: usize, holders: usize, pooling: Pooling) -> Result<Self> {
        Ok(Self { stretches: reserve(pieces, "rows")?, ends: reserve(holders, "ranks")?, pooling })
    }

    pub fn clear(&mut self) {
        self.stretches.clear();
        self.ends.clear();
    }

    /// Adds the next holder's pieces.
    pub fn push_holder(&mut self, pieces: impl Iterator<Item = Piece>) {
        let mut tokens_before = 0;
        let mut pairs_before = 0;
        for piece in pieces.filter(|piece| piece.len > 0) {
            self.stretches.push(Stretch { piece, tokens_before, pairs_before });
            tokens_before += piece.len;
            pairs_before += piece.pairs(piece.len, self.pooling);
        }
        self.ends.push(self.stretches.len());
    }

    pub fn holders(&self) -> usize {
        self.ends.len()
    }

    /// The list that stands for a PCP rank.
    pub fn holder_of(&self, pcp_rank: usize) -> usize {
        if self.holders() > 1 { pcp_rank } else { 0 }
    }

    fn of(&self, holder: usize) -> &[Stretch] {
        let start = if holder == 0 { 0 } else { self.ends[holder - 1] };
        &self.stretches[start..self.ends[holder]]
    }

    pub fn count(&self, holder: usize) -> usize {
        self.of(holder).last().map_or(0, |last| last.tokens_before + last.piece.len)
    }

    /// The most tokens that any holder has.
    pub fn most(&self) -> usize {
        (0..self.holders()).map(|holder| self.count(holder)).max().unwrap_or(0)
    }

    /// A holder's tokens with the numbers `tokens`.
    pub fn pieces(&self, holder: usize, tokens: Range<usize>) -> impl Iterator<Item = Piece> + Clone + '_ {
        let all = if tokens.is_empty() { &[] } else { self.of(holder) };
        let first = all.partition_point(|stretch| stretch.tokens_before + stretch.piece.len <= tokens.start);
        let end = all.partition_point(|stretch| stretch.tokens_before < tokens.end);
        all[first..end].iter().map(move |&Stretch { piece, tokens_before, .. }| {
            piece
                .part(tokens.start.saturating_sub(tokens_before)..(tokens.end - tokens_before).min(piece.len))
        })
    }

    /// The pairs of a holder's first `tokens` tokens.
    pub fn pairs_before(&self, holder: usize, tokens: usize) -> u64 {
        let all = self.of(holder);
        let reached = &all[..all.partition_point(|stretch| stretch.tokens_before <= tokens)];
        reached
            .last()
            .map_or(0, |last| last.pairs_before + last.piece.pairs(tokens - last.tokens_before, self.pooling))
    }

    /// The number of a holder's leading tokens whose pairs come closest to `pairs`.
    pub fn tokens_with_pairs(&self, holder: usize, pairs: u64) -> usize {
        let all = self.of(holder);
        let reached = &all[..all.partition_point(|stretch| stretch.pairs_before <= pairs)];
        let Some(Stretch { piece, tokens_before, pairs_before }) = reached.last() else { return 0 };
        // A token is taken while the target passes its midpoint.
        let mut taken = 0;
        let mut most = piece.len;
        while taken < most {
            let token = taken.midpoint(most);
            if piece.pairs(token, self.pooling) + piece.pairs(token + 1, self.pooling)
                < 2 * (pairs - pairs_before)
            {
                taken = token + 1;
            } else {
                most = token;
            }
        }
        tokens_before + taken
    }
}
