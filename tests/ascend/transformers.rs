//! A cluster of four NPUs against a layer of DeepSeek-V3.2's widths that transformers computed.

use ascend_sfa::cluster::{Chunk, Cluster, IndexerTokens, Tokens};
use ascend_sfa::memory::{DType, Tensor};
use ascend_sfa::plan::AttentionShape;
use safetensors::SafeTensors;

use crate::common::oracle::{as_set, rounding};
use crate::emulator::Emulator;
use crate::emulator::Package::{V023, V035};
use crate::layer::{config, ranks};

#[test]
fn chunked_prefill_and_decode_match_transformers_under_tp2_pcp2_dcp4() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/attention/dsv32_real_dims.safetensors");
    let bytes = std::fs::read(path).unwrap();
    let (file, header) =
        (SafeTensors::deserialize(&bytes).unwrap(), SafeTensors::read_metadata(&bytes).unwrap().1);
    let load = |name: &str, dtype| {
        let tensor = file.tensor(name).unwrap();
        Tensor::from_bytes(dtype, tensor.shape(), tensor.data()).unwrap()
    };
    let [q_nope, q_rope, kv_latent, k_rope, q, key, weights] =
        ["q_nope", "q_rope", "kv_latent", "k_rope", "index_q", "index_k", "index_weights"]
            .map(|name| load(name, DType::Bf16));
    let (out, topk) = (load("out", DType::F32).to_f32(), load("topk", DType::I32));
    let (len, k, heads) = (q.shape()[0], topk.shape()[1], q_nope.shape()[1]);
    let mut config = config((2, 2, 4), 1);
    let scale = header.metadata().as_ref().unwrap()["scale"].parse().unwrap();
    config.shape = AttentionShape { heads, index_heads: q.shape()[1], topk: k, scale, ..config.shape };
    config.limits.max_model_len = len;
    // `rounding` is for values within 1.
    let tolerance = rounding(DType::Bf16) as f32 * out.iter().fold(0.0f32, |peak, x| peak.max(x.abs()));
    let layers =
        [Tokens { q_nope, q_rope, kv_latent, k_rope, indexer: Some(IndexerTokens { q, key, weights }) }];

    for (package, kernels) in [(V035, true), (V023, false)] {
        let (_emulator, ranks) = (Emulator::start(), ranks(&config, package, kernels));
        let mut cluster =
            Cluster::with_communicators(config, &[true], len.div_ceil(64), |rank| ranks.open(rank)).unwrap();
        assert!(cluster.describe().contains("emulator"), "{}", cluster.describe());
        let request = cluster.add_request(len - 2);
        for range in [0..len / 2, len / 2..len - 5, len - 5..len - 2, len - 2..len - 1, len - 1..len] {
            let ours =
                &cluster.step(&[Chunk { request, layers: &layers, range: range.clone() }]).unwrap()[0][0];
            let expected = topk.as_slice::<i32>().unwrap().chunks(k).skip(range.start);
            for (ours, expected) in ours.topk.as_slice::<i32>().unwrap().chunks(k).zip(expected) {
                assert_eq!(as_set(ours), as_set(expected), "{package:?} {range:?}");
            }
            for (ours, expected) in ours.out.to_f32().iter().zip(&out[range.start * heads * 512..]) {
                assert!((ours - expected).abs() <= tolerance, "{package:?} {range:?}: {ours} for {expected}");
            }
        }
    }
}
