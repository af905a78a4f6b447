//! One rank's work in a step, as a program: a list of operations over virtual buffers.
//!
//! ```text
//! step --strategy--> decisions --lower--> operations --memory--> offsets
//! ```
//!
//! The layer executes the program. Cost, modelled time, `plan --explain` and the verifier read the same one.
//! `docs/step.md` walks through an example.

mod capacity;
mod explain;
mod forecast;
mod lower;
mod memory;
mod op;
mod operand;
mod program;
mod records;
mod strategy;
mod tails;
mod time;
mod verify;

#[cfg(feature = "cli")]
pub(crate) use explain::{Detail, Line};
#[cfg(feature = "cli")]
pub(crate) use forecast::Preview;
pub use forecast::{Cost, Forecast, cost, forecast, routes, verify};
pub(crate) use op::{Action, Attention, IndexQueries, RowLists, Selection, Stage, TransferId};
pub(crate) use operand::{Argument, Operand, Pair, Pick, Region, Tensor};
pub(crate) use program::{PatternKind, Program, Segment, SparseTable};
pub(crate) use records::IndexQuery;
pub(crate) use strategy::{FINGERPRINT_BYTES, Setting};
pub use strategy::{RequestRoutes, Route};
#[cfg(feature = "cli")]
pub(crate) use time::{MODEL_INDEX_HEADS, MODEL_SLOTS};

use std::ops::Range;

use crate::config::{LayerConfig, Limits};
use crate::error::{Error, Result, ensure};
use crate::plan::{MAX_TABLE_WORDS, Step, Words};
use lower::{Builder, Scratch};
use strategy::Strategy;
use tails::Tails;

/// How much of a layer a step needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    WholeLayer,
    WriteOnly,
}

/// Builds programs. Once it has built one as long, it allocates nothing.
pub(crate) struct Scheduler {
    setting: Setting,
    strategy: Strategy,
    extent: Extent,
    scratch: Scratch,
    /// None unless the layer writes pooled index keys.
    tails: Option<Tails>,
    words: Words,
    placed: Vec<usize>,
}

impl Scheduler {
    /// `index_scores` says whether the backend's indexer can return scores.
    pub fn new(config: &LayerConfig, index_scores: bool) -> Result<Self> {
        let setting = Setting::new(config, index_scores)?;
        Ok(Self {
            strategy: Strategy::new(&setting)?,
            extent: Extent::WholeLayer,
            scratch: Scratch::new(&setting)?,
            tails: Tails::new(config)?,
            words: Words::new(capacity::list_words(&setting))?,
            placed: crate::error::reserve(128, "buffers")?,
            setting,
        })
    }

    /// About the address space that one scheduler and a layer's programs and lists reserve.
    pub fn footprint(config: &LayerConfig) -> Result<usize> {
        let steps = 1 + config.limits.speculative_tokens;
        let lists =
            capacity::list_words(&Setting::new(config, true)?).min(MAX_TABLE_WORDS) * size_of::<i32>();
        Ok((1 + steps) * lists + steps * 512 * config.topology.stage_size())
    }

    pub fn setting(&self) -> &Setting {
        &self.setting
    }

    /// The lists of the program that was built last.
    pub fn words(&self) -> &Words {
        &self.words
    }

    pub fn routes(&self) -> impl Iterator<Item = RequestRoutes> {
        self.strategy.routes()
    }

    /// Makes the step's decisions, which are the same for every rank.
    pub fn decide(&mut self, step: &Step, extent: Extent) -> Result<()> {
        let LayerConfig { topology, limits, .. } = self.setting.config;
        ensure!(
            step.topology == topology,
            "planner",
            "has {:?}, but the layer has {topology:?}",
            step.topology
        );
        // The number of blocks may be learnt late: only the planner needs it.
        let same_limits = Limits { num_blocks: limits.num_blocks, ..step.limits } == limits;
        ensure!(same_limits, "planner", "has {:?}, but the layer has {limits:?}", step.limits);
        self.extent = extent;
        match extent {
            Extent::WholeLayer => self.strategy.choose(&self.setting, step, self.scratch.blocks()),
            Extent::WriteOnly => self.strategy.choose_write_only(&self.setting, step),
        }
        Ok(())
    }

    /// Takes note of a step that will run. Refuses one that resumes a pool whose earlier tokens are not kept.
    pub fn admit(&mut self, step: &Step) -> Result<()> {
        self.tails.as_mut().map_or(Ok(()), |tails| tails.admit(step))
    }

    /// Takes note that these positions of a request are filled from elsewhere.
    pub fn forget_tails(&mut self, block_ids: &[i32], positions: Range<usize>) {
        if let Some(tails) = &mut self.tails {
            tails.forget(block_ids, positions);
        }
    }

    /// Builds `rank`'s program for the step that was last decided.
    pub fn lower(
        &mut self,
        step: &Step,
        rank: usize,
        fingerprint: &[u8; FINGERPRINT_BYTES],
        program: &mut Program,
    ) -> Result<()> {
        let topology = step.topology;
        let place = topology.coordinates(rank)?;
        self.words.clear();
        program.clear();
        program.tokens = step.tokens(place.pcp);
        program.graph = step.graph;
        // A replay skips the check of the caches' sizes, so they must hold any block that a later step may name.
        program.blocks_needed = match step.graph {
            Some(_) => step.limits.num_blocks.unwrap_or(step.blocks_needed).max(1),
            None => step.blocks_needed,
        };

        let mut builder = Builder {
            setting: &self.setting,
            strategy: &self.strategy,
            tails: self.tails.as_ref(),
            step,
            topology,
            rank: rank % topology.stage_size(),
            place,
            program,
            words: &mut self.words,
            segment: Segment::Agree,
        };
        builder.agreement(fingerprint)?;
        match self.extent {
            Extent::WholeLayer => builder.whole_layer(&mut self.scratch)?,
            Extent::WriteOnly => builder.write_alone(&mut self.scratch)?,
        }
        memory::measure(program);
        memory::place(program, &mut self.placed);
        match self.setting.budget.bound {
            Some(bound) if program.workspace_bytes > bound => Err(Error::Internal(format!(
                "the step's workspace of {} bytes exceeds the bound of {bound}",
                program.workspace_bytes
            ))),
            _ => Ok(()),
        }
    }
}
