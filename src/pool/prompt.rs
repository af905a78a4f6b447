//! A prompt as the pool sees it: a length, and a hash for each whole chunk.

use super::Keys;
use crate::config::MAX_POSITIONS;
use crate::error::{Result, ensure};

const MAX_HASH_BYTES: usize = 256;

/// A prompt's length and the chained hashes of its whole chunks, each of
/// [`chunk_tokens`](super::KeySpace::chunk_tokens).
///
/// Hashes are opaque. Each must identify its chunk and all tokens before it, as vLLM's block hashes do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt {
    tokens: usize,
    hashes: Keys,
}

impl Prompt {
    /// From hashes as bytes.
    pub fn new(tokens: usize, hashes: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<Self> {
        let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
        let hex = |hash: &[u8]| {
            hash.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect::<String>()
        };
        Self::from_hex(tokens, hashes.into_iter().map(|hash| hex(hash.as_ref())))
    }

    /// From hashes in hex, of either case.
    pub fn from_hex(tokens: usize, hashes: impl IntoIterator<Item: AsRef<str>>) -> Result<Self> {
        ensure!(tokens <= MAX_POSITIONS, "prompt_tokens", "must be at most {MAX_POSITIONS}, got {tokens}");
        let mut list = Keys::default();
        for (chunk, hash) in hashes.into_iter().enumerate() {
            let hash = hash.as_ref();
            let sized = (2..=2 * MAX_HASH_BYTES).contains(&hash.len()) && hash.len().is_multiple_of(2);
            // Without an early exit the loop is vectorised.
            let is_hex = hash.bytes().fold(true, |all, byte| all & byte.is_ascii_hexdigit());
            ensure!(
                sized && is_hex,
                format_args!("hashes[{chunk}]"),
                "must be 1 to {MAX_HASH_BYTES} bytes in hex, got \"{hash:.80}\""
            );
            list.push("", hash);
        }
        list.make_lowercase();
        Ok(Self { tokens, hashes: list })
    }

    /// The length, a last partial chunk included.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The number of hashes.
    pub fn chunks(&self) -> usize {
        self.hashes.len()
    }

    pub(super) fn hash(&self, chunk: usize) -> &str {
        self.hashes.at(chunk)
    }
}
