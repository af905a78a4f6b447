//! Ranks that disagree all raise over HCCL, and ranks that agree neither wait nor allocate for the check.
//!
//! The ranks share nothing but HCCL, as processes would, so none can learn of a difference from another's abort.

use std::sync::Barrier;
use std::time::Duration;

use ascend_sfa::backend::ascend::{Graph, Npu, Options};
use ascend_sfa::comm::Communicator;
use ascend_sfa::plan::{CacheFormat, GraphShape, LayerConfig};
use ascend_sfa::{Error, Result};
use fastrand::Rng;

use crate::common::ranks::{OnDevice, Runner, as_inputs, check, on_each_rank};
use crate::common::trace::{Step, Trace};
use crate::emulator::Package::{V023, V035};
use crate::emulator::{Counter, Emulator, Package};
use crate::layer::{config, ranks, ties};
use crate::streams::{join_apart, on_both};

const SHAPE: GraphShape = GraphShape { requests: 2, tokens: 2, context: 32 };
/// The first step that is not a prefill or a warm-up.
const STEADY: usize = 3;

fn two_ranks() -> LayerConfig {
    config((2, 1, 2), 1)
}

/// A prefill of two requests, then decodes of the first.
fn decodes(config: LayerConfig, graph: Option<GraphShape>) -> Trace {
    let mut trace = Trace::new(config, &[true], &[(9, 20), (9, 20)], false, &mut Rng::with_seed(3));
    trace.steps = vec![Step::of(&[(0, 0, 9), (1, 0, 9)])];
    trace.steps.extend((9..15).map(|position| Step { graph, ..Step::of(&[(0, position, 1)]) }));
    trace
}

/// One layer's tensors on the device.
struct Tensors {
    inputs: Vec<OnDevice>,
    topk: OnDevice,
    out: OnDevice,
}

impl Tensors {
    /// Loads the step to learn its tokens.
    fn of(runner: &mut Runner<'_>, step: &Step) -> Result<Self> {
        let tokens = runner.load(step)?;
        let inputs = runner.inputs(&tokens, 0);
        let inputs = inputs.iter().map(|input| OnDevice::new(&mut runner.layer, input));
        let inputs = inputs.collect::<Result<_>>()?;
        let (topk, out) = runner.outputs(tokens.len())?;
        Ok(Self { inputs, topk, out })
    }

    fn forward(&self, runner: &mut Runner<'_>) -> Result<()> {
        let inputs = as_inputs(&self.inputs, true);
        runner.caches[0].with(|cache| runner.layer.forward(&inputs, cache, self.topk.view(), self.out.view()))
    }
}

/// A rank that captures its first step with a graph shape, and replays the later ones.
struct Rank<'t> {
    npu: Npu,
    runner: Runner<'t>,
    captured: Option<Graph>,
    /// Kept to the end, since dropping a buffer waits.
    tensors: Vec<Tensors>,
}

impl<'t> Rank<'t> {
    fn new(trace: &'t Trace, rank: usize, (npu, communicator): (Npu, Box<dyn Communicator>)) -> Self {
        let runner = Runner::new(trace, rank, (npu.backend(), communicator)).unwrap();
        Self { npu, runner, captured: None, tensors: Vec::new() }
    }

    fn queue(&mut self, step: &Step) -> Result<()> {
        if let Some(graph) = &self.captured {
            return self.runner.load(step).and_then(|_| graph.replay());
        }
        self.tensors.push(Tensors::of(&mut self.runner, step)?);
        let tensors = self.tensors.last().unwrap();
        tensors.forward(&mut self.runner)?;
        if step.graph.is_some() {
            self.captured = Some(self.npu.capture(|| tensors.forward(&mut self.runner))?);
        }
        Ok(())
    }
}

/// Serves each rank its own trace, waiting for the device after each step as a sampler would. Returns each
/// rank's first error from the layer, with its step.
fn first_errors(traces: &[Trace; 2], packages: [Package; 2]) -> [Option<(usize, Error)>; 2] {
    let mut options = Options::default();
    options.timeout = Duration::from_secs(5);
    let in_step = Barrier::new(2);
    on_both(join_apart(packages, options), |index, parts| {
        let mut rank = Rank::new(&traces[index], index, parts);
        let mut first = None;
        for (number, step) in traces[index].steps.iter().enumerate() {
            in_step.wait();
            if first.is_none() {
                first = rank.queue(step).err().map(|error| (number, error));
            }
            in_step.wait();
            // Collectives of different sizes make this fail too, but it cannot say why.
            let _ = rank.runner.layer.backend().synchronize();
        }
        first
    })
}

#[track_caller]
fn assert_all_raise(errors: &[Option<(usize, Error)>], at_step: usize, words: &str) {
    for error in errors {
        let named = |error: &Error| ["ranks disagree", words].iter().all(|w| error.to_string().contains(w));
        assert!(error.as_ref().is_some_and(|(step, error)| *step == at_step && named(error)), "{errors:#?}");
    }
}

#[test]
fn ranks_with_different_configurations_all_raise_in_the_first_step() {
    type Change = fn(&mut LayerConfig);
    let changes: [(Change, &str); 3] = [
        (|config| config.shape.scale *= 2.0, "(shape)"),
        (|config| config.kv_cache = CacheFormat::Int8, "kv_cache"),
        (|config| config.topology = config.topology.with_blocks(16, 8).unwrap(), "(topology)"),
    ];
    for (change, words) in changes {
        let _emulator = Emulator::start();
        let mut other = two_ranks();
        change(&mut other);
        let traces = [decodes(two_ranks(), None), decodes(other, None)];
        assert_all_raise(&first_errors(&traces, [V035; 2]), 0, words);
    }
}

#[test]
fn ranks_with_different_operator_packages_all_raise_in_the_first_step() {
    let _emulator = Emulator::start();
    let traces = [0; 2].map(|_| decodes(two_ranks(), None));
    assert_all_raise(&first_errors(&traces, [V035, V023]), 0, "operator package");
}

#[test]
fn ranks_with_different_batches_all_raise_one_step_later() {
    let position = 9 + STEADY - 1;
    let another_request = Step::of(&[(1, 9, 1)]);
    let more_tokens = Step::of(&[(0, position, 1), (1, 9, 1)]);
    for graph in [None, Some(SHAPE)] {
        for (step, words) in
            [(&another_request, "its lengths, block ids"), (&more_tokens, "against 2 with 2")]
        {
            let emulator = Emulator::start();
            let mut traces = [0; 2].map(|_| decodes(two_ranks(), graph));
            traces[1].steps[STEADY] = Step { graph, ..step.clone() };
            assert_all_raise(&first_errors(&traces, [V035; 2]), STEADY + 1, words);
            // The step itself has run, and the emulator objects to collectives of different sizes.
            let violations = emulator.take_violations();
            assert!(violations.lines().all(|line| line.contains("bytes, but rank")), "{violations}");
        }
    }
}

#[test]
fn a_difference_in_the_first_batch_raises_before_any_other_collective() {
    let emulator = Emulator::start();
    let mut traces = [0; 2].map(|_| decodes(two_ranks(), None));
    traces[1].steps[0] = Step::of(&[(0, 0, 9)]);
    assert_all_raise(&first_errors(&traces, [V035; 2]), 0, "2 requests with 18 tokens, against 1 with 9");
    assert_eq!(emulator.count(Counter::Collectives, Some(0)), 1);
}

#[test]
fn a_steady_step_checks_the_ranks_once_without_waiting() {
    for graph in [None, Some(SHAPE)] {
        let emulator = Emulator::start();
        let trace = decodes(two_ranks(), graph);
        let ranks = ranks(&trace.config, V035, true);
        on_each_rank(2, |index| {
            let mut rank = Rank::new(&trace, index, ranks.join(index).unwrap());
            trace.steps[..STEADY].iter().for_each(|step| rank.queue(step).unwrap());
            let count = |counter| emulator.count(counter, Some(index as u32));
            let waits = count(Counter::Syncs);
            let posts = count(Counter::Downloads);
            trace.steps[STEADY..].iter().for_each(|step| rank.queue(step).unwrap());
            assert_eq!(count(Counter::Syncs), waits);
            // The emulator does not count what a replay repeats.
            let eager_steps = if graph.is_some() { 0 } else { trace.steps.len() - STEADY };
            assert_eq!(count(Counter::Downloads) - posts, eager_steps as u64);
        });
    }
}

#[test]
fn ranks_are_constructed_and_loaded_one_after_another_on_one_thread() {
    let emulator = Emulator::start();
    let trace = decodes(two_ranks(), None);
    let mut indices = 0..;
    let runners = join_apart([V035; 2], Options::default()).map(|(npu, communicator)| {
        let index = indices.next().unwrap();
        let mut runner = Runner::new(&trace, index, (npu.backend(), communicator)).unwrap();
        runner.layer.reserve().unwrap();
        runner.load(&trace.steps[0]).unwrap();
        runner.layer.backend().synchronize().unwrap();
        runner
    });
    assert_eq!(emulator.count(Counter::Collectives, None), 0);
    let served = on_both(runners, |_, mut runner| trace.steps.iter().map(|step| runner.step(step)).collect());
    check(&trace, served.into(), ties(&trace.config, V035));
}

#[test]
fn no_step_allocates_on_the_device_after_a_reservation() {
    let cases = [
        (V035, true, (1, 1, 1), 1, CacheFormat::Auto),
        (V035, true, (2, 2, 4), 2, CacheFormat::Int8),
        (V035, false, (2, 2, 4), 4, CacheFormat::Int8),
        (V035, false, (2, 2, 2), 1, CacheFormat::Auto),
        (V023, false, (2, 1, 2), 2, CacheFormat::Auto),
    ];
    for (seed, (package, kernels, sizes, shards, format)) in cases.into_iter().enumerate() {
        let emulator = Emulator::start();
        emulator.set("dry", "1");
        let mut config = config(sizes, shards);
        config.kv_cache = format;
        config.index_cache = format;
        let random = Trace::random(config, &[true], 90, false, &mut Rng::with_seed(seed as u64));
        // The most tokens that the limits allow, then the longest histories.
        let mut fullest = Trace::new(config, &[true], &[(199, 200); 2], false, &mut Rng::with_seed(1));
        fullest.steps = vec![Step::of(&[(0, 0, 200), (1, 0, 200)]), Step::of(&[(0, 100, 100), (1, 199, 1)])];
        for trace in [&random, &fullest] {
            let ranks = ranks(&config, package, kernels);
            on_each_rank(config.topology.stage_size(), |index| {
                let allocations = || emulator.count(Counter::DeviceAllocations, Some(index as u32));
                let mut runner = Runner::new(trace, index, ranks.open(index).unwrap()).unwrap();
                runner.layer.reserve().unwrap();
                for step in &trace.steps {
                    let before = allocations();
                    let tensors = Tensors::of(&mut runner, step).unwrap();
                    tensors.forward(&mut runner).unwrap();
                    let of_this_test = tensors.inputs.len() as u64 + 2;
                    assert_eq!(allocations() - before, of_this_test, "case {seed}, {step:?}");
                }
            });
        }
    }
}
