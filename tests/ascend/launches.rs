//! What a steady decode step asks of the device. docs/npu.md has the same table.

use ascend_sfa::plan::{CacheFormat, GraphShape, QuerySplit, Routes, TokenSplit};
use fastrand::Rng;

use crate::common::ranks::{OnDevice, Runner, as_inputs, check, on_each_rank};
use crate::common::trace::{Step, Trace};
use crate::emulator::Package::V035;
use crate::emulator::{Counter, Emulator};
use crate::graphs;
use crate::layer::{config, ranks, ties};

/// How a decode layer attends.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Plain,
    TokenSplit,
    NarrowRows,
    /// Plainly, with pools of four index keys.
    Pooled,
}

/// Rank 0's launches and collectives in a layer with an indexer, then in one that shares its top-k.
fn steady_decode(
    sizes: (usize, usize, usize),
    format: CacheFormat,
    kernels: bool,
    way: Way,
) -> [(u64, u64); 2] {
    let emulator = Emulator::start();
    let mut config = config(sizes, 1);
    config.kv_cache = format;
    config.index_cache = format;
    config.routing.query_split = QuerySplit::Off;
    config.shape.index_heads = 64;
    config.shape.heads = 2 * sizes.0;
    config.token_split = if way == Way::TokenSplit { TokenSplit::On } else { TokenSplit::Off };
    if way == Way::NarrowRows {
        // An invariant layer with automatic routes has them whatever they cost.
        config.topology = config.topology.with_blocks(16, 1).unwrap();
        config.routing.routes = Routes::Auto;
        config.batch_invariant = true;
    }
    if way == Way::Pooled {
        config.topology = config.topology.with_blocks(64, 64).unwrap();
        config.shape.topk = 2048;
        config.index_pool = 4;
    }
    let mut trace = Trace::new(config, &[true, false], &[(9, 12), (7, 10)], false, &mut Rng::with_seed(7));
    let graph = Some(GraphShape { requests: 2, tokens: 2, context: 16 });
    trace.steps = vec![Step::of(&[(0, 0, 9), (1, 0, 7)])];
    trace.steps.extend((0..2).map(|i| Step { graph, ..Step::of(&[(0, 9 + i, 1), (1, 7 + i, 1)]) }));
    let ranks = ranks(&config, V035, kernels);
    let counted = on_each_rank(config.topology.stage_size(), |rank| {
        let mut runner = Runner::new(&trace, rank, ranks.open(rank).unwrap()).unwrap();
        let warm_up: Vec<_> = trace.steps[..2].iter().map(|step| runner.step(step).unwrap()).collect();
        let inputs = runner.inputs(&warm_up[1].tokens, 0);
        let inputs: Vec<_> =
            inputs.iter().map(|tensor| OnDevice::new(&mut runner.layer, tensor).unwrap()).collect();
        let (topk, out) = runner.outputs(2).unwrap();

        let count = |counter| emulator.count(counter, Some(rank as u32));
        let host_side = || {
            [Counter::Uploads, Counter::Downloads, Counter::Syncs, Counter::Allocations, Counter::Memsets]
                .map(count)
        };
        let mut expected = host_side();
        expected[0] += 1;
        // Nothing waits for this one: it posts the ranks' check of the step.
        expected[1] += u64::from(config.topology.stage_size() > 1);
        runner.load(&trace.steps[2]).unwrap();
        let [first, with_indexer, sharing] = [0, 0, 1].map(|index| {
            let (launches, collectives) = (count(Counter::Launches), count(Counter::Collectives));
            let inputs = as_inputs(&inputs, index == 0);
            runner.caches[index]
                .with(|cache| runner.layer.forward(&inputs, cache, topk.view(), out.view()))
                .unwrap();
            (count(Counter::Launches) - launches, count(Counter::Collectives) - collectives)
        });
        assert_eq!(host_side(), expected, "one upload and the check, and nothing else");
        // The step's first layer also has that check: a copy and an all-gather.
        let check = u64::from(config.topology.stage_size() > 1);
        assert_eq!(first, (with_indexer.0 + check, with_indexer.1 + check));
        [with_indexer, sharing]
    });
    counted[0]
}

#[test]
fn a_steady_decode_layer_keeps_its_launch_and_collective_counts() {
    let (plain, int8) = (CacheFormat::Auto, CacheFormat::Int8);
    let table = [
        ((1, 1, 1), plain, true, Way::Plain, [(5, 0), (2, 0)]),
        ((2, 1, 2), plain, true, Way::Plain, [(12, 2), (9, 2)]),
        ((2, 1, 2), plain, false, Way::Plain, [(34, 2), (31, 2)]),
        ((2, 2, 4), plain, true, Way::Plain, [(13, 3), (10, 3)]),
        ((2, 2, 4), plain, false, Way::Plain, [(35, 3), (32, 3)]),
        ((2, 2, 4), int8, true, Way::Plain, [(26, 3), (14, 3)]),
        ((1, 1, 1), plain, true, Way::Pooled, [(27, 0), (2, 0)]),
        ((2, 1, 1), plain, true, Way::TokenSplit, [(10, 2), (7, 2)]),
        ((2, 1, 2), plain, true, Way::NarrowRows, [(26, 2), (23, 2)]),
    ];
    let counted = table.map(|(sizes, format, kernels, way, _)| {
        (sizes, format, kernels, way, steady_decode(sizes, format, kernels, way))
    });
    assert_eq!(counted, table);
}

/// Three layers with a sharded int8 indexer each, and the steps of the graph tests.
fn three_scoring_layers() -> Trace {
    let mut config = config((2, 1, 2), 2);
    config.index_cache = CacheFormat::Int8;
    let steps = graphs::trace(config).steps;
    let lengths = [(14, 20), (4, 9), (60, 63)];
    let mut trace =
        Trace { steps, ..Trace::new(config, &[true; 3], &lengths, false, &mut Rng::with_seed(5)) };
    // A graph's layers share one top-k tensor, so only alike layers can all be checked.
    for sequence in &mut trace.sequences {
        sequence.layers = vec![sequence.layers[0].clone(); 3];
    }
    trace
}

#[test]
fn the_indexers_metadata_is_made_once_in_a_step_and_once_in_each_graph() {
    let emulator = Emulator::start();
    let trace = three_scoring_layers();
    let ranks = ranks(&trace.config, V035, true);
    on_each_rank(2, |rank| {
        let (npu, communicator) = ranks.join(rank).unwrap();
        let mut runner = Runner::new(&trace, rank, (npu.backend(), communicator)).unwrap();
        runner.step(&trace.steps[0]).unwrap();
        let tokens = runner.load(&trace.steps[1]).unwrap();
        let inputs = runner.inputs(&tokens, 0);
        let inputs: Vec<_> =
            inputs.iter().map(|tensor| OnDevice::new(&mut runner.layer, tensor).unwrap()).collect();
        let (topk, out) = runner.outputs(tokens.len()).unwrap();

        let mut counted = emulator.count(Counter::AiCpu, Some(rank as u32));
        let mut assert_made = |times: u64, when: &str| {
            counted += times;
            assert_eq!(emulator.count(Counter::AiCpu, Some(rank as u32)), counted, "{when}");
        };
        let forward = |runner: &mut Runner<'_>| {
            runner.caches.iter().try_for_each(|cache| {
                cache.with(|cache| {
                    runner.layer.forward(&as_inputs(&inputs, true), cache, topk.view(), out.view())
                })
            })
        };
        forward(&mut runner).unwrap();
        assert_made(1, "in the warm-up");
        forward(&mut runner).unwrap();
        assert_made(0, "for the same lists again");
        runner.layer.backend().begin_step();
        forward(&mut runner).unwrap();
        assert_made(1, "when a step begins");
        for _ in 0..2 {
            npu.capture(|| forward(&mut runner)).unwrap();
            assert_made(1, "in a capture");
        }
        forward(&mut runner).unwrap();
        assert_made(1, "after a capture");
        runner.layer.backend().synchronize().unwrap();
    });
}

/// The emulator's indexer faults on metadata that was made from other lengths.
#[test]
fn layers_that_share_metadata_in_a_graph_see_each_replays_lengths() {
    let _emulator = Emulator::start();
    let trace = three_scoring_layers();
    let ranks = ranks(&trace.config, V035, true);
    let served = on_each_rank(2, |rank| graphs::serve_by_replay(&trace, &ranks, rank));
    check(&trace, served, ties(&trace.config, V035));
}
