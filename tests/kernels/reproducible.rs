//! On one SIMD level, no bit of a result depends on how the work is cut up or stored.

use ascend_sfa::memory::DType;
use fastrand::Rng;

use crate::case::{Attending, Indexing, Layout, Strides, take, uniform};
use crate::{cpu, levels};

fn stored_otherwise(layout: &Layout) -> Layout {
    Layout { block_size: 7, strides: Strides::Spread, seed: 99, rows: layout.rows.clone() }
}

#[test]
fn scores_do_not_depend_on_threads_pages_or_the_rest_of_the_batch() {
    let rng = &mut Rng::with_seed(10);
    let case = Indexing::new(Layout::of(&[(11, 900), (1, 450)]), DType::F32, [35, 21, 900], || uniform(rng));
    for level in levels() {
        let expected = case.run(&mut *cpu(level, 1));
        assert!(case.run(&mut *cpu(level, 5)) == expected, "{level}: threads");
        let moved = Indexing { layout: stored_otherwise(&case.layout), ..case.clone() };
        assert!(moved.run(&mut *cpu(level, 2)) == expected, "{level}: pages");

        let (q, weights) = (take(&case.q, [9]), take(&case.weights, [9]));
        let alone = Indexing { layout: Layout::of(&[(1, 899)]), q, weights, ..case.clone() };
        assert!(alone.run(&mut *cpu(level, 2)).1 == take(&expected.1, [9]), "{level}: batch");
    }
}

#[test]
fn a_key_scores_the_same_at_every_place_in_a_tile() {
    let rng = &mut Rng::with_seed(11);
    let mut case = Indexing::new(Layout::of(&[(1, 203)]), DType::F32, [40, 150, 203], || uniform(rng));
    case.keys = take(&case.keys, [0; 203]);
    for level in levels() {
        let scores = case.run(&mut *cpu(level, 1)).1.to_f32();
        assert!(scores[0] != 0.0 && scores == [scores[0]; 203], "{level}");
    }
}

#[test]
fn attention_does_not_depend_on_threads_pages_or_the_rest_of_the_batch() {
    let rng = &mut Rng::with_seed(12);
    let case = Attending::new(Layout::of(&[(4, 700), (1, 0)]), DType::F32, [1, 40, 50, 8, 650], rng);
    for level in levels() {
        let expected = case.run(&mut *cpu(level, 1));
        // Two threads take whole queries, and seven share each one's keys.
        for threads in [2, 7] {
            assert!(case.run(&mut *cpu(level, threads)) == expected, "{level}: {threads} threads");
        }
        let alone = Attending {
            layout: stored_otherwise(&Layout::of(&[(1, 700)])),
            q_nope: take(&case.q_nope, [3]),
            rope: case.rope.as_ref().map(|(q, keys)| (take(q, [3]), keys.clone())),
            indices: take(&case.indices, [3]),
            ..case.clone()
        };
        assert!(alone.run(&mut *cpu(level, 2)).0 == take(&expected.0, [3]), "{level}: batch and pages");
    }
}

#[test]
fn a_selection_too_large_for_one_wave_equals_its_parts() {
    let rng = &mut Rng::with_seed(13);
    // The largest K leaves room for 31 queries in a wave.
    let case = Indexing::new(Layout::of(&[(33, 40)]), DType::Bf16, [2, 4, 1 << 16], || uniform(rng));
    let backend = &mut *cpu(levels()[0], 2);
    let (q, weights) = (take(&case.q, 29..33), take(&case.weights, 29..33));
    let end = Indexing { layout: Layout::of(&[(4, 40)]), q, weights, ..case.clone() };
    let (indices, scores) = case.run(backend);
    assert!(end.run(backend) == (take(&indices, 29..33), take(&scores, 29..33)));
}
