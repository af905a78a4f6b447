//! A rank's inputs and outputs on its device, and the copies from the whole requests' tensors.

use strum::{EnumCount, VariantArray};

use super::tokens::{Input, Source};
use crate::error::Result;
use crate::layer::{Cache, IndexerInputs, Inputs, Layer, NewTokens};
use crate::memory::{Buffer, DType, Tensor, View};
use crate::plan::Step;
use crate::topology::Coordinates;

const ALIGNMENT: usize = 64;

pub(super) struct Activations<'a> {
    inputs: [View<'a>; Input::COUNT],
    pub topk: View<'a>,
    pub out: View<'a>,
}

impl<'a> Activations<'a> {
    /// Lays the tensors out in `memory`, which grows if it must. Without `attends`, only the keys have rows.
    pub fn new(memory: &'a mut Buffer, layer: &mut Layer, tokens: usize, attends: bool) -> Result<Self> {
        let config = *layer.config();
        let heads = config.local_heads();
        let queries = if attends { tokens } else { 0 };
        let mut end = 0;
        let mut place = |dtype: DType, rows: usize, row: &[usize]| {
            let shape = [&[rows], row].concat();
            let offset = end;
            end += (shape.iter().product::<usize>() * dtype.size()).next_multiple_of(ALIGNMENT);
            (offset, dtype, shape)
        };
        let mut input = |input: &Input| {
            let rows = if input.is_key() { tokens } else { queries };
            place(config.dtype, rows, &input.token_shape(&config, heads))
        };
        let inputs: Vec<_> = Input::VARIANTS.iter().map(&mut input).collect();
        let topk = place(DType::I32, queries, &[config.topk_columns()]);
        let out = place(config.dtype, queries, &[heads, config.shape.latent_dim]);

        if end > memory.len() || memory.is_empty() {
            *memory = layer.backend().allocate(end.max(ALIGNMENT))?;
        }
        let memory: &'a Buffer = memory;
        let view = |(offset, dtype, shape): &(usize, DType, Vec<usize>)| {
            memory.bytes().dense_at(*offset, *dtype, shape)
        };
        let inputs = inputs.iter().map(view).collect::<Result<Vec<_>>>()?;
        Ok(Self { inputs: std::array::from_fn(|input| inputs[input]), topk: view(&topk)?, out: view(&out)? })
    }

    fn get(&self, input: Input) -> View<'a> {
        self.inputs[input as usize]
    }

    /// Uploads this rank's tokens and heads of one of the model's layers. Padding and absent inputs are zeros.
    pub fn upload(
        &self,
        layer: &mut Layer,
        step: &Step,
        place: Coordinates,
        sources: &[Source<'_>],
        model_layer: usize,
    ) -> Result<()> {
        for &input in Input::VARIANTS.iter().filter(|&&input| self.get(input).byte_len() > 0) {
            let target = self.get(input);
            let width = target.dim(1);
            let share = if input.is_split_by_heads() { place.tp } else { 0 };
            let mut rows = Tensor::zeros(target.dtype(), target.shape())?;
            for piece in step.pieces(place.pcp) {
                let Some(request) = piece.request else { continue };
                let Some(tensor) = sources[request].layers[model_layer].get(input) else { continue };
                let first = sources[request].range.start + piece.start_pos - step.requests[request].computed;
                let source = tensor.view().narrow(0, first..first + piece.len)?;
                rows.view_mut()
                    .narrow(0, piece.tokens())?
                    .copy_from(&source.narrow(1, share * width..(share + 1) * width)?);
            }
            layer.backend().upload(target, rows.bytes())?;
        }
        Ok(())
    }

    pub fn forward(&self, layer: &mut Layer, cache: &Cache<'_>) -> Result<()> {
        let indexer = IndexerInputs {
            q: self.get(Input::IndexQ),
            key: self.get(Input::IndexK),
            weights: self.get(Input::IndexWeights),
        };
        let inputs = Inputs {
            q_nope: self.get(Input::QNope),
            q_rope: Some(self.get(Input::QRope)),
            kv_latent: self.get(Input::KvLatent),
            k_rope: Some(self.get(Input::KRope)),
            indexer: (!cache.index.is_empty()).then_some(indexer),
        };
        layer.forward(&inputs, cache, self.topk, self.out)
    }

    pub fn write(&self, layer: &mut Layer, cache: &Cache<'_>) -> Result<()> {
        let new = NewTokens {
            kv_latent: self.get(Input::KvLatent),
            k_rope: Some(self.get(Input::KRope)),
            index_key: (!cache.index.is_empty()).then(|| self.get(Input::IndexK)),
        };
        layer.exchange(&new)?;
        layer.write(&new, cache)
    }
}
