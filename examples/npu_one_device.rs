//! One layer on one NPU: a prefill, then decode steps replayed from a graph.
//!
//! `cargo run --release --example npu_one_device`

mod npu_common;

use ascend_sfa::backend::ascend::{Cann, Location, Npu, Options};
use ascend_sfa::comm::hccl;
use ascend_sfa::layer::Layer;
use ascend_sfa::plan::{Batch, GraphShape, Planner, Request};
use ascend_sfa::topology::Topology;
use npu_common::{Activations, BLOCKS, LENGTH, PROMPT, Sample};

fn main() -> anyhow::Result<()> {
    let outcome = serve();
    Cann::finalize()?;
    outcome
}

fn serve() -> anyhow::Result<()> {
    let config = npu_common::config(Topology::new(1, 1, 1)?)?;
    let npu = Npu::open(&Cann::load(&Location::default())?, 0, Options::default())?;
    // A single rank has no groups, so there is no root info to pass on.
    let communicator = hccl::connect(&npu, &config.topology, 0, |_, _, _| Ok(()))?;
    let mut layer = Layer::new(config, 0, npu.backend(), communicator)?;
    let mut planner = Planner::new(config.topology, config.limits, 0)?;
    let cache = layer.allocate_cache(BLOCKS, true)?;
    let block_ids: Vec<_> = (0..BLOCKS as i32).collect();

    let sample = Sample::new()?;
    let activations = Activations::new(layer.backend(), 0..config.shape.heads)?;
    let (inputs, topk, out) = activations.arguments();
    let forward = |layer: &mut Layer| cache.with(|cache| layer.forward(&inputs, cache, topk, out));

    let prompt: Vec<_> = (0..PROMPT).collect();
    planner.split(&Batch::new(&[Request::new(0, PROMPT, PROMPT, &block_ids)]))?;
    layer.load(&planner)?;
    activations.fill(layer.backend(), &sample, &prompt)?;
    forward(&mut layer)?;
    activations.check(layer.backend(), &sample, &prompt)?;

    let shape = GraphShape { requests: 1, tokens: 1, context: LENGTH };
    let mut graph = None;
    for position in PROMPT..LENGTH {
        // Lengths and slots are uploaded outside the graph, which reads them from the device.
        planner.split(&Batch::new(&[Request::new(position, 1, PROMPT, &block_ids)]).captured(shape))?;
        layer.load(&planner)?;
        activations.fill(layer.backend(), &sample, &[position])?;
        match &graph {
            None => {
                // The direct run allocates all that the capture will need.
                forward(&mut layer)?;
                graph = Some(npu.capture(|| forward(&mut layer))?);
            }
            Some(graph) => graph.replay()?,
        }
        activations.check(layer.backend(), &sample, &[position])?;
    }
    println!("{LENGTH} tokens match the reference on {}", layer.backend().describe());
    Ok(())
}
