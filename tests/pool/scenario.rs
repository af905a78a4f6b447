//! One request that is served once, saved, and resumed in a new cluster.

use std::ops::Range;

use ascend_sfa::cluster::{Chunk, Cluster, Output, RequestId, Tokens};
use ascend_sfa::memory::DType;
use ascend_sfa::plan::LayerConfig;
use ascend_sfa::pool::{KeySpace, Loaded, Prompt, Saved, Store};
use ascend_sfa::topology::Topology;

use crate::common::oracle::{Activations, as_set, assert_close};
use crate::common::{cpu, small_config};
use crate::{counting, hashed};

/// The second layer shares the first one's top-k, so it has no indexer cache.
pub const INDEXER_LAYERS: [bool; 3] = [true, false, true];
/// TP2/PCP2 with DCP = TP x PCP, and with DCP = PCP.
pub const MAIN_SIZES: [(usize, usize, usize); 2] = [(2, 2, 4), (2, 2, 2)];
const DECODES: usize = 2;

/// A small layer whose caches have upstream's layout.
pub fn bf16(sizes: (usize, usize, usize)) -> LayerConfig {
    let mut config = small_config(sizes, 4);
    config.dtype = DType::Bf16;
    config
}

pub struct Scenario {
    pub config: LayerConfig,
    /// The layout of the cluster that resumes.
    loader: Topology,
    pub space: KeySpace,
    pub prompt: Prompt,
    pub activations: Vec<Activations>,
    tokens: Vec<Tokens>,
    /// The cluster that served it without a pool, and the selections of each token and layer.
    origin: (Cluster, RequestId),
    uncached: Vec<Vec<Vec<i32>>>,
}

impl Scenario {
    pub fn new(config: LayerConfig, len: usize, seed: usize) -> Self {
        Self::with(config, len, seed, |_| ())
    }

    /// `adjust` may change each layer's random activations.
    pub fn with(config: LayerConfig, len: usize, seed: usize, adjust: impl FnMut(&mut Activations)) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed as u64);
        let mut activations =
            INDEXER_LAYERS.map(|_| Activations::random(&config, len + DECODES, false, &mut rng));
        activations.iter_mut().for_each(adjust);
        let tokens = activations.iter().zip(INDEXER_LAYERS).map(|(layer, has)| layer.tokens(&config, has));
        let tokens: Vec<_> = tokens.collect();
        let mut origin = start(config, len);
        let served = serve(&mut origin, &tokens, 0..len);
        Self {
            config,
            loader: config.topology,
            space: KeySpace::for_layer("org/m", &config).unwrap(),
            prompt: hashed(&Vec::from_iter(seed..seed + len), config.topology.block_tokens()),
            activations: activations.into(),
            tokens,
            origin,
            uncached: served
                .into_iter()
                .map(|layers| layers.into_iter().map(|(_, topk)| topk).collect())
                .collect(),
        }
    }

    /// The same under portable keys, resumed with another layout.
    pub fn portable_to(self, loader: Topology) -> Self {
        let prompt = counting(self.prompt.tokens(), loader.block_size());
        Self { loader, space: self.space.portable().unwrap(), prompt, ..self }
    }

    /// Each key of the prompt, with its chunk.
    pub fn keys(&self) -> Vec<(String, usize)> {
        let keys: Vec<_> = self.space.keys(&self.prompt).unwrap().collect();
        let hash = |key: &str| key.rsplit_once('@').unwrap().1.to_owned();
        let mut hashes: Vec<_> = keys.iter().map(|key| hash(key)).collect();
        hashes.dedup();
        keys.into_iter()
            .map(|key| (key.clone(), hashes.iter().position(|h| *h == hash(&key)).unwrap()))
            .collect()
    }

    pub fn save(&mut self, store: &dyn Store) -> Saved {
        self.origin.0.save_prefix(self.origin.1, &self.prompt, &self.space, store).unwrap()
    }

    /// Loads what it can into a new cluster, serves the rest, and checks that the answer is the uncached one.
    pub fn resume(&self, store: &dyn Store) -> Loaded {
        self.resume_after(0, store)
    }

    /// The same, when the new cluster has already computed the first `local` tokens.
    pub fn resume_after(&self, local: usize, store: &dyn Store) -> Loaded {
        let mut config = self.config;
        config.topology = self.loader;
        let (mut cluster, request) = start(config, self.prompt.tokens());
        cluster.step(&[Chunk { request, layers: &self.tokens, range: 0..local }]).unwrap();
        let loaded = cluster.load_prefix(request, &self.prompt, &self.space, store).unwrap();
        assert_eq!(cluster.cached_tokens(request), Ok(loaded.tokens));
        let served = serve(&mut (cluster, request), &self.tokens, loaded.tokens..self.prompt.tokens());
        assert_eq!(loaded.tokens + served.len(), self.uncached.len());
        for (position, layers) in (loaded.tokens..).zip(served) {
            for (layer, (out, topk)) in layers.into_iter().enumerate() {
                let what = (self.config, self.loader, &loaded, position, layer);
                assert_eq!(topk, self.uncached[position][layer], "{what:?}");
                let want = self.activations[layer].out(&self.config, position, &topk);
                assert_close(&out, &want, self.config.dtype, &what);
            }
        }
        loaded
    }
}

/// A cluster with no block to spare, whose request gets its blocks in descending order.
fn start(config: LayerConfig, len: usize) -> (Cluster, RequestId) {
    let blocks = (len + DECODES).div_ceil(config.topology.block_tokens());
    let mut cluster = Cluster::new(config, &INDEXER_LAYERS, blocks, |_| Ok(cpu())).unwrap();
    let other = Activations::random(&config, len, false, &mut fastrand::Rng::with_seed(u64::MAX));
    let layers = INDEXER_LAYERS.map(|has_indexer| other.tokens(&config, has_indexer));
    // This also leaves another request's keys in the blocks, so that a page that was not loaded shows.
    let request = cluster.add_request(len);
    cluster.step(&[Chunk { request, layers: &layers, range: 0..len }]).unwrap();
    cluster.release(request).unwrap();
    let request = cluster.add_request(len);
    (cluster, request)
}

/// Prefills `prompt`, then decodes. Returns the output and selection of each token and layer.
fn serve(
    (cluster, request): &mut (Cluster, RequestId),
    layers: &[Tokens],
    prompt: Range<usize>,
) -> Vec<Vec<(Vec<f32>, Vec<i32>)>> {
    let decodes = (prompt.end..prompt.end + DECODES).map(|position| position..position + 1);
    let step = |range: Range<usize>| {
        let count = range.len();
        let outputs = cluster.step(&[Chunk { request: *request, layers, range }]).unwrap().remove(0);
        (0..count).map(move |token| {
            let row = |Output { out, topk, .. }: &Output| {
                let (out, topk) = (out.to_f32(), topk.as_slice::<i32>().unwrap());
                let (width, kept) = (out.len() / count, topk.len() / count);
                (out[token * width..][..width].to_vec(), as_set(&topk[token * kept..][..kept]))
            };
            outputs.iter().map(row).collect()
        })
    };
    [prompt].into_iter().chain(decodes).flat_map(step).collect()
}
