//! Runs one operation on the reference and on an NPU, from the same memory, and compares all of that memory.

use std::ops::Range;

use super::Finding;
use super::compare::Match;
use crate::backend::ascend::Npu;
use crate::backend::{self, Backend};
use crate::error::Result;
use crate::memory::{Buffer, DType, Tensor, View};

/// Room for the operands of the largest check.
const ARENA_BYTES: usize = 8 << 20;
/// What the memory holds where no input is: a huge value in most types, and unlike any result.
const UNWRITTEN: u8 = 0x6b;

pub(super) type Setup = for<'a> fn(&mut Operands<'a>) -> Result<Trial<'a>>;
type Operation<'a> = Box<dyn Fn(&mut dyn Backend) -> Result<()> + 'a>;

/// An operation on prepared operands, and the views that it may write.
pub(super) struct Trial<'a> {
    run: Operation<'a>,
    outputs: Vec<(View<'a>, Match)>,
}

impl<'a> Trial<'a> {
    pub fn of(
        outputs: impl IntoIterator<Item = (View<'a>, Match)>,
        run: impl Fn(&mut dyn Backend) -> Result<()> + 'a,
    ) -> Result<Self> {
        Ok(Self { run: Box::new(run), outputs: outputs.into_iter().collect() })
    }
}

/// Lays operands out in a backend's memory, and keeps an image of what that must hold at the start.
pub(super) struct Operands<'a> {
    arena: View<'a>,
    image: Vec<u8>,
    state: u32,
}

impl<'a> Operands<'a> {
    /// An output, between margins that must stay as they are.
    pub fn blank(&mut self, dtype: DType, shape: &[usize]) -> Result<View<'a>> {
        let view = self.arena.dense_at(self.image.len(), dtype, shape)?;
        self.image.resize((self.image.len() + view.extent() + 64).next_multiple_of(64), UNWRITTEN);
        Ok(view)
    }

    /// Overwrites a dense view.
    pub fn set(&mut self, view: View<'a>, values: &[f32]) {
        let range = span(self.arena, view);
        view.dtype().encode(values, &mut self.image[range]);
    }

    pub fn integers(&mut self, shape: &[usize], values: &[i32]) -> Result<View<'a>> {
        let view = self.blank(DType::I32, shape)?;
        self.image[span(self.arena, view)].copy_from_slice(bytemuck::cast_slice(values));
        Ok(view)
    }

    /// `count` values that are spread evenly within `bound` of 0, and the same on every run.
    pub fn noise(&mut self, count: usize, bound: f32) -> Vec<f32> {
        let mut next = || {
            self.state = self.state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            ((self.state >> 8) as f32 / (1 << 23) as f32 - 1.0) * bound
        };
        (0..count).map(|_| next()).collect()
    }

    pub fn floats(&mut self, dtype: DType, shape: &[usize], values: &[f32]) -> Result<View<'a>> {
        let view = self.blank(dtype, shape)?;
        self.set(view, values);
        Ok(view)
    }

    pub fn random(&mut self, dtype: DType, shape: &[usize], bound: f32) -> Result<View<'a>> {
        let values = self.noise(shape.iter().product(), bound);
        self.floats(dtype, shape, &values)
    }

    /// Groups of 128 whole numbers up to 127, times `unit`. They quantise to int8 without rounding.
    pub fn quantisable(&mut self, count: usize, unit: f32) -> Vec<f32> {
        let whole = |(at, value): (usize, f32)| if at % 128 == 5 { 127.0 } else { value.round() };
        self.noise(count, 100.0).into_iter().enumerate().map(|entry| whole(entry) * unit).collect()
    }

    /// Copies `rows` into the last axis of `target`, which is dense, from its byte `start` on.
    pub fn set_columns(&mut self, target: View<'a>, start: usize, rows: &Tensor) {
        let range = span(self.arena, target);
        let width = rows.shape()[1] * rows.dtype().size();
        let row_bytes = range.len() / rows.shape()[0];
        for (to, from) in self.image[range].chunks_mut(row_bytes).zip(rows.bytes().chunks(width)) {
            to[start..start + width].copy_from_slice(from);
        }
    }
}

fn span(arena: View<'_>, view: View<'_>) -> Range<usize> {
    let start = view.address().addr() - arena.address().addr();
    start..start + view.extent()
}

/// What an operation has left in memory.
struct Aftermath {
    outputs: Vec<(Tensor, Match)>,
    /// Everything, with the outputs zeroed.
    rest: Vec<u8>,
}

impl Aftermath {
    fn against(&self, expected: &Self) -> Result<String, String> {
        let mut worst = 0.0f32;
        for (number, ((got, rule), (wanted, _))) in self.outputs.iter().zip(&expected.outputs).enumerate() {
            worst =
                worst.max(rule.compare(got, wanted).map_err(|fault| format!("output {number}, {fault}"))?);
        }
        match self.rest.iter().zip(&expected.rest).filter(|(got, wanted)| got != wanted).count() {
            0 if worst == 0.0 => Ok("exact".into()),
            0 => Ok(format!("error {worst:.1e}")),
            stray => Err(format!("{stray} bytes outside its outputs have changed")),
        }
    }
}

/// A trial in one backend's memory.
struct Staged<'a> {
    /// The part of the arena that is in use.
    memory: View<'a>,
    image: Vec<u8>,
    trial: Trial<'a>,
}

impl<'a> Staged<'a> {
    fn new(arena: &'a Buffer, setup: Setup) -> Result<Self> {
        let mut operands = Operands { arena: arena.bytes(), image: vec![UNWRITTEN; 64], state: 1 };
        let trial = setup(&mut operands)?;
        Ok(Self { memory: arena.bytes().narrow(0, 0..operands.image.len())?, image: operands.image, trial })
    }

    fn observe(
        &self,
        backend: &mut dyn Backend,
        run: impl FnOnce(&mut dyn Backend) -> Result<()>,
    ) -> Result<Aftermath> {
        backend.upload(self.memory, &self.image)?;
        run(backend)?;
        let mut all = Tensor::zeros(DType::I8, &[self.image.len()])?;
        backend.download(all.bytes_mut(), self.memory)?;
        let mut outputs = Vec::new();
        for &(view, rule) in &self.trial.outputs {
            let start = span(self.memory, view).start;
            let dtype = view.dtype();
            let shape = view.shape();
            let place = all.view_mut().strided_at(start, dtype, shape, view.strides())?;
            let mut output = Tensor::zeros(dtype, shape)?;
            output.view_mut().copy_from(&place);
            place.copy_from(&Tensor::zeros(dtype, shape)?.view());
            outputs.push((output, rule));
        }
        Ok(Aftermath { outputs, rest: all.bytes().to_vec() })
    }
}

pub(super) fn examine(npu: &Npu, setup: Setup) -> Result<Finding> {
    let mut device = npu.backend();
    let mut reference = backend::reference();
    let arenas = [device.allocate(ARENA_BYTES)?, reference.allocate(ARENA_BYTES)?];
    let on_device = Staged::new(&arenas[0], setup)?;
    let got = on_device.observe(device.as_mut(), &on_device.trial.run)?;
    let on_host = Staged::new(&arenas[1], setup)?;
    let expected = on_host.observe(reference.as_mut(), &on_host.trial.run)?;

    let replayed = npu
        .capture(|| (on_device.trial.run)(device.as_mut()))
        .and_then(|graph| on_device.observe(device.as_mut(), |_| graph.replay()));
    let in_graph = replayed.map_err(|error| error.to_string()).and_then(|got| got.against(&expected)).err();
    Ok(Finding { eager: got.against(&expected), in_graph })
}
