//! On one SIMD level, no bit of a result depends on how the work is cut up or stored.

use std::ops::Range;

use ascend_sfa::memory::{DType, Tensor};
use fastrand::Rng;

use crate::case::{Attending, Indexing, Layout, Strides, generated, take, uniform};
use crate::glue::merge;
use crate::{all_backends, cpu, levels};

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

/// Some heads of the second token of a tensor `[T,1,H,..]`, as `[1,groups,heads/groups,..]`.
fn some_heads(all: &Tensor, heads: Range<usize>, groups: usize) -> Tensor {
    let token = take(all, [1]);
    let size = token.bytes().len() / all.shape()[2];
    let shape = [&[1, groups, heads.len() / groups], &all.shape()[3..]].concat();
    Tensor::from_bytes(all.dtype(), &shape, &token.bytes()[heads.start * size..heads.end * size]).unwrap()
}

#[test]
fn a_head_has_the_same_bits_whichever_heads_and_queries_come_with_it() {
    let rng = &mut Rng::with_seed(14);
    for int8 in [false, true] {
        let mut case = Attending::new(Layout::of(&[(3, 200)]), DType::F32, [1, 128, 150, 8, 190], rng);
        case.causal = false;
        case.int8 = int8;
        for mut backend in all_backends() {
            let (out, lse) = case.run(&mut *backend);
            for (heads, groups) in [(127..128, 1), (8..16, 1), (5..21, 2), (37..61, 3), (64..128, 8)] {
                let cut = |all| some_heads(all, heads.clone(), groups);
                let part = Attending {
                    layout: Layout::of(&[(1, 200)]),
                    q_nope: cut(&case.q_nope),
                    rope: case.rope.as_ref().map(|(q, keys)| (cut(q), keys.clone())),
                    indices: take(&case.indices, [1]),
                    ..case.clone()
                };
                assert!(
                    part.run(&mut *backend) == (cut(&out), cut(&lse)),
                    "{}: {heads:?}",
                    backend.describe()
                );
            }
        }
    }
}

#[test]
fn a_merged_head_has_the_same_bits_alone_and_beside_empty_parts() {
    const HEADS: usize = 2 * 128;
    const WIDTH: usize = 21;
    let rng = &mut Rng::with_seed(15);
    let parts = generated(DType::F32, &[3, 2, 128, WIDTH], || uniform(rng));
    let part_lse = generated(DType::F32, &[3, HEADS], || uniform(rng)).to_f32();
    let (out, lse) = merge(&parts, &part_lse);
    let rows = Tensor::from_bytes(DType::F32, &[3 * HEADS, 1, 1, WIDTH], parts.bytes()).unwrap();
    for head in [0, 131, 255] {
        let picks = [head, 7, HEADS + head, 2 * HEADS + head];
        let mut own_lse = picks.map(|pick| part_lse[pick]);
        own_lse[1] = f32::NEG_INFINITY;
        let expected = (out[head * WIDTH..][..WIDTH].to_vec(), vec![lse[head]]);
        assert_eq!(merge(&take(&rows, picks), &own_lse), expected);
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
