//! Ranks that share only a communicator and a store, as separate processes do, on caches of the host's own.

use std::time::Duration;

use ascend_sfa::Result;
use ascend_sfa::comm::local_ranks;
use ascend_sfa::layer::{Cache, Layer, Pages};
use ascend_sfa::memory::{DType, View};
use ascend_sfa::plan::LayerConfig;
use ascend_sfa::pool::{KeySpace, MemoryStore, Prompt};
use ascend_sfa::topology::Topology;

use crate::common::ranks::on_each_rank;
use crate::common::{cpu, host_ranks, small_config};
use crate::counting;
use crate::portable::{config_on, layout};

const BLOCK: usize = 4;
const BLOCKS: usize = 3;
/// Five blocks and a part.
const LEN: usize = 23;
/// Latent and rope are strided views of one tensor, as a runner may keep them.
const ROW: usize = 8 + 4;

fn with_pages<T>(
    memory: &mut [f32],
    prompt: &Prompt,
    ids: &[i32],
    layer: usize,
    work: impl FnOnce(Pages<'_>) -> T,
) -> T {
    let rows = View::of_mut(memory, &[BLOCKS, BLOCK, ROW]).unwrap();
    let main = [rows.narrow(2, 0..8).unwrap(), rows.narrow(2, 8..ROW).unwrap()];
    let caches = &[Cache { main: &main, index: &[] }];
    work(Pages { prompt, tokens: 0..prompt.tokens(), block_ids: ids, caches, first_layer: layer })
}

fn contents(stage: usize, shard: usize) -> Vec<f32> {
    (0..BLOCKS * BLOCK * ROW).map(|index| (10_000 * stage + 1000 * shard + index) as f32).collect()
}

#[test]
fn all_ranks_of_a_stage_cut_the_hit_back_together() {
    for (sizes, layerwise) in [((2, 2, 4), false), ((2, 2, 2), true), ((1, 2, 2), false), ((1, 1, 1), false)]
    {
        let stage_config = small_config(sizes, BLOCK);
        let mut config = stage_config;
        config.topology = config.topology.with_replicas(2, 1).unwrap();
        let (topology, store) = (config.topology, MemoryStore::new());
        let (chunk, mut space) = (topology.block_tokens(), KeySpace::for_layer("m", &config).unwrap());
        if layerwise {
            space = space.layerwise(2).unwrap();
        }
        let prompt = counting(BLOCKS * chunk, chunk);
        let on_each = |work: &(dyn Fn(&mut Layer, usize, usize) -> usize + Sync)| {
            let stages = [0, 1].map(|_| host_ranks(&stage_config.topology, cpu));
            on_each_rank(topology.world_size(), |rank| {
                let at = topology.coordinates(rank).unwrap();
                let (backend, communicator) = stages[at.pp](rank % topology.stage_size()).unwrap();
                work(&mut Layer::new(config, rank, backend, communicator).unwrap(), at.pp, at.dcp)
            })
        };
        let written = on_each(&|layer, stage, shard| {
            let save = |pages: Pages<'_>| layer.save_pages(&pages, &space, &store).unwrap().written;
            with_pages(&mut contents(stage, shard), &prompt, &[0, 1, 2], stage, save)
        });
        assert_eq!(written.iter().sum::<usize>(), 2 * sizes.2 * BLOCKS);
        assert_eq!(space.lookup(&prompt, 0, &store).unwrap().tokens, BLOCKS * chunk);

        // The last key is that of stage 1, the last shard and the last chunk.
        store.remove(&space.keys(&prompt).unwrap().last().unwrap()).unwrap();
        let loaded = on_each(&|layer, stage, shard| {
            let (mut memory, page) = (vec![f32::NAN; BLOCKS * BLOCK * ROW], BLOCK * ROW);
            let load = |pages: Pages<'_>| layer.load_pages(&pages, &space, &store).unwrap();
            let loaded = with_pages(&mut memory, &prompt, &[1, 2, 0], stage, load);
            assert_eq!(memory[page..], contents(stage, shard)[..2 * page]);
            assert_eq!(loaded.miss.is_some(), (stage, shard) == (1, sizes.2 - 1));
            loaded.tokens
        });
        assert_eq!(loaded, [3, 2].map(|chunks| vec![chunks * chunk; topology.stage_size()]).concat());
    }
}

fn f32_on(topology: Topology) -> LayerConfig {
    let mut config = config_on(topology);
    config.dtype = DType::F32;
    config
}

/// Runs `work` on each rank of every stage, with caches that hold each position's number if `filled`, else NaN.
///
/// Returns its result, and what each position of the rank then holds.
fn on_stages<T: Send>(
    topology: Topology,
    filled: bool,
    work: impl Fn(usize, &mut Layer, Pages<'_>) -> T + Sync,
) -> Vec<(T, Vec<(usize, f32)>)> {
    const IDS: [i32; BLOCKS] = [2, 0, 1];
    let config = f32_on(topology);
    let prompt = counting(LEN, BLOCK);
    let one_stage = topology.with_replicas(1, 1).unwrap();
    let stages = Vec::from_iter((0..topology.pp()).map(|_| host_ranks(&one_stage, cpu)));
    on_each_rank(topology.world_size(), |rank| {
        let at = topology.coordinates(rank).unwrap();
        let (backend, communicator) = stages[at.pp](rank % topology.stage_size()).unwrap();
        let mut layer = Layer::new(config, rank, backend, communicator).unwrap();
        let held = (0..LEN).filter(|position| position / topology.interleave() % topology.dcp() == at.dcp);
        let rows = held
            .enumerate()
            .map(|(row, position)| (position, IDS[row / BLOCK] as usize * BLOCK + row % BLOCK));
        let mut memory = vec![f32::NAN; BLOCKS * BLOCK * ROW];
        for (position, slot) in rows.clone().filter(|_| filled) {
            memory[slot * ROW..][..ROW].fill((100 * at.pp + position) as f32);
        }
        let result = with_pages(&mut memory, &prompt, &IDS, at.pp, |pages| work(rank, &mut layer, pages));
        (result, rows.map(|(position, slot)| (position, memory[slot * ROW + ROW - 1])).collect())
    })
}

#[test]
fn portable_saves_in_pieces_have_one_writer_and_load_under_another_pipeline() {
    for (interleave, draft) in [(BLOCK, false), (1, false), (BLOCK, true), (2, true)] {
        let saver = layout((4, 1, 2), BLOCK, interleave, 1).with_replicas(2, 1).unwrap();
        let space = KeySpace::for_layer("m", &f32_on(saver)).unwrap();
        let space = space.portable().unwrap().layerwise(2).unwrap();
        let space = if draft { space.with_draft_layers() } else { space };
        let stores = [(); 8].map(|()| MemoryStore::new());
        on_stages(saver, true, |rank, layer, pages| {
            for tokens in [0..3, 3..6, 6..14, 14..LEN] {
                let saved =
                    layer.save_pages(&Pages { tokens, ..pages.clone() }, &space, &stores[rank]).unwrap();
                assert_eq!((saved.existing, saved.failure), (0, None));
            }
            assert_eq!(layer.traffic().collectives > 0, interleave < BLOCK);
        });

        let store = MemoryStore::new();
        let keys = Vec::from_iter(space.keys(&counting(LEN, BLOCK)).unwrap());
        for (index, key) in keys.iter().enumerate() {
            let chunk = index / space.keys_per_chunk() + usize::from(draft);
            let stage = index % 2;
            let writer = space.writer(&key.parse().unwrap(), chunk).unwrap() + stage * saver.stage_size();
            store.insert(key, &stores[writer].remove(key).unwrap());
        }
        assert!(stores.iter().all(|store| store.keys().is_empty()));

        // Only the first layer, and without a lookup. The fourth value of its main cache is gone.
        store.remove(&keys[3 * space.keys_per_chunk()]).unwrap();
        let load =
            |_, layer: &mut Layer, pages: Pages<'_>| layer.load_pages(&pages, &space, &store).unwrap().tokens;
        for (tokens, rows) in on_stages(layout((3, 1, 3), BLOCK, 2, 1), false, load) {
            assert_eq!(tokens, 3 * BLOCK);
            assert!(
                rows.iter().all(|&(position, value)| position >= tokens || value == position as f32),
                "{rows:?}"
            );
        }
    }
}

#[test]
fn bad_pages_are_refused_before_the_collective() -> Result<()> {
    let config = small_config((2, 1, 2), BLOCK);
    // The other rank never comes.
    let communicator = local_ranks(&config.topology, Duration::from_secs(1)).remove(0);
    let mut layer = Layer::new(config, 0, cpu(), Box::new(communicator))?;
    let (space, prompt) = (KeySpace::for_layer("m", &config)?.layerwise(1)?, counting(16, 8));
    type Spoil = fn(&mut Pages<'_>);
    let cases: [(&[i32], Spoil, &str); 7] = [
        (&[0], |_| (), "block_ids"),
        (&[0, -1], |_| (), "block_ids"),
        (&[0, 3], |_| (), "main cache"),
        (&[0, 1], |pages| pages.tokens.end = 17, "tokens"),
        (&[0, 1], |pages| pages.tokens.start = 99, "tokens"),
        (&[0, 1], |pages| pages.caches = &[], "caches"),
        (&[0, 1], |pages| pages.first_layer = 1, "first_layer"),
    ];
    for (ids, spoil, field) in cases {
        let error = with_pages(&mut contents(0, 0), &prompt, ids, 0, |mut pages| {
            spoil(&mut pages);
            layer.load_pages(&pages, &space, &MemoryStore::new()).unwrap_err()
        });
        assert!(error.to_string().starts_with(field), "{error}");
    }
    assert_eq!(layer.traffic().collectives, 0);
    Ok(())
}
