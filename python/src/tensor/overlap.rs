//! Refuses outputs that cannot be written safely.

use pyo3::prelude::*;

use super::{Layout, Operand};
use crate::error::require;

/// Checks that each output is writable, and shares no memory with itself, another output or an input.
pub(crate) fn check_outputs<'a>(
    outputs: impl IntoIterator<Item = &'a Operand>,
    inputs: impl IntoIterator<Item = &'a Operand>,
) -> PyResult<()> {
    let mut others: Vec<_> = inputs.into_iter().collect();
    for output in outputs {
        require!(output.layout.writable, output.name, "is read-only, or requires grad");
        require!(!overlaps_itself(&output.layout), output.name, "has elements that share memory");
        for other in &others {
            require!(are_apart(&output.layout, &other.layout), output.name, "overlaps {}", other.name);
        }
        others.push(output);
    }
    Ok(())
}

fn overlaps_itself(layout: &Layout) -> bool {
    let repeats = |stride| layout.axes().filter(|axis| axis.0 == stride).count() > 1;
    let too_short = |stride| stride < layout.reach(|inner| inner < stride);
    layout.extent() > 0 && layout.axes().any(|(stride, _)| repeats(stride) || too_short(stride))
}

/// Whether two tensors lie in different ranges, or in different columns of one buffer, as the planes of a
/// cache often do.
fn are_apart(a: &Layout, b: &Layout) -> bool {
    let (low, high) = if a.address <= b.address { (a, b) } else { (b, a) };
    let gap = high.address - low.address;
    let in_other_columns = |period: usize| {
        let width = |layout: &Layout| layout.reach(|stride| !stride.is_multiple_of(period));
        period > 0 && width(low) <= gap % period && width(high) <= period - gap % period
    };
    a.device != b.device
        || high.extent() == 0
        || low.extent() <= gap
        || a.axes().chain(b.axes()).any(|(stride, _)| in_other_columns(stride))
}
