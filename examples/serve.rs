//! Serves one request on TP2/PCP2/DCP4 and on a single rank, and shows that the answers agree.

use anyhow::{Result, ensure};
use ascend_sfa::backend::{CpuOptions, cpu};
use ascend_sfa::cluster::{Chunk, Cluster, IndexerTokens, Output, Tokens};
use ascend_sfa::memory::{DType, Tensor};
use ascend_sfa::plan::{AttentionShape, LayerConfig, Limits};
use ascend_sfa::topology::Topology;

const SHAPE: AttentionShape = AttentionShape {
    heads: 4,
    latent_dim: 64,
    rope_dim: 16,
    index_heads: 4,
    index_dim: 32,
    topk: 32,
    scale: 0.11,
};
const PROMPT: usize = 300;

/// The prompt and one more token, as a model's projections would give them.
fn activations() -> Result<Tokens> {
    let random = |row: &[usize]| {
        let shape = [&[PROMPT + 1], row].concat();
        let values: Vec<f32> = (0..shape.iter().product()).map(|_: usize| fastrand::f32() - 0.5).collect();
        Tensor::from_f32(DType::F32, &shape, &values)
    };
    Ok(Tokens {
        q_nope: random(&[SHAPE.heads, SHAPE.latent_dim])?,
        q_rope: random(&[SHAPE.heads, SHAPE.rope_dim])?,
        kv_latent: random(&[SHAPE.latent_dim])?,
        k_rope: random(&[SHAPE.rope_dim])?,
        indexer: Some(IndexerTokens {
            q: random(&[SHAPE.index_heads, SHAPE.index_dim])?,
            key: random(&[SHAPE.index_dim])?,
            weights: random(&[SHAPE.index_heads])?,
        }),
    })
}

/// Prefills the prompt, and returns the result of the decode after it.
fn serve(topology: Topology, layers: &[Tokens]) -> Result<Output> {
    let config = LayerConfig::new(topology, SHAPE, DType::F32, Limits::new(512, 4, 1024));
    let mut cluster = Cluster::new(config, &[true], 32, |_rank| cpu(CpuOptions::default()))?;
    let request = cluster.add_request(PROMPT);
    cluster.step(&[Chunk { request, layers, range: 0..PROMPT }])?;
    let mut outputs = cluster.step(&[Chunk { request, layers, range: PROMPT..PROMPT + 1 }])?;
    Ok(outputs.remove(0).remove(0))
}

fn main() -> Result<()> {
    fastrand::seed(0);
    let layers = [activations()?];
    let single = serve(Topology::new(1, 1, 1)?, &layers)?;
    let split = serve(Topology::new(2, 2, 4)?.with_blocks(16, 16)?, &layers)?;

    let differences = split.out.to_f32().into_iter().zip(single.out.to_f32()).map(|(a, b)| (a - b).abs());
    let largest = differences.max_by(f32::total_cmp).unwrap_or_default();
    ensure!(split.topk == single.topk && largest < 1e-5, "the answers differ, by up to {largest}");
    println!(
        "TP2/PCP2/DCP4 selected the same {} keys as one rank; outputs differ by {largest:.1e}",
        SHAPE.topk
    );
    Ok(())
}

#[test]
fn the_answers_agree() -> Result<()> {
    main()
}
