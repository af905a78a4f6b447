//! Refuses outputs that cannot be written safely.

use pyo3::prelude::*;

use super::Operand;
use crate::error::{guarded, require};

pub(crate) fn check_writable<'a>(outputs: impl IntoIterator<Item = &'a Operand>) -> PyResult<()> {
    for output in outputs {
        require!(output.layout.writable, output.name, "is read-only, or requires grad");
    }
    Ok(())
}

/// Checks that each output is writable, and shares no memory with itself, another output or an input. A layer's
/// stages check the latter themselves.
pub(crate) fn check_outputs<'a>(
    outputs: impl IntoIterator<Item = &'a Operand>,
    inputs: impl IntoIterator<Item = &'a Operand>,
) -> PyResult<()> {
    let outputs: Vec<_> = outputs.into_iter().collect();
    check_writable(outputs.iter().copied())?;
    guarded(|| {
        let named = |operand: &'a Operand| Ok((operand.name, operand.view()?));
        let outputs = outputs.into_iter().map(named).collect::<ascend_sfa::Result<Vec<_>>>()?;
        let inputs = inputs.into_iter().map(named).collect::<ascend_sfa::Result<Vec<_>>>()?;
        ascend_sfa::memory::check_outputs(outputs.into_iter(), inputs.into_iter())
    })
}
