//! Attention and the indexers against the reference, on each installation.

use std::fs;

use ascend_sfa::backend::ascend::{Cann, Kernels, Location, Npu, Options};
use ascend_sfa::backend::{Attend, Backend, IndexKeys, MainKeys, Rows, Select, Visible, reference};
use ascend_sfa::memory::{DType, Tensor};
use fastrand::Rng;

use crate::common::oracle::as_set;
use crate::common::refusal::assert_refused;
use crate::emulator::Package::{BuiltIn, V023, V035};
use crate::emulator::{self, Emulator, Package};
use crate::layer::config;
use crate::rig::{Strides, assert_close, cann, compare, ints, npu, uniform, unwritten};

const PAGES: usize = 8;
const TOPK: usize = 12;
/// Queries and keys of each row: one without queries, one without keys, and one with fewer keys than queries.
const ROWS: [(i32, i32); 5] = [(2, 40), (0, 9), (1, 0), (3, 2), (1, 17)];
/// Two of them lie past the last row.
const TOKENS: usize = 9;

fn tables(rows: &[(i32, i32)]) -> [Tensor; 3] {
    let table = [5, 0, 7, 6, -1, -1, -1, -1, -1, 2, -1, -1, 3, 1, -1];
    let ends: Vec<i32> = (1..=rows.len()).map(|end| rows[..end].iter().map(|row| row.0).sum()).collect();
    let lens: Vec<_> = rows.iter().map(|row| row.1).collect();
    [ints(&[rows.len(), 3], &table[..rows.len() * 3]), ints(&[rows.len()], &ends), ints(&[rows.len()], &lens)]
}

/// Each token's row, and the keys that it sees.
fn visible(rows: &[(i32, i32)], causal: bool) -> (Vec<i32>, Vec<i32>) {
    let tokens = rows.iter().zip(0..).flat_map(|(&(queries, len), row)| {
        (1..=queries).map(move |i| (row, if causal { (len - queries + i).max(0) } else { len }))
    });
    tokens.chain(std::iter::repeat((0, 0))).take(TOKENS).unzip()
}

#[derive(Clone, Copy)]
struct Attention {
    dtype: DType,
    heads: [usize; 2],
    rope: usize,
    int8: bool,
    lse: bool,
}

impl Attention {
    fn check(self, backend: &mut dyn Backend, rows: &[(i32, i32)]) {
        let (Self { dtype, heads: [groups, heads], rope, int8, lse }, rng) = (self, &mut Rng::with_seed(2));
        let mut keys = uniform(dtype, &[PAGES * 16, 512], rng);
        let rope_keys = uniform(dtype, &[PAGES, 16, rope], rng);
        if int8 {
            let mut packed = unwritten(DType::I8, &[PAGES * 16, 528 + 2 * rope]);
            let rope = Tensor::from_bytes(dtype, &[PAGES * 16, rope], rope_keys.bytes()).unwrap();
            reference().pack_int8(packed.view_mut(), keys.view(), rope.view()).unwrap();
            keys = packed;
        }
        let keys = Tensor::from_bytes(keys.dtype(), &[PAGES, 16, keys.shape()[1]], keys.bytes()).unwrap();
        let mut indices = Vec::new();
        for (token, count) in visible(rows, !lse).1.into_iter().enumerate() {
            // The second token has keys but selects none, as on a shard.
            indices.extend(rng.choose_multiple(0..count, if token == 1 { 0 } else { TOPK }));
            indices.resize((token + 1) * TOPK, -1);
        }
        let (shape, [table, ends, lens]) = ([TOKENS, groups, heads, 512], tables(rows));
        let (q_nope, q_rope) =
            (uniform(dtype, &shape, rng), uniform(dtype, &[TOKENS, groups, heads, rope], rng));
        let (out, out_lse) = (unwritten(dtype, &shape), unwritten(DType::F32, &shape[..3]));
        compare(
            backend,
            &[
                out,
                out_lse,
                q_nope,
                q_rope,
                keys,
                rope_keys,
                ints(&[TOKENS, TOPK], &indices),
                table,
                ends,
                lens,
            ],
            |on,
             [
                out,
                out_lse,
                q_nope,
                q_rope,
                keys,
                rope_keys,
                indices,
                block_table,
                cum_query_lens,
                seq_lens,
            ]| {
                let plain = MainKeys::Plain { latent: keys, rope: (rope > 0).then_some(rope_keys) };
                on.attend(&Attend {
                    q_nope,
                    q_rope: (rope > 0).then_some(q_rope),
                    cache: if int8 { MainKeys::Packed(keys) } else { plain },
                    indices,
                    rows: Rows::new(block_table, cum_query_lens, seq_lens),
                    causal: !lse,
                    scale: 0.1,
                    out,
                    lse: lse.then_some(out_lse),
                })
            },
            |case, found, expected| {
                // Probabilities, dequantised keys and the output are each rounded to 16 bits.
                let step = if dtype == DType::Bf16 { 4e-3 } else { 5e-4 };
                assert_close(&found[0], &expected[0], 3.0 * step, case);
                if lse {
                    assert_close(&found[1], &expected[1], if int8 { 3.0 * step } else { 1e-4 }, case);
                }
            },
        );
    }
}

#[test]
fn attention_matches_the_reference() {
    let _emulator = Emulator::start();
    for (package, kernels) in [(V035, true), (V035, false), (V023, true), (V023, false), (BuiltIn, true)] {
        let mut backend = npu(package, kernels).backend();
        for (int8, lse) in [(false, false), (false, true), (true, false), (true, true)] {
            let case = Attention {
                dtype: DType::Bf16,
                heads: [2, 3],
                rope: 64,
                int8,
                lse: lse && package != BuiltIn,
            };
            case.check(backend.as_mut(), &ROWS);
            let rope = if package == V035 { 0 } else { 64 };
            Attention { dtype: DType::F16, heads: [1, 2], rope, ..case }.check(backend.as_mut(), &ROWS);
        }
    }
}

#[test]
fn heads_are_padded_to_a_count_that_the_operator_takes() {
    let _emulator = Emulator::start();
    for kernels in [true, false] {
        let case = Attention { dtype: DType::Bf16, heads: [3, 22], rope: 64, int8: false, lse: true };
        case.check(npu(V035, kernels).backend().as_mut(), &ROWS[..1]);
    }
    // A whole model's heads, in a group for each TP rank.
    for (package, heads, int8) in [(V035, [8, 12], true), (V023, [8, 12], true), (BuiltIn, [16, 8], false)] {
        let case = Attention { dtype: DType::Bf16, heads, rope: 64, int8, lse: false };
        case.check(npu(package, true).backend().as_mut(), &ROWS[..1]);
    }
}

#[derive(Clone, Copy)]
struct Indexing {
    heads: usize,
    weights: DType,
    int8: bool,
    scores: bool,
    own_counts: bool,
    /// Whether the queries come as int8.
    quantised: bool,
}

impl Indexing {
    fn check(self, backend: &mut dyn Backend, rows: &[(i32, i32)]) {
        let Self { heads, weights, int8, scores, own_counts, quantised } = self;
        let rng = &mut Rng::with_seed(3);
        let keys = uniform(if int8 { DType::I8 } else { DType::Bf16 }, &[PAGES, 16, 128], rng);
        let scales = crate::rig::floats(DType::F16, &[PAGES, 16, 1], || 0.01 + 0.01 * rng.f32());
        let q = uniform(if quantised { DType::I8 } else { DType::Bf16 }, &[TOKENS, heads, 128], rng);
        let weights = uniform(weights, &[TOKENS, heads], rng);
        let ((row_of, seen), [table, ends, lens]) = (visible(rows, false), tables(rows));
        let counts: Vec<_> = seen.iter().map(|&len| rng.i32(len / 2..=len)).collect();
        let (counts, row_of) = (ints(&[TOKENS], &counts), ints(&[TOKENS], &row_of));
        let outputs = |topk| (unwritten(DType::I32, &[TOKENS, topk]), unwritten(DType::F32, &[TOKENS, topk]));
        let (indices, values) = outputs(TOPK);
        let q_scales = crate::rig::floats(DType::F16, &[TOKENS, heads], || 0.01 + 0.01 * rng.f32());
        let mut tensors =
            [indices, values, q, weights, keys, scales, table, ends, lens, counts, row_of, q_scales];
        let select = |with_scores: bool| {
            move |on: &mut dyn Backend, views: [ascend_sfa::memory::View<'_>; 12]| {
                let [
                    indices,
                    values,
                    q,
                    weights,
                    keys,
                    scales,
                    block_table,
                    cum_query_lens,
                    seq_lens,
                    counts,
                    rows,
                    q_scales,
                ] = views;
                let op = Select {
                    q,
                    weights,
                    cache: IndexKeys { keys, scales: int8.then_some(scales) },
                    rows: Rows::new(block_table, cum_query_lens, seq_lens),
                    visible: own_counts.then_some(Visible { counts, rows }),
                    indices,
                    scores: with_scores.then_some(values),
                    planned_pairs: 0,
                };
                if quantised { on.select_quantized(&op, q_scales) } else { on.select(&op) }
            }
        };
        // With room for every key, the reference lists each one's score by position.
        let narrow = tensors.clone();
        (tensors[0], tensors[1]) = outputs(40);
        let [_, all, ..] = Strides::Dense.run(reference().as_mut(), &tensors, select(true)).unwrap();
        let all = all.to_f32();
        let largest =
            all.iter().filter(|score| score.is_finite()).fold(0.0f32, |peak, score| peak.max(score.abs()));
        // The int8 indexers round to f16 on the way, and divide by 1024.
        let (slack, factor) = if int8 { (largest * 2e-3, 1024.0) } else { (largest * 1e-5, 1.0) };

        compare(backend, &narrow, select(scores), |case, [indices, values, ..], _| {
            let (indices, values) = (indices.as_slice::<i32>().unwrap(), values.to_f32());
            for (token, all) in all.chunks(40).enumerate() {
                let (row, values) = (&indices[token * TOPK..][..TOPK], &values[token * TOPK..][..TOPK]);
                let mut best: Vec<_> = all.iter().copied().filter(|score| score.is_finite()).collect();
                best.sort_by(|a, b| b.total_cmp(a));
                let (chosen, rest) = row.split_at(best.len().min(TOPK));
                let distinct = chosen.iter().enumerate().all(|(i, x)| !chosen[..i].contains(x));
                assert!(distinct && rest.iter().all(|&x| x == -1), "{case}: token {token} has {row:?}");
                for (&x, &value) in chosen.iter().zip(values) {
                    let score = all[x as usize];
                    assert!(score >= best[chosen.len() - 1] - slack, "{case}: token {token} chose {x}");
                    let close = (value * factor - score).abs() <= slack + score.abs() / 256.0;
                    assert!(!scores || close, "{case}: token {token} scored {x} as {value}, not {score}");
                }
                assert!(
                    !scores || values[chosen.len()..].iter().all(|&value| value == f32::NEG_INFINITY),
                    "{case}"
                );
            }
        });
    }
}

#[test]
fn indexers_choose_the_best_keys() {
    let _emulator = Emulator::start();
    for package in [V035, V023, BuiltIn] {
        let mut backend = npu(package, false).backend();
        for (int8, own_counts) in [(false, false), (false, true), (true, false), (true, true)] {
            let case =
                Indexing { heads: 5, weights: DType::F32, int8, scores: false, own_counts, quantised: false };
            case.check(backend.as_mut(), &ROWS);
            let scores = matches!((package, int8), (V035, true) | (V023, false));
            Indexing { heads: 32, weights: DType::Bf16, scores, ..case }.check(backend.as_mut(), &ROWS);
        }
    }
}

#[test]
fn int8_queries_and_unquantised_ones_take_turns_on_one_backend() {
    let _emulator = Emulator::start();
    for package in [V035, V023, BuiltIn] {
        let mut backend = npu(package, false).backend();
        for (heads, weights, sharded) in
            [(32, DType::Bf16, false), (64, DType::F16, true), (5, DType::F32, true)]
        {
            let scores = sharded && package == V035;
            let case = Indexing { heads, weights, int8: true, scores, own_counts: sharded, quantised: true };
            case.check(backend.as_mut(), &ROWS);
            let plain =
                Indexing { weights: DType::Bf16, int8: false, scores: false, quantised: false, ..case };
            plain.check(backend.as_mut(), &ROWS);
        }
    }
}

#[test]
fn the_built_in_int8_indexer_gets_32_heads_unpadded() {
    let emulator = Emulator::start();
    let record = tempfile::NamedTempFile::new().unwrap();
    emulator.set("record", record.path().to_str().unwrap());
    let case = Indexing {
        heads: 32,
        weights: DType::Bf16,
        int8: true,
        scores: false,
        own_counts: false,
        quantised: false,
    };
    case.check(npu(V035, false).backend().as_mut(), &ROWS);
    let calls = fs::read_to_string(record.path()).unwrap();
    let unpadded = format!(" QuantLightningIndexer 2:{TOKENS},32,128 ");
    assert!(!calls.is_empty() && calls.lines().all(|call| call.contains(&unpadded)), "{calls}");
}

/// A copy of a package with device code for one family of chips, and with this `version.info`.
fn built_for(package: Package, family: &str, version: &str) -> (tempfile::TempDir, Cann) {
    let original = emulator::package(package).unwrap();
    let copy = tempfile::tempdir().unwrap();
    let library = "op_api/lib/libcust_opapi.so";
    for folder in
        ["op_api/lib", "op_impl/ai_core/tbe/kernel/config", &format!("op_impl/ai_core/tbe/kernel/{family}")]
    {
        fs::create_dir_all(copy.path().join(folder)).unwrap();
    }
    fs::copy(original.join(library), copy.path().join(library)).unwrap();
    std::os::unix::fs::symlink(original.join("op_api/include"), copy.path().join("op_api/include")).unwrap();
    fs::write(copy.path().join("version.info"), version).unwrap();
    let mut location = Location::new(emulator::home(BuiltIn), Kernels::Off);
    location.packages = Some(vec![copy.path().into()]);
    let cann = Cann::load(&location).unwrap();
    (copy, cann)
}

#[test]
fn a_package_for_another_chip_is_left_out() {
    let _emulator = Emulator::start();
    let case = Attention { dtype: DType::Bf16, heads: [1, 2], rope: 64, int8: false, lse: false };
    for package in [V035, V023] {
        let (_folder, cann) = built_for(package, "ascend910_93", "");
        let mut backend = Npu::open(&cann, 0, Options::default()).unwrap().backend();
        backend.accept(&config((2, 1, 1), 1)).unwrap();
        case.check(backend.as_mut(), &ROWS);
        assert_refused(backend.accept(&config((2, 1, 2), 1)), &["DCP", "ascend910_93 only", "Ascend910B"]);
        assert!(
            cann.report().iter().any(|(label, text)| *label == "not used" && text.contains("ascend910_93"))
        );

        let (_folder, cann) = built_for(package, "ascend910b", "");
        let mut backend = Npu::open(&cann, 0, Options::default()).unwrap().backend();
        Attention { lse: true, ..case }.check(backend.as_mut(), &ROWS);
    }
}

#[test]
fn the_edition_tells_packages_versions_and_merge_options_apart_but_not_paths() {
    let _emulator = Emulator::start();
    let edition = |cann: &Cann, options| Npu::open(cann, 0, options).unwrap().backend().edition();
    let of_version = |version| edition(&built_for(V035, "ascend910b", version).1, Options::default());
    let mut rounding = Options::default();
    rounding.merge_rounded_scores = true;
    let editions = [
        of_version("custom_opp_compiler_version=9.2.1\n"),
        of_version("custom_opp_compiler_version=9.2.0\n"),
        edition(&cann(BuiltIn, true), Options::default()),
        edition(&cann(V023, true), Options::default()),
        edition(&cann(V023, true), rounding),
    ];
    assert!((1..editions.len()).all(|i| !editions[..i].contains(&editions[i])), "{editions:#?}");
    assert_eq!(of_version("custom_opp_compiler_version=9.2.1"), editions[0]);
}

#[test]
fn outputs_are_written_when_no_row_has_keys() {
    let _emulator = Emulator::start();
    for (package, kernels) in [(V035, true), (V023, false)] {
        let mut backend = npu(package, kernels).backend();
        for rows in [&[][..], &[(2, 0), (1, 0)]] {
            for lse in [false, true] {
                Attention { dtype: DType::Bf16, heads: [1, 2], rope: 64, int8: false, lse }
                    .check(backend.as_mut(), rows);
            }
            let case = Indexing {
                heads: 4,
                weights: DType::Bf16,
                int8: package == V035,
                scores: true,
                own_counts: false,
                quantised: false,
            };
            case.check(backend.as_mut(), rows);
        }
    }
}

/// The lengths change on the device between two calls, and nothing says so. Metadata that was kept from the
/// first would fault.
#[test]
fn a_direct_caller_gets_new_metadata_in_every_call() {
    let _emulator = Emulator::start();
    let rng = &mut Rng::with_seed(4);
    let tensors = [
        unwritten(DType::I32, &[1, TOPK]),
        unwritten(DType::F32, &[1, TOPK]),
        uniform(DType::Bf16, &[1, 32, 128], rng),
        uniform(DType::Bf16, &[1, 32], rng),
        uniform(DType::I8, &[1, 16, 128], rng),
        uniform(DType::F16, &[1, 16, 1], rng),
        // The table, the query's end, the length, and the length to come.
        ints(&[4, 1], &[0, 1, 9, 3]),
    ];
    let mut backend = npu(V035, false).backend();
    let [indices, ..] = Strides::Dense
        .run(backend.as_mut(), &tensors, |on, [indices, scores, q, weights, keys, scales, lists]| {
            let list = |at: usize| lists.narrow(0, at..at + 1)?.remove_axis(0);
            let op = Select {
                q,
                weights,
                cache: IndexKeys { keys, scales: Some(scales) },
                rows: Rows::new(lists.narrow(0, 0..1)?, list(1)?, list(2)?),
                visible: None,
                indices,
                scores: Some(scores),
                planned_pairs: 0,
            };
            on.begin_step();
            on.select(&op)?;
            on.copy(list(2)?, list(3)?)?;
            on.select(&op)
        })
        .unwrap();
    assert_eq!(as_set(indices.as_slice().unwrap()), [0, 1, 2]);
}
