//! Planning allocates nothing, and a long run neither drifts nor grows.

mod common;
#[path = "common/spawn.rs"]
mod spawn;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use ascend_sfa::cluster::{Chunk, Cluster};
use ascend_sfa::layer::Layer;
use ascend_sfa::plan::{Planner, QuerySplit, Routes, Routing};
use common::oracle::{Activations, as_set, assert_close};
use common::trace::Trace;
use common::{cpu, host_ranks, pick, random_topology, small_config};
use fastrand::Rng;

static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);
thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });
/// Live bytes are counted over the whole process.
static ALONE: Mutex<()> = Mutex::new(());

struct Counting;

#[allow(unsafe_code)]
// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size() as isize, Relaxed);
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn planning_and_loading_a_step_allocate_nothing() {
    let _alone = ALONE.lock();
    let mut rng = Rng::with_seed(3);
    for _ in 0..90 {
        let topology = random_topology(&mut rng, 12, &[2, 4]);
        let pool = pick(&mut rng, &[1, 1, 3]);
        let topology =
            topology.with_blocks(pool * topology.block_size(), pool * topology.interleave()).unwrap();
        let mut config = small_config((topology.tp(), topology.pcp(), topology.dcp()), 4);
        (config.topology, config.limits.max_model_len) = (topology, 128);
        config.index_pool = pool;
        config.routing = Routing::new(pick(&mut rng, &[Routes::LeastBytes, Routes::Gather]), QuerySplit::On);
        let (trace, rank) =
            (Trace::random(config, &[true], 60, true, &mut rng), rng.usize(..topology.stage_size()));
        let (backend, communicator) = host_ranks(&topology, cpu)(rank).unwrap();
        let mut layer = Layer::new(config, rank, backend, communicator).unwrap();
        let mut planner = Planner::new(topology, config.limits, rank).unwrap();
        // The first pass grows the layer's workspace.
        for (warm, step) in
            [false, true].into_iter().flat_map(|warm| trace.steps.iter().map(move |step| (warm, step)))
        {
            let rows: Option<Vec<_>> =
                step.rows.as_ref().map(|rows| rows.iter().map(Vec::as_slice).collect());
            trace.with_batch(step, |batch| {
                let before = ALLOCATIONS.get();
                if let Some(rows) = &rows { planner.use_rows(batch, rows) } else { planner.split(batch) }
                    .unwrap();
                assert_eq!(planner.metadata().unwrap().words.as_ptr().addr() % 32, 0);
                assert_eq!(ALLOCATIONS.get(), before);
                layer.load(&planner).unwrap();
                assert!(!warm || ALLOCATIONS.get() == before);
            });
        }
    }
}

#[test]
fn ten_thousand_steps_of_arriving_and_leaving_requests_neither_drift_nor_grow() {
    const LEN: usize = 48;
    let _alone = ALONE.lock();
    let steps = if spawn::emulated() { 1_500 } else { 10_000 };
    let mut config = small_config((2, 2, 4), 2);
    config.topology = config.topology.with_indexer_shards(2).unwrap();
    config.routing = Routing::new(Routes::LeastBytes, QuerySplit::On);
    let mut rng = Rng::with_seed(11);
    let mut text = || {
        let oracle = Activations::random(&config, LEN, true, &mut rng);
        let answer = |t| (oracle.topk(&config, t), oracle.out(&config, t, &oracle.topk(&config, t)));
        ([oracle.tokens(&config, true)], (0..LEN).map(answer).collect::<Vec<_>>())
    };
    let texts = [text(), text(), text()];
    // Exactly the blocks of four whole requests, so that one leaked block fails a step.
    let mut cluster = Cluster::new(config, &[true], 4 * LEN / 8, |_| Ok(cpu())).unwrap();
    let (mut live, mut early_bytes) = (Vec::with_capacity(4), 0);
    for step in 0..steps {
        if live.len() < 4 && rng.bool() {
            let (prompt, text) = (rng.usize(1..LEN), rng.usize(..texts.len()));
            let request = cluster.add_request(prompt);
            if let Some(&(source, ..)) = live.iter().find(|&&(_, other, _)| other == text) {
                cluster.share_prefix(request, source, prompt - 1).unwrap();
            }
            live.push((request, text, prompt));
        }
        let mut chunk = |&(request, text, prompt): &(_, usize, usize)| {
            let done = cluster.cached_tokens(request).unwrap();
            let end =
                if done < prompt { rng.usize(done + 1..=prompt) } else { LEN.min(done + rng.usize(1..=4)) };
            Chunk { request, layers: &texts[text].0, range: done..end }
        };
        let chunks: Vec<_> = live.iter().map(&mut chunk).collect();
        for ((chunk, outputs), &(_, text, _)) in chunks.iter().zip(cluster.step(&chunks).unwrap()).zip(&live)
        {
            let (out, topk) = (outputs[0].out.to_f32(), outputs[0].topk.as_slice().unwrap());
            for ((out, topk), (selected, want)) in
                out.chunks(32).zip(topk.chunks(6)).zip(&texts[text].1[chunk.range.clone()])
            {
                assert_eq!(&as_set(topk), selected, "step {step}");
                assert_close(out, want, config.dtype, &step);
            }
        }
        live.retain(|&(request, ..)| {
            let leaves = cluster.cached_tokens(request).unwrap() == LEN || rng.u8(..20) == 0;
            !leaves || cluster.release(request).is_err()
        });
        if step == steps / 5 {
            early_bytes = LIVE_BYTES.load(Relaxed);
        }
    }
    // Buffers may still meet a larger step, but 32 bytes lost in each of 8,000 steps would show.
    let growth = LIVE_BYTES.load(Relaxed) - early_bytes;
    assert!(growth < 256_000, "grew by {growth} bytes");
}
