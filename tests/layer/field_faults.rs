//! Faults that users of context-parallel sparse attention have met. `check_on_cpu` compares every rank's tokens
//! with the oracle; faults inside one operator are in the kernel tests, and those of the pool in its own.

use ascend_sfa::memory::DType;
use ascend_sfa::plan::{
    self, Batch, CacheFormat, GraphShape, LayerConfig, Limits, Planner, QuerySplit, Request, Routes, Routing,
};
use ascend_sfa::topology::{LocalPosition, Placement, Position, Topology};

use crate::common::oracle::assert_close;
use crate::common::ranks::{
    OnDevice, Runner, Ties, Token, as_inputs, check, check_on_cpu, on_each_rank, serve,
};
use crate::common::trace::{Entry, Step, Trace};
use crate::common::{cpu, host_ranks, small_config};

fn with_routing(mut config: LayerConfig, routes: Routes, query_split: QuerySplit) -> LayerConfig {
    config.routing = Routing::new(routes, query_split);
    config
}

fn with_shards(mut config: LayerConfig, shards: usize) -> LayerConfig {
    config.topology = config.topology.with_indexer_shards(shards).unwrap();
    config
}

fn planned(config: &LayerConfig, rank: usize, batch: &Batch<'_>) -> Planner {
    let mut planner = Planner::new(config.topology, config.limits, rank).unwrap();
    planner.split(batch).unwrap();
    planner
}

/// Under each routing policy.
fn check_script(config: LayerConfig, lengths: &[(usize, usize)], steps: &[&[(usize, usize, usize)]]) {
    for (routes, split) in [
        (Routes::Auto, QuerySplit::Auto),
        (Routes::LeastBytes, QuerySplit::On),
        (Routes::Gather, QuerySplit::Off),
    ] {
        check_on_cpu(&Trace::scripted(with_routing(config, routes, split), lengths, steps));
    }
}

#[test]
fn a_one_token_context_leaves_three_shards_empty_and_still_merges() {
    check_script(small_config((4, 1, 4), 4), &[(0, 2)], &[&[(0, 0, 1)], &[(0, 1, 1)]]);
}

#[test]
fn a_two_token_prefill_is_replicated_and_both_ranks_join_the_same_collectives() {
    let config = with_routing(small_config((1, 2, 2), 4), Routes::Gather, QuerySplit::Off);
    let requests = [Request::new(0, 2, 2, &[0])];
    let planner = planned(&config, 0, &Batch::new(&requests));
    assert_eq!([planner.rows(0)[0].len, planner.rows(1)[0].len], [2, 2]);
    // The exchange, and the gather of the history.
    assert!(plan::cost(&config, &Batch::new(&requests)).unwrap().iter().all(|cost| cost.collectives == 2));
    check_script(config, &[(2, 2)], &[&[(0, 0, 2)]]);
}

#[test]
fn an_idle_step_issues_the_collectives_of_a_real_one() {
    for (sizes, shards) in [((2, 2, 4), 2), ((2, 2, 1), 1), ((4, 1, 4), 1)] {
        let config = with_routing(with_shards(small_config(sizes, 4), shards), Routes::Auto, QuerySplit::On);
        let mut trace = Trace::scripted(config, &[(30, 34)], &[&[(0, 0, 30)], &[(0, 30, 4)], &[]]);
        let shape = GraphShape { requests: 2, tokens: 8, context: 64 };
        trace.steps[1..].iter_mut().for_each(|step| step.graph = Some(shape));
        let ranks = serve(&trace, host_ranks(&config.topology, cpu));
        for steps in ranks.iter().map(|steps| steps.as_ref().unwrap()) {
            let (busy, idle) = (steps[1].cost, steps[2].cost);
            assert!(busy.collectives > 0);
            assert_eq!(
                (idle.collectives, idle.recv_bytes, idle.scored_pairs),
                (busy.collectives, busy.recv_bytes, 0)
            );
        }
        check(&trace, ranks, Ties::Ordered);
    }
}

#[test]
fn a_rank_without_tokens_stays_in_step_and_empty_requests_may_sit_mid_batch() {
    let config = small_config((2, 2, 1), 4);
    assert_eq!(planned(&config, 2, &Batch::new(&[Request::new(72, 1, 73, &[0; 19])])).num_tokens(), 0);
    check_script(config, &[(73, 73)], &[&[(0, 0, 72)], &[(0, 72, 1)]]);
    for sizes in [(1, 2, 1), (1, 2, 2), (2, 1, 2)] {
        check_script(small_config(sizes, 16), &[(128, 128); 3], &[&[(0, 0, 128), (1, 0, 0), (2, 0, 128)]]);
    }
}

#[test]
fn a_replicated_indexer_is_scored_once_over_the_whole_tp_group() {
    let config = with_routing(small_config((8, 1, 8), 4), Routes::Auto, QuerySplit::On);
    let costs = plan::cost(&config, &Batch::new(&[Request::new(0, 320, 320, &[0; 10])])).unwrap();
    let one_device: u64 = (7..=320).sum();
    assert_eq!(costs.iter().map(|cost| cost.scored_pairs).sum::<u64>(), one_device);
    assert!(costs.iter().all(|cost| cost.scored_pairs.abs_diff(one_device / 8) <= 320));
}

#[test]
fn a_short_chunk_of_an_unfinished_prompt_is_a_prefill_not_a_draft_step() {
    let config = small_config((1, 2, 2), 4);
    let mut planner =
        planned(&config, 0, &Batch::new(&[Request::new(8, 4, 20, &[0, 1]), Request::new(8, 4, 8, &[2, 3])]));
    assert_eq!(planner.metadata().unwrap().runs_as_prefill, [1, 0]);
    check_script(config, &[(20, 20), (8, 12)], &[&[(0, 0, 8), (1, 0, 8)], &[(0, 8, 4), (1, 8, 4)]]);
}

#[test]
fn a_decode_beside_a_prompt_that_needs_no_scoring_keeps_its_own_rows() {
    let mut config = small_config((8, 1, 8), 2);
    config.shape.topk = 16;
    check_script(config, &[(40, 41), (16, 16)], &[&[(0, 0, 40)], &[(0, 40, 1), (1, 0, 16)]]);
}

#[test]
fn an_int8_cache_gets_one_slot_for_each_gathered_row() {
    let mut config = small_config((2, 2, 4), 4);
    (config.kv_cache, config.index_cache) = (CacheFormat::Int8, CacheFormat::Int8);
    let mut planner =
        planned(&config, 0, &Batch::new(&[Request::new(20, 1, 20, &[0, 1]), Request::new(0, 12, 12, &[2])]));
    // The decode once, then six tokens of each PCP rank.
    assert_eq!(planner.metadata().unwrap().kv_write_slots.len(), 13);
    check_script(config, &[(20, 21), (12, 12)], &[&[(0, 0, 20)], &[(0, 20, 1), (1, 0, 12)]]);
}

#[test]
fn a_token_on_another_shard_is_not_padding() {
    let config = small_config((4, 1, 4), 128);
    let sharding = config.topology.main_sharding();
    assert_eq!(sharding.place(0, Position(200), &[3]), Placement::OnShard(1));
    assert_eq!(sharding.place(0, Position(512), &[3]), Placement::Unmapped);
    assert!(
        matches!(sharding.place(1, Position(200), &[3]), Placement::Here(slot) if slot.get() == 3 * 128 + 72)
    );
    check_on_cpu(&Trace::scripted(config, &[(512, 512)], &[&[(0, 0, 512)]]));
}

#[test]
fn positions_come_from_unpadded_lengths() {
    let (config, blocks) = (small_config((1, 4, 1), 128), [0; 29]);
    let mut planner = planned(&config, 0, &Batch::new(&[Request::new(1, 3670, 3671, &blocks)]));
    let meta = planner.metadata().unwrap();
    // Eight chunks of 459: rank 0 has the first, and the last, which is two short.
    assert_eq!((meta.row_start_pos, meta.seq_lens), (&[1, 3214][..], &[460, 3671][..]));
    assert_eq!(meta.positions[915..], [3670, 0, 0]);
}

#[test]
fn a_draft_row_at_the_start_of_a_shard_sees_its_own_key() {
    let config = with_shards(small_config((2, 1, 2), 128), 2);
    assert_eq!(config.topology.indexer_sharding().local_len(1, 129), 1);
    check_script(config, &[(126, 134)], &[&[(0, 0, 126)], &[(0, 126, 4)], &[(0, 130, 4)]]);
}

#[test]
fn multi_token_decodes_are_decodes_in_a_captured_step() {
    let config = small_config((4, 1, 4), 4);
    let mut trace =
        Trace::scripted(config, &[(9, 11), (21, 23)], &[&[(0, 0, 9), (1, 0, 21)], &[(0, 9, 2), (1, 21, 2)]]);
    trace.steps[1].graph = Some(GraphShape { requests: 4, tokens: 8, context: 32 });
    let mut planner = trace.with_batch(&trace.steps[1], |batch| planned(&config, 0, batch));
    let meta = planner.metadata().unwrap();
    assert_eq!((meta.num_decodes, meta.num_decode_tokens, meta.num_prefills), (2, 4, 0));
    check_on_cpu(&trace);
}

#[test]
fn ragged_decodes_use_their_own_token_counts() {
    let config = small_config((1, 2, 2), 4);
    let mut planner =
        planned(&config, 1, &Batch::new(&[Request::new(5, 1, 5, &[7]), Request::new(3, 2, 3, &[2])]));
    assert_eq!(planner.metadata().unwrap().kv_write_slots, [29, -1, 8]);
    check_script(config, &[(5, 6), (3, 5)], &[&[(0, 0, 5), (1, 0, 3)], &[(0, 5, 1), (1, 3, 2)]]);
}

#[test]
fn padding_that_straddles_a_query_split_has_no_keys_on_any_rank() {
    let mut config = with_routing(small_config((8, 1, 8), 2), Routes::Auto, QuerySplit::On);
    config.limits.max_requests = 20;
    let prefills: Vec<_> = (0..9).map(|id| (id, 0, 9 + id)).collect();
    let decodes: Vec<_> = (0..9).map(|id| (id, 9 + id, 4)).collect();
    let lengths: Vec<_> = (0..9).map(|id| (9 + id, 13 + id)).collect();
    let mut trace = Trace::scripted(config, &lengths, &[&prefills, &decodes]);
    trace.steps[1].entries.extend([Entry::padding(4); 11]);
    trace.steps[1].graph = Some(GraphShape { requests: 20, tokens: 80, context: 32 });
    let mut planner = trace.with_batch(&trace.steps[1], |batch| planned(&config, 6, batch));
    assert_eq!(planner.metadata().unwrap().seq_lens[9..], [0; 11]);
    let costs = trace.with_batch(&trace.steps[1], |batch| plan::cost(&config, batch)).unwrap();
    assert_eq!([costs[4].scored_pairs, costs[6].scored_pairs], [0, 0]);
    check_on_cpu(&trace);
}

#[test]
fn one_formula_gives_room_for_draft_tokens_beyond_the_budget() {
    let mut limits = Limits::new(72, 12, 64);
    limits.speculative_tokens = 5;
    assert_eq!(limits.token_capacity(), 72 + 4 * 12);
    let mut config = with_shards(small_config((4, 1, 4), 4), 2);
    config.limits = limits;
    let (prefills, drafts): (Vec<_>, Vec<_>) = (0..12).map(|id| ((id, 0, 6), (id, 6, 10))).unzip();
    check_script(config, &[(6, 16); 12], &[&prefills, &drafts]);
    let mut planner = Planner::new(config.topology, limits, 0).unwrap();
    let refusal = planner
        .split(&Batch::new(&[Request::new(0, 61, 61, &[0; 4]), Request::new(0, 60, 60, &[1; 4])]))
        .unwrap_err();
    assert_eq!(refusal.to_string(), "num_scheduled: the step has 121 tokens, above the limit of 120");
}

#[test]
fn positions_and_block_ids_past_float32_precision_stay_exact() {
    let topology = Topology::new(2, 1, 2).unwrap().with_blocks(16, 1).unwrap();
    assert_eq!(topology.main_sharding().locate(Position(16_777_217)), (1, LocalPosition(8_388_608)));
    let mut planner = Planner::new(topology, Limits::new(4, 1, 32), 1).unwrap();
    planner.split(&Batch::new(&[Request::new(0, 2, 2, &[16_777_217])])).unwrap();
    let meta = planner.metadata().unwrap();
    assert_eq!(
        (meta.slot_mapping, meta.indexer_slot_mapping),
        (&[-1, 268_435_472][..], &[536_870_944, 536_870_945][..])
    );
    assert_eq!(
        (meta.kv_gather_block_ids.unwrap(), meta.kv_gather_block_table.unwrap().data),
        (&[16_777_217][..], &[0, 1][..])
    );
}

#[test]
fn a_gather_puts_interleaved_shards_back_in_position_order() {
    let mut config = with_shards(small_config((1, 4, 4), 128), 2);
    config.topology = config.topology.with_blocks(128, 64).unwrap();
    let sharding = config.topology.main_sharding();
    assert_eq!(
        [1, 64, 257].map(|x| sharding.locate(Position(x))),
        [(0, 1), (1, 0), (0, 65)].map(|(shard, y)| (shard, LocalPosition(y)))
    );
    assert_eq!(sharding.position(0, LocalPosition(65)), Position(257));
    check_script(config, &[(600, 600)], &[&[(0, 0, 300)], &[(0, 300, 300)]]);
}

#[test]
fn the_last_block_of_the_pool_is_usable_in_both_caches_and_the_next_is_refused() {
    for shards in [1, 4, 8] {
        // A trace's blocks fill its caches exactly.
        let mut config = with_shards(small_config((4, 2, 8), 2), shards);
        check_script(config, &[(44, 48)], &[&[(0, 0, 20)], &[(0, 20, 24)], &[(0, 44, 4)]]);
        config.limits.num_blocks = Some(3);
        let refusal = plan::cost(&config, &Batch::new(&[Request::new(0, 1, 1, &[3])])).unwrap_err();
        assert_eq!(refusal.to_string(), "requests[0].block_ids: id 3 is outside the cache's 3 blocks");
    }
}

#[test]
fn equal_scores_select_the_earliest_keys_under_any_slicing() {
    for (shards, split) in [(1, QuerySplit::On), (4, QuerySplit::On), (8, QuerySplit::Off)] {
        let config = with_routing(with_shards(small_config((8, 1, 8), 2), shards), Routes::Auto, split);
        let mut trace = Trace::scripted(config, &[(100, 104)], &[&[(0, 0, 100)], &[(0, 100, 4)]]);
        trace.sequences[0].layers[0].index_k.fill(vec![1.0; 4]);
        assert!(
            check_on_cpu(&trace)
                .iter()
                .all(|(&(_, _, x), set)| set.iter().copied().eq(0..6.min(x as i32 + 1)))
        );
    }
}

#[test]
fn a_short_step_keeps_nothing_of_a_longer_one() {
    let config = small_config((2, 2, 4), 4);
    let (long, short) = ([Request::new(0, 60, 60, &[4, 3, 2, 1])], [Request::new(4, 1, 4, &[5])]);
    let short = Batch::new(&short).captured(GraphShape { requests: 2, tokens: 3, context: 32 });
    let mut planner = planned(&config, 1, &Batch::new(&long));
    planner.metadata().unwrap();
    planner.split(&short).unwrap();
    let meta = planner.metadata().unwrap();
    assert_eq!((meta.slot_mapping, meta.positions), (&[20, -1, -1, -1, -1, -1][..], &[4, 0, 0][..]));
    assert_eq!(
        (meta.block_table.data, meta.seq_lens, meta.query_start_loc),
        (&[5, 0, 0, 0][..], &[5, 0][..], &[0, 1, 1][..])
    );
}

#[test]
fn a_captured_decode_works_straight_after_a_long_prefill() {
    let mut trace =
        Trace::scripted(small_config((4, 1, 4), 16), &[(900, 901)], &[&[(0, 0, 900)], &[(0, 900, 1)]]);
    trace.steps[1].graph = Some(GraphShape { requests: 2, tokens: 4, context: 2048 });
    check_on_cpu(&trace);
}

#[test]
fn draft_steps_that_are_planned_ahead_or_corrected_keep_their_own_lengths() {
    let config = with_shards(small_config((2, 2, 4), 2), 2);
    let trace = Trace::scripted(config, &[(15, 18)], &[&[(0, 0, 15)]]);
    let connect = host_ranks(&config.topology, cpu);
    on_each_rank(4, |rank| {
        let mut runner = Runner::new(&trace, rank, connect(rank).unwrap()).unwrap();
        runner.step(&trace.steps[0]).unwrap();
        // Draft 1 is first planned with a count that turns out too high.
        for (draft, position) in [(1, 17), (1, 15), (2, 16), (3, 17)] {
            trace.with_batch(&Step::of(&[(0, position, 1)]), |batch| runner.planner.split(batch)).unwrap();
            runner.layer.load_draft(draft, &runner.planner).unwrap();
        }
        for (draft, position) in [(1, 15), (2, 16), (3, 17)] {
            let inputs = runner.inputs(&[Token::Real { sequence: 0, position }], 0);
            let ((topk, out), layer) = (runner.outputs(1).unwrap(), &mut runner.layer);
            let inputs: Vec<_> = inputs.iter().map(|tensor| OnDevice::new(layer, tensor).unwrap()).collect();
            layer.use_draft(draft).unwrap();
            runner.caches[0]
                .with(|cache| layer.forward(&as_inputs(&inputs, true), cache, topk.view(), out.view()))
                .unwrap();
            let oracle = &trace.sequences[0].layers[0];
            let want = oracle.out(&config, position, &oracle.topk(&config, position));
            assert_close(
                &out.download(layer).unwrap().to_f32(),
                &want[rank % 2 * 16..][..16],
                DType::F32,
                &(rank, draft),
            );
        }
    });
}
