//! Cutting a pass over tokens into tiles that fit its share of the workspace.

use std::ops::Range;

/// Tiles of `size` consecutive tokens. The last may be shorter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiles {
    pub count: usize,
    size: usize,
}

impl Tiles {
    /// As few and as even as `room` allows, where a tile of `n` tokens takes `bytes(n)`.
    ///
    /// Several tiles take turns in two sets of buffers, so that one travels while the next is computed.
    pub fn fit(tokens: usize, room: usize, bytes: impl Fn(usize) -> usize) -> Self {
        Self::fit_in_slices(tokens, 1, room, bytes)
    }

    /// The same, with a size that `slices` divide where one fits, so that the ranks exchange equal shares.
    pub fn fit_in_slices(tokens: usize, slices: usize, room: usize, bytes: impl Fn(usize) -> usize) -> Self {
        if tokens == 0 || bytes(tokens) <= room {
            return Self { count: usize::from(tokens > 0), size: tokens };
        }
        let most = most_tokens(tokens, room / 2, bytes).max(1);
        let even = tokens.div_ceil(tokens.div_ceil(most));
        let size = Some(even.next_multiple_of(slices)).filter(|&size| size <= most).unwrap_or(even);
        Self { count: tokens.div_ceil(size), size }
    }

    /// The room that `fit` needs to cut `tokens` into at most `most_tiles`.
    pub fn least_room(tokens: usize, most_tiles: usize, bytes: impl Fn(usize) -> usize) -> usize {
        bytes(tokens).min(bytes(tokens.div_ceil(most_tiles)).saturating_mul(2))
    }

    /// A tile's part of `tokens`, which may be fewer than the tiles were cut for.
    pub fn window(&self, tile: usize, tokens: usize) -> Range<usize> {
        (tile * self.size).min(tokens)..((tile + 1) * self.size).min(tokens)
    }
}

/// The largest count up to `limit` whose `bytes` fit `room`.
pub(super) fn most_tokens(limit: usize, room: usize, bytes: impl Fn(usize) -> usize) -> usize {
    if bytes(limit) <= room {
        return limit;
    }
    let mut fits = 0;
    let mut too_many = limit;
    while too_many - fits > 1 {
        let middle = fits.midpoint(too_many);
        if bytes(middle) <= room {
            fits = middle;
        } else {
            too_many = middle;
        }
    }
    fits
}

/// Part `part` of `parts` nearly equal parts of `0..len`.
pub(crate) fn even_part(len: usize, part: usize, parts: usize) -> Range<usize> {
    len * part / parts..len * (part + 1) / parts
}
