//! Cache writes, quantisation, and the copies that give operators the layouts they need.

use crate::cann::{Job, Tensor, Type};
use crate::error::Result;
use crate::memory::View;
use crate::plan::QUANT_GROUP;

/// What an operator asks of a tensor's strides.
#[derive(Clone, Copy)]
pub enum Needs {
    Dense,
    DenseRows,
}

impl Needs {
    /// `tensor` itself if it will do, and otherwise a dense stand-in with unspecified contents.
    pub fn output(self, job: &mut Job<'_>, tensor: impl Into<Tensor>) -> Result<Tensor> {
        let tensor = tensor.into();
        let fits = match self {
            Self::Dense => tensor.is_dense(),
            Self::DenseRows => tensor.has_dense_rows(),
        };
        if fits { Ok(tensor) } else { job.temporary(tensor.dtype(), tensor.shape()) }
    }

    /// `tensor` itself if it will do, and otherwise a dense copy.
    pub fn input(self, job: &mut Job<'_>, tensor: impl Into<Tensor>) -> Result<Tensor> {
        let tensor = tensor.into();
        let staged = self.output(job, tensor)?;
        deliver(job, staged, tensor).map(|()| staged)
    }
}

/// Copies a stand-in's contents, if `source` is one.
pub fn deliver(job: &mut Job<'_>, target: impl Into<Tensor>, source: Tensor) -> Result<()> {
    let target = target.into();
    if target.is_same_memory(&source) { Ok(()) } else { job.copy(target, source) }
}

/// A dense `[T,heads,width]` of which the first `filled` heads are still to be written. The others are zero.
pub fn padded_heads(job: &mut Job<'_>, dtype: Type, shape: [usize; 3], filled: usize) -> Result<Tensor> {
    let padded = job.temporary(dtype, &shape)?;
    if filled < shape[1] {
        job.set_bytes(padded, 0)?;
    }
    Ok(padded)
}

/// One launch writes both planes. It always takes two of one type, so a lone plane is passed twice.
pub fn write_slots(job: &mut Job<'_>, planes: &[(View<'_>, View<'_>)], slots: Tensor) -> Result<()> {
    let mut staged = Vec::with_capacity(2);
    for &(pages, rows) in planes.iter().filter(|(pages, _)| pages.extent() > 0) {
        staged.push((pages, Needs::DenseRows.input(job, pages)?, Needs::DenseRows.input(job, rows)?));
    }
    let (Some(&first), Some(&last)) = (staged.first(), staged.last()) else { return Ok(()) };
    let mut pair = [first, last].map(|(_, pages, rows)| (pages, rows));
    if first.1.dtype() != last.1.dtype() || first.1.dtype().size() > 2 {
        pair = pair.map(|(pages, rows)| (pages.as_bytes(), rows.as_bytes()));
    }
    job.scatter_pages(pair, slots)?;
    staged.into_iter().try_for_each(|(target, pages, _)| deliver(job, target, pages))
}

pub fn pack_int8(job: &mut Job<'_>, packed: Tensor, latent: Tensor, rope: Tensor) -> Result<()> {
    let (tokens, width) = (latent.dim(0), latent.dim(1));
    let (groups, by_group) = (width / QUANT_GROUP, [tokens * width / QUANT_GROUP, QUANT_GROUP]);
    let (latent, rope) = (Needs::Dense.input(job, latent)?, Needs::DenseRows.input(job, rope)?);
    let (values, scales) =
        (job.temporary(Type::I8, &[tokens, width])?, job.temporary(Type::F32, &[tokens, groups])?);
    job.quantize(values.reshape(&by_group), scales.reshape(&by_group[..1]), latent.reshape(&by_group))?;
    let mut start = 0;
    for part in [values, rope.as_bytes(), scales.as_bytes()] {
        job.copy(packed.narrow(1, start..start + part.dim(1)), part)?;
        start += part.dim(1);
    }
    Ok(())
}

/// Quantises `[R,W]` into int8 `keys` and f16 `scales [R,1]`.
pub fn quantize_keys(job: &mut Job<'_>, keys: Tensor, scales: Tensor, source: Tensor) -> Result<()> {
    let (source, values) = (Needs::Dense.input(job, source)?, Needs::Dense.output(job, keys)?);
    let wide_scales = job.temporary(Type::F32, &[source.dim(0)])?;
    job.quantize(values, wide_scales, source)?;
    job.copy(scales, wide_scales.insert_axis(1))?;
    deliver(job, keys, values)
}
