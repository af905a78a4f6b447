//! How the models derive their scale and their indexer layers.

pub(super) fn softmax_scale(head_dim: usize, mscale: f64) -> f32 {
    (mscale * mscale / (head_dim as f64).sqrt()) as f32
}

pub(super) fn yarn_mscale(factor: f64, mscale_all_dim: f64) -> f64 {
    1.0 + 0.1 * mscale_all_dim * factor.max(1.0).ln()
}

/// The layers below `offset` select, and then every `frequency`-th.
pub(super) fn periodic_indexers(layers: usize, frequency: usize, offset: usize) -> Vec<bool> {
    (0..layers).map(|layer| (layer + 1).saturating_sub(offset).is_multiple_of(frequency)).collect()
}
