//! Random layers and traces for the property tests.

use ascend_sfa::memory::DType;
use ascend_sfa::plan::{
    AttentionShape, CacheFormat, Hardware, LayerConfig, Limits, QuerySplit, Routes, Routing, TokenSplit,
};
use ascend_sfa::topology::Topology;
use fastrand::Rng;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::common::trace::{Calls, Trace};
use crate::common::{divisors, least_workspace};

/// Seeded. `SFA_TEST_SEEDS` sets how many cases each property takes.
pub fn runs(usual: u32) -> Config {
    let default = if crate::spawn::emulated() { usual / 8 } else { usual };
    let cases = std::env::var("SFA_TEST_SEEDS").map_or(default, |count| count.parse().unwrap());
    Config {
        cases,
        rng_seed: RngSeed::Fixed(u64::from(usual)),
        failure_persistence: None,
        ..Config::default()
    }
}

/// The cases that a property with `runs(count)` gets.
pub fn samples(count: u32) -> impl Iterator<Item = Case> {
    let mut runner = TestRunner::new(runs(count));
    (0..count).map(move |_| case().new_tree(&mut runner).unwrap().current())
}

/// Any legal topology of up to 12 ranks, odd sizes included, with any interleave and shard count.
fn topology() -> impl Strategy<Value = Topology> {
    let sizes = (select(&[1, 1, 2, 2, 3, 4, 5][..]), select(&[1, 2, 3, 4, 6][..]), any::<[Index; 4]>());
    sizes.prop_map(|(pcp, block_size, [tp, dcp, interleave, shards])| {
        let with_largest_twice = |n| [divisors(n), vec![n]].concat();
        let tp = 1 + tp.index((12 / pcp).min(6));
        let dcp = *dcp.get(&if pcp == 1 { with_largest_twice(tp) } else { vec![1, pcp, tp * pcp, tp * pcp] });
        let paged = Topology::new(tp, pcp, dcp)
            .unwrap()
            .with_blocks(block_size, *interleave.get(&with_largest_twice(block_size)));
        paged.unwrap().with_indexer_shards(*shards.get(&[vec![1], with_largest_twice(dcp)].concat())).unwrap()
    })
}

/// The same with blocks for pools of `pool` tokens. A replicated indexer cache takes any interleave.
fn with_room_for_pools(topology: Topology, pool: usize) -> Topology {
    let stretch = if topology.indexer_shards() > 1 || topology.interleave() > 1 { pool } else { 1 };
    topology.with_blocks(topology.block_size() * pool, topology.interleave() * stretch).unwrap()
}

fn shape() -> impl Strategy<Value = AttentionShape> {
    let attention = (1..=2usize, select(&[1, 3, 8, 17][..]), select(&[0, 1, 4][..]));
    let indexer =
        (select(&[1, 1, 2, 3][..]), select(&[1, 5, 16, 48, 48][..]), select(&[1, 2, 5, 12, 24][..]));
    (attention, indexer).prop_map(|((heads, latent_dim, rope_dim), (index_heads, index_dim, topk))| {
        AttentionShape { heads, latent_dim, rope_dim, index_heads, index_dim, topk, scale: 0.4 }
    })
}

/// Figures on the scale of these tiny steps, so that every `auto` goes both ways.
fn hardware() -> impl Strategy<Value = Hardware> {
    let figures =
        (select(&[0.0, 0.002, 30.0][..]), select(&[0.0, 1.0, 1e4][..]), select(&[1e-7, 1e-4, 1e-2][..]));
    figures.prop_map(|(latency, attention, pair)| {
        let mut hardware = Hardware::A3;
        hardware.collective_latency_us = Some(latency);
        hardware.link_gb_per_s = Some(100.0);
        hardware.launch_us = latency / 10.0;
        hardware.attention_start_us = 0.0;
        hardware.attention_cores = 1;
        hardware.attention_token_us = attention;
        hardware.indexer_pair_us = pair;
        hardware
    })
}

pub fn config() -> impl Strategy<Value = LayerConfig> {
    let format = || select(&[CacheFormat::Auto, CacheFormat::Auto, CacheFormat::Auto, CacheFormat::Int8][..]);
    let types = (select(&[DType::F32, DType::F32, DType::Bf16, DType::F16][..]), format(), format());
    let policies = (
        select(
            &[
                Routes::Auto,
                Routes::Auto,
                Routes::Auto,
                Routes::LeastBytes,
                Routes::LeastBytes,
                Routes::Gather,
            ][..],
        ),
        select(&[QuerySplit::Auto, QuerySplit::On, QuerySplit::Off][..]),
        select(&[TokenSplit::Auto, TokenSplit::On, TokenSplit::Off][..]),
        prop::bool::weighted(0.1),
    );
    // The bound in eighths of the least, or the default.
    let workspace = prop::option::weighted(0.6, select(&[8, 8, 9, 12, 16, 24, 40, 80][..]));
    let pool = select(&[1, 1, 1, 1, 1, 1, 2, 3, 4, 8][..]);
    (topology(), shape(), pool, types, policies, hardware(), 0..=3usize, workspace).prop_map(
        |(topology, shape, pool, (dtype, kv_cache, index_cache), policies, hardware, drafts, workspace)| {
            let mut limits = Limits::new(300, 8, 200);
            limits.speculative_tokens = drafts;
            let topk = shape.topk.next_multiple_of(pool);
            let shape = AttentionShape { heads: shape.heads * topology.tp(), topk, ..shape };
            let mut config = LayerConfig::new(with_room_for_pools(topology, pool), shape, dtype, limits);
            config.index_pool = pool;
            let (routes, query_split, token_split, batch_invariant) = policies;
            config.kv_cache = kv_cache;
            config.index_cache = index_cache;
            config.routing = Routing::new(routes, query_split);
            config.token_split = token_split;
            config.batch_invariant = batch_invariant;
            config.hardware = Some(hardware);
            config.workspace_bytes = workspace.map(|eighths: usize| least_workspace(&config) * eighths / 8);
            config
        },
    )
}

#[derive(Clone, Debug)]
pub struct Case {
    pub config: LayerConfig,
    pub indexer_layers: &'static [bool],
    pub calls: Calls,
    longest_prompt: usize,
    ties: bool,
    seed: u64,
}

impl Case {
    pub fn trace(&self) -> Trace {
        let rng = &mut Rng::with_seed(self.seed);
        Trace {
            calls: self.calls,
            ..Trace::random(self.config, self.indexer_layers, self.longest_prompt, self.ties, rng)
        }
    }
}

pub fn case() -> impl Strategy<Value = Case> {
    const LAYERS: &[&[bool]] = &[&[true], &[true, false], &[true, false, true]];
    let calls = select(&[Calls::Forward, Calls::Forward, Calls::Stages, Calls::StagesSendingEarly][..]);
    let longest = select(&[8, 24, 70, 70, 70, 70][..]);
    (config(), select(LAYERS), calls, longest, prop::bool::weighted(0.67), any::<u64>().no_shrink()).prop_map(
        |(config, indexer_layers, calls, longest_prompt, ties, seed)| Case {
            config,
            indexer_layers,
            calls,
            longest_prompt,
            ties,
            seed,
        },
    )
}
