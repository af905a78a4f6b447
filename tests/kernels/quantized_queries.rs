//! The indexer for queries that the host has quantised, as vllm-ascend's runner does with an int8 cache.

use ascend_sfa::backend::reference;
use ascend_sfa::memory::{DType, Tensor};
use fastrand::Rng;

use crate::all_backends;
use crate::case::{Indexing, Layout, Strides, floats, ints, poisoned, set, uniform};
use crate::refusal::assert_refused;

/// One query with the heads `0.5 * [2, -128]` and `4 * [-1, 3]`, and keys that int8 holds exactly.
fn by_hand(weight_type: DType) -> Indexing {
    Indexing {
        layout: Layout::of(&[(1, 4)]),
        q: floats(DType::I8, &[1, 2, 2], &[2.0, -128.0, -1.0, 3.0]),
        q_scales: Some(floats(DType::F16, &[1, 2], &[0.5, 4.0])),
        weights: floats(weight_type, &[1, 2], &[2.0, -0.25]),
        keys: floats(DType::F32, &[4, 2], &[127.0, 1.0, 0.0, 127.0, -254.0, -4.0, 127.0, 43.0]),
        topk: 3,
        int8: true,
        counts: None,
    }
}

#[test]
fn each_head_stands_for_its_values_times_its_scale() {
    // The heads' products with the keys are (63, -496), (-8128, 1524), (2, 968) and (-2625, 8).
    let expected = (ints(&[1, 3], &[0, 2, 3]), floats(DType::F32, &[1, 3], &[126.0, -238.0, -2.0]));
    for mut backend in all_backends() {
        for weight_type in [DType::Bf16, DType::F16, DType::F32] {
            assert!(by_hand(weight_type).run(&mut *backend) == expected, "{}", backend.describe());
        }
    }
}

#[test]
fn queries_quantised_by_our_rule_give_the_bits_of_unquantised_ones() {
    let rng = &mut Rng::with_seed(30);
    let types = [DType::Bf16, DType::F16, DType::F32];
    for (dtype, strides) in types.into_iter().zip([Strides::Dense, Strides::Padded, Strides::Spread]) {
        let layout = Layout { strides, ..Layout::of(&[(3, 150), (1, 9), (2, 90)]) };
        let mut plain = Indexing::new(layout, dtype, [19, 24, 40], || uniform(rng));
        plain.int8 = true;
        set(&mut plain.q, 5 * 19 * 24, f32::NAN);

        let heads = Tensor::from_bytes(dtype, &[6 * 19, 24], plain.q.bytes()).unwrap();
        let mut values = poisoned(DType::I8, &[6 * 19, 24]);
        let mut scales = poisoned(DType::F16, &[6 * 19, 1]);
        reference().quantize_keys(values.view_mut(), scales.view_mut(), heads.view()).unwrap();
        let quantized = Indexing {
            q: Tensor::from_bytes(DType::I8, &[6, 19, 24], values.bytes()).unwrap(),
            q_scales: Some(Tensor::from_bytes(DType::F16, &[6, 19], scales.bytes()).unwrap()),
            ..plain.clone()
        };
        for mut backend in all_backends() {
            assert!(quantized.run(&mut *backend) == plain.run(&mut *backend), "{}", backend.describe());
        }
    }
}

#[test]
fn arguments_of_the_wrong_kind_are_refused_by_name() {
    let good = || by_hand(DType::F16);
    let cases = [
        (Indexing { int8: false, ..good() }, "key_scales: int8 queries need an int8 cache"),
        (Indexing { q: poisoned(DType::F16, &[1, 2, 2]), ..good() }, "q: expected dtype int8"),
        (Indexing { q_scales: None, ..good() }, "q: expected dtype bf16, f16 or f32"),
        (
            Indexing { q_scales: Some(poisoned(DType::F32, &[1, 2])), ..good() },
            "q_scales: expected dtype f16",
        ),
        (
            Indexing { q_scales: Some(poisoned(DType::F16, &[2])), ..good() },
            "q_scales: expected shape [1, 2]",
        ),
        (Indexing { weights: poisoned(DType::I8, &[1, 2]), ..good() }, "weights: expected dtype bf16"),
    ];
    for (case, message) in cases {
        assert_refused(case.select(&mut *reference(), false), &[message]);
    }
}
