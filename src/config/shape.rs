//! The sizes of an attention layer.

use crate::error::{Result, ensure, ensure_size};

/// The largest head count or width.
pub const MAX_WIDTH: usize = 1 << 14;
/// The largest top-k.
pub const MAX_TOPK: usize = 1 << 16;

/// The most heads that the vendor's attention takes in one call.
pub(crate) const MAX_CALL_HEADS: usize = 128;

/// The sizes of one attention layer, before any split.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionShape {
    /// Attention heads over all TP ranks.
    pub heads: usize,
    /// The width of a latent row (`kv_lora_rank`).
    pub latent_dim: usize,
    /// The width of a rotated key (`qk_rope_head_dim`). May be 0.
    pub rope_dim: usize,
    /// Indexer heads, which every rank has in full.
    pub index_heads: usize,
    /// The width of an indexer key.
    pub index_dim: usize,
    /// The keys that each query attends to.
    pub topk: usize,
    /// The factor on attention logits.
    pub scale: f32,
}

impl AttentionShape {
    pub(crate) fn check(&self) -> Result<()> {
        ensure_size("heads", self.heads, MAX_WIDTH)?;
        ensure_size("latent_dim", self.latent_dim, MAX_WIDTH)?;
        ensure!(self.rope_dim <= MAX_WIDTH, "rope_dim", "must be at most {MAX_WIDTH}, got {}", self.rope_dim);
        ensure_size("index_heads", self.index_heads, MAX_WIDTH)?;
        ensure_size("index_dim", self.index_dim, MAX_WIDTH)?;
        ensure_size("topk", self.topk, MAX_TOPK)?;
        ensure!(
            self.scale.is_finite() && self.scale > 0.0,
            "scale",
            "must be positive and finite, got {}",
            self.scale
        );
        Ok(())
    }
}
