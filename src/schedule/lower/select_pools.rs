//! Selecting among pooled keys with an indexer that knows nothing of pools.
//!
//! The indexer's causal rule lets each query of a row see one key more than the query before. With pools of P tokens
//! that holds for every P-th query, so each piece becomes P rows:
//!
//! ```text
//! position, for P = 2    4 5 6 7 8 9        row 0    4 6 8        row 1    5 7 9
//! keys seen              2 3 3 4 4 5                 2 3 4                 3 4 5
//! ```
//!
//! Ranks exchange the numbers of the selected pools, and each then expands them to positions.

use super::super::op::{Action, Expansion, IndexQueries, RowLists, Stage};
use super::super::operand::{Argument, Buf, Pick, Region, Tensor};
use super::builder::Builder;
use super::rows::{Keys, QueryRow};
use crate::error::Result;
use crate::plan::{Piece, Span};

/// A job's queries in the order of their rows.
pub(super) struct OrderedQueries {
    pub queries: IndexQueries,
    pub rows: RowLists,
    /// Each query's place in the job, unless that is its own.
    pub places: Option<Span>,
}

/// The rows of a piece, as the offset of each one's first token and its number of tokens.
fn strands(piece: Piece, stride: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
    (0..stride.min(piece.len)).map(move |offset| (offset, (piece.len - offset).div_ceil(stride)))
}

impl Builder<'_> {
    pub(super) fn pooled_queries(
        &mut self,
        pieces: impl Iterator<Item = Piece> + Clone,
        keys: Keys<'_>,
        spare: Buf,
    ) -> Result<OrderedQueries> {
        let pool = self.setting.index.pooling.size;
        let tokens: usize = pieces.clone().map(|piece| piece.len).sum();
        // Where every token can have a row to itself, the queries need not move. A graph decides by its shape.
        let keeps_order = match self.step.graph {
            Some(shape) => tokens <= pool * (shape.requests + 1),
            None => pieces.clone().all(|piece| piece.len <= pool),
        };
        let stride = if keeps_order { tokens } else { pool };
        let rows_of = move |piece: Piece| {
            strands(piece, stride).map(move |(offset, queries)| {
                let through_last = piece.part(0..offset + (queries - 1) * stride + 1);
                QueryRow { queries, ..through_last.into() }
            })
        };
        let rows = self.lists_of_rows(pieces.clone().flat_map(rows_of), 1, pool, keys)?;
        if keeps_order {
            let tokens = self.pick(pieces)?;
            return Ok(OrderedQueries { queries: self.index_queries(tokens, spare), rows, places: None });
        }

        let in_row_order = move |piece: Piece| {
            strands(piece, stride).flat_map(move |(offset, _)| piece.tokens().skip(offset).step_by(stride))
        };
        let from_job_start = pieces.clone().scan(0, |next, piece| {
            *next += piece.len;
            Some(Piece { token: *next - piece.len, ..piece })
        });
        let places = self.words.padded(tokens, from_job_start.flat_map(in_row_order), 0)?;
        let picked = self.words.padded(tokens, pieces.flat_map(in_row_order), 0)?;
        Ok(OrderedQueries {
            queries: self.index_queries(Pick::List(picked), spare),
            rows,
            places: Some(places),
        })
    }

    /// What turns the selected `pools` of these pieces' tokens into positions.
    pub(super) fn expansion(
        &mut self,
        pieces: impl Iterator<Item = Piece> + Clone,
        pools: Tensor,
    ) -> Result<Expansion> {
        let topk = self.setting.config.shape.topk;
        let pooling = self.setting.index.pooling;
        let tokens = pieces.clone().map(|piece| piece.len).sum();
        // The tokens that each query may see, itself included.
        let seen =
            pieces.flat_map(|piece| piece.positions().map(move |x| piece.request.map_or(0, |_| x + 1)));
        let tail_start = |seen| pooling.finished_tokens(seen);
        let length = |seen| tail_start(seen).min(topk) + seen - tail_start(seen);
        Ok(Expansion {
            pools,
            all_full: self.step.graph.is_none() && seen.clone().all(|seen| seen >= topk),
            tail_starts: self.words.padded(tokens, seen.clone().map(tail_start), 0)?,
            lengths: self.words.padded(tokens, seen.map(length), 0)?,
        })
    }

    /// Writes the top-k of `tokens`, by way of `spare` unless they are a range.
    pub(super) fn expand(&mut self, expansion: Expansion, tokens: &Pick, spare: Buf) {
        let records = &self.setting.records;
        let spare = Region::new(spare, tokens.len(), records.indices_bytes).field(records.indices);
        self.write(Stage::Select, Argument::Topk, tokens, spare, |indices| Action::ExpandPools {
            indices,
            expansion,
        });
    }
}
