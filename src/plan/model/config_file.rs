//! Reads a model's shapes from its Hugging Face `config.json`.

use std::ops::RangeInclusive;

use serde::Deserialize;
use serde_json::Number;

use super::formulas::{periodic_indexers, softmax_scale, yarn_mscale};
use super::other_keys::{check_unknown, other_design, refuse_misspelt, refuse_other_designs};
use super::section::{Section, replace_non_finite};
use super::{LinearAttention, Model};
use crate::error::{Error, Result, ensure};
use crate::plan::{AttentionShape, MAX_INDEX_POOL, MAX_POSITIONS, MAX_TOPK, MAX_WIDTH};

const MAX_LAYERS: usize = 4096;

/// Each name, and whether it means that the layer selects its own top-k.
const INDEXER_KINDS: &[(&str, bool)] = &[("full", true), ("F", true), ("shared", false), ("S", false)];
/// Each name, and whether it means sparse attention.
const LAYER_KINDS: &[(&str, bool)] = &[
    ("indexed_attention", true),
    ("deepseek_sparse_attention", true),
    ("full_attention", true),
    ("linear_attention", false),
];

/// The keys that we read. A missing one and a null are the same.
#[derive(Deserialize)]
struct Keys {
    model_type: Option<String>,
    num_hidden_layers: Option<Number>,
    num_attention_heads: Option<Number>,
    kv_lora_rank: Option<Number>,
    qk_nope_head_dim: Option<Number>,
    qk_rope_head_dim: Option<Number>,
    index_n_heads: Option<Number>,
    index_head_dim: Option<Number>,
    index_topk: Option<Number>,
    index_kpool: Option<Number>,
    index_kpool_always_select_tail: Option<bool>,
    index_topk_freq: Option<Number>,
    index_skip_topk_offset: Option<Number>,
    index_topk_pattern: Option<PerLayer>,
    indexer_types: Option<PerLayer>,
    layer_types: Option<PerLayer>,
    max_position_embeddings: Option<Number>,
}

#[derive(Deserialize)]
struct TypeKey {
    model_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of names, or a string with a letter for each layer")]
enum PerLayer {
    Names(Vec<String>),
    Letters(String),
}

#[derive(Deserialize)]
struct Rope {
    rope_type: Option<String>,
    /// The older name of `rope_type`. Files may have both.
    r#type: Option<String>,
    factor: Option<f64>,
    mscale_all_dim: Option<f64>,
}

/// The model, and the warnings about its file.
pub(super) fn read(text: &str) -> Result<(Model, Vec<String>)> {
    let text = replace_non_finite(text.trim_start_matches('\u{feff}'));
    let root = Section::root(&text)?;
    let nested = root.child("text_config")?;
    let section = nested.as_ref().unwrap_or(&root);
    nested.iter().chain([&root]).try_for_each(refuse_other_designs)?;

    let keys: Keys = section.parse()?;
    let outer_type = root.parse::<TypeKey>()?.model_type;
    let model_type = keys.model_type.clone().or(outer_type);
    let warnings = check_unknown(section, keys.model_type.as_deref())?;
    let file = ConfigFile { section, keys, model_type: model_type.as_deref() };
    let shape = file.shape()?;
    let max_context = section.whole_number("max_position_embeddings", &file.keys.max_position_embeddings)?;
    let model = Model {
        shape,
        index_pool: file.index_pool(shape.topk)?,
        indexer_layers: file.indexer_layers()?,
        max_context: max_context.map(|len| len.min(MAX_POSITIONS)),
        linear_attention: file.is_hybrid_glm().then(|| LinearAttention::read(section)).transpose()?,
        model_type,
    };
    Ok((model, warnings))
}

struct ConfigFile<'a> {
    section: &'a Section<'a>,
    keys: Keys,
    /// The section's own, or else that of the whole file.
    model_type: Option<&'a str>,
}

impl ConfigFile<'_> {
    fn required(&self, key: &str, value: &Option<Number>, range: RangeInclusive<usize>) -> Result<usize> {
        let missing = "is missing; expected the config.json of a model with DeepSeek sparse attention";
        self.section.size(key, value, range)?.ok_or_else(|| Error::invalid(self.section.path(key), missing))
    }

    /// Whether it is of GLM-5.3-Flash's family, whose keys have other defaults in transformers.
    fn is_hybrid_glm(&self) -> bool {
        self.model_type.is_some_and(|name| name.starts_with("glm5_next"))
    }

    fn index_pool(&self, topk: usize) -> Result<usize> {
        let pool = match &self.keys.index_kpool {
            None if self.is_hybrid_glm() => 16,
            None => 1,
            given => self.required("index_kpool", given, 0..=MAX_INDEX_POOL)?.max(1),
        };
        ensure!(
            topk.is_multiple_of(pool),
            self.section.path("index_topk"),
            "must be whole pools of index_kpool = {pool} tokens, got {topk}"
        );
        if pool > 1 && self.keys.index_kpool_always_select_tail == Some(false) {
            let cause = format!("{} is false", self.section.path("index_kpool_always_select_tail"));
            return Err(other_design("pooled index keys that leave out the unfinished pool", &cause));
        }
        Ok(pool)
    }

    fn shape(&self) -> Result<AttentionShape> {
        let keys = &self.keys;
        let topk = self.required("index_topk", &keys.index_topk, 1..=MAX_TOPK)?;
        let rope_dim = self.required("qk_rope_head_dim", &keys.qk_rope_head_dim, 0..=MAX_WIDTH)?;
        let nope_dim = self.required("qk_nope_head_dim", &keys.qk_nope_head_dim, 1..=MAX_WIDTH)?;
        let shape = AttentionShape {
            heads: self.required("num_attention_heads", &keys.num_attention_heads, 1..=MAX_WIDTH)?,
            latent_dim: self.required("kv_lora_rank", &keys.kv_lora_rank, 1..=MAX_WIDTH)?,
            rope_dim,
            index_heads: self.required("index_n_heads", &keys.index_n_heads, 1..=MAX_WIDTH)?,
            index_dim: self.required("index_head_dim", &keys.index_head_dim, 1..=MAX_WIDTH)?,
            topk,
            scale: softmax_scale(nope_dim + rope_dim, self.rope_mscale()?),
        };
        shape.check().map(|()| shape)
    }

    /// YaRN's factor on queries and keys. transformers 5 renamed `rope_scaling` to `rope_parameters`.
    fn rope_mscale(&self) -> Result<f64> {
        let Some(section) = self.section.child("rope_scaling")?.or(self.section.child("rope_parameters")?)
        else {
            return Ok(1.0);
        };
        refuse_misspelt(&section, "mscale_all_dim")?;
        let rope: Rope = section.parse()?;
        let kind = rope.rope_type.or(rope.r#type);
        if kind.is_none() {
            refuse_misspelt(&section, "rope_type").and(refuse_misspelt(&section, "type"))?;
        }
        match (kind.as_deref(), rope.mscale_all_dim) {
            (None | Some("default"), _) | (_, None) => Ok(1.0),
            (_, Some(mscale_all_dim)) => {
                let factor =
                    rope.factor.ok_or_else(|| Error::invalid(section.path("factor"), "is missing"))?;
                Ok(yarn_mscale(factor, mscale_all_dim))
            }
        }
    }

    /// In vllm-ascend the pattern or the frequency says which layers select. `indexer_types` only says which ones
    /// have an indexer's weights, so it decides here only when the file has neither.
    fn indexer_layers(&self) -> Result<Vec<bool>> {
        let layers = self.required("num_hidden_layers", &self.keys.num_hidden_layers, 1..=MAX_LAYERS)?;
        let is_sparse = match &self.keys.layer_types {
            None if self.is_hybrid_glm() => (0..layers).map(|layer| layer % 4 == 3).collect(),
            given => self.each_layer("layer_types", given, LAYER_KINDS, layers)?,
        };
        let has_weights =
            self.each_layer("indexer_types", &self.keys.indexer_types, INDEXER_KINDS, layers)?;
        let (rule, selects) = self.selection_rule(layers)?.unwrap_or(("indexer_types", has_weights.clone()));

        let mut indexers = Vec::new();
        for layer in (0..layers).filter(|&layer| is_sparse[layer]) {
            ensure!(
                has_weights[layer] || !selects[layer],
                self.section.path("indexer_types"),
                "layer {layer} is shared and has no indexer, but by `{rule}`, which vllm-ascend follows, it selects"
            );
            indexers.push(selects[layer]);
        }
        ensure!(!indexers.is_empty(), self.section.path("layer_types"), "has no sparse attention layer");
        ensure!(indexers[0], self.section.path(rule), "the first layer has no earlier top-k to share");
        Ok(indexers)
    }

    /// The key that says which layers select, and its answer for each.
    fn selection_rule(&self, layers: usize) -> Result<Option<(&'static str, Vec<bool>)>> {
        let keys = &self.keys;
        if let Some(pattern) = &keys.index_topk_pattern {
            let mut selects = self.meanings("index_topk_pattern", pattern, INDEXER_KINDS)?;
            // In vllm-ascend, layers past the pattern's end select.
            selects.resize(layers, true);
            return Ok(Some(("index_topk_pattern", selects)));
        }
        if keys.index_topk_freq.is_none() {
            return Ok(None);
        }
        let frequency = self.required("index_topk_freq", &keys.index_topk_freq, 1..=MAX_LAYERS)?;
        let offset =
            self.section.whole_number("index_skip_topk_offset", &keys.index_skip_topk_offset)?.unwrap_or(2);
        Ok(Some(("index_topk_freq", periodic_indexers(layers, frequency, offset))))
    }

    /// A list that must have an entry for each layer. Without the list, all are true.
    fn each_layer(
        &self,
        key: &str,
        list: &Option<PerLayer>,
        kinds: &[(&str, bool)],
        layers: usize,
    ) -> Result<Vec<bool>> {
        let Some(list) = list else { return Ok(vec![true; layers]) };
        let flags = self.meanings(key, list, kinds)?;
        let count = flags.len();
        ensure!(
            count == layers,
            self.section.path(key),
            "must have an entry for each of {layers} layers, got {count}"
        );
        Ok(flags)
    }

    fn meanings(&self, key: &str, list: &PerLayer, kinds: &[(&str, bool)]) -> Result<Vec<bool>> {
        let meaning = |entry: &str| {
            let kind = kinds.iter().find(|&&(name, _)| name == entry || name == entry.to_lowercase());
            kind.map(|&(_, flag)| flag).ok_or_else(|| {
                let names: Vec<_> = kinds.iter().map(|&(name, _)| name).collect();
                let what = format!("`{entry}` in {}", self.section.path(key));
                Error::unsupported(what, format_args!("expected {}", names.join(", ")))
            })
        };
        match list {
            PerLayer::Names(names) => names.iter().map(|name| meaning(name)).collect(),
            PerLayer::Letters(letters) => {
                letters.chars().map(|letter| meaning(&letter.to_string())).collect()
            }
        }
    }
}
