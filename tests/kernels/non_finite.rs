//! Keys that are not finite give the same result on one device and for every split into shards.

use ascend_sfa::backend::Backend;
use ascend_sfa::memory::DType;

use crate::case::{Attending, Layout, floats, ints};
use crate::glue::merge;
use crate::{all_backends, assert_close};

const INF: f32 = f32::INFINITY;
const NAN: f32 = f32::NAN;

/// Two latent values and one rope value. The query is `[1, 0, 2]`.
type Key = [f32; 3];
/// An output and its log-sum-exp.
type Head = (Vec<f32>, f32);

/// Both have logit 1.
const FIRST: Key = [1.0, 4.0, 0.0];
const SECOND: Key = [3.0, 8.0, -1.0];
/// Logits of -inf, or too low for a log-sum-exp, over finite values.
const WEIGHTLESS: [Key; 3] = [[5.0, 5.0, -INF], [5.0, 5.0, -1e38], [5.0, 5.0, f32::MIN]];
/// An infinite value under weight 0, then logits of +inf and NaN, and one that f32 cannot hold.
const SPOILING: [Key; 6] = [
    [-INF, 5.0, 0.0],
    [5.0, 5.0, INF],
    [INF, 5.0, 0.0],
    [5.0, INF, 0.0],
    [NAN, 5.0, -INF],
    [5.0, 5.0, f32::MAX],
];

/// Attends to each of `keys` `copies` times.
fn attend(backend: &mut dyn Backend, keys: &[Key], copies: usize) -> Head {
    let latent: Vec<_> = keys.iter().flat_map(|key| [key[0], key[1]]).collect();
    let rope: Vec<_> = keys.iter().map(|key| key[2]).collect();
    let indices: Vec<_> = (0..keys.len() as i32).flat_map(|x| vec![x; copies]).chain([-1]).collect();
    // One more key, which is never selected, keeps the tensors from being empty.
    let stored = keys.len() + 1;
    let case = Attending {
        layout: Layout::of(&[(1, stored)]),
        q_nope: floats(DType::F32, &[1, 1, 1, 2], &[1.0, 0.0]),
        latent: floats(DType::F32, &[stored, 2], &[latent, vec![NAN; 2]].concat()),
        rope: Some((
            floats(DType::F32, &[1, 1, 1, 1], &[2.0]),
            floats(DType::F32, &[stored, 1], &[rope, vec![NAN]].concat()),
        )),
        indices: ints(&[1, indices.len()], &indices),
        scale: 1.0,
        causal: false,
        int8: false,
    };
    let (out, lse) = case.run(backend);
    (out.to_f32(), lse.to_f32()[0])
}

fn merged(parts: &[Head]) -> Head {
    let (outs, part_lse): (Vec<_>, Vec<_>) = parts.iter().cloned().unzip();
    let (out, lse) = merge(&floats(DType::F32, &[parts.len(), 1, 1, 2], &outs.concat()), &part_lse);
    (out, lse[0])
}

/// Checks one device, and every way to deal the keys to three shards, merged in one level and in two.
fn check(keys: &[Key], copies: usize, out: [f32; 2], lse: f32) {
    for mut backend in all_backends() {
        let context = format!("{}: {keys:?}", backend.describe());
        let mut results = vec![attend(&mut *backend, keys, copies)];
        for deal in 0..3u32.pow(keys.len() as u32) {
            let parts = [0, 1, 2].map(|shard| {
                let owned = keys.iter().zip(0..).filter(|&(_, place)| deal / 3u32.pow(place) % 3 == shard);
                attend(&mut *backend, &owned.map(|(key, _)| *key).collect::<Vec<_>>(), copies)
            });
            results.push(merged(&parts));
            results.push(merged(&[merged(&parts[..2]), merged(&parts[2..])]));
        }
        for (our_out, our_lse) in results {
            assert_close(&our_out, &out, 1e-6, &context);
            assert_close(&[our_lse], &[lse], 1e-6, &context);
        }
    }
}

#[test]
fn a_logit_of_minus_infinity_only_takes_its_key_away() {
    for key in WEIGHTLESS {
        check(&[key, FIRST, SECOND], 1, [2.0, 6.0], 1.0 + 2f32.ln());
    }
    // Whole blocks of keys without weight, before and after the others.
    check(&[WEIGHTLESS[0], FIRST, WEIGHTLESS[0]], 150, [1.0, 4.0], 1.0 + 150f32.ln());
}

#[test]
fn a_head_with_keys_but_no_weight_is_nan() {
    check(&WEIGHTLESS, 1, [NAN; 2], -9e37);
    check(&[WEIGHTLESS[0]; 2], 150, [NAN; 2], -9e37);
}

#[test]
fn no_shard_hides_a_key_that_spoils_the_head() {
    for key in SPOILING {
        check(&[FIRST, key, WEIGHTLESS[0]], 1, [NAN; 2], NAN);
        check(&[key, FIRST], 150, [NAN; 2], NAN);
        check(&[key], 1, [NAN; 2], NAN);
    }
}
