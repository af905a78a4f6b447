//! The shell line that starts vllm-ascend with our plugin on one layout.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::error::{Error, Result};
use crate::memory::DType;
use crate::plan::{CacheFormat, Hardware, LayerConfig, Model, QuerySplit, Routes, TokenSplit};

/// Stands for the checkpoint where `--model` does not say where it is.
pub(super) const PLACEHOLDER: &str = "MODEL";

#[derive(Serialize)]
pub(super) struct Launch {
    /// The variables, then the options.
    flags: String,
    /// The same, with `vllm serve` and the checkpoint between them.
    pub command: String,
}

impl Launch {
    pub fn new(
        given_model: &Path,
        model: &Model,
        config: &LayerConfig,
        hardware: &HardwareName,
    ) -> Result<Self> {
        let variables = variables(model, config, hardware)?.join(" ");
        let options = options(config).join(" ");
        let checkpoint = match checkpoint(given_model) {
            Some(folder) => quoted("--model", &folder)?,
            None => PLACEHOLDER.to_owned(),
        };
        Ok(Self {
            flags: format!("{variables} {options}"),
            command: format!("{variables} vllm serve {checkpoint} {options}"),
        })
    }
}

fn variables(model: &Model, config: &LayerConfig, hardware: &HardwareName) -> Result<Vec<String>> {
    let mut variables = vec!["ASCEND_SFA_ENABLE=1".to_owned()];
    match config.topology.indexer_shards() {
        1 => {}
        // vllm-ascend shards that model's indexer cache unasked.
        _ if model.linear_attention.is_some() => {}
        shards if shards == config.topology.dcp() => variables.push("ASCEND_SFA_INDEXER_SHARDS=0".to_owned()),
        shards => variables.push(format!("ASCEND_SFA_INDEXER_SHARDS={shards}")),
    }
    if config.routing.routes != Routes::default() {
        variables.push(format!("ASCEND_SFA_ROUTES={}", config.routing.routes));
    }
    if config.routing.query_split != QuerySplit::default() {
        variables.push(format!("ASCEND_SFA_QUERY_SPLIT={}", config.routing.query_split));
    }
    if config.token_split != TokenSplit::default() {
        variables.push(format!("ASCEND_SFA_TOKEN_SPLIT={}", config.token_split));
    }
    if let Some(bytes) = config.workspace_bytes {
        variables.push(format!("ASCEND_SFA_WORKSPACE={bytes}"));
    }
    if let Some(name_or_path) = &hardware.0 {
        variables.push(format!("ASCEND_SFA_HARDWARE={}", quoted("--hardware", name_or_path)?));
    }
    if config.batch_invariant {
        variables.push("VLLM_BATCH_INVARIANT=1".to_owned());
    }
    if model.max_context.is_some_and(|longest| longest < config.limits.max_model_len) {
        variables.push("VLLM_ALLOW_LONG_MAX_MODEL_LEN=1".to_owned());
    }
    Ok(variables)
}

fn options(config: &LayerConfig) -> Vec<String> {
    let LayerConfig { topology, limits, .. } = config;
    let mut options = vec![
        format!("--tensor-parallel-size {}", topology.tp()),
        format!("--prefill-context-parallel-size {}", topology.pcp()),
        format!("--decode-context-parallel-size {}", topology.dcp()),
        format!("--block-size {}", topology.block_size()),
        format!("--max-model-len {}", limits.max_model_len),
        format!("--max-num-seqs {}", limits.max_requests),
        format!("--max-num-batched-tokens {}", limits.max_tokens),
    ];
    match config.dtype {
        DType::F16 => options.push("--dtype float16".to_owned()),
        DType::F32 => options.push("--dtype float32".to_owned()),
        _ => {}
    }
    if config.kv_cache == CacheFormat::Int8 {
        options.push("--kv-cache-dtype int8".to_owned());
    }
    if config.index_cache == CacheFormat::Int8 {
        options.push("--attention-config.indexer_kv_dtype int8".to_owned());
    }
    options
}

/// The folder that `--model` names, or whose `config.json` it names.
fn checkpoint(given: &Path) -> Option<PathBuf> {
    // A shell line is text, so it cannot hold a path that is not.
    if given == "-" || Model::named(given.to_str()?).is_ok() {
        return None;
    }
    let folder = match given.is_dir() {
        true => given,
        false => given.parent().filter(|_| given.ends_with("config.json"))?,
    };
    // Without `./`, vLLM would read a leading dash as an option.
    Some(if folder.starts_with(".") { folder.to_owned() } else { Path::new(".").join(folder) })
}

fn quoted(option: &str, path: &Path) -> Result<String> {
    let not_text = || Error::invalid(option, format_args!("{} is not UTF-8 text; rename it", path.display()));
    let word = shlex::try_quote(path.to_str().ok_or_else(not_text)?);
    Ok(word.map_err(|error| Error::invalid(option, error))?.into_owned())
}

/// What `--hardware` names. The shared option keeps only the figures, and the plugin needs the name.
pub(super) struct HardwareName(Option<PathBuf>);

impl clap::FromArgMatches for HardwareName {
    fn from_arg_matches(matches: &clap::ArgMatches) -> Result<Self, clap::Error> {
        let Some(given) = matches.get_raw("hardware").and_then(|mut values| values.next()) else {
            return Ok(Self(None));
        };
        let text = given.to_string_lossy();
        Ok(Self(Some(match Hardware::named(&text) {
            Some(_) => text.to_lowercase().into(),
            // Workers may start in another folder.
            None => std::path::absolute(given)?,
        })))
    }

    fn update_from_arg_matches(&mut self, matches: &clap::ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl clap::Args for HardwareName {
    fn augment_args(command: clap::Command) -> clap::Command {
        command
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        command
    }
}
