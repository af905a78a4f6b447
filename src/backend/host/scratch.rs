//! Working memory that is kept between calls, so that a steady step does not allocate.

use super::Candidate;
use crate::error::{Result, reserve};

/// Rows on their way through an operation.
#[derive(Default)]
pub(super) struct Scratch {
    pub ints: Vec<i32>,
    pub floats: Vec<f32>,
    pub candidates: Vec<Candidate>,
    pub packed: Vec<u8>,
    /// For [`View::load_floats`](crate::memory::View::load_floats) and its inverse.
    pub bytes: Vec<u8>,
}

/// The first `len` items, with unspecified contents, after lengthening `items` if need be.
pub(crate) fn grow<T: Clone + Default>(items: &mut Vec<T>, len: usize) -> Result<&mut [T]> {
    if items.capacity() < len {
        *items = Vec::new();
        // With some slack, as a context grows by a little at every step.
        *items = reserve(len.saturating_add(len / 8), "the CPU's working memory")?;
    }
    items.resize(len.max(items.len()), T::default());
    Ok(&mut items[..len])
}
