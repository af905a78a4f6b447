//! The value format. Users' stores outlive releases, so these bytes must never change.

use std::collections::HashMap;

use ascend_sfa::plan::{CacheFormat, LayerConfig};
use ascend_sfa::pool::{Key, MemoryStore, Part};
use half::{bf16, f16};

use crate::common::oracle::Activations;
use crate::portable::{config_on, layout};
use crate::scenario::{self, INDEXER_LAYERS, Scenario};

/// Whole numbers that reach 127 in each row, so that int8 holds them exactly, at scale 1.
fn whole_numbers(layer: &mut Activations) {
    for row in layer.kv_latent.iter_mut().chain(&mut layer.index_k) {
        row.iter_mut().for_each(|value| *value = (*value * 100.0).round());
        row[0] = 127.0;
    }
}

/// The value of a key of a bf16 scenario, from its inputs. Each piece is a tensor's pages.
pub fn expected_pieces(scenario: &Scenario, key: &str, chunk: usize) -> Vec<Vec<u8>> {
    let (LayerConfig { topology, kv_cache, index_cache, .. }, key) =
        (scenario.config, key.parse::<Key>().unwrap());
    let positions = chunk * topology.block_tokens()..(chunk + 1) * topology.block_tokens();
    let rows = |shards: usize, row: &dyn Fn(usize) -> Vec<u8>| -> Vec<u8> {
        let held = |position: &usize| position / topology.interleave() % shards == key.dcp % shards;
        positions.clone().filter(held).flat_map(row).collect()
    };
    let main = |row: &dyn Fn(usize) -> Vec<u8>| rows(topology.dcp(), row);
    let index = |row: &dyn Fn(usize) -> Vec<u8>| rows(topology.indexer_shards(), row);
    let floats = |row: &[f32]| row.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect::<Vec<_>>();
    let bytes = |row: &[f32]| row.iter().map(|&x| x as i8 as u8).collect::<Vec<_>>();
    let mut pieces = Vec::new();
    for (number, Activations { kv_latent, k_rope, index_k, .. }) in scenario.activations.iter().enumerate() {
        if matches!(key.part, Part::Layer(layer) if layer != number) {
            continue;
        }
        if kv_cache == CacheFormat::Int8 {
            pieces.push(main(&|t| {
                [bytes(&kv_latent[t]), floats(&k_rope[t]), 1f32.to_le_bytes().into()].concat()
            }));
        } else {
            pieces.extend([main(&|t| floats(&kv_latent[t])), main(&|t| floats(&k_rope[t]))]);
        }
        if INDEXER_LAYERS[number] && index_cache == CacheFormat::Int8 {
            pieces.extend([index(&|t| bytes(&index_k[t])), index(&|_| f16::ONE.to_le_bytes().into())]);
        } else if INDEXER_LAYERS[number] {
            pieces.push(index(&|t| floats(&index_k[t])));
        }
    }
    pieces
}

#[test]
fn a_value_is_the_pages_of_each_layer_without_a_header() {
    let changes: [fn(&mut LayerConfig); 6] = [
        |_| (),
        |config| config.kv_cache = CacheFormat::Int8,
        |config| config.index_cache = CacheFormat::Int8,
        |config| config.shape.rope_dim = 0,
        |config| config.topology = config.topology.with_indexer_shards(2).unwrap(),
        |config| config.topology = config.topology.with_blocks(4, 1).unwrap().with_indexer_shards(2).unwrap(),
    ];
    for change in changes {
        let mut config = scenario::bf16((2, 2, 4));
        change(&mut config);
        let (store, mut scenario) = (MemoryStore::new(), Scenario::with(config, 35, 6, whole_numbers));
        for space in [scenario.space.clone(), scenario.space.clone().layerwise(3).unwrap()] {
            scenario.space = space;
            scenario.save(&store);
            for (key, chunk) in scenario.keys() {
                assert_eq!(
                    store.remove(&key),
                    Some(expected_pieces(&scenario, &key, chunk).concat()),
                    "{key}"
                );
            }
            assert_eq!(store.keys(), [""; 0]);
        }
    }
}

#[test]
fn a_portable_value_is_one_caches_rows_in_token_order() {
    for format in [CacheFormat::Auto, CacheFormat::Int8] {
        let scenario = |topology| {
            let mut config = config_on(topology);
            (config.kv_cache, config.index_cache) = (format, format);
            Scenario::with(config, 23, 6, whole_numbers).portable_to(topology)
        };
        // Its pages are whole blocks, so its pieces are those of each portable value.
        let single = scenario(layout((1, 1, 1), 4, 4, 1));
        let main_planes = single.config.main_planes().count();
        for topology in [single.config.topology, layout((2, 2, 4), 4, 4, 1), layout((3, 2, 6), 4, 1, 3)] {
            let mut saver = scenario(topology);
            saver.space = saver.space.layerwise(3).unwrap();
            let store = MemoryStore::new();
            saver.save(&store);
            let mut of_stage = HashMap::<_, Vec<u8>>::new();
            for (key, chunk) in saver.keys() {
                let pieces = expected_pieces(&single, &key, chunk);
                let (main, index) = pieces.split_at(main_planes);
                let is_main = key.contains("@cache_role:kv@");
                let rows = if is_main { main.concat() } else { index.concat() };
                of_stage.entry((is_main, chunk)).or_default().extend(&rows);
                assert_eq!(store.remove(&key), Some(if rows.is_empty() { vec![0] } else { rows }), "{key}");
            }
            let mut saver = scenario(topology);
            saver.save(&store);
            for (key, chunk) in saver.keys() {
                assert_eq!(
                    store.remove(&key),
                    of_stage.remove(&(key.contains("@cache_role:kv@"), chunk)),
                    "{key}"
                );
            }
            assert_eq!((store.keys().len(), of_stage.len()), (0, 0));
        }
    }
}
