//! Layer shapes, given by hand or read from a model's configuration.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;

use super::arguments::{Growing, create, growing, required, text, write_array};
use super::{SfaStatus, c_string, destroy, guard};
use crate::error::Error;
use crate::plan::{AttentionShape, Model};

/// A model's attention layers.
pub struct SfaModel {
    model: Model,
    warnings: CString,
}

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

impl From<AttentionShape> for SfaShape {
    fn from(shape: AttentionShape) -> Self {
        let AttentionShape { heads, latent_dim, rope_dim, index_heads, index_dim, topk, scale } = shape;
        Self { struct_size: 0, heads, latent_dim, rope_dim, index_heads, index_dim, topk, scale }
    }
}

/// A model by name, such as "deepseek-v3.2" or "glm-5".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_model_named(
    name: *const c_char,
    out: Option<&mut MaybeUninit<*mut SfaModel>>,
) -> SfaStatus {
    guard(|| {
        create(out, || {
            // SAFETY: the module's contract.
            let model = Model::named(unsafe { text("name", name) }?)?;
            Ok(SfaModel { model, warnings: CString::default() })
        })
    })
}

/// A model from the text of its `config.json`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_model_from_json(
    json: *const c_char,
    out: Option<&mut MaybeUninit<*mut SfaModel>>,
) -> SfaStatus {
    guard(|| {
        create(out, || {
            // SAFETY: the module's contract.
            let (model, warnings) = Model::with_warnings(unsafe { text("json", json) }?)?;
            Ok(SfaModel { model, warnings: c_string(warnings.join("\n")) })
        })
    })
}

/// What its `config.json` has that may mean another attention than the layer's, a line each; "" for nothing and
/// for null. Show it to the user. The text lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn sfa_model_warnings(model: Option<&SfaModel>) -> *const c_char {
    model.map_or(c"".as_ptr(), |model| model.warnings.as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn sfa_model_destroy(model: Option<Box<SfaModel>>) {
    destroy(model);
}

/// Refuses a model with pooled index keys, which its shape alone does not describe.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_model_shape(model: Option<&SfaModel>, out: *mut SfaShape) -> SfaStatus {
    guard(|| {
        let model = &required("model", model)?.model;
        if model.index_pool > 1 {
            let what = "the shape alone of a model with pooled index keys";
            return Err(Error::unsupported(what, "call sfa_model_shape_and_pool"));
        }
        // SAFETY: the module's contract.
        unsafe { SfaShape::from(model.shape).write(out) }
    })
}

/// The shape of any model, and the `index_pool` for its `SfaLayerConfig`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_model_shape_and_pool(
    model: Option<&SfaModel>,
    out: *mut SfaShape,
    index_pool: Option<&mut MaybeUninit<usize>>,
) -> SfaStatus {
    guard(|| {
        let model = &required("model", model)?.model;
        required("index_pool", index_pool)?.write(model.index_pool);
        // SAFETY: the module's contract.
        unsafe { SfaShape::from(model.shape).write(out) }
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
        let layers = required("model", model)?.model.indexer_layers.iter().copied();
        // SAFETY: the module's contract.
        unsafe { write_array(layers, out, capacity, count) }
    })
}
