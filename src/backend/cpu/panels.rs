//! How a query's heads are laid out for the arithmetic: in panels `[row][head]`, one after another.

use std::ops::Range;

use super::simd::transpose_tile;
use crate::memory::HostBytes;

#[derive(Clone, Copy)]
pub struct Panels {
    pub heads: usize,
    /// The heads with those that fill the last vector.
    pub padded: usize,
    /// The heads in every panel but the last.
    pub full: usize,
}

impl Panels {
    pub fn new(heads: usize, lanes: usize) -> Self {
        Self { heads, padded: heads.next_multiple_of(lanes), full: 2 * lanes }
    }

    /// The real heads of each panel.
    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.heads).step_by(self.full).map(move |first| first..self.heads.min(first + self.full))
    }

    /// The heads that the panel with these real ones has room for.
    pub fn width(self, heads: &Range<usize>) -> usize {
        self.full.min(self.padded - heads.start)
    }

    /// Cuts one query's buffer of `rows` floats a head into its panels.
    pub fn split(self, buffer: &mut [f32], rows: usize) -> impl Iterator<Item = (Range<usize>, &mut [f32])> {
        self.iter().zip(buffer.chunks_mut(self.full * rows))
    }
}

/// The last-axis row at `index`, copied to `spare` only if it is strided.
pub fn row<'a>(plane: &HostBytes<'a>, index: &[usize], spare: &'a mut Vec<u8>) -> &'a [u8] {
    plane.dense_row(index).unwrap_or_else(|| {
        spare.resize(plane.dim(index.len()) * plane.dtype().size(), 0);
        plane.load_row(index, spare);
        spare
    })
}

/// Widens the last-axis row at `index` into the start of `values`.
pub fn widen(values: &mut [f32], plane: &HostBytes<'_>, index: &[usize], spare: &mut Vec<u8>) {
    plane.dtype().decode(row(plane, index, spare), values);
}

/// Writes the transpose of `source`, whose rows have `columns` values, to `target`.
pub fn transpose(target: &mut [f32], source: &[f32], columns: usize) {
    let rows = source.len() / columns;
    // The short side is the inner loop, so that each cache line is used up at once.
    for outer in 0..rows.max(columns) / 4 {
        for inner in 0..rows.min(columns) / 4 {
            let (row, column) = if rows < columns { (4 * inner, 4 * outer) } else { (4 * outer, 4 * inner) };
            let line = |i: usize| *source[(row + i) * columns + column..].first_chunk().expect("in the tile");
            for (j, line) in transpose_tile([line(0), line(1), line(2), line(3)]).iter().enumerate() {
                target[(column + j) * rows + row..][..4].copy_from_slice(line);
            }
        }
    }
    for row in 0..rows {
        let untiled = if row < rows / 4 * 4 { columns / 4 * 4 } else { 0 };
        (untiled..columns).for_each(|column| target[column * rows + row] = source[row * columns + column]);
    }
}
