//! Data movement and the work between shards against the reference, with our kernels and without.

use ascend_sfa::backend::{Backend, MergeCandidates, MergePartials, Shard};
use ascend_sfa::memory::{DType, Tensor};
use fastrand::Rng;

use crate::emulator::{Emulator, Package};
use crate::rig::{assert_close, compare, floats, identical, ints, npu, uniform, unwritten};

fn both_paths(test: impl Fn(&mut dyn Backend, &mut Rng)) {
    let _emulator = Emulator::start();
    for kernels in [true, false] {
        test(npu(Package::V035, kernels).backend().as_mut(), &mut Rng::with_seed(1));
    }
}

#[test]
fn rows_are_copied_gathered_and_scattered() {
    both_paths(|backend, rng| {
        for dtype in [DType::Bf16, DType::F32, DType::I32, DType::I8] {
            for row in [&[][..], &[5], &[2, 3, 4]] {
                let mut rows = |count| uniform(dtype, &[&[count], row].concat(), rng);
                let tensors = [rows(3), rows(3), rows(7), ints(&[3], &[6, 0, 4])];
                compare(backend, &tensors, |on, [a, b, ..]| on.copy(a, b), identical);
                compare(
                    backend,
                    &tensors,
                    |on, [few, _, all, index]| on.gather_rows(few, all, index),
                    identical,
                );
                compare(
                    backend,
                    &tensors,
                    |on, [few, _, all, index]| on.scatter_rows(all, few, index),
                    identical,
                );
            }
        }
    });
}

#[test]
fn slots_are_written_and_negative_ones_skipped() {
    both_paths(|backend, rng| {
        let planes =
            [(DType::Bf16, 512), (DType::Bf16, 64), (DType::I8, 128), (DType::F16, 1), (DType::F32, 3)];
        for pair in planes.windows(2) {
            let mut plane =
                |(dtype, width)| (uniform(dtype, &[3, 16, width], rng), uniform(dtype, &[4, width], rng));
            let ((pages, rows), (more_pages, more_rows)) = (plane(pair[0]), plane(pair[1]));
            let tensors = [pages, rows, more_pages, more_rows, ints(&[4], &[47, -1, 0, 17])];
            compare(
                backend,
                &tensors,
                |on, [a, b, c, d, slots]| on.write_slots(&[(a, b), (c, d)], slots),
                identical,
            );
            compare(backend, &tensors, |on, [_, _, c, d, slots]| on.write_slots(&[(c, d)], slots), identical);
        }
    });
}

#[test]
fn rows_are_quantised_in_the_vendors_layouts() {
    both_paths(|backend, rng| {
        // With 127 / 64 the largest value of every group, no rounding is close to a tie. The last row is all
        // zero.
        let mut exact = |dtype, width: usize| {
            let mut places = 0..;
            floats(dtype, &[3, width], || match places.next().unwrap() {
                i if i >= 2 * width => 0.0,
                i if i % 128 == 9 => 127.0 / 64.0,
                _ => f32::from(rng.i8(-127..)) / 64.0,
            })
        };
        for (dtype, rope) in [(DType::Bf16, 64), (DType::F16, 0)] {
            let tensors = [unwritten(DType::I8, &[3, 528 + 2 * rope]), exact(dtype, 512), exact(dtype, rope)];
            compare(
                backend,
                &tensors,
                |on, [packed, latent, rope]| on.pack_int8(packed, latent, rope),
                identical,
            );
            let tensors =
                [unwritten(DType::I8, &[3, 128]), unwritten(DType::F16, &[3, 1]), exact(dtype, 128)];
            compare(
                backend,
                &tensors,
                |on, [keys, scales, source]| on.quantize_keys(keys, scales, source),
                identical,
            );
        }
    });
}

#[test]
fn short_rows_list_their_visible_keys() {
    both_paths(|backend, _| {
        // The last is beyond the kernels, and beyond the first list of constants.
        for topk in [1, 37, 20_000] {
            let tensors = [unwritten(DType::I32, &[5, topk]), ints(&[5], &[0, 1, 36, 37, 19_999])];
            compare(backend, &tensors, |on, [indices, counts]| on.list_visible(indices, counts), identical);
        }
    });
}

#[test]
fn remapping_is_exact_beyond_the_integers_of_f32() {
    both_paths(|backend, rng| {
        for (count, interleave, topk) in [(2, 16, 9), (2, 1, 64), (3, 96, 300), (16, 128, 2048)] {
            let mut positions: Vec<_> = (0..3 * topk).map(|_| rng.i32(-300..5000)).collect();
            positions[..3].copy_from_slice(&[16_777_217, i32::MAX, -1]);
            positions[topk..2 * topk].fill(-1);
            let tensors = [unwritten(DType::I32, &[3, topk]), ints(&[3, topk], &positions)];
            for index in [0, count - 1] {
                let shard = Shard { index, count, interleave };
                compare(
                    backend,
                    &tensors,
                    |on, [local, positions]| on.remap(local, positions, shard),
                    identical,
                );
            }
        }
    });
}

#[test]
fn candidates_merge_by_score_then_position() {
    both_paths(|backend, rng| {
        for (shards, interleave, topk) in [(1, 16, 8), (2, 1, 33), (3, 16, 64)] {
            let (mut candidates, mut scores) = (Vec::new(), Vec::new());
            for valid in (0..shards).flat_map(|_| [topk, 0, 2, topk - 1]) {
                let locals = rng.choose_multiple(0..500, valid);
                scores.extend((0..topk).map(|i| match rng.u8(..12) {
                    _ if i >= valid => f32::NEG_INFINITY,
                    0 => f32::NAN,
                    1 => f32::NEG_INFINITY,
                    tying => f32::from(tying) - 6.0,
                }));
                candidates.extend((0..topk).map(|i| locals.get(i).copied().unwrap_or(-1)));
            }
            let shape = [shards, 4, topk];
            let tensors = [
                unwritten(DType::I32, &shape[1..]),
                ints(&shape, &candidates),
                Tensor::from_slice(&shape, &scores).unwrap(),
            ];
            compare(
                backend,
                &tensors,
                |on, [indices, candidates, scores]| {
                    on.merge_candidates(&MergeCandidates { candidates, scores, interleave, indices })
                },
                |case, [found, ..], [expected, ..]| {
                    let mut found = found.as_slice::<i32>().unwrap().to_vec();
                    for row in found.chunks_mut(topk) {
                        let valid = row.iter().take_while(|&&x| x >= 0).count();
                        row[..valid].sort();
                    }
                    assert_eq!(found, expected.as_slice::<i32>().unwrap(), "{case}");
                },
            );
        }
    });
}

#[test]
fn partial_results_merge_and_empty_ones_are_ignored() {
    both_paths(|backend, rng| {
        for (dtype, shards, with_lse) in
            [(DType::Bf16, 4, true), (DType::F16, 2, false), (DType::F32, 1, true)]
        {
            let shape = [shards, 3, 3, 512];
            let empty = [f32::NEG_INFINITY, -2e38, f32::INFINITY];
            // Every shard of the first token is empty.
            let lse: Vec<_> = (0..shards * 9)
                .map(|i| {
                    if i % 9 < 3 || rng.u8(..4) == 0 {
                        empty[rng.usize(..3)]
                    } else {
                        200.0 + 4.0 * rng.f32()
                    }
                })
                .collect();
            let mut filled = lse.iter().flat_map(|lse| [lse.abs() < 1e38; 512]);
            let parts = floats(dtype, &shape, || if filled.next().unwrap() { rng.f32() } else { f32::NAN });
            let (out, merged_lse) = (unwritten(dtype, &shape[1..]), unwritten(DType::F32, &shape[1..3]));
            compare(
                backend,
                &[out, merged_lse, parts, Tensor::from_slice(&shape[..3], &lse).unwrap()],
                |on, [out, lse, parts, part_lse]| {
                    on.merge_partials(&MergePartials { parts, part_lse, out, lse: with_lse.then_some(lse) })
                },
                |case, found, expected| {
                    // One step of the output type below 1.
                    assert_close(
                        &found[0],
                        &expected[0],
                        if dtype == DType::Bf16 { 4e-3 } else { 5e-4 },
                        case,
                    );
                    if with_lse {
                        assert_close(&found[1], &expected[1], 1e-4, case);
                    }
                },
            );
        }
    });
}
