//! Any step within the limits loads within the workspace's bound.

use std::sync::{Arc, Mutex};

use ascend_sfa::backend::reference;
use ascend_sfa::comm::{Collective, Communicator, Traffic};
use ascend_sfa::layer::Layer;
use ascend_sfa::memory::{Buffer, DType};
use ascend_sfa::plan::{Batch, GraphShape, LayerConfig, Limits, Model, Planner, Request};
use ascend_sfa::topology::Topology;
use ascend_sfa::{Error, Result};

const MIB: usize = 1 << 20;

/// Records the workspaces that a layer asks for.
#[derive(Clone, Default)]
struct Meter(Arc<Mutex<Vec<usize>>>);

impl Communicator for Meter {
    fn workspace(&mut self, bytes: usize) -> Result<Option<Buffer>> {
        self.0.lock().unwrap().push(bytes);
        Ok(None)
    }

    fn start(&mut self, collective: &Collective<'_>) -> Result<()> {
        panic!("loading started `{}`", collective.name)
    }

    fn wait(&mut self, collective: &Collective<'_>) -> Result<()> {
        panic!("loading waited for `{}`", collective.name)
    }

    fn traffic(&self) -> Traffic {
        Traffic::default()
    }
}

impl Meter {
    fn sizes(&self) -> Vec<usize> {
        self.0.lock().unwrap().clone()
    }
}

fn config(model: &str, (tp, pcp, dcp, shards): (usize, usize, usize, usize), context: usize) -> LayerConfig {
    let topology = Topology::new(tp, pcp, dcp).unwrap().with_indexer_shards(shards).unwrap();
    LayerConfig::new(
        topology,
        Model::named(model).unwrap().shape,
        DType::Bf16,
        Limits::new(16384, 256, context),
    )
}

/// Loads requests of (how many, length, new tokens), which share all but their last blocks.
fn load(
    layer: &mut Layer,
    rank: usize,
    kinds: &[(usize, usize, usize)],
    graph: Option<GraphShape>,
) -> Result<()> {
    let LayerConfig { topology, limits, .. } = *layer.config();
    let block = topology.block_tokens();
    let mut next_own = limits.max_model_len.div_ceil(block) as i32..;
    let sizes: Vec<_> =
        kinds.iter().flat_map(|&(count, len, new)| std::iter::repeat_n((len, new), count)).collect();
    let mut blocks = |&(len, new): &(usize, usize)| {
        let shared = (len - new) / block / 2;
        (0..shared as i32).chain(next_own.by_ref().take(len.div_ceil(block) - shared)).collect()
    };
    let tables: Vec<Vec<i32>> = sizes.iter().map(&mut blocks).collect();
    let request =
        |(&(len, new), ids)| Request::new(len - new, new, if new == 1 { 1 } else { len }, Vec::as_slice(ids));
    let requests: Vec<_> = sizes.iter().zip(&tables).map(request).collect();
    let mut batch = Batch::new(&requests);
    batch.graph = graph;
    let mut planner = Planner::new(topology, limits, rank)?;
    planner.split(&batch)?;
    layer.load(&planner)
}

const TOPOLOGIES: [(usize, usize, usize, usize); 8] = [
    (16, 1, 1, 1),
    (16, 1, 16, 1),
    (4, 2, 8, 8),
    (8, 8, 8, 1),
    (8, 8, 64, 64),
    (64, 1, 64, 4),
    (1, 64, 64, 64),
    (1, 64, 1, 1),
];

#[test]
fn any_step_of_16k_tokens_loads_in_384_mib_at_a_million_tokens_and_on_64_ranks() {
    const LONG: usize = 1 << 20;
    let steps: [&[(usize, usize, usize)]; 7] = [
        &[(1, LONG, 16384)],
        &[(1, 16384, 16384)],
        &[(256, LONG, 1)],
        &[(256, LONG, 64)],
        &[(16, 120_000, 1024)],
        &[(1, 4096, 128), (255, 100_000, 63)],
        &[(128, 32768, 1), (2, 200_000, 4000), (126, 3000, 65)],
    ];
    for (model, sizes) in
        TOPOLOGIES.into_iter().flat_map(|sizes| [("deepseek-v3.2", sizes), ("glm-5.2", sizes)])
    {
        let mut config = config(model, sizes, LONG);
        config.workspace_bytes = Some(384 * MIB);
        let rank = config.topology.stage_size() - 1;
        let meter = Meter::default();
        let mut layer = Layer::new(config, rank, reference(), Box::new(meter.clone())).unwrap();
        for step in steps {
            assert_eq!(load(&mut layer, rank, step, None), Ok(()), "{model} {sizes:?} {step:?}");
        }
        let graph = GraphShape { requests: 256, tokens: 256, context: LONG };
        assert_eq!(load(&mut layer, rank, &[(200, 5000, 1)], Some(graph)), Ok(()), "{model} {sizes:?}");
        assert!(meter.sizes().iter().all(|&size| size <= 384 * MIB), "{model} {sizes:?}");
        assert!(layer.workspace_bytes() <= 384 * MIB);
    }
}

#[test]
fn the_default_bound_is_reserved_once_and_nothing_grows_after() {
    for sizes in [(16, 1, 1, 1), (4, 2, 8, 1)] {
        let meter = Meter::default();
        let mut layer =
            Layer::new(config("deepseek-v3.2", sizes, 131_072), 0, reference(), Box::new(meter.clone()))
                .unwrap();
        let history = if sizes.2 > 1 { 131_072 * 1152 * 6 / 5 } else { 0 };
        // A communicator may need the last 64 bytes to align the memory.
        let reserved = 512 * MIB + history - 64;
        assert_eq!(layer.reserve(), Ok(reserved));
        load(&mut layer, 0, &[(16, 120_000, 1024)], None).unwrap();
        load(&mut layer, 0, &[(8, 500, 1)], Some(GraphShape { requests: 8, tokens: 8, context: 131_072 }))
            .unwrap();
        load(&mut layer, 0, &[(1, 131_072, 16384)], None).unwrap();
        assert_eq!(meter.sizes(), [reserved]);
    }
}

#[test]
fn a_small_step_takes_only_what_it_uses() {
    let meter = Meter::default();
    let mut layer =
        Layer::new(config("deepseek-v3.2", (4, 2, 8, 1), 1 << 20), 0, reference(), Box::new(meter.clone()))
            .unwrap();
    load(&mut layer, 0, &[(1, 30_000, 1)], None).unwrap();
    assert!(meter.sizes().iter().sum::<usize>() < MIB, "{:?}", meter.sizes());
}

#[test]
fn a_bound_below_the_least_is_refused_with_the_least_which_then_serves() {
    let mut config = config("glm-5.2", (4, 2, 8, 2), 1 << 17);
    let mut build = |bytes| {
        config.workspace_bytes = Some(bytes);
        Layer::new(config, 5, reference(), Box::new(Meter::default()))
    };
    let Err(Error::Invalid { field, reason }) = build(1000) else { panic!("1000 bytes were accepted") };
    assert_eq!(field, "workspace_bytes");
    let least: usize = reason.split(' ').find_map(|word| word.parse().ok()).unwrap();
    assert!(build(least - 1).is_err());
    let mut layer = build(least).unwrap();
    load(&mut layer, 5, &[(1, 1 << 17, 16000), (255, 9000, 1)], None).unwrap();
    assert!(layer.workspace_bytes() <= least);
}
