//! A model's attention shapes, by name or from its Hugging Face `config.json`.

mod config_file;
mod formulas;
mod linear_attention;
mod other_keys;
mod section;

use super::{AttentionShape, LayerConfig, Limits};
use crate::error::{Error, Result};
use crate::memory::DType;
use crate::topology::Topology;
use formulas::{periodic_indexers, softmax_scale, yarn_mscale};
pub(crate) use linear_attention::LinearAttention;

/// What the sparse attention layers of a model look like.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// The sizes of each layer.
    pub shape: AttentionShape,
    /// The consecutive tokens that share one indexer key. The shape does not carry it, so make the layer's
    /// configuration with [`layer_config`](Self::layer_config).
    pub index_pool: usize,
    /// For each sparse attention layer, whether it has an indexer. One without reuses the last top-k.
    ///
    /// Linear attention layers and multi-token prediction layers are not listed.
    pub indexer_layers: Vec<bool>,
    /// The longest request, where the model states it.
    pub max_context: Option<usize>,
    /// The `model_type` of its `config.json`.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub(crate) model_type: Option<String>,
    /// Set for GLM-5.3-Flash's family alone.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub(crate) linear_attention: Option<LinearAttention>,
}

/// Models with the same sparse layers are equal, whatever their type is called.
impl PartialEq for Model {
    fn eq(&self, other: &Self) -> bool {
        let Self { shape, index_pool, indexer_layers, max_context, model_type: _, linear_attention: _ } =
            self;
        *shape == other.shape
            && *index_pool == other.index_pool
            && *indexer_layers == other.indexer_layers
            && *max_context == other.max_context
    }
}

impl Model {
    /// The names that [`named`](Self::named) knows.
    pub const NAMES: &[&str] = &["deepseek-v3.2", "glm-5", "glm-5.2", "glm-5.3-flash"];

    /// One of [`NAMES`](Self::NAMES), in any case.
    pub fn named(name: &str) -> Result<Self> {
        let shape = |heads, index_heads, scale| AttentionShape {
            heads,
            latent_dim: 512,
            rope_dim: 64,
            index_heads,
            index_dim: 128,
            topk: 2048,
            scale,
        };
        let deepseek = shape(128, 64, softmax_scale(128 + 64, yarn_mscale(40.0, 1.0)));
        let glm = shape(64, 32, softmax_scale(192 + 64, 1.0));
        let model = |model_type: &str, shape, indexer_layers, max_context| Self {
            shape,
            index_pool: 1,
            indexer_layers,
            max_context: Some(max_context),
            model_type: Some(model_type.to_owned()),
            linear_attention: None,
        };
        match name.to_lowercase().as_str() {
            "deepseek-v3.2" => Ok(model("deepseek_v32", deepseek, vec![true; 61], 163_840)),
            "glm-5" => Ok(model("glm_moe_dsa", glm, vec![true; 78], 202_752)),
            "glm-5.2" => Ok(model("glm_moe_dsa", glm, periodic_indexers(78, 4, 3), 1 << 20)),
            "glm-5.3-flash" => {
                // Every fourth of its 45 layers is sparse. The others are linear attention.
                let shape = AttentionShape { rope_dim: 0, scale: softmax_scale(256, 1.0), ..glm };
                Ok(Self {
                    index_pool: 4,
                    linear_attention: Some(LinearAttention::GLM_5_3_FLASH),
                    ..model("glm5_next_text", shape, vec![true; 11], 1 << 20)
                })
            }
            _ => {
                let known = Self::NAMES.join(", ");
                Err(Error::invalid("model", format_args!("expected one of {known}; got `{name}`")))
            }
        }
    }

    /// [`LayerConfig::new`] with the model's shape and its pool size.
    pub fn layer_config(&self, topology: Topology, dtype: DType, limits: Limits) -> LayerConfig {
        LayerConfig { index_pool: self.index_pool, ..LayerConfig::new(topology, self.shape, dtype, limits) }
    }

    /// Reads the text of a Hugging Face `config.json`, or its `text_config` if it has one.
    ///
    /// Refuses by name the kinds of sparse attention that this crate does not compute. An unknown model type, or
    /// an unknown key that looks like attention's, is a warning in the [`log`].
    pub fn from_config_json(text: &str) -> Result<Self> {
        let (model, warnings) = Self::with_warnings(text)?;
        warnings.iter().for_each(|warning| log::warn!("config.json: {warning}"));
        Ok(model)
    }

    /// [`from_config_json`](Self::from_config_json) for the C and Python fronts, which have no log.
    #[doc(hidden)]
    pub fn with_warnings(text: &str) -> Result<(Self, Vec<String>)> {
        config_file::read(text)
    }
}
