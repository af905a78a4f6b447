//! From the uses of virtual buffers to their sizes, lifetimes and offsets in the workspace.
//!
//! Buffers whose lifetimes do not meet share memory. Each takes the lowest gap among those placed before it, so it
//! ends no later than they do, plus its own size. Placing them by [`Tenure`] therefore keeps the workspace within
//! the histories, plus the early queries, plus the largest pass, which is the sum that the strategy budgets.

use std::ops::Range;

use strum::VariantArray;

use super::program::{Program, Segment, Tenure};

pub(super) const ALIGNMENT: usize = 64;

/// Sets each buffer's size and lifetime from the operations that use it.
pub(super) fn measure(program: &mut Program) {
    let mut buffers = std::mem::take(&mut program.buffers);
    let ops = Segment::VARIANTS.iter().flat_map(|&segment| program.ops(segment));
    for (time, op) in ops.enumerate() {
        program.each_tensor(op, |_, tensor| {
            let buffer = &mut buffers[tensor.buf.0];
            if tensor.span().is_empty() {
                return;
            }
            buffer.bytes = buffer.bytes.max(tensor.span().end);
            buffer.lifetime = match buffer.tenure {
                Tenure::Layer => 0..usize::MAX,
                _ if buffer.lifetime.is_empty() => time..time + 1,
                _ => buffer.lifetime.start..time + 1,
            };
        });
    }
    program.buffers = buffers;
}

/// Sets each buffer's offset, and the size of the workspace. `placed` is scratch space.
pub(super) fn place(program: &mut Program, placed: &mut Vec<usize>) {
    let buffers = &mut program.buffers;
    placed.clear();
    program.workspace_bytes = 0;
    for &tenure in Tenure::VARIANTS {
        for next in 0..buffers.len() {
            let buffer = &buffers[next];
            if buffer.tenure != tenure || buffer.bytes == 0 {
                continue;
            }
            let mut offset = 0usize;
            // `placed` is in the order of offsets.
            for other in placed.iter().map(|&other| &buffers[other]) {
                if offset.saturating_add(buffer.bytes) <= other.offset {
                    break;
                }
                if meet(&buffer.lifetime, &other.lifetime) {
                    offset = offset.max(aligned(other.offset.saturating_add(other.bytes)));
                }
            }
            program.workspace_bytes = program.workspace_bytes.max(offset.saturating_add(buffer.bytes));
            buffers[next].offset = offset;
            placed.insert(placed.partition_point(|&other| buffers[other].offset <= offset), next);
        }
    }
}

pub(super) fn meet(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// The room that buffers of these sizes take together. An absurd size saturates, and then fits no bound.
pub(super) fn total(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().map(aligned).fold(0, usize::saturating_add)
}

fn aligned(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}
