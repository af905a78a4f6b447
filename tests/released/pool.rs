//! Stores that the release filled. Each file holds a store's values, as byte tensors named by their keys.

use std::collections::BTreeMap;
use std::ops::Range;

use ascend_sfa::backend;
use ascend_sfa::cluster::{Chunk, Cluster, Output, RequestId, Tokens};
use ascend_sfa::memory::DType;
use ascend_sfa::plan::{CacheFormat, LayerConfig, Limits};
use ascend_sfa::pool::{KeyFormat, KeySpace, MemoryStore, Prompt};
use ascend_sfa::topology::Topology;
use safetensors::SafeTensors;

use crate::request::Request;

const INDEXER_LAYERS: [bool; 2] = [true, false];
/// Two chunks of 4 x DCP tokens.
const CACHED: usize = 16;
const PROMPT: usize = CACHED + 3;

struct Deployment {
    store_file: &'static str,
    config: LayerConfig,
    space: KeySpace,
    layers: [Tokens; 2],
}

impl Deployment {
    fn new(store_file: &'static str, inputs: &str, change: impl FnOnce(&mut LayerConfig)) -> Self {
        let request = Request::new(inputs, PROMPT);
        let topology = Topology::new(2, 1, 2).unwrap().with_blocks(4, 4).unwrap();
        let mut config = LayerConfig::new(topology, request.shape(), DType::Bf16, Limits::new(32, 1, 32));
        change(&mut config);
        let space = KeySpace::for_layer("org/DeepSeek-V3.2", &config).unwrap();
        Self {
            store_file,
            config,
            space,
            layers: INDEXER_LAYERS.map(|has_indexer| request.layer(has_indexer)),
        }
    }

    fn with_keys(self, change: impl FnOnce(KeySpace) -> ascend_sfa::Result<KeySpace>) -> Self {
        Self { space: change(self.space).unwrap(), ..self }
    }

    fn released_store(&self) -> BTreeMap<String, Vec<u8>> {
        let file = crate::released(&format!("{}.safetensors", self.store_file));
        let values = SafeTensors::deserialize(&file).unwrap().tensors();
        values.into_iter().map(|(key, value)| (key, value.data().to_vec())).collect()
    }

    fn start(&self) -> (Cluster, RequestId) {
        let mut cluster =
            Cluster::new(self.config, &INDEXER_LAYERS, 3, |_| Ok(backend::reference())).unwrap();
        let request = cluster.add_request(PROMPT);
        (cluster, request)
    }

    fn serve(&self, cluster: &mut Cluster, request: RequestId, range: Range<usize>) -> Vec<Vec<Output>> {
        cluster.step(&[Chunk { request, layers: &self.layers, range }]).unwrap()
    }
}

fn prompt() -> Prompt {
    Prompt::from_hex(PROMPT, ["00c0ffee", "decade01"]).unwrap()
}

fn deployments() -> Vec<Deployment> {
    let small = "dsv32_small";
    let sharded = |config: &mut LayerConfig| {
        let interleaved = Topology::new(1, 2, 2).unwrap().with_blocks(4, 1).unwrap();
        config.topology = interleaved.with_indexer_shards(2).unwrap();
    };
    let int8 = |config: &mut LayerConfig| {
        config.kv_cache = CacheFormat::Int8;
        config.index_cache = CacheFormat::Int8;
    };
    vec![
        Deployment::new("default", small, |_| ()),
        Deployment::new("default-layerwise", small, |_| ()).with_keys(|space| space.layerwise(2)),
        Deployment::new("default-with-pcp", small, |_| ())
            .with_keys(|space| space.with_format(KeyFormat::WithPcp)),
        Deployment::new("sfa1-sharded", small, sharded),
        // At the real latent width, a packed row has several scales.
        Deployment::new("sfa1-int8", "dsv32_real_dims", int8),
    ]
}

#[test]
fn a_released_store_resumes_a_prompt_as_if_it_had_been_computed() {
    for deployment in deployments() {
        let store = MemoryStore::new();
        for (key, value) in deployment.released_store() {
            store.insert(&key, &value);
        }
        let (mut resumed, request) = deployment.start();
        let loaded = resumed.load_prefix(request, &prompt(), &deployment.space, &store).unwrap();
        assert_eq!((loaded.tokens, loaded.miss), (CACHED, None), "{}", deployment.store_file);
        let got = deployment.serve(&mut resumed, request, CACHED..PROMPT);

        let (mut computed, request) = deployment.start();
        deployment.serve(&mut computed, request, 0..CACHED);
        let expected = deployment.serve(&mut computed, request, CACHED..PROMPT);
        assert!(got == expected, "{}: the outputs differ", deployment.store_file);
    }
}

#[test]
fn the_same_prompt_is_saved_under_the_same_keys_with_the_same_bytes() {
    for deployment in deployments() {
        let store = MemoryStore::new();
        let (mut cluster, request) = deployment.start();
        deployment.serve(&mut cluster, request, 0..PROMPT);
        cluster.save_prefix(request, &prompt(), &deployment.space, &store).unwrap();

        let released = deployment.released_store();
        assert_eq!(store.keys(), Vec::from_iter(released.keys().cloned()));
        for (key, expected) in released {
            let value = store.remove(&key).unwrap();
            assert_eq!(value.len(), expected.len(), "the size of {key}");
            let moved = value.iter().zip(&expected).position(|(now, then)| now != then);
            assert_eq!(moved, None, "the first byte that differs in {key}");
        }
    }
}
