//! When one rank fails or the ranks disagree, all of them say so, and none hangs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ascend_sfa::cluster::{Chunk, Cluster};
use ascend_sfa::comm::{Collective, Communicator, Traffic, local_ranks};
use ascend_sfa::memory::DType;
use ascend_sfa::plan::{Hardware, LayerConfig, QuerySplit, Routes, Routing};
use ascend_sfa::{Error, Result};

use crate::cases::samples;
use crate::common::ranks::{Runner, Ties, Token, check, on_each_rank, serve};
use crate::common::trace::Trace;
use crate::common::{Parts, cpu, host_ranks, small_config};

/// Fails at its `fuse`-th collective.
struct Faulty {
    inner: Box<dyn Communicator>,
    fuse: u64,
    panics: bool,
}

impl Communicator for Faulty {
    fn start(&mut self, collective: &Collective<'_>) -> Result<()> {
        if self.inner.traffic().collectives < self.fuse {
            return self.inner.start(collective);
        }
        assert!(!self.panics, "link down");
        Err(Error::Unavailable("link down".into()))
    }

    fn wait(&mut self, collective: &Collective<'_>) -> Result<()> {
        self.inner.wait(collective)
    }

    fn abort(&mut self, cause: &Error) {
        self.inner.abort(cause);
    }

    fn traffic(&self) -> Traffic {
        self.inner.traffic()
    }
}

fn faulty_rank_2(trace: &Trace, fuse: u64, panics: bool) -> impl Fn(usize) -> Result<Parts> + Sync {
    let connect = host_ranks(&trace.config.topology, cpu);
    move |rank| {
        let (backend, inner) = connect(rank)?;
        Ok((backend, if rank == 2 { Box::new(Faulty { inner, fuse, panics }) } else { inner }))
    }
}

/// Ends in a collective over the whole stage.
fn mixed_trace() -> Trace {
    let mut config = small_config((2, 2, 4), 4);
    config.topology = config.topology.with_indexer_shards(2).unwrap();
    config.routing = Routing::new(Routes::Auto, QuerySplit::On);
    Trace::scripted(config, &[(60, 61), (50, 50)], &[&[(0, 0, 60), (1, 0, 20)], &[(0, 60, 1), (1, 20, 30)]])
}

#[test]
fn a_failure_at_any_collective_reaches_every_rank_with_its_cause() {
    let trace = mixed_trace();
    let healthy = serve(&trace, host_ranks(&trace.config.topology, cpu)).swap_remove(2).unwrap();
    let collectives: u64 = healthy.iter().map(|step| step.cost.collectives).sum();
    assert!(collectives >= 8);
    for fuse in 0..collectives {
        for (rank, result) in serve(&trace, faulty_rank_2(&trace, fuse, false)).into_iter().enumerate() {
            let message = result.err().unwrap().to_string();
            assert!(
                message.ends_with(if rank == 2 { "link down" } else { "rank 2 failed: link down" }),
                "{fuse}: {message}"
            );
        }
    }
}

#[test]
fn a_cluster_reports_the_rank_that_failed_or_panicked_and_keeps_its_requests() {
    let trace = mixed_trace();
    let layers = [trace.sequences[0].layers[0].tokens(&trace.config, true)];
    for (panics, expected) in [(false, "rank 2: link down"), (true, "rank 2: internal error: link down")] {
        let mut cluster =
            Cluster::with_communicators(trace.config, &[true], 8, faulty_rank_2(&trace, 1, panics)).unwrap();
        let request = cluster.add_request(60);
        assert_eq!(
            cluster.step(&[Chunk { request, layers: &layers, range: 0..60 }]).unwrap_err().to_string(),
            expected
        );
        assert_eq!(cluster.cached_tokens(request).unwrap(), 0);
    }
}

/// Each rank's error when rank 0 serves `other` instead.
fn errors_when_rank_0_differs(trace: &Trace, other: &Trace) -> Vec<String> {
    let connect = host_ranks(&trace.config.topology, cpu);
    on_each_rank(trace.config.topology.stage_size(), |rank| {
        let trace = if rank == 0 { other } else { trace };
        let mut runner = Runner::new(trace, rank, connect(rank).unwrap()).unwrap();
        trace.steps.iter().try_for_each(|step| runner.step(step).map(drop)).unwrap_err().to_string()
    })
}

#[test]
fn ranks_with_different_batches_say_how_they_differ() {
    let config = small_config((1, 2, 2), 4);
    let prefill = |len| Trace::scripted(config, &[(len, 24)], &[&[(0, 0, len)]]);
    for message in errors_when_rank_0_differs(&prefill(24), &prefill(16)) {
        assert!(message.starts_with("collective `agreement` failed: ranks disagree"), "{message}");
        assert!(
            message.ends_with("the step's batch (1 requests with 16 tokens, against 1 with 24)"),
            "{message}"
        );
    }
}

#[test]
fn ranks_that_wait_for_each_other_in_different_groups_stop_at_once() {
    let config = small_config((2, 2, 4), 4);
    let (prefill, decode) = ([(24, 24)], [(0, 24)]);
    let traces =
        [prefill, decode].map(|lengths| Trace::scripted(config, &lengths, &[&[(0, 0, 24)], &[(0, 23, 1)]]));
    for message in errors_when_rank_0_differs(&traces[0], &traces[1]) {
        assert!(message.contains("ranks disagree"), "{message}");
    }
}

#[test]
fn a_rank_that_left_or_never_comes_is_named() {
    let trace = Trace::scripted(small_config((1, 2, 2), 4), &[(24, 24)], &[&[(0, 0, 24)]]);
    for (leaves, expected) in [
        (true, "rank 1 left without joining `agreement`"),
        (false, "rank 1 did not join `agreement` within 20ms"),
    ] {
        let mut ends = local_ranks(&trace.config.topology, Duration::from_millis(20));
        let mut runner = Runner::new(&trace, 0, (cpu(), Box::new(ends.remove(0)))).unwrap();
        ends.truncate(usize::from(!leaves));
        assert_eq!(runner.step(&trace.steps[0]).err().unwrap(), Error::collective("agreement", expected));
    }
}

#[test]
fn ranks_with_different_configurations_name_the_field() {
    let config = small_config((2, 2, 4), 4);
    let trace = |config| Trace::scripted(config, &[(24, 24)], &[&[(0, 0, 24)]]);
    type Change = fn(&mut LayerConfig);
    let changes: [(&str, Change); 7] = [
        ("shape", |config| config.shape.scale *= 2.0),
        ("dtype", |config| config.dtype = DType::F16),
        ("topology", |config| config.topology = config.topology.with_blocks(4, 2).unwrap()),
        ("routing", |config| config.routing = Routing::upstream()),
        ("workspace_bytes", |config| config.workspace_bytes = Some(1 << 30)),
        ("hardware", |config| config.hardware = Some(Hardware::A2)),
        ("check_steps", |config| config.check_steps = false),
    ];
    for (field, change) in changes {
        let mut other = config;
        change(&mut other);
        for message in errors_when_rank_0_differs(&trace(config), &trace(other)) {
            assert!(
                message.ends_with(&format!("ranks 0 and 1 differ in the configuration ({field})")),
                "{message}"
            );
        }
    }
}

#[test]
fn a_batch_that_differs_only_in_a_block_id_is_caught_and_the_next_step_works() {
    let trace = Trace::scripted(small_config((2, 1, 2), 4), &[(24, 24)], &[&[(0, 0, 24)]]);
    let mut swapped = trace.clone();
    swapped.sequences[0].blocks.swap(0, 1);
    let connect = host_ranks(&trace.config.topology, cpu);
    let served = on_each_rank(2, |rank| {
        let mut runner = Runner::new(&trace, rank, connect(rank)?)?;
        [&trace, &swapped][rank].plan(&trace.steps[0], &mut runner.planner)?;
        runner.layer.load(&runner.planner)?;
        let error = runner.forward(vec![Token::Padding; 24]).err().unwrap().to_string();
        assert!(
            error.ends_with("differ in the step's batch (its lengths, block ids, rows or padding)"),
            "{error}"
        );
        Ok(vec![runner.step(&trace.steps[0])?])
    });
    check(&trace, served, Ties::Ordered);
}

/// A released communicator, which allows one collective at a time. It counts the ranks' checks.
struct OneAtATime {
    inner: Box<dyn Communicator>,
    busy: bool,
    checks: Arc<AtomicUsize>,
}

impl Communicator for OneAtATime {
    fn start(&mut self, collective: &Collective<'_>) -> Result<()> {
        assert!(!std::mem::replace(&mut self.busy, true), "`{}` started beside another", collective.name);
        self.checks.fetch_add(usize::from(collective.name == "agreement"), Relaxed);
        self.inner.start(collective)
    }

    fn wait(&mut self, collective: &Collective<'_>) -> Result<()> {
        assert!(std::mem::take(&mut self.busy), "`{}` was not under way", collective.name);
        self.inner.wait(collective)
    }

    fn traffic(&self) -> Traffic {
        self.inner.traffic()
    }
}

#[test]
fn a_communicator_that_allows_one_collective_serves_and_carries_one_check_a_step() {
    for mut trace in
        samples(40).map(|case| case.trace()).filter(|trace| trace.config.topology.stage_size() > 1)
    {
        trace.config.check_steps = trace.steps.len() % 2 == 0;
        let checks = Arc::new(AtomicUsize::new(0));
        let connect = host_ranks(&trace.config.topology, cpu);
        let limited = |rank| {
            let (backend, inner) = connect(rank)?;
            Ok((
                backend,
                Box::new(OneAtATime { inner, busy: false, checks: Arc::clone(&checks) })
                    as Box<dyn Communicator>,
            ))
        };
        check(&trace, serve(&trace, limited), Ties::Ordered);
        let each = if trace.config.check_steps { trace.steps.len() } else { 1 };
        assert_eq!(checks.load(Relaxed), each * trace.config.topology.stage_size());
    }
}
