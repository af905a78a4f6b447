//! The two operators, in the vendor's layouts.

use ascend_sfa::Result;
use ascend_sfa::backend::{Attend, IndexKeys, MainKeys, Rows, Select};
use ascend_sfa::memory::DType;
use ascend_sfa::plan::MAX_TOPK;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::device::with_shared_backend;
use crate::error::require;
use crate::tensor::{Operand, optional_view};

pub(crate) const PAGES: &str = "pages,block_size,1,width";

struct RowOperands([Operand; 3]);

impl RowOperands {
    fn new([table, ends, lens]: [&Bound<'_, PyAny>; 3]) -> PyResult<Self> {
        Ok(Self([
            Operand::indices("block_table", table, "rows,columns")?,
            Operand::indices("cum_query_lens", ends, "rows")?,
            Operand::indices("seq_lens", lens, "rows")?,
        ]))
    }

    fn view(&self) -> Result<Rows<'_>> {
        let [table, ends, lens] = &self.0;
        Ok(Rows::new(table.view()?, ends.view()?, lens.view()?))
    }
}

/// Each query's `topk` best keys, as int32 `[T,1,topk]`: positions in its row, valid ones first, then -1.
///
/// `q` is `[T,Hi,Di]`, `weights` `[T,Hi]` and `key_cache` `[pages,block_size,1,Di]`, or a pair of int8 keys and
/// their float16 scales. Row `r` holds the queries up to `cum_query_lens[r]`, which are the last of its
/// `seq_lens[r]` positions, on the pages `block_table[r]`.
#[pyfunction]
#[pyo3(signature = (q, weights, key_cache, *, block_table, cum_query_lens, seq_lens, topk))]
pub(crate) fn lightning_indexer<'py>(
    q: &Bound<'py, PyAny>,
    weights: &Bound<'py, PyAny>,
    key_cache: &Bound<'py, PyAny>,
    block_table: &Bound<'py, PyAny>,
    cum_query_lens: &Bound<'py, PyAny>,
    seq_lens: &Bound<'py, PyAny>,
    topk: i64,
) -> PyResult<Bound<'py, PyAny>> {
    let py = q.py();
    require!((1..=MAX_TOPK as i64).contains(&topk), "topk", "must be from 1 to {MAX_TOPK}, got {topk}");
    let q = Operand::with_axes("q", q, "T,Hi,Di")?;
    let weights = Operand::with_axes("weights", weights, "T,Hi")?;
    let (keys, scales) = match key_cache.cast::<PyTuple>() {
        Ok(pair) if pair.len() == 2 => (pair.get_item(0)?, Some(pair.get_item(1)?)),
        _ => (key_cache.clone(), None),
    };
    let keys = Operand::with_axes("key_cache", &keys, PAGES)?;
    let scales = Operand::optional("key_cache", scales.as_ref(), PAGES)?;
    let rows = RowOperands::new([block_table, cum_query_lens, seq_lens])?;

    let result = q.empty(py, DType::I32, &[q.shape()[0], 1, topk as usize])?;
    let indices = Operand::with_axes("result", &result, "T,1,K")?;
    with_shared_backend(py, q.device(), |backend| {
        backend.select(&Select {
            q: q.view()?,
            weights: weights.view()?,
            cache: IndexKeys { keys: keys.view()?, scales: optional_view(&scales)? },
            rows: rows.view()?,
            visible: None,
            indices: indices.view()?,
            scores: None,
            planned_pairs: 0,
        })
    })?;
    Ok(result)
}

/// Attention of each query over the positions in `topk_indices [T,1,K]`, as `[T,H,Dc]`.
///
/// `q_nope` is `[T,H,Dc]`, `q_rope` `[T,H,Dr]`, and the caches `[pages,block_size,1,Dc]` and `[..,Dr]`. At rope
/// width 0 both rope tensors may be `None`. An int8 `latent_cache` holds packed rows, and `rope_cache` is `None`.
/// Rows are as in `lightning_indexer`. An index that is negative or not visible is dropped.
/// With `return_lse`, the float32 log-sum-exp `[T,H]` comes second.
#[pyfunction]
#[pyo3(signature = (
    q_nope, q_rope, latent_cache, rope_cache, topk_indices, *,
    block_table, cum_query_lens, seq_lens, scale, causal=true, return_lse=false
))]
#[allow(clippy::too_many_arguments)]
pub(crate) fn sparse_attention<'py>(
    q_nope: &Bound<'py, PyAny>,
    q_rope: Option<&Bound<'py, PyAny>>,
    latent_cache: &Bound<'py, PyAny>,
    rope_cache: Option<&Bound<'py, PyAny>>,
    topk_indices: &Bound<'py, PyAny>,
    block_table: &Bound<'py, PyAny>,
    cum_query_lens: &Bound<'py, PyAny>,
    seq_lens: &Bound<'py, PyAny>,
    scale: f32,
    causal: bool,
    return_lse: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let py = q_nope.py();
    let q_nope = Operand::with_axes("q_nope", q_nope, "T,H,Dc")?;
    let q_rope = Operand::optional("q_rope", q_rope, "T,H,Dr")?;
    if let Some(rope) = &q_rope {
        let expected = &q_nope.shape()[..2];
        let got = &rope.shape()[..2];
        require!(
            expected == got,
            "q_rope",
            "expected the tokens and heads of q_nope, {expected:?}, got {got:?}"
        );
    }
    let latent = Operand::with_axes("latent_cache", latent_cache, PAGES)?;
    let rope = Operand::optional("rope_cache", rope_cache, PAGES)?;
    let packed = latent.dtype() == DType::I8;
    require!(
        !packed || rope.is_none(),
        "latent_cache",
        "is int8, so it holds packed rows and rope_cache must be None"
    );
    let indices = Operand::indices("topk_indices", topk_indices, "T,1,K")?;
    let rows = RowOperands::new([block_table, cum_query_lens, seq_lens])?;

    let result = q_nope.empty(py, q_nope.dtype(), q_nope.shape())?;
    let result_lse = return_lse.then(|| q_nope.empty(py, DType::F32, &q_nope.shape()[..2])).transpose()?;
    // The backend takes heads in groups; here they are one group.
    let grouped = |operand: Operand| operand.insert_axis(1);
    let q_nope = grouped(q_nope);
    let q_rope = q_rope.map(grouped);
    let out = grouped(Operand::new("result", &result)?);
    let lse = result_lse.as_ref().map(|lse| Operand::new("result", lse)).transpose()?.map(grouped);
    with_shared_backend(py, q_nope.device(), |backend| {
        let cache = match packed {
            true => MainKeys::Packed(latent.view()?),
            false => MainKeys::Plain { latent: latent.view()?, rope: optional_view(&rope)? },
        };
        backend.attend(&Attend {
            q_nope: q_nope.view()?,
            q_rope: optional_view(&q_rope)?,
            cache,
            indices: indices.view()?,
            rows: rows.view()?,
            causal,
            scale,
            out: out.view()?,
            lse: optional_view(&lse)?,
        })
    })?;
    match result_lse {
        Some(lse) => Ok(PyTuple::new(py, [result, lse])?.into_any()),
        None => Ok(result),
    }
}
