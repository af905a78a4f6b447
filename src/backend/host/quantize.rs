//! Symmetric int8 quantisation, in the vendor's cache layouts.

use super::scratch::{Scratch, grow};
use crate::config::{PackedRow, QUANT_GROUP};
use crate::error::{Result, ensure};
use crate::memory::{DType, Device, View};

/// Replaces `values` by whole numbers in -127..=127, and returns their scale. A NaN or infinity makes it NaN.
pub(crate) fn quantize_row(values: &mut [f32]) -> f32 {
    if values.iter().any(|value| !value.is_finite()) {
        values.fill(0.0);
        return f32::NAN;
    }
    let scale = values.iter().fold(0.0f32, |peak, value| peak.max(value.abs())) / 127.0;
    for value in values {
        *value = if scale > 0.0 { (*value / scale).round_ties_even().clamp(-127.0, 127.0) } else { 0.0 };
    }
    scale
}

/// Dequantises a packed row into `latent` and `rope`.
pub(crate) fn unpack_row(row: &[u8], dtype: DType, latent: &mut [f32], rope: &mut [f32]) {
    let parts = PackedRow::new(latent.len(), rope.len(), dtype);
    DType::I8.decode(&row[parts.latent], latent);
    dtype.decode(&row[parts.rope], rope);
    for (group, &scale) in latent.chunks_mut(QUANT_GROUP).zip(row[parts.scales].as_chunks().0) {
        group.iter_mut().for_each(|value| *value *= f32::from_ne_bytes(scale));
    }
}

pub(super) fn pack_rows(
    scratch: &mut Scratch,
    packed: View<'_>,
    latent: View<'_>,
    rope: View<'_>,
) -> Result<()> {
    let (tokens, width, dtype) = check_source("latent", latent)?;
    Device::Host.input("rope", rope, dtype, &[tokens, rope.dim(1)])?;
    let parts = PackedRow::new(width, rope.dim(1), dtype);
    let row = grow(&mut scratch.packed, parts.scales.end)?;
    Device::Host.output("packed", packed, DType::I8, &[tokens, row.len()])?;
    let values = grow(&mut scratch.floats, width)?;
    let bytes = &mut scratch.bytes;
    for token in 0..tokens {
        latent.load_floats(&[token], values, bytes);
        for (group, scale) in values.chunks_mut(QUANT_GROUP).zip(row[parts.scales.clone()].as_chunks_mut().0)
        {
            *scale = quantize_row(group).to_ne_bytes();
        }
        DType::I8.encode(values, &mut row[parts.latent.clone()]);
        rope.load_row(&[token], &mut row[parts.rope.clone()]);
        packed.store_row(&[token], row);
    }
    Ok(())
}

pub(super) fn quantize_keys(
    scratch: &mut Scratch,
    keys: View<'_>,
    scales: View<'_>,
    source: View<'_>,
) -> Result<()> {
    let (tokens, width, _) = check_source("source", source)?;
    Device::Host.output("keys", keys, DType::I8, &[tokens, width])?;
    Device::Host.output("scales", scales, DType::F16, &[tokens, 1])?;
    let values = grow(&mut scratch.floats, width)?;
    let bytes = &mut scratch.bytes;
    for token in 0..tokens {
        source.load_floats(&[token], values, bytes);
        scales.store_floats(&[token], &[quantize_row(values)], bytes);
        keys.store_floats(&[token], values, bytes);
    }
    Ok(())
}

fn check_source(name: &str, rows: View<'_>) -> Result<(usize, usize, DType)> {
    ensure!(rows.dtype().is_float(), name, "expected dtype bf16, f16 or f32, got {}", rows.dtype());
    Device::Host.input(name, rows, rows.dtype(), &[rows.dim(0), rows.dim(1)])?;
    Ok((rows.dim(0), rows.dim(1), rows.dtype()))
}
