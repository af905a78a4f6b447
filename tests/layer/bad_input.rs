//! Bad input is named before anything is sent or written, and the next good step works.

use ascend_sfa::Error;
use ascend_sfa::layer::{Cache, Inputs, Layer};
use ascend_sfa::memory::{DType, Tensor, View};
use ascend_sfa::plan::{Batch, GraphShape, LayerConfig, Limits, MAX_POSITIONS, Planner, Request, Row};
use ascend_sfa::topology::Topology;

use crate::common::ranks::{OnDevice, Runner, Ties, as_inputs, check, on_each_rank};
use crate::common::trace::Trace;
use crate::common::{cpu, host_ranks, small_config};

fn field<T>(result: ascend_sfa::Result<T>) -> String {
    match result.err() {
        Some(Error::Invalid { field, .. }) => field,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[test]
fn a_bad_batch_is_refused_by_field_and_leaves_the_planner_usable() {
    let config = small_config((2, 2, 4), 4);
    let mut planner = Planner::new(config.topology, config.limits, 0).unwrap();
    let good = Request::new(0, 20, 20, &[0, 1]);
    for (bad, name) in [
        (Request::new(0, 17, 17, &[2]), "requests[1].block_ids"),
        (Request::new(0, 17, 17, &[2, -1]), "requests[1].block_ids"),
        (Request::new(0, 1, 1, &[1 << 27]), "requests[1].block_ids"),
        (Request::new(0, 1, 1, &[0; 513]), "requests[1].block_ids"),
        (Request::new(usize::MAX, 1, 1, &[2]), "requests[1]"),
        (Request::new(0, usize::MAX, 1, &[2]), "requests[1]"),
        (Request::new(0, 1, usize::MAX, &[2]), "requests[1].prompt_len"),
        (Request::padding(usize::MAX), "num_scheduled"),
    ] {
        assert_eq!(field(planner.split(&Batch::new(&[good, bad]))), name, "{bad:?}");
        assert_eq!(planner.num_tokens(), 0);
    }
    assert_eq!(field(planner.split(&Batch::new(&[good; 17]))), "requests");
    let decode = [Request::new(20, 2, 20, &[0, 1])];
    for (requests, tokens, context, name) in
        [(0, 4, 32, "graph.requests"), (1, 1, 32, "graph.tokens"), (1, 4, 21, "graph.context")]
    {
        assert_eq!(
            field(planner.split(&Batch::new(&decode).captured(GraphShape { requests, tokens, context }))),
            name
        );
    }
    assert_eq!(
        field(planner.split(&Batch::new(&[good]).captured(GraphShape {
            requests: 4,
            tokens: 32,
            context: 32
        }))),
        "requests[0]"
    );

    planner.split(&Batch::new(&[Request::new(15, 1, 15, &[(1 << 27) - 1])])).unwrap();
    assert_eq!(planner.metadata().unwrap().indexer_slot_mapping, [i32::MAX]);
}

#[test]
fn a_runners_rows_must_hold_each_token_once() {
    let config = small_config((1, 2, 2), 4);
    let mut planner = Planner::new(config.topology, config.limits, 0).unwrap();
    let (requests, row) =
        ([Request::new(2, 6, 8, &[0])], |request, start_pos, len| [Row { request, start_pos, len }]);
    let mut refusal = |rows: &[&[Row]]| field(planner.use_rows(&Batch::new(&requests), rows));
    assert_eq!(refusal(&[&row(0, 2, 6)]), "rows");
    assert_eq!(refusal(&[&row(0, 2, 3), &row(0, 6, 2)]), "rows");
    assert_eq!(refusal(&[&row(0, 2, 4), &row(0, 5, 3)]), "rows");
    assert_eq!(refusal(&[&row(0, 2, 3), &row(0, 5, 4)]), "rows[1][0]");
    assert_eq!(refusal(&[&row(1, 2, 6), &[]]), "rows[0][0]");
}

#[test]
fn sizes_past_the_limits_are_refused_and_sizes_within_them_are_planned() {
    let config = small_config((2, 1, 1), 4);
    let changed = |change: fn(&mut LayerConfig)| {
        let mut config = config;
        change(&mut config);
        field(config.check())
    };
    assert_eq!(changed(|config| config.shape.heads = 5), "heads");
    assert_eq!(changed(|config| config.shape.topk = 0), "topk");
    assert_eq!(changed(|config| config.shape.scale = f32::NAN), "scale");
    assert_eq!(changed(|config| config.dtype = DType::I8), "dtype");
    assert_eq!(changed(|config| config.limits.max_model_len = MAX_POSITIONS + 1), "max_model_len");
    assert_eq!(changed(|config| config.limits.max_tokens = usize::MAX), "max_tokens");
    assert_eq!(changed(|config| config.routing.link_gb_per_s = 0.0), "link_gb_per_s");
    assert_eq!(field(Topology::new(usize::MAX, 2, 1)), "tp");
    assert_eq!(field(Topology::new(128, 64, 1)), "tp x pcp x pp x dp");

    let (topology, blocks) = (Topology::new(32, 32, 1024).unwrap(), Vec::from_iter(0..128));
    let mut planner = Planner::new(topology, Limits::new(8192, 8, 1 << 24), 1023).unwrap();
    planner.split(&Batch::new(&[Request::new((1 << 24) - 1, 1, 100, &blocks)])).unwrap();
    assert_eq!(planner.metadata().unwrap().kv_write_slots, [128 * 128 - 1]);
}

fn cache_bytes(layer: &mut Layer, cache: &Cache<'_>) -> Vec<u8> {
    let plane_bytes = |plane: &View<'_>| {
        let mut tensor = Tensor::zeros(plane.dtype(), plane.shape()).unwrap();
        layer.backend().download(tensor.bytes_mut(), *plane).unwrap();
        tensor.bytes().to_vec()
    };
    cache.main.iter().chain(cache.index).flat_map(plane_bytes).collect()
}

#[test]
fn a_bad_tensor_is_named_before_any_collective_or_cache_write() {
    let config = small_config((2, 2, 4), 4);
    let trace = Trace::scripted(config, &[(40, 40)], &[&[(0, 0, 40)]]);
    let connect = host_ranks(&config.topology, cpu);
    let ranks = on_each_rank(4, |rank| {
        let mut runner = Runner::new(&trace, rank, connect(rank)?)?;
        let tokens = runner.load(&trace.steps[0])?;
        let (tensors, (topk, out)) = (runner.inputs(&tokens, 0), runner.outputs(tokens.len())?);
        let layer = &mut runner.layer;
        let on_device: Vec<_> = tensors.iter().map(|tensor| OnDevice::new(layer, tensor).unwrap()).collect();
        let (good, topk, out) = (as_inputs(&on_device, true), topk.view(), out.view());
        let half_precision = Tensor::zeros(DType::F16, good.q_nope.shape())?;
        let read_only = Tensor::zeros(DType::F32, out.shape())?;
        runner.caches[0].with(|cache| {
            let mut refusal = |inputs: Inputs<'_>, cache: &Cache<'_>, topk, out| {
                field(layer.forward(&inputs, cache, topk, out))
            };
            assert_eq!(refusal(Inputs { q_nope: half_precision.view(), ..good }, cache, topk, out), "q_nope");
            assert_eq!(
                refusal(Inputs { kv_latent: good.kv_latent.narrow(0, 0..19)?, ..good }, cache, topk, out),
                "kv_latent"
            );
            assert_eq!(refusal(Inputs { q_rope: None, ..good }, cache, topk, out), "q_rope");
            assert_eq!(refusal(good, cache, topk.narrow(1, 0..5)?, out), "topk");
            assert_eq!(refusal(good, cache, topk, read_only.view()), "out");
            assert_eq!(refusal(good, &Cache { main: &cache.main[..1], ..*cache }, topk, out), "main cache");
            // As large as the main cache, but a replicated indexer needs DCP times that.
            assert_eq!(
                refusal(good, &Cache { index: &[cache.index[0].narrow(0, 0..3)?], ..*cache }, topk, out),
                "indexer cache"
            );
            assert_eq!(field(layer.attend(good.q_nope, good.q_rope, cache, topk, out)), "attend");
            assert_eq!(field(layer.merge(out)), "merge");
            assert_eq!(layer.traffic().collectives, 0);
            assert!(cache_bytes(layer, cache).iter().all(|&byte| byte == 0xff));
            Ok(())
        })?;
        Ok(vec![runner.step(&trace.steps[0])?])
    });
    check(&trace, ranks, Ties::Ordered);
}
