//! Takes a list of keys through the arithmetic, a block at a time.

use super::keys::{BLOCK, Block, Location, Source};
use super::math::Math;
use super::prefetch::Upcoming;
use super::tiles::{Pass, Products};
use crate::error::Result;

/// What a thread needs to work through blocks of keys.
#[derive(Default)]
pub struct KeyReader {
    block: Block,
    upcoming: Upcoming,
    products: Products,
}

impl KeyReader {
    pub fn prepare(&mut self, depth: usize) -> Result<()> {
        self.block.prepare(depth).and_then(|()| self.products.prepare())
    }

    /// Shows `visit` each block of `locations`, with its number.
    pub fn run(
        &mut self,
        math: &dyn Math,
        source: &Source<'_>,
        locations: &[Location],
        mut visit: impl FnMut(&mut Pass<'_>, usize),
    ) {
        let mut next = locations.chunks(BLOCK).skip(1);
        for (index, locations) in locations.chunks(BLOCK).enumerate() {
            math.fill(&mut self.block, source, locations);
            let upcoming = math.announce(&mut self.upcoming, source, next.next().unwrap_or_default());
            visit(&mut Pass { block: &mut self.block, products: &mut self.products, upcoming }, index);
        }
    }
}
