//! Test bodies that run on every backend: random traces, served rank by rank and checked against an oracle.
#![allow(dead_code, reason = "each test binary uses a part")]

pub mod oracle;
pub mod ranks;
pub mod refusal;
pub mod trace;

use std::sync::Mutex;
use std::time::Duration;

use ascend_sfa::Result;
use ascend_sfa::backend::Backend;
use ascend_sfa::comm::{Communicator, local_ranks};
use ascend_sfa::plan::{self, AttentionShape, Batch, LayerConfig, Limits};
use ascend_sfa::topology::Topology;

pub type Parts = (Box<dyn Backend>, Box<dyn Communicator>);

pub fn cpu() -> Box<dyn Backend> {
    ascend_sfa::backend::cpu(Default::default()).unwrap()
}

/// Connects each rank once, in this process.
pub fn host_ranks(
    topology: &Topology,
    backend: impl Fn() -> Box<dyn Backend> + Sync,
) -> impl Fn(usize) -> Result<Parts> + Sync {
    let ends: Vec<_> = local_ranks(topology, Duration::from_secs(120))
        .into_iter()
        .map(|end| Mutex::new(Some(end)))
        .collect();
    move |rank| Ok((backend(), Box::new(ends[rank].lock().unwrap().take().unwrap()) as Box<dyn Communicator>))
}

/// A tiny f32 layer with `block_size`-token blocks, two heads a rank and room for any test's steps.
pub fn small_config((tp, pcp, dcp): (usize, usize, usize), block_size: usize) -> LayerConfig {
    let topology = Topology::new(tp, pcp, dcp).unwrap().with_blocks(block_size, block_size).unwrap();
    let shape = AttentionShape {
        heads: 2 * tp,
        latent_dim: 8,
        rope_dim: 4,
        index_heads: 2,
        index_dim: 4,
        topk: 6,
        scale: 0.3,
    };
    let mut limits = Limits::new(4096, 16, 8192);
    limits.speculative_tokens = 3;
    LayerConfig::new(topology, shape, ascend_sfa::memory::DType::F32, limits)
}

/// The least workspace that the refusal of a smaller one names.
pub fn least_workspace(config: &LayerConfig) -> usize {
    let mut config = *config;
    config.workspace_bytes = Some(0);
    least_named_in(&plan::cost(&config, &Batch::new(&[])).unwrap_err())
}

pub fn least_named_in(refusal: &ascend_sfa::Error) -> usize {
    refusal.to_string().split_once("at least ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
}

pub fn pick<T: Copy>(rng: &mut fastrand::Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn divisors(n: usize) -> Vec<usize> {
    (1..=n).filter(|&d| n.is_multiple_of(d)).collect()
}

/// Any legal topology of up to `most` ranks, odd sizes included, with any interleave and shard count.
pub fn random_topology(rng: &mut fastrand::Rng, most: usize, block_sizes: &[usize]) -> Topology {
    let pcp = pick(rng, &[1, 1, 2, 2, 3, 4, 5]).min(most);
    let tp = rng.usize(1..=(most / pcp).min(6));
    let dcp = if pcp == 1 {
        pick(rng, &[divisors(tp), vec![tp]].concat())
    } else {
        pick(rng, &[1, pcp, tp * pcp, tp * pcp])
    };
    let block_size = pick(rng, block_sizes);
    let interleave = if rng.bool() { block_size } else { pick(rng, &divisors(block_size)) };
    let topology = Topology::new(tp, pcp, dcp).unwrap().with_blocks(block_size, interleave).unwrap();
    topology.with_indexer_shards(pick(rng, &[divisors(dcp), vec![dcp]].concat())).unwrap()
}
