//! Fetches keys from a paged cache into a small f32 block.

use std::ops::Range;

use super::floats::Floats;
use super::simd::{Simd, load};
use crate::config::{PackedRow, QUANT_GROUP};
use crate::error::Result;
use crate::memory::{DType, HostBytes};

/// The keys in a block. At real widths it stays in a 512 KB L2 cache beside the next one's rows.
pub const BLOCK: usize = 72;
/// The columns in a slab: few enough that a panel's share of them stays in a 32 KB L1 cache, a multiple of
/// every tile height and vector length, and an odd number of cache lines, so that rows spread over its sets.
pub const SLAB: usize = 144;

/// A key's page, and its row there.
pub type Location = [usize; 2];

/// A block table with a last axis of size 1, which makes each entry a dense row whatever the strides.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub pages: HostBytes<'a>,
    pub block_size: usize,
}

impl Table<'_> {
    #[inline]
    pub fn location(&self, row: usize, position: u32) -> Location {
        // 32-bit division is several times faster, and a page past that size holds every position.
        let column = (position / u32::try_from(self.block_size).unwrap_or(u32::MAX)) as usize;
        let page: i32 = load(self.pages.dense_row(&[row, column]).expect("one element"));
        [page as usize, position as usize - column * self.block_size]
    }

    /// Appends the locations of consecutive positions.
    pub fn extend(&self, locations: &mut Vec<Location>, row: usize, mut positions: Range<usize>) {
        while !positions.is_empty() {
            let [page, first] = self.location(row, positions.start as u32);
            let run = positions.len().min(self.block_size - first);
            locations.extend((first..first + run).map(|offset| [page, offset]));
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
    /// [`PackedRow`]s of `width` latent values, with the rope part in `rope_type`.
    Packed { rows: HostBytes<'a>, width: usize, rope_type: DType },
}

/// Up to [`BLOCK`] keys as `[slab][key][column]`. The rest is stale, and only reaches results that nobody reads.
#[derive(Default)]
pub struct Block {
    values: Floats,
    pub count: usize,
    /// The values in a key.
    pub depth: usize,
    spare: [Vec<u8>; 2],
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

    /// Each key's values, if they lie in one slab.
    #[inline(always)]
    pub fn narrow_keys(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let depth = self.depth;
        self.values[..self.count * SLAB]
            .as_chunks_mut::<SLAB>()
            .0
            .iter_mut()
            .map(move |key| &mut key[..depth])
    }

    pub fn fill<S: Simd>(&mut self, simd: S, source: &Source<'_>, locations: &[Location]) {
        self.count = locations.len();
        let mut rows = [&[][..]; BLOCK];
        let mut scales = [1.0; BLOCK];
        let (rows, [spare, other_spare]) = (&mut rows[..locations.len()], &mut self.spare);
        let mut block = Filling { simd, values: &mut self.values };
        match source {
            Source::Plain(left, right) => {
                find_rows(rows, left, locations, spare);
                block.put(0..left.dim(2), rows, 0, left.dtype(), &scales);
                if let Some(right) = right {
                    find_rows(rows, right, locations, other_spare);
                    block.put(left.dim(2)..self.depth, rows, 0, right.dtype(), &scales);
                }
            }
            Source::Scaled { values, scales: plane } => {
                find_rows(rows, plane, locations, other_spare);
                scales
                    .iter_mut()
                    .zip(&*rows)
                    .for_each(|(scale, row)| *scale = load::<half::f16>(row).to_f32());
                find_rows(rows, values, locations, spare);
                block.put(0..self.depth, rows, 0, DType::I8, &scales);
            }
            &Source::Packed { rows: ref plane, width, rope_type } => {
                find_rows(rows, plane, locations, spare);
                let parts = PackedRow::new(width, self.depth - width, rope_type);
                block.put(width..self.depth, rows, parts.rope.start, rope_type, &scales);
                for (group, start) in (0..width).step_by(QUANT_GROUP).enumerate() {
                    let at = parts.scales.start + group * size_of::<f32>();
                    scales.iter_mut().zip(&*rows).for_each(|(scale, row)| *scale = load(&row[at..]));
                    block.put(
                        start..width.min(start + QUANT_GROUP),
                        rows,
                        parts.latent.start + start,
                        DType::I8,
                        &scales,
                    );
                }
            }
        }
    }
}

#[inline(always)]
fn offset(key: usize, column: usize) -> usize {
    (column / SLAB * BLOCK + key) * SLAB + column % SLAB
}

/// The rows of `plane` at `locations`, unless their elements lie apart.
#[inline(always)]
pub fn dense_rows<'a>(
    plane: &HostBytes<'a>,
    locations: &[Location],
) -> Option<impl Iterator<Item = &'a [u8]>> {
    let len = plane.dense_row(locations.first()?)?.len();
    let (bytes, [page_stride, row_stride, ..]) = plane.raw();
    Some(locations.iter().map(move |[page, row]| &bytes[page * page_stride + row * row_stride..][..len]))
}

/// Points `rows` at the rows of `plane`, or at copies in `spare` if they are not dense.
fn find_rows<'a>(
    rows: &mut [&'a [u8]],
    plane: &HostBytes<'a>,
    locations: &[Location],
    spare: &'a mut Vec<u8>,
) {
    if let Some(found) = dense_rows(plane, locations) {
        return rows.iter_mut().zip(found).for_each(|(row, found)| *row = found);
    }
    let len = plane.dim(2) * plane.dtype().size();
    spare.resize(locations.len() * len, 0);
    for ((row, location), copy) in rows.iter_mut().zip(locations).zip(spare.chunks_mut(len)) {
        plane.load_row(location, copy);
        *row = copy;
    }
}

struct Filling<'a, S> {
    simd: S,
    values: &'a mut [f32],
}

impl<S: Simd> Filling<'_, S> {
    /// Widens each row, from byte `start` on, into `columns` of its key. `scales` apply to int8 values.
    fn put(
        &mut self,
        mut columns: Range<usize>,
        rows: &[&[u8]],
        mut start: usize,
        dtype: DType,
        scales: &[f32],
    ) {
        let simd = self.simd;
        while !columns.is_empty() {
            let len = columns.len().min(SLAB - columns.start % SLAB);
            let whole = len - len % S::LANES;
            let slab = &mut self.values[offset(0, columns.start)..];
            macro_rules! widen {
                ($size:literal, |$bytes:ident, $scale:pat_param| $vector:expr) => {
                    simd.vectorize(
                        #[inline(always)]
                        || {
                            for ((key, row), &$scale) in slab.chunks_mut(SLAB).zip(rows).zip(scales) {
                                let vectors = row[start..][..whole * $size].chunks_exact(S::LANES * $size);
                                for (lanes, $bytes) in key[..whole].chunks_exact_mut(S::LANES).zip(vectors) {
                                    lanes.copy_from_slice(bytemuck::cast_slice(&[$vector]));
                                }
                            }
                        },
                    )
                };
            }
            match dtype {
                DType::Bf16 => widen!(2, |bytes, _| simd.widen_bf16(bytes)),
                DType::F16 => widen!(2, |bytes, _| simd.widen_f16(bytes)),
                DType::I8 => widen!(1, |bytes, scale| simd.mul(simd.widen_i8(bytes), simd.splat(scale))),
                _ => widen!(4, |bytes, _| load::<S::V>(bytes)),
            }
            if whole < len {
                for ((key, row), scale) in slab.chunks_mut(SLAB).zip(rows).zip(scales) {
                    dtype.decode(&row[start + whole * dtype.size()..], &mut key[whole..len]);
                    key[whole..len].iter_mut().for_each(|value| *value *= scale);
                }
            }
            columns.start += len;
            start += len * dtype.size();
        }
    }
}
