use crate::emulator::Package;
use crate::run;

/// It holds the outputs of transformers' DeepSeek-V3.2, with which `run` compares its own.
const REQUEST: &str = "tests/data/attention/dsv32_real_dims.safetensors";
const FOUR_RANKS: &str = "--backend ascend --tp 2 --pcp 2 --dcp 4";

fn serve(options: &str, package: Package, kernels: bool, settings: &[(&str, &str)]) -> crate::Finished {
    let line = format!("run {REQUEST} {FOUR_RANKS} {options}");
    run(&line.split_whitespace().collect::<Vec<_>>(), package, kernels, settings)
}

#[test]
fn four_npus_match_transformers() {
    for (options, package, kernels) in [
        ("", Package::V035, true),
        ("--block-size 16 --chunk 20 --decode 6 --spec 2 --interleave 1", Package::V035, false),
        ("--chunk 20 --decode 4 --routes gather --query-split off", Package::V023, true),
        (
            "--block-size 32 --decode 4 --routes least-bytes --query-split on --indexer-shards 0",
            Package::V035,
            true,
        ),
    ] {
        let printed = serve(options, package, kernels, &[]).success();
        assert!(printed.contains("Ascend910B-emulator") && printed.contains("  matches;"), "{printed}");
    }
}

#[test]
fn four_npus_select_the_pools_that_transformers_does() {
    let line = format!(
        "run tests/data/attention/glm_pooled.safetensors {FOUR_RANKS} --chunk 67 --decode 23 --spec 2"
    );
    for (options, kernels) in
        [("--block-size 32", true), ("--block-size 64 --interleave 4 --indexer-shards 0", false)]
    {
        let arguments: Vec<_> = line.split(' ').chain(options.split(' ')).collect();
        let printed = run(&arguments, Package::V035, kernels, &[]).success();
        assert!(printed.contains("  matches; the same top-k set in 283 of 283 tokens"), "{printed}");
    }
}

#[test]
fn a_wrong_operator_does_not_match() {
    let finished = serve("", Package::V035, true, &[("WRONG", "aclnnSparseFlashAttentionVllm")]);
    assert!(finished.status == 1 && finished.stdout.contains("MISMATCH"), "{finished:?}");
}

#[test]
fn dcp_without_an_operator_package_is_refused_with_the_remedy() {
    serve("", Package::BuiltIn, true, &[]).assert_refused(&["DCP", "ASCEND_CUSTOM_OPP_PATH"]);
}
