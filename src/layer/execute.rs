//! Running a program's operations on a backend and a communicator.

use std::collections::VecDeque;

use super::arguments::{Arguments, IndexQueries};
use crate::backend::{
    Attend, Backend, Coverage, ExpandPools, IndexKeys, MainKeys, MergeCandidates, MergePartials, Rows,
    Select, Shard, Visible,
};
use crate::comm::{Collective, Communicator, Pattern};
use crate::config::{CacheFormat, CacheKind};
use crate::error::{Error, Result};
use crate::memory::{DType, View};
use crate::plan::Span;
use crate::schedule::{
    self, Action, Attention, IndexQuery, Operand, Pair, PatternKind, Pick, Program, Region, RowLists,
    Selection, Setting, Tensor, TransferId,
};

/// What a program's operands stand for in one call.
pub(super) struct Bindings<'a> {
    pub setting: &'a Setting,
    pub program: &'a Program,
    pub arguments: &'a Arguments<'a>,
    pub lists: View<'a>,
    pub workspace: View<'a>,
}

impl<'a> Bindings<'a> {
    fn list(&self, span: Span) -> Result<View<'a>> {
        self.lists.dense_at(span.start * DType::I32.size(), DType::I32, &[span.len])
    }

    pub fn tensor(&self, tensor: Tensor) -> Result<View<'a>> {
        self.workspace.carve(self.program.buffers[tensor.buf.0].offset + tensor.offset, tensor.layout)
    }

    fn view(&self, operand: Operand) -> Result<View<'a>> {
        let missing = || Error::Internal(format!("the program uses {operand:?}, which the call lacks"));
        match operand {
            Operand::Given { argument, first, rows } => {
                self.arguments.get(argument).ok_or_else(missing)?.narrow(0, first..first + rows)
            }
            Operand::Cache { kind, plane } => {
                let planes = match kind {
                    CacheKind::Main => self.arguments.main_cache,
                    CacheKind::Index => self.arguments.index_cache,
                };
                planes.get(plane).copied().ok_or_else(missing)
            }
            Operand::Tails => self.arguments.tails.ok_or_else(missing),
            Operand::List(span) => self.list(span),
            Operand::Table { entries, columns } => {
                self.list(entries)?.dense_at(0, DType::I32, &[entries.len / columns, columns])
            }
            Operand::Workspace(tensor) => self.tensor(tensor),
        }
    }

    fn pair(&self, pair: &Pair) -> Result<(View<'a>, Option<View<'a>>)> {
        Ok((self.view(pair.first)?, pair.second.map(|second| self.view(second)).transpose()?))
    }

    fn rows(&self, rows: &RowLists) -> Result<Rows<'a>> {
        Ok(Rows {
            block_table: self.view(rows.block_table)?,
            cum_query_lens: self.list(rows.cum_query_lens)?,
            seq_lens: self.view(rows.seq_lens)?,
            coverage: if rows.all_see_keys { Coverage::SeeKeys } else { Coverage::InRows },
        })
    }

    fn given_index_queries(&self) -> Result<IndexQueries<'a>> {
        self.arguments
            .index_queries
            .ok_or_else(|| Error::Internal("the call lacks the indexer's queries".into()))
    }

    /// Records of indexer queries, with the types of this call.
    fn packed_index_queries(&self, records: Region) -> Result<IndexQueries<'a>> {
        let given = self.given_index_queries()?;
        let record = IndexQuery::new(&self.setting.config, given.q.dtype(), given.weights.dtype());
        let field = |field| self.tensor(records.field(field));
        Ok(IndexQueries {
            q: field(record.q)?,
            weights: field(record.weights)?,
            scales: record.scales.map(field).transpose()?,
        })
    }

    fn collective(&self, id: TransferId) -> Result<Collective<'a>> {
        let transfer = &self.program.transfers[id.0];
        let pattern = match transfer.pattern {
            PatternKind::AllGather => Pattern::AllGather,
            PatternKind::AllToAll => Pattern::AllToAll,
            PatternKind::Uneven => {
                let (send, recv) = self.program.uneven_shares(transfer);
                Pattern::Uneven { send, recv }
            }
        };
        Ok(Collective {
            name: transfer.name,
            axis: transfer.axis,
            size: transfer.size,
            index: transfer.index,
            pattern,
            send: self.tensor(transfer.send.whole())?,
            recv: self.tensor(transfer.recv.whole())?,
        })
    }
}

pub(super) struct Executor<'a> {
    pub bindings: Bindings<'a>,
    /// This rank's shard of the main cache.
    pub shard: Shard,
    pub backend: &'a mut dyn Backend,
    pub communicator: &'a mut dyn Communicator,
    /// The collectives under way, oldest first. They may outlast a call.
    pub travelling: &'a mut VecDeque<TransferId>,
}

impl Executor<'_> {
    pub fn execute(&mut self, action: &Action) -> Result<()> {
        let bound = &self.bindings;
        let backend = &mut *self.backend;
        match action {
            Action::Copy { target, source } => backend.copy(bound.view(*target)?, bound.view(*source)?),
            Action::GatherRows { target, source, rows } => {
                backend.gather_rows(bound.tensor(*target)?, bound.view(*source)?, bound.list(*rows)?)
            }
            Action::ScatterRows { target, source, rows } => {
                backend.scatter_rows(bound.view(*target)?, bound.tensor(*source)?, bound.list(*rows)?)
            }
            Action::PackInt8 { packed, source } => {
                let (latent, rope) = bound.pair(source)?;
                let rope = rope.map_or_else(|| latent.narrow(1, 0..0), Ok)?;
                backend.pack_int8(bound.tensor(*packed)?, latent, rope)
            }
            Action::QuantizeKeys { keys, scales, source } => {
                backend.quantize_keys(bound.tensor(*keys)?, bound.tensor(*scales)?, bound.view(*source)?)
            }
            Action::PoolKeys { keys, tokens } => {
                backend.pool_keys(bound.tensor(*keys)?, bound.tensor(*tokens)?)
            }
            Action::WriteSlots { pages, rows, slots } => {
                let (first_pages, second_pages) = bound.pair(pages)?;
                let (first_rows, second_rows) = bound.pair(rows)?;
                let first = (first_pages, first_rows);
                match second_pages.zip(second_rows) {
                    Some(second) => backend.write_slots(&[first, second], bound.list(*slots)?),
                    None => backend.write_slots(&[first], bound.list(*slots)?),
                }
            }
            Action::ListVisible { indices, counts } => {
                backend.list_visible(bound.view(*indices)?, bound.list(*counts)?)
            }
            Action::PackIndexQueries { target, tokens } => self.pack_index_queries(*target, tokens),
            Action::Select(selection) => self.select(selection),
            Action::MergeCandidates { candidates, scores, indices } => {
                backend.merge_candidates(&MergeCandidates {
                    candidates: bound.tensor(*candidates)?,
                    scores: bound.tensor(*scores)?,
                    interleave: bound.setting.index.sharding.interleave(),
                    indices: bound.view(*indices)?,
                })
            }
            Action::ExpandPools { indices, expansion } => backend.expand_pools(&ExpandPools {
                pools: bound.tensor(expansion.pools)?,
                size: bound.setting.index.pooling.size,
                tail_starts: bound.list(expansion.tail_starts)?,
                lengths: bound.list(expansion.lengths)?,
                all_full: expansion.all_full,
                indices: bound.view(*indices)?,
            }),
            Action::Remap { local, positions } => {
                backend.remap(bound.tensor(*local)?, bound.view(*positions)?, self.shard)
            }
            Action::GateLengths { gated, lengths, first } => {
                backend.gate_lengths(bound.tensor(*gated)?, bound.list(*lengths)?, bound.tensor(*first)?)
            }
            Action::Attend(attention) => self.attend(attention),
            Action::MergePartials { parts, part_lse, out, lse } => backend.merge_partials(&MergePartials {
                parts: bound.tensor(*parts)?,
                part_lse: bound.tensor(*part_lse)?,
                out: bound.view(*out)?,
                lse: lse.map(|lse| bound.tensor(lse)).transpose()?,
            }),
            Action::Start(id) => {
                self.wait_until_at_most(self.communicator.max_in_flight().saturating_sub(1))?;
                self.communicator.start(&self.bindings.collective(*id)?)?;
                self.travelling.push_back(*id);
                Ok(())
            }
            // Collectives end in the order of their starts, so an earlier wait may have covered this one.
            Action::Wait(id) => match self.travelling.iter().rev().position(|travelling| travelling == id) {
                Some(later) => self.wait_until_at_most(later),
                None => Ok(()),
            },
        }
    }

    /// Waits for the oldest collectives, until at most `count` are under way.
    pub fn wait_until_at_most(&mut self, count: usize) -> Result<()> {
        while self.travelling.len() > count
            && let Some(oldest) = self.travelling.pop_front()
        {
            self.communicator.wait(&self.bindings.collective(oldest)?)?;
        }
        Ok(())
    }

    fn pack_index_queries(&mut self, target: Region, tokens: &Pick) -> Result<()> {
        let given = self.bindings.given_index_queries()?;
        let packed = self.bindings.packed_index_queries(target)?;
        let fields = [
            Some((packed.q, given.q)),
            Some((packed.weights, given.weights)),
            packed.scales.zip(given.scales),
        ];
        for (target, source) in fields.into_iter().flatten() {
            match tokens {
                Pick::Range(rows) => self.backend.copy(target, source.narrow(0, rows.clone())?)?,
                Pick::List(rows) => self.backend.gather_rows(target, source, self.bindings.list(*rows)?)?,
            }
        }
        Ok(())
    }

    fn select(&mut self, selection: &Selection) -> Result<()> {
        let bound = &self.bindings;
        let queries = match &selection.queries {
            schedule::IndexQueries::Packed(records) => bound.packed_index_queries(*records)?,
            schedule::IndexQueries::Given(tokens) => {
                let given = bound.given_index_queries()?;
                let rows = |view| View::narrow(view, 0, tokens.clone());
                IndexQueries {
                    q: rows(given.q)?,
                    weights: rows(given.weights)?,
                    scales: given.scales.map(rows).transpose()?,
                }
            }
        };
        let (keys, scales) = match &selection.gathered_keys {
            Some(gathered) => bound.pair(gathered)?,
            None => (bound.arguments.index_cache[0], bound.arguments.index_cache.get(1).copied()),
        };
        let mut op = Select {
            q: queries.q,
            weights: queries.weights,
            cache: IndexKeys { keys, scales },
            rows: bound.rows(&selection.rows)?,
            visible: None,
            indices: bound.view(selection.indices)?,
            scores: None,
            planned_pairs: selection.pairs,
        };
        if let Some(shard) = selection.shard {
            op.visible = Some(Visible {
                counts: bound.list(shard.visible_counts)?,
                rows: bound.list(shard.visible_rows)?,
            });
            op.scores = Some(bound.tensor(shard.scores)?);
        }
        match queries.scales {
            Some(q_scales) => self.backend.select_quantized(&op, q_scales),
            None => self.backend.select(&op),
        }
    }

    fn attend(&mut self, attention: &Attention) -> Result<()> {
        let bound = &self.bindings;
        let config = &bound.setting.config;
        // The caller's tensors are one head group.
        let grouped = |view: View<'_>| view.shape().len() == 4;
        let with_groups = |view| if grouped(view) { view } else { View::insert_axis(view, 1) };
        let (q_nope, q_rope) = bound.pair(&attention.queries)?;
        let (pages, rope) = bound.pair(&attention.keys)?;
        let cache = match config.kv_cache {
            CacheFormat::Auto => MainKeys::Plain { latent: pages, rope },
            CacheFormat::Int8 => MainKeys::Packed(pages),
        };
        // A call that has selected too has not yet received the whole top-k.
        let indices = match attention.own_selection.filter(|_| bound.arguments.index_queries.is_some()) {
            Some(own) => bound.tensor(own)?,
            None => bound.view(attention.indices)?,
        };
        self.backend.attend(&Attend {
            q_nope: with_groups(q_nope),
            q_rope: q_rope.map(with_groups),
            cache,
            indices,
            rows: bound.rows(&attention.rows)?,
            // The selection is causal already, and the causal rule does not hold within a shard.
            causal: attention.lse.is_none(),
            scale: config.shape.scale,
            out: with_groups(bound.view(attention.out)?),
            lse: attention.lse.map(|lse| bound.tensor(lse)).transpose()?,
        })
    }
}
