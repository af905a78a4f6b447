//! Checks of the built-in operators behind pooled index keys.

use super::compare::Match;
use super::trial::{Operands, Setup, Trial};
use super::{Check, Work};
use crate::backend::ExpandPools;
use crate::error::Result;
use crate::memory::DType::{Bf16, I32};

/// GLM-5.3-Flash's sizes.
const POOL: usize = 4;
const SELECTED: usize = 512;

pub(super) fn checks() -> Vec<Check> {
    let check = |name, setup: Setup| Check::new(name, &["numerics"], Work::Operation(setup));
    vec![
        check("pool index keys", pool_keys),
        check("expand pools", |operands| expand(operands, &[2048, 2051, 40_000_002])),
        check("expand pools, short requests", |operands| expand(operands, &[0, 1, 6, 2047, 9001])),
    ]
}

fn pool_keys<'a>(operands: &mut Operands<'a>) -> Result<Trial<'a>> {
    let tokens = operands.random(Bf16, &[37, POOL, 256], 3.0)?;
    let keys = operands.blank(Bf16, &[37, 128])?;
    Trial::of([(keys, Match::Close(1e-2))], move |backend| backend.pool_keys(keys, tokens))
}

/// For queries that see so many tokens each, and select the latest pools.
fn expand<'a>(operands: &mut Operands<'a>, seen: &[i32]) -> Result<Trial<'a>> {
    let size = POOL as i32;
    let topk = size * SELECTED as i32;
    let latest = |&seen: &i32| (1..=SELECTED as i32).map(move |back| (seen / size - back).max(-1));
    let pools: Vec<_> = seen.iter().flat_map(latest).collect();
    let tail_starts: Vec<_> = seen.iter().map(|seen| seen - seen % size).collect();
    let lengths: Vec<_> = seen.iter().map(|seen| (seen - seen % size).min(topk) + seen % size).collect();
    let op = ExpandPools {
        pools: operands.integers(&[seen.len(), SELECTED], &pools)?,
        size: POOL,
        tail_starts: operands.integers(&[seen.len()], &tail_starts)?,
        lengths: operands.integers(&[seen.len()], &lengths)?,
        all_full: seen.iter().all(|&seen| seen >= topk),
        indices: operands.blank(I32, &[seen.len(), (SELECTED + 1) * POOL - 1])?,
    };
    Trial::of([(op.indices, Match::Exact)], move |backend| backend.expand_pools(&op))
}
