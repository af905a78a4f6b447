//! The operations that all host backends share, against values worked out by hand or by upstream's code.

use ascend_sfa::Result;
use ascend_sfa::backend::{
    IndexKeys, MergeCandidates, MergePartials, Rows, Select, Shard, Visible, reference,
};
use ascend_sfa::memory::{DType, Tensor};
use serde_json::{Value, from_value};

use crate::case::{floats, ints, list, poisoned};
use crate::refusal::assert_refused;
use crate::{all_backends, assert_close};

pub fn remap(positions: &Tensor, shard: Shard) -> Vec<i32> {
    let mut local = Tensor::zeros(DType::I32, positions.shape()).unwrap();
    reference().remap(local.view_mut(), positions.view(), shard).unwrap();
    local.as_slice().unwrap().to_vec()
}

/// Merges each shard's positions and scores.
pub fn merge_candidates(shards: &[(Tensor, Tensor)], interleave: usize) -> Result<Tensor> {
    let shape = [&[shards.len()], shards[0].0.shape()].concat();
    let (locals, scores): (Vec<_>, Vec<_>) = shards.iter().map(|(a, b)| (a.bytes(), b.bytes())).unzip();
    let mut indices = Tensor::zeros(DType::I32, &shape[1..])?;
    reference().merge_candidates(&MergeCandidates {
        candidates: Tensor::from_bytes(DType::I32, &shape, &locals.concat())?.view(),
        scores: Tensor::from_bytes(DType::F32, &shape, &scores.concat())?.view(),
        interleave,
        indices: indices.view_mut(),
    })?;
    Ok(indices)
}

pub fn merge(parts: &Tensor, part_lse: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let shape = parts.shape();
    let (mut out, mut lse) = (poisoned(parts.dtype(), &shape[1..]), poisoned(DType::F32, &shape[1..3]));
    let part_lse = floats(DType::F32, &shape[..3], part_lse);
    let (parts, part_lse) = (parts.view(), part_lse.view());
    let op = MergePartials { parts, part_lse, out: out.view_mut(), lse: Some(lse.view_mut()) };
    reference().merge_partials(&op).unwrap();
    (out.to_f32(), lse.to_f32())
}

/// Merges one value and one log-sum-exp from each shard.
pub fn merge_partials(parts: &[f32], part_lse: &[f32]) -> (f32, f32) {
    let (out, lse) = merge(&floats(DType::F32, &[parts.len(), 1, 1, 1], parts), part_lse);
    (out[0], lse[0])
}

#[test]
fn remap_matches_vllm_ascend() {
    let cases: Vec<Value> =
        include_str!("../data/remap.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(cases.len(), 30);
    for case in cases {
        let size = |name: &str| case["input"][name].as_u64().unwrap() as usize;
        let rows: Vec<Vec<i32>> = from_value(case["input"]["topk_indices"].clone()).unwrap();
        let expected: Vec<Vec<Vec<i32>>> = from_value(case["expected"]["per_dcp_rank"].clone()).unwrap();
        let positions = ints(&[rows.len(), rows[0].len()], &rows.concat());
        for (index, expected) in expected.iter().enumerate() {
            let shard = Shard { index, count: size("dcp"), interleave: size("interleave") };
            assert_eq!(remap(&positions, shard), expected.concat(), "{shard:?}");
        }
    }
}

#[test]
fn candidates_merge_by_score_then_global_position() {
    let shard =
        |locals: [i32; 3], scores: [f32; 3]| (ints(&[1, 3], &locals), floats(DType::F32, &[1, 3], &scores));
    let merged = |shards: &[_]| merge_candidates(shards, 2).unwrap().as_slice::<i32>().unwrap().to_vec();
    // With an interleave of 2, shard 0 holds positions 0, 1, 4, 5 and shard 1 holds 2, 3, 6, 7.
    assert_eq!(
        merged(&[shard([3, 2, 0], [9.0, 0.0, -1.0]), shard([0, 1, 3], [-0.0, 0.0, f32::NAN])]),
        [2, 3, 5]
    );
    assert_eq!(merged(&[shard([-1; 3], [9.0; 3]), shard([-1, 2, -1], [9.0, f32::NAN, 9.0])]), [6, -1, -1]);
    let far = shard([i32::MAX, -1, -1], [0.0; 3]);
    assert_refused(merge_candidates(&[far.clone(), far], 2), &["past int32"]);
}

#[test]
fn partials_merge_for_each_token_and_head_apart() {
    let first = [4.0, 8.0, 1.0, 2.0, 6.0, 2.0, 5.0, 5.0];
    let second = [8.0, 0.0, 9.0, 9.0, 2.0, 4.0, 1.0, 1.0];
    let part_lse = [3f32.ln(), 500.0, -500.0, f32::NAN, 0.0, 0.0, -500.0, 0.0];
    for dtype in [DType::Bf16, DType::F16, DType::F32] {
        let (out, lse) = merge(&floats(dtype, &[2, 2, 2, 2], &[first, second].concat()), &part_lse);
        assert_close(&out, &[5.0, 6.0, 1.0, 2.0, 4.0, 3.0, f32::NAN, f32::NAN], 1e-6, "output");
        assert_close(&lse, &[4f32.ln(), 500.0, 2f32.ln() - 500.0, f32::NAN], 1e-7, "log-sum-exp");
    }
}

#[test]
fn a_packed_row_is_int8_values_then_rope_then_a_scale_for_each_group() {
    let mut latent = [0.0; 131];
    latent[..4].copy_from_slice(&[-254.0, 5.0, 7.0, 100.0]);
    latent[128..].copy_from_slice(&[0.25, 63.5, -1.0]);
    let (latent, rope) = (floats(DType::F16, &[1, 131], &latent), floats(DType::F16, &[1, 1], &[1.0]));
    let mut packed = poisoned(DType::I8, &[1, 141]);
    reference().pack_int8(packed.view_mut(), latent.view(), rope.view()).unwrap();
    let values = [&[-127i8, 2, 4, 50][..], &[0; 124], &[0, 127, -2]].concat();
    assert_eq!(packed.as_slice::<i8>().unwrap()[..131], values);
    let tail = [&0x3c00u16.to_ne_bytes()[..], &2f32.to_ne_bytes(), &0.5f32.to_ne_bytes()].concat();
    assert_eq!(packed.bytes()[131..], tail);
}

#[test]
fn index_keys_are_quantised_row_by_row_and_a_nan_stays_visible() {
    let source = floats(DType::F32, &[3, 2], &[31.75, -1.0, 0.0, 0.0, f32::NAN, 1.0]);
    let (mut keys, mut scales) = (poisoned(DType::I8, &[3, 2]), Tensor::zeros(DType::F16, &[3, 1]).unwrap());
    reference().quantize_keys(keys.view_mut(), scales.view_mut(), source.view()).unwrap();
    assert_eq!(keys.as_slice::<i8>().unwrap(), [127, -4, 0, 0, 0, 0]);
    assert_close(&scales.to_f32(), &[0.25, 0.0, f32::NAN], 0.0, "scales");
}

#[test]
fn short_contexts_are_listed_whole() {
    let mut indices = Tensor::zeros(DType::I32, &[3, 3]).unwrap();
    reference().list_visible(indices.view_mut(), list(&[2, 0, 3])).unwrap();
    assert_eq!(indices.as_slice::<i32>().unwrap(), [0, 1, -1, -1, -1, -1, 0, 1, 2]);
}

#[test]
fn a_length_passes_the_gate_only_where_its_index_column_holds_a_key() {
    let indices = ints(&[4, 3], &[7, 0, -1, 7, -1, 7, -1, 9, -1, 7, i32::MIN, 7]);
    let column = indices.view().narrow(1, 1..2).unwrap();
    for mut backend in all_backends() {
        let mut gated = poisoned(DType::I32, &[4]);
        backend.gate_lengths(gated.view_mut(), list(&[10, 20, 30, 40]), column).unwrap();
        assert_refused(backend.gate_lengths(gated.view_mut(), list(&[1; 4]), indices.view()), &["first"]);
        assert_eq!(gated.as_slice::<i32>().unwrap(), [10, 0, 30, 0]);
    }
}

#[test]
fn the_mailbox_holds_zeros_and_then_the_last_post() {
    for mut backend in all_backends() {
        let mut read = [9i32; 2];
        backend.read_mailbox(bytemuck::cast_slice_mut(&mut read));
        assert_eq!(read, [0, 0]);
        for post in [[1, -2], [3, 4]] {
            backend.post(list(&post)).unwrap();
            assert_refused(backend.post(list(&[5])), &["has 4 bytes, but the first post had 8"]);
            backend.read_mailbox(bytemuck::cast_slice_mut(&mut read));
            assert_eq!(read, post);
        }
    }
}

#[test]
fn rows_move_where_their_index_says_and_a_bad_index_moves_none() {
    let (mut backend, source) = (reference(), ints(&[3, 3], &[1, 2, 0, 3, 4, 0, 5, 6, 0]));
    let source = source.view().narrow(1, 0..2).unwrap();
    let (mut rows, mut pages) = (poisoned(DType::I32, &[4, 2]), poisoned(DType::I32, &[2, 2, 2]));

    backend.gather_rows(rows.view_mut(), source, list(&[2, 0, 0, 1])).unwrap();
    assert_refused(backend.gather_rows(rows.view_mut(), source, list(&[0, 0, 0, 3])), &["entry 3 is 3"]);
    assert_eq!(rows.as_slice::<i32>().unwrap(), [5, 6, 1, 2, 1, 2, 3, 4]);

    backend.scatter_rows(rows.view_mut(), source, list(&[3, 0, 1])).unwrap();
    assert_refused(backend.scatter_rows(rows.view_mut(), source, list(&[2, 1, -1])), &["entry 2 is -1"]);
    assert_eq!(rows.as_slice::<i32>().unwrap(), [3, 4, 5, 6, 1, 2, 1, 2]);

    backend.write_slots(&[(pages.view_mut(), source)], list(&[2, -1, 1])).unwrap();
    assert_refused(backend.write_slots(&[(pages.view_mut(), source)], list(&[0, 3, 4])), &["entry 2 is 4"]);
    assert_eq!(pages.as_slice::<i32>().unwrap(), [-1, -1, 5, 6, 1, 2, -1, -1]);
}

#[test]
fn bad_tables_and_lengths_are_refused_before_anything_is_written() {
    // Two queries, and two pages of four keys. Each case is a table, the rows' ends, their lengths and counts.
    let cases = [
        ([0, 2], [1, 2], [4, 4], [1, 1], "block_table: entry [1,0] is 2, but the cache has 2 pages"),
        ([-1, 1], [1, 2], [4, 4], [1, 1], "block_table: entry [0,0] is -1"),
        ([0, 1], [1, 2], [4, 5], [1, 1], "seq_lens: entry 1 is 5, but block_table has 1 columns"),
        ([0, 1], [1, 2], [4, -2], [1, 1], "seq_lens: entry 1 is negative"),
        ([0, 1], [2, 1], [4, 4], [1, 1], "cum_query_lens: entry 1 is 1"),
        ([0, 1], [1, 3], [4, 4], [1, 1], "cum_query_lens: entry 1 is 3"),
        ([0, 1], [1, 2], [4, 3], [4, 4], "visible counts: entry 1 is 4"),
    ];
    let [q, weights, keys] = [&[2, 1, 1][..], &[2, 1], &[2, 4, 1]].map(|shape| poisoned(DType::F32, shape));
    for mut backend in all_backends() {
        for (table, ends, lens, counts, message) in cases {
            let (table, mut indices) = (ints(&[2, 1], &table), ints(&[2, 1], &[9, 9]));
            let op = Select {
                q: q.view(),
                weights: weights.view(),
                cache: IndexKeys { keys: keys.view(), scales: None },
                rows: Rows::new(table.view(), list(&ends), list(&lens)),
                visible: Some(Visible { counts: list(&counts), rows: list(&[0, 1]) }),
                indices: indices.view_mut(),
                scores: None,
                planned_pairs: 0,
            };
            assert_refused(backend.select(&op), &[message]);
            assert_eq!(indices.as_slice::<i32>().unwrap(), [9, 9]);
        }
    }
}
