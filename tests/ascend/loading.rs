//! Finding an installation, telling its operators apart, and refusing what they cannot serve.

use std::fs;

use ascend_sfa::Error;
use ascend_sfa::backend::ascend::{Cann, Kernels, Location, Npu, Options};
use ascend_sfa::memory::DType;
use ascend_sfa::plan::{AttentionShape, CacheFormat, LayerConfig, Limits};
use ascend_sfa::topology::Topology;

use crate::common::refusal::assert_refused;
use crate::emulator::Package::{BuiltIn, Unknown, V023, V035};
use crate::emulator::{self, Emulator, Package};
use crate::rig::{cann, npu};

fn deepseek(tp: usize, pcp: usize, dcp: usize) -> LayerConfig {
    let shape = AttentionShape {
        heads: 128,
        latent_dim: 512,
        rope_dim: 64,
        index_heads: 64,
        index_dim: 128,
        topk: 2048,
        scale: 0.1,
    };
    LayerConfig::new(Topology::new(tp, pcp, dcp).unwrap(), shape, DType::Bf16, Limits::new(64, 4, 4096))
}

fn line(cann: &Cann, label: &str) -> String {
    cann.report().into_iter().find(|line| line.0 == label).unwrap().1
}

#[test]
fn a_missing_installation_says_where_it_looked() {
    let empty = tempfile::tempdir().unwrap();
    let Err(Error::Unavailable(text)) = Cann::load(&Location::new(empty.path(), Kernels::Off)) else {
        panic!("must be unavailable");
    };
    let place = empty.path().join("lib64/libascendcl.so");
    assert!(text.contains(place.to_str().unwrap()) && text.contains("ASCEND_HOME_PATH"), "{text}");
}

#[test]
fn a_missing_device_is_named() {
    let _emulator = Emulator::start();
    let error = Npu::open(&cann(V035, false), 99, Options::default()).unwrap_err();
    assert!(error.to_string().contains("no NPU 99"), "{error}");
}

#[test]
fn each_operator_comes_from_the_right_file() {
    let _emulator = Emulator::start();
    let cases = [
        (V035, "attention", "aclnnSparseFlashAttentionVllm", "libcust_opapi.so"),
        (V035, "indexer", "aclnnLightningIndexer", "libopapi.so"),
        (V023, "attention", "aclnnSparseFlashAttention", "libcust_opapi.so"),
        (V023, "indexer", "aclnnLightningIndexer", "libcust_opapi.so"),
        (V023, "int8 indexer", "aclnnLightningIndexerQuant", "libcust_opapi.so"),
        (BuiltIn, "int8 attention", "aclnnKvQuantSparseFlashAttention", "libopapi.so"),
    ];
    for (package, label, name, file) in cases {
        let line = line(&cann(package, false), label);
        assert!(line.starts_with(&format!("{name} of ")) && line.ends_with(file), "{package:?}: {line}");
    }
}

#[test]
fn an_operator_of_unknown_signature_is_refused_without_a_call() {
    let emulator = Emulator::start();
    let refusal = npu(Unknown, false).backend().accept(&deepseek(8, 1, 1));
    assert_refused(refusal, &["aclnnSparseFlashAttention", "17 parameters", "ASCEND_CUSTOM_OPP_PATH"]);

    let (bare, library) = (tempfile::tempdir().unwrap(), "op_api/lib/libcust_opapi.so");
    fs::create_dir_all(bare.path().join("op_api/lib")).unwrap();
    std::os::unix::fs::symlink(emulator::package(V023).unwrap().join(library), bare.path().join(library))
        .unwrap();
    let mut location = Location::new(emulator::home(BuiltIn), Kernels::Off);
    location.packages = Some(vec![bare.path().into()]);
    let npu = Npu::open(&Cann::load(&location).unwrap(), 0, Options::default()).unwrap();
    assert_refused(npu.backend().accept(&deepseek(8, 1, 1)), &["no header"]);
    assert!(emulator.calls().iter().all(|(_, name)| !name.starts_with("aclnn")));
}

#[test]
fn unusable_kernels_give_way_to_built_in_operators() {
    let _emulator = Emulator::start();
    let others = ["absent.so", "lib64/libhccl.so"].map(|name| emulator::home(V035).join(name));
    for file in others.into_iter().chain([emulator::unresolved_kernels()]) {
        let cann = Cann::load(&Location::new(emulator::home(V035), Kernels::At(file.clone()))).unwrap();
        let glue = line(&cann, "glue");
        assert!(
            !cann.has_kernels() && glue.contains(file.to_str().unwrap()) && glue.contains("build-kernels"),
            "{glue}"
        );
    }
}

#[test]
fn a_layer_that_the_operators_cannot_serve_is_refused_with_the_remedy() {
    type Case = (Package, fn(&mut LayerConfig), [&'static str; 2]);
    let _emulator = Emulator::start();
    let cases: [Case; 13] = [
        (V035, |config| config.dtype = DType::F32, ["dtype f32", "bf16 or f16"]),
        (V035, |config| config.shape.latent_dim = 256, ["latent_dim 256", "512"]),
        (V035, |config| config.shape.rope_dim = 32, ["rope_dim 32", "64"]),
        (V035, |config| config.shape.index_dim = 64, ["index_dim 64", "128"]),
        (V035, |config| config.shape.index_heads = 65, ["index_heads 65", "64"]),
        (V035, |config| config.shape.topk = 2049, ["topk 2049", "2048"]),
        (V035, |config| config.shape.topk = 9216, ["topk 9216", "8192"]),
        (
            V035,
            |config| (config.shape.topk, config.index_cache) = (4096, CacheFormat::Int8),
            ["topk 4096", "2048"],
        ),
        (
            V035,
            |config| config.topology = config.topology.with_blocks(24, 8).unwrap(),
            ["block_size 24", "16"],
        ),
        // Each rank has 32 heads, but a shard attends with those of the whole group.
        (V035, |config| config.shape.heads = 256, ["256 heads", "lower DCP"]),
        (V023, |config| config.shape.rope_dim = 0, ["rope_dim 0", "0.35"]),
        (BuiltIn, |_| (), ["DCP", "ASCEND_CUSTOM_OPP_PATH"]),
        (BuiltIn, |config| config.kv_cache = CacheFormat::Int8, ["DCP", "ASCEND_CUSTOM_OPP_PATH"]),
    ];
    for (package, change, words) in cases {
        let mut config = deepseek(8, 1, 8);
        change(&mut config);
        assert_refused(npu(package, false).backend().accept(&config), &words);
    }
    npu(BuiltIn, false).backend().accept(&deepseek(8, 2, 1)).unwrap();
}

#[test]
fn candidates_are_merged_only_where_the_indexer_returns_scores() {
    let _emulator = Emulator::start();
    let (plain, int8) = (CacheFormat::Auto, CacheFormat::Int8);
    for (package, format, exact, any) in [
        (V035, plain, false, false),
        (V035, int8, true, true),
        (V023, plain, false, true),
        (V023, int8, false, false),
    ] {
        let mut config = deepseek(8, 1, 8);
        (config.topology, config.index_cache) = (config.topology.with_indexer_shards(4).unwrap(), format);
        let merges = |options| {
            let npu = Npu::open(&cann(package, true), 0, options).unwrap();
            npu.backend().accept(&config).unwrap().index_scores
        };
        let mut options = Options::default();
        assert_eq!(merges(options), exact);
        options.merge_rounded_scores = true;
        assert_eq!(merges(options), any);
        options.gather_index_keys = true;
        assert!(!merges(options));
    }
}

#[test]
fn a_package_that_rejects_the_trial_call_is_refused_at_start_up() {
    let (emulator, mut config) = (Emulator::start(), deepseek(8, 1, 8));
    config.topology = config.topology.with_indexer_shards(2).unwrap();
    for (operator, remedy) in
        [("aclnnSparseFlashAttention", "DCP 1"), ("aclnnLightningIndexer", "merge_rounded_scores")]
    {
        emulator.fail_named(&format!("{operator}GetWorkspaceSize"), 0);
        let mut options = Options::default();
        options.merge_rounded_scores = true;
        let npu = Npu::open(&cann(V023, false), 0, options).unwrap();
        let error = npu.backend().accept(&config).unwrap_err().to_string();
        assert!(error.contains(operator) && error.contains(remedy), "{error}");
    }
}
