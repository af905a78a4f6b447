//! Portable keys: saved under one layout, loaded under another.

use std::sync::atomic::{AtomicUsize, Ordering};

use ascend_sfa::Result;
use ascend_sfa::layer::{Layer, Pages};
use ascend_sfa::memory::DType;
use ascend_sfa::plan::{CacheFormat, LayerConfig, Limits, Model};
use ascend_sfa::pool::{KeySpace, Keys, MemoryStore, Presence, Reason, Store};
use ascend_sfa::topology::Topology;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::common::{cpu, divisors, host_ranks};
use crate::counting;
use crate::prefix::{Faulty, resumes_up_to_any_removed_key};
use crate::scenario::{INDEXER_LAYERS, Scenario, bf16};

/// TP, PCP and DCP, with every relation between them and with odd sizes.
const SIZES: [(usize, usize, usize); 12] = [
    (1, 1, 1),
    (2, 1, 1),
    (2, 1, 2),
    (3, 1, 3),
    (4, 1, 2),
    (4, 1, 4),
    (6, 1, 3),
    (2, 2, 1),
    (2, 2, 2),
    (2, 2, 4),
    (2, 3, 3),
    (3, 2, 6),
];
/// Every TP above divides it.
const HEADS: usize = 12;

pub fn layout(
    (tp, pcp, dcp): (usize, usize, usize),
    block: usize,
    interleave: usize,
    shards: usize,
) -> Topology {
    let topology = Topology::new(tp, pcp, dcp).unwrap().with_blocks(block, interleave).unwrap();
    topology.with_indexer_shards(shards).unwrap()
}

fn any_layout(block: usize) -> impl Strategy<Value = Topology> {
    (select(&SIZES[..]), select(divisors(block)), any::<Index>()).prop_map(
        move |(sizes, interleave, shards)| layout(sizes, block, interleave, *shards.get(&divisors(sizes.2))),
    )
}

pub fn config_on(topology: Topology) -> LayerConfig {
    let mut config = bf16((1, 1, 1));
    config.topology = topology;
    config.shape.heads = HEADS;
    config
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: if crate::program::spawn::emulated() { 4 } else { 64 },
        rng_seed: RngSeed::Fixed(16),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_layout_loads_what_any_other_saved(
        (saver, loader) in select(&[4, 6][..]).prop_flat_map(|block| (any_layout(block), any_layout(block))),
        dtype in select(&[DType::Bf16, DType::F16, DType::F32][..]),
        formats in proptest::array::uniform2(select(&[CacheFormat::Auto, CacheFormat::Int8][..])),
        rope_dim in select(&[4, 0][..]),
        layerwise: bool,
        len in 6..60_usize,
        local: Index,
        removed: Index,
    ) {
        let mut config = config_on(saver);
        config.dtype = dtype;
        config.shape.rope_dim = rope_dim;
        [config.kv_cache, config.index_cache] = formats;
        let mut scenario = Scenario::new(config, len, len).portable_to(loader);
        if layerwise {
            scenario.space = scenario.space.layerwise(INDEXER_LAYERS.len()).unwrap();
        }
        let store = Faulty::default();
        let keys = scenario.keys();
        prop_assert_eq!(scenario.save(&store).existing, 0);
        let mut puts = store.puts.lock().unwrap().clone();
        puts.sort();
        let mut names: Vec<_> = keys.iter().map(|(key, _)| key.clone()).collect();
        names.sort();
        prop_assert_eq!(puts, names);

        let block = saver.block_size();
        let local = local.index(len) / 2;
        let whole = (len / block * block).min(len - 1);
        prop_assert_eq!(scenario.resume_after(local, &store).tokens, whole.max(local));

        for (key, chunk) in &keys {
            let hit = scenario.space.lookup_with(&scenario.prompt, 0, |asked| {
                Ok(asked.iter().map(|other| Presence::from_code((other != key).into())).collect())
            });
            prop_assert_eq!(hit.unwrap().tokens, chunk * block);
        }
        let (key, chunk) = removed.get(&keys);
        store.store.remove(key).unwrap();
        let loaded = scenario.resume(&store);
        prop_assert_eq!((loaded.tokens, &loaded.miss.unwrap().key.to_string()), (chunk * block, key));
    }
}

#[test]
fn any_key_that_is_removed_or_unreadable_cuts_the_hit_to_its_block() {
    let loader = layout((2, 1, 2), 4, 4, 1);
    let mut scenario = Scenario::new(config_on(layout((2, 2, 4), 4, 2, 2)), 23, 1).portable_to(loader);
    let mut store = Faulty::default();
    resumes_up_to_any_removed_key(&mut scenario, &store, |key| drop(store.store.remove(key).unwrap()));
    for (key, chunk) in scenario.keys() {
        store.broken = key;
        let loaded = scenario.resume(&store);
        assert_eq!((loaded.tokens, loaded.miss.unwrap().reason), (4 * chunk, Reason::Store("broken".into())));
    }
}

#[test]
fn a_rank_whose_put_failed_still_gives_the_others_its_rows() {
    let saver = layout((2, 1, 2), 4, 1, 2);
    let mut scenario = Scenario::new(config_on(saver), 25, 2).portable_to(saver);
    let (broken, _) = scenario.keys().remove(0);
    let saved = scenario.save(&Faulty { broken, ..Faulty::default() });
    // Rank 0 stops after the other value of block 0. Rank 1 writes both values of blocks 1, 3 and 5.
    assert_eq!((saved.written, saved.failure.unwrap().chunk), (7, 0));
}

#[test]
fn values_of_other_types_and_formats_are_never_found() {
    let topology = layout((2, 1, 2), 4, 4, 1);
    let store = MemoryStore::new();
    Scenario::new(config_on(topology), 9, 3).portable_to(topology).save(&store);
    let changes: [fn(&mut LayerConfig); 3] = [
        |config| config.dtype = DType::F16,
        |config| config.kv_cache = CacheFormat::Int8,
        |config| config.index_cache = CacheFormat::Int8,
    ];
    for change in changes {
        let mut config = config_on(topology);
        change(&mut config);
        let mut scenario = Scenario::new(config, 9, 3).portable_to(topology);
        assert_eq!(scenario.resume(&store).miss.unwrap().reason, Reason::Absent);
        assert_eq!(scenario.save(&store).written, 4);
    }
}

/// Counts the bytes that it is given, and keeps none.
#[derive(Default)]
struct Scales(AtomicUsize);

impl Store for Scales {
    fn exists(&self, keys: &Keys) -> Result<Vec<Presence>> {
        Ok(vec![Presence::Absent; keys.len()])
    }

    fn put(&self, keys: &Keys, values: &[&[u8]]) -> Result<Vec<Result<()>>> {
        self.0.fetch_add(values.iter().map(|value| value.len()).sum(), Ordering::Relaxed);
        Ok(vec![Ok(()); keys.len()])
    }

    fn get(&self, _: &Keys, _: &mut [&mut [u8]]) -> Result<Vec<Result<usize>>> {
        unreachable!("a save reads nothing")
    }
}

#[test]
fn deepseek_at_dcp8_stores_each_byte_once_without_a_collective() -> Result<()> {
    let topology = Topology::new(8, 1, 8)?;
    let config = LayerConfig::new(
        topology,
        Model::named("deepseek-v3.2")?.shape,
        DType::Bf16,
        Limits::new(8, 1, 1024),
    );
    let stored = |space: KeySpace| -> Result<usize> {
        let prompt = counting(1024, space.chunk_tokens());
        let scales = Scales::default();
        let open = host_ranks(&topology, cpu);
        // One rank after another, so a collective would fail.
        for rank in 0..8 {
            let (backend, communicator) = open(rank)?;
            let mut layer = Layer::new(config, rank, backend, communicator)?;
            layer.allocate_cache(1, true)?.with(|cache| {
                let pages = Pages {
                    prompt: &prompt,
                    tokens: 0..1024,
                    block_ids: &[0],
                    caches: &[*cache; 61],
                    first_layer: 0,
                };
                layer.save_pages(&pages, &space, &scales)
            })?;
        }
        Ok(scales.0.into_inner())
    };
    let space = KeySpace::for_layer("DeepSeek-V3.2", &config)?;
    // 409,600 bytes a layer and rank is what vllm-ascend's own sender gave.
    assert_eq!(stored(space.clone())?, 61 * 8 * 409_600);
    assert_eq!(stored(space.portable()?)?, 61 * 1024 * (512 + 64 + 128) * 2);
    Ok(())
}
