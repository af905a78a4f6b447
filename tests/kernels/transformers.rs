//! Every backend, the reference included, against layers that transformers computed.

use ascend_sfa::memory::{DType, Tensor};
use safetensors::SafeTensors;

use crate::case::{Attending, Indexing, Layout, floats, take};
use crate::{all_backends, assert_close};

fn check(name: &str) {
    let path = format!("{}/tests/data/attention/{name}.safetensors", env!("CARGO_MANIFEST_DIR"));
    let bytes = std::fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let scale = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().as_ref().unwrap()["scale"].parse();
    let load = |name: &str, dtype| {
        let tensor = file.tensor(name).unwrap();
        Tensor::from_bytes(dtype, tensor.shape(), tensor.data()).unwrap()
    };
    let widened = |name: &str| {
        let tensor = load(name, DType::Bf16);
        floats(DType::F32, tensor.shape(), &tensor.to_f32())
    };
    let len = file.tensor("out").unwrap().shape()[0];
    // Every 13th query, each seeing its own prefix.
    let tokens = || (0..len).rev().step_by(13);
    let layout = Layout::of(&[(tokens().count(), len)]);
    let queries = |name: &str| take(&widened(name), tokens());
    let grouped = |q: Tensor| floats(DType::F32, &[q.shape()[0], 1, q.shape()[1], q.shape()[2]], &q.to_f32());
    let (topk, out) = (take(&load("topk", DType::I32), tokens()), take(&load("out", DType::F32), tokens()));
    let k = topk.shape()[1];

    let indexing = Indexing {
        layout: layout.clone(),
        q: queries("index_q"),
        weights: queries("index_weights"),
        keys: widened("index_k"),
        topk: k,
        int8: false,
        q_scales: None,
        counts: Some(tokens().map(|token| token as i32 + 1).collect()),
    };
    let attending = Attending {
        layout,
        q_nope: grouped(queries("q_nope")),
        latent: widened("kv_latent"),
        rope: Some((grouped(queries("q_rope")), widened("k_rope"))),
        indices: topk.clone(),
        scale: scale.unwrap(),
        causal: false,
        int8: false,
    };
    let mut ascending = topk.as_slice::<i32>().unwrap().to_vec();
    ascending.chunks_mut(k).for_each(|row| row.sort_by_key(|&x| x as u32));
    for mut backend in all_backends() {
        let context = backend.describe();
        assert_eq!(indexing.run(&mut *backend).0.as_slice::<i32>().unwrap(), ascending, "{context}");
        let (ours, row) = (attending.run(&mut *backend).0.to_f32(), out.shape()[1] * out.shape()[2]);
        for (ours, expected) in ours.chunks(row).zip(out.to_f32().chunks(row)) {
            assert_close(ours, expected, 1e-4, &context);
        }
    }
}

#[test]
fn deepseek_at_real_widths() {
    check("dsv32_real_dims");
}

#[test]
fn deepseek_with_more_heads() {
    check("dsv32_small");
}

#[test]
fn glm_with_a_long_context() {
    check("glm_long");
}
