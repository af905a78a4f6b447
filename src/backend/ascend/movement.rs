//! Cache writes, quantisation, and the copies that give operators the layouts they need.

use crate::cann::{Job, Scalar, Tensor, Type};
use crate::config::{PackedRow, QUANT_GROUP};
use crate::error::Result;
use crate::memory::View;

/// What an operator asks of a tensor's strides.
#[derive(Clone, Copy)]
pub enum Needs {
    Dense,
    /// Gaps on axis 0 only.
    DenseItems,
    /// Gaps on any axis but the last.
    DenseRows,
}

impl Needs {
    /// `tensor` itself if it will do, and otherwise a dense stand-in with unspecified contents.
    pub fn output(self, job: &mut Job<'_>, tensor: impl Into<Tensor>) -> Result<Tensor> {
        let tensor = tensor.into();
        let fits = match self {
            Self::Dense => tensor.is_dense(),
            Self::DenseItems => tensor.has_dense_items(),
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
        job.fill(padded, Scalar::Int(0))?;
    }
    Ok(padded)
}

pub fn gather_rows(job: &mut Job<'_>, target: Tensor, source: Tensor, index: Tensor) -> Result<()> {
    let source = Needs::Dense.input(job, source)?;
    job.gather_rows(target, source, index)
}

pub fn scatter_rows(job: &mut Job<'_>, target: Tensor, source: Tensor, index: Tensor) -> Result<()> {
    let staged = Needs::DenseItems.input(job, target)?;
    job.scatter_rows(staged, source, index)?;
    deliver(job, target, staged)
}

/// One plane of a cache write, as the operator can take it.
#[derive(Clone, Copy)]
struct PlaneWrite {
    target: Tensor,
    /// `target`, or a stand-in that begins with its pages.
    pages: Tensor,
    rows: Tensor,
}

impl PlaneWrite {
    fn stage(job: &mut Job<'_>, target: Tensor, rows: Tensor) -> Result<Self> {
        let [held, block_size, width] = target.dims();
        // The operator wants a slot for every row, also for those that it skips.
        let wanted = rows.dim(0).div_ceil(block_size);
        let pages = if wanted <= held {
            Needs::DenseItems.input(job, target)?
        } else {
            let roomy = job.temporary(target.dtype(), &[wanted, block_size, width])?;
            job.copy(roomy.narrow(0, 0..held), target)?;
            roomy
        };
        Ok(Self { target, pages, rows: Needs::Dense.input(job, rows)? })
    }

    fn finish(self, job: &mut Job<'_>) -> Result<()> {
        deliver(job, self.target, self.pages.narrow(0, 0..self.target.dim(0)))
    }
}

/// One launch writes both planes. It always takes two of one type, so a lone plane is passed twice.
pub fn write_slots(job: &mut Job<'_>, planes: &[(View<'_>, View<'_>)], slots: Tensor) -> Result<()> {
    let mut writes = [None; 2];
    for (write, &(pages, rows)) in writes.iter_mut().zip(planes).filter(|(_, (pages, _))| pages.extent() > 0)
    {
        *write = Some(PlaneWrite::stage(job, pages.into(), rows.into())?);
    }
    let Some(first) = writes[0].or(writes[1]) else { return Ok(()) };
    let last = writes[1].unwrap_or(first);
    let mut pair = [first, last].map(|write| (write.pages, write.rows));
    if first.rows.dtype() != last.rows.dtype() || first.rows.dtype().size() > 2 {
        pair = pair.map(|(pages, rows)| (pages.as_bytes(), rows.as_bytes()));
    }
    job.scatter_pages(pair, slots)?;
    writes.into_iter().flatten().try_for_each(|write| write.finish(job))
}

pub fn pack_int8(job: &mut Job<'_>, packed: Tensor, latent: View<'_>, rope: View<'_>) -> Result<()> {
    let [tokens, width] = Tensor::from(latent).dims();
    let row = PackedRow::new(width, rope.dim(1), latent.dtype());
    let groups = width / QUANT_GROUP;
    let by_group = [tokens * groups, QUANT_GROUP];
    let latent = Needs::Dense.input(job, latent)?;
    let rope = Needs::DenseRows.input(job, rope)?;
    let values = job.temporary(Type::I8, &[tokens, width])?;
    let scales = job.temporary(Type::F32, &[tokens, groups])?;
    job.quantize(values.reshape(&by_group), scales.reshape(&by_group[..1]), latent.reshape(&by_group))?;
    job.copy(packed.narrow(1, row.latent), values)?;
    job.copy(packed.narrow(1, row.rope), rope.as_bytes())?;
    job.copy(packed.narrow(1, row.scales), scales.as_bytes())
}

/// Quantises `[R,W]` into int8 `keys` and f16 `scales [R,1]`.
pub fn quantize_keys(job: &mut Job<'_>, keys: Tensor, scales: Tensor, source: Tensor) -> Result<()> {
    let source = Needs::Dense.input(job, source)?;
    let values = Needs::Dense.output(job, keys)?;
    let wide_scales = job.temporary(Type::F32, &[source.dim(0)])?;
    job.quantize(values, wide_scales, source)?;
    job.copy(scales, wide_scales.insert_axis(1))?;
    deliver(job, keys, values)
}
