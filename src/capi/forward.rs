//! Running a layer, whole or a stage at a time.

use super::arguments::{Growing, growing, required, unknown};
use super::layer::SfaLayer;
use super::memory::{Planes, SfaCache, SfaTensor};
use super::{SfaStatus, guard};
use crate::error::{Error, Result};
use crate::layer::{IndexerInputs, Inputs, Layer, NewTokens};
use crate::memory::View;

/// Shares `kv_latent`, `k_rope` and `index_k` over the PCP group.
pub const SFA_STAGE_EXCHANGE: u32 = 0;
/// Writes the same tensors into the caches.
pub const SFA_STAGE_WRITE: u32 = 1;
/// Computes `topk` from `index_q` and `index_weights`.
pub const SFA_STAGE_SELECT: u32 = 2;
/// Gives each shard its part of `topk`.
pub const SFA_STAGE_REMAP: u32 = 3;
/// Attends with `q_nope`, `q_rope` and `topk`, into `out`.
pub const SFA_STAGE_ATTEND: u32 = 4;
/// Completes `out` with the other shards' results.
pub const SFA_STAGE_MERGE: u32 = 5;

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
    /// [T,Di]
    pub index_k: SfaTensor,
    /// [T,Hi]
    pub index_weights: SfaTensor,
    /// int32 [T,K]: an output with an indexer. Without, it must still hold the latest selection.
    pub topk: SfaTensor,
    /// [T,H,Dc]: the output.
    pub out: SfaTensor,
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
    let (q_nope, q_rope) = (argument("q_nope", tensors.q_nope)?, argument("q_rope", tensors.q_rope)?.view);
    let (kv_latent, k_rope) =
        (argument("kv_latent", tensors.kv_latent)?, argument("k_rope", tensors.k_rope)?.view);
    let (index_q, index_k) = (argument("index_q", tensors.index_q)?, argument("index_k", tensors.index_k)?);
    let weights = argument("index_weights", tensors.index_weights)?;
    let (topk, out) = (argument("topk", tensors.topk)?, argument("out", tensors.out)?);

    let (unused, cache) = (View::of_bytes(&[]), planes.cache());
    let new_tokens =
        || kv_latent.needed().map(|kv_latent| NewTokens { kv_latent, k_rope, index_key: index_k.view });

    match stage {
        Some(SFA_STAGE_EXCHANGE) => layer.exchange(&new_tokens()?),
        Some(SFA_STAGE_WRITE) => layer.write(&new_tokens()?, &cache),
        Some(SFA_STAGE_SELECT) => layer.select(index_q.needed()?, weights.needed()?, &cache, topk.needed()?),
        Some(SFA_STAGE_REMAP) => layer.remap(topk.needed()?),
        Some(SFA_STAGE_ATTEND) => {
            layer.attend(q_nope.needed()?, q_rope, &cache, topk.needed()?, out.needed()?)
        }
        Some(SFA_STAGE_MERGE) => layer.merge(out.needed()?),
        Some(code) => Err(unknown("stage", code, "SFA_STAGE_")),
        None => {
            let writes = !layer.config().host_writes_cache;
            let written = |tensor: Argument<'static>| if writes { tensor.needed() } else { Ok(unused) };
            let indexer = match [index_q, index_k, weights].iter().any(|tensor| tensor.view.is_some()) {
                true => Some(IndexerInputs {
                    q: index_q.needed()?,
                    key: written(index_k)?,
                    weights: weights.needed()?,
                }),
                false => None,
            };
            let inputs =
                Inputs { q_nope: q_nope.needed()?, q_rope, kv_latent: written(kv_latent)?, k_rope, indexer };
            layer.forward(&inputs, &cache, topk.needed()?, out.needed()?)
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
