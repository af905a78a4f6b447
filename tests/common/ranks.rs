//! Serves a trace with a `Layer` on each rank, as a model runner would, and checks what every rank got.

use std::collections::HashMap;

use ascend_sfa::Result;
use ascend_sfa::layer::{Cache, IndexerInputs, Inputs, Layer, NewTokens, PagedCache};
use ascend_sfa::memory::{Buffer, DType, Tensor, View};
use ascend_sfa::plan::{CacheFormat, Cost, Planner};

use super::Parts;
use super::oracle::{Activations, Rows, as_set, assert_close, positions_of};
use super::trace::{Calls, Step, Trace};

/// What one of a rank's tokens is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Token {
    Real { sequence: usize, position: usize },
    Rejected,
    Padding,
}

/// One rank's results of one step.
pub struct Served {
    pub tokens: Vec<Token>,
    /// For each layer, `out` and `topk`.
    pub layers: Vec<(Vec<f32>, Vec<i32>)>,
    /// The work of layer 0.
    pub cost: Cost,
}

/// Runs `work` on a thread for each rank.
pub fn on_each_rank<T: Send>(ranks: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || work(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Serves the trace, and returns the results by rank, then by step.
pub fn serve(trace: &Trace, connect: impl Fn(usize) -> Result<Parts> + Sync) -> Vec<Result<Vec<Served>>> {
    on_each_rank(trace.config.topology.stage_size(), |rank| {
        let mut runner = Runner::new(trace, rank, connect(rank)?)?;
        let served = trace.steps.iter().map(|step| runner.step(step)).collect::<Result<_>>();
        served.inspect_err(|error| runner.layer.abort(error))
    })
}

/// One rank's planner, layer and caches.
pub struct Runner<'t> {
    trace: &'t Trace,
    rank: usize,
    pub planner: Planner,
    pub caches: Vec<PagedCache>,
    pub layer: Layer,
}

/// A tensor in a backend's memory.
pub struct OnDevice(Buffer, DType, Vec<usize>);

impl OnDevice {
    pub fn new(layer: &mut Layer, tensor: &Tensor) -> Result<Self> {
        let memory = Self(
            layer.backend().allocate(tensor.bytes().len().max(1))?,
            tensor.dtype(),
            tensor.shape().to_vec(),
        );
        layer.backend().upload(memory.view(), tensor.bytes()).map(|()| memory)
    }

    pub fn view(&self) -> View<'_> {
        self.0.view(self.1, &self.2).unwrap()
    }

    pub fn download(&self, layer: &mut Layer) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(self.1, &self.2)?;
        layer.backend().download(tensor.bytes_mut(), self.view()).map(|()| tensor)
    }
}

/// As `Inputs`, from the tensors of [`Runner::inputs`].
pub fn as_inputs(tensors: &[OnDevice], has_indexer: bool) -> Inputs<'_> {
    let [q_nope, q_rope, kv_latent, k_rope, q, key, weights] = std::array::from_fn(|i| tensors[i].view());
    let indexer = has_indexer.then_some(IndexerInputs { q, key, weights });
    Inputs { q_nope, q_rope: Some(q_rope), kv_latent, k_rope: Some(k_rope), indexer }
}

fn run_stages(
    layer: &mut Layer,
    calls: Calls,
    inputs: &Inputs<'_>,
    cache: &Cache<'_>,
    topk: View<'_>,
    out: View<'_>,
) -> Result<()> {
    let index_key = inputs.indexer.map(|indexer| indexer.key);
    let new = NewTokens { kv_latent: inputs.kv_latent, k_rope: inputs.k_rope, index_key };
    layer.exchange(&new)?;
    layer.write(&new, cache)?;
    if calls == Calls::StagesSendingEarly {
        layer.send_queries(inputs.q_nope, inputs.q_rope)?;
        layer.send_history(cache)?;
    }
    if let Some(indexer) = inputs.indexer {
        layer.select(indexer.q, indexer.weights, cache, topk)?;
        layer.remap(topk)?;
    }
    layer.attend(inputs.q_nope, inputs.q_rope, cache, topk, out)?;
    layer.merge(out)
}

impl<'t> Runner<'t> {
    /// The caches start as all ones, which is NaN in every float type, so that a stray read shows.
    pub fn new(trace: &'t Trace, rank: usize, (backend, communicator): Parts) -> Result<Self> {
        let mut config = trace.config;
        config.limits.num_blocks = Some(trace.num_blocks);
        let mut layer = Layer::new(config, rank, backend, communicator)?;
        let mut poisoned = |&has_indexer: &bool| {
            let cache = layer.allocate_cache(trace.num_blocks, has_indexer)?;
            let ones =
                |plane: &View<'_>| vec![0xff; plane.shape().iter().product::<usize>() * plane.dtype().size()];
            cache.with(|cache| {
                cache
                    .main
                    .iter()
                    .chain(cache.index)
                    .try_for_each(|plane| layer.backend().upload(*plane, &ones(plane)))
            })?;
            Ok(cache)
        };
        let caches = trace.indexer_layers.iter().map(&mut poisoned).collect::<Result<_>>();
        let caches = caches.inspect_err(|error| layer.abort(error))?;
        Ok(Self { trace, rank, planner: Planner::new(config.topology, config.limits, rank)?, caches, layer })
    }

    /// Plans and loads a step, and says what this rank's tokens are.
    pub fn load(&mut self, step: &Step) -> Result<Vec<Token>> {
        self.trace.plan(step, &mut self.planner)?;
        self.layer.load(&self.planner)?;
        let mut tokens = Vec::new();
        for row in self.planner.rows(self.trace.config.topology.coordinates(self.rank)?.pcp) {
            let entry = step.entries[row.request];
            tokens.extend((row.start_pos..row.start_pos + row.len).map(|position| match entry.sequence {
                None => Token::Padding,
                Some(_) if position >= entry.computed + entry.scheduled - entry.rejected => Token::Rejected,
                Some(sequence) => Token::Real { sequence, position },
            }));
        }
        tokens.resize(self.planner.num_tokens(), Token::Padding);
        Ok(tokens)
    }

    /// This rank's seven inputs of a layer. Tokens that are not real are NaN.
    pub fn inputs(&self, tokens: &[Token], layer: usize) -> Vec<Tensor> {
        let config = &self.trace.config;
        let (shape, heads, tp_rank) = (config.shape, config.local_heads(), self.rank % config.topology.tp());
        let tensor = |rows: fn(&Activations) -> &Rows, row: &[usize], share: usize| {
            let width = row.iter().product::<usize>();
            let values = tokens.iter().flat_map(|token| match *token {
                Token::Real { sequence, position } => rows(&self.trace.sequences[sequence].layers[layer])
                    [position][share * width..][..width]
                    .to_vec(),
                _ => vec![f32::NAN; width],
            });
            Tensor::from_f32(config.dtype, &[&[tokens.len()], row].concat(), &values.collect::<Vec<_>>())
                .unwrap()
        };
        vec![
            tensor(|all| &all.q_nope, &[heads, shape.latent_dim], tp_rank),
            tensor(|all| &all.q_rope, &[heads, shape.rope_dim], tp_rank),
            tensor(|all| &all.kv_latent, &[shape.latent_dim], 0),
            tensor(|all| &all.k_rope, &[shape.rope_dim], 0),
            tensor(|all| &all.index_q, &[shape.index_heads, shape.index_dim], 0),
            tensor(|all| &all.index_k, &[config.index_key_width()], 0),
            tensor(|all| &all.weights, &[shape.index_heads], 0),
        ]
    }

    /// `topk` and `out`, filled with values that no result has.
    pub fn outputs(&mut self, tokens: usize) -> Result<(OnDevice, OnDevice)> {
        let config = self.trace.config;
        let filled = |dtype, shape: &[usize], value| {
            Tensor::from_f32(dtype, shape, &vec![value; shape.iter().product()])
        };
        let topk = filled(DType::I32, &[tokens, config.topk_columns()], -7.0)?;
        let out = filled(config.dtype, &[tokens, config.local_heads(), config.shape.latent_dim], f32::NAN)?;
        Ok((OnDevice::new(&mut self.layer, &topk)?, OnDevice::new(&mut self.layer, &out)?))
    }

    pub fn step(&mut self, step: &Step) -> Result<Served> {
        let tokens = self.load(step)?;
        self.forward(tokens)
    }

    /// Runs every layer of the loaded step.
    pub fn forward(&mut self, tokens: Vec<Token>) -> Result<Served> {
        let before = self.layer.usage();
        let (topk, out) = self.outputs(tokens.len())?;
        let mut served = Served { tokens, layers: Vec::new(), cost: Cost::default() };
        for (index, &has_indexer) in self.trace.indexer_layers.iter().enumerate() {
            let inputs = self.inputs(&served.tokens, index);
            let inputs = inputs
                .iter()
                .map(|tensor| OnDevice::new(&mut self.layer, tensor))
                .collect::<Result<Vec<_>>>()?;
            let layer = &mut self.layer;
            let calls = self.trace.calls;
            self.caches[index].with(|cache| {
                let inputs = as_inputs(&inputs, has_indexer);
                match calls {
                    Calls::Forward => layer.forward(&inputs, cache, topk.view(), out.view()),
                    _ => run_stages(layer, calls, &inputs, cache, topk.view(), out.view()),
                }
            })?;
            served.layers.push((out.download(layer)?.to_f32(), topk.download(layer)?.as_slice()?.to_vec()));
            if index == 0 {
                served.cost.recv_bytes = layer.usage().recv_bytes - before.recv_bytes;
                served.cost.collectives = layer.usage().collectives - before.collectives;
                served.cost.scored_pairs = layer.usage().scored_pairs - before.scored_pairs;
            }
        }
        Ok(served)
    }
}

/// The selection of each (sequence, layer, position), ascending.
pub type Selections = HashMap<(usize, usize, usize), Vec<i32>>;

/// How a selection is compared with the oracle's.
#[derive(Clone, Copy, Debug)]
pub enum Ties {
    /// By the crate's rule: the same set where scores are exact, and within f32 rounding otherwise.
    Ordered,
    /// The vendor's indexer breaks ties its own way: no key left out may beat a selected one by more than this
    /// share of the row's largest score.
    Within(f64),
}

/// Checks every token of every rank against the oracle, and that all its holders selected the same.
pub fn check(trace: &Trace, ranks: Vec<Result<Vec<Served>>>, ties: Ties) -> Selections {
    let (config, mut selections, mut outputs) = (&trace.config, Selections::new(), HashMap::new());
    let (width, topk) = (config.local_heads() * config.shape.latent_dim, config.topk_columns());
    for (rank, steps) in ranks.into_iter().enumerate() {
        for (step, served) in trace.steps.iter().zip(steps.unwrap()) {
            for (layer, (out, indices)) in served.layers.iter().enumerate() {
                let indexer = trace.indexer_layers[..=layer].iter().rposition(|&has| has).unwrap();
                for ((token, out), row) in
                    served.tokens.iter().zip(out.chunks(width)).zip(indices.chunks(topk))
                {
                    let what = (config, step, rank, layer, token);
                    let &Token::Real { sequence, position } = token else {
                        let blank = out.iter().all(|&x| x == 0.0) && as_set(row).is_empty();
                        assert!(blank || *token == Token::Rejected, "{what:?}: padding gave {out:?} {row:?}");
                        continue;
                    };
                    let (key, layers, set) =
                        ((sequence, layer, position), &trace.sequences[sequence].layers, as_set(row));
                    let first = selections.entry(key).or_insert_with(|| {
                        check_selection(trace, &layers[indexer], position, &set, ties, &what);
                        set.clone()
                    });
                    assert_eq!(&set, first, "{what:?}: ranks disagree");
                    let want =
                        outputs.entry(key).or_insert_with(|| layers[layer].out(config, position, &set));
                    assert_close(
                        out,
                        &want[rank % config.topology.tp() * width..][..width],
                        config.dtype,
                        &what,
                    );
                }
            }
        }
    }
    let real = trace.steps.iter().flat_map(|step| &step.entries).filter(|entry| entry.sequence.is_some());
    assert_eq!(
        selections.len(),
        trace.indexer_layers.len() * real.map(|entry| entry.scheduled - entry.rejected).sum::<usize>()
    );
    selections
}

fn check_selection(
    trace: &Trace,
    layer: &Activations,
    position: usize,
    set: &[i32],
    ties: Ties,
    what: &dyn std::fmt::Debug,
) {
    let slack = match ties {
        Ties::Ordered if trace.ties && trace.config.index_cache == CacheFormat::Auto => {
            return assert_eq!(set, layer.topk(&trace.config, position), "{what:?}");
        }
        Ties::Ordered => 1e-5,
        Ties::Within(slack) => slack,
    };
    let scores = layer.scores(&trace.config, position);
    let pool = trace.config.index_pool;
    let count = scores.len().min(trace.config.shape.topk / pool);
    let kept: Vec<_> = set.iter().step_by(pool).take(count).map(|first| first / pool as i32).collect();
    assert_eq!((kept.len(), set), (count, &positions_of(&trace.config, position, &kept)[..]), "{what:?}");
    let worst_kept = kept.iter().map(|&s| scores[s as usize]).fold(f64::INFINITY, f64::min);
    let left_out = scores.iter().zip(0..).filter(|(_, s)| kept.binary_search(s).is_err());
    let best_left = left_out.map(|(&score, _)| score).fold(f64::NEG_INFINITY, f64::max);
    let largest = scores.iter().fold(1.0f64, |largest, score| largest.max(score.abs()));
    assert!(best_left <= worst_kept + slack * largest, "{what:?}: kept {worst_kept}, left out {best_left}");
}

/// The bits of each real token's output, by (token, layer, TP rank).
pub fn output_bits(
    trace: &Trace,
    ranks: Vec<Result<Vec<Served>>>,
) -> HashMap<(Token, usize, usize), Vec<u32>> {
    let width = trace.config.local_heads() * trace.config.shape.latent_dim;
    let mut bits = HashMap::new();
    for (rank, steps) in ranks.into_iter().enumerate() {
        for served in steps.unwrap() {
            for (layer, (out, _)) in served.layers.iter().enumerate() {
                let real = served
                    .tokens
                    .iter()
                    .zip(out.chunks(width))
                    .filter(|(token, _)| matches!(token, Token::Real { .. }));
                let key = |token: &Token| (*token, layer, rank % trace.config.topology.tp());
                bits.extend(real.map(|(token, out)| (key(token), out.iter().map(|x| x.to_bits()).collect())));
            }
        }
    }
    bits
}

/// Serves and checks a trace on the CPU.
pub fn check_on_cpu(trace: &Trace) -> Selections {
    check(trace, serve(trace, super::host_ranks(&trace.config.topology, super::cpu)), Ties::Ordered)
}
