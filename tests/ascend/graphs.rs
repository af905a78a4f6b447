//! A decode step is captured once, and replayed with new requests and lengths.

use ascend_sfa::Result;
use ascend_sfa::comm::hccl::ThreadRanks;
use ascend_sfa::plan::{CacheFormat, Cost, GraphShape, LayerConfig, QuerySplit};
use fastrand::Rng;

use crate::common::ranks::{OnDevice, Runner, Served, as_inputs, check, on_each_rank};
use crate::common::trace::{Step, Trace};
use crate::emulator::Package::{V023, V035};
use crate::emulator::{Counter, Emulator};
use crate::layer::{config, ranks, ties};

/// Decodes of one graph shape: they cross the top-k and a block's end, change places, leave, and give way to
/// a prefill that is larger than anything before it.
pub fn trace(config: LayerConfig) -> Trace {
    let lengths = [(14, 20), (4, 9), (60, 63)];
    let mut trace = Trace::new(config, &[true, false], &lengths, false, &mut Rng::with_seed(5));
    let graph = Some(GraphShape { requests: 3, tokens: 5, context: 70 });
    let decode = |entries: &[_]| Step { graph, ..Step::of(entries) };
    trace.steps = vec![
        Step::of(&[(0, 0, 14), (1, 0, 4)]),
        decode(&[(0, 14, 1), (1, 4, 1)]),
        decode(&[(1, 5, 3), (0, 15, 2)]),
        Step::of(&[(2, 0, 60)]),
        decode(&[(2, 60, 3), (0, 17, 1), (1, 8, 1)]),
        decode(&[]),
        decode(&[(0, 18, 2)]),
    ];
    trace
}

/// Serves the steps that have a graph shape by replaying one graph of all layers.
pub fn serve_by_replay(trace: &Trace, ranks: &ThreadRanks, rank: usize) -> Result<Vec<Served>> {
    let (npu, communicator) = ranks.join(rank)?;
    let mut runner = Runner::new(trace, rank, (npu.backend(), communicator))?;
    let mut captured = None;
    let mut serve = |step: &Step| {
        if step.graph.is_none() {
            return runner.step(step);
        }
        let tokens = runner.load(step)?;
        let inputs: Vec<_> =
            (0..trace.indexer_layers.len()).map(|layer| runner.inputs(&tokens, layer)).collect();
        if captured.is_none() {
            let mut buffers = Vec::new();
            for tensors in &inputs {
                let placed = tensors.iter().map(|tensor| OnDevice::new(&mut runner.layer, tensor));
                buffers.push((placed.collect::<Result<Vec<_>>>()?, runner.outputs(tokens.len())?.1));
            }
            let topk = runner.outputs(tokens.len())?.0;
            let mut forward = || {
                let mut layers = runner.caches.iter().zip(&buffers).zip(&trace.indexer_layers);
                layers.try_for_each(|((cache, (inputs, out)), &has_indexer)| {
                    cache.with(|cache| {
                        runner.layer.forward(&as_inputs(inputs, has_indexer), cache, topk.view(), out.view())
                    })
                })
            };
            forward()?;
            captured = Some((npu.capture(forward)?, buffers, topk));
        }
        let (graph, buffers, topk) = captured.as_ref().unwrap();
        for (buffer, tensor) in buffers.iter().flat_map(|(inputs, _)| inputs).zip(inputs.iter().flatten()) {
            runner.layer.backend().upload(buffer.view(), tensor.bytes())?;
        }
        graph.replay()?;
        let topk = topk.download(&mut runner.layer)?.as_slice()?.to_vec();
        let layers =
            buffers.iter().map(|(_, out)| Ok((out.download(&mut runner.layer)?.to_f32(), topk.clone())));
        Ok(Served { tokens, layers: layers.collect::<Result<_>>()?, cost: Cost::default() })
    };
    let served = trace.steps.iter().map(&mut serve).collect::<Result<_>>();
    served.inspect_err(|error| runner.layer.abort(error))
}

#[test]
fn a_captured_decode_is_replayed_with_new_lengths() {
    let (plain, int8) = (CacheFormat::Auto, CacheFormat::Int8);
    let cases = [
        (V035, (1, 1, 1), 1, plain, QuerySplit::Auto),
        (V035, (2, 2, 4), 1, plain, QuerySplit::On),
        (V035, (2, 2, 4), 2, int8, QuerySplit::On),
        (V035, (1, 2, 2), 2, plain, QuerySplit::Off),
        (V023, (2, 2, 2), 2, plain, QuerySplit::On),
        (V023, (3, 1, 3), 3, int8, QuerySplit::Off),
    ];
    for ((package, sizes, shards, format, split), kernels) in
        cases.into_iter().flat_map(|case| [(case, true), (case, false)])
    {
        let (emulator, mut config) = (Emulator::start(), config(sizes, shards));
        (config.kv_cache, config.index_cache, config.routing.query_split) = (format, format, split);
        let (trace, ranks) = (trace(config), ranks(&config, package, kernels));
        let served = on_each_rank(config.topology.stage_size(), |rank| serve_by_replay(&trace, &ranks, rank));
        check(&trace, served, ties(&config, package));
        assert_eq!(emulator.count(Counter::Replays, Some(0)), 5);
    }
}
