//! Each SIMD level against the reference, at sizes around every tile, panel, slab and block boundary.

use ascend_sfa::backend::reference;
use ascend_sfa::memory::{DType, Tensor};
use fastrand::Rng;

use crate::case::{Attending, Indexing, Layout, Strides, floats, generated, ints, set, tying, uniform};
use crate::{assert_close, cpu_backends};

const FLOATS: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];
const HEADS: [usize; 9] = [1, 3, 8, 9, 16, 17, 32, 40, 65];
const WIDTHS: [usize; 10] = [1, 5, 16, 31, 48, 128, 143, 144, 147, 301];

fn pick<const N: usize>(rng: &mut Rng, choices: [usize; N]) -> usize {
    choices[rng.usize(..N)]
}

fn random_layout(rng: &mut Rng) -> Layout {
    let mut rows: Vec<_> = (0..3).map(|_| (rng.usize(..3), pick(rng, [0, 1, 2, 13, 95, 96, 97]))).collect();
    rows.insert(rng.usize(..3), (rng.usize(1..3), rng.usize(150..250)));
    let strides = [Strides::Dense, Strides::Padded, Strides::Spread][rng.usize(..3)];
    Layout { rows, block_size: pick(rng, [1, 3, 16, 128]), strides, seed: rng.u64(..) }
}

/// Compares scores within `tolerance`, and positions exactly.
fn check_selection(case: &Indexing, tolerance: f32) {
    let (indices, scores) = case.run(&mut *reference());
    for mut backend in cpu_backends() {
        let context = format!("{}: {case:?}", backend.describe());
        let (our_indices, our_scores) = case.run(&mut *backend);
        assert_eq!(our_indices.as_slice::<i32>(), indices.as_slice(), "{context}");
        assert_close(&our_scores.to_f32(), &scores.to_f32(), tolerance, &context);
        assert_eq!(case.select(&mut *backend, false).unwrap().0, indices, "without scores, {context}");
    }
}

fn check_attention(case: &Attending) {
    let (out, lse) = case.run(&mut *reference());
    // One unit in the last place of the 16-bit types.
    let tolerance = match out.dtype() {
        DType::Bf16 => 1.0 / 128.0,
        DType::F16 => 1.0 / 1024.0,
        _ => 1e-5,
    };
    for mut backend in cpu_backends() {
        let context = format!("{}: {case:?}", backend.describe());
        let (our_out, our_lse) = case.run(&mut *backend);
        assert_close(&our_out.to_f32(), &out.to_f32(), tolerance, &context);
        assert_close(&our_lse.to_f32(), &lse.to_f32(), 1e-5, &context);
    }
}

#[test]
fn index_scores_match_in_every_type_and_size() {
    let rng = &mut Rng::with_seed(1);
    for i in 0..24 {
        let sizes = [HEADS[i % HEADS.len()], WIDTHS[i % WIDTHS.len()], 250];
        let mut case = Indexing::new(random_layout(rng), FLOATS[i / 2 % 3], sizes, || uniform(rng));
        case.int8 = i % 4 == 3;
        if rng.bool() {
            case.weights = generated(DType::F32, case.weights.shape(), || uniform(rng));
        }
        check_selection(&case, 1e-5);
    }
}

#[test]
fn tied_scores_select_exactly_the_same_keys() {
    let rng = &mut Rng::with_seed(2);
    for i in 0..18 {
        let sizes = [pick(rng, [1, 2, 17, 33]), rng.usize(1..5), pick(rng, [1, 2, 12, 96, 149])];
        let mut case = Indexing::new(random_layout(rng), FLOATS[i % 3], sizes, || tying(rng));
        if rng.bool() {
            let lens = case.layout.rows.iter().flat_map(|&(queries, len)| vec![len as i32; queries]);
            case.counts = Some(lens.map(|len| rng.i32(0..=len)).collect());
        }
        check_selection(&case, 0.0);
    }
}

#[test]
fn the_best_keys_are_found_however_the_scores_are_spread() {
    const KEYS: usize = 6000;
    // At this K a sample of every fifth score guesses the cut-off. The first two patterns mislead it both ways.
    let patterns: [fn(usize) -> f32; 6] = [
        |x| if x % 5 == 0 { (KEYS + x) as f32 } else { x as f32 },
        |x| if x % 5 == 0 { 0.0 } else { x as f32 },
        |x| x as f32,
        |x| (KEYS - x) as f32,
        |_| 1.0,
        |x| (x * 7919 % 1009) as f32,
    ];
    for pattern in patterns {
        let mut case = Indexing::new(Layout::of(&[(1, KEYS)]), DType::F32, [1, 1, 240], || 1.0);
        case.keys = floats(DType::F32, &[KEYS, 1], &(0..KEYS).map(pattern).collect::<Vec<_>>());
        check_selection(&case, 0.0);
    }
}

#[test]
fn infinite_and_nan_index_keys_rank_as_in_the_reference() {
    for heads in [1, 16, 33] {
        let mut case = Indexing::new(Layout::of(&[(1, 7)]), DType::Bf16, [heads, 1, 5], || 1.0);
        let keys = [f32::NAN, 2.0, f32::INFINITY, f32::NAN, f32::NEG_INFINITY, -0.0, f32::NAN];
        case.keys = floats(DType::Bf16, &[7, 1], &keys);
        assert_eq!(case.run(&mut *reference()).0, ints(&[1, 5], &[0, 1, 2, 4, 5]));
        check_selection(&case, 0.0);
    }
}

#[test]
fn attention_matches_in_every_type_and_size() {
    let rng = &mut Rng::with_seed(3);
    for i in 0..24 {
        let (heads, width) = (HEADS[i % HEADS.len()], WIDTHS[i % WIDTHS.len()]);
        let groups = if heads < 10 { rng.usize(1..4) } else { 1 };
        let sizes = [groups, heads, width, pick(rng, [0, 3, 16, 64]), pick(rng, [1, 7, 110, 230])];
        let mut case = Attending::new(random_layout(rng), FLOATS[i / 2 % 3], sizes, rng);
        (case.int8, case.causal) = (i % 4 == 3, rng.bool());
        check_attention(&case);
    }
}

#[test]
fn both_kernels_match_at_deepseek_sizes() {
    let rng = &mut Rng::with_seed(4);
    check_selection(
        &Indexing::new(Layout::of(&[(2, 200)]), DType::Bf16, [64, 128, 200], || uniform(rng)),
        1e-5,
    );
    let mut case = Attending::new(Layout::of(&[(1, 200)]), DType::Bf16, [1, 32, 512, 64, 200], rng);
    check_attention(&case);
    case.int8 = true;
    check_attention(&case);
}

#[test]
fn logits_far_beyond_the_range_of_exp_are_weighed_correctly() {
    let rng = &mut Rng::with_seed(5);
    for scale in [-64.0, 0.0, 64.0] {
        let mut case = Attending::new(Layout::of(&[(2, 300)]), DType::F32, [1, 5, 9, 1, 300], rng);
        // Exact logits, so that only the softmax is compared.
        let mut exact = |like: &Tensor| generated(DType::F32, like.shape(), || tying(rng));
        (case.q_nope, case.latent, case.scale) = (exact(&case.q_nope), exact(&case.latent), scale);
        case.rope = case.rope.map(|(q, keys)| (exact(&q), exact(&keys)));
        check_attention(&case);
    }
}

#[test]
fn a_nan_reaches_its_own_request_and_no_other() {
    let rng = &mut Rng::with_seed(6);
    let layout = Layout::of(&[(1, 100), (1, 5), (1, 100), (1, 3)]);
    let mut case = Attending::new(layout.clone(), DType::F16, [1, 3, 10, 2, 100], rng);
    case.indices = ints(&[4, 100], &(0..400).map(|i| i % 100).collect::<Vec<_>>());
    // Every key of the first request, so that stale scratch is NaN, and one query of the third.
    (0..100 * 10).for_each(|element| set(&mut case.latent, element, f32::NAN));
    set(&mut case.q_nope, 2 * 3 * 10, f32::NAN);
    let out = case.run(&mut *reference()).0.to_f32();
    let spoilt: Vec<_> =
        out.chunks(10).enumerate().filter(|(_, head)| head[0].is_nan()).map(|(i, _)| i).collect();
    assert_eq!(spoilt, [0, 1, 2, 6]);
    check_attention(&case);

    let mut case = Indexing::new(layout, DType::F16, [3, 10, 4], || tying(rng));
    (0..100 * 10).for_each(|element| set(&mut case.keys, element, f32::NAN));
    check_selection(&case, 0.0);
}

#[test]
fn queries_past_the_last_row_see_no_keys() {
    let rng = &mut Rng::with_seed(7);
    let mut case = Attending::new(Layout::of(&[(3, 20)]), DType::F32, [1, 2, 4, 0, 8], rng);
    let mut indexing = Indexing::new(case.layout.clone(), DType::F32, [2, 4, 8], || tying(rng));
    (case.layout.rows[0].0, indexing.layout.rows[0].0) = (2, 2);
    assert_eq!(case.run(&mut *reference()).1.to_f32()[4..], [f32::NEG_INFINITY; 2]);
    assert_eq!(indexing.run(&mut *reference()).0.to_f32()[16..], [-1.0; 8]);
    check_attention(&case);
    check_selection(&indexing, 0.0);
}
