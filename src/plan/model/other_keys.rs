//! Judges the keys of a `config.json` that give no shape: is the attention that they describe still ours?

use serde_json::Value;
use serde_json::value::RawValue;

use super::section::Section;
use crate::error::{Error, Result};

/// The model types whose attention has been compared with ours.
const KNOWN_TYPES: &[&str] =
    &["deepseek_v32", "deepseek_v3", "glm_moe_dsa", "glm5_next", "glm5_next_text", "axk2", "hy_v4"];

/// The keys that are read, and without which the model would silently be another. A near miss is refused.
const DECISIVE_KEYS: &[&str] = &[
    "num_hidden_layers",
    "num_attention_heads",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "index_n_heads",
    "index_head_dim",
    "index_topk",
    "index_kpool",
    "index_kpool_always_select_tail",
    "indexer_types",
    "index_topk_pattern",
    "index_topk_freq",
    "index_skip_topk_offset",
    "rope_scaling",
    "rope_parameters",
];
/// The other keys that are read. A near miss may be a key of its own, so it gets a warning.
const MINOR_KEYS: &[&str] = &["model_type", "text_config", "layer_types", "max_position_embeddings"];

/// Keys that look like attention's, but concern only the projections, training or the host program.
const HARMLESS_KEYS: &[&str] = &[
    "_attn_implementation",
    "_attn_implementation_autoset",
    "attention_bias",
    "attention_dropout",
    "attn_implementation",
    "index_k_norm_type",
    "index_kpool_compress",
    "index_share_for_mtp_iteration",
    "indexer_norm_eps",
    "indexer_rope_interleave",
    "learnable_sink_init",
    "linear_attn_config",
    "mla_use_nope",
    "qk_head_dim",
];

/// The words that stand beside `sink` in the spellings of an attention sink, such as `param_sink_number` and
/// `add_swa_attention_sink_bias`. Any other word means another kind of sink, as in `shared_expert_sink`.
const SINK_WORDS: &str = "sink sinks attention attn swa full index indexer learnable learned param add use has \
                          enable enabled num number n size len token tokens bias logit logits init";
/// The words of a count of forced tokens, such as `index_init_tokens` and `sparse_local_block`.
const FORCED_ENDS: &str = "init initial first local last recent";
const FORCED_UNITS: &str = "token tokens block blocks window";
const FORCED_QUALIFIERS: &str = "index indexer sparse dsa topk force forced keep num n size";

/// A key as its lower-case words.
struct Words(Vec<String>);

impl Words {
    fn of(key: &str) -> Self {
        Self(key.split(['_', '-', ' ']).filter(|word| !word.is_empty()).map(str::to_lowercase).collect())
    }

    fn any_in(&self, list: &str) -> bool {
        self.0.iter().any(|word| lists(list, word))
    }

    fn all_in(&self, vocabulary: &[&str]) -> bool {
        self.0.iter().all(|word| vocabulary.iter().any(|list| lists(list, word)))
    }

    fn name_a_sink(&self) -> bool {
        self.any_in("sink sinks") && self.all_in(&[SINK_WORDS])
    }

    fn name_forced_tokens(&self) -> bool {
        self.any_in(FORCED_ENDS)
            && self.any_in(FORCED_UNITS)
            && self.all_in(&[FORCED_ENDS, FORCED_UNITS, FORCED_QUALIFIERS])
    }

    fn look_like_attention(&self) -> bool {
        // These are attention's only as the first word: compare `image_token_index` and `decoder_sparse_step`.
        let prefixes = "index indexer sparse dsa mla qk kv cli";
        self.0.first().is_some_and(|first| lists(prefixes, first))
            || self.any_in("attention attn sink sinks window softmax softcap softcapping")
    }
}

fn lists(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

/// Whether a value switches something on. One that cannot be read, such as an infinity, does.
fn is_on(value: &RawValue) -> bool {
    fn truth(value: &Value) -> bool {
        match value {
            Value::Null => false,
            Value::Bool(on) => *on,
            Value::Number(number) => number.as_f64() != Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => items.iter().any(truth),
            Value::Object(entries) => entries.values().any(truth),
        }
    }
    serde_json::from_str(value.get()).map_or(true, |value| truth(&value))
}

pub(super) fn other_design(what: &str, cause: &str) -> Error {
    let remedy = "the model must select tokens as DeepSeek-V3.2 does, or pools of tokens as GLM-5.3-Flash does, \
                  and take a plain softmax over them";
    Error::unsupported(format_args!("a model with {what} ({cause})"), remedy)
}

/// Refuses the attention that this crate does not compute, in `section` and in its objects of attention settings.
pub(super) fn refuse_other_designs(section: &Section<'_>) -> Result<()> {
    refuse_keys(section)?;
    for key in section.entries.keys().filter(|key| Words::of(key).look_like_attention()) {
        if let Ok(Some(settings)) = section.child(key) {
            refuse_keys(&settings)?;
        }
    }
    Ok(())
}

fn refuse_keys(section: &Section<'_>) -> Result<()> {
    // Hy4 has a sink unless the file switches it off, and transformers saves only its initial value.
    let sink_by_default = section.entries.get("learnable_sink").is_none_or(|&value| is_on(value));
    for (key, &value) in &section.entries {
        let words = Words::of(key);
        let what = match (key.as_str(), value.get()) {
            (_, "null") => continue,
            ("compress_ratios" | "compress_rates", _) => "compressed keys",
            ("dsa_config", text) if text.starts_with('{') => "Kimi's sparse attention",
            ("learnable_sink_init", _) | ("model_type", r#""hy_v4""#) if sink_by_default => {
                "an attention sink"
            }
            ("learnable_sink_init", _) => continue,
            ("softmax_type", r#""learnable""# | r#""off-by-one""#) => "an attention sink",
            _ if words.name_a_sink() && is_on(value) => "an attention sink",
            _ if words.name_forced_tokens() && is_on(value) => "forced first or last tokens",
            _ => continue,
        };
        return Err(other_design(what, &causes(section, key)));
    }
    Ok(())
}

/// `key` and the keys of its kind, as a model may force both its first and its last tokens.
fn causes(section: &Section<'_>, key: &str) -> String {
    let is_cause = |(other, value): &(&String, &&RawValue)| {
        *other == key || (Words::of(other).name_forced_tokens() && is_on(value))
    };
    let paths: Vec<_> = section.entries.iter().filter(is_cause).map(|(key, _)| section.path(key)).collect();
    paths.join(", ")
}

/// The key of `section` that is one slip away from `key`, if `key` itself is absent.
fn near_miss<'a>(section: &'a Section<'_>, key: &str) -> Option<&'a String> {
    let letters = Words::of(key).0.concat();
    let is_near = |other: &&String| strsim::osa_distance(&Words::of(other).0.concat(), &letters) <= 1;
    section.entries.keys().filter(|_| !section.entries.contains_key(key)).find(is_near)
}

pub(super) fn refuse_misspelt(section: &Section<'_>, key: &str) -> Result<()> {
    match near_miss(section, key) {
        Some(other) => {
            Err(Error::invalid(section.path(other), format_args!("looks like a misspelt `{key}`")))
        }
        None => Ok(()),
    }
}

/// Refuses a misspelt key, and returns a warning for whatever else may mean another attention than ours.
pub(super) fn check_unknown(section: &Section<'_>, model_type: Option<&str>) -> Result<Vec<String>> {
    DECISIVE_KEYS.iter().try_for_each(|key| refuse_misspelt(section, key))?;
    let mut warnings = Vec::new();
    if let Some(name) = model_type.filter(|name| !KNOWN_TYPES.contains(name)) {
        let path = section.path("model_type");
        warnings.push(format!("{path}: `{name}` is unknown; its attention is taken to be DeepSeek-V3.2's"));
    }
    for key in MINOR_KEYS {
        if let Some(other) = near_miss(section, key) {
            warnings.push(format!("{}: is ignored, but looks like a misspelt `{key}`", section.path(other)));
        }
    }
    for (key, &value) in &section.entries {
        let is_known = DECISIVE_KEYS.contains(&key.as_str()) || HARMLESS_KEYS.contains(&key.as_str());
        if !is_known && Words::of(key).look_like_attention() && is_on(value) {
            let path = section.path(key);
            warnings
                .push(format!("{path}: is unknown and ignored, but looks like a setting of the attention"));
        }
    }
    Ok(warnings)
}
