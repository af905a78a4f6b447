//! Running a layer, whole or a stage at a time.

use super::arguments::{Growing, growing, required, unknown};
use super::layer::SfaLayer;
use super::memory::{Planes, SfaCache, SfaTensor};
use super::{SfaStatus, guard};
use crate::error::{Error, Result};
use crate::layer::{Arguments, IndexQueries, Layer, NewTokens};
use crate::memory::View;

/// Checks `kv_latent`, `k_rope` and `index_k`.
pub const SFA_STAGE_EXCHANGE: u32 = 0;
/// Shares the same tensors over the PCP group, and writes them into the caches.
pub const SFA_STAGE_WRITE: u32 = 1;
/// Computes `topk` from `index_q` and `index_weights`.
pub const SFA_STAGE_SELECT: u32 = 2;
/// Checks `topk`.
pub const SFA_STAGE_REMAP: u32 = 3;
/// Attends with `q_nope`, `q_rope` and `topk`, into `out`.
pub const SFA_STAGE_ATTEND: u32 = 4;
/// Checks `out`.
pub const SFA_STAGE_MERGE: u32 = 5;
/// Optional, between the write and the selection: starts gathering the main cache's history.
pub const SFA_STAGE_SEND_HISTORY: u32 = 6;
/// Optional, likewise: starts moving `q_nope` and `q_rope`, which must stay unchanged until they have attended.
pub const SFA_STAGE_SEND_QUERIES: u32 = 7;

/// One layer's tensors, with this rank's tokens in the order of its rows, and its own `H = heads / tp` heads.
/// Rows past T are left alone. What a call does not use may be absent.
#[repr(C)]
pub struct SfaTensors {
    pub struct_size: usize,
    /// [T,H,Dc]
    pub q_nope: SfaTensor,
    /// [T,H,Dr]; absent at rope width 0.
    pub q_rope: SfaTensor,
    /// [T,Dc]
    pub kv_latent: SfaTensor,
    /// [T,Dr]; absent at rope width 0.
    pub k_rope: SfaTensor,
    /// [T,Hi,Di]. The three indexer tensors are absent in a layer that reuses an earlier one's top-k.
    pub index_q: SfaTensor,
    /// [T,Di], or for pooled keys [T,2*Di]: each token's key, then its gate.
    pub index_k: SfaTensor,
    /// [T,Hi]
    pub index_weights: SfaTensor,
    /// int32 [T,K+P-1]: an output with an indexer. Without, it holds the selection to attend to.
    pub topk: SfaTensor,
    /// [T,H,Dc]: the output.
    pub out: SfaTensor,
    /// f16 [T,Hi]. If present, `index_q` is int8 already, and each head stands for its values times its scale.
    pub index_q_scale: SfaTensor,
}

growing!(SfaTensors);

/// A tensor that the caller may have left out, with its name.
#[derive(Clone, Copy)]
struct Argument<'a> {
    name: &'static str,
    view: Option<View<'a>>,
}

impl<'a> Argument<'a> {
    fn needed(self) -> Result<View<'a>> {
        self.view.ok_or_else(|| Error::invalid(self.name, "is absent: it has 0 axes"))
    }
}

/// Runs one stage, or all of them.
///
/// # Safety
/// The module's contract.
unsafe fn run(
    layer: &mut Layer,
    stage: Option<u32>,
    tensors: *const SfaTensors,
    cache: *const SfaCache,
) -> Result<()> {
    let device = layer.backend().device();
    // SAFETY: promised by the caller.
    let (tensors, planes) = unsafe { (SfaTensors::read("tensors", tensors)?, Planes::read(cache, device)?) };
    // SAFETY: promised by the caller.
    let argument =
        |name, tensor: SfaTensor| unsafe { tensor.view(name, device) }.map(|view| Argument { name, view });
    let q_nope = argument("q_nope", tensors.q_nope)?;
    let q_rope = argument("q_rope", tensors.q_rope)?.view;
    let kv_latent = argument("kv_latent", tensors.kv_latent)?;
    let k_rope = argument("k_rope", tensors.k_rope)?.view;
    let index_q = argument("index_q", tensors.index_q)?;
    let index_k = argument("index_k", tensors.index_k)?;
    let weights = argument("index_weights", tensors.index_weights)?;
    let q_scale = argument("index_q_scale", tensors.index_q_scale)?;
    let topk = argument("topk", tensors.topk)?;
    let out = argument("out", tensors.out)?;

    let cache = planes.cache();
    let index_queries = || {
        let q = index_q.needed()?;
        let weights = weights.needed()?;
        Ok::<_, Error>(
            q_scale
                .view
                .map_or(IndexQueries::new(q, weights), |scales| IndexQueries::quantized(q, scales, weights)),
        )
    };
    let new_tokens =
        || kv_latent.needed().map(|kv_latent| NewTokens { kv_latent, k_rope, index_key: index_k.view });

    match stage {
        Some(SFA_STAGE_EXCHANGE) => layer.exchange(&new_tokens()?),
        Some(SFA_STAGE_WRITE) => layer.write(&new_tokens()?, &cache),
        Some(SFA_STAGE_SELECT) => layer.select_with(&index_queries()?, &cache, topk.needed()?),
        Some(SFA_STAGE_REMAP) => layer.remap(topk.needed()?),
        Some(SFA_STAGE_ATTEND) => {
            layer.attend(q_nope.needed()?, q_rope, &cache, topk.needed()?, out.needed()?)
        }
        Some(SFA_STAGE_MERGE) => layer.merge(out.needed()?),
        Some(SFA_STAGE_SEND_HISTORY) => layer.send_history(&cache),
        Some(SFA_STAGE_SEND_QUERIES) => layer.send_queries(q_nope.needed()?, q_rope),
        Some(code) => Err(unknown("stage", code, "SFA_STAGE_")),
        None => {
            let selects = [index_q, index_k, weights, q_scale].iter().any(|tensor| tensor.view.is_some());
            let mut arguments =
                Arguments::new(q_nope.needed()?, q_rope, &cache, topk.needed()?, out.needed()?);
            if selects {
                arguments = arguments.with_indexer(index_queries()?);
            }
            if !layer.config().host_writes_cache {
                arguments = arguments.with_new_tokens(new_tokens()?);
            }
            layer.forward_with(&arguments)
        }
    }
}

/// Runs one layer of the active step. Every rank of the pipeline stage must call it, even one without tokens.
/// On an NPU it only queues the work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_layer_forward(
    layer: Option<&mut SfaLayer>,
    tensors: *const SfaTensors,
    cache: *const SfaCache,
) -> SfaStatus {
    // SAFETY: the module's contract.
    guard(|| unsafe { run(&mut required("layer", layer)?.0, None, tensors, cache) })
}

/// Runs one `SFA_STAGE_` of `sfa_layer_forward`, for a program that does other work between them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_layer_stage(
    layer: Option<&mut SfaLayer>,
    stage: u32,
    tensors: *const SfaTensors,
    cache: *const SfaCache,
) -> SfaStatus {
    // SAFETY: the module's contract.
    guard(|| unsafe { run(&mut required("layer", layer)?.0, Some(stage), tensors, cache) })
}
