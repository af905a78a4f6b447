//! However the work is split, the result is the single-device result.

use std::collections::HashSet;

use ascend_sfa::backend::{Backend, CpuOptions, cpu, reference};
use ascend_sfa::plan::{self, Batch, Limits, Planner, QuerySplit, Request, Route};
use ascend_sfa::topology::Topology;
use proptest::prelude::*;
use proptest::sample::select;

use crate::cases::{case, config, runs, samples};
use crate::common::ranks::{Ties, check, serve};
use crate::common::trace::{Step, Trace};
use crate::common::{self, host_ranks, least_workspace};

const CASES: u32 = 1100;

/// The same requests on one rank, each in one step.
fn on_one_rank(trace: &Trace) -> Trace {
    let mut single = trace.clone();
    single.config.topology = Topology::new(1, 1, 1).unwrap().with_blocks(120, 120).unwrap();
    single.config.workspace_bytes = None;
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

proptest! {
    #![proptest_config(runs(CASES))]

    #[test]
    fn any_split_gives_the_single_rank_selection_and_output_on_the_cpu(case in case(), threads in 1..=2usize) {
        let backend = |threads| cpu(CpuOptions { threads: Some(threads), ..CpuOptions::default() }).unwrap();
        assert_single_device_result(&case.trace(), backend, threads);
    }

    #[test]
    fn the_verifier_passes_every_program_on_every_rank(case in case()) {
        let trace = case.trace();
        let mut planner = Planner::new(trace.config.topology, trace.config.limits, 0).unwrap();
        // A backend without scores needs room for a whole history, which raises the least workspace.
        let mut without_scores = trace.config;
        if let Err(refusal) = plan::verify(&trace.config, &planner, false) {
            without_scores.workspace_bytes = Some(common::least_named_in(&refusal));
        }
        for step in &trace.steps {
            trace.plan(step, &mut planner).unwrap();
            prop_assert_eq!(plan::verify(&trace.config, &planner, true).err(), None, "{:?}", step);
            prop_assert_eq!(plan::verify(&without_scores, &planner, false).err(), None, "{:?}", step);
        }
    }
}

proptest! {
    #![proptest_config(runs(40))]

    #[test]
    fn any_split_gives_the_single_rank_selection_and_output_on_the_reference(case in case()) {
        assert_single_device_result(&case.trace(), |_| reference(), 1);
    }
}

#[test]
fn the_random_traces_take_every_route_on_every_kind_of_topology() {
    let mut seen = HashSet::new();
    for trace in samples(CASES).map(|case| case.trace()) {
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
fn the_random_traces_have_every_operation_and_repeat_each_collective_in_tiles_or_waves() {
    let mut once = HashSet::new();
    let mut repeated = HashSet::new();
    for trace in samples(CASES).map(|case| case.trace()) {
        let mut planner = Planner::new(trace.config.topology, trace.config.limits, 0).unwrap();
        for step in &trace.steps {
            trace.plan(step, &mut planner).unwrap();
            let names = plan::verify(&trace.config, &planner, true).unwrap().swap_remove(0);
            // Two kinds of token can each bring a collective of one name.
            repeated.extend(
                names.iter().filter(|&name| names.iter().filter(|&other| other == name).count() > 2).copied(),
            );
            once.extend(names);
        }
    }
    for name in
        ["new KV", "KV history", "top-k indices", "top-k candidates", "queries", "outputs", "partial results"]
    {
        assert!(repeated.contains(name), "no step repeats `{name}`");
    }
    let rarer =
        ["indexer keys", "indexer queries", "top-k of moved queries", "merged results", "gate_lengths"];
    let operations =
        ["attend to own selection", "scatter_rows", "pack_index_queries", "pool_keys", "expand_pools"];
    for name in rarer.into_iter().chain(operations) {
        assert!(once.contains(name), "no step has `{name}`");
    }
}

proptest! {
    #![proptest_config(runs(150))]

    #[test]
    fn predicted_bytes_collectives_and_pairs_equal_the_counted_ones(case in case()) {
        let trace = case.trace();
        let ranks = serve(&trace, host_ranks(&trace.config.topology, common::cpu));
        for (index, step) in trace.steps.iter().enumerate().filter(|(_, step)| step.rows.is_none()) {
            let counted: Vec<_> = ranks.iter().map(|steps| steps.as_ref().unwrap()[index].cost).collect();
            let predicted = trace.with_batch(step, |batch| plan::cost(&trace.config, batch)).unwrap();
            prop_assert_eq!(predicted, counted, "{:?}", step);
        }
    }

    #[test]
    fn with_the_query_split_on_each_pair_is_scored_exactly_once(case in case()) {
        let mut trace = case.trace();
        trace.config.routing.query_split = QuerySplit::On;
        let ranks = serve(&trace, host_ranks(&trace.config.topology, common::cpu));
        for (index, step) in trace.steps.iter().enumerate() {
            // A captured step cannot know which rows are short.
            let pool = trace.config.index_pool;
            let needs_scoring = |&keys: &usize| step.graph.is_some() || keys > trace.config.shape.topk / pool;
            let real = step.entries.iter().filter(|entry| entry.sequence.is_some());
            let visible = real.flat_map(|entry| entry.computed + 1..=entry.computed + entry.scheduled);
            let pairs: usize = visible.map(|tokens| tokens / pool).filter(needs_scoring).sum();
            let scored: u64 = ranks.iter().map(|steps| steps.as_ref().unwrap()[index].cost.scored_pairs).sum();
            prop_assert_eq!(scored, pairs as u64, "{:?}", step);
        }
    }

    #[test]
    fn a_batch_invariant_layer_gives_the_same_bits_in_any_batch_chunk_and_workspace(case in case()) {
        let mut trace = case.trace();
        trace.config.batch_invariant = true;
        trace.config.workspace_bytes = trace.config.workspace_bytes.map(|_| least_workspace(&trace.config));
        let mut alone = trace.clone();
        alone.config.workspace_bytes = None;
        let whole = |id: usize| Step::of(&[(id, 0, trace.sequences[id].layers[0].index_k.len())]);
        alone.steps = (0..trace.sequences.len()).map(whole).collect();
        let bits = |trace: &Trace| common::ranks::output_bits(trace, serve(trace, host_ranks(&trace.config.topology, common::cpu)));
        let expected = bits(&alone);
        for (token, bits) in bits(&trace) {
            prop_assert_eq!(&bits, &expected[&token], "{:?}", token);
        }
    }
}

/// Each request's computed and scheduled tokens.
fn request_sizes() -> impl Strategy<Value = Vec<(usize, usize)>> {
    select(&[4usize, 40, 3000][..])
        .prop_flat_map(|longest| prop::collection::vec((0..longest, select(vec![1, 1, 4, longest])), 1..60))
}

proptest! {
    #![proptest_config(runs(300))]

    #[test]
    fn the_tightest_limits_that_admit_a_batch_have_room_for_its_plan(mut config in config(), sizes in request_sizes()) {
        let blocks: Vec<i32> = (0..6000).collect();
        let request = |&(computed, tokens): &(usize, usize)| {
            let ids = &blocks[..(computed + tokens).div_ceil(config.topology.block_tokens())];
            let decodes = tokens < 5 && computed % 2 == 0;
            Request::new(computed, tokens, if decodes { computed } else { computed + tokens }, ids)
        };
        let requests: Vec<_> = sizes.iter().map(request).collect();
        let batch = Batch::new(&requests);
        config.limits = Limits::for_batch(&config.topology, &batch);
        config.workspace_bytes = config.workspace_bytes.map(|_| least_workspace(&config));
        for rank in plan::forecast(&config, &batch).unwrap() {
            prop_assert!(config.workspace_bytes.is_none_or(|bound| rank.workspace_bytes <= bound));
        }
        let mut planner = Planner::new(config.topology, config.limits, 0).unwrap();
        planner.split(&batch).unwrap();
        prop_assert_eq!(planner.metadata().map(|meta| meta.runs_as_prefill.len()), Ok(requests.len()));
    }
}
