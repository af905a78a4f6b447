//! The layer: its configuration and the steps that it has loaded.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::{Growing, create, given, growing, required, text, unknown};
use super::backend::SfaBackend;
use super::comm::SfaComm;
use super::memory::dtype;
use super::model::SfaShape;
use super::planner::{SfaLimits, SfaPlanner};
use super::topology::SfaTopology;
use super::{SfaStatus, destroy, guard};
use crate::comm::Traffic;
use crate::error::{Error, Result};
use crate::layer::Layer;
use crate::plan::{CacheFormat, Hardware, LayerConfig, QuerySplit, Routes, Routing, TokenSplit};

/// A cache in the activation type.
pub const SFA_CACHE_AUTO: u32 = 0;
/// A cache in int8 with scales, in the vendor's layout.
pub const SFA_CACHE_INT8: u32 = 1;

/// Each request takes the route of least estimated time.
pub const SFA_ROUTES_AUTO: u32 = 0;
pub const SFA_ROUTES_LEAST_BYTES: u32 = 1;
/// As in vllm-ascend, a step with any prefill gathers the history of every request.
pub const SFA_ROUTES_GATHER: u32 = 2;

/// Ranks with the same queries divide the indexer's work where that pays.
pub const SFA_QUERY_SPLIT_AUTO: u32 = 0;
pub const SFA_QUERY_SPLIT_ON: u32 = 1;
pub const SFA_QUERY_SPLIT_OFF: u32 = 2;

/// A TP group swaps heads for tokens where that pays.
pub const SFA_TOKEN_SPLIT_AUTO: u32 = 0;
pub const SFA_TOKEN_SPLIT_ON: u32 = 1;
pub const SFA_TOKEN_SPLIT_OFF: u32 = 2;

/// Runs all the attention layers of a model on one rank.
pub struct SfaLayer(pub(super) Layer);

/// Everything that the ranks of a pipeline stage must agree on.
#[repr(C)]
pub struct SfaLayerConfig {
    pub struct_size: usize,
    pub shape: *const SfaShape,
    pub limits: *const SfaLimits,
    /// The `SFA_DTYPE_` of activations: bf16, f16 or f32.
    pub dtype: u32,
    /// The `SFA_CACHE_` format of the main cache.
    pub kv_cache: u32,
    /// The `SFA_CACHE_` format of the indexer cache.
    pub index_cache: u32,
    /// An `SFA_ROUTES_`.
    pub routes: u32,
    /// An `SFA_QUERY_SPLIT_`.
    pub query_split: u32,
    /// If not 0, the host program exchanges new tokens and writes both caches itself.
    pub host_writes_cache: u32,
    /// Figures that replace their parts of the time model, unless 0.
    pub link_gb_per_s: f64,
    pub collective_latency_us: f64,
    pub indexer_tflops: f64,
    /// The most workspace that a rank may hold. By default 512 MiB, and under DCP room to gather the longest request.
    pub workspace_bytes: usize,
    /// The time model: "a2", "a3" or the path of a calibration file. By default the NPU's, or A3's.
    pub hardware: *const c_char,
    /// An `SFA_TOKEN_SPLIT_`.
    pub token_split: u32,
    /// If not 0, a request's output bits do not depend on the rest of the batch.
    pub batch_invariant: u32,
    /// If not 0, the ranks do not compare their batches in each step.
    pub skip_step_checks: u64,
    /// P, the consecutive tokens that share one indexer key. By default 1.
    pub index_pool: usize,
}

/// A layer's work so far.
#[repr(C)]
pub struct SfaUsage {
    pub struct_size: usize,
    /// Bytes from other ranks.
    pub recv_bytes: u64,
    pub collectives: u64,
    /// Query-key pairs that the indexer has scored.
    pub scored_pairs: u64,
    /// The workspace that it holds now.
    pub workspace_bytes: usize,
}

growing!(SfaLayerConfig, SfaUsage);

impl SfaLayerConfig {
    /// # Safety
    /// The module's contract.
    unsafe fn resolve(&self, topology: &SfaTopology) -> Result<LayerConfig> {
        // SAFETY: promised by the caller.
        let (shape, limits) =
            unsafe { (SfaShape::read("shape", self.shape)?, SfaLimits::read("limits", self.limits)?) };
        let dtype = dtype("dtype", self.dtype)?;
        let format = |name, code| match code {
            SFA_CACHE_AUTO => Ok(CacheFormat::Auto),
            SFA_CACHE_INT8 => Ok(CacheFormat::Int8),
            _ => Err(unknown(name, code, "SFA_CACHE_")),
        };
        let routes = match self.routes {
            SFA_ROUTES_AUTO => Routes::Auto,
            SFA_ROUTES_LEAST_BYTES => Routes::LeastBytes,
            SFA_ROUTES_GATHER => Routes::Gather,
            code => return Err(unknown("routes", code, "SFA_ROUTES_")),
        };
        let query_split = match self.query_split {
            SFA_QUERY_SPLIT_AUTO => QuerySplit::Auto,
            SFA_QUERY_SPLIT_ON => QuerySplit::On,
            SFA_QUERY_SPLIT_OFF => QuerySplit::Off,
            code => return Err(unknown("query_split", code, "SFA_QUERY_SPLIT_")),
        };
        let token_split = match self.token_split {
            SFA_TOKEN_SPLIT_AUTO => TokenSplit::Auto,
            SFA_TOKEN_SPLIT_ON => TokenSplit::On,
            SFA_TOKEN_SPLIT_OFF => TokenSplit::Off,
            code => return Err(unknown("token_split", code, "SFA_TOKEN_SPLIT_")),
        };
        // SAFETY: promised by the caller.
        let hardware =
            (!self.hardware.is_null()).then(|| unsafe { text("hardware", self.hardware) }).transpose()?;
        Ok(LayerConfig {
            kv_cache: format("kv_cache", self.kv_cache)?,
            index_cache: format("index_cache", self.index_cache)?,
            routing: Routing::new(routes, query_split).with_figures(
                given(self.link_gb_per_s),
                given(self.collective_latency_us),
                given(self.indexer_tflops),
            ),
            index_pool: given(self.index_pool).unwrap_or(1),
            workspace_bytes: given(self.workspace_bytes),
            token_split,
            batch_invariant: self.batch_invariant != 0,
            hardware: hardware.map(|name| Hardware::open(name.as_ref())).transpose()?,
            check_steps: self.skip_step_checks == 0,
            host_writes_cache: self.host_writes_cache != 0,
            ..LayerConfig::new(topology.0, shape.into(), dtype, limits.into())
        })
    }
}

/// Creates the layer of `rank`. It keeps no pointer to any argument. Once the arguments have passed their
/// checks it takes over what `backend` and `comm` hold, even if the backend then refuses the layer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_layer_create(
    topology: Option<&SfaTopology>,
    config: *const SfaLayerConfig,
    rank: usize,
    backend: Option<&mut SfaBackend>,
    comm: Option<&mut SfaComm>,
    out: Option<&mut MaybeUninit<*mut SfaLayer>>,
) -> SfaStatus {
    guard(|| {
        create(out, || {
            // SAFETY: the module's contract.
            let config =
                unsafe { SfaLayerConfig::read("config", config)?.resolve(required("topology", topology)?) }?;
            config.check()?;
            config.topology.coordinates(rank)?;
            let backend = &mut required("backend", backend)?.unused;
            let comm = &mut required("comm", comm)?.unused;
            let taken = |name| Error::invalid(name, "was already given to a layer");
            // Neither is taken unless both are there.
            comm.as_ref().ok_or_else(|| taken("comm"))?;
            backend.as_ref().ok_or_else(|| taken("backend"))?;
            let (backend, comm) = backend.take().zip(comm.take()).expect("both were there");
            Layer::new(config, rank, backend, comm).map(SfaLayer)
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn sfa_layer_destroy(layer: Option<Box<SfaLayer>>) {
    destroy(layer);
}

/// Sets aside the workspace and the operators' scratch for every step within the limits.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_layer_reserve(layer: Option<&mut SfaLayer>) -> SfaStatus {
    guard(|| required("layer", layer)?.0.reserve().map(drop))
}

/// Picks the routes of the planner's step, uploads its lists and makes it the active step. Call it once a step.
/// `draft` is 0, or up to `speculative_tokens` for a draft step that is planned before the earlier ones have run.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_layer_load(
    layer: Option<&mut SfaLayer>,
    planner: Option<&SfaPlanner>,
    draft: usize,
) -> SfaStatus {
    guard(|| required("layer", layer)?.0.load_draft(draft, &required("planner", planner)?.planner))
}

/// Makes a loaded step the active one.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_layer_use_draft(layer: Option<&mut SfaLayer>, draft: usize) -> SfaStatus {
    guard(|| required("layer", layer)?.0.use_draft(draft))
}

/// Waits for queued work, within the backend's time-out.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_layer_synchronize(layer: Option<&mut SfaLayer>) -> SfaStatus {
    guard(|| required("layer", layer)?.0.backend().synchronize())
}

/// Tells the other ranks, where the communicator can, that this one has failed and will not join them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_layer_abort(layer: Option<&mut SfaLayer>, cause: *const c_char) -> SfaStatus {
    guard(|| {
        // SAFETY: the module's contract.
        let cause = Error::collective("host program", unsafe { text("cause", cause) }?);
        required("layer", layer)?.0.abort(&cause);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_layer_usage(layer: Option<&SfaLayer>, out: *mut SfaUsage) -> SfaStatus {
    guard(|| {
        let layer = &required("layer", layer)?.0;
        // All that the host's callbacks have seen, the ranks' check of each step included.
        let Traffic { recv_bytes, collectives, .. } = layer.traffic();
        let scored_pairs = layer.usage().scored_pairs;
        let workspace_bytes = layer.workspace_bytes();
        // SAFETY: the module's contract.
        unsafe {
            SfaUsage { struct_size: 0, recv_bytes, collectives, scored_pairs, workspace_bytes }.write(out)
        }
    })
}
