//! Inputs by request and position, and their layout in a paged cache whose unused bytes are NaN.

use ascend_sfa::Result;
use ascend_sfa::backend::{Attend, Backend, IndexKeys, MainKeys, Rows, Select, Visible, reference};
use ascend_sfa::memory::{DType, Tensor, View};
use fastrand::Rng;

pub fn floats(dtype: DType, shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_f32(dtype, shape, values).unwrap()
}

pub fn ints(shape: &[usize], values: &[i32]) -> Tensor {
    Tensor::from_slice(shape, values).unwrap()
}

pub fn list(values: &[i32]) -> View<'_> {
    View::of(values, &[values.len()]).unwrap()
}

/// A tensor of set bits: NaN in every float type, and -1 in the others.
pub fn poisoned(dtype: DType, shape: &[usize]) -> Tensor {
    let mut tensor = Tensor::zeros(dtype, shape).unwrap();
    tensor.bytes_mut().fill(0xff);
    tensor
}

pub fn generated(dtype: DType, shape: &[usize], value: impl FnMut() -> f32) -> Tensor {
    floats(dtype, shape, &std::iter::repeat_with(value).take(shape.iter().product()).collect::<Vec<_>>())
}

pub fn uniform(rng: &mut Rng) -> f32 {
    rng.f32() * 2.0 - 1.0
}

/// -1, 0 or 1: sums are exact in any order, and often equal.
pub fn tying(rng: &mut Rng) -> f32 {
    f32::from(rng.i8(-1..=1))
}

/// The entries of `tensor` at `picks` along axis 0.
pub fn take(tensor: &Tensor, picks: impl IntoIterator<Item = usize>) -> Tensor {
    let (mut shape, size) = (tensor.shape().to_vec(), tensor.bytes().len() / tensor.shape()[0]);
    let rows: Vec<_> = picks.into_iter().map(|i| &tensor.bytes()[i * size..][..size]).collect();
    shape[0] = rows.len();
    Tensor::from_bytes(tensor.dtype(), &shape, &rows.concat()).unwrap()
}

/// Overwrites one value of a float tensor.
pub fn set(tensor: &mut Tensor, element: usize, value: f32) {
    let (dtype, size) = (tensor.dtype(), tensor.dtype().size());
    tensor.bytes_mut()[element * size..][..size].copy_from_slice(floats(dtype, &[1], &[value]).bytes());
}

#[derive(Clone, Copy, Debug)]
pub enum Strides {
    Dense,
    /// Rows start at odd addresses, with gaps between them.
    Padded,
    /// Every element is followed by a gap.
    Spread,
}

/// A copy of a tensor with other strides, and NaN in the gaps.
struct Restrided {
    stored: Tensor,
    shape: Vec<usize>,
    first: usize,
}

impl Strides {
    fn apply(self, dense: &Tensor) -> Restrided {
        let (shape, size) = (dense.shape().to_vec(), dense.dtype().size());
        let (&width, outer) = shape.split_last().unwrap();
        let (tail, first, step) = match self {
            Self::Dense => (vec![width], 0, 1),
            Self::Spread if outer.len() < 3 => (vec![width, 2], 0, 2),
            _ => (vec![width + 3], 1, 1),
        };
        let mut stored = poisoned(dense.dtype(), &[outer, &tail].concat());
        let rows = stored.bytes_mut().chunks_mut(tail.iter().product::<usize>() * size);
        for (row, values) in rows.zip(dense.bytes().chunks(width * size)) {
            let places = row.chunks_mut(size).skip(first).step_by(step);
            places.zip(values.chunks(size)).for_each(|(place, value)| place.copy_from_slice(value));
        }
        Restrided { stored, shape, first }
    }
}

impl Restrided {
    fn cut<'a>(view: View<'a>, shape: &[usize], first: usize) -> View<'a> {
        let last = shape.len() - 1;
        let view = view.narrow(last, first..first + shape[last]).unwrap();
        view.narrow(last + 1, 0..1).map_or(view, |spread| spread.remove_axis(last + 1).unwrap())
    }

    fn view(&self) -> View<'_> {
        Self::cut(self.stored.view(), &self.shape, self.first)
    }

    fn view_mut(&mut self) -> View<'_> {
        Self::cut(self.stored.view_mut(), &self.shape, self.first)
    }

    fn dense(&self) -> Tensor {
        let mut dense = poisoned(self.stored.dtype(), &self.shape);
        reference().copy(dense.view_mut(), self.view()).unwrap();
        dense
    }
}

/// Rows as (queries, keys), whose keys follow one another in a case's tensors, and how they are stored.
#[derive(Clone, Debug)]
pub struct Layout {
    pub rows: Vec<(usize, usize)>,
    pub block_size: usize,
    pub strides: Strides,
    /// Shuffles the pages.
    pub seed: u64,
}

struct Tables {
    pages: Vec<Vec<usize>>,
    block_table: Restrided,
    cum_query_lens: Vec<i32>,
    seq_lens: Vec<i32>,
}

impl Layout {
    pub fn of(rows: &[(usize, usize)]) -> Self {
        Self { rows: rows.to_vec(), block_size: 16, strides: Strides::Dense, seed: 0 }
    }

    pub fn tokens(&self) -> usize {
        self.rows.iter().map(|row| row.0).sum()
    }

    pub fn keys(&self) -> usize {
        self.rows.iter().map(|row| row.1).sum()
    }

    fn page_count(&self) -> usize {
        self.keys() / self.block_size + self.rows.len() + 1
    }

    fn tables(&self) -> Tables {
        let mut free: Vec<_> = (0..self.page_count()).collect();
        Rng::with_seed(self.seed).shuffle(&mut free);
        let needs = self.rows.iter().map(|row| row.1.div_ceil(self.block_size));
        let pages: Vec<_> = needs.map(|count| free.split_off(free.len() - count)).collect();
        let columns = pages.iter().map(Vec::len).max().unwrap() + 1;
        let entry = |row: &Vec<usize>, column| row.get(column).map_or(-7, |&page: &usize| page as i32);
        let table: Vec<_> =
            pages.iter().flat_map(|row| (0..columns).map(|column| entry(row, column))).collect();
        let ends = (1..=self.rows.len()).map(|end| self.rows[..end].iter().map(|row| row.0 as i32).sum());
        Tables {
            block_table: self.strides.apply(&ints(&[pages.len(), columns], &table)),
            pages,
            cum_query_lens: ends.collect(),
            seq_lens: self.rows.iter().map(|row| row.1 as i32).collect(),
        }
    }

    fn paged(&self, tables: &Tables, keys: &Tensor) -> Restrided {
        let row_bytes = keys.shape()[1] * keys.dtype().size();
        let mut cache = poisoned(keys.dtype(), &[self.page_count(), self.block_size, keys.shape()[1]]);
        let mut keys = keys.bytes().chunks(row_bytes);
        for (pages, &(_, len)) in tables.pages.iter().zip(&self.rows) {
            for (x, key) in keys.by_ref().take(len).enumerate() {
                let slot = pages[x / self.block_size] * self.block_size + x % self.block_size;
                cache.bytes_mut()[slot * row_bytes..][..row_bytes].copy_from_slice(key);
            }
        }
        self.strides.apply(&cache)
    }
}

impl Tables {
    fn rows(&self) -> Rows<'_> {
        let (cum_query_lens, seq_lens) = (list(&self.cum_query_lens), list(&self.seq_lens));
        Rows::new(self.block_table.view(), cum_query_lens, seq_lens)
    }
}

#[derive(Clone, Debug)]
pub struct Indexing {
    pub layout: Layout,
    pub q: Tensor,
    pub weights: Tensor,
    pub keys: Tensor,
    pub topk: usize,
    pub int8: bool,
    /// With these, `q` is int8.
    pub q_scales: Option<Tensor>,
    pub counts: Option<Vec<i32>>,
}

impl Indexing {
    pub fn new(layout: Layout, dtype: DType, sizes: [usize; 3], mut value: impl FnMut() -> f32) -> Self {
        let ([heads, width, topk], tokens) = (sizes, layout.tokens());
        let q = generated(dtype, &[tokens, heads, width], &mut value);
        let weights = generated(dtype, &[tokens, heads], &mut value);
        let keys = generated(dtype, &[layout.keys(), width], value);
        Self { layout, q, weights, keys, topk, int8: false, q_scales: None, counts: None }
    }

    /// The selected positions and their scores.
    pub fn run(&self, backend: &mut dyn Backend) -> (Tensor, Tensor) {
        self.select(backend, true).unwrap()
    }

    pub fn select(&self, backend: &mut dyn Backend, with_scores: bool) -> Result<(Tensor, Tensor)> {
        let (layout, tables, strides) = (&self.layout, self.layout.tables(), self.layout.strides);
        let (keys, scales) = if self.int8 {
            let mut keys = poisoned(DType::I8, self.keys.shape());
            let mut scales = poisoned(DType::F16, &[self.keys.shape()[0], 1]);
            backend.quantize_keys(keys.view_mut(), scales.view_mut(), self.keys.view())?;
            (layout.paged(&tables, &keys), Some(layout.paged(&tables, &scales)))
        } else {
            (layout.paged(&tables, &self.keys), None)
        };
        let shape = [self.q.shape()[0], self.topk];
        let mut indices = strides.apply(&generated(DType::I32, &shape, || -9.0));
        let mut scores = strides.apply(&poisoned(DType::F32, &shape));
        let row_of: Vec<_> = layout.rows.iter().zip(0..).flat_map(|(row, i)| vec![i; row.0]).collect();
        let q = strides.apply(&self.q);
        let weights = strides.apply(&self.weights);
        let op = Select {
            q: q.view(),
            weights: weights.view(),
            cache: IndexKeys { keys: keys.view(), scales: scales.as_ref().map(Restrided::view) },
            rows: tables.rows(),
            visible: self.counts.as_ref().map(|counts| Visible { counts: list(counts), rows: list(&row_of) }),
            indices: indices.view_mut(),
            scores: with_scores.then_some(scores.view_mut()),
            planned_pairs: 0,
        };
        match &self.q_scales {
            Some(q_scales) => backend.select_quantized(&op, strides.apply(q_scales).view())?,
            None => backend.select(&op)?,
        }
        Ok((indices.dense(), scores.dense()))
    }
}

#[derive(Clone, Debug)]
pub struct Attending {
    pub layout: Layout,
    pub q_nope: Tensor,
    pub latent: Tensor,
    /// Of the queries and of the keys.
    pub rope: Option<(Tensor, Tensor)>,
    pub indices: Tensor,
    pub scale: f32,
    pub causal: bool,
    pub int8: bool,
}

impl Attending {
    /// Random values and indices, some of them negative, repeated or past the row's end.
    pub fn new(layout: Layout, dtype: DType, sizes: [usize; 5], rng: &mut Rng) -> Self {
        let ([groups, heads, width, rope, topk], tokens) = (sizes, layout.tokens());
        let mut pair = |width| {
            let q = generated(dtype, &[tokens, groups, heads, width], || uniform(rng));
            (q, generated(dtype, &[layout.keys(), width], || uniform(rng)))
        };
        let ((q_nope, latent), rope) = (pair(width), (rope > 0).then(|| pair(rope)));
        let lens = layout.rows.iter().flat_map(|&(queries, len)| vec![len as i32; queries * topk]);
        let indices: Vec<_> = lens.map(|len| rng.i32(-1 - len / 16..=len + len / 16)).collect();
        let (indices, scale) = (ints(&[tokens, topk], &indices), 6.0 / (width as f32).sqrt());
        Self { layout, q_nope, latent, rope, indices, scale, causal: true, int8: false }
    }

    /// The output and its log-sum-exp.
    pub fn run(&self, backend: &mut dyn Backend) -> (Tensor, Tensor) {
        let (layout, tables, strides) = (&self.layout, self.layout.tables(), self.layout.strides);
        let k_rope = self.rope.as_ref().map(|(_, keys)| layout.paged(&tables, keys));
        let main = layout.paged(&tables, &if self.int8 { self.packed(backend) } else { self.latent.clone() });
        let plain = MainKeys::Plain { latent: main.view(), rope: k_rope.as_ref().map(Restrided::view) };
        let mut out = strides.apply(&poisoned(self.q_nope.dtype(), self.q_nope.shape()));
        let mut lse = strides.apply(&poisoned(DType::F32, &self.q_nope.shape()[..3]));
        let done = backend.attend(&Attend {
            q_nope: strides.apply(&self.q_nope).view(),
            q_rope: self.rope.as_ref().map(|(q, _)| strides.apply(q)).as_ref().map(Restrided::view),
            cache: if self.int8 { MainKeys::Packed(main.view()) } else { plain },
            indices: strides.apply(&self.indices).view(),
            rows: tables.rows(),
            causal: self.causal,
            scale: self.scale,
            out: out.view_mut(),
            lse: Some(lse.view_mut()),
        });
        done.unwrap();
        (out.dense(), lse.dense())
    }

    fn packed(&self, backend: &mut dyn Backend) -> Tensor {
        let (dtype, keys, width) = (self.latent.dtype(), self.layout.keys(), self.latent.shape()[1]);
        let rope = self.rope.as_ref().map_or(poisoned(dtype, &[keys, 0]), |(_, keys)| keys.clone());
        let row = width + rope.shape()[1] * dtype.size() + width.div_ceil(128) * 4;
        let mut packed = poisoned(DType::I8, &[keys, row]);
        backend.pack_int8(packed.view_mut(), self.latent.view(), rope.view()).unwrap();
        packed
    }
}
