//! Calls that are right on one rank give the same result under DCP, or are refused before anything is sent.

use ascend_sfa::layer::{Inputs, Layer, NewTokens};
use ascend_sfa::memory::Tensor;
use ascend_sfa::plan::{Batch, GraphShape, Hardware, LayerConfig, Planner, Request};
use ascend_sfa::{Error, Result};
use fastrand::Rng;

use crate::common::oracle::assert_close;
use crate::common::ranks::{OnDevice, Runner, Ties, Token, as_inputs, check, on_each_rank};
use crate::common::trace::{Step, Trace};
use crate::common::{cpu, host_ranks, small_config};

fn refusal<T>(result: Result<T>) -> String {
    match result.err() {
        Some(error @ Error::Invalid { .. }) => error.to_string(),
        other => panic!("expected a refusal, got {other:?}"),
    }
}

fn new_tokens<'a>(inputs: &Inputs<'a>) -> NewTokens<'a> {
    NewTokens {
        kv_latent: inputs.kv_latent,
        k_rope: inputs.k_rope,
        index_key: inputs.indexer.map(|indexer| indexer.key),
    }
}

fn upload(runner: &mut Runner<'_>, tokens: &[Token], layer: usize) -> Vec<OnDevice> {
    runner
        .inputs(tokens, layer)
        .iter()
        .map(|tensor| OnDevice::new(&mut runner.layer, tensor).unwrap())
        .collect()
}

/// Two layers with indexers: a prompt of `len` tokens, then one decode.
fn two_layers(config: LayerConfig, len: usize) -> Trace {
    let steps = vec![Step::of(&[(0, 0, len)]), Step::of(&[(0, len, 1)])];
    Trace { steps, ..Trace::new(config, &[true, true], &[(len, len + 1)], true, &mut Rng::with_seed(5)) }
}

fn on_runners<T: Send>(
    trace: &Trace,
    work: impl Fn(usize, Runner<'_>) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let connect = host_ranks(&trace.config.topology, cpu);
    on_each_rank(trace.config.topology.stage_size(), |rank| {
        work(rank, Runner::new(trace, rank, connect(rank)?)?)
    })
}

/// Checks this rank's heads of layer 0's output against the oracle, for the selection of each position.
fn assert_output(
    trace: &Trace,
    rank: usize,
    tokens: &[Token],
    out: &Tensor,
    selection: impl Fn(usize) -> Vec<i32>,
) {
    let config = &trace.config;
    let width = config.local_heads() * config.shape.latent_dim;
    for (token, got) in tokens.iter().zip(out.to_f32().chunks(width)) {
        let &Token::Real { position, .. } = token else { continue };
        let all_heads = trace.sequences[0].layers[0].out(config, position, &selection(position));
        assert_close(
            got,
            &all_heads[rank % config.topology.tp() * width..][..width],
            config.dtype,
            &(rank, position),
        );
    }
}

#[test]
fn attention_after_another_layers_write_is_right_or_refused() {
    for (sizes, step, is_refused) in [((1, 1, 1), 0, false), ((2, 2, 4), 0, true), ((2, 2, 4), 1, false)] {
        let trace = two_layers(small_config(sizes, 4), 40);
        let outcomes = on_runners(&trace, |rank, mut runner| {
            trace.steps[..step].iter().try_for_each(|step| runner.step(step).map(drop))?;
            let tokens = runner.load(&trace.steps[step])?;
            let tensors = [0, 1].map(|layer| upload(&mut runner, &tokens, layer));
            let inputs = [0, 1].map(|layer| as_inputs(&tensors[layer], true));
            let (topk, out) = runner.outputs(tokens.len())?;
            let Runner { layer, caches, .. } = &mut runner;
            let write = |layer: &mut Layer, which: usize| {
                // The write takes the tokens that it is given, whatever the exchange saw.
                layer.exchange(&new_tokens(&inputs[1 - which]))?;
                caches[which].with(|cache| layer.write(&new_tokens(&inputs[which]), cache))
            };
            let attend = |layer: &mut Layer| {
                let indexer = inputs[0].indexer.unwrap();
                caches[0].with(|cache| {
                    layer.select(indexer.q, indexer.weights, cache, topk.view())?;
                    layer.attention(inputs[0].q_nope, inputs[0].q_rope, cache, topk.view(), out.view(), false)
                })
            };
            write(layer, 0)?;
            write(layer, 1)?;
            if is_refused {
                assert!(refusal(attend(layer)).starts_with("attend: must follow `write` of the same cache"));
                write(layer, 0)?;
            }
            // Once more, after the first has reused the workspace.
            attend(layer)?;
            attend(layer)?;
            let selection = |position| trace.sequences[0].layers[0].topk(&trace.config, position);
            assert_output(&trace, rank, &tokens, &out.download(layer)?, selection);
            Ok(())
        });
        outcomes.into_iter().for_each(Result::unwrap);
    }
}

/// A layer that takes narrow index rows, since nothing but attention costs it time.
fn narrow_config() -> LayerConfig {
    let mut config = small_config((2, 2, 4), 2);
    let mut hardware = Hardware::A3;
    hardware.attention_start_us = 0.0;
    hardware.attention_token_us = 1e9;
    config.hardware = Some(hardware);
    config.shape.topk = 16;
    config
}

#[test]
fn a_top_k_that_changed_in_place_is_read_afresh_even_if_it_lies_on_one_shard() {
    let on_shard_1: Vec<i32> = (0..64).filter(|position| position / 2 % 4 == 1).collect();
    for graph in [None, Some(GraphShape { requests: 2, tokens: 3, context: 200 })] {
        let mut trace = two_layers(narrow_config(), 64);
        trace.steps[1].graph = graph;
        let mut planner = Planner::new(trace.config.topology, trace.config.limits, 0).unwrap();
        trace.plan(&trace.steps[1], &mut planner).unwrap();
        assert!(
            ascend_sfa::plan::verify(&trace.config, &planner, true).unwrap()[0].contains(&"gate_lengths")
        );

        let outcomes = on_runners(&trace, |rank, mut runner| {
            runner.step(&trace.steps[0])?;
            let tokens = runner.load(&trace.steps[1])?;
            let tensors = upload(&mut runner, &tokens, 0);
            let (topk, out) = runner.outputs(tokens.len())?;
            let Runner { layer, caches, .. } = &mut runner;
            caches[0].with(|cache| {
                layer.forward(&as_inputs(&tensors, true), cache, topk.view(), out.view())?;
                layer.backend().upload(topk.view().narrow(0, 0..1)?, bytemuck::cast_slice(&on_shard_1))?;
                layer.forward(&as_inputs(&tensors, false), cache, topk.view(), out.view())
            })?;
            assert_output(&trace, rank, &tokens, &out.download(layer)?, |_| on_shard_1.clone());
            Ok(())
        });
        outcomes.into_iter().for_each(Result::unwrap);
    }
}

#[test]
fn an_output_that_overlaps_an_input_is_refused_and_the_next_call_works() {
    let trace = Trace::scripted(small_config((2, 1, 2), 4), &[(24, 24)], &[&[(0, 0, 24)]]);
    let served = on_runners(&trace, |_, mut runner| {
        let tokens = runner.load(&trace.steps[0])?;
        let tensors = upload(&mut runner, &tokens, 0);
        let inputs = as_inputs(&tensors, true);
        let (topk, out) = runner.outputs(tokens.len())?;
        let layer = &mut runner.layer;
        runner.caches[0].with(|cache| {
            assert_eq!(
                refusal(layer.forward(&inputs, cache, topk.view(), inputs.q_nope)),
                "out: overlaps q_nope"
            );
            let kv_latent = out.view().narrow(1, 1..2)?.remove_axis(1)?;
            let aliased = Inputs { kv_latent, ..inputs };
            assert_eq!(
                refusal(layer.forward(&aliased, cache, topk.view(), out.view())),
                "out: overlaps kv_latent"
            );
            Ok(())
        })?;
        assert_eq!(layer.traffic().collectives, 0);
        Ok(vec![runner.step(&trace.steps[0])?])
    });
    check(&trace, served, Ties::Ordered);
}

#[test]
fn what_was_sent_early_must_be_what_attends_and_may_be_abandoned() {
    let trace = two_layers(small_config((2, 1, 2), 4), 24);
    let served = on_runners(&trace, |_, mut runner| {
        let first = runner.step(&trace.steps[0])?;
        let tokens = runner.load(&trace.steps[1])?;
        let tensors = [0, 1].map(|layer| upload(&mut runner, &tokens, layer));
        let [inputs, other] = [0, 1].map(|layer| as_inputs(&tensors[layer], true));
        let (topk, out) = runner.outputs(tokens.len())?;
        let Runner { layer, caches, .. } = &mut runner;
        caches[0].with(|cache| {
            layer.forward(&inputs, cache, topk.view(), out.view())?;
            layer.send_queries(other.q_nope, other.q_rope)?;
            let refused =
                refusal(layer.attention(inputs.q_nope, inputs.q_rope, cache, topk.view(), out.view(), false));
            assert_eq!(refused, "q_nope: is not the one that `send_queries` was given");
            Ok(())
        })?;
        Ok(vec![first, runner.step(&trace.steps[1])?])
    });
    check(&trace, served, Ties::Ordered);
}

#[test]
fn load_refuses_a_planner_without_a_plan_and_writes_that_collide() {
    let config = small_config((1, 1, 1), 4);
    let layer_with = |config: LayerConfig| {
        let (backend, communicator) = host_ranks(&config.topology, cpu)(0).unwrap();
        Layer::new(config, 0, backend, communicator).unwrap()
    };
    let mut layer = layer_with(config);
    let mut planner = Planner::new(config.topology, config.limits, 0).unwrap();
    assert!(refusal(layer.load(&planner)).starts_with("planner: holds no plan"));
    planner.split(&Batch::new(&[Request::new(0, 4, 4, &[0])])).unwrap();
    planner.split(&Batch::new(&[Request::new(0, 5, 5, &[0])])).unwrap_err();
    assert!(refusal(layer.load(&planner)).starts_with("planner: holds no plan"));

    let mut load = |layer: &mut Layer, requests: &[Request<'_>]| {
        planner.split(&Batch::new(requests)).and_then(|()| layer.load(&planner))
    };
    let twice = [Request::new(0, 2, 2, &[1]), Request::new(11, 1, 4, &[3, 7, 3])];
    assert_eq!(refusal(load(&mut layer, &twice)), "requests[1].block_ids: lists block 3 twice");
    let huge = 1 << 28;
    assert!(refusal(load(&mut layer, &[Request::new(7, 1, 4, &[huge, huge])])).ends_with("twice"));
    let forked = [Request::new(5, 1, 5, &[0, 2]), Request::padding(2), Request::new(4, 3, 7, &[0, 2])];
    assert_eq!(
        refusal(load(&mut layer, &forked)),
        "requests[2].block_ids: writes the same slot of block 2 as requests[0]"
    );

    // A shared prefix that is written in this very step, spare blocks, padding, and a request without tokens.
    let legal = [
        Request::new(0, 8, 8, &[0, 1, 0, 0]),
        Request::new(8, 2, 10, &[0, 1, 2]),
        Request::padding(3),
        Request::new(9, 0, 10, &[0, 1, 2]),
    ];
    assert_eq!(load(&mut layer, &legal), Ok(()));
    assert_eq!(load(&mut layer, &[]), Ok(()));
    let mut host_writes = config;
    host_writes.host_writes_cache = true;
    assert_eq!(load(&mut layer_with(host_writes), &forked), Ok(()));
}
