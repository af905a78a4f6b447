//! `pool`: a prompt's keys, and which shard breaks its prefix.

use std::collections::HashSet;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::json::{self, Whole};
use super::output::write_json;
use crate::config::CacheFormat;
use crate::config::Pooling;
use crate::error::{Error, Result, ensure};
use crate::memory::DType;
use crate::pool::{
    Hit, Key, KeySpace, Miss, MooncakeOptions, MooncakeStore, Part, Presence, Prompt, Reason, RowFormats,
};
use crate::topology::Topology;

const CASE_HELP: &str = r#"FILE describes a deployment and a prompt, with a hash for each whole chunk of block_size x dcp tokens:
  {"config": {"model": "org/DeepSeek-V3.2", "tp": 2, "dcp": 2}, "prompt_tokens": 600, "hashes": ["c0ffee", "decade"]}
Optional: format (no_pcp, with_pcp), layerwise, draft_layers and portable, which takes a hash for each block; in
config, pcp, pp, block_size, interleave, indexer_shards, dtype, kv_cache, index_cache, index_pool, mla, kv_heads,
layers, max_model_len and cache_family."#;

const TENANT_NOTE: &str = "Mooncake's C interface sees only the default tenant, so keys that were stored under \
    another tenant_id look absent";

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print every key of a prompt, one a line
    #[command(after_help = CASE_HELP)]
    Keys {
        /// The prompt as JSON; - is standard input
        file: PathBuf,
    },
    /// Report how much of a prompt is cached, and the first missing shard
    #[command(after_help = CASE_HELP)]
    Lookup(LookupArgs),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true))]
struct LookupArgs {
    /// The prompt as JSON; - is standard input
    file: PathBuf,
    /// A file of the keys that exist, one a line
    #[arg(long, value_name = "LIST", group = "source")]
    keys: Option<PathBuf>,
    /// A Mooncake master to ask, or etcd://HOST:PORT. ASCEND_SFA_MOONCAKE_LIBRARY names libmooncake_store.so if it is not found
    #[arg(long, value_name = "mooncake://HOST:PORT", group = "source")]
    store: Option<String>,
    /// Tokens that are already cached on the device
    #[arg(long, value_name = "N", default_value_t = 0)]
    local_tokens: usize,
    /// The longest wait for each answer of the store
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    config: Config,
    prompt_tokens: Whole<usize>,
    hashes: Vec<String>,
    format: Option<String>,
    layerwise: Option<bool>,
    portable: Option<bool>,
    draft_layers: Option<bool>,
    // A line of the test data may keep its name and its answers.
    #[serde(default, rename = "id")]
    _id: IgnoredAny,
    #[serde(default, rename = "keys")]
    _keys: IgnoredAny,
    #[serde(default, rename = "writes")]
    _writes: IgnoredAny,
    #[serde(default, rename = "checks")]
    _checks: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    model: String,
    tp: Option<Whole<usize>>,
    pcp: Option<Whole<usize>>,
    dcp: Option<Whole<usize>>,
    pp: Option<Whole<usize>>,
    block_size: Option<Whole<usize>>,
    interleave: Option<Whole<usize>>,
    indexer_shards: Option<Whole<usize>>,
    dtype: Option<String>,
    kv_cache: Option<String>,
    index_cache: Option<String>,
    index_pool: Option<Whole<usize>>,
    mla: Option<bool>,
    kv_heads: Option<Whole<usize>>,
    layers: Option<Whole<usize>>,
    max_model_len: Option<Whole<usize>>,
    cache_family: Option<String>,
}

impl Config {
    fn row_formats(&self, topology: &Topology) -> Result<RowFormats> {
        let name = self.dtype.as_deref().unwrap_or("bf16");
        let dtype = name.parse::<DType>().ok().filter(|dtype| dtype.is_float());
        let dtype = dtype
            .ok_or_else(|| Error::invalid("dtype", format_args!("must be bf16, f16 or f32, got {name:?}")))?;
        let format = |field, name: &Option<String>| {
            let name = name.as_deref().unwrap_or("auto");
            let unknown = |_| Error::invalid(field, format_args!("must be auto or int8, got {name:?}"));
            name.parse::<CacheFormat>().map_err(unknown)
        };
        let kv_cache = format("kv_cache", &self.kv_cache)?;
        let index_cache = format("index_cache", &self.index_cache)?;
        let index_pooling = self.index_pool.map_or(Pooling::NONE, |size| Pooling { size: size.0 });
        index_pooling.check(topology)?;
        Ok(RowFormats { dtype, kv_cache, index_cache, index_pooling })
    }
}

impl Case {
    fn read(path: &Path) -> anyhow::Result<(KeySpace, Prompt)> {
        let object = json::read_object(path)?;
        object.parse::<Self>()?.resolve().with_context(|| object.place())
    }

    fn resolve(self) -> Result<(KeySpace, Prompt)> {
        let config = &self.config;
        let or = |size: Option<Whole<usize>>, default| size.map_or(default, |size| size.0);
        let needed = |size: Option<Whole<usize>>, field, when| {
            size.map(|size| size.0)
                .ok_or_else(|| Error::invalid(field, format_args!("is needed when {when}")))
        };
        let block_size = or(config.block_size, 128);
        let topology = Topology::new(or(config.tp, 1), or(config.pcp, 1), or(config.dcp, 1))?
            .with_replicas(or(config.pp, 1), 1)?
            .with_blocks(block_size, or(config.interleave, block_size))?
            .with_indexer_shards(or(config.indexer_shards, 1))?;
        let mut space = KeySpace::new(&config.model, topology)?
            .with_row_formats(config.row_formats(&topology)?)
            .with_format(self.format.as_deref().map(str::parse).transpose()?.unwrap_or_default())?
            .with_max_model_len(or(config.max_model_len, usize::MAX))?;
        match config.mla {
            Some(true) => {}
            Some(false) => {
                space = space.with_kv_heads(needed(config.kv_heads, "kv_heads", "mla is false")?)?
            }
            None => ensure!(or(config.kv_heads, 1) == 1, "mla", "is needed when kv_heads is not 1"),
        }
        if self.layerwise == Some(true) {
            space = space.layerwise(needed(config.layers, "layers", "layerwise is true")?)?;
        }
        if let Some(family) = &config.cache_family {
            space = space.with_family(family)?;
        }
        if self.portable == Some(true) {
            space = space.portable()?;
        }
        if self.draft_layers == Some(true) {
            space = space.with_draft_layers();
        }
        let prompt = Prompt::from_hex(self.prompt_tokens.0, &self.hashes)?;
        space.check(&prompt)?;
        Ok((space, prompt))
    }
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    match args.command {
        Command::Keys { file } => {
            let ((space, prompt), mut out) = (Case::read(&file)?, BufWriter::new(out));
            space.keys(&prompt)?.try_for_each(|key| writeln!(out, "{key}"))?;
            Ok(out.flush()?)
        }
        Command::Lookup(args) => lookup(&args, out),
    }
}

fn lookup(args: &LookupArgs, out: &mut dyn Write) -> anyhow::Result<()> {
    let (space, prompt) = Case::read(&args.file)?;
    let (hit, note) = match &args.keys {
        Some(list) => in_list(args, list, &space, &prompt)?,
        None => {
            let hit = in_store(args, &space, &prompt)?;
            let empty =
                hit.tokens == 0 && hit.miss.as_ref().is_some_and(|miss| miss.reason == Reason::Absent);
            (hit, empty.then(|| TENANT_NOTE.to_owned()))
        }
    };
    let first_missing = hit.miss.as_ref().map(Missing::from);
    if args.json {
        let hit_tokens = hit.tokens;
        let new_tokens = hit.new_tokens;
        write_json(out, &Report { hit_tokens, new_tokens, first_missing, note })?;
    } else {
        let size = space.chunk_tokens();
        let chunks = prompt.chunks();
        writeln!(out, "hit_tokens: {}\nnew_tokens: {}", hit.tokens, hit.new_tokens)?;
        writeln!(out, "chunks: {} of {chunks}, {size} tokens each", hit.tokens / size)?;
        match &hit.miss {
            Some(miss) => writeln!(out, "first missing shard: {miss}\nkey: {}", miss.key)?,
            None => writeln!(out, "first missing shard: none")?,
        }
        note.map_or(Ok(()), |note| writeln!(out, "note: {note}"))?;
    }
    match hit.miss {
        Some(Miss { reason: Reason::Store(cause), .. }) => {
            bail!("the store failed, which counts as a miss: {cause}")
        }
        _ => Ok(()),
    }
}

fn in_store(args: &LookupArgs, space: &KeySpace, prompt: &Prompt) -> Result<Hit> {
    let mut options = MooncakeOptions::new(args.store.as_deref().unwrap_or_default())?;
    options.timeout = Duration::from_secs(args.timeout.into());
    // A lookup moves no value, so it needs no transport, no device and no listening port.
    options.protocol = "rpc_only".into();
    match MooncakeStore::connect(&options) {
        Ok(store) => space.lookup(prompt, args.local_tokens, &store),
        Err(error @ Error::Store(_)) => space.lookup_with(prompt, args.local_tokens, |_| Err(error.clone())),
        Err(error) => Err(error),
    }
}

fn in_list(
    args: &LookupArgs,
    list: &Path,
    space: &KeySpace,
    prompt: &Prompt,
) -> Result<(Hit, Option<String>)> {
    ensure!(list != "-" || args.file != Path::new("-"), "--keys", "FILE already reads standard input");
    let text = json::read_text(list)?;
    let lines = || text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty());
    let stored: HashSet<&str> = lines().collect();
    let hit = space.lookup_with(prompt, args.local_tokens, |keys| {
        Ok(keys.iter().map(|key| Presence::from_code(stored.contains(key).into())).collect())
    })?;
    let faults = || lines().filter_map(|line| line.parse::<Key>().err());
    for old in [true, false] {
        let mut faults = faults().filter(|fault| matches!(fault, Error::Unsupported { .. }) == old);
        if let Some(first) = faults.next() {
            log::warn!("{}: ignored {} of its lines: {first}", json::origin(list), faults.count() + 1);
        }
    }
    let note = hit.miss.as_ref().and_then(|miss| {
        lines().filter(|line| line.ends_with(&miss.key.hash)).find_map(|line| explain(&miss.key, line))
    });
    Ok((hit, note))
}

/// Why a key with the missing one's hash is no substitute, unless it is just another shard of that chunk.
fn explain(wanted: &Key, line: &str) -> Option<String> {
    let found = match line.parse::<Key>() {
        Ok(key) => Some(key).filter(|key| key.hash == wanted.hash)?,
        Err(old @ Error::Unsupported { .. }) => return Some(format!("the list has this chunk, but {old}")),
        Err(_) => return None,
    };
    let settings = |key: &Key| {
        [
            format!("format {}", if key.pcp.is_some() { "with_pcp" } else { "no_pcp" }),
            format!("layerwise {}", matches!(key.part, Part::Layer(_))),
            format!("model {}", key.model),
            format!("cache_family {}", key.family),
        ]
    };
    let (found, wanted) = settings(&found).into_iter().zip(settings(wanted)).find(|(a, b)| a != b)?;
    Some(format!("the list has this chunk under {found}, but the lookup used {wanted}"))
}

#[derive(Serialize)]
struct Report {
    hit_tokens: usize,
    new_tokens: usize,
    first_missing: Option<Missing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
}

#[derive(Serialize)]
struct Missing {
    chunk: usize,
    pp_rank: Option<usize>,
    layer: Option<usize>,
    dcp: usize,
    head: usize,
    key: String,
    reason: String,
}

impl From<&Miss> for Missing {
    fn from(Miss { chunk, key, reason, .. }: &Miss) -> Self {
        let (pp_rank, layer) = match key.part {
            Part::Stage(stage) => (Some(stage), None),
            Part::Layer(layer) => (None, Some(layer)),
        };
        let dcp = key.dcp;
        let head = key.head;
        Self { chunk: *chunk, pp_rank, layer, dcp, head, key: key.to_string(), reason: reason.to_string() }
    }
}
