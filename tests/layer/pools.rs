//! Pooled index keys: what is refused, what shrinks, and how long a layer holds an unfinished pool.

use ascend_sfa::layer::NewTokens;
use ascend_sfa::memory::{DType, Tensor};
use ascend_sfa::plan::{LayerConfig, Limits, Model, TokenSplit};
use ascend_sfa::topology::Topology;

use crate::common::ranks::{Runner, Ties, check, check_on_cpu, serve};
use crate::common::refusal::assert_refused;
use crate::common::trace::{Entry, Step, Trace};
use crate::common::{cpu, host_ranks, small_config};

/// Pools of 4 in blocks of 8, of which a query selects two.
fn config(sizes: (usize, usize, usize)) -> LayerConfig {
    let mut config = small_config(sizes, 8);
    config.shape.topk = 8;
    config.index_pool = 4;
    config
}

fn alone(trace: &Trace) -> Runner<'_> {
    Runner::new(trace, 0, host_ranks(&trace.config.topology, cpu)(0).unwrap()).unwrap()
}

#[test]
fn sizes_that_would_cut_a_pool_are_refused_by_name() {
    let paged = |block_size, interleave, shards| {
        let mut config = config((2, 1, 2));
        let topology = config.topology.with_blocks(block_size, interleave).unwrap();
        config.topology = topology.with_indexer_shards(shards).unwrap();
        config.check()
    };
    assert_refused(paged(6, 6, 1), &["block_size: must hold whole pools of 4"]);
    assert_refused(paged(8, 2, 2), &["interleave: must hold whole pools of 4"]);
    // A replicated indexer cache has no interleave.
    paged(8, 2, 1).unwrap();

    for (pool, words) in [(0, "index_pool"), (1 << 40, "index_pool"), (16, "topk: must be whole pools of 16")]
    {
        let mut config = config((1, 1, 1));
        config.index_pool = pool;
        assert_refused(config.check(), &[words]);
        assert_refused(config.cache_shapes(1), &[words]);
    }
}

#[test]
fn a_block_of_the_indexer_cache_shrinks_by_the_pool_size() {
    let model = Model::named("glm-5.3-flash").unwrap();
    for (shards, pages) in [(1, [2, 128, 128]), (4, [1, 64, 128]), (8, [1, 32, 128])] {
        let topology = Topology::new(8, 1, 8).unwrap().with_indexer_shards(shards).unwrap();
        let config = model.layer_config(topology, DType::Bf16, Limits::new(4096, 16, 1 << 20));
        // A block has 1,024 tokens, and an unpooled key 256 bytes.
        assert_eq!(config.cache_bytes_per_block(), (128 * 1024, 1024 * 256 / 4 / shards));
        let shapes =
            |blocks| config.cache_shapes(blocks).unwrap()[1].iter().map(|plane| plane.1).collect::<Vec<_>>();
        assert_eq!(shapes(1)[0], pages);
        assert_eq!(shapes(1)[1], shapes(1000)[1], "the tails do not grow with the cache");
    }
}

#[test]
fn keys_without_gates_are_refused() {
    let trace = Trace::scripted(config((1, 1, 1)), &[(5, 5)], &[&[(0, 0, 5)]]);
    let mut runner = alone(&trace);
    runner.load(&trace.steps[0]).unwrap();
    let [latent, rope, key] = [8, 4, 4].map(|width| Tensor::zeros(DType::F32, &[5, width]).unwrap());
    let new = NewTokens { kv_latent: latent.view(), k_rope: Some(rope.view()), index_key: Some(key.view()) };
    assert_refused(runner.layer.exchange(&new), &["index_k: lacks the gates"]);
}

#[test]
fn a_start_inside_a_pool_that_is_not_held_is_refused_and_its_remedy_works() {
    let mut trace = Trace::scripted(config((1, 1, 1)), &[(40, 40)], &[&[(0, 0, 40)], &[(0, 12, 9)]]);
    let mut runner = alone(&trace);
    let first = runner.step(&trace.steps[0]).unwrap();
    assert_refused(
        runner.load(&Step::of(&[(0, 14, 7)])),
        &["requests[0].num_computed: 14 lies inside a pool"],
    );
    assert_refused(runner.load(&Step::of(&[(0, 14, 7)])), &["start at 12"]);
    let again = runner.step(&trace.steps[1]).unwrap();
    // The pool of positions 20 to 23 now holds only its first token.
    assert_refused(runner.load(&Step::of(&[(0, 22, 1)])), &["start at 20"]);
    drop(runner);

    let rows = 12 * 11..21 * 11;
    assert_eq!(again.layers[0].1, first.layers[0].1[rows]);
    trace.steps.truncate(1);
    check(&trace, vec![Ok(vec![first])], Ties::Ordered);
}

#[test]
fn a_long_step_that_starts_inside_a_pool_can_be_loaded_and_run_again() {
    let mut trace = Trace::scripted(config((1, 1, 1)), &[(90, 90)], &[&[(0, 0, 19)], &[(0, 19, 71)]]);
    trace.config.limits = Limits::new(100, 1, 100);
    let mut runner = alone(&trace);
    let first = runner.step(&trace.steps[0]).unwrap();
    let tokens = runner.step(&trace.steps[1]).unwrap().tokens;
    runner.forward(tokens).unwrap();
    let last = runner.step(&trace.steps[1]).unwrap();
    check(&trace, vec![Ok(vec![first, last])], Ties::Ordered);
}

/// An MTP layer goes that far: its drafts start after those that are being verified.
#[test]
fn twice_the_draft_tokens_may_be_rejected_at_any_offset() {
    for sizes in [(1, 1, 1), (2, 2, 4)] {
        let mut trace = Trace::scripted(config(sizes), &[(13, 40)], &[&[(0, 0, 13)]]);
        let rejected = 2 * trace.config.limits.speculative_tokens;
        trace.steps.extend((13..30).map(|computed| {
            let entry = Entry { rejected, ..Entry::new(0, computed, 1 + rejected) };
            Step { entries: vec![entry], ..Step::default() }
        }));
        check_on_cpu(&trace);
    }
}

/// Request 0 stops inside a pool, waits for `others`, and goes on.
fn waiting_for(lengths: &[(usize, usize)], others: impl Iterator<Item = (usize, usize, usize)>) -> Trace {
    let mut config = config((2, 2, 2));
    config.limits = Limits::new(64, 2, 800);
    let mut trace = Trace::scripted(config, &[&[(30, 30)], lengths].concat(), &[&[(0, 0, 18)]]);
    trace.steps.extend(others.chain([(0, 18, 12)]).map(|entry| Step::of(&[entry])));
    trace
}

#[test]
fn a_request_keeps_its_pool_however_long_another_runs() {
    let chunks = (0..40).map(|chunk| (1, 13 * chunk, 13));
    let decodes = (520..720).map(|position| (1, position, 1));
    check_on_cpu(&waiting_for(&[(520, 720)], chunks.chain(decodes)));
}

#[test]
fn a_request_that_has_lost_its_pool_to_newer_ones_is_refused_on_every_rank() {
    let arrivals =
        |count| waiting_for(&vec![(9, 9); count], (1..=count).flat_map(|id| [(id, 0, 3), (id, 3, 6)]));
    check_on_cpu(&arrivals(3));
    let trace = arrivals(4);
    for rank in serve(&trace, host_ranks(&trace.config.topology, cpu)) {
        assert!(rank.err().unwrap().to_string().contains("start at 16"));
    }
}

#[test]
fn the_token_split_serves_rows_that_an_unfinished_pool_nearly_doubles() {
    for sizes in [(2, 1, 1), (2, 2, 2), (4, 1, 2)] {
        let mut config = config(sizes);
        config.topology = config.topology.with_blocks(8, 1).unwrap();
        config.index_pool = 8;
        config.token_split = TokenSplit::On;
        // Such a layer takes narrow index rows wherever it may.
        config.batch_invariant = true;
        check_on_cpu(&Trace::scripted(config, &[(30, 31)], &[&[(0, 0, 30)], &[(0, 30, 1)]]));
    }
}
