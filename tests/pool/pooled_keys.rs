//! Prefixes of a model with pooled index keys.

use ascend_sfa::plan::{CacheFormat, LayerConfig};
use ascend_sfa::pool::{KeySpace, MemoryStore};
use ascend_sfa::topology::Topology;
use serde_json::json;

use crate::counting;
use crate::portable::{config_on, layout};
use crate::prefix::{Faulty, resumes_up_to_any_removed_key};
use crate::program::run_with_input;
use crate::scenario::Scenario;

fn pooled(topology: Topology, pool: usize) -> LayerConfig {
    let mut config = config_on(topology);
    config.shape.topk = 2 * pool;
    config.index_pool = pool;
    config
}

#[test]
fn a_prefix_resumes_up_to_any_removed_key() {
    for topology in [layout((1, 1, 1), 8, 8, 1), layout((2, 2, 4), 4, 1, 1), layout((2, 2, 2), 8, 4, 2)] {
        let mut scenario = Scenario::new(pooled(topology, 4), 37, 1);
        let store = MemoryStore::default();
        resumes_up_to_any_removed_key(&mut scenario, &store, |key| drop(store.remove(key).unwrap()));
    }
}

#[test]
fn a_hit_of_the_whole_prompt_leaves_its_last_pool_to_run() {
    let mut scenario = Scenario::new(pooled(layout((2, 2, 2), 8, 8, 2), 4), 48, 2);
    let store = MemoryStore::default();
    scenario.save(&store);
    assert_eq!(scenario.resume(&store).tokens, 44);
    assert_eq!(scenario.resume_after(18, &store).tokens, 44);
}

#[test]
fn a_request_goes_on_inside_its_pool_after_a_failed_load() {
    let mut scenario = Scenario::new(pooled(layout((2, 2, 2), 8, 8, 1), 4), 48, 3);
    let mut store = Faulty::default();
    scenario.save(&store);
    store.broken = scenario.keys().into_iter().find(|&(_, chunk)| chunk == 1).unwrap().0;
    assert_eq!(scenario.resume_after(18, &store).tokens, 18);
}

#[test]
fn any_layout_loads_the_portable_keys_of_any_other() {
    let layouts = [
        layout((1, 1, 1), 6, 6, 1),
        layout((2, 2, 4), 6, 3, 2),
        layout((3, 1, 3), 6, 1, 1),
        layout((2, 3, 3), 6, 6, 3),
    ];
    for (turn, saver) in layouts.into_iter().enumerate() {
        for loader in layouts {
            let mut config = pooled(saver, 3);
            config.index_cache = [CacheFormat::Auto, CacheFormat::Int8][turn % 2];
            let mut scenario = Scenario::new(config, 44, turn).portable_to(loader);
            let store = MemoryStore::default();
            scenario.save(&store);
            assert_eq!(scenario.resume_after(turn * 5, &store).tokens, 42);
        }
    }
}

#[test]
fn the_family_names_the_pool_size_in_the_library_and_in_the_program() {
    let topology = layout((1, 1, 1), 8, 8, 1);
    let family = "sfa1-bf16-kv.auto-index.auto-pool4-block8-interleave8-dcp1-shards1-pp1";
    let space = KeySpace::for_layer("m", &pooled(topology, 4)).unwrap();
    let first_key = |space: KeySpace| space.keys(&counting(8, 8)).unwrap().next().unwrap();
    assert!(first_key(space.clone()).contains(family));
    assert!(first_key(space.portable().unwrap()).contains("sfa2-bf16-kv.auto-index.auto-pool4-block8-pp1"));

    let keys = |pool| {
        let config = json!({"model": "m", "block_size": 8, "index_pool": pool});
        run_with_input(
            "pool keys -",
            json!({"config": config, "prompt_tokens": 8, "hashes": ["c0"]}).to_string(),
        )
    };
    assert!(keys(4).success().contains(family));
    keys(3).assert_refused(&["block_size", "whole pools of 3"]);
}
