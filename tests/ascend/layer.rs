//! The layer's own test bodies, on the Ascend backend over HCCL.

use std::collections::HashSet;
use std::time::Duration;

use ascend_sfa::backend::ascend::{Npu, Options};
use ascend_sfa::comm::hccl::ThreadRanks;
use ascend_sfa::comm::local_ranks;
use ascend_sfa::layer::Layer;
use ascend_sfa::memory::DType;
use ascend_sfa::plan::{
    AttentionShape, CacheFormat, GraphShape, LayerConfig, Limits, QuerySplit, Routes, Routing, TokenSplit,
};
use ascend_sfa::topology::Topology;
use fastrand::Rng;

use crate::common::ranks::{Selections, Ties, check, on_each_rank, serve};
use crate::common::refusal::assert_refused;
use crate::common::trace::{Calls, Step, Trace};
use crate::common::{divisors, least_named_in, pick};
use crate::emulator::Package::{BuiltIn, V023, V035};
use crate::emulator::{Counter, Emulator, Package};
use crate::graphs;
use crate::rig::{cann, npu};

/// What each rank sends to every other in a step, to show that they have the same batch.
const FINGERPRINT_BYTES: usize = 128;

/// The operators' fixed widths, with as little else as they allow.
pub fn config((tp, pcp, dcp): (usize, usize, usize), shards: usize) -> LayerConfig {
    let topology = Topology::new(tp, pcp, dcp).unwrap().with_blocks(16, 4).unwrap();
    let shape = AttentionShape {
        heads: tp,
        latent_dim: 512,
        rope_dim: 64,
        index_heads: 2,
        index_dim: 128,
        topk: 6,
        scale: 0.1,
    };
    let mut limits = Limits::new(400, 8, 200);
    limits.speculative_tokens = 2;
    let mut config =
        LayerConfig::new(topology.with_indexer_shards(shards).unwrap(), shape, DType::Bf16, limits);
    config.routing = Routing::new(Routes::LeastBytes, QuerySplit::On);
    config
}

fn allowing_rounded_scores() -> Options {
    let mut options = Options::default();
    options.merge_rounded_scores = true;
    options
}

/// They merge by rounded scores where there are no others, so that this route is tested too.
pub fn ranks(config: &LayerConfig, package: Package, kernels: bool) -> ThreadRanks {
    ThreadRanks::new(&cann(package, kernels), &config.topology, None, allowing_rounded_scores()).unwrap()
}

/// Scores are exact in f32, but the int8 indexers round to f16 on the way and vllm-ascend 0.23 returns 16
/// bits.
pub fn ties(config: &LayerConfig, package: Package) -> Ties {
    Ties::Within(match (config.index_cache, package) {
        (_, V023) if config.topology.indexer_shards() > 1 => 1.0 / 128.0,
        (CacheFormat::Int8, _) => 1.0 / 256.0,
        _ => 1e-5,
    })
}

/// The least workspace that a layer on these operators takes.
pub fn least_workspace(config: &LayerConfig, package: Package) -> usize {
    let _emulator = Emulator::start();
    let mut config = *config;
    config.workspace_bytes = Some(0);
    let npu = Npu::open(&cann(package, false), 0, allowing_rounded_scores()).unwrap();
    let communicator = local_ranks(&config.topology, Duration::from_secs(1)).remove(0);
    least_named_in(&Layer::new(config, 0, npu.backend(), Box::new(communicator)).err().unwrap())
}

/// Serves a trace and checks it against the oracle. Returns the names of the calls that it made.
pub fn run(trace: &Trace, package: Package, kernels: bool) -> HashSet<String> {
    let (emulator, config) = (Emulator::start(), &trace.config);
    let ranks = ranks(config, package, kernels);
    let served = serve(trace, |rank| ranks.open(rank));
    // With one layer, the reported cost is all the work but the ranks' check of each step.
    let check_bytes = (trace.steps.len() * (config.topology.stage_size() - 1) * FINGERPRINT_BYTES) as u64;
    for (device, steps) in served.iter().enumerate().filter(|_| trace.indexer_layers.len() == 1) {
        let costs =
            steps.as_ref().unwrap_or_else(|error| panic!("{config:?}: {error}")).iter().map(|step| step.cost);
        let reported = costs.fold([0, check_bytes], |[pairs, bytes], cost| {
            [pairs + cost.scored_pairs, bytes + cost.recv_bytes]
        });
        let counted = [Counter::ScoredPairs, Counter::RecvBytes]
            .map(|counter| emulator.count(counter, Some(device as u32)));
        assert_eq!(reported, counted, "rank {device} of {config:?}");
    }
    check(trace, served, ties(config, package));

    let calls: Vec<_> = emulator.calls().into_iter().map(|(_, name)| name).collect();
    let metadata_launches = calls.iter().filter(|name| name.ends_with("Metadata")).count();
    assert_eq!(emulator.count(Counter::AiCpu, None), metadata_launches as u64, "on the AI CPU: {config:?}");
    assert_eq!(emulator.count(Counter::Memsets, None), 0, "{config:?}");
    calls.into_iter().collect()
}

/// TP alone, PCP alone, DCP inside TP, DCP across PCP, and DCP over both, odd sizes included.
const TOPOLOGIES: [(usize, usize, usize); 9] =
    [(1, 1, 1), (2, 1, 1), (1, 2, 1), (2, 1, 2), (4, 1, 2), (1, 3, 3), (2, 2, 2), (2, 2, 4), (2, 3, 6)];

/// A random trace on every topology and shard count. Routes and query splits rotate, and the rest is drawn at
/// random.
fn sweep(package: Package, kernels: bool, topologies: &[(usize, usize, usize)]) -> HashSet<String> {
    let rounds = std::env::var("SFA_TEST_SEEDS").map_or(1, |count| count.parse().unwrap());
    let cases =
        topologies.iter().flat_map(|&sizes| divisors(sizes.2).into_iter().map(move |shards| (sizes, shards)));
    let mut calls = HashSet::new();
    for (case, (sizes, shards)) in std::iter::repeat_n(cases, rounds).flatten().enumerate() {
        let turn = case + 2 * package as usize + usize::from(kernels);
        let (mut config, rng) = (config(sizes, shards), &mut Rng::with_seed((100 * turn + case) as u64));
        config.topology = config.topology.with_blocks(16, pick(rng, &[1, 4, 16])).unwrap();
        config.routing = Routing::new(
            [Routes::LeastBytes, Routes::Auto, Routes::LeastBytes, Routes::Gather][turn % 4],
            [QuerySplit::On, QuerySplit::Off, QuerySplit::Auto][turn % 3],
        );
        config.routing.collective_latency_us = pick(rng, &[0.0, 0.1, 30.0]);
        let formats = [CacheFormat::Auto, CacheFormat::Int8];
        (config.kv_cache, config.index_cache) = (pick(rng, &formats), pick(rng, &formats));
        config.dtype = pick(rng, &[DType::Bf16, DType::Bf16, DType::F16]);
        config.shape.rope_dim = if package == V035 { pick(rng, &[64, 64, 0]) } else { 64 };
        let layers = pick::<&[bool]>(rng, &[&[true], &[true], &[true, false]]);
        config.token_split = pick(rng, &[TokenSplit::On, TokenSplit::On, TokenSplit::Off, TokenSplit::Auto]);
        // With automatic routes, this makes the index rows narrow wherever they can be.
        config.batch_invariant = rng.bool();
        config.shape.topk = pick(rng, &[6, 20]);
        let mut trace = Trace::random(config, layers, 48, rng.bool(), rng);
        trace.calls = pick(rng, &[Calls::Forward, Calls::Stages, Calls::StagesSendingEarly]);
        trace.config.workspace_bytes = rng.bool().then(|| least_workspace(&trace.config, package));
        calls.extend(run(&trace, package, kernels));
    }
    calls
}

#[track_caller]
pub fn assert_called(calls: &HashSet<String>, names: &[&str]) {
    let missed: Vec<_> = names.iter().filter(|&&name| !calls.contains(name)).collect();
    assert!(missed.is_empty(), "no trace called {missed:?}");
}

const COLLECTIVES: [&str; 3] = ["HcclAllGather", "HcclAlltoAll", "HcclAlltoAllV"];
const KERNELS: [&str; 5] = [
    "sfa_launch_list_visible",
    "sfa_launch_remap",
    "sfa_launch_pack_partials",
    "sfa_launch_merge_partials",
    "sfa_launch_merge_candidates",
];

fn sweep_package(package: Package, operators: &[&str]) {
    let with_kernels = sweep(package, true, &TOPOLOGIES);
    assert_called(&with_kernels, &[operators, &COLLECTIVES, &KERNELS].concat());
    let without = sweep(package, false, &TOPOLOGIES);
    assert_called(&without, &[operators, &COLLECTIVES, &["aclnnAttentionUpdate", "aclnnSort"]].concat());
    assert!(KERNELS.iter().all(|&name| !without.contains(name)));
}

#[test]
fn any_split_gives_the_single_device_result_with_vllm_ascend_0_35() {
    let attention = ["aclnnSparseFlashAttentionVllm", "aclnnKvQuantSparseFlashAttentionVllm"];
    let indexers =
        ["aclnnLightningIndexer", "aclnnQuantLightningIndexer", "aclnnVllmAscendQuantLightningIndexerV2"];
    sweep_package(V035, &[&attention[..], &indexers].concat());
}

#[test]
fn any_split_gives_the_single_device_result_with_vllm_ascend_0_23() {
    let attention = ["aclnnSparseFlashAttention", "aclnnKvQuantSparseFlashAttention"];
    sweep_package(V023, &[attention, ["aclnnLightningIndexer", "aclnnLightningIndexerQuant"]].concat());
}

#[test]
fn built_in_operators_alone_serve_every_topology_without_dcp() {
    let calls = sweep(BuiltIn, false, &[(1, 1, 1), (2, 1, 1), (1, 2, 1), (3, 1, 1), (1, 3, 1), (2, 2, 1)]);
    assert_called(&calls, &["aclnnSparseFlashAttention", "aclnnKvQuantSparseFlashAttention"]);
}

/// The new prompt's keys are gathered into one fresh page, whose slot list also has a -1 for every decode.
#[test]
fn a_short_prompt_joins_more_decodes_than_a_page_has_slots() {
    const DECODES: usize = 20;
    let mut config = config((1, 2, 2), 1);
    config.limits.max_requests = DECODES + 1;
    config.routing = Routing::new(Routes::Auto, QuerySplit::Off);
    let mut lengths = vec![(2, 3); DECODES];
    lengths.push((7, 7));
    let prefill: Vec<_> = (0..DECODES).map(|sequence| (sequence, 0, 2)).collect();
    let mixed: Vec<_> = (0..DECODES).map(|sequence| (sequence, 2, 1)).chain([(DECODES, 0, 7)]).collect();
    run(&Trace::scripted(config, &lengths, &[&prefill, &mixed]), V035, true);
}

#[test]
fn indexer_shards_select_the_true_best_of_close_scores_by_default() {
    const LEN: usize = 120;
    let config = config((2, 1, 2), 2);
    let decodes: Vec<_> = (LEN - 4..LEN).map(|position| [(0, position, 1)]).collect();
    let mut steps: Vec<&[_]> = vec![&[(0, 0, LEN - 4)]];
    steps.extend(decodes.iter().map(|step| &step[..]));
    let mut trace = Trace::scripted(config, &[(LEN - 4, LEN)], &steps);
    // Each score is 1 + n / 4096 for another n, which is exact in f32. Some 32 neighbours tie in bf16.
    let mut ranking: Vec<_> = (0..LEN).collect();
    Rng::with_seed(1).shuffle(&mut ranking);
    let layer = &mut trace.sequences[0].layers[0];
    for (position, n) in ranking.into_iter().enumerate() {
        layer.index_k[position].fill(0.0);
        layer.index_k[position][..2].copy_from_slice(&[1.0, n as f32 / 4096.0]);
        layer.index_q[position].fill(0.0);
        layer.index_q[position][..2].fill(1.0);
        layer.weights[position].fill(1.0);
    }

    let _emulator = Emulator::start();
    let selections = |ranks: ThreadRanks, ties| check(&trace, serve(&trace, |rank| ranks.open(rank)), ties);
    let by_default = |package| {
        let ranks = ThreadRanks::new(&cann(package, false), &config.topology, None, Options::default());
        selections(ranks.unwrap(), Ties::Within(0.0))
    };
    let exact = by_default(V035);
    assert_eq!(by_default(V023), exact);
    assert_ne!(
        selections(ranks(&config, V023, false), ties(&config, V023)),
        exact,
        "the scores are not close"
    );
}

/// Serves the steps that have a graph shape by replay, and returns the emulator for a look at what it got.
pub fn run_with_graph(trace: &Trace, package: Package, kernels: bool) -> (Emulator, Selections) {
    let emulator = Emulator::start();
    let ranks = ranks(&trace.config, package, kernels);
    let count = trace.config.topology.stage_size();
    let served = on_each_rank(count, |rank| graphs::serve_by_replay(trace, &ranks, rank));
    let selections = check(trace, served, ties(&trace.config, package));
    (emulator, selections)
}

#[test]
fn graphs_take_the_token_split_and_narrow_rows_in_the_least_workspace() {
    let (plain, int8) = (CacheFormat::Auto, CacheFormat::Int8);
    // The sharded unquantised indexers of 0.35 have no scores, so their keys are gathered.
    let cases = [
        (V035, (2, 1, 1), 1, plain),
        (V035, (4, 1, 2), 2, plain),
        (V035, (2, 2, 2), 2, int8),
        (V023, (2, 2, 4), 4, plain),
    ];
    for (turn, (package, sizes, shards, format)) in cases.into_iter().enumerate() {
        let mut config = config(sizes, shards);
        config.topology = config.topology.with_blocks(16, 1).unwrap();
        config.routing = Routing::new(Routes::Auto, QuerySplit::On);
        config.token_split = TokenSplit::On;
        config.batch_invariant = true;
        config.kv_cache = format;
        config.index_cache = format;
        config.workspace_bytes = Some(least_workspace(&config, package));
        let (emulator, _) = run_with_graph(&graphs::trace(config), package, turn % 2 == 0);
        let all_heads = format!("heads={} ", config.shape.heads);
        assert!(emulator.trace(0).iter().any(|line| line.contains(&all_heads)), "{config:?}");
    }
}

#[test]
fn narrow_rows_are_exact_whether_or_not_a_selection_overflows_them() {
    const PROMPT: usize = 680;
    let mut config = config((2, 2, 4), 1);
    config.shape.topk = 160;
    config.limits = Limits::new(PROMPT, 2, PROMPT + 2);
    config.routing = Routing::new(Routes::Auto, QuerySplit::Off);
    config.batch_invariant = true;
    let mut trace = Trace::new(config, &[true], &[(PROMPT, PROMPT + 2); 2], false, &mut Rng::with_seed(3));
    // The first request likes only the keys of shard 1. The second keeps its random scores.
    let on_shard_1 = |position: usize| position / 4 % 4 == 1;
    let clustered = &mut trace.sequences[0].layers[0];
    for position in 0..PROMPT + 2 {
        clustered.index_k[position][0] = if on_shard_1(position) { 64.0 } else { 0.0 };
        clustered.index_q[position][0] = 64.0;
        clustered.weights[position].fill(1.0);
    }
    let graph = Some(GraphShape { requests: 2, tokens: 2, context: PROMPT + 2 });
    trace.steps = vec![
        Step::of(&[(0, 0, PROMPT)]),
        Step::of(&[(1, 0, PROMPT)]),
        // The graph is captured without an overflow, and replayed with one.
        Step { graph, ..Step::of(&[(1, PROMPT, 1)]) },
        Step { graph, ..Step::of(&[(0, PROMPT, 1), (1, PROMPT + 1, 1)]) },
        Step::of(&[(0, PROMPT + 1, 1)]),
    ];
    for kernels in [true, false] {
        let (emulator, selections) = run_with_graph(&trace, V035, kernels);
        let held_by_shard_1 = |sequence| {
            selections[&(sequence, 0, PROMPT)].iter().filter(|&&at| on_shard_1(at as usize)).count()
        };
        assert!(held_by_shard_1(0) == 160 && held_by_shard_1(1) < 128);
        let last_calls: Vec<_> =
            emulator.trace(1).into_iter().filter(|line| line.starts_with("attend")).collect();
        let widths: Vec<_> =
            last_calls.iter().rev().take(2).map(|line| line.rsplit('=').next().unwrap()).collect();
        assert_eq!(widths, ["32", "128"]);
    }
}

#[test]
fn a_token_split_of_more_heads_than_the_operators_take_is_refused() {
    let _emulator = Emulator::start();
    let mut config = config((4, 1, 1), 1);
    config.shape.heads = 256;
    let mut backend = npu(V035, false).backend();
    backend.accept(&config).unwrap();
    config.token_split = TokenSplit::On;
    assert_refused(backend.accept(&config), &["token split", "256 heads", "128"]);
}
