//! Pooled index keys on the vendor's operators.

use std::collections::HashSet;

use ascend_sfa::plan::{CacheFormat, GraphShape, LayerConfig, QuerySplit, Routes, Routing, TokenSplit};
use fastrand::Rng;

use crate::common::pick;
use crate::common::refusal::assert_refused;
use crate::common::trace::{Calls, Step, Trace};
use crate::emulator::Emulator;
use crate::emulator::Package::{BuiltIn, V023, V035};
use crate::graphs;
use crate::layer::{assert_called, config, least_workspace, run, run_with_graph};
use crate::rig::npu;

/// With the smallest blocks that the indexer takes.
fn pooled(sizes: (usize, usize, usize), shards: usize, pool: usize) -> LayerConfig {
    let mut config = config(sizes, shards);
    let copies = sizes.2 / shards;
    let block_size = (1..)
        .map(|n| 16 * n)
        .find(|n: &usize| n.is_multiple_of(pool) && (n * copies).is_multiple_of(16 * pool))
        .unwrap();
    config.topology = config.topology.with_blocks(block_size, if shards > 1 { pool } else { 1 }).unwrap();
    config.shape.topk = 3 * pool;
    config.index_pool = pool;
    config
}

#[test]
fn any_split_gives_the_single_device_result() {
    let cases = [
        (BuiltIn, (1, 1, 1), 1),
        (BuiltIn, (2, 2, 1), 1),
        (V023, (2, 1, 2), 1),
        (V023, (1, 3, 3), 3),
        (V035, (2, 2, 4), 1),
        (V035, (2, 2, 4), 2),
        (V035, (2, 2, 2), 2),
        (V035, (4, 1, 4), 4),
    ];
    let rounds = std::env::var("SFA_TEST_SEEDS").map_or(2, |count| count.parse().unwrap());
    let mut calls = HashSet::new();
    for (turn, (package, sizes, shards)) in std::iter::repeat_n(cases, rounds).flatten().enumerate() {
        let rng = &mut Rng::with_seed(turn as u64);
        let mut config = pooled(sizes, shards, pick(rng, &[2, 3, 4, 8]));
        config.routing = match turn % 3 {
            0 => Routing::new(Routes::LeastBytes, QuerySplit::On),
            1 => Routing::upstream(),
            _ => Routing::default(),
        };
        config.index_cache = [CacheFormat::Auto, CacheFormat::Int8][turn / cases.len() % 2];
        config.shape.rope_dim = if package == V035 { 0 } else { 64 };
        config.token_split = pick(rng, &[TokenSplit::On, TokenSplit::Off]);
        config.batch_invariant = rng.bool();
        let mut trace = Trace::random(config, &[true], 70, rng.bool(), rng);
        trace.calls = pick(rng, &[Calls::Forward, Calls::Stages, Calls::StagesSendingEarly]);
        trace.config.workspace_bytes = rng.bool().then(|| least_workspace(&trace.config, package));
        calls.extend(run(&trace, package, rng.bool()));
    }
    assert_called(
        &calls,
        &["aclnnSoftmax", "aclnnLightningIndexer", "aclnnVllmAscendQuantLightningIndexerV2"],
    );
}

#[test]
fn a_replayed_decode_finishes_pools_that_its_capture_did_not() {
    let cases = [
        ((1, 1, 1), 1, CacheFormat::Auto),
        ((1, 2, 1), 1, CacheFormat::Auto),
        ((2, 2, 4), 2, CacheFormat::Auto),
        ((2, 2, 2), 2, CacheFormat::Int8),
    ];
    for (turn, (sizes, shards, format)) in cases.into_iter().enumerate() {
        let mut config = pooled(sizes, shards, 4);
        config.index_cache = format;
        run_with_graph(&graphs::trace(config), V035, turn % 2 == 0);
    }
}

#[test]
fn a_graph_with_more_tokens_than_rows_reorders_its_queries_in_each_replay() {
    let graph = Some(GraphShape { requests: 2, tokens: 24, context: 80 });
    let chunks: [&[_]; 3] = [&[(0, 0, 2), (1, 0, 1)], &[(1, 1, 17), (0, 2, 7)], &[(0, 9, 24)]];
    let mut trace = Trace::scripted(pooled((1, 1, 1), 1, 2), &[(33, 33), (18, 18)], &[]);
    trace.steps = chunks.iter().map(|entries| Step { graph, ..Step::of(entries) }).collect();
    run_with_graph(&trace, V035, true);
}

#[test]
fn a_block_with_too_few_keys_for_the_indexer_is_refused_with_the_remedy() {
    let _emulator = Emulator::start();
    let mut config = pooled((2, 1, 2), 2, 4);
    config.topology = config.topology.with_blocks(32, 32).unwrap();
    let mut backend = npu(V035, false).backend();
    assert_refused(backend.accept(&config), &["block_size 32", "pools of 4", "a multiple of 64"]);
    config.topology = config.topology.with_indexer_shards(1).unwrap();
    backend.accept(&config).unwrap();

    // A replicated cache has the keys of all four DCP ranks, so a block needs only four pools.
    let mut config = pooled((4, 1, 4), 1, 16);
    config.topology = config.topology.with_blocks(32, 32).unwrap();
    assert_refused(backend.accept(&config), &["block_size 32", "pools of 16", "a multiple of 64"]);
    config.topology = config.topology.with_blocks(64, 64).unwrap();
    backend.accept(&config).unwrap();
}
