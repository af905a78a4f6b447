//! The embedded cluster: whole tensors in and out, blocks, shared prefixes and drafts.

use std::ops::Range;

use ascend_sfa::cluster::{Chunk, Cluster, History, Output, RequestId, Tokens};
use ascend_sfa::plan::{CacheFormat, GraphShape, LayerConfig};
use fastrand::Rng;

use crate::common::oracle::{Activations, as_set, assert_close};
use crate::common::{cpu, small_config};

struct Case {
    cluster: Cluster,
    rng: Rng,
}

/// A request through an indexer layer and a layer that shares its top-k.
struct Served {
    id: RequestId,
    oracle: [Activations; 2],
    layers: Vec<Tokens>,
}

impl Served {
    fn chunk(&self, range: Range<usize>) -> Chunk<'_> {
        Chunk { request: self.id, layers: &self.layers, range }
    }

    fn assert_outputs(&self, config: &LayerConfig, outputs: &[Output], range: Range<usize>) {
        for (oracle, Output { out, topk, .. }) in self.oracle.iter().zip(outputs) {
            let selections: Vec<_> = range.clone().map(|t| self.oracle[0].topk(config, t)).collect();
            assert_eq!(
                topk.as_slice().unwrap().chunks(config.shape.topk).map(as_set).collect::<Vec<_>>(),
                selections
            );
            let want: Vec<_> = range
                .clone()
                .zip(&selections)
                .flat_map(|(t, selected)| oracle.out(config, t, selected))
                .collect();
            assert_close(&out.to_f32(), &want, config.dtype, &range);
        }
    }
}

impl Case {
    fn new(config: LayerConfig, blocks: usize) -> Self {
        Self {
            cluster: Cluster::new(config, &[true, false], blocks, |_| Ok(cpu())).unwrap(),
            rng: Rng::with_seed(7),
        }
    }

    fn request(&mut self, prompt_len: usize, len: usize, edit: impl Fn(usize, &mut Activations)) -> Served {
        let config = *self.cluster.config();
        let mut oracle = [0, 1].map(|_| Activations::random(&config, len, true, &mut self.rng));
        oracle.iter_mut().enumerate().for_each(|(layer, activations)| edit(layer, activations));
        let layers = vec![oracle[0].tokens(&config, true), oracle[1].tokens(&config, false)];
        Served { id: self.cluster.add_request(prompt_len), oracle, layers }
    }

    fn step(&mut self, work: &[(&Served, Range<usize>)]) {
        let chunks: Vec<_> = work.iter().map(|(served, range)| served.chunk(range.clone())).collect();
        for ((served, range), outputs) in work.iter().zip(self.cluster.step(&chunks).unwrap()) {
            served.assert_outputs(self.cluster.config(), &outputs, range.clone());
        }
    }
}

#[test]
fn tokens_and_heads_come_back_in_their_order() {
    for sizes in [(1, 1, 1), (2, 2, 4), (2, 3, 3), (3, 2, 1), (4, 1, 2)] {
        let mut case = Case::new(small_config(sizes, 4), 32);
        let (a, b) = (case.request(30, 36, |_, _| ()), case.request(21, 23, |_, _| ()));
        case.step(&[(&a, 0..30)]);
        case.step(&[(&b, 0..21), (&a, 30..33)]);
        case.step(&[]);
        let shape = GraphShape { requests: 3, tokens: 8, context: 40 };
        let outputs = case.cluster.step_padded(&[a.chunk(33..36), b.chunk(21..23)], shape).unwrap();
        a.assert_outputs(case.cluster.config(), &outputs[0], 33..36);
        b.assert_outputs(case.cluster.config(), &outputs[1], 21..23);
    }
}

#[test]
fn a_shared_prefix_outlives_its_source_and_cannot_be_overwritten() {
    let mut case = Case::new(small_config((2, 2, 4), 4), 4);
    let a = case.request(40, 40, |_, _| ());
    let b = case.request(60, 60, |layer, own| own.share_prefix(&a.oracle[layer], 40));
    case.step(&[(&a, 0..40)]);
    assert_eq!(case.cluster.share_prefix(b.id, a.id, 40).unwrap(), 32);
    assert!(case.cluster.truncate(a.id, 20).unwrap_err().to_string().contains("another request shares"));
    let full = case.cluster.step(&[b.chunk(32..60)]).unwrap_err();
    assert_eq!(full.to_string(), "blocks: the step needs 2 more, but 1 of 4 are free");
    case.cluster.release(a.id).unwrap();
    case.step(&[(&b, 32..60)]);
    assert!(case.cluster.step(&[a.chunk(0..1)]).unwrap_err().to_string().contains("is not live"));
}

#[test]
fn rejected_drafts_are_overwritten() {
    let mut case = Case::new(small_config((2, 2, 4), 2), 8);
    let (real, wrong) = (case.request(14, 20, |_, _| ()), case.request(14, 20, |_, _| ()));
    case.step(&[(&real, 0..14)]);
    case.cluster.step(&[Chunk { request: real.id, ..wrong.chunk(14..18) }]).unwrap();
    case.cluster.truncate(real.id, 14).unwrap();
    case.step(&[(&real, 14..17)]);
}

#[test]
fn appended_history_is_attended_to_like_a_prefill() {
    let mut config = small_config((2, 2, 4), 4);
    config.limits.max_tokens = 16;
    let mut case = Case::new(config, 8);
    let served = case.request(50, 52, |_, _| ());
    let history = |layer: &Tokens| History {
        kv_latent: layer.kv_latent.clone(),
        k_rope: layer.k_rope.clone(),
        index_k: layer.indexer.as_ref().map(|indexer| indexer.key.clone()),
    };
    case.cluster
        .append_history(served.id, &served.layers.iter().map(history).collect::<Vec<_>>(), 0..50)
        .unwrap();
    assert!(case.cluster.usage().iter().all(|usage| usage.scored_pairs == 0));
    case.step(&[(&served, 50..52)]);
}

#[test]
fn a_nan_in_one_request_reaches_no_other() {
    for (shards, format) in [(1, CacheFormat::Auto), (4, CacheFormat::Auto), (2, CacheFormat::Int8)] {
        let mut config = small_config((2, 2, 4), 4);
        (config.topology, config.kv_cache) = (config.topology.with_indexer_shards(shards).unwrap(), format);
        let mut case = Case::new(config, 4);
        let poisoned = case.request(20, 21, |_, all| {
            let rows = [
                &mut all.q_nope,
                &mut all.kv_latent,
                &mut all.k_rope,
                &mut all.index_q,
                &mut all.index_k,
                &mut all.weights,
            ];
            rows.into_iter().flatten().for_each(|row| row[0] = f32::NAN);
        });
        let clean = case.request(25, 26, |_, _| ());
        for (bad, good) in [(0..20, 0..25), (20..21, 25..26)] {
            let outputs = case.cluster.step(&[poisoned.chunk(bad), clean.chunk(good.clone())]).unwrap();
            assert!(outputs[0][0].out.to_f32().iter().all(|value| value.is_nan()));
            clean.assert_outputs(&config, &outputs[1], good);
        }
        // The next request reuses the poisoned blocks.
        case.cluster.release(poisoned.id).unwrap();
        let next = case.request(18, 18, |_, _| ());
        case.step(&[(&next, 0..18)]);
    }
}

#[test]
fn a_refused_step_changes_nothing() {
    let mut case = Case::new(small_config((2, 2, 4), 4), 4);
    let (a, mut b) = (case.request(20, 20, |_, _| ()), case.request(20, 20, |_, _| ()));
    b.layers[1].k_rope = b.layers[1].kv_latent.clone();
    for (chunks, field) in [
        (vec![a.chunk(0..20), b.chunk(0..20)], "chunks[1].layers[1].k_rope"),
        (vec![a.chunk(0..21)], "chunks[0].layers[0].kv_latent"),
        (vec![a.chunk(0..5), a.chunk(5..9)], "request"),
    ] {
        assert!(case.cluster.step(&chunks).unwrap_err().to_string().starts_with(&format!("{field}: ")));
    }
    assert!(case.cluster.usage().iter().all(|usage| usage.collectives == 0));
    case.step(&[(&a, 0..20)]);
}

#[test]
fn a_layer_that_shares_a_top_k_neither_scores_nor_exchanges_indexer_keys() {
    let config = small_config((1, 2, 1), 4);
    let mut case = Case::new(config, 8);
    let served = case.request(16, 16, |_, _| ());
    case.step(&[(&served, 0..16)]);
    let usage = case.cluster.usage();
    // Eight tokens of 8 + 4 floats in both layers, and of 4 more in the first.
    assert_eq!(usage[0].recv_bytes, 8 * (12 + 12 + 4) * 4);
    assert_eq!(usage[0].scored_pairs + usage[1].scored_pairs, (7..=16).sum::<u64>());
}
