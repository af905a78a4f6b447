//! One preallocated int32 buffer that holds all of a step's lists, so that it is uploaded in one copy.

use std::ops::Range;

use crate::error::{Error, Result, ensure};

/// The most int32 entries in one step's tables and lists: 512 MiB.
pub const MAX_TABLE_WORDS: usize = 1 << 27;

/// Lists start on multiples of this many words: the 32 bytes that the vendor's operators ask for.
const ALIGNMENT: usize = 8;

/// Where a list lies in the buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub fn range(self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

pub(crate) struct Words {
    storage: Vec<i32>,
    /// The first aligned word of the storage.
    origin: usize,
    capacity: usize,
    used: usize,
}

impl Words {
    /// Room for `words` entries in up to 64 lists. Pages are not committed until they are used.
    pub fn new(words: usize) -> Result<Self> {
        let capacity = words.min(MAX_TABLE_WORDS) + 64 * ALIGNMENT;
        let storage: Vec<i32> = bytemuck::allocation::try_zeroed_vec(capacity + ALIGNMENT)
            .map_err(|()| Error::OutOfMemory { bytes: capacity * 4, purpose: "a step's tables".into() })?;
        let origin = (storage.as_ptr().addr() / 4).wrapping_neg() % ALIGNMENT;
        Ok(Self { storage, origin, capacity, used: 0 })
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn clear(&mut self) {
        self.used = 0;
    }

    /// Adds a list of `len` entries, all of which `fill` must write.
    pub fn list(&mut self, len: usize, fill: impl FnOnce(&mut [i32])) -> Result<Span> {
        let span = Span { start: self.used.next_multiple_of(ALIGNMENT), len };
        let fits = span.start.saturating_add(len) <= self.capacity;
        ensure!(fits, "requests", "the step's tables need more than the {} entries allowed", self.capacity);
        self.used = span.start + len;
        fill(&mut self.storage[self.origin..][span.range()]);
        Ok(span)
    }

    /// Adds a list of `len` entries: `values`, then `filler`.
    pub fn padded(&mut self, len: usize, values: impl Iterator<Item = usize>, filler: usize) -> Result<Span> {
        self.list(len, |list| {
            let written = list.iter_mut().zip(values).map(|(word, value)| *word = value as i32).count();
            list[written..].fill(filler as i32);
        })
    }

    /// Adds a list made of copies of `parts`, which are ranges of `source`.
    pub fn concat(
        &mut self,
        source: Span,
        parts: impl Iterator<Item = Range<usize>> + Clone,
    ) -> Result<Span> {
        let span = self.list(parts.clone().map(|part| part.len()).sum(), |_| ())?;
        let words = &mut self.storage[self.origin..];
        let mut next = span.start;
        for part in parts {
            words.copy_within(source.start + part.start..source.start + part.end, next);
            next += part.len();
        }
        Ok(span)
    }

    pub fn get(&self, span: Span) -> &[i32] {
        &self.filled()[span.range()]
    }

    pub fn filled(&self) -> &[i32] {
        &self.storage[self.origin..][..self.used]
    }
}

/// Fills `list` with `first`, `first + 1` and so on.
#[inline]
pub(crate) fn count_from(list: &mut [i32], first: usize) {
    // Wrapping, since the last slot may be i32::MAX and the loop then vectorises in debug builds too.
    list.iter_mut().enumerate().for_each(|(i, word)| *word = (first as i32).wrapping_add(i as i32));
}
