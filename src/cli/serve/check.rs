//! Compares a request's outputs with expected ones, token by token.

use std::fmt;

use serde::Serialize;

use crate::memory::{DType, Tensor};
use crate::plan::{CacheFormat, LayerConfig};

/// How far a run may be from an answer computed on the unrounded inputs.
#[derive(Clone, Copy, Serialize)]
pub(in crate::cli) struct Tolerance {
    /// A token's largest error, as a share of its largest expected value.
    max_error: f32,
    /// The least share of a token's expected keys that it must select.
    min_overlap: f32,
}

impl Tolerance {
    /// For a run on inputs of the types `sources`, against an answer stored as `answer`.
    pub fn new(config: &LayerConfig, sources: &[DType], answer: DType) -> Self {
        let rounds = |&source: &DType| {
            matches!(
                (source, config.dtype),
                (DType::F32, DType::Bf16 | DType::F16) | (DType::F16, DType::Bf16)
            )
        };
        let rounds_inputs = sources.iter().any(rounds);
        let max_error = if rounds_inputs || config.kv_cache == CacheFormat::Int8 {
            0.05
        } else if config.dtype == DType::F32 && answer == DType::F32 {
            0.0001
        } else {
            0.015
        };
        // Rounded index keys reorder the scores near the cut.
        let min_overlap = if rounds_inputs || config.index_cache == CacheFormat::Int8 { 0.85 } else { 1.0 };
        Self { max_error, min_overlap }
    }

    /// Whether a right run may select other keys than the answer's, and so give another output.
    pub fn allows_other_keys(&self) -> bool {
        self.min_overlap < 1.0
    }
}

/// A token's result, and what it should be.
pub(in crate::cli) struct Pair<'a> {
    /// A tensor, and the token's row in it.
    pub got: (&'a Tensor, usize),
    pub expected: (&'a Tensor, usize),
}

impl Pair<'_> {
    fn bytes(&self) -> [(DType, &[u8]); 2] {
        [self.got, self.expected].map(|(tensor, row)| {
            let width = tensor.bytes().len() / tensor.shape()[0];
            (tensor.dtype(), &tensor.bytes()[row * width..][..width])
        })
    }

    /// Each side's selected keys, in order.
    fn keys(&self) -> [Vec<i32>; 2] {
        self.bytes().map(|(_, row)| {
            let mut keys = bytemuck::pod_collect_to_vec::<u8, i32>(row);
            keys.retain(|&key| key >= 0);
            keys.sort_unstable();
            keys
        })
    }

    fn values(&self) -> [Vec<f32>; 2] {
        self.bytes().map(|(dtype, row)| {
            let mut values = vec![0.0; row.len() / dtype.size()];
            dtype.decode(row, &mut values);
            values
        })
    }
}

/// What the comparison of one request has found so far.
#[derive(Serialize)]
pub(in crate::cli) struct Check {
    pub passed: bool,
    tokens: usize,
    /// Tokens with the expected top-k set; null if none was given.
    same_topk: Option<usize>,
    /// The worst token's error; null if no output was compared.
    max_error: Option<f32>,
    failed_tokens: usize,
    first_failure: Option<String>,
    tolerance: Tolerance,
}

impl Check {
    pub fn new(tolerance: Tolerance) -> Self {
        Self {
            passed: true,
            tokens: 0,
            same_topk: None,
            max_error: None,
            failed_tokens: 0,
            first_failure: None,
            tolerance,
        }
    }

    pub fn token(&mut self, position: usize, topk: Option<Pair<'_>>, out: Option<Pair<'_>>) {
        self.token_with_fallback(position, topk, out, None);
    }

    /// Other keys give another output. So where the selections differ, `fallback` is compared in place of `out`.
    pub fn token_with_fallback(
        &mut self,
        position: usize,
        topk: Option<Pair<'_>>,
        out: Option<Pair<'_>>,
        fallback: Option<Pair<'_>>,
    ) {
        self.tokens += 1;
        let common = topk.as_ref().map_or(1.0, overlap);
        if topk.is_some() {
            *self.same_topk.get_or_insert(0) += usize::from(common == 1.0);
        }
        let fault = if common < self.tolerance.min_overlap {
            Some(format!("`topk` has only {:.1}% of its keys in common", common * 100.0))
        } else {
            let compared = if common == 1.0 { out } else { fallback };
            compared.and_then(|out| self.output_fault(&out))
        };
        if let Some(fault) = fault {
            self.passed = false;
            self.failed_tokens += 1;
            self.first_failure.get_or_insert_with(|| format!("token {position}: {fault}"));
        }
    }

    fn output_fault(&mut self, out: &Pair<'_>) -> Option<String> {
        let (error, head) = worst_error(out);
        self.max_error = Some(self.max_error.unwrap_or(0.0).max(error));
        (error > self.tolerance.max_error).then(|| {
            format!("`out` of head {head} is off by {:.3}% of the token's largest value", error * 100.0)
        })
    }
}

/// The share of keys that two selections have in common; 1 only if they are the same set.
fn overlap(topk: &Pair<'_>) -> f32 {
    let [mut got, expected] = topk.keys();
    if got == expected {
        return 1.0;
    }
    let size = got.len().max(expected.len());
    got.dedup();
    got.iter().filter(|key| expected.binary_search(key).is_ok()).count() as f32 / size as f32
}

/// The largest error as a share of the largest expected value, and its head. Infinite where only one side is NaN.
fn worst_error(out: &Pair<'_>) -> (f32, usize) {
    let [got, expected] = out.values();
    let largest =
        expected.iter().filter(|x| x.is_finite()).fold(f32::MIN_POSITIVE, |max, x| max.max(x.abs()));
    let error = |(&got, &expected): (&f32, &f32)| match (got - expected).abs() {
        _ if got == expected || (got.is_nan() && expected.is_nan()) => 0.0,
        error if error.is_nan() => f32::INFINITY,
        error => error,
    };
    let errors = got.iter().zip(&expected).map(error).enumerate();
    let (place, worst) = errors.max_by(|(_, a), (_, b)| a.total_cmp(b)).unwrap_or_default();
    let latent_dim = out.got.0.shape()[2];
    (worst / largest, place / latent_dim)
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(first) = &self.first_failure {
            return write!(f, "MISMATCH in {} of {} tokens; {first}", self.failed_tokens, self.tokens);
        }
        f.write_str("matches")?;
        if let Some(same) = self.same_topk {
            write!(f, "; the same top-k set in {same} of {} tokens", self.tokens)?;
        }
        if let Some(error) = self.max_error {
            write!(
                f,
                "; largest error {:.4}% (limit {:.2}%)",
                error * 100.0,
                self.tolerance.max_error * 100.0
            )?;
        }
        Ok(())
    }
}
