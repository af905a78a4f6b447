//! Whichever CANN call fails, every rank ends soon with an error or the right answer, and nothing leaks.

use std::collections::HashMap;
use std::time::Duration;

use ascend_sfa::backend::ascend::Options;
use ascend_sfa::comm::hccl::ThreadRanks;
use ascend_sfa::plan::{CacheFormat, GraphShape, LayerConfig};
use ascend_sfa::{Error, Result};
use fastrand::Rng;

use crate::common::ranks::{Served, check, on_each_rank};
use crate::common::trace::{Step, Trace};
use crate::emulator::Package::{V023, V035};
use crate::emulator::{Emulator, Package};
use crate::graphs::serve_by_replay;
use crate::layer::{config, ties};
use crate::rig::{cann, npu};

/// Calls whose failure may go unreported: they only release something, or are part of the wait before a
/// release.
fn may_be_survived(name: &str) -> bool {
    const WAITS: [&str; 6] = [
        "aclrtSetCurrentContext",
        "aclmdlRICaptureGetInfo",
        "aclrtCreateEventExWithFlag",
        "aclrtRecordEvent",
        "aclrtQueryEventStatus",
        "aclrtSynchronizeStreamWithTimeout",
    ];
    name.contains("Destroy") || name.contains("Free") || WAITS.contains(&name)
}

/// Fails calls of rank 1 in turn, from opening the device through a prefill, a capture and a replay to
/// clean-up.
///
/// By default each function fails at its first and last few calls and at some between. `SFA_TEST_ALL_FAULTS`
/// fails every call, which takes minutes.
fn fail_calls(config: LayerConfig, package: Package, kernels: bool) {
    let mut trace = Trace::new(config, &[true], &[(8, 10)], false, &mut Rng::with_seed(6));
    let graph = Some(GraphShape { requests: 2, tokens: 2, context: 10 });
    trace.steps = vec![Step::of(&[(0, 0, 8)]), Step { graph, ..Step::of(&[(0, 8, 1)]) }];
    let attempt = |arm: &dyn Fn(&Emulator)| {
        let emulator = Emulator::start();
        // HCCL's own wait for a member whose HcclCommInitRootInfo failed cannot be cut short.
        emulator.set("connect_timeout_ms", "3000");
        let mut options = Options::default();
        options.timeout = Duration::from_secs(30);
        let ranks = ThreadRanks::new(&cann(package, kernels), &config.topology, None, options).unwrap();
        arm(&emulator);
        let served: Vec<Result<Vec<Served>>> = on_each_rank(2, |rank| serve_by_replay(&trace, &ranks, rank));
        (emulator, served)
    };

    let calls = attempt(&|_| ()).0.calls();
    let calls: Vec<_> =
        calls.into_iter().filter(|(device, _)| *device == Some(1)).map(|(_, name)| name).collect();
    let mut places = HashMap::<_, Vec<_>>::new();
    calls.iter().zip(0..).for_each(|(name, place)| places.entry(name).or_default().push(place));
    let all = std::env::var_os("SFA_TEST_ALL_FAULTS").is_some();
    for places in places.into_values() {
        let step = if all { 1 } else { places.len().div_ceil(8) };
        for &place in places.iter().rev().step_by(step).chain(places.first().filter(|_| step > 1)) {
            let (emulator, served) = attempt(&|emulator| emulator.fail_call(place, Some(1)));
            // The number of polls varies, so a run may be shorter or fail a neighbouring call.
            let failed = emulator.failed().unwrap_or_default();
            let case = format!("call {place}, {failed}");
            match served.iter().map(|served| served.as_ref().err()).collect::<Vec<_>>()[..] {
                [None, None] => {
                    assert!(failed.is_empty() || may_be_survived(&failed), "{case} went unnoticed");
                    check(&trace, served, ties(&config, package));
                }
                [peer, Some(error)] => {
                    assert!(
                        matches!(error, Error::OutOfMemory { .. }) || error.to_string().contains(&failed),
                        "{case}: {error}"
                    );
                    let finished = emulator.calls().contains(&(Some(1), "aclmdlRIExecuteAsync".into()));
                    assert!(peer.is_some() || finished, "{case}: rank 0 did not notice");
                    assert!(
                        peer.is_none_or(|error| !error.to_string().contains("timed out after")),
                        "{case}: {peer:?}"
                    );
                }
                ref errors => panic!("{case}: {errors:?}"),
            }
        }
    }
}

#[test]
fn a_failed_call_ends_every_rank_with_our_kernels_and_int8_caches() {
    let mut config = config((1, 2, 2), 2);
    (config.kv_cache, config.index_cache) = (CacheFormat::Int8, CacheFormat::Int8);
    fail_calls(config, V035, true);
}

#[test]
fn a_failed_call_ends_every_rank_with_built_in_glue() {
    fail_calls(config((2, 1, 2), 2), V023, false);
}

#[test]
fn a_failed_call_during_clean_up_leaks_nothing() {
    let fails = |place: &u64| {
        let emulator = Emulator::start();
        let mut backend = npu(V035, false).backend();
        let buffer = backend.allocate(4).unwrap();
        backend.upload(buffer.bytes(), &[0; 4]).unwrap();
        emulator.fail_call(*place, None);
        drop((buffer, backend));
        emulator.failed().is_some()
    };
    assert!((0..).take_while(fails).count() > 10);
}
