//! Few keys chosen from many, by many heads, are first estimated with integers. No bit may show it.

use ascend_sfa::memory::{DType, Tensor};
use fastrand::Rng;

use crate::case::{Indexing, Layout, Strides, floats, generated, ints, set, tying, uniform};
use crate::{cpu, levels};

/// The `k` best of each query's scores, by sorting, as positions in ascending order and their scores.
fn best_by_sorting(all: &Tensor, k: usize) -> (Tensor, Tensor) {
    let mut positions = Vec::new();
    let mut scores = Vec::new();
    for row in all.to_f32().chunks(all.shape()[1]) {
        let mut order: Vec<_> = (0..row.len()).collect();
        order.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
        order[..k].sort_unstable();
        positions.extend(order[..k].iter().map(|&x| x as i32));
        scores.extend(order[..k].iter().map(|&x| row[x]));
    }
    let shape = [all.shape()[0], k];
    (ints(&shape, &positions), floats(DType::F32, &shape, &scores))
}

/// Compares with a selection of every key, which is never screened. Each query must see `topk` keys.
fn check(case: &Indexing, context: &str) {
    for level in levels() {
        let all = Indexing { topk: case.layout.keys(), ..case.clone() }.run(&mut *cpu(level, 1)).1;
        let expected = best_by_sorting(&all, case.topk);
        // A new backend each time, since a used one may have paused its screening.
        assert!(case.run(&mut *cpu(level, 2)) == expected, "{level}: {context}");
        let without_scores = case.select(&mut *cpu(level, 1), false).unwrap().0;
        assert!(without_scores == expected.0, "{level}: {context}, without scores");
    }
}

fn random_case(rng: &mut Rng) -> Indexing {
    Indexing::new(Layout::of(&[(2, 900)]), DType::F32, [32, 32, 20], || uniform(rng))
}

fn scaled(tensor: &Tensor, factor: f32) -> Tensor {
    let values: Vec<_> = tensor.to_f32().iter().map(|value| value * factor).collect();
    floats(tensor.dtype(), tensor.shape(), &values)
}

#[test]
fn the_selection_is_that_of_the_f32_scores_in_every_type_and_size() {
    let rng = &mut Rng::with_seed(50);
    let cases = [
        (DType::Bf16, [64, 128, 24], false, Layout::of(&[(1, 1700)])),
        (DType::F16, [33, 32, 9], true, Layout::of(&[(2, 800), (1, 30), (18, 750)])),
        (DType::F32, [56, 96, 1], false, Layout { strides: Strides::Spread, ..Layout::of(&[(2, 600)]) }),
    ];
    for (dtype, sizes, int8, layout) in cases {
        let case = Indexing { int8, ..Indexing::new(layout, dtype, sizes, || uniform(rng)) };
        check(&case, &format!("{sizes:?}"));
    }
}

#[test]
fn keys_too_alike_for_integers_are_told_apart() {
    let rng = &mut Rng::with_seed(51);
    // More keys than one run of rescoring holds.
    let mut case = Indexing::new(Layout::of(&[(1, 5000)]), DType::F32, [64, 32, 192], || uniform(rng));
    let common = generated(DType::F32, &[32], || uniform(rng)).to_f32();
    for spread in [0.0, 1e-4, 1e-2] {
        let keys: Vec<_> = (0..5000 * 32).map(|i| common[i % 32] + spread * uniform(rng)).collect();
        case.keys = floats(DType::F32, &[5000, 32], &keys);
        check(&case, &format!("spread {spread}"));
    }
    check(&Indexing::new(Layout::of(&[(2, 900)]), DType::Bf16, [32, 32, 20], || tying(rng)), "ties");
}

#[test]
fn extreme_magnitudes_select_as_in_f32() {
    let rng = &mut Rng::with_seed(52);
    let case = random_case(rng);
    for factor in [0.0, 1e-42, 1e-23, 1e-9, 1e8, 1e19, 1e37] {
        check(&Indexing { q: scaled(&case.q, factor), ..case.clone() }, &format!("queries of {factor}"));
        check(&Indexing { keys: scaled(&case.keys, factor), ..case.clone() }, &format!("keys of {factor}"));
        let weights = scaled(&case.weights, factor);
        check(&Indexing { weights, ..case.clone() }, &format!("weights of {factor}"));
    }
}

#[test]
fn one_wild_value_changes_nothing_for_the_other_keys() {
    let rng = &mut Rng::with_seed(53);
    for value in [1e5, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -f32::NAN] {
        let mut case = random_case(rng);
        set(&mut case.keys, 500 * 32 + 7, value);
        check(&case, &format!("{value} in a key"));
        let mut case = random_case(rng);
        set(&mut case.q, 5, value);
        set(&mut case.weights, 32 + 5, value);
        check(&case, &format!("{value} in a head and in a weight"));
    }
}

/// Every value rounds against the best key and for the next, which uses up 86% of the error bound on both.
#[test]
fn the_worst_rounding_does_not_lose_the_best_key() {
    const KEYS: usize = 600;
    let vector =
        |first: f32, second: f32, last: f32| [vec![first; 63], vec![second; 63], vec![0.0, last]].concat();
    // The head and the longest key have a norm of 32000, so that values are rounded as they stand.
    let rest = 32000f64.powi(2) - 63.0 * (2790.49f64.powi(2) + 2790.51f64.powi(2));
    let head = vector(2790.49, 2790.51, rest.sqrt() as f32);
    let mut keys = vec![vector(0.0, 0.0, -32000.0); KEYS];
    keys[100] = vector(-2789.49, 2790.51, 6000.0);
    keys[300] = vector(2790.49, -2789.51, 6004.0);
    let case = Indexing {
        q: floats(DType::F32, &[1, 64, 128], &head.repeat(64)),
        keys: floats(DType::F32, &[KEYS, 128], &keys.concat()),
        ..Indexing::new(Layout::of(&[(1, KEYS)]), DType::F32, [64, 128, 1], || 1.0)
    };
    for level in levels() {
        assert_eq!(case.run(&mut *cpu(level, 1)).0.as_slice::<i32>().unwrap(), [300], "{level}");
    }
}
