//! One rank of a cluster: its layer, its caches, and the copies between host tensors and its device.

use super::activations::Activations;
use super::tokens::{Output, Source};
use crate::backend::Backend;
use crate::comm::Communicator;
use crate::error::{Error, Result};
use crate::layer::{Layer, PagedCache};
use crate::memory::{Buffer, Tensor, View};
use crate::plan::{LayerConfig, Planner};
use crate::topology::Coordinates;

pub(super) struct Rank {
    pub place: Coordinates,
    pub description: String,
    /// For each layer.
    pub caches: Vec<PagedCache>,
    /// The step's inputs and outputs on the device.
    activations: Buffer,
    /// For each layer, this rank's tokens and heads of the last step.
    results: Vec<Output>,
    pub layer: Layer,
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
        let place = config.topology.coordinates(rank)?;
        let description = layer.backend().describe();
        Ok(Self { place, description, caches, activations: Buffer::host(0)?, results: Vec::new(), layer })
    }

    /// Runs every layer. Whatever goes wrong, the other ranks hear of it.
    pub fn step(&mut self, planner: &Planner, sources: &[Source<'_>]) -> Result<()> {
        Error::catch_panic(|| self.run(planner, sources)).inspect_err(|error| self.layer.abort(error))
    }

    fn run(&mut self, planner: &Planner, sources: &[Source<'_>]) -> Result<()> {
        let Self { layer, caches, results, .. } = self;
        let step = planner.step();
        let attends = sources.iter().all(|source| source.has_queries);
        if attends { layer.load(planner) } else { layer.load_for_writing(planner) }?;
        let device = Activations::new(&mut self.activations, layer, step.tokens(self.place.pcp), attends)?;
        results.clear();
        for (model_layer, cache) in caches.iter().enumerate() {
            device.upload(layer, step, self.place, sources, model_layer)?;
            cache.with(
                |cache| if attends { device.forward(layer, cache) } else { device.write(layer, cache) },
            )?;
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
        let step = planner.step();
        let heads = self.layer.config().local_heads();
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
