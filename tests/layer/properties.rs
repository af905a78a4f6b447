//! However the work is split, the result is the single-device result.

use std::collections::HashSet;

use ascend_sfa::backend::{Backend, CpuOptions, cpu, reference};
use ascend_sfa::memory::DType;
use ascend_sfa::plan::{
    self, AttentionShape, Batch, CacheFormat, LayerConfig, Limits, Planner, QuerySplit, Request, Route,
    Routes, Routing,
};
use ascend_sfa::topology::Topology;
use fastrand::Rng;

use crate::common::ranks::{Ties, check, serve};
use crate::common::trace::{Step, Trace};
use crate::common::{self, host_ranks, pick, random_topology};

/// `SFA_TEST_SEEDS` sets how many seeds each property takes.
fn seeds(usual: u64) -> std::ops::Range<u64> {
    let default = if crate::spawn::emulated() { usual / 8 } else { usual };
    0..std::env::var("SFA_TEST_SEEDS").map_or(default, |count| count.parse().unwrap())
}

fn random_config(rng: &mut Rng) -> LayerConfig {
    let topology = random_topology(rng, 12, &[1, 2, 3, 4, 6]);
    let shape = AttentionShape {
        heads: topology.tp() * rng.usize(1..=2),
        latent_dim: pick(rng, &[1, 3, 8, 17]),
        rope_dim: pick(rng, &[0, 1, 4]),
        index_heads: pick(rng, &[1, 1, 2, 3]),
        index_dim: pick(rng, &[1, 5, 16, 48, 48]),
        topk: pick(rng, &[1, 2, 5, 12]),
        scale: 0.4,
    };
    let mut limits = Limits::new(400, 8, 200);
    limits.speculative_tokens = rng.usize(..=3);
    let mut config = LayerConfig::new(
        topology,
        shape,
        pick(rng, &[DType::F32, DType::F32, DType::Bf16, DType::F16]),
        limits,
    );
    let formats = [CacheFormat::Auto, CacheFormat::Auto, CacheFormat::Auto, CacheFormat::Int8];
    (config.kv_cache, config.index_cache) = (pick(rng, &formats), pick(rng, &formats));
    let routes =
        pick(rng, &[Routes::Auto, Routes::Auto, Routes::LeastBytes, Routes::LeastBytes, Routes::Gather]);
    config.routing = Routing::new(routes, pick(rng, &[QuerySplit::Auto, QuerySplit::On, QuerySplit::Off]));
    // Figures on the scale of these tiny steps, so that `auto` goes both ways.
    config.routing.collective_latency_us = pick(rng, &[0.0, 0.002, 30.0]);
    config.routing.indexer_tflops = pick(rng, &[0.01, 1.0, 50.0]);
    config
}

fn random_trace(seed: u64) -> Trace {
    let mut rng = Rng::with_seed(seed);
    let (config, layers) = (
        random_config(&mut rng),
        pick::<&[bool]>(&mut rng, &[&[true], &[true, false], &[true, false, true]]),
    );
    Trace::random(config, layers, 70, rng.u8(..3) > 0, &mut rng)
}

/// The same requests on one rank, each in one step.
fn on_one_rank(trace: &Trace) -> Trace {
    let mut single = trace.clone();
    single.config.topology = Topology::new(1, 1, 1).unwrap();
    single.num_blocks = single.sequences.len();
    single.sequences.iter_mut().zip(0..).for_each(|(sequence, block)| sequence.blocks = vec![block]);
    let whole = |(id, sequence): (usize, &common::trace::Sequence)| {
        Step::of(&[(id, 0, sequence.layers[0].index_k.len())])
    };
    single.steps = single.sequences.iter().enumerate().map(whole).collect();
    single
}

fn assert_single_device_result(
    trace: &Trace,
    backend: impl Fn(usize) -> Box<dyn Backend> + Sync,
    threads: usize,
) {
    let run = |trace: &Trace, threads| {
        check(trace, serve(trace, host_ranks(&trace.config.topology, || backend(threads))), Ties::Ordered)
    };
    let (split, single) = (run(trace, threads), run(&on_one_rank(trace), 1));
    for (token, selection) in &split {
        assert_eq!(selection, &single[token], "{:?} {token:?}", trace.config);
    }
}

#[test]
fn any_split_gives_the_single_rank_selection_and_output_on_the_cpu() {
    let backend = |threads| cpu(CpuOptions { threads: Some(threads), ..CpuOptions::default() }).unwrap();
    seeds(600)
        .for_each(|seed| assert_single_device_result(&random_trace(seed), backend, 1 + seed as usize % 2));
}

#[test]
fn any_split_gives_the_single_rank_selection_and_output_on_the_reference() {
    seeds(40)
        .for_each(|seed| assert_single_device_result(&random_trace(1_000_000 + seed), |_| reference(), 1));
}

#[test]
fn the_random_traces_take_every_route_on_every_kind_of_topology() {
    let mut seen = HashSet::new();
    for trace in (0..600).map(random_trace) {
        let (topology, split) = (trace.config.topology, trace.config.routing.query_split);
        let kind = (topology.pcp() > 1, topology.tp() > 1 && topology.dcp() == topology.stage_size());
        for step in trace.steps.iter().filter(|step| step.rows.is_none()) {
            let routes = trace.with_batch(step, |batch| plan::routes(&trace.config, batch)).unwrap();
            for (entry, routes) in step.entries.iter().zip(routes) {
                let long_prefill =
                    entry.sequence.is_some_and(|id| entry.computed < trace.sequences[id].prompt_len)
                        && entry.scheduled >= 3 * topology.pcp();
                seen.insert(("attention", kind, long_prefill, None, routes.attention));
                seen.extend(routes.indexer.map(|route| ("indexer", kind, long_prefill, Some(split), route)));
            }
        }
    }
    for kind in [(false, true), (true, false), (true, true)] {
        for (long_prefill, route) in [false, true]
            .into_iter()
            .flat_map(|long| [(long, Route::GatherHistory), (long, Route::MoveQueries)])
        {
            let splits = [QuerySplit::Auto, QuerySplit::On, QuerySplit::Off]
                .map(|split| ("indexer", kind, long_prefill, Some(split), route));
            for case in splits.into_iter().chain([("attention", kind, long_prefill, None, route)]) {
                assert!(seen.contains(&case), "no trace has {case:?}");
            }
        }
    }
}

#[test]
fn predicted_bytes_collectives_and_pairs_equal_the_counted_ones() {
    for trace in seeds(150).map(|seed| random_trace(2_000_000 + seed)) {
        let ranks = serve(&trace, host_ranks(&trace.config.topology, common::cpu));
        for (index, step) in trace.steps.iter().enumerate().filter(|(_, step)| step.rows.is_none()) {
            let counted: Vec<_> = ranks.iter().map(|steps| steps.as_ref().unwrap()[index].cost).collect();
            assert_eq!(
                trace.with_batch(step, |batch| plan::cost(&trace.config, batch)).unwrap(),
                counted,
                "{:?} {step:?}",
                trace.config
            );
        }
    }
}

#[test]
fn with_the_query_split_on_each_pair_is_scored_exactly_once() {
    for mut trace in seeds(150).map(|seed| random_trace(3_000_000 + seed)) {
        trace.config.routing.query_split = QuerySplit::On;
        let ranks = serve(&trace, host_ranks(&trace.config.topology, common::cpu));
        for (index, step) in trace.steps.iter().enumerate() {
            // A captured step cannot know which rows are short.
            let needs_scoring = |&visible: &usize| step.graph.is_some() || visible > trace.config.shape.topk;
            let real = step.entries.iter().filter(|entry| entry.sequence.is_some());
            let pairs: usize = real
                .flat_map(|entry| entry.computed + 1..=entry.computed + entry.scheduled)
                .filter(needs_scoring)
                .sum();
            let scored: u64 =
                ranks.iter().map(|steps| steps.as_ref().unwrap()[index].cost.scored_pairs).sum();
            assert_eq!(scored, pairs as u64, "{:?} {step:?}", trace.config);
        }
    }
}

#[test]
fn the_tightest_limits_that_admit_a_batch_have_room_for_its_plan() {
    for seed in seeds(300) {
        let mut rng = Rng::with_seed(4_000_000 + seed);
        let mut config = random_config(&mut rng);
        let longest = pick(&mut rng, &[4, 40, 3000]);
        let sizes: Vec<_> = (0..rng.usize(1..60))
            .map(|_| (rng.usize(..longest), pick(&mut rng, &[1, 1, 4, longest])))
            .collect();
        let blocks: Vec<i32> = (0..6000).collect();
        let request = |&(computed, tokens): &(usize, usize)| {
            let ids = &blocks[..(computed + tokens).div_ceil(config.topology.block_tokens())];
            Request::new(
                computed,
                tokens,
                if tokens < 5 && computed % 2 == 0 { computed } else { computed + tokens },
                ids,
            )
        };
        let requests: Vec<_> = sizes.iter().map(request).collect();
        let batch = Batch::new(&requests);
        config.limits = Limits::for_batch(&config.topology, &batch);
        assert_eq!(
            plan::cost(&config, &batch).map(|costs| costs.len()),
            Ok(config.topology.stage_size()),
            "{config:?}"
        );
        let mut planner = Planner::new(config.topology, config.limits, 0).unwrap();
        planner.split(&batch).unwrap();
        assert_eq!(
            planner.metadata().map(|meta| meta.runs_as_prefill.len()),
            Ok(requests.len()),
            "{config:?}"
        );
    }
}
