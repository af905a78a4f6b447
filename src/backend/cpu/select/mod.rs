//! The indexer: scores a wave of queries in independent tasks, then picks each query's best keys.
//!
//! Where it pays, the tasks only estimate the scores, and the keys near a query's cut-off are rescored.

mod rescore;
mod sizes;

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use self::sizes::Sizes;
use super::Cpu;
use super::keys::{BLOCK, Source, Table};
use super::math::Math;
use super::panels::{Panels, row, transpose, widen};
use super::scratch::{Transit, Wave, Worker};
use super::screen::Screen;
use super::simd::load;
use super::threads::Crew;
use crate::backend::Select;
use crate::backend::host::{Query, grow, quantize_row};
use crate::error::Result;
use crate::memory::{HostBytes, View};

/// The most queries that share one pass over their row's keys. Their rounded panels stay in the L2 cache,
/// and half as many in f32.
const GROUP: usize = 16;
/// The tasks that each thread should get, so that all end at about the same time.
const TASKS_PER_THREAD: usize = 32;

/// The waves that are not screened after one in which that was wasted.
const SCREEN_PAUSE: usize = 16;

/// What one call's tasks read.
struct Indexer<'a> {
    math: &'a dyn Math,
    /// If the wave is screened.
    screen: Option<&'a dyn Screen>,
    q: HostBytes<'a>,
    /// `[T,Hi,1]`, if the queries come quantised.
    q_scales: Option<HostBytes<'a>>,
    weights: HostBytes<'a>,
    source: Source<'a>,
    table: Table<'a>,
    sizes: Sizes,
}

/// Some keys of one row, for a group of its queries.
struct Task<'a> {
    row: usize,
    start: usize,
    /// Rounded, if the wave is screened.
    panels: &'a [f32],
    /// The bits of the largest norm among the keys of each query so far.
    key_norms: &'a [AtomicU32],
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
        let math = &*self.math;
        let keys = op.cache.keys;
        let topk = op.indices.dim(1);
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
            let pays = self.screen_pause == 0 && sizes.screening_pays(queries, crew.workers.len());
            let screen = self.screen.as_deref().filter(|screen| pays && screen.takes(sizes.depth));
            let rescored = View::read(views, |[q, q_scales, weights, values, scales, pages]| {
                let source =
                    if scaled { Source::Scaled { values, scales } } else { Source::Plain(values, None) };
                let table = Table { pages, block_size: values.dim(1) };
                let q_scales = quantized.then_some(q_scales);
                Indexer { math, screen, q, q_scales, weights, source, table, sizes }.run(
                    &mut crew,
                    &mut self.wave,
                    first,
                    queries,
                )
            })?;
            // Scores that lie close together, or are not finite, make screening a waste.
            let wasted = rescored > sizes.total_scored(queries) / 4;
            self.screen_pause = if wasted { SCREEN_PAUSE } else { self.screen_pause.saturating_sub(1) };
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
    /// Returns how many keys were rescored.
    fn run(&self, crew: &mut Crew<'_>, wave: &mut Wave, first: usize, queries: &[Query]) -> Result<usize> {
        let sizes = self.sizes;
        self.make_room(crew, wave, queries)?;

        let panels = wave.queries.chunks_mut(sizes.query_floats());
        let rounded = wave.rounded_queries.chunks_mut(sizes.rounded_floats()).zip(&mut wave.error_factors);
        let tasks = queries.iter().zip(first..).zip(panels.zip(rounded));
        let tasks = tasks.filter(|((query, _), _)| sizes.scored(query) > 0);
        crew.run(tasks, |worker, ((_, token), (panels, (rounded, error_factor)))| {
            self.load_query(worker, token, panels);
            if let Some(screen) = self.screen {
                *error_factor = screen.round_query(rounded, panels, sizes.panels.heads, sizes.depth);
            }
        });

        let pairs_per_task = sizes.total_scored(queries) / (crew.workers.len() * TASKS_PER_THREAD);
        crew.run(self.tasks(queries, wave, pairs_per_task), |worker, task| self.score(worker, task));

        let mut rest = &mut wave.partials[..];
        let scores = queries.iter().map(|query| rest.split_off_mut(..sizes.scored(query)).expect("sized"));
        let tasks = scores.zip(wave.results.chunks_mut(sizes.result_bytes())).enumerate();
        let rescored = AtomicUsize::new(0);
        crew.run(tasks, |worker, (i, (scores, result))| {
            if self.screen.is_some() {
                let panels = &wave.queries[i * sizes.query_floats()..][..sizes.query_floats()];
                let key_norm = f32::from_bits(wave.key_norms[i].load(Ordering::Relaxed));
                let count =
                    self.rescore(worker, queries[i].row, panels, wave.error_factors[i] * key_norm, scores);
                rescored.fetch_add(count, Ordering::Relaxed);
            }
            self.pick(worker, &queries[i], scores, result);
        });
        Ok(rescored.into_inner())
    }

    /// With room for screening in any case, as a growing context may start it at any step.
    fn make_room(&self, crew: &mut Crew<'_>, wave: &mut Wave, queries: &[Query]) -> Result<()> {
        let sizes = self.sizes;
        wave.queries.grow(queries.len() * sizes.query_floats())?;
        wave.rounded_queries.grow(queries.len() * sizes.rounded_floats())?;
        wave.partials.grow(sizes.total_scored(queries))?;
        grow(&mut wave.results, queries.len() * sizes.result_bytes())?;
        grow(&mut wave.error_factors, queries.len())?;
        wave.key_norms.clear();
        wave.key_norms.resize_with(queries.len(), AtomicU32::default);
        for worker in crew.workers.iter_mut() {
            worker.reader.prepare(sizes.depth)?;
            worker.transit.values.grow(sizes.panels.full * sizes.depth)?;
            worker.query.grow(sizes.panels.heads)?;
            worker.best.prepare(sizes.topk)?;
            worker.positions.clear();
            worker.positions.reserve(rescore::RUN);
            worker.locations.clear();
            worker.locations.reserve(rescore::RUN);
        }
        Ok(())
    }

    /// Writes the positions of a query's best keys, then their scores.
    fn pick(&self, worker: &mut Worker, query: &Query, scores: &[f32], result: &mut [u8]) {
        let (positions, best_scores) = result.as_chunks_mut().0.split_at_mut(self.sizes.topk);
        positions.fill((-1i32).to_ne_bytes());
        if scores.len() < query.visible {
            positions.iter_mut().zip(0..query.visible as u32).for_each(|(entry, x)| *entry = x.to_ne_bytes());
            return;
        }
        best_scores.fill(f32::NEG_INFINITY.to_ne_bytes());
        let best = worker.best.of(scores, self.sizes.topk);
        for ((position, score), best) in positions.iter_mut().zip(best_scores).zip(best) {
            *position = best.position().to_ne_bytes();
            *score = best.score().to_ne_bytes();
        }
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

    /// The floats of each query in a task's panels.
    fn task_query_floats(&self) -> usize {
        if self.screen.is_some() { self.sizes.rounded_floats() } else { self.sizes.query_floats() }
    }

    /// Cuts the wave into tasks of about `pairs` query-key pairs.
    fn tasks<'a>(
        &self,
        queries: &'a [Query],
        wave: &'a mut Wave,
        pairs: usize,
    ) -> impl Iterator<Item = Task<'a>> + Send {
        let sizes = self.sizes;
        let query_floats = self.task_query_floats();
        let (mut panels, group_size) = match self.screen {
            Some(_) => (&wave.rounded_queries[..], GROUP),
            None => (&wave.queries[..], GROUP / 2),
        };
        let mut key_norms = &wave.key_norms[..];
        let mut scores = &mut wave.partials[..];
        let groups = queries.chunk_by(|a, b| a.row == b.row).flat_map(move |row| row.chunks(group_size));
        groups.flat_map(move |group| {
            let panels = panels.split_off(..group.len() * query_floats).expect("sized");
            let key_norms = key_norms.split_off(..group.len()).expect("sized");
            let mut left: [_; GROUP] = std::array::from_fn(|i| {
                scores.split_off_mut(..group.get(i).map_or(0, |query| sizes.scored(query))).expect("sized")
            });
            let longest = left.iter().map(|scores| scores.len()).max().unwrap_or(0);
            // The first block of a task is not prefetched, so it has several.
            let keys = (pairs / group.len() / BLOCK).clamp(4, 64) * BLOCK;
            (0..longest).step_by(keys).map(move |start| {
                let scores =
                    left.each_mut().map(|left| left.split_off_mut(..keys.min(left.len())).expect("cut"));
                Task { row: group[0].row, start, panels, key_norms, scores }
            })
        })
    }

    fn score(&self, worker: &mut Worker, mut task: Task<'_>) {
        let keys = task.scores.iter().map(|scores| scores.len()).max().unwrap_or(0);
        worker.locations.clear();
        self.table.extend(&mut worker.locations, task.row, task.start..task.start + keys);
        let heads = self.sizes.panels.heads;
        let mut largest_norm = 0.0f32;
        worker.reader.run(self.math, &self.source, &worker.locations, |pass, _| {
            let key_norm = self.screen.map_or(0.0, |screen| screen.round_keys(pass.block));
            largest_norm = largest_norm.max(key_norm);
            for (left, query) in task.scores.iter_mut().zip(task.panels.chunks(self.task_query_floats())) {
                let scores = left.split_off_mut(..BLOCK.min(left.len())).expect("cut");
                match self.screen {
                    Some(screen) => screen.estimate(pass, query, heads, key_norm, scores),
                    None => self.math.score(pass, query, heads, scores),
                }
            }
        });
        for key_norm in task.key_norms {
            key_norm.fetch_max(largest_norm.to_bits(), Ordering::Relaxed);
        }
    }
}
