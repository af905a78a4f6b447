//! One rank of a cluster: its layer, its caches, and the copies between host tensors and its device.

use super::timing::Timer;
use super::tokens::{Output, Source, token_shapes};
use crate::backend::Backend;
use crate::comm::Communicator;
use crate::error::{Error, Result};
use crate::layer::{Cache, Layer, NewTokens, PagedCache};
use crate::memory::{Buffer, DType, Tensor, View};
use crate::plan::{LayerConfig, Planner};
use crate::topology::Coordinates;

pub(super) struct Rank {
    pub place: Coordinates,
    pub description: String,
    pub timer: Timer,
    /// For each layer.
    pub caches: Vec<PagedCache>,
    /// The step's inputs and outputs on the device.
    activations: Buffer,
    /// For each layer, this rank's tokens and heads of the last step.
    results: Vec<Output>,
    pub layer: Layer,
}

/// A layer's tensors on the device: the inputs in their usual order, then the outputs.
struct Activations<'a> {
    inputs: [View<'a>; 7],
    topk: View<'a>,
    out: View<'a>,
}

impl Rank {
    pub fn new(
        config: LayerConfig,
        rank: usize,
        (backend, communicator): (Box<dyn Backend>, Box<dyn Communicator>),
        indexer_layers: &[bool],
        blocks: usize,
    ) -> Result<Self> {
        let mut layer = Layer::new(config, rank, backend, communicator)?;
        let caches = indexer_layers
            .iter()
            .map(|&has_indexer| layer.allocate_cache(blocks, has_indexer))
            .collect::<Result<_>>();
        let caches = caches.inspect_err(|error| layer.abort(error))?;
        let (place, description) = (config.topology.coordinates(rank)?, layer.backend().describe());
        Ok(Self {
            place,
            description,
            timer: Timer::new(false),
            caches,
            activations: Buffer::host(0)?,
            results: Vec::new(),
            layer,
        })
    }

    /// Runs every layer. Whatever goes wrong, the other ranks hear of it.
    pub fn step(&mut self, planner: &Planner, sources: &[Source<'_>]) -> Result<()> {
        Error::catch_panic(|| self.run(planner, sources)).inspect_err(|error| self.layer.abort(error))
    }

    fn run(&mut self, planner: &Planner, sources: &[Source<'_>]) -> Result<()> {
        let Self { layer, timer, caches, results, .. } = self;
        let tokens = planner.step().tokens(self.place.pcp);
        let attends = sources.iter().all(|source| source.has_queries);
        timer.time("load", layer, |layer| layer.load(planner))?;
        let device = Activations::new(&mut self.activations, layer, tokens, attends)?;
        results.clear();
        for (index, cache) in caches.iter().enumerate() {
            for (input, &target) in
                device.inputs.iter().enumerate().filter(|(_, target)| target.byte_len() > 0)
            {
                let rows = gather_rows(target, planner, self.place, sources, (index, input))?;
                layer.backend().upload(target, rows.bytes())?;
            }
            cache.with(|cache| device.run(layer, timer, cache, attends))?;
            let mut download = |source: View<'_>| {
                let mut tensor = Tensor::zeros(source.dtype(), source.shape())?;
                layer.backend().download(tensor.bytes_mut(), source).map(|()| tensor)
            };
            results.push(Output { out: download(device.out)?, topk: download(device.topk)? });
        }
        layer.backend().synchronize()
    }

    /// Copies this rank's results to their places in the chunks' outputs.
    pub fn collect(&self, planner: &Planner, outputs: &mut [Vec<Output>]) -> Result<()> {
        let (step, heads) = (planner.step(), self.layer.config().local_heads());
        for piece in step.pieces(self.place.pcp).filter(|piece| !piece.replicated || self.place.pcp == 0) {
            let Some(request) = piece.request else { continue };
            let first = piece.start_pos - step.requests[request].computed;
            for (output, result) in outputs[request].iter_mut().zip(&self.results) {
                let out = output.out.view_mut().narrow(0, first..first + piece.len)?;
                out.narrow(1, self.place.tp * heads..(self.place.tp + 1) * heads)?
                    .copy_from(&result.out.view().narrow(0, piece.tokens())?);
                if self.place.tp == 0 {
                    output
                        .topk
                        .view_mut()
                        .narrow(0, first..first + piece.len)?
                        .copy_from(&result.topk.view().narrow(0, piece.tokens())?);
                }
            }
        }
        Ok(())
    }
}

/// This rank's tokens and heads of one input of one layer, shaped like `target`. Padding and absent inputs are zeros.
fn gather_rows(
    target: View<'_>,
    planner: &Planner,
    place: Coordinates,
    sources: &[Source<'_>],
    (layer, input): (usize, usize),
) -> Result<Tensor> {
    let (step, mut rows) = (planner.step(), Tensor::zeros(target.dtype(), target.shape())?);
    for piece in step.pieces(place.pcp) {
        let Some(request) = piece.request else { continue };
        let Some(tensor) = sources[request].layers[layer][input] else { continue };
        let first = sources[request].range.start + piece.start_pos - step.requests[request].computed;
        // Only attention queries are wider in the whole model than on a rank.
        let (width, share) = (target.dim(1), if tensor.shape()[1] > target.dim(1) { place.tp } else { 0 });
        let source = tensor
            .view()
            .narrow(0, first..first + piece.len)?
            .narrow(1, share * width..(share + 1) * width)?;
        rows.view_mut().narrow(0, piece.tokens())?.copy_from(&source);
    }
    Ok(rows)
}

impl<'a> Activations<'a> {
    /// Lays the tensors out in `memory`, which grows if it must. Without `attends`, only the keys have rows.
    fn new(memory: &'a mut Buffer, layer: &mut Layer, tokens: usize, attends: bool) -> Result<Self> {
        let config = *layer.config();
        let (shape, heads) = (config.shape, config.local_heads());
        let inputs = token_shapes(&shape, heads).into_iter().map(|row| (config.dtype, row));
        let tensors =
            inputs.chain([(DType::I32, vec![shape.topk]), (config.dtype, vec![heads, shape.latent_dim])]);
        let (mut layout, mut end) = (Vec::new(), 0usize);
        for (index, (dtype, mut shape)) in tensors.enumerate() {
            shape.insert(0, if attends || index < 3 { tokens } else { 0 });
            let bytes = shape.iter().product::<usize>() * dtype.size();
            layout.push((end, dtype, shape));
            end += bytes.next_multiple_of(64);
        }
        if end > memory.len() || memory.is_empty() {
            *memory = layer.backend().allocate(end.max(64))?;
        }
        let memory: &'a Buffer = memory;
        let views =
            layout.iter().map(|(offset, dtype, shape)| memory.bytes().dense_at(*offset, *dtype, shape));
        let views = views.collect::<Result<Vec<_>>>()?;
        Ok(Self { inputs: std::array::from_fn(|input| views[input]), topk: views[7], out: views[8] })
    }

    fn run(&self, layer: &mut Layer, timer: &mut Timer, cache: &Cache<'_>, attends: bool) -> Result<()> {
        let has_indexer = !cache.index.is_empty();
        let Self { inputs: [kv_latent, k_rope, index_k, q_nope, q_rope, index_q, weights], topk, out } =
            *self;
        let new = NewTokens { kv_latent, k_rope: Some(k_rope), index_key: has_indexer.then_some(index_k) };
        timer.time("exchange", layer, |layer| layer.exchange(&new))?;
        timer.time("write", layer, |layer| layer.write(&new, cache))?;
        if attends && has_indexer {
            timer.time("select", layer, |layer| layer.select(index_q, weights, cache, topk))?;
            timer.time("remap", layer, |layer| layer.remap(topk))?;
        }
        if attends {
            timer.time("attend", layer, |layer| layer.attend(q_nope, Some(q_rope), cache, topk, out))?;
            timer.time("merge", layer, |layer| layer.merge(out))?;
        }
        Ok(())
    }
}
