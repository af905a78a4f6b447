//! The indexer stage.

use super::Cache;
use super::run::Run;
use crate::backend::{IndexKeys, MergeCandidates, Select, Visible};
use crate::error::Result;
use crate::memory::View;
use crate::plan::schedule::{InPlace, Scoring};

impl<'a> Run<'a> {
    pub fn select(&mut self, queries: [View<'_>; 2], cache: &Cache<'_>, topk: View<'_>) -> Result<()> {
        let selection = &self.schedule.selection;
        let unscored = selection.unscored.len;
        let (pool, found) = match &selection.pool {
            Some((pool, _)) => (self.indices(*pool)?, self.indices(selection.found)?),
            None => (topk, topk.narrow(0, unscored..topk.dim(0))?),
        };
        if unscored > 0 {
            self.backend.list_visible(pool.narrow(0, 0..unscored)?, self.list(selection.unscored)?)?;
        }

        let (keys, scales) = self.gather(selection.history.as_ref(), cache.index)?;
        let whole = selection.whole.as_ref().map_or(0, |scoring| scoring.held.len());
        if let Some(scoring) = &selection.whole {
            let op =
                self.scoring(scoring, queries, IndexKeys { keys, scales }, found.narrow(0, 0..whole)?)?;
            self.backend.select(&op)?;
        }
        if let Some(stage) = &selection.in_place {
            let shard = IndexKeys { keys: cache.index[0], scales: cache.index.get(1).copied() };
            self.select_in_place(stage, queries, shard, found.narrow(0, whole..found.dim(0))?)?;
        }

        if let Some(delivery) = &selection.delivery {
            self.transfer(delivery)?;
        }
        selection.pool.as_ref().map_or(Ok(()), |(_, order)| self.take(topk, pool, order))
    }

    /// Stages the held queries, and describes the causal call over them.
    fn scoring<'v>(
        &mut self,
        scoring: &Scoring,
        [q, weights]: [View<'v>; 2],
        cache: IndexKeys<'v>,
        indices: View<'v>,
    ) -> Result<Select<'v>>
    where
        'a: 'v,
    {
        let fields = self.records.index_query.fields;
        Ok(Select {
            q: self.stage(q, &scoring.held, scoring.staged, fields[0])?,
            weights: self.stage(weights, &scoring.held, scoring.staged, fields[1])?,
            cache,
            rows: self.rows(&scoring.rows)?,
            visible: None,
            indices,
            scores: None,
            planned_pairs: scoring.pairs,
        })
    }

    fn select_in_place(
        &mut self,
        stage: &InPlace,
        queries: [View<'_>; 2],
        shard: IndexKeys<'_>,
        merged: View<'_>,
    ) -> Result<()> {
        let fields = self.records.candidates.fields;
        let [indices, scores] = self.fields(stage.candidates, fields)?;
        let visible =
            Visible { counts: self.list(stage.visible_counts)?, rows: self.list(stage.visible_rows)? };
        let op = self.scoring(&stage.scoring, queries, shard, indices)?;
        if let Some(queries) = &stage.queries {
            self.transfer(queries)?;
        }
        self.backend.select(&Select { visible: Some(visible), scores: Some(scores), ..op })?;
        self.transfer(&stage.transfer)?;
        if merged.dim(0) == 0 {
            return Ok(());
        }
        let [candidates, scores] =
            self.fields(stage.transfer.recv, fields)?.map(|field| field.split_rows(stage.transfer.size));
        let interleave = self.config.topology.interleave();
        self.backend.merge_candidates(&MergeCandidates { candidates, scores, interleave, indices: merged })
    }
}
