//! The rule that picks one layout.

use super::Candidate;

/// Times within this factor are within the model's error.
const ALIKE: f64 = 1.25;

pub(super) const RULE: &str = "\
Layouts that can be launched are ranked by prefill and decode time, with more decode steps for those that hold
fewer than --batch. Within 25% of the best the largest TP wins, as TP also divides the work outside attention.";

/// None if no layout can be launched and holds a request.
pub(super) fn best(candidates: &[Candidate], batch: usize) -> Option<&Candidate> {
    let usable = candidates.iter().filter(|candidate| candidate.plugin && candidate.capacity.requests > 0);
    let time = |candidate: &Candidate| overall_ms(candidate, batch);
    let least = usable.clone().map(time).min_by(f64::total_cmp)?;
    let alike = usable.filter(|candidate| time(candidate) <= least * ALIKE);
    alike.min_by(|a, b| b.tp.cmp(&a.tp).then(time(a).total_cmp(&time(b))))
}

/// The geometric mean of the two steps, so that a tenth off either counts the same.
fn overall_ms(candidate: &Candidate, batch: usize) -> f64 {
    // Requests that the caches cannot hold at once must take turns.
    let turns = (batch as f64 / candidate.capacity.requests as f64).max(1.0);
    (candidate.steps.prefill_ms * candidate.steps.decode_ms * turns).sqrt()
}
