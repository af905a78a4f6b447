//! What the backends in host memory share: data movement, quantisation, merging and the checks on table contents.

mod mailbox;
mod merge;
mod movement;
mod pools;
mod quantize;
mod queries;
mod scratch;
mod softmax;

pub(crate) use merge::{Candidate, keep_best};
pub(crate) use quantize::{quantize_row, unpack_row};
pub(crate) use queries::Query;
pub(crate) use scratch::grow;
pub(crate) use softmax::settle_head;

use self::mailbox::Mailbox;
use self::scratch::Scratch;
use super::{
    Attend, Backend, ExpandPools, MainKeys, MergeCandidates, MergePartials, Select, Shard, Support,
    check_pool_keys, sealed,
};
use crate::config::LayerConfig;
use crate::error::{Result, ensure};
use crate::memory::{Buffer, Device, View};

/// The two operations in which host backends differ. Arguments are already checked, table entries included.
pub(crate) trait Algorithms: Send {
    fn describe(&self) -> String;

    /// Writes the selection of each query, valid entries in ascending position. With `q_scales`, `op.q` is int8.
    fn select(&mut self, op: &Select<'_>, q_scales: Option<View<'_>>, queries: &[Query]) -> Result<()>;

    fn attend(&mut self, op: &Attend<'_>, queries: &[Query]) -> Result<()>;
}

/// A backend that runs each operation at once, in host memory.
pub(crate) struct Host<A> {
    algorithms: A,
    queries: Vec<Query>,
    scratch: Scratch,
    mailbox: Mailbox,
    scored_pairs: u64,
}

impl<A: Algorithms + 'static> Host<A> {
    pub fn boxed(algorithms: A) -> Box<dyn Backend> {
        Box::new(Self {
            algorithms,
            queries: Vec::new(),
            scratch: Scratch::default(),
            mailbox: Mailbox::default(),
            scored_pairs: 0,
        })
    }
}

impl<A: Algorithms> Host<A> {
    fn select_checked(&mut self, op: &Select<'_>, q_scales: Option<View<'_>>) -> Result<()> {
        let causal = op.visible.is_none();
        queries::resolve(&mut self.scratch, &mut self.queries, op.q.dim(0), &op.rows, causal, op.cache.keys)?;
        if let Some(visible) = op.visible {
            queries::narrow(&mut self.queries, visible.counts)?;
        }
        self.scored_pairs += self.queries.iter().map(|query| query.visible as u64).sum::<u64>();
        self.algorithms.select(op, q_scales, &self.queries)
    }
}

impl<A: Algorithms> sealed::Sealed for Host<A> {
    fn select_quantized(&mut self, op: &Select<'_>, q_scales: View<'_>) -> Result<()> {
        op.check_quantized(q_scales, Device::Host)?;
        self.select_checked(op, Some(q_scales))
    }

    fn pool_keys(&mut self, keys: View<'_>, tokens: View<'_>) -> Result<()> {
        check_pool_keys(keys, tokens, Device::Host)?;
        pools::pool_keys(&mut self.scratch, keys, tokens)
    }

    fn expand_pools(&mut self, op: &ExpandPools<'_>) -> Result<()> {
        op.check(Device::Host).and_then(|()| pools::expand_pools(&mut self.scratch, op))
    }

    fn gate_lengths(&mut self, gated: View<'_>, lengths: View<'_>, first: View<'_>) -> Result<()> {
        merge::gate_lengths(gated, lengths, first)
    }

    fn post(&mut self, source: View<'_>) -> Result<()> {
        self.mailbox.post(source)
    }

    fn read_mailbox(&mut self, target: &mut [u8]) {
        self.mailbox.read(target);
    }
}

impl<A: Algorithms> Backend for Host<A> {
    fn describe(&self) -> String {
        self.algorithms.describe()
    }

    fn device(&self) -> Device {
        Device::Host
    }

    fn accept(&mut self, config: &LayerConfig) -> Result<Support> {
        config.check().map(|()| Support { index_scores: true })
    }

    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        Buffer::host(bytes)
    }

    fn upload(&mut self, target: View<'_>, source: &[u8]) -> Result<()> {
        movement::copy_bytes(target, View::of_bytes(source))
    }

    fn download(&mut self, target: &mut [u8], source: View<'_>) -> Result<()> {
        movement::copy_bytes(View::of_bytes_mut(target), source)
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    fn copy(&mut self, target: View<'_>, source: View<'_>) -> Result<()> {
        movement::copy(target, source)
    }

    fn gather_rows(&mut self, target: View<'_>, source: View<'_>, index: View<'_>) -> Result<()> {
        movement::gather_rows(target, source, index)
    }

    fn scatter_rows(&mut self, target: View<'_>, source: View<'_>, index: View<'_>) -> Result<()> {
        movement::scatter_rows(target, source, index)
    }

    fn write_slots(&mut self, planes: &[(View<'_>, View<'_>)], slots: View<'_>) -> Result<()> {
        planes.iter().try_for_each(|&(pages, rows)| movement::write_slots(pages, rows, slots))
    }

    fn pack_int8(&mut self, packed: View<'_>, latent: View<'_>, rope: View<'_>) -> Result<()> {
        quantize::pack_rows(&mut self.scratch, packed, latent, rope)
    }

    fn quantize_keys(&mut self, keys: View<'_>, scales: View<'_>, source: View<'_>) -> Result<()> {
        quantize::quantize_keys(&mut self.scratch, keys, scales, source)
    }

    fn list_visible(&mut self, indices: View<'_>, counts: View<'_>) -> Result<()> {
        merge::list_visible(&mut self.scratch, indices, counts)
    }

    fn select(&mut self, op: &Select<'_>) -> Result<()> {
        op.check(Device::Host)?;
        self.select_checked(op, None)
    }

    fn merge_candidates(&mut self, op: &MergeCandidates<'_>) -> Result<()> {
        op.check(Device::Host).and_then(|()| merge::candidates(&mut self.scratch, op))
    }

    fn remap(&mut self, local: View<'_>, positions: View<'_>, shard: Shard) -> Result<()> {
        ensure!(shard.index < shard.count && shard.interleave > 0, "shard", "{shard:?} is not a shard");
        merge::remap(&mut self.scratch, local, positions, shard)
    }

    fn attend(&mut self, op: &Attend<'_>) -> Result<()> {
        op.check(Device::Host)?;
        let (MainKeys::Plain { latent: pages, .. } | MainKeys::Packed(pages)) = op.cache;
        queries::resolve(&mut self.scratch, &mut self.queries, op.q_nope.dim(0), &op.rows, op.causal, pages)?;
        self.algorithms.attend(op, &self.queries)
    }

    fn merge_partials(&mut self, op: &MergePartials<'_>) -> Result<()> {
        op.check(Device::Host).and_then(|()| merge::partials(&mut self.scratch, op))
    }

    fn scored_pairs(&self) -> u64 {
        self.scored_pairs
    }
}

/// Element access on host views, for the code that is not speed-critical.
impl View<'_> {
    /// The int32 at `index` along axis 0 of a list.
    pub(crate) fn int(&self, index: usize) -> i32 {
        let mut value = [0];
        self.insert_axis(1).load_ints(&[index], &mut value);
        value[0]
    }

    pub(crate) fn load_ints(&self, index: &[usize], values: &mut [i32]) {
        self.load_row(index, bytemuck::cast_slice_mut(values));
    }

    pub(crate) fn store_ints(&self, index: &[usize], values: &[i32]) {
        self.store_row(index, bytemuck::cast_slice(values));
    }

    /// Widens the last-axis row at `index`, going through `bytes`.
    pub(crate) fn load_floats(&self, index: &[usize], values: &mut [f32], bytes: &mut Vec<u8>) {
        bytes.resize(values.len() * self.dtype().size(), 0);
        self.load_row(index, bytes);
        self.dtype().decode(bytes, values);
    }

    /// Rounds `values` into the last-axis row at `index`, going through `bytes`.
    pub(crate) fn store_floats(&self, index: &[usize], values: &[f32], bytes: &mut Vec<u8>) {
        bytes.resize(values.len() * self.dtype().size(), 0);
        self.dtype().encode(values, bytes);
        self.store_row(index, bytes);
    }
}
