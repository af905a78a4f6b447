//! The end of a head's softmax, with a rule for numbers that are not finite which no split of the keys changes.
//!
//! On one device a logit of -inf only takes its key's weight away. But a head is NaN if it has a NaN or +inf
//! logit, a value that is not finite under any weight, or no weight at all. A shard cannot tell whether the last
//! holds for the whole head, so it says so in its log-sum-exp and the merge decides.

/// The log-sum-exp of a head that has keys but no weight on any. It lies above those of empty parts.
pub(super) const WEIGHTLESS: f32 = -9e37;

/// Applies the rule to the output of a head that has keys, in which weights that are all 0 count as 0.
/// Returns the log-sum-exp to report.
pub(crate) fn settle_head(out: &mut [f32], lse: f32) -> f32 {
    // Without an early exit, so that the loop vectorises.
    let finite = out.iter().fold(lse < f32::INFINITY, |finite, value| finite & value.is_finite());
    if finite && lse > WEIGHTLESS {
        return lse;
    }
    out.fill(f32::NAN);
    if finite { WEIGHTLESS } else { f32::NAN }
}
