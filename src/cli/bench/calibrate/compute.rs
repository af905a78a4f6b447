//! Times attention, the indexer and copies on one backend, at growing sizes.

use super::samples::{Operation, Role, Sample, least_us};
use crate::backend::{Attend, Backend, Coverage, IndexKeys, MainKeys, Rows, Select};
use crate::config::MAX_CALL_HEADS;
use crate::config::packed_row_bytes;
use crate::error::Result;
use crate::memory::{Buffer, DType, Tensor};
use crate::plan::{CacheFormat, LayerConfig};

pub(super) const MOST_TOKENS: usize = 256;
pub(super) const MOST_KEYS: usize = 1 << 17;

/// These lie on both sides of multiples of 20 and 24, so that the steps in time show the count of cores.
const ATTENTION_TOKENS: &[usize] = &[1, 2, 3, 4, 8, 16, 20, 21, 24, 25, 32, 41, 48, 49, 96, MOST_TOKENS];
const CHECKED_ATTENTION_TOKENS: &[usize] = &[1, 5, 12, 22, 36, 72, 160];

/// Queries, and the keys that they see beyond the top-k. With fewer queries, reading would outlast scoring.
const INDEXER_SIZES: &[(usize, usize)] = &[
    (8, 256),
    (8, 2 << 10),
    (8, 6 << 10),
    (16, 6 << 10),
    (24, 10 << 10),
    (32, 14 << 10),
    (64, 14 << 10),
    (96, 30 << 10),
    (128, 46 << 10),
    (MOST_TOKENS, 62 << 10),
];

/// Rows of 1 KiB.
const COPIED_ROWS: &[usize] = &[1, 4, 16, 256, 2 << 10, 8 << 10, 32 << 10, 48 << 10, 64 << 10];

/// Sizes stop growing after a call this slow, once there are enough of them. That keeps a CPU's run short.
const SLOW_CALL_US: f64 = 30e3;
const LEAST_SIZES: usize = 4;
/// Calls are queued together until they take about this long, which hides the cost of the wait.
const ROUND_US: f64 = 2e3;
const MOST_CALLS: usize = 64;

pub(super) struct Bench<'a> {
    pub backend: &'a mut dyn Backend,
    pub config: &'a LayerConfig,
    pub rounds: usize,
}

impl Bench<'_> {
    pub fn measure(&mut self) -> Result<Vec<Sample>> {
        Ok([self.copies()?, self.indexer()?, self.attention()?].concat())
    }

    fn copies(&mut self) -> Result<Vec<Sample>> {
        let dtype = self.config.dtype;
        let width = 1024 / dtype.size();
        let most_values = COPIED_ROWS[COPIED_ROWS.len() - 1] * width;
        let source = self.noise(most_values)?;
        let target = self.backend.allocate(source.len())?;
        growing(COPIED_ROWS, Role::of_step, |rows| {
            let source = source.view(dtype, &[rows, width])?;
            let target = target.view(dtype, &[rows, width])?;
            let time = self.time(&mut |backend| backend.copy(target, source))?;
            Ok((Operation::Copy { bytes: source.byte_len() }, time))
        })
    }

    fn indexer(&mut self) -> Result<Vec<Sample>> {
        let LayerConfig { shape, dtype, topology, .. } = *self.config;
        let pages = (shape.topk + INDEXER_SIZES[INDEXER_SIZES.len() - 1].1).div_ceil(topology.block_size());
        let slots = pages * topology.block_size();
        let paged = |width| [pages, topology.block_size(), width];
        let key_values = self.noise(slots * shape.index_dim)?;
        let query_values = self.noise(MOST_TOKENS * shape.index_heads * shape.index_dim)?;
        let indices = self.backend.allocate(MOST_TOKENS * shape.topk * DType::I32.size())?;

        let int8_keys;
        let scales;
        let cache = if self.config.index_cache == CacheFormat::Int8 {
            int8_keys = self.backend.allocate(slots * shape.index_dim)?;
            scales = self.backend.allocate(slots * DType::F16.size())?;
            self.backend.quantize_keys(
                int8_keys.view(DType::I8, &[slots, shape.index_dim])?,
                scales.view(DType::F16, &[slots, 1])?,
                key_values.view(dtype, &[slots, shape.index_dim])?,
            )?;
            let scales = Some(scales.view(DType::F16, &paged(1))?);
            IndexKeys { keys: int8_keys.view(DType::I8, &paged(shape.index_dim))?, scales }
        } else {
            IndexKeys { keys: key_values.view(dtype, &paged(shape.index_dim))?, scales: None }
        };

        growing(INDEXER_SIZES, Role::of_step, |(tokens, more_keys)| {
            let keys = shape.topk + more_keys;
            let pairs = (keys - tokens + 1..=keys).sum::<usize>() as u64;
            let request = self.request(tokens, keys)?;
            let op = Select {
                q: query_values.view(dtype, &[tokens, shape.index_heads, shape.index_dim])?,
                weights: query_values.view(dtype, &[tokens, shape.index_heads])?,
                cache,
                rows: request.rows()?,
                visible: None,
                indices: indices.view(DType::I32, &[tokens, shape.topk])?,
                scores: None,
                planned_pairs: pairs,
            };
            Ok((Operation::Select { pairs, keys }, self.time(&mut |backend| backend.select(&op))?))
        })
    }

    fn attention(&mut self) -> Result<Vec<Sample>> {
        let LayerConfig { shape, dtype, topology, .. } = *self.config;
        let most_heads = shape.heads.min(MAX_CALL_HEADS);
        // Every query sees this history, of which it selects an eighth at most.
        let history = 8 * shape.topk;
        let pages = (history + MOST_TOKENS).div_ceil(topology.block_size());
        let keys = pages * topology.block_size();
        let paged = |width| [pages, topology.block_size(), width];
        let most_rows = keys.max(MOST_TOKENS * most_heads);
        let latent = self.noise(most_rows * shape.latent_dim)?;
        let rope = (shape.rope_dim > 0).then(|| self.noise(most_rows * shape.rope_dim)).transpose()?;
        let rope_view = |axes: &[usize]| rope.as_ref().map(|rope| rope.view(dtype, axes)).transpose();
        let out = self.backend.allocate(MOST_TOKENS * most_heads * shape.latent_dim * dtype.size())?;

        let packed;
        let cache = if self.config.kv_cache == CacheFormat::Int8 {
            let row_bytes = packed_row_bytes(shape.latent_dim, shape.rope_dim, dtype);
            packed = self.backend.allocate(keys * row_bytes)?;
            self.backend.pack_int8(
                packed.view(DType::I8, &[keys, row_bytes])?,
                latent.view(dtype, &[keys, shape.latent_dim])?,
                rope.as_ref().unwrap_or(&latent).view(dtype, &[keys, shape.rope_dim])?,
            )?;
            MainKeys::Packed(packed.view(DType::I8, &paged(row_bytes))?)
        } else {
            let rope = rope_view(&paged(shape.rope_dim))?;
            MainKeys::Plain { latent: latent.view(dtype, &paged(shape.latent_dim))?, rope }
        };

        // The parts into which each series divides the model's heads and its top-k.
        let series = [
            (16, 1, Role::Fit),
            (1, 1, Role::Fit),
            (4, 4, Role::Fit),
            (2, 2, Role::Check),
            (8, 1, Role::Check),
        ];
        let mut samples = Vec::new();
        for (head_parts, slot_parts, role) in series {
            let heads = most_heads.div_ceil(head_parts);
            let slots = shape.topk.div_ceil(slot_parts);
            let indices = self.list(&scattered_indices(slots, history))?;
            let sizes = if role == Role::Fit { ATTENTION_TOKENS } else { CHECKED_ATTENTION_TOKENS };
            let measure = |tokens| {
                let request = self.request(tokens, keys)?;
                let op = Attend {
                    q_nope: latent.view(dtype, &[tokens, 1, heads, shape.latent_dim])?,
                    q_rope: rope_view(&[tokens, 1, heads, shape.rope_dim])?,
                    cache,
                    indices: indices.view(DType::I32, &[tokens, slots])?,
                    rows: request.rows()?,
                    causal: true,
                    scale: shape.scale,
                    out: out.view(dtype, &[tokens, 1, heads, shape.latent_dim])?,
                    lse: None,
                };
                Ok((
                    Operation::Attend { tokens, heads, slots },
                    self.time(&mut |backend| backend.attend(&op))?,
                ))
            };
            samples.extend(growing(sizes, |_| role, measure)?);
        }
        Ok(samples)
    }

    fn time(&mut self, call: &mut dyn FnMut(&mut dyn Backend) -> Result<()>) -> Result<f64> {
        // The first call of a size may compile, allocate or touch new pages.
        let first_us = least_us(self.backend, 1, 1, call)?;
        let warm_us = if first_us < SLOW_CALL_US { least_us(self.backend, 1, 1, call)? } else { first_us };
        let calls = ((ROUND_US / warm_us) as usize).clamp(1, MOST_CALLS);
        least_us(self.backend, self.rounds, calls, call)
    }

    /// Random activations. They repeat after a prime count, so that rows still differ and scores do not tie.
    fn noise(&mut self, count: usize) -> Result<Buffer> {
        const PERIOD: usize = 131_071;
        let dtype = self.config.dtype;
        let mut random = fastrand::Rng::with_seed(count as u64);
        let values: Vec<_> = (0..PERIOD).map(|_| random.f32() * 2.0 - 1.0).collect();
        let period = Tensor::from_f32(dtype, &[PERIOD], &values)?;
        let mut all = Tensor::zeros(dtype, &[count])?;
        for piece in all.bytes_mut().chunks_mut(period.bytes().len()) {
            piece.copy_from_slice(&period.bytes()[..piece.len()]);
        }
        self.upload(all.bytes())
    }

    fn list(&mut self, entries: &[i32]) -> Result<Buffer> {
        self.upload(bytemuck::cast_slice(entries))
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = self.backend.allocate(bytes.len())?;
        self.backend.upload(buffer.bytes(), bytes)?;
        Ok(buffer)
    }

    fn request(&mut self, tokens: usize, keys: usize) -> Result<RequestLists> {
        let pages = keys.div_ceil(self.config.topology.block_size());
        let lists = RequestLists {
            pages,
            block_table: self.list(&Vec::from_iter(0..pages as i32))?,
            query_end: self.list(&[tokens as i32])?,
            length: self.list(&[keys as i32])?,
        };
        self.backend.begin_step();
        Ok(lists)
    }
}

/// The lists of one request, whose pages are the first of the cache.
struct RequestLists {
    pages: usize,
    block_table: Buffer,
    query_end: Buffer,
    length: Buffer,
}

impl RequestLists {
    fn rows(&self) -> Result<Rows<'_>> {
        Ok(Rows {
            block_table: self.block_table.view(DType::I32, &[1, self.pages])?,
            cum_query_lens: self.query_end.view(DType::I32, &[1])?,
            seq_lens: self.length.view(DType::I32, &[1])?,
            coverage: Coverage::SeeKeys,
        })
    }
}

/// For each token, one random position in each of `slots` equal stretches of the history.
fn scattered_indices(slots: usize, history: usize) -> Vec<i32> {
    let mut random = fastrand::Rng::with_seed(7);
    let stretch = history / slots;
    let position = |entry| (entry % slots * stretch + random.usize(0..stretch)) as i32;
    (0..MOST_TOKENS * slots).map(position).collect()
}

/// Measures each size in turn, until calls get slow.
fn growing<S: Copy>(
    sizes: &[S],
    role: impl Fn(usize) -> Role,
    mut measure: impl FnMut(S) -> Result<(Operation, f64)>,
) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    for (step, &size) in sizes.iter().enumerate() {
        let (operation, measured_us) = measure(size)?;
        samples.push(Sample { operation, role: role(step), measured_us });
        if measured_us > SLOW_CALL_US && samples.len() >= LEAST_SIZES {
            break;
        }
    }
    Ok(samples)
}
