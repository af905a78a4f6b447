//! Sparse attention. Each block of a query's keys gets a softmax of its own, and these are folded in order.
//!
//! With many queries a thread takes a whole one and folds as it goes. With few, threads share each query's
//! blocks, and the folding follows. Both do the same arithmetic, so the output has the same bits.

use std::ops::Range;

use super::Cpu;
use super::keys::{BLOCK, Location, Source, Table};
use super::math::{Math, STATE_EXTRA_ROWS, state_rows};
use super::panels::{Panels, row, transpose, widen};
use super::scratch::{Transit, Wave, Worker};
use super::threads::Crew;
use crate::backend::host::{Query, grow, settle_head};
use crate::backend::{Attend, MainKeys};
use crate::error::Result;
use crate::memory::{DType, HostBytes, View};

/// The queries in a wave, for each thread.
const WAVE_QUERIES: usize = 32;
/// The bytes that a wave's results may take, unless one query for each thread needs more.
const WAVE_BYTES: usize = 16 << 20;
/// The floats that the blocks' partial results may take. Past that, queries are not shared between threads.
const PARTIAL_FLOATS: usize = 16 << 20;

/// What one call's tasks read.
struct Attention<'a> {
    math: &'a dyn Math,
    q_nope: HostBytes<'a>,
    q_rope: Option<HostBytes<'a>>,
    indices: HostBytes<'a>,
    source: Source<'a>,
    table: Table<'a>,
    scale: f32,
    sizes: Sizes,
}

#[derive(Clone, Copy)]
struct Sizes {
    panels: Panels,
    dtype: DType,
    /// The values in a latent row, and in a whole key.
    width: usize,
    depth: usize,
}

impl Sizes {
    fn query_floats(self) -> usize {
        self.panels.padded * self.depth
    }

    fn state_floats(self) -> usize {
        self.panels.padded * state_rows(self.width)
    }

    /// A head's output, then its log-sum-exp.
    fn head_bytes(self) -> usize {
        self.width * self.dtype.size() + size_of::<f32>()
    }

    fn result_bytes(self) -> usize {
        self.panels.heads * self.head_bytes()
    }
}

impl Cpu {
    pub(super) fn attend_in_waves(&mut self, op: &Attend<'_>, queries: &[Query]) -> Result<()> {
        let math = &*self.math;
        let scale = op.scale;
        let dtype = op.q_nope.dtype();
        let [_, groups, heads, width] = std::array::from_fn(|axis| op.q_nope.dim(axis));
        let panels = Panels::new(groups * heads, math.lanes());
        let sizes = Sizes { panels, dtype, width, depth: width + op.rope_dim() };
        let (main, rope, packed) = match op.cache {
            MainKeys::Plain { latent, rope } => (latent, rope.unwrap_or(latent), false),
            MainKeys::Packed(rows) => (rows, rows, true),
        };
        let table = op.rows.block_table.insert_axis(2);
        let views = [op.q_nope, op.q_rope.unwrap_or(op.q_nope), op.indices, main, rope, table];
        let threads = self.threads.workers.len();
        let wave = (WAVE_BYTES / sizes.result_bytes() / threads).clamp(1, WAVE_QUERIES) * threads;
        for (queries, first) in queries.chunks(wave).zip((0..).step_by(wave)) {
            let keys: usize = queries.iter().map(|query| query.visible.min(op.indices.dim(1))).sum();
            let mut crew = self.threads.crew(keys.saturating_mul(2 * sizes.query_floats()))?;
            View::read(views, |[q_nope, q_rope, indices, rows, rope, pages]| {
                let has_rope = sizes.depth > width;
                let source = match packed {
                    true => Source::Packed { rows, width, rope_type: dtype },
                    false => Source::Plain(rows, has_rope.then_some(rope)),
                };
                let q_rope = has_rope.then_some(q_rope);
                let table = Table { pages, block_size: rows.dim(1) };
                let attention = Attention { math, q_nope, q_rope, indices, source, table, scale, sizes };
                attention.run(&mut crew, &mut self.wave, first, queries)
            })?;
            let results = self.wave.results.chunks(sizes.head_bytes()).take(queries.len() * panels.heads);
            let lse = op.lse.map(|lse| lse.insert_axis(3));
            for (i, result) in results.enumerate() {
                let index = [first + i / panels.heads, i / heads % groups, i % heads];
                let (out, log_sum) = result.split_at(width * dtype.size());
                op.out.store_row(&index, out);
                lse.inspect(|lse| lse.store_row(&index, log_sum));
            }
        }
        Ok(())
    }
}

impl Attention<'_> {
    fn run(&self, crew: &mut Crew<'_>, wave: &mut Wave, first: usize, queries: &[Query]) -> Result<()> {
        let sizes = self.sizes;
        let threads = crew.workers.len();
        grow(&mut wave.results, queries.len() * sizes.result_bytes())?;
        for worker in crew.workers.iter_mut() {
            worker.reader.prepare(sizes.depth)?;
            worker.transit.values.grow(sizes.panels.full * sizes.depth)?;
            worker.query.grow(sizes.query_floats())?;
            worker.state.grow(sizes.state_floats())?;
        }
        let most_blocks = queries.len() * self.indices.dim(1).div_ceil(BLOCK);
        let few = threads > 1 && queries.len() < 2 * threads;
        if few && most_blocks.saturating_mul(sizes.state_floats()) <= PARTIAL_FLOATS {
            return self.share_queries(crew, wave, first, queries);
        }
        let tasks = queries.iter().zip(first..).zip(wave.results.chunks_mut(sizes.result_bytes()));
        crew.run(tasks, |worker, ((query, token), result)| self.whole_query(worker, token, query, result));
        Ok(())
    }

    fn whole_query(&self, worker: &mut Worker, token: usize, query: &Query, result: &mut [u8]) {
        let (Worker { reader, transit, locations, query: panels, state, .. }, sizes) = (worker, self.sizes);
        self.locate(transit, token, query, locations);
        if locations.is_empty() {
            return self.finish_empty(result);
        }
        let panels = &mut panels[..sizes.query_floats()];
        let state = &mut state[..sizes.state_floats()];
        for (heads, panel) in sizes.panels.split(panels, sizes.depth) {
            self.load_panel(transit, token, heads, panel);
        }
        reader.run(self.math, &self.source, locations, |pass, block| {
            self.math.attend(pass, panels, sizes.width, state, block == 0)
        });
        let results = result.chunks_mut(sizes.panels.full * sizes.head_bytes());
        for ((_, state), result) in sizes.panels.split(state, state_rows(sizes.width)).zip(results) {
            self.finish(transit, state, result);
        }
    }

    fn share_queries(
        &self,
        crew: &mut Crew<'_>,
        wave: &mut Wave,
        first: usize,
        queries: &[Query],
    ) -> Result<()> {
        let sizes = self.sizes;
        let state_floats = self.sizes.state_floats();
        let locations = grow(&mut wave.locations, queries.len())?;
        for ((query, token), locations) in queries.iter().zip(first..).zip(locations.iter_mut()) {
            self.locate(&mut crew.workers[0].transit, token, query, locations);
        }
        let partial_floats = |locations: &Vec<Location>| locations.len().div_ceil(BLOCK) * state_floats;
        let total: usize = locations.iter().map(partial_floats).sum();
        wave.queries.grow(queries.len() * sizes.query_floats())?;
        wave.partials.grow(total)?;

        let tasks = (first..first + queries.len()).zip(wave.queries.chunks_mut(sizes.query_floats()));
        let tasks =
            tasks.flat_map(|(token, query)| sizes.panels.split(query, sizes.depth).map(move |p| (token, p)));
        crew.run(tasks, |worker, (token, (heads, panel))| {
            self.load_panel(&mut worker.transit, token, heads, panel)
        });

        let blocks = (total / state_floats).div_ceil(4 * crew.workers.len()).max(1);
        let mut rest = &mut wave.partials[..];
        let tasks =
            locations.iter().zip(wave.queries.chunks(sizes.query_floats())).flat_map(|(locations, query)| {
                let parts = rest.split_off_mut(..partial_floats(locations)).expect("sized");
                locations
                    .chunks(blocks * BLOCK)
                    .zip(parts.chunks_mut(blocks * state_floats))
                    .map(move |run| (query, run))
            });
        crew.run(tasks, |worker, (query, (locations, parts))| {
            worker.reader.run(self.math, &self.source, locations, |pass, block| {
                let part = &mut parts[block * state_floats..][..state_floats];
                self.math.attend(pass, query, sizes.width, part, true);
            });
        });

        let mut rest = &wave.partials[..];
        let tasks = locations.iter().zip(wave.results.chunks_mut(sizes.result_bytes())).flat_map(
            |(locations, result)| {
                let parts = rest.split_off(..partial_floats(locations)).expect("sized");
                let results = result.chunks_mut(sizes.panels.full * sizes.head_bytes());
                sizes.panels.iter().zip(results).map(move |panel| (parts, panel))
            },
        );
        crew.run(tasks, |worker, (parts, (heads, result))| self.fold(worker, parts, heads, result));
        Ok(())
    }

    /// The locations of the selected keys that the query sees.
    fn locate(&self, transit: &mut Transit, token: usize, query: &Query, locations: &mut Vec<Location>) {
        let indices = row(&self.indices, &[token], &mut transit.bytes).as_chunks().0;
        // Read as unsigned, a negative index is past every length.
        let visible =
            indices.iter().map(|&x| u32::from_ne_bytes(x)).filter(|&x| (x as usize) < query.visible);
        locations.clear();
        locations.extend(visible.map(|x| self.table.location(query.row, x)));
    }

    fn load_panel(&self, transit: &mut Transit, token: usize, heads: Range<usize>, panel: &mut [f32]) {
        let (Sizes { width, depth, .. }, per_group) = (self.sizes, self.q_nope.dim(2));
        let (real, padding) = transit.values[..panel.len()].split_at_mut(heads.len() * depth);
        padding.fill(0.0);
        for (head, values) in heads.zip(real.chunks_mut(depth)) {
            let index = [token, head / per_group, head % per_group];
            widen(values, &self.q_nope, &index, &mut transit.bytes);
            if let Some(q_rope) = &self.q_rope {
                widen(&mut values[width..], q_rope, &index, &mut transit.bytes);
            }
            values.iter_mut().for_each(|value| *value *= self.scale);
        }
        transpose(panel, &transit.values[..panel.len()], depth);
    }

    /// Folds one panel of each block's state, and finishes it.
    fn fold(&self, worker: &mut Worker, parts: &[f32], heads: Range<usize>, result: &mut [u8]) {
        let rows = state_rows(self.sizes.width);
        let state = &mut worker.state[..self.sizes.panels.width(&heads) * rows];
        let panel = heads.start * rows..heads.start * rows + state.len();
        let mut parts = parts.chunks(self.sizes.state_floats()).map(|part| &part[panel.clone()]);
        let Some(first) = parts.next() else { return self.finish_empty(result) };
        state.copy_from_slice(first);
        parts.for_each(|part| self.math.fold(state, part, self.sizes.width));
        self.finish(&mut worker.transit, state, result);
    }

    /// Turns one panel's state into its heads' results.
    fn finish(&self, transit: &mut Transit, state: &[f32], results: &mut [u8]) {
        let Sizes { dtype, width, .. } = self.sizes;
        let lanes = state.len() / state_rows(width);
        transpose(&mut transit.values, &state[STATE_EXTRA_ROWS * lanes..][..width * lanes], lanes);
        let heads = transit.values.chunks_mut(width).zip(results.chunks_mut(self.sizes.head_bytes()));
        for (lane, (values, result)) in heads.enumerate() {
            let (out, lse) = result.split_at_mut(width * dtype.size());
            let peak = state[lane];
            let total = state[lanes + lane];
            // The largest weight is 1, unless all are 0.
            let factor = total.max(1.0).recip();
            values.iter_mut().for_each(|value| *value *= factor);
            lse.copy_from_slice(&settle_head(values, peak + total.ln()).to_ne_bytes());
            dtype.encode(values, out);
        }
    }

    fn finish_empty(&self, results: &mut [u8]) {
        for result in results.chunks_mut(self.sizes.head_bytes()) {
            let (out, lse) = result.split_last_chunk_mut().expect("ends in a log-sum-exp");
            out.fill(0);
            *lse = f32::NEG_INFINITY.to_ne_bytes();
        }
    }
}
