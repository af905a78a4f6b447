//! What every part of a schedule is built with: the step, the list buffer and the workspace.

use std::ops::Range;

use super::Records;
use crate::error::Result;
use crate::plan::LayerConfig;
use crate::plan::step::Step;
use crate::plan::words::{Span, Words, count_from};
use crate::topology::{Coordinates, Topology};

/// Equal records, one after another in the workspace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Region {
    pub offset: usize,
    pub rows: usize,
    pub record: usize,
}

impl Region {
    pub fn bytes(self) -> usize {
        self.rows.saturating_mul(self.record)
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        Self {
            offset: self.offset.saturating_add(rows.start.saturating_mul(self.record)),
            rows: rows.len(),
            ..self
        }
    }
}

/// Some rows of a tensor. A range needs no gather.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Pick {
    Range(Range<usize>),
    List(Span),
}

impl Pick {
    pub fn len(&self) -> usize {
        match self {
            Self::Range(range) => range.len(),
            Self::List(span) => span.len,
        }
    }
}

/// The one range that `ranges` make if each starts where the last ended.
pub(super) fn coalesce(ranges: impl Iterator<Item = Range<usize>>) -> Option<Range<usize>> {
    let mut ranges = ranges.filter(|range| !range.is_empty());
    let first = ranges.next().unwrap_or(0..0);
    ranges.try_fold(first, |joined, next| (joined.end == next.start).then_some(joined.start..next.end))
}

pub(super) struct Builder<'a> {
    pub step: &'a Step,
    pub config: &'a LayerConfig,
    pub records: &'a Records,
    pub topology: Topology,
    /// The rank within its pipeline stage.
    pub rank: usize,
    pub place: Coordinates,
    pub words: &'a mut Words,
    pub shares: &'a mut Vec<Range<usize>>,
    pub workspace_bytes: usize,
}

impl<'a> Builder<'a> {
    const REGION_ALIGNMENT: usize = 64;

    pub fn new(
        step: &'a Step,
        config: &'a LayerConfig,
        records: &'a Records,
        rank: usize,
        words: &'a mut Words,
        shares: &'a mut Vec<Range<usize>>,
    ) -> Result<Self> {
        let topology = config.topology;
        let (place, rank) = (topology.coordinates(rank)?, rank % topology.stage_size());
        Ok(Self { step, config, records, topology, rank, place, words, shares, workspace_bytes: 0 })
    }

    /// Sets part of the workspace aside. An absurd size saturates, and fails when the workspace is allocated.
    pub fn region(&mut self, rows: usize, record: usize) -> Region {
        let region = Region { offset: self.workspace_bytes, rows, record };
        let end = region.offset.saturating_add(region.bytes());
        self.workspace_bytes = end.checked_next_multiple_of(Self::REGION_ALIGNMENT).unwrap_or(end);
        region
    }

    /// The numbers in `ranges`, in order.
    pub fn list(&mut self, ranges: impl Iterator<Item = Range<usize>> + Clone) -> Result<Span> {
        self.words.list(ranges.clone().map(|range| range.len()).sum(), |mut rest| {
            for range in ranges {
                count_from(rest.split_off_mut(..range.len()).expect("the lengths were summed"), range.start);
            }
        })
    }

    pub fn pick(&mut self, ranges: impl Iterator<Item = Range<usize>> + Clone) -> Result<Pick> {
        coalesce(ranges.clone())
            .map_or_else(|| self.list(ranges).map(Pick::List), |range| Ok(Pick::Range(range)))
    }
}
