//! The remap, attention and merge stages.

use super::Cache;
use super::inputs::Pair;
use super::run::{Planes, Run};
use crate::backend::{Attend, MainKeys, MergePartials, Shard};
use crate::error::Result;
use crate::memory::View;
use crate::plan::CacheFormat;
use crate::plan::schedule::{Pick, RowLists, Shards, Transfer};

impl<'a> Run<'a> {
    pub fn remap(&mut self, topk: View<'_>) -> Result<()> {
        let Some(shards) = &self.schedule.attention.shards else { return Ok(()) };
        let positions = self.stage(topk, &shards.held, shards.topk, self.records.indices.fields[0])?;
        if let Some(transfer) = &shards.topk_transfer {
            self.transfer(transfer)?;
        }
        let topology = self.config.topology;
        let shard = Shard { index: self.shard, count: topology.dcp(), interleave: topology.interleave() };
        self.backend.remap(self.indices(shards.local_topk)?, positions, shard)
    }

    pub fn attend(
        &mut self,
        (q_nope, q_rope): Pair<'_>,
        cache: &Cache<'_>,
        topk: View<'_>,
        out: View<'_>,
    ) -> Result<()> {
        let attention = &self.schedule.attention;
        let pages = self.gather(attention.history.as_ref(), cache.main)?;
        // The moved queries travel while the others attend.
        let moved = attention
            .shards
            .as_ref()
            .map(|shards| self.send_queries(shards, (q_nope, q_rope)))
            .transpose()?;
        if let Some((tokens, rows)) = &attention.local {
            let one_group = |view| View::narrow(view, 0, tokens.clone()).map(|view| view.insert_axis(1));
            let queries = (one_group(q_nope)?, q_rope.map(one_group).transpose()?);
            let out = out.narrow(0, tokens.clone())?.insert_axis(1);
            self.backend.attend(&self.attention(
                queries,
                pages,
                topk.narrow(0, tokens.clone())?,
                rows,
                out,
            )?)?;
        }
        let Some((shards, queries)) = attention.shards.as_ref().zip(moved) else { return Ok(()) };
        if let Some(transfer) = &shards.queries {
            self.wait(transfer)?;
        }
        let [out, lse] =
            self.fields(shards.partials, self.records.partial.fields)?.map(|field| by_token(field, shards));
        let (shard, indices) =
            ((cache.main[0], cache.main.get(1).copied()), self.indices(shards.local_topk)?);
        // The selection is causal already, and the causal rule does not hold within a shard.
        self.backend.attend(&Attend {
            causal: false,
            lse: Some(lse),
            ..self.attention(queries, shard, indices, &shards.rows, out)?
        })
    }

    /// Starts moving the held queries, and returns where all moved queries will be.
    fn send_queries<'v>(&mut self, shards: &Shards, (q_nope, q_rope): Pair<'v>) -> Result<Pair<'v>>
    where
        'a: 'v,
    {
        let fields = self.records.query.fields;
        let mut nope = self.stage(q_nope, &shards.held, shards.staged, fields[0])?;
        let mut rope =
            q_rope.map(|rope| self.stage(rope, &shards.held, shards.staged, fields[1])).transpose()?;
        if let Some(transfer) = &shards.queries {
            self.start(transfer)?;
            let received = self.fields(transfer.recv, fields)?;
            (nope, rope) = (received[0], rope.and(Some(received[1])));
        }
        Ok((by_token(nope, shards), rope.map(|rope| by_token(rope, shards))))
    }

    fn attention<'v>(
        &self,
        (q_nope, q_rope): Pair<'v>,
        pages: Planes<'v>,
        indices: View<'v>,
        rows: &RowLists,
        out: View<'v>,
    ) -> Result<Attend<'v>>
    where
        'a: 'v,
    {
        let cache = match self.config.kv_cache {
            CacheFormat::Auto => MainKeys::Plain { latent: pages.0, rope: pages.1 },
            CacheFormat::Int8 => MainKeys::Packed(pages.0),
        };
        let (rows, scale) = (self.rows(rows)?, self.config.shape.scale);
        Ok(Attend { q_nope, q_rope, cache, indices, rows, causal: true, scale, out, lse: None })
    }

    pub fn merge(&mut self, out: View<'_>) -> Result<()> {
        let Some(shards) = &self.schedule.attention.shards else { return Ok(()) };
        let fields = self.records.partial.fields;
        if let Some((transfer, merged)) = &shards.first_merge {
            let [out, lse] = self.fields(*merged, fields)?;
            self.merge_parts(transfer, out, Some(lse))?;
        }
        match &shards.held {
            Pick::Range(tokens) => self.merge_parts(&shards.last_merge, out.narrow(0, tokens.clone())?, None),
            Pick::List(tokens) => {
                let merged = self.field(shards.merged.unwrap_or_default(), fields[0])?;
                self.merge_parts(&shards.last_merge, merged, None)?;
                self.backend.scatter_rows(out, merged, self.list(*tokens)?)
            }
        }
    }

    /// Fetches a part from each member, and merges them.
    fn merge_parts(&mut self, transfer: &Transfer, out: View<'_>, lse: Option<View<'_>>) -> Result<()> {
        self.transfer(transfer)?;
        let [parts, part_lse] = self
            .fields(transfer.recv, self.records.partial.fields)?
            .map(|field| field.split_rows(transfer.size));
        if out.dim(0) == 0 {
            Ok(())
        } else {
            self.backend.merge_partials(&MergePartials { parts, part_lse, out, lse })
        }
    }
}

/// Records that lie one head group after another, as `[tokens, groups, ...]`.
fn by_token<'v>(records: View<'v>, shards: &Shards) -> View<'v> {
    records.split_rows(shards.head_groups).swap_axes(0, 1)
}
