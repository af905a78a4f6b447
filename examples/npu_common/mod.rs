//! What the NPU examples share in place of a model: made-up activations, and the reference's answer to them.
#![allow(dead_code)] // Each example uses its own part.

use std::ops::Range;

use anyhow::{Result, ensure};
use ascend_sfa::backend::{self, Backend};
use ascend_sfa::cluster::{Chunk, Cluster, IndexerTokens, Tokens};
use ascend_sfa::layer::{IndexerInputs, Inputs};
use ascend_sfa::memory::{Buffer, DType, Tensor, View};
use ascend_sfa::plan::{AttentionShape, LayerConfig, Limits};
use ascend_sfa::topology::Topology;

pub const PROMPT: usize = 150;
/// The prompt and the tokens that are decoded after it.
pub const LENGTH: usize = PROMPT + 4;
/// Enough 16-token blocks for the request on one device.
pub const BLOCKS: usize = LENGTH.div_ceil(16);

/// DeepSeek-V3.2's widths, with fewer heads and a smaller top-k so that the reference is quick.
const SHAPE: AttentionShape = AttentionShape {
    heads: 8,
    latent_dim: 512,
    rope_dim: 64,
    index_heads: 32,
    index_dim: 128,
    topk: 64,
    scale: 0.1,
};

pub fn config(topology: Topology) -> Result<LayerConfig> {
    Ok(LayerConfig::new(topology.with_blocks(16, 16)?, SHAPE, DType::Bf16, Limits::new(LENGTH, 1, LENGTH)))
}

/// One request, the same in every process.
pub struct Sample {
    pub layers: [Tokens; 1],
    /// `[LENGTH,heads,latent_dim]`, from the reference backend on one rank.
    expected: Vec<f32>,
}

impl Sample {
    pub fn new() -> Result<Self> {
        let AttentionShape { heads, latent_dim, rope_dim, index_heads, index_dim, .. } = SHAPE;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random = |token: &[usize]| {
            let values: Vec<_> =
                (0..LENGTH * token.iter().product::<usize>()).map(|_| rng.f32() * 2.0 - 1.0).collect();
            Tensor::from_f32(DType::Bf16, &[&[LENGTH], token].concat(), &values)
        };
        let layers = [Tokens {
            q_nope: random(&[heads, latent_dim])?,
            q_rope: random(&[heads, rope_dim])?,
            kv_latent: random(&[latent_dim])?,
            k_rope: random(&[rope_dim])?,
            indexer: Some(IndexerTokens {
                q: random(&[index_heads, index_dim])?,
                key: random(&[index_dim])?,
                weights: random(&[index_heads])?,
            }),
        }];
        let mut reference =
            Cluster::new(config(Topology::new(1, 1, 1)?)?, &[true], BLOCKS, |_| Ok(backend::reference()))?;
        let request = reference.add_request(LENGTH);
        let expected =
            reference.step(&[Chunk { request, layers: &layers, range: 0..LENGTH }])?[0][0].out.to_f32();
        Ok(Self { layers, expected })
    }

    /// Fails unless `out` is the answer for these positions and heads, within bf16 rounding.
    pub fn check(&self, positions: &[usize], heads: Range<usize>, out: &Tensor) -> Result<()> {
        let expected = pick(&self.expected, positions, SHAPE.heads, heads);
        ensure!(out.to_f32().len() == expected.len(), "the output has shape {:?}", out.shape());
        for (got, expected) in out.to_f32().into_iter().zip(expected) {
            ensure!((got - expected).abs() < 0.01, "got {got} where the reference has {expected}");
        }
        Ok(())
    }
}

/// Some positions and heads of `[LENGTH,all_heads,width]`.
fn pick<T: Copy>(values: &[T], positions: &[usize], all_heads: usize, heads: Range<usize>) -> Vec<T> {
    let width = values.len() / LENGTH / all_heads;
    let of_position = |at: &usize| &values[(at * all_heads + heads.start) * width..][..heads.len() * width];
    positions.iter().flat_map(of_position).copied().collect()
}

/// One rank's activations and results in device memory, at addresses that stay the same from step to step.
pub struct Activations {
    heads: Range<usize>,
    /// `q_nope`, `q_rope`, `kv_latent`, `k_rope`, the indexer's `q`, `key` and `weights`, `topk`, `out`.
    tensors: Vec<(DType, Vec<usize>, Buffer)>,
}

impl Activations {
    pub fn new(backend: &mut dyn Backend, heads: Range<usize>) -> Result<Self> {
        let AttentionShape { latent_dim, rope_dim, index_heads, index_dim, topk, .. } = SHAPE;
        let float = DType::Bf16;
        let local = heads.len();
        let kinds: [(DType, &[usize]); 9] = [
            (float, &[LENGTH, local, latent_dim]),
            (float, &[LENGTH, local, rope_dim]),
            (float, &[LENGTH, latent_dim]),
            (float, &[LENGTH, rope_dim]),
            (float, &[LENGTH, index_heads, index_dim]),
            (float, &[LENGTH, index_dim]),
            (float, &[LENGTH, index_heads]),
            (DType::I32, &[LENGTH, topk]),
            (float, &[LENGTH, local, latent_dim]),
        ];
        let allocate = |(dtype, shape): (DType, &[usize])| {
            Ok((dtype, shape.to_vec(), backend.allocate(shape.iter().product::<usize>() * dtype.size())?))
        };
        Ok(Self { heads, tensors: kinds.into_iter().map(allocate).collect::<Result<_>>()? })
    }

    fn views(&self) -> [View<'_>; 9] {
        std::array::from_fn(|at| {
            let (dtype, shape, buffer) = &self.tensors[at];
            buffer.view(*dtype, shape).expect("it was allocated for this shape")
        })
    }

    /// The layer's inputs, its `topk` and its `out`. Rows past a step's tokens are left alone.
    pub fn arguments(&self) -> (Inputs<'_>, View<'_>, View<'_>) {
        let [q_nope, q_rope, kv_latent, k_rope, q, key, weights, topk, out] = self.views();
        let indexer = Some(IndexerInputs { q, key, weights });
        (Inputs { q_nope, q_rope: Some(q_rope), kv_latent, k_rope: Some(k_rope), indexer }, topk, out)
    }

    /// Stands for the model's projections of these positions.
    pub fn fill(&self, backend: &mut dyn Backend, sample: &Sample, positions: &[usize]) -> Result<()> {
        let [Tokens { q_nope, q_rope, kv_latent, k_rope, indexer }] = &sample.layers;
        let IndexerTokens { q, key, weights } = indexer.as_ref().expect("the layer has an indexer");
        let by_head =
            [q_nope, q_rope].map(|tensor| pick(tensor.bytes(), positions, SHAPE.heads, self.heads.clone()));
        let whole =
            [kv_latent, k_rope, q, key, weights].map(|tensor| pick(tensor.bytes(), positions, 1, 0..1));
        for (view, bytes) in self.views().into_iter().zip(by_head.iter().chain(&whole)) {
            backend.upload(view.narrow(0, 0..positions.len())?, bytes)?;
        }
        Ok(())
    }

    /// Waits for the device, and compares its output with the reference's.
    pub fn check(&self, backend: &mut dyn Backend, sample: &Sample, positions: &[usize]) -> Result<()> {
        let written = self.arguments().2.narrow(0, 0..positions.len())?;
        let mut out = Tensor::zeros(written.dtype(), written.shape())?;
        backend.download(out.bytes_mut(), written)?;
        sample.check(positions, self.heads.clone(), &out)
    }
}
