//! Floats that are aligned for the vectors of every level.

use std::ops::{Deref, DerefMut};

use crate::backend::host::grow;
use crate::error::Result;

const ALIGNMENT: usize = 64;

/// Floats that start on a cache line, with unspecified contents.
#[derive(Default)]
pub struct Floats {
    storage: Vec<f32>,
    start: usize,
}

impl Floats {
    /// Makes room for at least `len`.
    pub fn grow(&mut self, len: usize) -> Result<()> {
        self.start = 0;
        grow(&mut self.storage, len.saturating_add(ALIGNMENT / size_of::<f32>()))?;
        self.start = self.storage.as_ptr().addr().wrapping_neg() % ALIGNMENT / size_of::<f32>();
        Ok(())
    }
}

impl Deref for Floats {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.storage[self.start..]
    }
}

impl DerefMut for Floats {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.start..]
    }
}
