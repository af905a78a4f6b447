//! Layer shapes, given by hand or read from a model's configuration.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::{Growing, create, growing, required, text, write_array};
use super::{SfaStatus, destroy, guard};
use crate::plan::{AttentionShape, Model};

/// A model's attention layers.
pub struct SfaModel(Model);

/// The sizes of one attention layer, before any split. There are no defaults.
#[repr(C)]
pub struct SfaShape {
    pub struct_size: usize,
    /// H, over all TP ranks.
    pub heads: usize,
    /// Dc, `kv_lora_rank`.
    pub latent_dim: usize,
    /// Dr, `qk_rope_head_dim`. May be 0.
    pub rope_dim: usize,
    /// Hi. Every rank has all indexer heads.
    pub index_heads: usize,
    /// Di.
    pub index_dim: usize,
    /// K.
    pub topk: usize,
    /// The factor on attention logits.
    pub scale: f32,
}

growing!(SfaShape);

impl From<SfaShape> for AttentionShape {
    fn from(shape: SfaShape) -> Self {
        let SfaShape { heads, latent_dim, rope_dim, index_heads, index_dim, topk, scale, .. } = shape;
        Self { heads, latent_dim, rope_dim, index_heads, index_dim, topk, scale }
    }
}

/// A model by name, such as "deepseek-v3.2" or "glm-5".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_model_named(
    name: *const c_char,
    out: Option<&mut MaybeUninit<*mut SfaModel>>,
) -> SfaStatus {
    // SAFETY: the module's contract.
    guard(|| create(out, || Model::named(unsafe { text("name", name) }?).map(SfaModel)))
}

/// A model from the text of its `config.json`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_model_from_json(
    json: *const c_char,
    out: Option<&mut MaybeUninit<*mut SfaModel>>,
) -> SfaStatus {
    // SAFETY: the module's contract.
    guard(|| create(out, || Model::from_config_json(unsafe { text("json", json) }?).map(SfaModel)))
}

#[unsafe(no_mangle)]
pub extern "C" fn sfa_model_destroy(model: Option<Box<SfaModel>>) {
    destroy(model);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_model_shape(model: Option<&SfaModel>, out: *mut SfaShape) -> SfaStatus {
    guard(|| {
        let AttentionShape { heads, latent_dim, rope_dim, index_heads, index_dim, topk, scale } =
            required("model", model)?.0.shape;
        let shape =
            SfaShape { struct_size: 0, heads, latent_dim, rope_dim, index_heads, index_dim, topk, scale };
        // SAFETY: the module's contract.
        unsafe { shape.write(out) }
    })
}

/// Lists, for each sparse attention layer, whether it has an indexer. The others reuse the latest top-k.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_model_indexer_layers(
    model: Option<&SfaModel>,
    out: *mut bool,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> SfaStatus {
    guard(|| {
        let layers = required("model", model)?.0.indexer_layers.iter().copied();
        // SAFETY: the module's contract.
        unsafe { write_array(layers, out, capacity, count) }
    })
}
