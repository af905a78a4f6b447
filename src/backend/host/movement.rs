//! Copies, gathers and scatters in host memory.

use crate::error::{Result, ensure};
use crate::memory::{DType, Device, View};

const HOST: Device = Device::Host;

pub fn copy(target: View<'_>, source: View<'_>) -> Result<()> {
    source.expect_on("source", HOST)?;
    HOST.output("target", target, source.dtype(), source.shape())?;
    target.copy_from(&source);
    Ok(())
}

pub fn copy_bytes(target: View<'_>, source: View<'_>) -> Result<()> {
    copy(
        target.dense_at(0, DType::I8, &[target.byte_len()])?,
        source.dense_at(0, DType::I8, &[source.byte_len()])?,
    )
}

pub fn gather_rows(target: View<'_>, source: View<'_>, index: View<'_>) -> Result<()> {
    check_index(index, target.dim(0), 0, source.dim(0))?;
    (0..target.dim(0)).try_for_each(|i| copy(row(target, i)?, row(source, index.int(i) as usize)?))
}

pub fn scatter_rows(target: View<'_>, source: View<'_>, index: View<'_>) -> Result<()> {
    check_index(index, source.dim(0), 0, target.dim(0))?;
    (0..source.dim(0)).try_for_each(|i| copy(row(target, index.int(i) as usize)?, row(source, i)?))
}

pub fn write_slots(pages: View<'_>, rows: View<'_>, slots: View<'_>) -> Result<()> {
    let block_size = pages.dim(1);
    check_index(slots, rows.dim(0), i32::MIN, pages.dim(0) * block_size)?;
    for i in 0..rows.dim(0) {
        if let Ok(slot) = usize::try_from(slots.int(i)) {
            copy(row(row(pages, slot / block_size)?.remove_axis(0)?, slot % block_size)?, row(rows, i)?)?;
        }
    }
    Ok(())
}

fn row(view: View<'_>, i: usize) -> Result<View<'_>> {
    view.narrow(0, i..i + 1)
}

/// Checks the whole list first, so that a bad entry leaves the target untouched.
fn check_index(index: View<'_>, len: usize, lowest: i32, end: usize) -> Result<()> {
    HOST.input("index", index, DType::I32, &[len])?;
    for i in 0..len {
        let value = index.int(i);
        ensure!(
            value >= lowest && i64::from(value) < end as i64,
            "index",
            "entry {i} is {value}, outside 0..{end}"
        );
    }
    Ok(())
}
