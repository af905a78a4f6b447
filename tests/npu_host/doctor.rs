use ascend_sfa::backend::ascend::ASSUMPTIONS;

use crate::emulator::{self, Package};
use crate::{program, run};

/// The names of the checks and assumptions that have this verdict.
fn with_verdict<'a>(report: &'a str, verdict: &str) -> Vec<&'a str> {
    let name = |line: &'a str| {
        let mut columns = line.split("  ").map(str::trim).filter(|column| !column.is_empty());
        columns.next().filter(|&first| first == verdict)?;
        columns.find(|column| column.starts_with(char::is_alphabetic))?.split(':').next()
    };
    report.lines().filter_map(name).collect()
}

#[test]
fn a_sound_installation_passes_and_the_report_names_what_ran() {
    let report = run(&["doctor"], Package::V035, true, &[]).success();
    assert_eq!(with_verdict(&report, "not run"), ["select, with scores"], "{report}");
    assert_eq!(with_verdict(&report, "untested"), ["host streams"], "{report}");
    assert_eq!(with_verdict(&report, "held").len(), ASSUMPTIONS.len() - 1, "{report}");
    let runtime = emulator::home(Package::V035).join("lib64/libascendcl.so");
    let verdict = format!("0 failed, 1 not run, on Ascend910B-emulator through {}\n", runtime.display());
    assert!(report.ends_with(&verdict), "{report}");
    assert!(report.contains(&format!("from {}", emulator::kernels().display())), "{report}");
}

#[test]
fn what_an_installation_lacks_is_not_run_and_says_why() {
    let report = run(&["doctor"], Package::V023, false, &[("DEVICES", "1")]).success();
    let not_run = with_verdict(&report, "not run");
    for name in ["select, int8, with scores", "attend, rope width 0", "remap, kernel", "HCCL all-gather"] {
        assert!(not_run.contains(&name), "{name} in {report}");
    }
    assert!(with_verdict(&report, "ok").contains(&"select, with scores"), "{report}");
    assert!(with_verdict(&report, "untested").contains(&"device kernels"), "{report}");
    assert!(report.contains("built-in operators (") && report.contains("it needs two NPUs"), "{report}");

    let report = run(&["doctor", "--only", "attend"], Package::BuiltIn, false, &[]).success();
    assert!(with_verdict(&report, "ok").contains(&"attend, int8"), "{report}");
    assert!(with_verdict(&report, "not run").contains(&"attend, with log-sum-exp"), "{report}");
    run(&["doctor", "--only", "select, int8"], Package::BuiltIn, false, &[]).success();
}

#[test]
fn an_attention_operator_of_unknown_signature_fails_without_being_called() {
    let finished = run(&["doctor", "--only", "attend"], Package::Unknown, false, &[]);
    assert_eq!(finished.status, 1, "{finished:?}");
    assert!(with_verdict(&finished.stdout, "FAILED").contains(&"attend"), "{finished:?}");
    assert!(finished.stdout.contains("17 parameters"), "{finished:?}");
}

#[test]
fn every_wrong_operation_fails_its_check() {
    for (operation, check) in [
        ("aclrtMemcpyAsync", "copy"),
        ("aclnnInplaceCopy", "copy, strided"),
        ("aclnnIndexSelect", "gather rows"),
        ("aclnnScatterNdUpdate", "scatter rows"),
        ("aclnnScatterPaKvCache", "write slots, int8 keys"),
        ("aclnnScatterPaKvCache", "write slots, from records"),
        ("aclnnScatterPaKvCache", "write slots, mostly skipped"),
        ("aclnnScatterPaKvCache", "write slots, padded pages"),
        ("aclnnInplaceFillScalar", "select, empty rows"),
        ("aclnnInplaceMaskedFillScalar", "gate lengths"),
        ("aclnnMuls", "remap, built-in"),
        ("aclnnQuantLightningIndexer", "select, int8 queries, 32 heads"),
        ("aclnnDynamicQuant", "quantise index keys"),
        ("aclnnLightningIndexer", "select, empty rows"),
        ("aclnnQuantLightningIndexer", "select, int8, empty rows"),
        ("aclnnVllmAscendQuantLightningIndexerV2", "select, int8, with scores"),
        ("aclnnSparseFlashAttentionVllm", "attend, empty rows"),
        ("aclnnKvQuantSparseFlashAttentionVllm", "attend, int8, rope width 0"),
        ("aclnnFloorDivides", "remap, built-in"),
        ("aclnnAdd", "remap, built-in"),
        ("aclnnSort", "merge candidates, built-in"),
        ("aclnnLog", "pack partial results, built-in"),
        ("aclnnSoftmax", "pool index keys"),
        ("aclnnMul", "pool index keys"),
        ("aclnnAdd", "expand pools"),
        ("aclnnInplaceMaskedFillScalar", "expand pools, short requests"),
        ("aclnnAttentionUpdate", "merge partial results, built-in"),
        ("sfa_launch_list_visible", "list visible keys, kernel"),
        ("sfa_launch_remap", "remap, kernel"),
        ("sfa_launch_merge_candidates", "merge candidates, kernel"),
        ("sfa_launch_pack_partials", "pack partial results, kernel"),
        ("sfa_launch_merge_partials", "merge partial results, kernel"),
        ("HcclAllGather", "HCCL all-gather"),
        ("HcclAlltoAll", "HCCL all-to-all"),
        ("HcclAlltoAllV", "HCCL uneven all-to-all"),
    ] {
        let finished = run(&["doctor", "--only", check], Package::V035, true, &[("WRONG", operation)]);
        assert_eq!(finished.status, 1, "{operation}: {finished:?}");
        assert!(with_verdict(&finished.stdout, "FAILED").contains(&check), "{operation}: {finished:?}");
        assert_eq!(finished.stdout.contains("ASCEND_SFA_KERNELS=off replaces"), check.ends_with("kernel"));
    }
}

#[test]
fn a_failure_is_traced_to_its_assumption_and_later_checks_still_run() {
    let failing = |call| run(&["doctor", "--only", "rows"], Package::V035, true, &[("FAIL", call)]);
    let finished = failing("aclnnIndexSelect");
    assert_eq!(
        with_verdict(&finished.stdout, "FAILED"),
        ["gather rows", "built-in signatures", "offset views"]
    );
    assert!(finished.stdout.contains("361001") && finished.stderr.contains("1 check failed"), "{finished:?}");
    assert!(with_verdict(&finished.stdout, "ok").contains(&"scatter rows"), "{finished:?}");
    assert_eq!(with_verdict(&failing("aclmdlRIExecuteAsync").stdout, "FAILED"), ["gather rows", "graphs"]);
}

#[test]
fn a_collective_that_fails_on_one_device_ends_on_all() {
    let settings = [("FAIL", "HcclAllGather"), ("FAIL_DEVICE", "5")];
    let finished = run(&["doctor", "--only", "HCCL", "--devices", "7,5,2"], Package::V035, true, &settings);
    assert_eq!(with_verdict(&finished.stdout, "FAILED"), ["HCCL all-gather"], "{finished:?}");
    assert_eq!(with_verdict(&finished.stdout, "ok").len(), 2, "{finished:?}");
}

#[test]
fn bad_options_and_missing_hardware_are_named() {
    program::run("doctor --only nothing").assert_refused(&["--only", "nothing"]);
    for (devices, words) in [("0,16", "sees only 16"), ("1,1", "twice")] {
        run(&["doctor", "--devices", devices], Package::V035, true, &[])
            .assert_refused(&["--devices", words]);
    }
    let finished = run(&["doctor"], Package::V035, true, &[("DEVICES", "0")]);
    assert!(finished.status == 1 && finished.stderr.contains("sees no NPU"), "{finished:?}");

    let finished = program::finish(program::command(["doctor"]).env("ASCEND_HOME_PATH", "/no/cann"), b"");
    assert_eq!(finished.status, 1);
    assert!(
        finished.stderr.contains("ASCEND_HOME_PATH") && finished.stderr.contains("/no/cann"),
        "{finished:?}"
    );
}
