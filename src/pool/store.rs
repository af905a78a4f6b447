//! What the pool needs from a key-value store.

use std::ops::Range;

use crate::error::{Error, Result, ensure};

/// Keys start on word boundaries, from which CPython decodes them a fifth faster.
const PADDING: &str = "\0\0\0\0\0\0\0\0";

/// A batch of keys in one allocation. A NUL follows each, so a C library can read them in place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    text: String,
    /// Where each key's NUL is.
    ends: Vec<usize>,
}

impl Keys {
    /// A batch of these keys, none of which may be empty or contain a NUL.
    pub fn new(keys: impl IntoIterator<Item: AsRef<str>>) -> Result<Self> {
        let mut batch = Self::default();
        for key in keys {
            let key = key.as_ref();
            ensure!(!key.is_empty() && !key.contains('\0'), "key", "must be text without NUL, got {key:?}");
            batch.push(key, "");
        }
        Ok(batch)
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The keys, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.len()).map(|index| self.at(index))
    }

    #[inline]
    pub(super) fn at(&self, index: usize) -> &str {
        &self.text[self.start(index)..self.ends[index]]
    }

    /// The key with its terminator.
    pub(super) fn terminated(&self, index: usize) -> &[u8] {
        &self.text.as_bytes()[self.start(index)..=self.ends[index]]
    }

    #[inline]
    fn start(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |previous| next_start(self.ends[previous]))
    }

    #[inline]
    pub(super) fn push(&mut self, prefix: &str, hash: &str) {
        self.text.push_str(prefix);
        self.text.push_str(hash);
        let end = self.text.len();
        self.ends.push(end);
        self.text.push_str(PADDING);
        self.text.truncate(next_start(end));
    }

    pub(super) fn clear(&mut self) {
        self.text.clear();
        self.ends.clear();
    }

    pub(super) fn make_lowercase(&mut self) {
        self.text.make_ascii_lowercase();
    }

    pub(super) fn pick(&self, indices: impl IntoIterator<Item = usize>) -> Self {
        let mut picked = Self::default();
        indices.into_iter().for_each(|index| picked.push(self.at(index), ""));
        picked
    }
}

#[inline]
fn next_start(end: usize) -> usize {
    (end + 1).next_multiple_of(PADDING.len())
}

/// A store's answer for one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// The key exists now. A later read may still fail.
    Present,
    /// It does not.
    Absent,
    /// The store could not tell, and gave this code.
    Failed(i32),
}

impl Presence {
    /// Reads a status as Mooncake and vllm-ascend's other backends give it: exactly 1 is present.
    pub fn from_code(code: i32) -> Self {
        match code {
            1 => Self::Present,
            0 => Self::Absent,
            _ => Self::Failed(code),
        }
    }
}

/// A store of immutable values. Every call answers once for each key, in order, and within a bounded time.
///
/// The outer error of a call means that the whole batch failed.
pub trait Store: Send + Sync {
    /// Whether each key exists. This may take a lease that keeps it from being evicted.
    fn exists(&self, keys: &Keys) -> Result<Vec<Presence>>;

    /// Stores a value under each key. A key that exists keeps its old value, and that is a success.
    fn put(&self, keys: &Keys, values: &[&[u8]]) -> Result<Vec<Result<()>>>;

    /// Reads each value into the start of its buffer, and gives its size. A value that does not fit is an error.
    fn get(&self, keys: &Keys, buffers: &mut [&mut [u8]]) -> Result<Vec<Result<usize>>>;

    /// The size of a key's value, if the store can tell. It is asked only to explain a read that failed.
    fn size(&self, _key: &str) -> Option<usize> {
        None
    }
}

/// Checks a caller's batch.
pub(super) fn ensure_one_each(keys: &Keys, values: usize) -> Result<()> {
    ensure!(values == keys.len(), "values", "expected one for each of {} keys, got {values}", keys.len());
    Ok(())
}

/// Checks a store's reply, since one that is too short must not pass for success.
pub(super) fn complete<T>(keys: &Keys, reply: Result<Vec<T>>) -> Result<Vec<T>> {
    reply.and_then(|answers| match answers.len() == keys.len() {
        true => Ok(answers),
        false => Err(Error::Store(format!("gave {} answers for {} keys", answers.len(), keys.len()))),
    })
}

/// Cuts items of these sizes into runs of at most `max_items` and `max_bytes`. An oversized item goes alone.
pub(super) fn batches(
    sizes: &[usize],
    max_items: usize,
    max_bytes: usize,
) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end;
        let mut bytes = *sizes.get(end)?;
        end += 1;
        while end - start < max_items && sizes.get(end).is_some_and(|size| bytes + size <= max_bytes) {
            bytes += sizes[end];
            end += 1;
        }
        Some(start..end)
    })
}

#[cfg(test)]
mod tests {
    use super::batches;

    #[test]
    fn batches_respect_both_limits_and_lose_nothing() {
        let cut: Vec<_> = batches(&[1, 1, 1, 1, 9, 20, 5, 5, 1], 3, 10).collect();
        assert_eq!(cut, [0..3, 3..5, 5..6, 6..8, 8..9]);
        assert_eq!(batches(&[], 3, 10).count(), 0);
    }
}
