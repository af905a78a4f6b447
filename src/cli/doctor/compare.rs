//! How an output must agree with the reference's, a row of its last axis at a time.

use std::collections::HashSet;

use crate::memory::Tensor;

#[derive(Clone, Copy)]
pub(super) enum Match {
    /// Bit for bit.
    Exact,
    /// Within this fraction of the row's largest value. At most -1e38 stands for -inf, and NaN matches NaN.
    Close(f32),
    /// The same, in any order and up to a positive factor.
    Scores(f32),
    /// A set of positions, then -1. This fraction of them may differ, for scores that tie after rounding.
    Positions(f32),
}

impl Match {
    /// The largest error, or the first row that is wrong.
    pub fn compare(self, got: &Tensor, wanted: &Tensor) -> Result<f32, String> {
        let dtype = got.dtype();
        let width = got.shape()[got.shape().len() - 1];
        let rows = got.bytes().chunks(width * dtype.size()).zip(wanted.bytes().chunks(width * dtype.size()));
        let floats = |bytes: &[u8]| {
            let mut values = vec![0.0; width];
            dtype.decode(bytes, &mut values);
            values.into_iter().map(|value| if value <= -1e38 { f32::NEG_INFINITY } else { value }).collect()
        };
        rows.enumerate().try_fold(0.0f32, |worst, (row, (got, wanted))| {
            let error = match self {
                Self::Exact => exact(got, wanted, dtype.size()),
                Self::Close(limit) => close(floats(got), floats(wanted), limit),
                Self::Scores(limit) => close(ranked(floats(got)), ranked(floats(wanted)), limit),
                Self::Positions(limit) => {
                    positions(bytemuck::cast_slice(got), bytemuck::cast_slice(wanted), limit)
                }
            };
            error.map(|error| worst.max(error)).map_err(|fault| format!("row {row}: {fault}"))
        })
    }
}

fn exact(got: &[u8], wanted: &[u8], size: usize) -> Result<f32, String> {
    match got.chunks(size).zip(wanted.chunks(size)).enumerate().find(|(_, (got, wanted))| got != wanted) {
        Some((at, (got, wanted))) => {
            Err(format!("element {at} has bytes {got:02x?}, expected {wanted:02x?}"))
        }
        None => Ok(0.0),
    }
}

fn peak(values: &[f32]) -> f32 {
    values
        .iter()
        .filter(|value| value.is_finite())
        .fold(f32::MIN_POSITIVE, |peak, value| peak.max(value.abs()))
}

fn close(got: Vec<f32>, wanted: Vec<f32>, limit: f32) -> Result<f32, String> {
    let peak = peak(&wanted);
    got.iter().zip(&wanted).enumerate().try_fold(0.0f32, |worst, (at, (got, wanted))| {
        let same = got == wanted || (got.is_nan() && wanted.is_nan());
        let error = if same { 0.0 } else { (got - wanted).abs() / peak };
        if error <= limit {
            Ok(worst.max(error))
        } else {
            Err(format!("element {at} is {got}, expected {wanted}"))
        }
    })
}

fn ranked(mut scores: Vec<f32>) -> Vec<f32> {
    scores.sort_by(|a, b| b.total_cmp(a));
    let peak = peak(&scores);
    scores.into_iter().map(|score| score / peak).collect()
}

fn positions(got: &[i32], wanted: &[i32], limit: f32) -> Result<f32, String> {
    let count = wanted.iter().take_while(|&&position| position >= 0).count();
    if got[..count].iter().any(|&position| position < 0)
        || got[count..].iter().any(|&position| position != -1)
    {
        return Err(format!("expected {count} positions and then only -1"));
    }
    let chosen: HashSet<_> = got[..count].iter().collect();
    let missing = wanted[..count].iter().filter(|position| !chosen.contains(position)).count();
    let error = missing as f32 / count.max(1) as f32;
    if error <= limit { Ok(error) } else { Err(format!("{missing} of {count} positions are missing")) }
}
