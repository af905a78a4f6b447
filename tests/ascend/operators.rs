//! Attention and the indexers against the reference, on each installation.

use ascend_sfa::backend::{Attend, Backend, IndexKeys, MainKeys, Rows, Select, Visible, reference};
use ascend_sfa::memory::{DType, Tensor};
use fastrand::Rng;

use crate::emulator::Emulator;
use crate::emulator::Package::{BuiltIn, V023, V035};
use crate::rig::{Strides, assert_close, compare, ints, npu, uniform, unwritten};

const PAGES: usize = 8;
const TOPK: usize = 12;
/// Queries and keys of each row: one without queries, one without keys, and one with fewer keys than queries.
const ROWS: [(i32, i32); 5] = [(2, 40), (0, 9), (1, 0), (3, 2), (1, 17)];
/// Two of them lie past the last row.
const TOKENS: usize = 9;

fn tables(rows: &[(i32, i32)]) -> [Tensor; 3] {
    let table = [5, 0, 7, 6, -1, -1, -1, -1, -1, 2, -1, -1, 3, 1, -1];
    let ends: Vec<i32> = (1..=rows.len()).map(|end| rows[..end].iter().map(|row| row.0).sum()).collect();
    let lens: Vec<_> = rows.iter().map(|row| row.1).collect();
    [ints(&[rows.len(), 3], &table[..rows.len() * 3]), ints(&[rows.len()], &ends), ints(&[rows.len()], &lens)]
}

/// Each token's row, and the keys that it sees.
fn visible(rows: &[(i32, i32)], causal: bool) -> (Vec<i32>, Vec<i32>) {
    let tokens = rows.iter().zip(0..).flat_map(|(&(queries, len), row)| {
        (1..=queries).map(move |i| (row, if causal { (len - queries + i).max(0) } else { len }))
    });
    tokens.chain(std::iter::repeat((0, 0))).take(TOKENS).unzip()
}

#[derive(Clone, Copy)]
struct Attention {
    dtype: DType,
    heads: [usize; 2],
    rope: usize,
    int8: bool,
    lse: bool,
}

impl Attention {
    fn check(self, backend: &mut dyn Backend, rows: &[(i32, i32)]) {
        let (Self { dtype, heads: [groups, heads], rope, int8, lse }, rng) = (self, &mut Rng::with_seed(2));
        let mut keys = uniform(dtype, &[PAGES * 16, 512], rng);
        let rope_keys = uniform(dtype, &[PAGES, 16, rope], rng);
        if int8 {
            let mut packed = unwritten(DType::I8, &[PAGES * 16, 528 + 2 * rope]);
            let rope = Tensor::from_bytes(dtype, &[PAGES * 16, rope], rope_keys.bytes()).unwrap();
            reference().pack_int8(packed.view_mut(), keys.view(), rope.view()).unwrap();
            keys = packed;
        }
        let keys = Tensor::from_bytes(keys.dtype(), &[PAGES, 16, keys.shape()[1]], keys.bytes()).unwrap();
        let mut indices = Vec::new();
        for (token, count) in visible(rows, !lse).1.into_iter().enumerate() {
            // The second token has keys but selects none, as on a shard.
            indices.extend(rng.choose_multiple(0..count, if token == 1 { 0 } else { TOPK }));
            indices.resize((token + 1) * TOPK, -1);
        }
        let (shape, [table, ends, lens]) = ([TOKENS, groups, heads, 512], tables(rows));
        let (q_nope, q_rope) =
            (uniform(dtype, &shape, rng), uniform(dtype, &[TOKENS, groups, heads, rope], rng));
        let (out, out_lse) = (unwritten(dtype, &shape), unwritten(DType::F32, &shape[..3]));
        compare(
            backend,
            &[
                out,
                out_lse,
                q_nope,
                q_rope,
                keys,
                rope_keys,
                ints(&[TOKENS, TOPK], &indices),
                table,
                ends,
                lens,
            ],
            |on,
             [
                out,
                out_lse,
                q_nope,
                q_rope,
                keys,
                rope_keys,
                indices,
                block_table,
                cum_query_lens,
                seq_lens,
            ]| {
                let plain = MainKeys::Plain { latent: keys, rope: (rope > 0).then_some(rope_keys) };
                on.attend(&Attend {
                    q_nope,
                    q_rope: (rope > 0).then_some(q_rope),
                    cache: if int8 { MainKeys::Packed(keys) } else { plain },
                    indices,
                    rows: Rows::new(block_table, cum_query_lens, seq_lens),
                    causal: !lse,
                    scale: 0.1,
                    out,
                    lse: lse.then_some(out_lse),
                })
            },
            |case, found, expected| {
                // Probabilities, dequantised keys and the output are each rounded to 16 bits.
                let step = if dtype == DType::Bf16 { 4e-3 } else { 5e-4 };
                assert_close(&found[0], &expected[0], 3.0 * step, case);
                if lse {
                    assert_close(&found[1], &expected[1], if int8 { 3.0 * step } else { 1e-4 }, case);
                }
            },
        );
    }
}

#[test]
fn attention_matches_the_reference() {
    let _emulator = Emulator::start();
    for (package, kernels) in [(V035, true), (V035, false), (V023, true), (V023, false), (BuiltIn, true)] {
        let mut backend = npu(package, kernels).backend();
        for (int8, lse) in [(false, false), (false, true), (true, false), (true, true)] {
            let case = Attention {
                dtype: DType::Bf16,
                heads: [2, 3],
                rope: 64,
                int8,
                lse: lse && package != BuiltIn,
            };
            case.check(backend.as_mut(), &ROWS);
            let rope = if package == V035 { 0 } else { 64 };
            Attention { dtype: DType::F16, heads: [1, 2], rope, ..case }.check(backend.as_mut(), &ROWS);
        }
    }
}

#[test]
fn heads_are_padded_to_a_count_that_the_operator_takes() {
    let _emulator = Emulator::start();
    for kernels in [true, false] {
        let case = Attention { dtype: DType::Bf16, heads: [3, 22], rope: 64, int8: false, lse: true };
        case.check(npu(V035, kernels).backend().as_mut(), &ROWS[..1]);
    }
}

#[derive(Clone, Copy)]
struct Indexing {
    heads: usize,
    weights: DType,
    int8: bool,
    scores: bool,
    own_counts: bool,
}

impl Indexing {
    fn check(self, backend: &mut dyn Backend, rows: &[(i32, i32)]) {
        let (Self { heads, weights, int8, scores, own_counts }, rng) = (self, &mut Rng::with_seed(3));
        let keys = uniform(if int8 { DType::I8 } else { DType::Bf16 }, &[PAGES, 16, 128], rng);
        let scales = crate::rig::floats(DType::F16, &[PAGES, 16, 1], || 0.01 + 0.01 * rng.f32());
        let (q, weights) =
            (uniform(DType::Bf16, &[TOKENS, heads, 128], rng), uniform(weights, &[TOKENS, heads], rng));
        let ((row_of, seen), [table, ends, lens]) = (visible(rows, false), tables(rows));
        let counts: Vec<_> = seen.iter().map(|&len| rng.i32(len / 2..=len)).collect();
        let (counts, row_of) = (ints(&[TOKENS], &counts), ints(&[TOKENS], &row_of));
        let outputs = |topk| (unwritten(DType::I32, &[TOKENS, topk]), unwritten(DType::F32, &[TOKENS, topk]));
        let (indices, values) = outputs(TOPK);
        let mut tensors = [indices, values, q, weights, keys, scales, table, ends, lens, counts, row_of];
        let select = |with_scores: bool| {
            move |on: &mut dyn Backend, views: [ascend_sfa::memory::View<'_>; 11]| {
                let [
                    indices,
                    values,
                    q,
                    weights,
                    keys,
                    scales,
                    block_table,
                    cum_query_lens,
                    seq_lens,
                    counts,
                    rows,
                ] = views;
                on.select(&Select {
                    q,
                    weights,
                    cache: IndexKeys { keys, scales: int8.then_some(scales) },
                    rows: Rows::new(block_table, cum_query_lens, seq_lens),
                    visible: own_counts.then_some(Visible { counts, rows }),
                    indices,
                    scores: with_scores.then_some(values),
                    planned_pairs: 0,
                })
            }
        };
        // With room for every key, the reference lists each one's score by position.
        let narrow = tensors.clone();
        (tensors[0], tensors[1]) = outputs(40);
        let [_, all, ..] = Strides::Dense.run(reference().as_mut(), &tensors, select(true)).unwrap();
        let all = all.to_f32();
        let largest =
            all.iter().filter(|score| score.is_finite()).fold(0.0f32, |peak, score| peak.max(score.abs()));
        // The int8 indexers round to f16 on the way, and divide by 1024.
        let (slack, factor) = if int8 { (largest * 2e-3, 1024.0) } else { (largest * 1e-5, 1.0) };

        compare(backend, &narrow, select(scores), |case, [indices, values, ..], _| {
            let (indices, values) = (indices.as_slice::<i32>().unwrap(), values.to_f32());
            for (token, all) in all.chunks(40).enumerate() {
                let (row, values) = (&indices[token * TOPK..][..TOPK], &values[token * TOPK..][..TOPK]);
                let mut best: Vec<_> = all.iter().copied().filter(|score| score.is_finite()).collect();
                best.sort_by(|a, b| b.total_cmp(a));
                let (chosen, rest) = row.split_at(best.len().min(TOPK));
                let distinct = chosen.iter().enumerate().all(|(i, x)| !chosen[..i].contains(x));
                assert!(distinct && rest.iter().all(|&x| x == -1), "{case}: token {token} has {row:?}");
                for (&x, &value) in chosen.iter().zip(values) {
                    let score = all[x as usize];
                    assert!(score >= best[chosen.len() - 1] - slack, "{case}: token {token} chose {x}");
                    let close = (value * factor - score).abs() <= slack + score.abs() / 256.0;
                    assert!(!scores || close, "{case}: token {token} scored {x} as {value}, not {score}");
                }
                assert!(
                    !scores || values[chosen.len()..].iter().all(|&value| value == f32::NEG_INFINITY),
                    "{case}"
                );
            }
        });
    }
}

#[test]
fn indexers_choose_the_best_keys() {
    let _emulator = Emulator::start();
    for package in [V035, V023, BuiltIn] {
        let mut backend = npu(package, false).backend();
        for (int8, own_counts) in [(false, false), (false, true), (true, false), (true, true)] {
            let case = Indexing { heads: 5, weights: DType::F32, int8, scores: false, own_counts };
            case.check(backend.as_mut(), &ROWS);
            let scores = matches!((package, int8), (V035, true) | (V023, false));
            Indexing { heads: 32, weights: DType::Bf16, scores, ..case }.check(backend.as_mut(), &ROWS);
        }
    }
}

#[test]
fn outputs_are_written_when_no_row_has_keys() {
    let _emulator = Emulator::start();
    for (package, kernels) in [(V035, true), (V023, false)] {
        let mut backend = npu(package, kernels).backend();
        for rows in [&[][..], &[(2, 0), (1, 0)]] {
            for lse in [false, true] {
                Attention { dtype: DType::Bf16, heads: [1, 2], rope: 64, int8: false, lse }
                    .check(backend.as_mut(), rows);
            }
            let case = Indexing {
                heads: 4,
                weights: DType::Bf16,
                int8: package == V035,
                scores: true,
                own_counts: false,
            };
            case.check(backend.as_mut(), rows);
        }
    }
}
