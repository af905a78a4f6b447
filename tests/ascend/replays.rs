//! A graph is replayed only on a step that it can serve.

use ascend_sfa::Result;
use ascend_sfa::backend::ascend::{Graph, Npu};
use ascend_sfa::layer::{Layer, PagedCache};
use ascend_sfa::memory::{DType, Tensor};
use ascend_sfa::plan::{Batch, GraphShape, Limits, Planner, Request};

use crate::common::ranks::{OnDevice, as_inputs};
use crate::common::refusal::assert_refused;
use crate::emulator::Package::V035;
use crate::emulator::{Counter, Emulator};
use crate::layer::{config, ranks};
use crate::rig::floats;

const SHAPE: GraphShape = GraphShape { requests: 2, tokens: 2, context: 32 };

/// One layer object on one device, with no limit on block ids, so that only its caches bound them.
struct Rig {
    npu: Npu,
    planner: Planner,
    layer: Layer,
    inputs: Vec<OnDevice>,
    topk: OnDevice,
    out: OnDevice,
}

impl Rig {
    fn new() -> Self {
        let config = config((1, 1, 1), 1);
        let (npu, communicator) = ranks(&config, V035, true).join(0).unwrap();
        let mut layer = Layer::new(config, 0, npu.backend(), communicator).unwrap();
        let mut placed = |tensor: Tensor| OnDevice::new(&mut layer, &tensor).unwrap();
        let shapes: [&[usize]; 7] =
            [&[2, 1, 512], &[2, 1, 64], &[2, 512], &[2, 64], &[2, 2, 128], &[2, 128], &[2, 2]];
        let inputs = shapes.map(|shape| placed(floats(DType::Bf16, shape, || 0.5))).into();
        let topk = placed(Tensor::zeros(DType::I32, &[2, config.shape.topk]).unwrap());
        let out = placed(Tensor::zeros(DType::Bf16, &[2, 1, 512]).unwrap());
        let planner = Planner::new(config.topology, config.limits, 0).unwrap();
        Self { npu, planner, layer, inputs, topk, out }
    }

    /// Loads a request's first token, which goes to `block`.
    fn load(&mut self, draft: usize, block: i32, graph: Option<GraphShape>) -> Result<()> {
        let blocks = [block];
        let requests = [Request::new(0, 1, 1, &blocks)];
        let mut batch = Batch::new(&requests);
        batch.graph = graph;
        self.planner.split(&batch)?;
        self.layer.load_draft(draft, &self.planner)
    }

    fn forward(&mut self, cache: &PagedCache) -> Result<()> {
        let inputs = as_inputs(&self.inputs, true);
        cache.with(|cache| self.layer.forward(&inputs, cache, self.topk.view(), self.out.view()))
    }

    fn capture(&mut self, caches: &[PagedCache]) -> Graph {
        let npu = self.npu.clone();
        let mut all_layers = || caches.iter().try_for_each(|cache| self.forward(cache));
        all_layers().unwrap();
        npu.capture(all_layers).unwrap()
    }

    /// A token that sees only itself gives its own latent back.
    #[track_caller]
    fn assert_replays(&mut self, graph: &Graph) {
        self.layer.backend().upload(self.out.view(), &[0; 2 * 2 * 512]).unwrap();
        graph.replay().unwrap();
        assert_eq!(self.out.download(&mut self.layer).unwrap().to_f32()[..512], [0.5; 512]);
    }
}

#[test]
fn a_replay_after_a_step_of_another_shape_is_refused() {
    let emulator = Emulator::start();
    let mut rig = Rig::new();
    let caches = [rig.layer.allocate_cache(4, true).unwrap()];
    rig.load(0, 0, Some(SHAPE)).unwrap();
    let graph = rig.capture(&caches);
    for (other, words) in [
        (Some(GraphShape { requests: 1, ..SHAPE }), "has GraphShape { requests: 1,"),
        (Some(GraphShape { tokens: 1, ..SHAPE }), "tokens: 1"),
        (Some(GraphShape { context: 64, ..SHAPE }), "context: 64"),
        (None, "no graph shape"),
    ] {
        rig.load(0, 1, other).unwrap();
        assert_refused(graph.replay(), &["captured for GraphShape { requests: 2", words]);
    }
    assert_eq!(emulator.count(Counter::Replays, None), 0);

    rig.load(0, 1, Some(SHAPE)).unwrap();
    // A draft step has lists of its own.
    rig.load(1, 2, None).unwrap();
    rig.assert_replays(&graph);
}

#[test]
fn a_replay_with_a_block_id_past_any_captured_cache_is_refused() {
    let _emulator = Emulator::start();
    let mut rig = Rig::new();
    let caches = [8, 4, 6].map(|blocks| rig.layer.allocate_cache(blocks, true).unwrap());
    rig.load(0, 0, Some(SHAPE)).unwrap();
    let graph = rig.capture(&caches);
    rig.load(0, 4, Some(SHAPE)).unwrap();
    assert_refused(graph.replay(), &["block id 4", "only 4 blocks"]);
    rig.load(0, 3, Some(SHAPE)).unwrap();
    rig.assert_replays(&graph);
}

#[test]
fn a_step_without_a_graph_shape_is_replayed_only_until_the_next_load() {
    let _emulator = Emulator::start();
    let mut rig = Rig::new();
    let caches = [rig.layer.allocate_cache(4, true).unwrap()];
    rig.load(0, 0, None).unwrap();
    let graph = rig.capture(&caches);
    rig.assert_replays(&graph);
    rig.load(0, 1, None).unwrap();
    assert_refused(graph.replay(), &["no graph shape", "GraphShape"]);
}

#[test]
fn a_replay_after_a_refused_load_is_refused() {
    let _emulator = Emulator::start();
    let mut rig = Rig::new();
    let caches = [rig.layer.allocate_cache(4, true).unwrap()];
    rig.load(0, 0, Some(SHAPE)).unwrap();
    let graph = rig.capture(&caches);
    let foreign = Planner::new(rig.layer.config().topology, Limits::new(7, 1, 9), 0).unwrap();
    rig.layer.load(&foreign).unwrap_err();
    assert_refused(graph.replay(), &["last `load` failed"]);
    rig.load(0, 1, Some(SHAPE)).unwrap();
    rig.assert_replays(&graph);
}

#[test]
fn each_capture_has_a_number_of_its_own() {
    let _emulator = Emulator::start();
    let npu = Rig::new().npu;
    let mut backend = npu.backend();
    assert_eq!(backend.hardware(), Some("a2"));
    let mut seen = Vec::new();
    for _ in 0..2 {
        assert_eq!(backend.capture_id(), Ok(None));
        npu.capture(|| (0..2).try_for_each(|_| backend.capture_id().map(|id| seen.push(id.unwrap()))))
            .unwrap();
    }
    assert!(seen[0] == seen[1] && seen[2] == seen[3] && seen[1] != seen[2], "{seen:?}");
}
