//! How a query's heads are laid out for the arithmetic: in panels `[row][head]`, one after another.

use std::ops::Range;

use super::keys::row;
use super::scratch::RowBuffer;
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

impl RowBuffer {
    /// The last-axis row at `index`, widened.
    pub fn widen(&mut self, plane: &HostBytes<'_>, index: &[usize]) -> &mut [f32] {
        self.values.resize(plane.dim(index.len()), 0.0);
        plane.dtype().decode(row(plane, index, &mut self.bytes), &mut self.values);
        &mut self.values
    }
}

/// Writes `values * factor` down one lane of a panel of `width` heads.
pub fn write_lane(panel: &mut [f32], width: usize, lane: usize, values: &[f32], factor: f32) {
    panel.chunks_exact_mut(width).zip(values).for_each(|(row, value)| row[lane] = value * factor);
}
