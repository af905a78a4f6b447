//! The indexer: scores a wave of queries in independent tasks, then picks each query's best keys.

use super::Cpu;
use super::keys::{BLOCK, Source, Table};
use super::math::Math;
use super::panels::{Panels, row, transpose, widen};
use super::scratch::{Transit, Wave, Worker};
use super::simd::load;
use super::threads::Crew;
use super::tiles::INDEX_EXTRA_ROWS;
use crate::backend::Select;
use crate::backend::host::{Query, grow, quantize_row};
use crate::error::Result;
use crate::memory::{HostBytes, View};

/// The floats that a wave's scores, panels and results may take, unless one query alone needs more.
const WAVE_FLOATS: usize = 4 << 20;
/// The most queries that share one pass over their row's keys. Their panels stay in the L2 cache.
const GROUP: usize = 8;
/// The tasks that each thread should get, so that all end at about the same time.
const TASKS_PER_THREAD: usize = 32;

/// What one call's tasks read.
struct Indexer<'a> {
    math: &'a dyn Math,
    q: HostBytes<'a>,
    /// `[T,Hi,1]`, if the queries come quantised.
    q_scales: Option<HostBytes<'a>>,
    weights: HostBytes<'a>,
    source: Source<'a>,
    table: Table<'a>,
    sizes: Sizes,
}

#[derive(Clone, Copy)]
struct Sizes {
    panels: Panels,
    depth: usize,
    topk: usize,
    with_scores: bool,
}

impl Sizes {
    fn panel_rows(self) -> usize {
        self.depth + INDEX_EXTRA_ROWS
    }

    fn query_floats(self) -> usize {
        self.panels.padded * self.panel_rows()
    }

    /// A query's positions, then their scores.
    fn result_bytes(self) -> usize {
        2 * self.topk * size_of::<i32>()
    }

    /// The keys to score: none if all are selected and nobody asks for their scores.
    fn scored(self, query: &Query) -> usize {
        if self.with_scores || query.visible > self.topk { query.visible } else { 0 }
    }

    fn total_scored(self, queries: &[Query]) -> usize {
        queries.iter().map(|query| self.scored(query)).sum()
    }

    /// How many of `queries` make the next wave.
    fn wave(self, queries: &[Query]) -> usize {
        let mut floats = 0;
        let fits = |query: &&Query| {
            floats += self.scored(query) + self.query_floats() + 2 * self.topk;
            floats <= WAVE_FLOATS
        };
        queries.iter().take_while(fits).count().max(1)
    }
}

/// Some keys of one row, for a group of its queries.
struct Task<'a> {
    row: usize,
    start: usize,
    panels: &'a [f32],
    /// Each query's scores from key `start` on, as far as it sees.
    scores: [&'a mut [f32]; GROUP],
}

impl Cpu {
    pub(super) fn select_in_waves(
        &mut self,
        op: &Select<'_>,
        q_scales: Option<View<'_>>,
        queries: &[Query],
    ) -> Result<()> {
        let (math, keys, topk) = (&*self.math, op.cache.keys, op.indices.dim(1));
        let panels = Panels::new(op.q.dim(1), math.lanes());
        let sizes = Sizes { panels, depth: op.q.dim(2), topk, with_scores: op.scores.is_some() };
        let scaled = op.cache.scales.is_some();
        let table = op.rows.block_table.insert_axis(2);
        let quantized = q_scales.is_some();
        let q_scales = q_scales.map_or(op.q, |scales| scales.insert_axis(2));
        let views = [op.q, q_scales, op.weights, keys, op.cache.scales.unwrap_or(keys), table];
        let mut first = 0;
        while first < queries.len() {
            let queries = &queries[first..][..sizes.wave(&queries[first..])];
            let mut crew =
                self.threads.crew(sizes.total_scored(queries).saturating_mul(sizes.query_floats()))?;
            View::read(views, |[q, q_scales, weights, values, scales, pages]| {
                let source =
                    if scaled { Source::Scaled { values, scales } } else { Source::Plain(values, None) };
                let table = Table { pages, block_size: values.dim(1) };
                let q_scales = quantized.then_some(q_scales);
                Indexer { math, q, q_scales, weights, source, table, sizes }.run(
                    &mut crew,
                    &mut self.wave,
                    first,
                    queries,
                )
            })?;
            for (token, result) in
                (first..first + queries.len()).zip(self.wave.results.chunks(sizes.result_bytes()))
            {
                let (positions, scores) = result.split_at(result.len() / 2);
                op.indices.store_row(&[token], positions);
                op.scores.inspect(|target| target.store_row(&[token], scores));
            }
            first += queries.len();
        }
        Ok(())
    }
}

impl Indexer<'_> {
    fn run(&self, crew: &mut Crew<'_>, wave: &mut Wave, first: usize, queries: &[Query]) -> Result<()> {
        let (sizes, total) = (self.sizes, self.sizes.total_scored(queries));
        wave.queries.grow(queries.len() * sizes.query_floats())?;
        wave.partials.grow(total)?;
        grow(&mut wave.results, queries.len() * sizes.result_bytes())?;
        for worker in crew.workers.iter_mut() {
            worker.reader.prepare(sizes.depth)?;
            worker.transit.values.grow(sizes.panels.full * sizes.depth)?;
            worker.query.grow(sizes.panels.heads)?;
            worker.best.prepare(sizes.topk)?;
        }

        let panels = queries.iter().zip(first..).zip(wave.queries.chunks_mut(sizes.query_floats()));
        crew.run(panels.filter(|((query, _), _)| sizes.scored(query) > 0), |worker, ((_, token), panels)| {
            self.load_query(worker, token, panels);
        });

        let pairs_per_task = total / (crew.workers.len() * TASKS_PER_THREAD);
        crew.run(self.tasks(queries, &wave.queries, &mut wave.partials, pairs_per_task), |worker, task| {
            self.score(worker, task);
        });

        let mut rest = &wave.partials[..];
        let scores =
            queries.iter().map(|query| (query, rest.split_off(..sizes.scored(query)).expect("sized")));
        crew.run(
            scores.zip(wave.results.chunks_mut(sizes.result_bytes())),
            |worker, ((query, scores), result)| {
                let (positions, best_scores) = result.as_chunks_mut().0.split_at_mut(sizes.topk);
                positions.fill((-1i32).to_ne_bytes());
                if scores.len() < query.visible {
                    positions
                        .iter_mut()
                        .zip(0..query.visible as u32)
                        .for_each(|(entry, x)| *entry = x.to_ne_bytes());
                    return;
                }
                best_scores.fill(f32::NEG_INFINITY.to_ne_bytes());
                for ((position, score), best) in
                    positions.iter_mut().zip(best_scores).zip(worker.best.of(scores, sizes.topk))
                {
                    (*position, *score) = (best.position().to_ne_bytes(), best.score().to_ne_bytes());
                }
            },
        );
        Ok(())
    }

    fn load_query(&self, worker: &mut Worker, token: usize, query: &mut [f32]) {
        let (Sizes { panels, depth, .. }, Transit { bytes, values }) = (self.sizes, &mut worker.transit);
        let all_weights = &mut worker.query[..panels.heads];
        widen(all_weights, &self.weights, &[token], bytes);
        for (heads, panel) in panels.split(query, self.sizes.panel_rows()) {
            let width = panels.width(&heads);
            let values = &mut values[..width * depth];
            values[heads.len() * depth..].fill(0.0);
            for (head, values) in heads.clone().zip(values.chunks_mut(depth)) {
                widen(values, &self.q, &[token, head], bytes);
                if let Source::Scaled { .. } = self.source {
                    let scale = match &self.q_scales {
                        Some(scales) => load(row(scales, &[token, head], bytes)),
                        None => half::f16::from_f32(quantize_row(values)),
                    };
                    values.iter_mut().for_each(|value| *value *= scale.to_f32());
                }
            }
            transpose(panel, values, depth);
            panel[depth * width..].fill(0.0);
            let (weights, exists) = panel[depth * width..].split_at_mut(width);
            exists[..heads.len()].fill(f32::from_bits(u32::MAX));
            weights[..heads.len()].copy_from_slice(&all_weights[heads]);
        }
    }

    /// Cuts the wave into tasks of about `pairs` query-key pairs.
    fn tasks<'a>(
        &self,
        queries: &'a [Query],
        mut panels: &'a [f32],
        mut scores: &'a mut [f32],
        pairs: usize,
    ) -> impl Iterator<Item = Task<'a>> + Send {
        let sizes = self.sizes;
        queries.chunk_by(|a, b| a.row == b.row).flat_map(|row| row.chunks(GROUP)).flat_map(move |group| {
            let panels = panels.split_off(..group.len() * sizes.query_floats()).expect("sized");
            let mut left: [_; GROUP] = std::array::from_fn(|i| {
                scores.split_off_mut(..group.get(i).map_or(0, |query| sizes.scored(query))).expect("sized")
            });
            let longest = left.iter().map(|scores| scores.len()).max().unwrap_or(0);
            // The first block of a task is not prefetched, so it has several.
            let keys = (pairs / group.len() / BLOCK).clamp(4, 64) * BLOCK;
            (0..longest).step_by(keys).map(move |start| {
                let scores =
                    left.each_mut().map(|left| left.split_off_mut(..keys.min(left.len())).expect("cut"));
                Task { row: group[0].row, start, panels, scores }
            })
        })
    }

    fn score(&self, worker: &mut Worker, mut task: Task<'_>) {
        let keys = task.scores.iter().map(|scores| scores.len()).max().unwrap_or(0);
        worker.locations.clear();
        self.table.extend(&mut worker.locations, task.row, task.start..task.start + keys);
        worker.reader.run(self.math, &self.source, &worker.locations, |pass, _| {
            for (left, query) in task.scores.iter_mut().zip(task.panels.chunks(self.sizes.query_floats())) {
                let scores = left.split_off_mut(..BLOCK.min(left.len())).expect("cut");
                self.math.score(pass, query, self.sizes.panels.heads, scores);
            }
        });
    }
}
