//! From a strategy to one rank's operations. Each module appends those of one part of the layer.

mod attend;
mod builder;
mod history;
mod merge;
mod pools;
mod queries;
mod rows;
mod select;
mod select_in_place;
mod select_pools;
mod tile;
mod tokens;
mod work;
mod write;

pub(super) use builder::Builder;

use super::op::{Action, Stage};
use super::operand::{Operand, Region, Tensor};
use super::program::{PatternKind, Segment, Tenure};
use super::strategy::{FINGERPRINT_BYTES, Setting};
use crate::error::Result;
use crate::memory::DType;
use crate::plan::BlockSet;
use crate::topology::Axis;
use builder::Shipment;
use history::PageMap;
use pools::PoolStage;
use tokens::TokenSet;
use write::FreshPages;

/// What the lowering reuses from step to step.
pub(super) struct Scratch {
    tokens: TokenSet,
    main_pages: PageMap,
    index_pages: PageMap,
    pools: PoolStage,
}

impl Scratch {
    pub fn new(setting: &Setting) -> Result<Self> {
        let config = &setting.config;
        let pcp = config.topology.pcp();
        Ok(Self {
            tokens: TokenSet::new(
                config.limits.all_rows_capacity(&config.topology) + pcp,
                pcp,
                config.pooling(),
            )?,
            main_pages: PageMap::new(config, setting.main)?,
            index_pages: PageMap::new(config, setting.index)?,
            pools: PoolStage::new(config)?,
        })
    }

    /// A set that is free until the lowering starts.
    pub fn blocks(&mut self) -> &mut BlockSet {
        &mut self.main_pages.blocks
    }
}

impl Builder<'_> {
    pub fn whole_layer(&mut self, scratch: &mut Scratch) -> Result<()> {
        let Scratch { tokens, main_pages, index_pages, pools } = scratch;
        let selected = self.select(tokens, index_pages)?;
        let fresh_main = self.attend(tokens, main_pages, selected.own_slice)?;
        if self.setting.config.host_writes_cache {
            return Ok(());
        }
        self.write_caches(
            fresh_main.map(|pages| FreshPages { pages, map: main_pages }),
            selected.fresh_pages.map(|pages| FreshPages { pages, map: index_pages }),
            pools,
        )
    }

    pub fn write_alone(&mut self, scratch: &mut Scratch) -> Result<()> {
        self.write_caches(None, None, &mut scratch.pools)
    }

    /// Gathers every rank's fingerprint. It travels in the lists, so that a replay carries its own step's.
    pub fn agreement(&mut self, fingerprint: &[u8; FINGERPRINT_BYTES]) -> Result<()> {
        let ranks = self.topology.stage_size();
        if ranks == 1 {
            return Ok(());
        }
        self.segment = Segment::Agree;
        let words = FINGERPRINT_BYTES / size_of::<i32>();
        let list =
            self.words.list(words, |list| bytemuck::cast_slice_mut(list).copy_from_slice(fingerprint))?;
        let send = Region::new(self.buffer("fingerprint", Tenure::Pass), 1, FINGERPRINT_BYTES);
        let recv = Region::new(self.buffer("fingerprints", Tenure::Pass), ranks, FINGERPRINT_BYTES);
        let target = Tensor::dense(send.buf, DType::I32, [words]).into();
        self.push(Stage::Exchange, Action::Copy { target, source: Operand::List(list) });
        let shipment =
            Shipment { name: "agreement", axis: Axis::Stage, pattern: PatternKind::AllGather, send, recv };
        let id = self.start_even(Stage::Exchange, shipment);
        self.wait(Stage::Exchange, id);
        self.program.fingerprints = Some(recv);
        Ok(())
    }
}
