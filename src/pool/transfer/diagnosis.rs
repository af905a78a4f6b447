//! What probably stored a value of the wrong size, worked out from that size.

use super::{Form, Transfer};
use crate::config::CacheKind;
use crate::pool::{Part, family};

const REMEDY: &str = "Give each deployment a model name of its own";

impl Transfer<'_> {
    pub(super) fn likely_cause(&self, form: &Form, got: usize) -> String {
        // Only upstream's family leaves the DCP, the block size and the types out of its keys.
        if self.space.family() != family::UPSTREAM {
            let guess = other_layers(form, got).unwrap_or_else(|| "other widths or other layers".into());
            return format!(
                "probably a deployment with {guess} stored it under the same model name. {REMEDY}"
            );
        }
        let guesses = [self.other_dcp(form, got), self.other_block_size(form, got), other_layers(form, got)];
        let mut guess = Vec::from_iter(guesses.into_iter().flatten()).join(", or with ");
        if guess.is_empty() {
            guess = "another DCP, block size, cache type or set of layers".into();
        }
        format!(
            "probably a deployment with {guess} stored it under the same model name. {REMEDY}, or use portable keys"
        )
    }

    /// In upstream's layout a value has one page of the main cache, and an indexer page for each DCP rank.
    fn other_dcp(&self, form: &Form, got: usize) -> Option<String> {
        let bytes = |cache| {
            let planes = form.planes.iter().filter(|(plane, _)| plane.cache == cache);
            planes.map(|(_, span)| span.len()).sum::<usize>()
        };
        let own = self.topology.dcp();
        let dcp = whole_ratio(got.checked_sub(bytes(CacheKind::Main))?, bytes(CacheKind::Index) / own)?;
        dcp.is_power_of_two().then(|| format!("DCP = {dcp} instead of {own}"))
    }

    fn other_block_size(&self, form: &Form, got: usize) -> Option<String> {
        let own = self.topology.block_size();
        let size = whole_ratio(got, form.bytes / own)?;
        size.is_power_of_two().then(|| format!("block size {size} instead of {own}"))
    }
}

fn other_layers(form: &Form, got: usize) -> Option<String> {
    let Part::Stage(_) = form.part else { return None };
    let own = form.planes.chunk_by(|(a, _), (b, _)| a.layer == b.layer).count();
    let layers = whole_ratio(got.checked_mul(own)?, form.bytes)?;
    Some(format!("{layers} layers instead of {own} (an MTP layer, or another pipeline split)"))
}

/// How many times `unit` goes into `bytes`, if that is a whole number above zero.
fn whole_ratio(bytes: usize, unit: usize) -> Option<usize> {
    (bytes > 0 && bytes.is_multiple_of(unit)).then(|| bytes / unit)
}
