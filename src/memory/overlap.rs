//! Whether tensors share memory.

use super::View;
use crate::error::{Result, ensure};

impl View<'_> {
    /// The byte stride and the size of each axis that has more than one element.
    fn long_axes(&self) -> impl Iterator<Item = (usize, usize)> + Clone {
        let size = self.dtype().size();
        let axes = self.strides().iter().zip(self.shape()).filter(|&(_, &len)| len > 1);
        axes.map(move |(&stride, &len)| (stride * size, len))
    }

    /// The bytes that it spans along the axes whose byte stride `counts`.
    fn reach(&self, counts: impl Fn(usize) -> bool) -> usize {
        let counted = self.long_axes().filter(|&(stride, _)| counts(stride));
        counted.map(|(stride, len)| stride * (len - 1)).sum::<usize>() + self.dtype().size()
    }

    /// Checks that no two elements of the output `name` share memory.
    pub(crate) fn expect_distinct_elements(&self, name: &str) -> Result<()> {
        let repeats = |stride| self.long_axes().filter(|axis| axis.0 == stride).count() > 1;
        let too_short = |stride| stride < self.reach(|inner| inner < stride);
        let overlaps =
            self.extent() > 0 && self.long_axes().any(|(stride, _)| repeats(stride) || too_short(stride));
        ensure!(!overlaps, name, "has elements that share memory");
        Ok(())
    }

    /// Whether two tensors lie in different ranges, or in different columns of one buffer, as the planes of a
    /// cache often do.
    pub(crate) fn is_apart_from(&self, other: &View<'_>) -> bool {
        let (low, high) = if self.address() <= other.address() { (*self, *other) } else { (*other, *self) };
        let gap = high.address().addr() - low.address().addr();
        let in_other_columns = |period: usize| {
            let width = |view: &View<'_>| view.reach(|stride| !stride.is_multiple_of(period));
            period > 0 && width(&low) <= gap % period && width(&high) <= period - gap % period
        };
        low.extent() <= gap
            || high.extent() == 0
            || low.device() != high.device()
            || low.long_axes().chain(high.long_axes()).any(|(stride, _)| in_other_columns(stride))
    }
}

/// Checks that each named output shares no memory with itself, another output or an input.
#[doc(hidden)]
pub fn check_outputs<'a>(
    outputs: impl Iterator<Item = (&'a str, View<'a>)> + Clone,
    inputs: impl Iterator<Item = (&'a str, View<'a>)> + Clone,
) -> Result<()> {
    for (earlier, (name, output)) in outputs.clone().enumerate() {
        output.expect_distinct_elements(name)?;
        for (other, view) in inputs.clone().chain(outputs.clone().take(earlier)) {
            ensure!(output.is_apart_from(&view), name, "overlaps {other}");
        }
    }
    Ok(())
}
