//! Pages in device memory, and the agreement over HCCL, on the CANN emulator.

use ascend_sfa::backend::ascend::{Cann, Kernels, Location, Options};
use ascend_sfa::comm::hccl::ThreadRanks;
use ascend_sfa::layer::{PagedCache, Pages};
use ascend_sfa::plan::{AttentionShape, CacheFormat};
use ascend_sfa::pool::{KeySpace, MemoryStore};

use crate::common::ranks::{Runner, on_each_rank};
use crate::common::trace::{Step, Trace};
use crate::counting;
use crate::emulator::{self, Emulator, Package};
use crate::scenario::{INDEXER_LAYERS, bf16};

#[test]
fn npu_ranks_resume_from_the_pool() {
    let kernels = Kernels::At(emulator::kernels());
    let cann = Cann::load(&Location::new(emulator::home(Package::V035), kernels)).unwrap();
    for (format, shards, interleave, portable) in [
        (CacheFormat::Auto, 1, 16, false),
        (CacheFormat::Int8, 2, 16, false),
        (CacheFormat::Int8, 2, 8, true),
    ] {
        let mut config = bf16((2, 2, 4));
        config.topology =
            config.topology.with_blocks(16, interleave).unwrap().with_indexer_shards(shards).unwrap();
        config.shape =
            AttentionShape { heads: 2, latent_dim: 512, rope_dim: 64, index_dim: 128, ..config.shape };
        (config.limits.max_tokens, config.limits.max_model_len) = (200, 200);
        (config.kv_cache, config.index_cache) = (format, format);
        let trace =
            Trace::new(config, &INDEXER_LAYERS, &[(130, 130)], true, &mut fastrand::Rng::with_seed(6));
        let space = KeySpace::for_layer("m", &config).unwrap();
        let space = if portable { space.portable().unwrap() } else { space };
        let prompt = counting(130, space.chunk_tokens());
        let (store, block_ids) = (MemoryStore::new(), &trace.sequences[0].blocks);

        // New ranks prefill two block ids and save them, or load them. Then they serve the last tokens.
        let serve = |saves: bool| {
            let _emulator = Emulator::start();
            let ranks = ThreadRanks::new(&cann, &config.topology, None, Options::default()).unwrap();
            on_each_rank(4, |rank| {
                let mut runner = Runner::new(&trace, rank, ranks.open(rank).unwrap()).unwrap();
                if saves {
                    runner.step(&Step::of(&[(0, 0, 128)])).unwrap();
                }
                let cached = PagedCache::with_all(&runner.caches, |caches| {
                    let pages = Pages { prompt: &prompt, tokens: 0..128, block_ids, caches, first_layer: 0 };
                    match saves {
                        true => runner.layer.save_pages(&pages, &space, &store).map(|_| 128),
                        false => runner.layer.load_pages(&pages, &space, &store).map(|loaded| loaded.tokens),
                    }
                });
                let cached = cached.unwrap();
                if cached < 128 {
                    runner.step(&Step::of(&[(0, cached, 128 - cached)])).unwrap();
                }
                (cached, runner.step(&Step::of(&[(0, 128, 2)])).unwrap().layers)
            })
        };
        let uncached = serve(true);
        assert!(serve(false) == uncached);
        // A key of the chunk that starts at position 64.
        let key = space.keys(&prompt).unwrap().nth(prompt.chunks() + 64 / space.chunk_tokens()).unwrap();
        store.remove(&key).unwrap();
        assert!(serve(false) == Vec::from_iter(uncached.into_iter().map(|(_, results)| (64, results))));
    }
}
