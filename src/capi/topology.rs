//! Sizes, coordinates and groups.

use std::mem::MaybeUninit;

use super::arguments::{Growing, create, given, growing, required, unknown, write_array};
use super::{SfaStatus, destroy, guard};
use crate::topology::{Axis, Topology};

/// Ranks with the same tokens and different heads.
pub const SFA_AXIS_TP: u32 = 0;
/// Ranks with the same heads and different prefill tokens.
pub const SFA_AXIS_PCP: u32 = 1;
/// Ranks that together hold one main KV cache.
pub const SFA_AXIS_DCP: u32 = 2;
/// The same place in each pipeline stage.
pub const SFA_AXIS_PP: u32 = 3;
/// The same place in each replica.
pub const SFA_AXIS_DP: u32 = 4;
/// All ranks of one pipeline stage.
pub const SFA_AXIS_STAGE: u32 = 5;
/// Ranks that together hold one indexer cache.
pub const SFA_AXIS_INDEXER_SHARD: u32 = 6;
/// Ranks of a pipeline stage that hold the same indexer shard.
pub const SFA_AXIS_INDEXER_QUERY_SPLIT: u32 = 7;

/// As `indexer_shards`: as many as `dcp`. Rust, Python and the program write that as 0, which here means 1.
pub const SFA_INDEXER_SHARDS_DCP: usize = 0xffff_ffff;

const AXES: [Axis; 8] = [
    Axis::Tp,
    Axis::Pcp,
    Axis::Dcp,
    Axis::Pp,
    Axis::Dp,
    Axis::Stage,
    Axis::IndexerShard,
    Axis::IndexerQuerySplit,
];

pub(super) fn axis_code(axis: Axis) -> u32 {
    match axis {
        Axis::Tp => SFA_AXIS_TP,
        Axis::Pcp => SFA_AXIS_PCP,
        Axis::Dcp => SFA_AXIS_DCP,
        Axis::Pp => SFA_AXIS_PP,
        Axis::Dp => SFA_AXIS_DP,
        Axis::Stage => SFA_AXIS_STAGE,
        Axis::IndexerShard => SFA_AXIS_INDEXER_SHARD,
        Axis::IndexerQuerySplit => SFA_AXIS_INDEXER_QUERY_SPLIT,
    }
}

/// A legal arrangement of ranks, and the paging of their caches. Any number of threads may read it.
pub struct SfaTopology(pub(super) Topology);

/// The sizes of a topology. Each is 1 by default, unless it says otherwise.
#[repr(C)]
pub struct SfaTopologySizes {
    pub struct_size: usize,
    pub tp: usize,
    pub pcp: usize,
    /// With PCP: 1, `pcp` or `tp * pcp`. Without: a divisor of `tp`.
    pub dcp: usize,
    pub pp: usize,
    pub dp: usize,
    /// The tokens in a cache page; 128 by default. One block id stands for `block_size * dcp` positions.
    pub block_size: usize,
    /// How many consecutive positions stay on one shard; `block_size` by default.
    pub interleave: usize,
    /// How many ranks share one indexer cache: a divisor of `dcp`, or `SFA_INDEXER_SHARDS_DCP`.
    pub indexer_shards: usize,
}

/// Where one rank stands on each axis.
#[repr(C)]
pub struct SfaCoordinates {
    pub struct_size: usize,
    pub tp: usize,
    pub pcp: usize,
    pub dcp: usize,
    pub pp: usize,
    pub dp: usize,
    pub indexer_shard: usize,
}

growing!(SfaTopologySizes, SfaCoordinates);

/// Checks the sizes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_topology_create(
    sizes: *const SfaTopologySizes,
    out: Option<&mut MaybeUninit<*mut SfaTopology>>,
) -> SfaStatus {
    guard(|| {
        create(out, || {
            // SAFETY: the module's contract.
            let sizes = unsafe { SfaTopologySizes::read("sizes", sizes) }?;
            let block_size = given(sizes.block_size).unwrap_or(128);
            let indexer_shards = match sizes.indexer_shards {
                SFA_INDEXER_SHARDS_DCP => sizes.dcp,
                shards => shards,
            };
            Topology::new(sizes.tp.max(1), sizes.pcp.max(1), sizes.dcp.max(1))?
                .with_replicas(sizes.pp.max(1), sizes.dp.max(1))?
                .with_blocks(block_size, given(sizes.interleave).unwrap_or(block_size))?
                .with_indexer_shards(indexer_shards.max(1))
                .map(SfaTopology)
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn sfa_topology_destroy(topology: Option<Box<SfaTopology>>) {
    destroy(topology);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_topology_coordinates(
    topology: Option<&SfaTopology>,
    rank: usize,
    out: *mut SfaCoordinates,
) -> SfaStatus {
    guard(|| {
        let crate::topology::Coordinates { tp, pcp, dcp, pp, dp, indexer_shard } =
            required("topology", topology)?.0.coordinates(rank)?;
        // SAFETY: the module's contract.
        unsafe { SfaCoordinates { struct_size: 0, tp, pcp, dcp, pp, dp, indexer_shard }.write(out) }
    })
}

/// Lists the ranks in the group of `rank` along an `SFA_AXIS_`, ascending.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_topology_group(
    topology: Option<&SfaTopology>,
    axis: u32,
    rank: usize,
    out: *mut usize,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> SfaStatus {
    guard(|| {
        let topology = required("topology", topology)?.0;
        topology.coordinates(rank)?;
        let found = AXES.into_iter().find(|&listed| axis_code(listed) == axis);
        let group = topology.group(found.ok_or_else(|| unknown("axis", axis, "SFA_AXIS_"))?, rank);
        // SAFETY: the module's contract.
        unsafe { write_array(group.ranks(), out, capacity, count) }
    })
}

/// Lists the `SFA_AXIS_` values that a layer's collectives use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_topology_collective_axes(
    topology: Option<&SfaTopology>,
    out: *mut u32,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> SfaStatus {
    guard(|| {
        let axes = required("topology", topology)?.0.collective_axes();
        // SAFETY: the module's contract.
        unsafe { write_array(axes.into_iter().map(axis_code), out, capacity, count) }
    })
}
