//! The backend's entry points: each checks its arguments, then queues one job.

use std::sync::Arc;

use super::splits::StepSplits;
use super::{Options, attend, glue, installation, limits, movement, pools, scratch, select};
use crate::backend::{
    Attend, Backend, ExpandPools, MergeCandidates, MergePartials, Select, Shard, Support, check_pool_keys,
    sealed,
};
use crate::cann::{Job, Memory, Queue, Scratch, StepRecord};
use crate::config::{CacheFormat, LayerConfig, MAX_TOPK, packed_row_bytes};
use crate::error::{Result, ensure, ensure_size};
use crate::memory::{Buffer, DType, Device, View};

pub struct Ascend {
    queue: Arc<Queue>,
    scratch: Scratch,
    splits: StepSplits,
    options: Options,
    scored_pairs: u64,
}

impl Ascend {
    pub fn new(queue: Arc<Queue>, options: Options) -> Self {
        Self {
            scratch: Scratch::new(&queue),
            splits: StepSplits::new(&queue),
            queue,
            options,
            scored_pairs: 0,
        }
    }

    /// Queues `work`, unless `output` has no elements.
    fn job(&mut self, output: View<'_>, work: impl FnOnce(&mut Job<'_>) -> Result<()>) -> Result<()> {
        if output.extent() == 0 {
            return Ok(());
        }
        self.queue.run(|| work(&mut Job::new(&self.queue, &mut self.scratch)?))
    }

    fn select_with(&mut self, op: &Select<'_>, q_scales: Option<View<'_>>) -> Result<()> {
        if op.indices.extent() > 0 {
            self.queue.run(|| {
                let mut job = Job::new(&self.queue, &mut self.scratch)?;
                select::select(&mut job, &mut self.splits, op, q_scales)
            })?;
        }
        self.scored_pairs += op.planned_pairs;
        Ok(())
    }

    /// Checks a move of the rows of `listed` to or from those of `indexed`.
    fn check_rows(&self, listed: View<'_>, indexed: View<'_>, index: View<'_>) -> Result<()> {
        let alike = listed.dtype() == indexed.dtype() && listed.shape()[1..] == indexed.shape()[1..];
        ensure!(alike, "source", "rows of {listed:?} do not match those of {indexed:?}");
        ensure!(
            listed.dim(0) == 0 || indexed.dim(0) > 0,
            "index",
            "points into {indexed:?}, which has no rows"
        );
        self.device().input("index", index, DType::I32, &[listed.dim(0)])
    }

    fn check_sides(&self, target: View<'_>, source: View<'_>) -> Result<()> {
        source.expect_on("source", self.device())?;
        self.device().output("target", target, source.dtype(), target.shape())
    }
}

impl sealed::Sealed for Ascend {
    fn edition(&self) -> String {
        // These options decide which collectives a sharded indexer makes.
        let Options { gather_index_keys, merge_rounded_scores, .. } = self.options;
        let operators = self.queue.libraries.operators.edition();
        format!(
            "{operators}; gather_index_keys {gather_index_keys}, merge_rounded_scores {merge_rounded_scores}"
        )
    }

    fn begin_step(&mut self) {
        self.splits.clear();
    }

    fn reserve_scratch(&mut self, config: &LayerConfig, workspace_bytes: usize) -> Result<usize> {
        config.check()?;
        let size = scratch::size(&self.queue.libraries, config, workspace_bytes)?;
        let keeps_splits =
            config.index_cache == CacheFormat::Int8 && self.queue.libraries.operators.scoring_indexer.is_ok();
        self.queue.run(|| {
            self.queue
                .refuse_in_capture("reserving scratch memory", "create the layer before the capture")?;
            let mut bytes = self.scratch.reserve(size)?;
            if keeps_splits {
                self.splits.reserve()?;
                bytes += StepSplits::BYTES;
            }
            Ok(bytes)
        })
    }

    fn select_quantized(&mut self, op: &Select<'_>, q_scales: View<'_>) -> Result<()> {
        op.check_quantized(q_scales, self.device())?;
        self.select_with(op, Some(q_scales))
    }

    fn pool_keys(&mut self, keys: View<'_>, tokens: View<'_>) -> Result<()> {
        check_pool_keys(keys, tokens, self.device())?;
        self.job(keys, |job| pools::pool_keys(job, keys.into(), tokens.into()))
    }

    fn expand_pools(&mut self, op: &ExpandPools<'_>) -> Result<()> {
        op.check(self.device())?;
        self.job(op.indices, |job| pools::expand_pools(job, op))
    }

    fn gate_lengths(&mut self, gated: View<'_>, lengths: View<'_>, first: View<'_>) -> Result<()> {
        let tokens = lengths.dim(0);
        self.device().input("lengths", lengths, DType::I32, &[tokens])?;
        self.device().input("first", first, DType::I32, &[tokens, 1])?;
        self.device().output("gated", gated, DType::I32, &[tokens])?;
        self.job(gated, |job| glue::gate_lengths(job, gated.into(), lengths.into(), first.into()))
    }

    fn note_step(&mut self, step: &StepRecord, cache_blocks: usize) {
        self.queue.note_step(step, cache_blocks);
    }

    fn capture_id(&mut self) -> Result<Option<usize>> {
        Ok(self.queue.run(|| self.queue.capture())?.map(|id| id.0))
    }

    fn hardware(&self) -> Option<&'static str> {
        self.queue.libraries.series()
    }

    fn post(&mut self, source: View<'_>) -> Result<()> {
        self.queue.run(|| self.scratch.mailbox.post(source))
    }

    fn read_mailbox(&mut self, target: &mut [u8]) {
        self.scratch.mailbox.read(target);
    }
}

impl Backend for Ascend {
    fn describe(&self) -> String {
        let libraries = &self.queue.libraries;
        let attention = libraries.operators.attention.as_ref();
        format!(
            "ascend: {} through {}, {}, {}",
            libraries.soc_name(),
            libraries.runtime_file().display(),
            attention.map_or("no attention operator".into(), |found| found.describe()),
            installation::glue(libraries),
        )
    }

    fn device(&self) -> Device {
        self.queue.device()
    }

    fn accept(&mut self, config: &LayerConfig) -> Result<Support> {
        config.check()?;
        self.queue
            .run(|| limits::accept(&mut Job::new(&self.queue, &mut self.scratch)?, config, self.options))
    }

    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        self.queue.run(|| {
            self.queue.refuse_in_capture(
                "an allocation",
                "run a step of the same shape once before capturing it",
            )?;
            Memory::buffer(&self.queue, bytes)
        })
    }

    fn upload(&mut self, target: View<'_>, source: &[u8]) -> Result<()> {
        // The target may be a step's lists.
        self.splits.clear();
        self.queue.run(|| self.scratch.staging.upload(target, source))
    }

    fn download(&mut self, target: &mut [u8], source: View<'_>) -> Result<()> {
        self.queue.run(|| self.scratch.staging.download(target, source))
    }

    fn synchronize(&mut self) -> Result<()> {
        self.queue.run(|| self.queue.wait())
    }

    fn copy(&mut self, target: View<'_>, source: View<'_>) -> Result<()> {
        self.check_sides(target, source)?;
        target.expect("target", source.dtype(), source.shape())?;
        self.job(target, |job| job.copy(target.into(), source.into()))
    }

    fn gather_rows(&mut self, target: View<'_>, source: View<'_>, index: View<'_>) -> Result<()> {
        self.check_sides(target, source)?;
        self.check_rows(target, source, index)?;
        self.job(target, |job| movement::gather_rows(job, target.into(), source.into(), index.into()))
    }

    fn scatter_rows(&mut self, target: View<'_>, source: View<'_>, index: View<'_>) -> Result<()> {
        self.check_sides(target, source)?;
        self.check_rows(source, target, index)?;
        self.job(source, |job| movement::scatter_rows(job, target.into(), source.into(), index.into()))
    }

    fn write_slots(&mut self, planes: &[(View<'_>, View<'_>)], slots: View<'_>) -> Result<()> {
        let device = self.device();
        let tokens = slots.dim(0);
        device.input("slots", slots, DType::I32, &[tokens])?;
        ensure_size("planes", planes.len(), 2)?;
        for &(pages, rows) in planes {
            let first = planes[0].0;
            device.output("pages", pages, rows.dtype(), &[first.dim(0), first.dim(1), pages.dim(2)])?;
            device.input("rows", rows, rows.dtype(), &[tokens, pages.dim(2)])?;
        }
        self.job(slots, |job| movement::write_slots(job, planes, slots.into()))
    }

    fn pack_int8(&mut self, packed: View<'_>, latent: View<'_>, rope: View<'_>) -> Result<()> {
        let device = self.device();
        let tokens = latent.dim(0);
        let dtype = latent.dtype();
        device.input("latent", latent, dtype, &[tokens, latent.dim(1)])?;
        device.input("rope", rope, dtype, &[tokens, rope.dim(1)])?;
        device.output(
            "packed",
            packed,
            DType::I8,
            &[tokens, packed_row_bytes(latent.dim(1), rope.dim(1), dtype)],
        )?;
        limits::activations(dtype).and_then(|()| limits::whole_groups(latent.dim(1)))?;
        self.job(latent, |job| movement::pack_int8(job, packed.into(), latent, rope))
    }

    fn quantize_keys(&mut self, keys: View<'_>, scales: View<'_>, source: View<'_>) -> Result<()> {
        let device = self.device();
        let shape = [source.dim(0), source.dim(1)];
        device.input("source", source, source.dtype(), &shape)?;
        device.output("keys", keys, DType::I8, &shape)?;
        device.output("scales", scales, DType::F16, &[shape[0], 1])?;
        limits::activations(source.dtype())?;
        self.job(keys, |job| movement::quantize_keys(job, keys.into(), scales.into(), source.into()))
    }

    fn list_visible(&mut self, indices: View<'_>, counts: View<'_>) -> Result<()> {
        self.device().output("indices", indices, DType::I32, &[indices.dim(0), indices.dim(1)])?;
        self.device().input("counts", counts, DType::I32, &[indices.dim(0)])?;
        ensure_size("topk", indices.dim(1), MAX_TOPK)?;
        self.job(indices, |job| glue::list_visible(job, indices.into(), counts.into()))
    }

    fn select(&mut self, op: &Select<'_>) -> Result<()> {
        op.check(self.device())?;
        self.select_with(op, None)
    }

    fn merge_candidates(&mut self, op: &MergeCandidates<'_>) -> Result<()> {
        op.check(self.device())?;
        ensure_size("candidates (shards)", op.candidates.dim(0), limits::MAX_COUNT)?;
        ensure_size(
            "interleave",
            op.interleave,
            limits::MAX_COUNT.min(i32::MAX as usize / op.candidates.dim(0)),
        )?;
        self.job(op.indices, |job| glue::merge_candidates(job, op))
    }

    fn remap(&mut self, local: View<'_>, positions: View<'_>, shard: Shard) -> Result<()> {
        let shape = [positions.dim(0), positions.dim(1)];
        self.device().input("positions", positions, DType::I32, &shape)?;
        self.device().output("local", local, DType::I32, &shape)?;
        let sized = shard.count <= limits::MAX_COUNT && (1..=limits::MAX_COUNT).contains(&shard.interleave);
        ensure!(shard.index < shard.count && sized, "shard", "{shard:?} is not a shard");
        self.job(local, |job| glue::remap(job, local.into(), positions.into(), shard))
    }

    fn attend(&mut self, op: &Attend<'_>) -> Result<()> {
        op.check(self.device())?;
        self.job(op.out, |job| attend::attend(job, op))
    }

    fn merge_partials(&mut self, op: &MergePartials<'_>) -> Result<()> {
        op.check(self.device())?;
        ensure_size("parts (shards)", op.parts.dim(0), limits::MAX_COUNT)?;
        self.job(op.out, |job| glue::merge_partials(job, op))
    }

    /// By the plan, since lengths are on the device. A graph counts once, when it is captured.
    fn scored_pairs(&self) -> u64 {
        self.scored_pairs
    }
}
