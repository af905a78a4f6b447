//! What a steady decode step asks of the device. docs/npu.md has the same table.

use ascend_sfa::plan::{CacheFormat, GraphShape, QuerySplit};
use fastrand::Rng;

use crate::common::ranks::{OnDevice, Runner, as_inputs, on_each_rank};
use crate::common::trace::{Step, Trace};
use crate::emulator::Package::V035;
use crate::emulator::{Counter, Emulator};
use crate::layer::{config, ranks};

/// Rank 0's launches and collectives in a layer with an indexer, then in one that shares its top-k.
fn steady_decode(sizes: (usize, usize, usize), format: CacheFormat, kernels: bool) -> [(u64, u64); 2] {
    let (emulator, mut config) = (Emulator::start(), config(sizes, 1));
    (config.kv_cache, config.index_cache, config.routing.query_split) = (format, format, QuerySplit::Off);
    (config.shape.index_heads, config.shape.heads) = (64, 2 * sizes.0);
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
        let host_side =
            || [Counter::Uploads, Counter::Downloads, Counter::Syncs, Counter::Allocations].map(count);
        let before = host_side();
        runner.load(&trace.steps[2]).unwrap();
        let layers = [0, 1].map(|index| {
            let (launches, collectives) = (count(Counter::Launches), count(Counter::Collectives));
            let inputs = as_inputs(&inputs, index == 0);
            runner.caches[index]
                .with(|cache| runner.layer.forward(&inputs, cache, topk.view(), out.view()))
                .unwrap();
            (count(Counter::Launches) - launches, count(Counter::Collectives) - collectives)
        });
        assert_eq!(
            host_side(),
            [before[0] + 1, before[1], before[2], before[3]],
            "one upload, and nothing else"
        );
        layers
    });
    counted[0]
}

#[test]
fn a_steady_decode_layer_keeps_its_launch_and_collective_counts() {
    let (plain, int8) = (CacheFormat::Auto, CacheFormat::Int8);
    let table = [
        ((1, 1, 1), plain, true, [(5, 0), (2, 0)]),
        ((2, 1, 2), plain, true, [(12, 2), (8, 2)]),
        ((2, 1, 2), plain, false, [(30, 2), (15, 2)]),
        ((2, 2, 4), plain, true, [(13, 3), (9, 3)]),
        ((2, 2, 4), plain, false, [(37, 3), (22, 3)]),
        ((2, 2, 4), int8, true, [(23, 3), (13, 3)]),
    ];
    let counted = table
        .map(|(sizes, format, kernels, _)| (sizes, format, kernels, steady_decode(sizes, format, kernels)));
    assert_eq!(counted, table);
}
