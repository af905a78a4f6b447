//! The largest step that a planner and a layer take.

use crate::error::{Result, ensure, ensure_size};

/// The longest request, in tokens.
pub const MAX_POSITIONS: usize = 1 << 26;
/// The most tokens in one step.
pub const MAX_STEP_TOKENS: usize = 1 << 22;
/// The most requests in one step.
pub const MAX_STEP_REQUESTS: usize = 1 << 16;
/// The most draft tokens of a request in one step.
pub const MAX_SPECULATIVE_TOKENS: usize = 255;

/// The largest step that buffers are sized for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The scheduler's token budget for a step (`max_num_batched_tokens`).
    pub max_tokens: usize,
    /// The most requests in a step, padding ones included (`max_num_seqs`).
    pub max_requests: usize,
    /// The longest request.
    pub max_model_len: usize,
    /// The most draft tokens of a request in a step.
    pub speculative_tokens: usize,
    /// The block ids that the caches hold, if known. A larger id is refused.
    pub num_blocks: Option<usize>,
}

impl Limits {
    /// Limits without speculation, for caches of unknown size.
    pub fn new(max_tokens: usize, max_requests: usize, max_model_len: usize) -> Self {
        Self { max_tokens, max_requests, max_model_len, speculative_tokens: 0, num_blocks: None }
    }

    /// The tokens that every buffer has room for. Draft steps add tokens that the budget does not count.
    pub fn token_capacity(&self) -> usize {
        let drafts = self.speculative_tokens.saturating_sub(1).saturating_mul(self.max_requests);
        self.max_tokens.saturating_add(drafts)
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure_size("max_tokens", self.max_tokens, MAX_STEP_TOKENS)?;
        ensure_size("max_requests", self.max_requests, MAX_STEP_REQUESTS)?;
        ensure_size("max_model_len", self.max_model_len, MAX_POSITIONS)?;
        let drafts = self.speculative_tokens;
        ensure!(
            drafts <= MAX_SPECULATIVE_TOKENS,
            "num_speculative_tokens",
            "must be at most {MAX_SPECULATIVE_TOKENS}, got {drafts}"
        );
        self.num_blocks.map_or(Ok(()), |blocks| ensure_size("num_blocks", blocks, 1 << 31))
    }
}
