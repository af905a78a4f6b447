//! Making pooled index keys, and turning selected pools into positions.

use super::scratch::{Scratch, grow};
use crate::backend::ExpandPools;
use crate::error::Result;
use crate::memory::View;

pub(super) fn pool_keys(scratch: &mut Scratch, keys: View<'_>, tokens: View<'_>) -> Result<()> {
    let size = tokens.dim(1);
    let width = keys.dim(1);
    let (key, rows) = grow(&mut scratch.floats, (1 + 2 * size) * width)?.split_at_mut(width);
    for pool in 0..keys.dim(0) {
        for (token, row) in rows.chunks_exact_mut(2 * width).enumerate() {
            tokens.load_floats(&[pool, token], row, &mut scratch.bytes);
        }
        for (channel, pooled) in key.iter_mut().enumerate() {
            let gated = rows.chunks_exact(2 * width).map(|row| (row[channel], row[width + channel]));
            *pooled = softmax_mean(gated);
        }
        keys.store_floats(&[pool], key, &mut scratch.bytes);
    }
    Ok(())
}

/// The mean of some values, weighted by the softmax of their gates.
fn softmax_mean(gated: impl Iterator<Item = (f32, f32)> + Clone) -> f32 {
    let peak = gated.clone().fold(f32::NEG_INFINITY, |peak, (_, gate)| peak.max(gate));
    let mut sum = 0.0;
    let mut total_weight = 0.0;
    for (value, gate) in gated {
        let weight = (f64::from(gate) - f64::from(peak)).exp();
        sum += weight * f64::from(value);
        total_weight += weight;
    }
    (sum / total_weight) as f32
}

pub(super) fn expand_pools(scratch: &mut Scratch, op: &ExpandPools<'_>) -> Result<()> {
    let selected = op.pools.dim(1);
    let columns = op.indices.dim(1);
    let (pools, row) = grow(&mut scratch.ints, selected + columns)?.split_at_mut(selected);
    for token in 0..op.indices.dim(0) {
        op.pools.load_ints(&[token], pools);
        let starts = pools.iter().zip(0..).map(|(&pool, place)| if pool < 0 { place } else { pool });
        let starts = starts.map(|pool| pool * op.size as i32).chain([op.tail_starts.int(token)]);
        for (positions, start) in row.chunks_mut(op.size).zip(starts) {
            positions.iter_mut().zip(start..).for_each(|(entry, position)| *entry = position);
        }
        row[(op.lengths.int(token) as usize).min(columns)..].fill(-1);
        op.indices.store_ints(&[token], row);
    }
    Ok(())
}
