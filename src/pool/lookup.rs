//! How much of a prompt the store holds.

use std::fmt;
use std::ops::Range;

use super::family::PORTABLE_PREFIX;
use super::key::INDEXER_ROLE;
use super::store::complete;
use super::{Key, KeySpace, Keys, Part, Presence, Prompt, Store};
use crate::config::MAX_POSITIONS;
use crate::error::{Error, Result, ensure};

/// A window has up to this many chunks for each one that was found before it.
const WINDOW_GROWTH: usize = 16;
/// A window stops growing at this many keys, which still fit the CPU's cache. It always has a whole chunk.
const MAX_WINDOW_KEYS: usize = 4096;

/// The result of a lookup.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hit {
    /// The tokens of the leading chunks whose keys all exist.
    pub tokens: usize,
    /// The tokens that need not be computed, beyond those cached locally. One always runs, to produce logits,
    /// and with draft layers so does the last chunk of the hit. With pooled index keys, so does its whole pool.
    pub new_tokens: usize,
    /// What ended the hit, unless that was the prompt's end or `max_model_len`.
    pub miss: Option<Miss>,
}

/// The key at which a lookup, load or save stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Miss {
    /// The number of its chunk in the prompt.
    pub chunk: usize,
    /// The key, whose fields name the shard.
    pub key: Key,
    /// What was wrong with it.
    pub reason: Reason,
    /// For a value of the wrong size, what probably stored it.
    pub likely_cause: Option<String>,
}

impl Miss {
    /// The reason, followed by its likely cause if there is one.
    pub fn explanation(&self) -> String {
        match &self.likely_cause {
            Some(cause) => format!("{}; {cause}", self.reason),
            None => self.reason.to_string(),
        }
    }
}

/// Why a key was of no use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The store does not have it.
    Absent,
    /// The store failed, for this cause.
    Store(String),
    /// Its value is not the size of this rank's pages, so another layout or set of layers wrote it.
    WrongSize {
        /// The bytes of the pages.
        expected: usize,
        /// The bytes of the value.
        got: usize,
    },
}

impl Reason {
    pub(super) fn of_error(error: Error) -> Self {
        match error {
            Error::Store(cause) => Self::Store(cause),
            other => Self::Store(other.to_string()),
        }
    }

    pub(super) fn of_code(code: i32) -> Self {
        Self::Store(format!("status {code}"))
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("absent"),
            Self::Store(cause) => write!(f, "store error: {cause}"),
            Self::WrongSize { expected, got } => write!(f, "the value has {got} bytes, expected {expected}"),
        }
    }
}

impl fmt::Display for Miss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "chunk {}, ", self.chunk)?;
        match self.key.part {
            Part::Stage(stage) => write!(f, "PP stage {stage}")?,
            Part::Layer(layer) => write!(f, "layer {layer}")?,
        }
        if !self.key.family.starts_with(PORTABLE_PREFIX) {
            write!(f, ", DCP shard {}, head rank {}", self.key.dcp, self.key.head)?;
        } else if self.key.role == INDEXER_ROLE {
            f.write_str(", indexer cache")?;
        } else {
            f.write_str(", main cache")?;
        }
        write!(f, ": {}", self.explanation())
    }
}

impl KeySpace {
    /// Finds the longest prefix of which every shard is in `store`. `local_tokens` are cached on the device.
    ///
    /// Only a bad argument is an error: a store that fails gives a miss with the cause.
    pub fn lookup(&self, prompt: &Prompt, local_tokens: usize, store: &dyn Store) -> Result<Hit> {
        self.lookup_with(prompt, local_tokens, |keys| store.exists(keys))
    }

    /// [`lookup`](Self::lookup) with any function that does what [`Store::exists`] does.
    ///
    /// Asking takes a lease, and leases past a miss pin values that this prompt cannot use, while each call is a
    /// round trip. So the windows of chunks start at one and grow sixteenfold: a hit of `n` chunks asks for at most
    /// `17n + 1`.
    pub fn lookup_with(
        &self,
        prompt: &Prompt,
        local_tokens: usize,
        mut exists: impl FnMut(&Keys) -> Result<Vec<Presence>>,
    ) -> Result<Hit> {
        self.check(prompt)?;
        ensure!(
            local_tokens <= MAX_POSITIONS,
            "local_tokens",
            "must be at most {MAX_POSITIONS}, got {local_tokens}"
        );
        let chunks = match self.layers {
            None => prompt.chunks().min(self.max_model_len / self.chunk_tokens()),
            Some(_) => prompt.chunks(),
        };
        let prefixes = self.prefixes();
        let widest = (MAX_WINDOW_KEYS / prefixes.len()).max(1);
        let first = self.lag();
        let mut keys = Keys::default();
        let mut start = first;
        let mut miss = None;
        while start < chunks && miss.is_none() {
            let width = (WINDOW_GROWTH * (start - first)).clamp(1, widest);
            let window = start..chunks.min(start + width);
            self.expand(&mut keys, &prefixes, prompt, window.clone());
            let gap = match complete(&keys, exists(&keys)) {
                Ok(answers) => self.first_gap(&answers, window.len()),
                Err(error) => Some((0, 0, Reason::of_error(error))),
            };
            miss = gap.map(|(offset, row, reason)| {
                let chunk = start + offset;
                Miss { chunk, key: self.row_key(row, prompt.hash(chunk)), reason, likely_cause: None }
            });
            start = window.end;
        }
        let end = miss.as_ref().map_or(chunks, |miss| miss.chunk);
        let tokens = if end > first { end * self.chunk_tokens() } else { 0 };
        let usable = self.usable_tokens(tokens).min(prompt.tokens().saturating_sub(1));
        // The store has no tokens of unfinished pools, so the next step must start where a pool does.
        let usable = self.formats.index_pooling.finished_tokens(usable);
        let new_tokens = usable.saturating_sub(local_tokens);
        Ok(Hit { tokens, new_tokens, miss })
    }

    /// The tokens that a hit of this length loads.
    pub(crate) fn usable_tokens(&self, hit_tokens: usize) -> usize {
        if self.draft_layers { hit_tokens.saturating_sub(self.chunk_tokens()) } else { hit_tokens }
    }

    /// The window's keys, in the order of [`keys`](Self::keys).
    fn expand(&self, keys: &mut Keys, prefixes: &Keys, prompt: &Prompt, window: Range<usize>) {
        keys.clear();
        let hashes: Vec<_> = window.map(|chunk| prompt.hash(chunk)).collect();
        match self.layers {
            None => prefixes.iter().for_each(|prefix| hashes.iter().for_each(|hash| keys.push(prefix, hash))),
            Some(_) => {
                hashes.iter().for_each(|hash| prefixes.iter().for_each(|prefix| keys.push(prefix, hash)))
            }
        }
    }

    /// The first chunk of a window that lacks a key, and the first such row.
    fn first_gap(&self, answers: &[Presence], chunks: usize) -> Option<(usize, usize, Reason)> {
        let gap = |answers: &[Presence]| answers.iter().position(|&answer| answer != Presence::Present);
        let rows = answers.len() / chunks;
        let (chunk, row, index) = match self.layers {
            None => {
                let gaps =
                    answers.chunks(chunks).enumerate().filter_map(|(row, line)| Some((gap(line)?, row)));
                gaps.min().map(|(chunk, row)| (chunk, row, row * chunks + chunk))?
            }
            Some(_) => gap(answers).map(|index| (index / rows, index % rows, index))?,
        };
        let reason = match answers[index] {
            Presence::Failed(code) => Reason::of_code(code),
            _ => Reason::Absent,
        };
        Some((chunk, row, reason))
    }
}
