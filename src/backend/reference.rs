//! The contract, written to be read: one query at a time, with sums in f64.

use ndarray::{Array1, Array2, ArrayView2, ArrayViewMut1, Axis, concatenate, s};

use super::host::{Algorithms, Candidate, Host, Query, keep_best, quantize_row, settle_head, unpack_row};
use super::{Attend, Backend, MainKeys, Rows, Select};
use crate::error::Result;
use crate::memory::View;

/// The slow, obvious backend that the others are checked against. It accepts any type, width and block size.
pub fn reference() -> Box<dyn Backend> {
    Host::boxed(Reference)
}

struct Reference;

impl Algorithms for Reference {
    fn describe(&self) -> String {
        "reference".into()
    }

    fn select(&mut self, op: &Select<'_>, q_scales: Option<View<'_>>, queries: &[Query]) -> Result<()> {
        for (token, query) in queries.iter().enumerate() {
            let mut q = matrix(op.q, (0..op.q.dim(1)).map(|head| [token, head]));
            let weights = matrix(op.weights, [[token]].into_iter()).remove_axis(Axis(0));
            let locations = locations(&op.rows, query.row, op.cache.keys, 0..query.visible)?;
            let mut keys = matrix(op.cache.keys, locations.iter().copied());
            if let Some(scales) = op.cache.scales {
                keys *= &matrix(scales, locations.iter().copied());
                match q_scales {
                    Some(q_scales) => q *= &matrix(q_scales, [[token]].into_iter()).t(),
                    None => q.rows_mut().into_iter().for_each(through_int8),
                }
            }
            // One key at a time, so that a score's rounding does not depend on its neighbours.
            let scores = keys.rows().into_iter().map(|key| weights.dot(&q.dot(&key).mapv(relu)));
            let mut best: Vec<_> =
                scores.zip(0..).map(|(score, x)| Candidate::new(score as f32, x)).collect();
            keep_best(&mut best, op.indices.dim(1));

            let places = || (0..op.indices.dim(1)).map(|place| best.get(place));
            let indices: Vec<_> = places().map(|key| key.map_or(-1, |key| key.position() as i32)).collect();
            op.indices.store_ints(&[token], &indices);
            if let Some(target) = op.scores {
                let scores: Vec<_> =
                    places().map(|key| key.map_or(f32::NEG_INFINITY, |key| key.score())).collect();
                target.store_floats(&[token], &scores, &mut Vec::new());
            }
        }
        Ok(())
    }

    fn attend(&mut self, op: &Attend<'_>, queries: &[Query]) -> Result<()> {
        let groups = op.q_nope.dim(1);
        let heads = op.q_nope.dim(2);
        let width = op.q_nope.dim(3);
        let mut indices = vec![0; op.indices.dim(1)];
        for (token, query) in queries.iter().enumerate() {
            op.indices.load_ints(&[token], &mut indices);
            let selected =
                indices.iter().filter_map(|&x| usize::try_from(x).ok()).filter(|&x| x < query.visible);
            let keys = main_rows(op, query.row, selected)?;
            for group in 0..groups {
                let index = (0..heads).map(|head| [token, group, head]);
                let q = joined(op.q_nope, op.q_rope, index);
                let mut lse = Vec::new();
                for (head, q) in q.rows().into_iter().enumerate() {
                    // A dense copy, since the order of a product's sums depends on the strides.
                    let logits = keys.dot(&q.to_owned()) * f64::from(op.scale);
                    let (out, log_sum) = weigh(&logits, keys.slice(s![.., ..width]));
                    op.out.store_floats(&[token, group, head], &out, &mut Vec::new());
                    lse.push(log_sum);
                }
                if let Some(target) = op.lse {
                    target.store_floats(&[token, group], &lse, &mut Vec::new());
                }
            }
        }
        Ok(())
    }
}

/// One head's softmax of `logits` applied to `values`, and its log-sum-exp.
fn weigh(logits: &Array1<f64>, values: ArrayView2<'_, f64>) -> (Vec<f32>, f32) {
    if logits.is_empty() {
        return (vec![0.0; values.ncols()], f32::NEG_INFINITY);
    }
    // A finite start, so that logits of -inf get weight 0.
    let peak = logits.fold(f64::MIN, |peak, &logit| peak.max(logit));
    let weights = logits.mapv(|logit| (logit - peak).exp());
    let total = weights.sum();
    // The largest weight is 1, unless all are 0.
    let mut out = (weights / total.max(1.0)).dot(&values).mapv(|x| x as f32).to_vec();
    let lse = settle_head(&mut out, (peak + total.ln()) as f32);
    (out, lse)
}

/// Keeps NaN, as PyTorch's does.
fn relu(x: f64) -> f64 {
    if x < 0.0 { 0.0 } else { x }
}

/// A query head as the int8 indexer sees it: quantised, with an f16 scale.
fn through_int8(mut head: ArrayViewMut1<'_, f64>) {
    let mut values = head.mapv(|x| x as f32).to_vec();
    let scale = half::f16::from_f32(quantize_row(&mut values)).to_f64();
    head.iter_mut().zip(values).for_each(|(x, value)| *x = f64::from(value) * scale);
}

/// The `[page, offset]` of each of a row's `positions`.
fn locations(
    rows: &Rows<'_>,
    row: usize,
    pages: View<'_>,
    positions: impl Iterator<Item = usize>,
) -> Result<Vec<[usize; 2]>> {
    let location = |x: usize| {
        let table = rows.block_table.narrow(0, row..row + 1)?.remove_axis(0)?;
        Ok([table.int(x / pages.dim(1)) as usize, x % pages.dim(1)])
    };
    positions.map(location).collect()
}

/// The latent and rope values of a row's `positions`, side by side.
fn main_rows(op: &Attend<'_>, row: usize, positions: impl Iterator<Item = usize>) -> Result<Array2<f64>> {
    Ok(match op.cache {
        MainKeys::Plain { latent, rope } => {
            joined(latent, rope, locations(&op.rows, row, latent, positions)?.into_iter())
        }
        MainKeys::Packed(packed) => {
            let locations = locations(&op.rows, row, packed, positions)?;
            let dtype = op.q_nope.dtype();
            let width = op.q_nope.dim(3);
            let mut bytes = vec![0; packed.dim(2)];
            build(locations.into_iter(), width + op.rope_dim(), |location, values| {
                packed.load_row(&location, &mut bytes);
                let (latent, rope) = values.split_at_mut(width);
                unpack_row(&bytes, dtype, latent, rope);
            })
        }
    })
}

fn joined<const N: usize>(
    left: View<'_>,
    right: Option<View<'_>>,
    index: impl ExactSizeIterator<Item = [usize; N]> + Clone,
) -> Array2<f64> {
    let left = matrix(left, index.clone());
    right.map_or_else(|| left.clone(), |right| concatenate![Axis(1), left, matrix(right, index)])
}

/// The last-axis rows of `view` at each `index`.
fn matrix<const N: usize>(view: View<'_>, index: impl ExactSizeIterator<Item = [usize; N]>) -> Array2<f64> {
    let mut bytes = Vec::new();
    build(index, view.dim(N), |index, values| view.load_floats(&index, values, &mut bytes))
}

fn build<I>(
    index: impl ExactSizeIterator<Item = I>,
    width: usize,
    mut load: impl FnMut(I, &mut [f32]),
) -> Array2<f64> {
    let mut matrix = Array2::zeros((index.len(), width));
    let mut values = vec![0.0; width];
    for (index, mut row) in index.zip(matrix.rows_mut()) {
        load(index, &mut values);
        row.iter_mut().zip(&values).for_each(|(wide, &value)| *wide = f64::from(value));
    }
    matrix
}
