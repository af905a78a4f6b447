//! A model's attention shapes, by name or from its Hugging Face `config.json`.

use serde::de::DeserializeOwned;
use serde_json::{Map, Number, Value};

use super::{AttentionShape, MAX_POSITIONS, MAX_TOPK, MAX_WIDTH};
use crate::error::{Error, Result, ensure, ensure_size};

const MAX_LAYERS: usize = 4096;

/// What the sparse attention layers of a model look like.
#[derive(Clone, Debug, PartialEq)]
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
        let (shape, indexer_layers, max_context) = match name.to_lowercase().as_str() {
            "deepseek-v3.2" => (deepseek, vec![true; 61], 163_840),
            "glm-5" => (glm, vec![true; 78], 202_752),
            "glm-5.2" => (glm, periodic_indexers(78, 4, 3), 1 << 20),
            _ => {
                let known = Self::NAMES.join(", ");
                return Err(Error::invalid("model", format_args!("expected one of {known}; got `{name}`")));
            }
        };
        Ok(Self { shape, indexer_layers, max_context: Some(max_context) })
    }

    /// Reads the text of a Hugging Face `config.json`, or its `text_config` if it has one.
    ///
    /// Refuses by name the kinds of sparse attention that this crate does not compute.
    pub fn from_config_json(text: &str) -> Result<Self> {
        let root: Map<String, Value> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| Error::invalid("config.json", format_args!("is not a JSON object: {error}")))?;
        let root = Section { prefix: String::new(), fields: &root };
        let config = root.section("text_config")?.unwrap_or(root);
        config.refuse_other_designs()?;
        let topk = config.size("index_topk", 1, MAX_TOPK)?;
        let rope_dim = config.size("qk_rope_head_dim", 0, MAX_WIDTH)?;
        let head_dim = config.size("qk_nope_head_dim", 1, MAX_WIDTH)? + rope_dim;
        let shape = AttentionShape {
            heads: config.size("num_attention_heads", 1, MAX_WIDTH)?,
            latent_dim: config.size("kv_lora_rank", 1, MAX_WIDTH)?,
            rope_dim,
            index_heads: config.size("index_n_heads", 1, MAX_WIDTH)?,
            index_dim: config.size("index_head_dim", 1, MAX_WIDTH)?,
            topk,
            scale: softmax_scale(head_dim, config.rope_mscale()?),
        };
        shape.check()?;
        let max_context = config.whole("max_position_embeddings")?.map(|len| len.min(MAX_POSITIONS));
        Ok(Self { shape, indexer_layers: config.indexer_layers()?, max_context })
    }
}

fn softmax_scale(head_dim: usize, mscale: f64) -> f32 {
    (mscale * mscale / (head_dim as f64).sqrt()) as f32
}

fn yarn_mscale(factor: f64, mscale_all_dim: f64) -> f64 {
    1.0 + 0.1 * mscale_all_dim * factor.max(1.0).ln()
}

/// The layers below `offset` select, and then every `frequency`-th.
fn periodic_indexers(layers: usize, frequency: usize, offset: usize) -> Vec<bool> {
    (0..layers).map(|layer| (layer + 1).saturating_sub(offset).is_multiple_of(frequency)).collect()
}

/// One object of a `config.json`. Most of its keys are not ours, so only near misses count as misspelt.
struct Section<'a> {
    prefix: String,
    fields: &'a Map<String, Value>,
}

impl<'a> Section<'a> {
    fn path(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    fn value(&self, key: &str) -> Result<Option<&'a Value>> {
        if let Some(value) = self.fields.get(key) {
            return Ok(Some(value).filter(|value| !value.is_null()));
        }
        let letters = |key: &str| key.replace(['_', '-', ' '], "").to_lowercase();
        let is_near = |other: &&String| strsim::osa_distance(&letters(other), &letters(key)) <= 1;
        match self.fields.keys().find(is_near) {
            Some(other) => {
                Err(Error::invalid(self.path(other), format_args!("looks like a misspelt `{key}`")))
            }
            None => Ok(None),
        }
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.value(key)?
            .map(T::deserialize)
            .transpose()
            .map_err(|error| Error::invalid(self.path(key), error))
    }

    fn section(&self, key: &str) -> Result<Option<Self>> {
        let Some(value) = self.value(key)? else { return Ok(None) };
        let fields = value.as_object().ok_or_else(|| Error::invalid(self.path(key), "must be an object"))?;
        Ok(Some(Self { prefix: self.path(key) + ".", fields }))
    }

    fn whole(&self, key: &str) -> Result<Option<usize>> {
        let Some(number) = self.get::<Number>(key)?.and_then(|number| number.as_f64()) else {
            return Ok(None);
        };
        ensure!(
            number >= 0.0 && number.fract() == 0.0,
            self.path(key),
            "must be a whole number, got {number}"
        );
        Ok(Some(number as usize))
    }

    fn size(&self, key: &str, min: usize, max: usize) -> Result<usize> {
        let missing = "is missing; expected the config.json of a model with DeepSeek sparse attention";
        let size = self.whole(key)?.ok_or_else(|| Error::invalid(self.path(key), missing))?;
        ensure!((min..=max).contains(&size), self.path(key), "must be from {min} to {max}, got {size}");
        Ok(size)
    }

    fn refuse_other_designs(&self) -> Result<()> {
        let refuse = |what: String| {
            let remedy =
                "the model must select single tokens from one index key a token, as DeepSeek-V3.2 does";
            Err(Error::unsupported(what, remedy))
        };
        // transformers pools 16 keys in this family unless the file says otherwise.
        let pools_by_default =
            self.get::<String>("model_type")?.is_some_and(|name| name.starts_with("glm5_next"));
        let pool = self.whole("index_kpool")?.unwrap_or(if pools_by_default { 16 } else { 1 });
        if pool > 1 {
            return refuse(format!("a model with pooled index keys ({} = {pool})", self.path("index_kpool")));
        }
        for key in ["compress_ratios", "compress_rates"] {
            if self.fields.get(key).is_some_and(|value| !value.is_null()) {
                return refuse(format!("a model with compressed keys ({})", self.path(key)));
            }
        }
        if self.fields.get("dsa_config").is_some_and(Value::is_object) {
            return refuse(format!("Kimi's sparse attention ({})", self.path("dsa_config")));
        }
        Ok(())
    }

    /// YaRN's factor on queries and keys. transformers 5 renamed `rope_scaling` to `rope_parameters`.
    fn rope_mscale(&self) -> Result<f64> {
        let Some(rope) = self.section("rope_scaling")?.or(self.section("rope_parameters")?) else {
            return Ok(1.0);
        };
        let kind = rope.get::<String>("rope_type")?.or(rope.get("type")?);
        match (kind.as_deref(), rope.get("mscale_all_dim")?) {
            (None | Some("default"), _) | (_, None) => Ok(1.0),
            (_, Some(mscale_all_dim)) => {
                let factor =
                    rope.get("factor")?.ok_or_else(|| Error::invalid(rope.path("factor"), "is missing"))?;
                Ok(yarn_mscale(factor, mscale_all_dim))
            }
        }
    }

    fn indexer_layers(&self) -> Result<Vec<bool>> {
        let layers = self.size("num_hidden_layers", 1, MAX_LAYERS)?;
        let kinds = [("full", true), ("F", true), ("shared", false), ("S", false)];
        let mut indexers = if let Some(listed) = self.per_layer("indexer_types", layers, &kinds)? {
            listed
        } else if let Some(listed) = self.per_layer("index_topk_pattern", layers, &kinds)? {
            listed
        } else {
            let frequency = self.whole("index_topk_freq")?.unwrap_or(1);
            ensure_size(&self.path("index_topk_freq"), frequency, MAX_LAYERS)?;
            periodic_indexers(layers, frequency, self.whole("index_skip_topk_offset")?.unwrap_or(2))
        };
        let kinds = [
            ("indexed_attention", true),
            ("deepseek_sparse_attention", true),
            ("full_attention", true),
            ("linear_attention", false),
        ];
        if let Some(sparse) = self.per_layer("layer_types", layers, &kinds)? {
            indexers =
                indexers.into_iter().zip(sparse).filter_map(|(has, sparse)| sparse.then_some(has)).collect();
        }
        ensure!(!indexers.is_empty(), self.path("layer_types"), "has no sparse attention layer");
        ensure!(indexers[0], self.path("indexer_types"), "the first layer has no earlier top-k to share");
        Ok(indexers)
    }

    /// A list with one of `kinds` for each layer, or a string with a letter for each.
    fn per_layer(&self, key: &str, layers: usize, kinds: &[(&str, bool)]) -> Result<Option<Vec<bool>>> {
        let entries: Vec<String> = match self.value(key)? {
            None => return Ok(None),
            Some(Value::String(letters)) => letters.chars().take(2 * MAX_LAYERS).map(String::from).collect(),
            Some(_) => self.get(key)?.unwrap_or_default(),
        };
        let count = entries.len();
        ensure!(
            count == layers,
            self.path(key),
            "must have an entry for each of {layers} layers, got {count}"
        );
        let meaning = |entry: &String| {
            kinds.iter().find(|(name, _)| name == entry).map(|&(_, flag)| flag).ok_or_else(|| {
                let names = kinds.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", ");
                Error::unsupported(
                    format_args!("`{entry}` in {}", self.path(key)),
                    format_args!("expected {names}"),
                )
            })
        };
        entries.iter().map(meaning).collect::<Result<_>>().map(Some)
    }
}
