//! Working memory that grows to the largest call and is then reused.

use std::ops::{Deref, DerefMut};

use super::keys::{BLOCK, Block, Slot, Source};
use super::math::{Math, Pass, Products};
use super::prefetch::Upcoming;
use super::topk::Best;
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

/// One panel as `[head][row]`, on its way into or out of a kernel.
#[derive(Default)]
pub struct Staging {
    pub bytes: Vec<u8>,
    pub values: Floats,
}

/// What a thread needs to work through blocks of keys.
#[derive(Default)]
pub struct Stream {
    block: Block,
    upcoming: Upcoming,
    products: Products,
}

impl Stream {
    pub fn prepare(&mut self, depth: usize) -> Result<()> {
        self.block.prepare(depth).and_then(|()| self.products.prepare())
    }

    /// Shows `visit` each block of `slots`, with its number.
    pub fn run(
        &mut self,
        math: &dyn Math,
        source: &Source<'_>,
        slots: &[Slot],
        mut visit: impl FnMut(&mut Pass<'_>, usize),
    ) {
        let mut next = slots.chunks(BLOCK).skip(1);
        for (index, slots) in slots.chunks(BLOCK).enumerate() {
            math.fill(&mut self.block, source, slots);
            let upcoming = math.announce(&mut self.upcoming, source, next.next().unwrap_or_default());
            visit(&mut Pass { block: &self.block, products: &mut self.products, upcoming }, index);
        }
    }
}

/// One thread's own memory. The alignment keeps threads off each other's cache lines.
#[derive(Default)]
#[repr(align(128))]
pub struct Worker {
    pub stream: Stream,
    pub staging: Staging,
    pub slots: Vec<Slot>,
    pub query: Floats,
    pub state: Floats,
    pub best: Best,
}

/// What the threads share during a wave: as many queries as fit a fixed budget.
#[derive(Default)]
pub struct Wave {
    pub queries: Floats,
    /// Index scores, or the partial results of attention.
    pub partials: Floats,
    pub slots: Vec<Vec<Slot>>,
    /// Output rows, which only the calling thread may store.
    pub results: Vec<u8>,
}
