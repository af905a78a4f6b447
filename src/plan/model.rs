//! A model's attention shapes, by name or from its Hugging Face `config.json`.

mod config_file;
mod formulas;
mod other_keys;
mod section;

use super::AttentionShape;
use crate::error::{Error, Result};
use formulas::{periodic_indexers, softmax_scale, yarn_mscale};

/// What the sparse attention layers of a model look like.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// The sizes of each layer.
    pub shape: AttentionShape,
    /// For each sparse attention layer, whether it has an indexer. One without reuses the last top-k.
    ///
    /// Linear attention layers and multi-token prediction layers are not listed.
    pub indexer_layers: Vec<bool>,
    /// The longest request, where the model states it.
    pub max_context: Option<usize>,
    /// The `model_type` of its `config.json`.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub(crate) model_type: Option<String>,
}

/// Models with the same layers are equal, whatever their type is called.
impl PartialEq for Model {
    fn eq(&self, other: &Self) -> bool {
        let Self { shape, indexer_layers, max_context, model_type: _ } = self;
        *shape == other.shape && *indexer_layers == other.indexer_layers && *max_context == other.max_context
    }
}

impl Model {
    /// The names that [`named`](Self::named) knows.
    pub const NAMES: &[&str] = &["deepseek-v3.2", "glm-5", "glm-5.2"];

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
        let (model_type, shape, indexer_layers, max_context) = match name.to_lowercase().as_str() {
            "deepseek-v3.2" => ("deepseek_v32", deepseek, vec![true; 61], 163_840),
            "glm-5" => ("glm_moe_dsa", glm, vec![true; 78], 202_752),
            "glm-5.2" => ("glm_moe_dsa", glm, periodic_indexers(78, 4, 3), 1 << 20),
            _ => {
                let known = Self::NAMES.join(", ");
                return Err(Error::invalid("model", format_args!("expected one of {known}; got `{name}`")));
            }
        };
        Ok(Self {
            shape,
            indexer_layers,
            max_context: Some(max_context),
            model_type: Some(model_type.to_owned()),
        })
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
