//! Saving a request's prefix and resuming it.

use std::sync::Mutex;

use ascend_sfa::cluster::Cluster;
use ascend_sfa::memory::DType;
use ascend_sfa::plan::CacheFormat;
use ascend_sfa::pool::{KeyFormat, KeySpace, Keys, MemoryStore, Presence, Reason, Store};
use ascend_sfa::{Error, Result};

use crate::common::{cpu, pick, random_topology};
use crate::counting;
use crate::scenario::{INDEXER_LAYERS, MAIN_SIZES, Scenario, bf16};

/// A store in memory that records its puts, and fails to read or write one key.
#[derive(Default)]
pub struct Faulty {
    pub store: MemoryStore,
    pub puts: Mutex<Vec<String>>,
    pub broken: String,
}

impl Faulty {
    fn failing<T>(&self, keys: &Keys, results: Vec<Result<T>>) -> Vec<Result<T>> {
        let fail =
            |(key, result)| if key == self.broken { Err(Error::Store("broken".into())) } else { result };
        keys.iter().zip(results).map(fail).collect()
    }
}

impl Store for Faulty {
    fn exists(&self, keys: &Keys) -> Result<Vec<Presence>> {
        self.store.exists(keys)
    }

    fn put(&self, keys: &Keys, values: &[&[u8]]) -> Result<Vec<Result<()>>> {
        self.puts.lock().unwrap().extend(keys.iter().map(str::to_owned));
        Ok(self.failing(keys, self.store.put(keys, values)?))
    }

    fn get(&self, keys: &Keys, buffers: &mut [&mut [u8]]) -> Result<Vec<Result<usize>>> {
        Ok(self.failing(keys, self.store.get(keys, buffers)?))
    }
}

/// Saves the scenario and resumes, then again without each key in turn.
pub fn resumes_up_to_any_removed_key(scenario: &mut Scenario, store: &dyn Store, remove: impl Fn(&str)) {
    let (keys, chunk) = (scenario.keys(), scenario.space.chunk_tokens());
    assert_eq!(scenario.save(store).written, keys.len());
    let loaded = scenario.resume(store);
    assert_eq!((loaded.tokens, loaded.miss), (scenario.prompt.chunks() * chunk, None));
    for (key, number) in &keys {
        remove(key);
        let loaded = scenario.resume(store);
        let miss = loaded.miss.unwrap();
        assert_eq!(
            (loaded.tokens, &miss.key.to_string(), miss.reason),
            (number * chunk, key, Reason::Absent)
        );
        let saved = scenario.save(store);
        assert_eq!((saved.written, saved.existing, saved.failure), (1, keys.len() - 1, None));
    }
}

#[test]
fn a_new_cluster_gives_the_uncached_answer_and_any_removed_key_ends_the_hit() {
    for (sizes, layerwise) in MAIN_SIZES.into_iter().flat_map(|sizes| [(sizes, false), (sizes, true)]) {
        let (store, mut scenario) = (MemoryStore::new(), Scenario::new(bf16(sizes), 14 * sizes.2, 1));
        if layerwise {
            scenario.space = scenario.space.layerwise(INDEXER_LAYERS.len()).unwrap();
        }
        resumes_up_to_any_removed_key(&mut scenario, &store, |key| drop(store.remove(key).unwrap()));
    }
}

#[test]
fn every_layout_resumes_and_each_key_has_one_writer() {
    let mut rng = fastrand::Rng::with_seed(6);
    for seed in 0..if crate::program::spawn::emulated() { 4 } else { 40 } {
        let topology = random_topology(&mut rng, 6, &[2, 4]);
        let mut config = bf16((topology.tp(), topology.pcp(), topology.dcp()));
        let formats = [CacheFormat::Auto, CacheFormat::Int8];
        (config.topology, config.shape.rope_dim) = (topology, pick(&mut rng, &[0, 4, 4]));
        (config.kv_cache, config.index_cache) = (pick(&mut rng, &formats), pick(&mut rng, &formats));
        config.dtype = pick(&mut rng, &[DType::Bf16, DType::F16, DType::F32]);
        let chunk = topology.block_tokens();
        let len = rng.usize(1..=4) * chunk + rng.usize(..2) * rng.usize(..chunk);
        let (store, mut scenario) = (Faulty::default(), Scenario::new(config, len, seed));
        if topology.pcp() == 1 && rng.bool() {
            scenario.space = scenario.space.with_format(KeyFormat::WithPcp).unwrap();
        }
        assert_eq!(scenario.save(&store).existing, 0);
        let mut keys: Vec<_> = scenario.keys().into_iter().map(|(key, _)| key).collect();
        let mut puts = store.puts.lock().unwrap().clone();
        keys.sort();
        puts.sort();
        assert_eq!(puts, keys);
        // A prompt of whole chunks leaves its last token to run.
        let (local, hit) = (rng.usize(..2) * rng.usize(..len), (len / chunk * chunk).min(len - 1));
        assert_eq!(scenario.resume_after(local, &store).tokens, hit.max(local));
    }
}

#[test]
fn a_value_that_fails_or_has_the_wrong_size_cuts_the_hit_back() {
    for sizes in MAIN_SIZES {
        let (mut store, mut scenario) = (Faulty::default(), Scenario::new(bf16(sizes), 14 * sizes.2, 2));
        scenario.save(&store);
        for (key, chunk) in scenario.keys() {
            let cut_by = |store: &Faulty| {
                let loaded = scenario.resume(store);
                let miss = loaded.miss.unwrap();
                assert_eq!((loaded.tokens, miss.key.to_string()), (chunk * 4 * sizes.2, key.clone()));
                miss.reason
            };
            let value = store.store.remove(&key).unwrap();
            store.store.insert(&key, &value[1..]);
            assert_eq!(cut_by(&store), Reason::WrongSize { expected: value.len(), got: value.len() - 1 });
            store.store.insert(&key, &[&value[..], &[0]].concat());
            assert!(matches!(cut_by(&store), Reason::Store(cause) if cause.contains("more than")));
            store.store.insert(&key, &value);
            store.broken = key.clone();
            assert_eq!(cut_by(&store), Reason::Store("broken".into()));
            store.broken.clear();
        }
        // A failure among the tokens that are already there takes none of them away.
        store.broken = scenario.keys()[1].0.clone();
        assert_eq!(scenario.resume_after(4 * sizes.2 + 1, &store).tokens, 4 * sizes.2 + 1);
        assert_eq!(scenario.resume_after(8 * sizes.2, &store).tokens, 12 * sizes.2);
    }
}

#[test]
fn a_failed_put_is_reported() {
    let mut scenario = Scenario::new(bf16((2, 2, 4)), 50, 3);
    let (broken, chunk) = scenario.keys().remove(4);
    let saved = scenario.save(&Faulty { broken: broken.clone(), ..Faulty::default() });
    let failure = saved.failure.unwrap();
    assert_eq!((saved.written, failure.chunk, failure.key.to_string()), (11, chunk, broken));
}

#[test]
fn layouts_do_not_share_values() {
    let (store, mut other) = (MemoryStore::new(), bf16((2, 1, 2)));
    Scenario::new(other, 20, 4).save(&store);
    // The same size in bytes, so only the key can tell them apart.
    other.dtype = DType::F16;
    let mut scenario = Scenario::new(other, 20, 4);
    assert_eq!(scenario.resume(&store).tokens, 0);
    assert_eq!(scenario.save(&store).written, 4);
    assert_eq!(scenario.resume(&store).tokens, 16);
}

#[test]
fn bad_arguments_change_nothing() {
    let (store, mut scenario) = (MemoryStore::new(), Scenario::new(bf16((2, 1, 2)), 20, 5));
    scenario.save(&store);
    let Scenario { mut config, space, prompt, .. } = scenario;
    let mut cluster = Cluster::new(config, &INDEXER_LAYERS, 1, |_| Ok(cpu())).unwrap();
    let request = cluster.add_request(20);
    config.kv_cache = CacheFormat::Int8;
    for (prompt, space, field) in [
        (&prompt, &KeySpace::for_layer("m", &config).unwrap(), "space"),
        (&prompt, &space.clone().layerwise(2).unwrap(), "space"),
        (&counting(20, 4), &space, "hashes"),
        (&prompt, &space, "blocks"),
    ] {
        let error = cluster.load_prefix(request, prompt, space, &store).unwrap_err();
        assert!(matches!(&error, Error::Invalid { field: named, .. } if named == field), "{error}");
        assert_eq!(cluster.cached_tokens(request), Ok(0));
    }
}
