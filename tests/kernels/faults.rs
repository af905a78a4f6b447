//! Faults that users of context-parallel sparse attention have met elsewhere, at the level of one operation.

use ascend_sfa::backend::{Attend, IndexKeys, MainKeys, Rows, Select, Shard, reference};
use ascend_sfa::memory::{Buffer, DType, View};
use fastrand::Rng;

use crate::case::{Attending, Indexing, Layout, floats, ints, list, poisoned, take, tying};
use crate::glue::{merge_candidates, merge_partials, remap};
use crate::{all_backends, assert_close};

const NO_KEYS: f32 = f32::NEG_INFINITY;

/// One query with equal logits on 128 keys whose values are their positions: the output is the indices' mean.
fn check_mean_of(indices: &[i32], mean: f32, log_sum: f32) {
    let case = Attending {
        layout: Layout::of(&[(1, 128)]),
        q_nope: floats(DType::F32, &[1, 1, 1, 1], &[0.0]),
        latent: floats(DType::F32, &[128, 1], &(0..128).map(|x| x as f32).collect::<Vec<_>>()),
        rope: None,
        indices: ints(&[1, indices.len()], indices),
        scale: 1.0,
        causal: false,
        int8: false,
    };
    for mut backend in all_backends() {
        let (out, lse) = case.run(&mut *backend);
        assert_close(&out.to_f32(), &[mean], 1e-6, &backend.describe());
        assert_close(&lse.to_f32(), &[log_sum], 1e-6, &backend.describe());
    }
}

#[test]
fn the_softmax_covers_only_the_selected_keys_of_a_shard() {
    check_mean_of(&[vec![5, 20, 95], vec![-1; 125]].concat(), 40.0, 3f32.ln());
}

#[test]
fn a_shard_that_holds_keys_but_none_selected_gives_zero_and_minus_infinity() {
    check_mean_of(&[-1; 128], 0.0, NO_KEYS);
}

#[test]
fn holes_may_come_before_the_valid_indices() {
    for holes in [16, 200] {
        check_mean_of(&[vec![-1; holes], vec![10, -1, i32::MIN, 30, i32::MAX]].concat(), 20.0, 2f32.ln());
    }
}

#[test]
fn empty_shards_are_left_out_of_a_merge_whatever_they_hold() {
    let parts = [f32::NAN, 7.0, f32::INFINITY, f32::NAN];
    assert_eq!(merge_partials(&parts, &[NO_KEYS, 0.5, f32::INFINITY, -3e38]), (7.0, 0.5));
    assert_eq!(merge_partials(&parts, &[NO_KEYS, NO_KEYS, f32::INFINITY, -3e38]), (0.0, NO_KEYS));
}

#[test]
fn log_sum_exp_is_merged_as_a_natural_logarithm() {
    let (out, lse) = merge_partials(&[0.0, 10.0], &[2f32.ln(), 8f32.ln()]);
    assert_close(&[out, lse], &[8.0, 10f32.ln()], 1e-6, "sums of 2 and 8");
}

#[test]
fn positions_past_the_precision_of_f32_reach_the_right_shard() {
    let shard = |index| Shard { index, count: 2, interleave: 1 };
    let positions = ints(&[1, 2], &[16_777_217, i32::MAX]);
    assert_eq!(remap(&positions, shard(0)), [-1, -1]);
    assert_eq!(remap(&positions, shard(1)), [8_388_608, i32::MAX / 2]);
}

#[test]
fn a_page_more_than_four_gigabytes_into_the_cache_is_written_and_read() {
    // Its first element is past 2^31, and its first byte past 2^32. Untouched pages take no memory.
    let (page, block_size, width) = (3277, 1280, 512);
    let memory = Buffer::host((page + 1) * block_size * width * 2).unwrap();
    let cache = memory.view(DType::Bf16, &[page + 1, block_size, width]).unwrap();
    let keys = floats(DType::Bf16, &[2, width], &[vec![1.0; width], vec![3.0; width]].concat());
    let (slot, table) = ((page * block_size) as i32, ints(&[1, 1], &[page as i32]));
    reference().write_slots(&[(cache, keys.view())], list(&[slot, slot + 1])).unwrap();
    let rows = Rows::new(table.view(), list(&[1]), list(&[2]));
    let q = floats(DType::Bf16, &[1, 1, 1, width], &vec![1.0; width]);
    for mut backend in all_backends() {
        let (mut best, mut out) = (poisoned(DType::I32, &[1, 1]), poisoned(DType::Bf16, q.shape()));
        let select = Select {
            q: q.view().remove_axis(0).unwrap(),
            weights: View::of(&[1.0f32], &[1, 1]).unwrap(),
            cache: IndexKeys { keys: cache, scales: None },
            rows,
            visible: None,
            indices: best.view_mut(),
            scores: None,
            planned_pairs: 2,
        };
        backend.select(&select).unwrap();
        let attend = Attend {
            q_nope: q.view(),
            q_rope: None,
            cache: MainKeys::Plain { latent: cache, rope: None },
            indices: best.view(),
            rows,
            causal: true,
            scale: 1.0,
            out: out.view_mut(),
            lse: None,
        };
        backend.attend(&attend).unwrap();
        assert_eq!(out.to_f32(), vec![3.0; width], "{}", backend.describe());
    }
}

#[test]
fn equal_scores_at_the_cut_off_do_not_make_a_selection_depend_on_slices_or_shards() {
    const KEYS: usize = 160;
    let rng = &mut Rng::with_seed(23);
    let whole = Indexing::new(Layout::of(&[(12, KEYS)]), DType::Bf16, [2, 3, 24], || tying(rng));
    let whole = Indexing { int8: true, ..whole };
    for mut backend in all_backends() {
        let expected = whole.run(&mut *backend).0;
        let one_more = Indexing { topk: 25, ..whole.clone() }.run(&mut *backend).1.to_f32();
        let tied = |row: &&[f32]| row.iter().filter(|&x| row.iter().all(|y| x <= y)).count() > 1;
        assert!(one_more.chunks(25).filter(tied).count() > 6, "the case must tie at the cut-off");

        for slice in [0..5, 5..6, 6..12] {
            let (q, weights) = (take(&whole.q, slice.clone()), take(&whole.weights, slice.clone()));
            let layout = Layout::of(&[(slice.len(), KEYS - 12 + slice.end)]);
            let part = Indexing { layout, q, weights, ..whole.clone() };
            assert!(part.run(&mut *backend).0 == take(&expected, slice), "{}", backend.describe());
        }
        for (shards, interleave) in [(2, 1), (3, 16)] {
            let on_shard = |shard| {
                let owned = |len| (0..len).filter(move |x| x / interleave % shards == shard);
                let counts = Some((KEYS - 11..=KEYS).map(|len| owned(len).count() as i32).collect());
                let (layout, keys) =
                    (Layout::of(&[(12, owned(KEYS).count())]), take(&whole.keys, owned(KEYS)));
                Indexing { layout, keys, counts, ..whole.clone() }.run(&mut *backend)
            };
            let candidates: Vec<_> = (0..shards).map(on_shard).collect();
            assert!(merge_candidates(&candidates, interleave).unwrap() == expected, "{}", backend.describe());
        }
    }
}
