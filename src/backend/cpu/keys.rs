//! Fetches keys from a paged cache into a small f32 block.

use std::ops::Range;

use super::scratch::Floats;
use super::simd::{Simd, load};
use crate::error::Result;
use crate::memory::{DType, HostBytes};
use crate::plan::QUANT_GROUP;

/// The keys in a block. A block of real keys takes about a quarter of a megabyte, so it stays in the L2 cache.
pub const BLOCK: usize = 72;
/// The columns in a slab: few enough that a panel's share of them stays in a 32 KB L1 cache, a multiple of
/// every tile height and vector length, and an odd number of cache lines, so that rows spread over its sets.
pub const SLAB: usize = 144;
const CACHE_LINE: usize = 64;

/// A key's page, and its row there.
pub type Slot = [usize; 2];

/// A block table with a last axis of size 1, which makes each entry a dense row whatever the strides.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub pages: HostBytes<'a>,
    pub block_size: usize,
}

impl Table<'_> {
    #[inline]
    pub fn slot(&self, row: usize, position: u32) -> Slot {
        // 32-bit division is several times faster, and a page past that size holds every position.
        let column = (position / u32::try_from(self.block_size).unwrap_or(u32::MAX)) as usize;
        let page: i32 = load(self.pages.dense_row(&[row, column]).expect("one element"));
        [page as usize, position as usize - column * self.block_size]
    }

    /// Appends the slots of consecutive positions.
    pub fn extend(&self, slots: &mut Vec<Slot>, row: usize, mut positions: Range<usize>) {
        while !positions.is_empty() {
            let [page, first] = self.slot(row, positions.start as u32);
            let run = positions.len().min(self.block_size - first);
            slots.extend((first..first + run).map(|offset| [page, offset]));
            positions.start += run;
        }
    }
}

/// The planes of a cache, and how their rows make a key.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// One plane, or two side by side.
    Plain(HostBytes<'a>, Option<HostBytes<'a>>),
    /// int8 values, with an f16 scale for each key.
    Scaled { values: HostBytes<'a>, scales: HostBytes<'a> },
    /// `width` int8 values, the rope part in `rope_type`, then an f32 scale for each group of values.
    Packed { rows: HostBytes<'a>, width: usize, rope_type: DType },
}

/// Up to [`BLOCK`] keys as `[slab][key][column]`. The rest is stale, and only reaches results that nobody reads.
#[derive(Default)]
pub struct Block {
    values: Floats,
    pub count: usize,
    /// The values in a key.
    pub depth: usize,
    spare: Vec<u8>,
}

impl Block {
    /// Makes room for keys of `depth` values.
    pub fn prepare(&mut self, depth: usize) -> Result<()> {
        self.depth = depth;
        // With a spare row, so that a step down any column may end past the last key.
        self.values.grow(depth.next_multiple_of(SLAB) * BLOCK + SLAB)
    }

    /// The values from `column` of `key` on. The next key's lie [`SLAB`] further.
    #[inline(always)]
    pub fn at(&self, key: usize, column: usize) -> &[f32] {
        &self.values[offset(key, column)..]
    }

    #[inline(always)]
    pub fn fill<S: Simd>(&mut self, simd: S, source: &Source<'_>, slots: &[Slot]) {
        self.count = slots.len();
        let (values, spare) = (&mut *self.values, &mut self.spare);
        for (key, slot) in slots.iter().enumerate() {
            match source {
                Source::Plain(left, right) => {
                    put(simd, values, [key, 0], row(left, slot, spare), left.dtype(), 1.0);
                    if let Some(right) = right {
                        put(simd, values, [key, left.dim(2)], row(right, slot, spare), right.dtype(), 1.0);
                    }
                }
                Source::Scaled { values: plane, scales } => {
                    let scale = load::<half::f16>(row(scales, slot, spare)).to_f32();
                    put(simd, values, [key, 0], row(plane, slot, spare), DType::I8, scale);
                }
                &Source::Packed { ref rows, width, rope_type } => {
                    let (latent, rest) = row(rows, slot, spare).split_at(width);
                    let (rope, scales) = rest.split_at((self.depth - width) * rope_type.size());
                    for (group, bytes) in latent.chunks(QUANT_GROUP).enumerate() {
                        let scale = load(&scales[group * size_of::<f32>()..]);
                        put(simd, values, [key, group * QUANT_GROUP], bytes, DType::I8, scale);
                    }
                    put(simd, values, [key, width], rope, rope_type, 1.0);
                }
            }
        }
    }
}

#[inline(always)]
fn offset(key: usize, column: usize) -> usize {
    (column / SLAB * BLOCK + key) * SLAB + column % SLAB
}

/// The last-axis row at `index`, copied to `spare` only if it is strided.
#[inline(always)]
pub fn row<'a>(plane: &HostBytes<'a>, index: &[usize], spare: &'a mut Vec<u8>) -> &'a [u8] {
    plane.dense_row(index).unwrap_or_else(|| {
        spare.resize(plane.dim(index.len()) * plane.dtype().size(), 0);
        plane.load_row(index, spare);
        spare
    })
}

/// Widens `bytes` into a key from `column` on. Only int8 values are scaled.
#[inline(always)]
fn put<S: Simd>(simd: S, block: &mut [f32], at: [usize; 2], mut bytes: &[u8], dtype: DType, scale: f32) {
    let [key, mut column] = at;
    macro_rules! widen {
        ($size:literal, |$vector:ident| $wide:expr) => {
            while !bytes.is_empty() {
                let len = (bytes.len() / $size).min(SLAB - column % SLAB);
                let (piece, rest) = bytes.split_at(len * $size);
                let target = &mut block[offset(key, column)..][..len];
                for (lanes, $vector) in
                    target.chunks_exact_mut(S::LANES).zip(piece.chunks_exact(S::LANES * $size))
                {
                    lanes.copy_from_slice(bytemuck::cast_slice(&[$wide]));
                }
                let whole = len - len % S::LANES;
                if whole < len {
                    widen_tail(&mut target[whole..], &piece[whole * $size..], dtype, scale);
                }
                (bytes, column) = (rest, column + len);
            }
        };
    }
    match dtype {
        DType::Bf16 => widen!(2, |vector| simd.widen_bf16(vector)),
        DType::F16 => widen!(2, |vector| simd.widen_f16(vector)),
        DType::I8 => widen!(1, |vector| simd.mul(simd.widen_i8(vector), simd.splat(scale))),
        _ => widen!(4, |vector| load::<S::V>(vector)),
    }
}

#[inline(never)]
fn widen_tail(target: &mut [f32], bytes: &[u8], dtype: DType, scale: f32) {
    dtype.decode(bytes, target);
    target.iter_mut().for_each(|value| *value *= scale);
}

/// The cache lines of the next block, which the arithmetic on this one asks for one by one.
///
/// Keys are scattered, so the hardware cannot foresee them, and a burst of requests would stall the core.
#[derive(Default)]
pub struct Upcoming(Vec<usize>);

impl Upcoming {
    #[inline(always)]
    pub fn lines<S: Simd>(&mut self, simd: S, source: &Source<'_>, slots: &[Slot]) -> Lines<'_> {
        let planes = match source {
            Source::Plain(left, right) => [Some(left), right.as_ref()],
            Source::Scaled { values: plane, .. } | Source::Packed { rows: plane, .. } => [Some(plane), None],
        };
        self.0.clear();
        for plane in planes.into_iter().flatten() {
            for bytes in slots.iter().filter_map(|slot| plane.dense_row(slot)) {
                let start = bytes.as_ptr().addr();
                simd.prefetch(start);
                let lines = start / CACHE_LINE..(start + bytes.len()).div_ceil(CACHE_LINE);
                self.0.extend(lines.map(|line| line * CACHE_LINE));
            }
        }
        Lines { addresses: &self.0, per_step: 0 }
    }
}

pub struct Lines<'a> {
    addresses: &'a [usize],
    /// In units of 2^-16.
    per_step: usize,
}

impl<'a> Lines<'a> {
    /// Spreads the lines that are left over this many steps of arithmetic.
    pub fn spread_over(&mut self, steps: usize) {
        self.per_step = (self.addresses.len() << 16).div_ceil(steps.max(1));
    }

    /// The lines that are due in the next `steps`, but at most `most`.
    #[inline(always)]
    pub fn due(&mut self, steps: usize, most: usize) -> &'a [usize] {
        let count = (steps * self.per_step).div_ceil(1 << 16).min(most).min(self.addresses.len());
        self.addresses.split_off(..count).unwrap_or_default()
    }
}
