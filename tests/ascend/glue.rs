//! Data movement and the work between shards against the reference, with our kernels and without.

use ascend_sfa::Result;
use ascend_sfa::backend::{Backend, MergeCandidates, MergePartials, Shard, reference};
use ascend_sfa::memory::{DType, Tensor, View};
use fastrand::Rng;

use crate::emulator::{Counter, Emulator, Package};
use crate::rig::{Strides, assert_close, compare, floats, identical, ints, npu, uniform, unwritten};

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
fn there_may_be_more_skipped_rows_than_slots() {
    both_paths(|backend, rng| {
        let mut slots = vec![-1; 300];
        for (row, slot) in
            rng.choose_multiple(0..300, 12).into_iter().zip([15, 0, 3, 4, 5, 6, 7, 8, 9, 10, 12, 1])
        {
            slots[row] = slot;
        }
        let [pages, rows, scale_pages, scales] = [
            (DType::I8, &[1, 16, 128][..]),
            (DType::I8, &[300, 128]),
            (DType::F16, &[1, 16, 1]),
            (DType::F16, &[300, 1]),
        ]
        .map(|(dtype, shape)| uniform(dtype, shape, rng));
        let tensors = [pages, rows, scale_pages, scales, ints(&[300], &slots)];
        compare(
            backend,
            &tensors,
            |on, [a, b, c, d, slots]| on.write_slots(&[(a, b), (c, d)], slots),
            identical,
        );
    });
}

#[test]
fn pages_with_gaps_between_them_are_written_in_place() {
    let emulator = Emulator::start();
    let mut backend = npu(Package::V035, false).backend();
    let rng = &mut Rng::with_seed(1);
    let tensors = [
        uniform(DType::Bf16, &[3, 20, 64], rng),
        uniform(DType::Bf16, &[3, 64], rng),
        ints(&[3], &[47, -1, 17]),
    ];
    let write = |on: &mut dyn Backend, [pages, rows, slots]: [View<'_>; 3]| {
        on.write_slots(&[(pages.narrow(1, 0..16)?, rows)], slots)
    };
    let found = Strides::Dense.run(backend.as_mut(), &tensors, write).unwrap();
    identical("padded pages", &found, &Strides::Dense.run(reference().as_mut(), &tensors, write).unwrap());
    assert_eq!(emulator.count(Counter::Launches, None), 1);
}

#[test]
fn lengths_are_gated_by_a_column_of_indices() {
    let emulator = Emulator::start();
    let mut backend = npu(Package::V035, false).backend();
    let indices = ints(&[4, 3], &[5, 0, -1, 7, -1, -1, -1, -1, -1, 1, i32::MAX, 3]);
    let tensors = [unwritten(DType::I32, &[4]), ints(&[4], &[16_777_217, 9, 4, i32::MAX]), indices];
    compare(
        backend.as_mut(),
        &tensors,
        |on, [gated, lengths, indices]| on.gate_lengths(gated, lengths, indices.narrow(1, 1..2)?),
        |case, [gated, ..], _| {
            assert_eq!(gated.as_slice::<i32>().unwrap(), [16_777_217, 0, 0, i32::MAX], "{case}")
        },
    );
    assert_eq!(emulator.count(Counter::AiCpu, None), 0);
}

/// Runs `operation` once without our kernels, and returns tensor 0 beside the reference's. It must have
/// launched `operator` more than once.
fn in_several_parts<const N: usize>(
    operator: &str,
    tensors: &[Tensor; N],
    operation: impl Fn(&mut dyn Backend, [View<'_>; N]) -> Result<()> + Copy,
) -> [Tensor; 2] {
    let emulator = Emulator::start();
    let results = [npu(Package::V035, false).backend(), reference()]
        .map(|mut backend| Strides::Padded.run(backend.as_mut(), tensors, operation).unwrap()[0].clone());
    assert!(emulator.calls().iter().filter(|(_, name)| name == operator).count() > 1, "{operator}");
    results
}

#[test]
fn large_moves_go_in_pieces() {
    // 1030 rows of 32 KB.
    let rows = floats(DType::F32, &[1030, 8192], {
        let mut values = 0..;
        move || values.next().unwrap() as f32
    });
    let reversed: Vec<_> = (0..1030).rev().collect();
    let tensors = [unwritten(DType::F32, rows.shape()), rows, ints(&[1030], &reversed)];
    let results = [
        in_several_parts("aclnnInplaceCopy", &tensors, |on, [to, from, _]| on.copy(to, from)),
        in_several_parts("aclnnIndexSelect", &tensors, |on, [to, from, index]| {
            on.gather_rows(to, from, index)
        }),
        in_several_parts("aclnnScatterNdUpdate", &tensors, |on, [to, from, index]| {
            on.scatter_rows(to, from, index)
        }),
    ];
    assert!(results.iter().all(|[found, expected]| found == expected));
}

#[test]
fn built_in_glue_works_through_many_tokens_in_tiles() {
    let rng = &mut Rng::with_seed(1);
    let positions: Vec<_> = (0..1140 * 2048).map(|_| rng.i32(-1..1 << 26)).collect();
    let tensors = [unwritten(DType::I32, &[1140, 2048]), ints(&[1140, 2048], &positions)];
    let shard = Shard { index: 1, count: 3, interleave: 48 };
    let [found, expected] =
        in_several_parts("aclnnSort", &tensors, |on, [local, all]| on.remap(local, all, shard));
    assert!(found == expected);

    let shape = [2, 87, 128, 512];
    let tensors = [
        unwritten(DType::F16, &shape[1..]),
        uniform(DType::F16, &shape, rng),
        uniform(DType::F32, &shape[..3], rng),
    ];
    let [found, expected] =
        in_several_parts("aclnnAttentionUpdate", &tensors, |on, [out, parts, part_lse]| {
            on.merge_partials(&MergePartials { parts, part_lse, out, lse: None })
        });
    assert_close(&found, &expected, 5e-4, "merged in tiles");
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
            positions[2 * topk..].iter_mut().for_each(|position| *position = rng.i32(1 << 24..));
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
        // In the last case positions reach beyond the integers of f32.
        for (shards, interleave, topk, spacing) in
            [(1, 16, 8, 1), (2, 1, 33, 1), (3, 16, 64, 1), (3, 48, 9, 40_001)]
        {
            let (mut candidates, mut scores) = (Vec::new(), Vec::new());
            for valid in (0..shards).flat_map(|_| [topk, 0, 2, topk - 1]) {
                let locals = rng.choose_multiple(0..500, valid);
                scores.extend((0..topk).map(|i| match rng.u8(..12) {
                    _ if i >= valid => f32::NEG_INFINITY,
                    0 => f32::NAN,
                    1 => f32::NEG_INFINITY,
                    tying => f32::from(tying) - 6.0,
                }));
                candidates.extend((0..topk).map(|i| locals.get(i).map_or(-1, |local| local * spacing)));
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
