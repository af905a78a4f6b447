//! Checks of copies, cache writes and quantisation.

use std::ops::Range;

use super::compare::Match;
use super::trial::{Operands, Setup, Trial};
use super::{Check, Work};
use crate::error::Result;
use crate::memory::DType::{self, Bf16, F16, F32, I8};
use crate::memory::View;

const ROWS: usize = 5;
/// A scale may be off in its last place.
const F32_SCALE: Match = Match::Close(1e-6);

pub(super) fn checks() -> Vec<Check> {
    let check = |name, tests, setup: Setup| Check::new(name, tests, Work::Operation(setup));
    let views = &["built-in signatures", "offset views"];
    let slots = &["built-in signatures", "negative slots"];
    vec![
        check("copy", &[], |operands| copy(operands, 0..64)).essential(),
        check("copy, strided", views, |operands| copy(operands, 3..50)).essential(),
        check("gather rows", views, gather).essential(),
        check("scatter rows", views, scatter).essential(),
        check("write slots", slots, |operands| write(operands, MAIN)).essential(),
        check("write slots, from records", slots, |operands| {
            write(operands, Write { records: true, ..MAIN })
        })
        .essential(),
        check("write slots, mostly skipped", slots, |operands| {
            write(operands, Write { pages: 1, rows: 300, records: true, ..MAIN })
        })
        .essential(),
        check("write slots, padded pages", slots, |operands| write(operands, Write { page_gap: 2, ..MAIN })),
        check("write slots, int8 keys", slots, |operands| {
            write(operands, Write { planes: [(I8, 128), (F16, 1)], records: true, ..MAIN })
        }),
        check("pack int8 rows", &["built-in signatures", "zero rows"], pack),
        check("quantise index keys", &["built-in signatures", "zero rows"], quantise),
    ]
}

fn copy<'a>(operands: &mut Operands<'a>, columns: Range<usize>) -> Result<Trial<'a>> {
    let source = operands.random(Bf16, &[ROWS, 64], 1.0)?.narrow(1, 0..columns.len())?;
    let target = operands.blank(Bf16, &[ROWS, 64])?.narrow(1, columns)?;
    Trial::of([(target, Match::Exact)], move |backend| backend.copy(target, source))
}

fn gather<'a>(operands: &mut Operands<'a>) -> Result<Trial<'a>> {
    let source = operands.random(Bf16, &[9, 600], 1.0)?.narrow(1, 1..577)?;
    let target = operands.blank(Bf16, &[ROWS, 580])?.narrow(1, 3..579)?;
    let index = operands.integers(&[ROWS + 1], &[0, 8, 0, 3, 3, 7])?.narrow(0, 1..ROWS + 1)?;
    Trial::of([(target, Match::Exact)], move |backend| backend.gather_rows(target, source, index))
}

fn scatter<'a>(operands: &mut Operands<'a>) -> Result<Trial<'a>> {
    let source = operands.random(F32, &[ROWS, 40], 1.0)?.narrow(1, 1..34)?;
    let target = operands.blank(F32, &[9, 40])?.narrow(1, 2..35)?;
    let index = operands.integers(&[ROWS], &[8, 0, 3, 4, 7])?;
    Trial::of([(target, Match::Exact)], move |backend| backend.scatter_rows(target, source, index))
}

/// A write of two planes.
#[derive(Clone, Copy)]
struct Write {
    /// Each one's type and width.
    planes: [(DType, usize); 2],
    pages: usize,
    /// Unused slots after each page.
    page_gap: usize,
    rows: usize,
    /// Whether the rows are fields of wider records, as after an exchange between ranks.
    records: bool,
}

const MAIN: Write =
    Write { planes: [(Bf16, 512), (Bf16, 64)], pages: 3, page_gap: 0, rows: ROWS, records: false };

fn write<'a>(operands: &mut Operands<'a>, case: Write) -> Result<Trial<'a>> {
    const BLOCK: usize = 16;
    let start = if case.records { 32 } else { 0 };
    let plane = |(dtype, width)| {
        let pages = operands.blank(dtype, &[case.pages, BLOCK + case.page_gap, width])?;
        let records = operands.random(dtype, &[case.rows, start + width], 100.0)?;
        Ok((pages.narrow(1, 0..BLOCK)?, records.narrow(1, start..start + width)?))
    };
    let planes = case.planes.into_iter().map(plane).collect::<Result<Vec<_>>>()?;
    let last_slot = (case.pages * BLOCK - 1) as i32;
    let mut slots = vec![-1; case.rows];
    slots[0] = last_slot;
    slots[2] = 1;
    slots[case.rows - 2] = last_slot / 2;
    let slots = operands.integers(&[case.rows], &slots)?;
    let outputs: Vec<_> = planes.iter().map(|&(pages, _)| (pages, Match::Exact)).collect();
    Trial::of(outputs, move |backend| backend.write_slots(&planes, slots))
}

/// Rows that quantise without rounding, of which the first is all zero.
fn unquantised<'a>(operands: &mut Operands<'a>, width: usize) -> Result<View<'a>> {
    let mut values = operands.quantisable(ROWS * width, 1.0 / 32.0);
    values[..width].fill(0.0);
    operands.floats(Bf16, &[ROWS, width], &values)
}

fn pack<'a>(operands: &mut Operands<'a>) -> Result<Trial<'a>> {
    let latent = unquantised(operands, 512)?;
    let rope = operands.random(Bf16, &[ROWS, 64], 1.0)?;
    let packed = operands.blank(I8, &[ROWS, 656])?;
    let scales = packed.strided_at(640, F32, &[ROWS, 4], &[656 / 4, 1])?;
    let outputs = [(packed.narrow(1, 0..640)?, Match::Exact), (scales, F32_SCALE)];
    Trial::of(outputs, move |backend| backend.pack_int8(packed, latent, rope))
}

fn quantise<'a>(operands: &mut Operands<'a>) -> Result<Trial<'a>> {
    let source = unquantised(operands, 128)?;
    let keys = operands.blank(I8, &[ROWS, 128])?;
    let scales = operands.blank(F16, &[ROWS, 1])?;
    let outputs = [(keys, Match::Exact), (scales, Match::Exact)];
    Trial::of(outputs, move |backend| backend.quantize_keys(keys, scales, source))
}
