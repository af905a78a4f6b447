//! Checks of the vendor's operators over paged keys: the indexers and attention, at a real model's widths.

use super::compare::Match;
use super::trial::{Operands, Setup, Trial};
use super::{Check, Work};
use crate::backend::{Attend, IndexKeys, MainKeys, Rows, Select, Visible};
use crate::error::Result;
use crate::memory::DType::{self, Bf16, F16, F32, I8, I32};
use crate::memory::{Tensor, View};

const TOPK: usize = 2048;
const BLOCK: usize = 128;

/// Each request's queries and keys.
type Requests = &'static [(usize, usize)];
/// One request has more keys than the top-k.
const LONG: Requests = &[(1, 2400), (5, 150), (2, 3)];
const SHORT: Requests = &[(1, 140), (5, 30), (2, 3)];
const GAPS: Requests = &[(0, 0), (2, 150), (0, 40), (1, 0), (3, 2), (0, 0)];

#[derive(Clone, Copy)]
struct Case {
    requests: Requests,
    dtype: DType,
    heads: usize,
    int8: bool,
    /// Whether it is a shard's work: with scores or the log-sum-exp, and without the causal rule.
    sharded: bool,
    rope_dim: usize,
    /// Whether the indexer's queries come as int8.
    quantised: bool,
    /// The columns of the index rows that attention is given.
    columns: usize,
}

const INDEXER: Case = Case {
    requests: LONG,
    dtype: Bf16,
    heads: 64,
    int8: false,
    sharded: false,
    rope_dim: 64,
    quantised: false,
    columns: TOPK,
};
const INT8_INDEXER: Case = Case { int8: true, ..INDEXER };
const ATTENTION: Case = Case { heads: 8, ..INDEXER };
const INT8_ATTENTION: Case = Case { int8: true, ..ATTENTION };

pub(super) fn checks() -> Vec<Check> {
    let check = |name, tests, setup: Setup| Check::new(name, tests, Work::Operation(setup));
    let (numerics, gaps) = (&["numerics"], &["numerics", "empty rows"]);
    vec![
        check("select", numerics, |o| select(o, INDEXER)).essential(),
        check("select, f16, 32 heads", numerics, |o| select(o, Case { dtype: F16, heads: 32, ..INDEXER })),
        check("select, empty rows", gaps, |o| select(o, Case { requests: GAPS, ..INDEXER })),
        check("select, with scores", numerics, |o| select(o, Case { sharded: true, ..INDEXER })),
        check("select, int8", numerics, |o| select(o, INT8_INDEXER)),
        check("select, int8, empty rows", gaps, |o| select(o, Case { requests: GAPS, ..INT8_INDEXER })),
        check("select, int8 queries, 32 heads", numerics, |o| {
            select(o, Case { heads: 32, quantised: true, ..INT8_INDEXER })
        }),
        check("select, int8, with scores", &["f32 scores"], |o| {
            select(o, Case { sharded: true, ..INT8_INDEXER })
        }),
        check("attend", numerics, |o| attend(o, ATTENTION)).essential(),
        check("attend, f16, 96 heads", numerics, |o| {
            attend(o, Case { requests: SHORT, dtype: F16, heads: 96, ..ATTENTION })
        }),
        check("attend, rope width 0", numerics, |o| {
            attend(o, Case { requests: SHORT, rope_dim: 0, ..ATTENTION })
        }),
        check("attend, empty rows", gaps, |o| attend(o, Case { requests: GAPS, ..ATTENTION })),
        check("attend, with log-sum-exp", gaps, |o| {
            attend(o, Case { requests: GAPS, sharded: true, ..ATTENTION })
        }),
        check("attend, narrow index rows", gaps, |o| {
            attend(o, Case { sharded: true, columns: 384, ..ATTENTION })
        }),
        check("attend, int8", numerics, |o| attend(o, INT8_ATTENTION)),
        check("attend, int8, rope width 0", numerics, |o| {
            attend(o, Case { requests: SHORT, rope_dim: 0, ..INT8_ATTENTION })
        }),
        check("attend, int8, with log-sum-exp", gaps, |o| {
            attend(o, Case { requests: GAPS, sharded: true, ..INT8_ATTENTION })
        }),
    ]
}

/// Requests whose pages are in reverse order, and then one padding token.
struct Paged<'a> {
    rows: Rows<'a>,
    pages: usize,
    /// For each token, its request and the keys that the causal rule lets it see.
    tokens: Vec<(usize, usize)>,
}

fn paged<'a>(operands: &mut Operands<'a>, requests: Requests) -> Result<Paged<'a>> {
    let needed: Vec<_> = requests.iter().map(|(_, keys)| keys.div_ceil(BLOCK)).collect();
    let pages = needed.iter().sum();
    let columns = needed.iter().copied().max().unwrap_or(1);
    let mut free = (0..pages as i32).rev();
    let mut tokens = Vec::new();
    let mut table = Vec::new();
    let mut ends = Vec::new();
    let mut lens = Vec::new();
    for (request, &(queries, keys)) in requests.iter().enumerate() {
        table.extend(free.by_ref().take(needed[request]));
        table.resize((request + 1) * columns, 0);
        tokens.extend((0..queries).rev().map(|later| (request, keys.saturating_sub(later))));
        ends.push(tokens.len() as i32);
        lens.push(keys as i32);
    }
    tokens.push((0, 0));
    let rows = Rows::new(
        operands.integers(&[requests.len(), columns], &table)?,
        operands.integers(&[requests.len()], &ends)?,
        operands.integers(&[requests.len()], &lens)?,
    );
    Ok(Paged { rows, pages, tokens })
}

fn select<'a>(operands: &mut Operands<'a>, case: Case) -> Result<Trial<'a>> {
    let Paged { rows, pages, tokens } = paged(operands, case.requests)?;
    let (count, Case { dtype, heads, .. }) = (tokens.len(), case);
    let queries = operands.quantisable(count * heads * 128, 1.0 / 128.0);
    let cache = match case.int8 {
        false => IndexKeys { keys: operands.random(dtype, &[pages, BLOCK, 128], 1.0)?, scales: None },
        true => {
            let scales: Vec<_> =
                operands.noise(pages * BLOCK, 0.002).iter().map(|noise| 0.01 + noise).collect();
            let scales = Some(operands.floats(F16, &[pages, BLOCK, 1], &scales)?);
            IndexKeys { keys: operands.random(I8, &[pages, BLOCK, 128], 127.0)?, scales }
        }
    };
    // Positive, so that a score is never a small difference of large terms.
    let weights: Vec<_> = operands.noise(count * heads, 1.0).iter().map(|noise| noise.abs()).collect();
    let (own_rows, counts): (Vec<_>, Vec<_>) =
        tokens.iter().map(|&(row, seen)| (row as i32, seen as i32)).unzip();
    let visible = Visible {
        counts: operands.integers(&[count], &counts)?,
        rows: operands.integers(&[count], &own_rows)?,
    };
    let (q, q_scales) = match case.quantised {
        false => (operands.floats(dtype, &[count, heads, 128], &queries)?, None),
        true => {
            let scales: Vec<_> =
                operands.noise(count * heads, 0.002).iter().map(|noise| 0.01 + noise).collect();
            let scales = operands.floats(F16, &[count, heads], &scales)?;
            (operands.random(I8, &[count, heads, 128], 127.0)?, Some(scales))
        }
    };
    let op = Select {
        q,
        weights: operands.floats(dtype, &[count, heads], &weights)?,
        cache,
        rows,
        visible: case.sharded.then_some(visible),
        indices: operands.blank(I32, &[count, TOPK])?,
        scores: case.sharded.then_some(operands.blank(F32, &[count, TOPK])?),
        planned_pairs: 0,
    };
    // The int8 indexer's scores must be finer than bf16, whose steps are 4e-3 to 8e-3 of a value.
    let scores = op.scores.map(|scores| (scores, Match::Scores(if case.int8 { 1e-3 } else { 1e-2 })));
    Trial::of(
        [(op.indices, Match::Positions(0.005))].into_iter().chain(scores),
        move |backend| match q_scales {
            Some(q_scales) => backend.select_quantized(&op, q_scales),
            None => backend.select(&op),
        },
    )
}

fn packed_cache<'a>(operands: &mut Operands<'a>, pages: usize, case: Case) -> Result<View<'a>> {
    let slots = pages * BLOCK;
    let rope_bytes = case.rope_dim * case.dtype.size();
    let cache = operands.random(I8, &[pages, BLOCK, 512 + rope_bytes + 16], 127.0)?;
    let scales: Vec<_> = operands.noise(slots * 4, 0.004).iter().map(|noise| 0.008 + noise).collect();
    operands.set_columns(cache, 512 + rope_bytes, &Tensor::from_slice(&[slots, 4], &scales)?);
    if case.rope_dim > 0 {
        let rope = operands.noise(slots * case.rope_dim, 1.0);
        operands.set_columns(cache, 512, &Tensor::from_f32(case.dtype, &[slots, case.rope_dim], &rope)?);
    }
    Ok(cache)
}

fn attend<'a>(operands: &mut Operands<'a>, case: Case) -> Result<Trial<'a>> {
    let Paged { rows, pages, tokens } = paged(operands, case.requests)?;
    let (count, Case { dtype, rope_dim, .. }) = (tokens.len(), case);
    let mut indices = vec![-1; count * TOPK];
    // Visible positions in a scattered order. The second token selects nothing, as a shard may.
    for (token, (row, &(_, seen))) in indices.chunks_mut(TOPK).zip(&tokens).enumerate() {
        let selected = if token == 1 { 0 } else { seen };
        row.iter_mut().zip(0..selected).for_each(|(entry, at)| *entry = (at * 7919 % seen) as i32);
    }
    let mut rope = |leading: &[usize]| {
        (rope_dim > 0).then(|| operands.random(dtype, &[leading, &[rope_dim]].concat(), 1.0)).transpose()
    };
    let (groups, heads) = if case.sharded { (2, case.heads / 2) } else { (1, case.heads) };
    let q_rope = rope(&[count, groups, heads])?;
    let rope = rope(&[pages, BLOCK])?;
    let cache = match case.int8 {
        false => MainKeys::Plain { latent: operands.random(dtype, &[pages, BLOCK, 512], 1.0)?, rope },
        true => MainKeys::Packed(packed_cache(operands, pages, case)?),
    };
    let op = Attend {
        q_nope: operands.random(dtype, &[count, groups, heads, 512], 1.0)?,
        q_rope,
        cache,
        indices: operands.integers(&[count, TOPK], &indices)?.narrow(1, 0..case.columns)?,
        rows,
        causal: !case.sharded,
        // Logits of about 1, so that every key matters.
        scale: 0.125,
        out: operands.blank(dtype, &[count, groups, heads, 512])?,
        lse: case.sharded.then_some(operands.blank(F32, &[count, groups, heads])?),
    };
    let lse = op.lse.map(|lse| (lse, Match::Close(5e-3)));
    Trial::of([(op.out, Match::Close(2e-2))].into_iter().chain(lse), move |backend| backend.attend(&op))
}

/// Attention whose results need packing, which is the only way to that part of the glue.
pub(super) fn pack_partials<'a>(operands: &mut Operands<'a>) -> Result<Trial<'a>> {
    attend(operands, Case { requests: GAPS, heads: 66, sharded: true, ..ATTENTION })
}
