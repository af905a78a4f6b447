//! Which keys a deployment has for each chunk, and which rank writes each.

use super::{Key, KeyFormat, Keys, Part, Prompt};
use crate::error::{Error, Result, ensure, ensure_size};
use crate::memory::DType;
use crate::plan::{CacheFormat, LayerConfig, MAX_WIDTH};
use crate::topology::Topology;

const UPSTREAM_FAMILY: &str = "default";
const MAX_NAME_BYTES: usize = 255;
const MAX_CHUNK_KEYS: usize = 1 << 18;

/// The keys of one model on one topology.
///
/// PCP divides computation and DCP divides storage, so a chunk has a key for each pipeline stage (or layer), DCP
/// shard and KV head rank, and PCP adds none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeySpace {
    model: String,
    pub(super) topology: Topology,
    format: KeyFormat,
    family: String,
    heads: usize,
    pub(crate) layers: Option<usize>,
    pub(super) max_model_len: usize,
}

impl KeySpace {
    /// vllm-ascend's current keys for an MLA model, given by its name or path.
    pub fn new(model: &str, topology: Topology) -> Result<Self> {
        let name = model.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        ensure_name("model", name)?;
        Ok(Self {
            model: name.to_owned(),
            topology,
            format: KeyFormat::default(),
            family: UPSTREAM_FAMILY.to_owned(),
            heads: 1,
            layers: None,
            max_model_len: usize::MAX,
        })
    }

    /// The keys for a layer's caches: vllm-ascend's if they have its bf16 layout, else a family of their own.
    pub fn for_layer(model: &str, config: &LayerConfig) -> Result<Self> {
        config.check()?;
        let space = Self::new(model, config.topology)?.with_max_model_len(config.limits.max_model_len)?;
        space.with_family(&family_of(config))
    }

    /// Sets the generation of keys.
    pub fn with_format(self, format: KeyFormat) -> Result<Self> {
        if format == KeyFormat::WithPcp && self.topology.pcp() > 1 {
            return Err(Error::unsupported(
                format_args!("the key format with_pcp at PCP = {}", self.topology.pcp()),
                "use no_pcp; releases with that format size chunks wrongly under PCP",
            ));
        }
        Ok(Self { format, ..self })
    }

    /// Gives each of the model's layers, over all pipeline stages, keys of its own.
    pub fn layerwise(self, layers: usize) -> Result<Self> {
        ensure_size("layers", layers, MAX_CHUNK_KEYS)?;
        Self { layers: Some(layers), ..self }.bounded()
    }

    /// For a model without MLA, whose KV heads are spread over the TP ranks.
    pub fn with_kv_heads(self, kv_heads: usize) -> Result<Self> {
        ensure_size("kv_heads", kv_heads, MAX_WIDTH)?;
        let tp = self.topology.tp();
        let heads = kv_heads.min(tp);
        ensure!(
            tp.is_multiple_of(heads),
            "kv_heads",
            "fewer heads than TP = {tp} must divide it, got {kv_heads}"
        );
        Self { heads, ..self }.bounded()
    }

    /// Ends hits at the last whole chunk within this length. As in vllm-ascend, layerwise hits ignore it.
    pub fn with_max_model_len(self, max_model_len: usize) -> Result<Self> {
        ensure!(max_model_len > 0, "max_model_len", "must be at least 1, got 0");
        Ok(Self { max_model_len, ..self })
    }

    /// Sets the `cache_family` field, to look up what a layer with another layout has saved.
    pub fn with_family(self, family: &str) -> Result<Self> {
        ensure_name("cache_family", family)?;
        ensure!(!family.contains('@'), "cache_family", "must not contain @, got {family:?}");
        Ok(Self { family: family.to_owned(), ..self })
    }

    fn bounded(self) -> Result<Self> {
        ensure_size("layers or pp x dcp x kv_heads", self.keys_per_chunk(), MAX_CHUNK_KEYS)?;
        Ok(self)
    }

    /// The tokens of one chunk: `block_size x DCP`.
    pub fn chunk_tokens(&self) -> usize {
        self.topology.block_tokens()
    }

    /// The keys that must all exist for a chunk to count.
    pub fn keys_per_chunk(&self) -> usize {
        self.layers.unwrap_or(self.topology.pp()) * self.topology.dcp() * self.heads
    }

    /// Every key of the prompt, in vllm-ascend's order.
    ///
    /// That is stage, shard, head, chunk; or, layerwise, chunk, shard, head, layer.
    pub fn keys<'a>(&'a self, prompt: &'a Prompt) -> Result<impl ExactSizeIterator<Item = String> + 'a> {
        self.check(prompt)?;
        let (prefixes, chunks) = (self.prefixes(), prompt.chunks());
        Ok((0..prefixes.len() * chunks).map(move |index| {
            let (chunk, row) = match self.layers {
                None => (index % chunks, index / chunks),
                Some(_) => (index / prefixes.len(), index % prefixes.len()),
            };
            [prefixes.at(row), prompt.hash(chunk)].concat()
        }))
    }

    /// The one rank of replica 0 that saves `key` for chunk number `chunk`, if any rank holds that shard.
    ///
    /// Ranks with copies of a shard take chunks in turn. A layer's key names no stage, so stage 0 stands for it.
    pub fn writer(&self, key: &Key, chunk: usize) -> Option<usize> {
        let stage = match key.part {
            Part::Stage(stage) => Some(stage).filter(|&stage| stage < self.topology.pp())?,
            Part::Layer(_) => 0,
        };
        let holders = self.holders((key.dcp, key.head));
        Some(stage * self.topology.stage_size() + holders[chunk.checked_rem(holders.len())?])
    }

    /// The ranks of a stage that hold this shard and head.
    pub(super) fn holders(&self, held: (usize, usize)) -> Vec<usize> {
        (0..self.topology.stage_size()).filter(|&rank| self.held_by(rank) == Ok(held)).collect()
    }

    /// The shard and head that `rank` holds.
    pub(super) fn held_by(&self, rank: usize) -> Result<(usize, usize)> {
        let at = self.topology.coordinates(rank)?;
        Ok((at.dcp, at.tp / (self.topology.tp() / self.heads)))
    }

    /// Checks that the hashes were made for chunks of this size.
    pub(crate) fn check(&self, prompt: &Prompt) -> Result<()> {
        let (tokens, size, got) = (prompt.tokens(), self.chunk_tokens(), prompt.chunks());
        ensure!(
            got == tokens / size,
            "hashes",
            "expected {}, one for each whole chunk of block_size x DCP = {size} in {tokens} tokens; got {got}",
            tokens / size
        );
        Ok(())
    }

    /// Checks that these are the keys of that layer's caches, so that no value lands under another layout's key.
    pub(crate) fn check_layer(&self, config: &LayerConfig) -> Result<()> {
        ensure!(
            self.topology == config.topology && self.heads == 1 && self.family == family_of(config),
            "space",
            "its keys are for another topology or cache layout; make it with KeySpace::for_layer"
        );
        Ok(())
    }

    /// The keys of one chunk without their hash. Their order numbers the rows.
    pub(super) fn prefixes(&self) -> Keys {
        let mut prefixes = Keys::default();
        (0..self.keys_per_chunk()).for_each(|row| prefixes.push(&self.row_key(row, "").to_string(), ""));
        prefixes
    }

    pub(super) fn row_key(&self, row: usize, hash: &str) -> Key {
        let per_part = self.topology.dcp() * self.heads;
        let (part, held) = match self.layers {
            None => (Part::Stage(row / per_part), row % per_part),
            Some(layers) => (Part::Layer(row % layers), row / layers),
        };
        self.key((held / self.heads, held % self.heads), part, hash)
    }

    pub(super) fn key(&self, (dcp, head): (usize, usize), part: Part, hash: &str) -> Key {
        let (model, family, hash) = (self.model.clone(), self.family.clone(), hash.to_owned());
        let pcp = (self.format == KeyFormat::WithPcp).then_some(0);
        Key { model, pcp, dcp, head, part, group: 0, role: "kv".to_owned(), family, hash }
    }
}

fn ensure_name(field: &str, name: &str) -> Result<()> {
    ensure!(
        (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control),
        field,
        "must be a name of 1 to {MAX_NAME_BYTES} bytes without control characters, got \"{:.300}\"",
        name.escape_debug().to_string()
    );
    Ok(())
}

/// Upstream's keys name no layout, and a put never overwrites, so every other layout gets keys of its own.
///
/// Stored data depends on these names. A new value layout takes a new prefix in place of `sfa1`.
fn family_of(config: &LayerConfig) -> String {
    let LayerConfig { topology, dtype, kv_cache, index_cache, .. } = *config;
    let (block, dcp, shards) = (topology.block_size(), topology.dcp(), topology.indexer_shards());
    let interleave = if dcp == 1 { block } else { topology.interleave() };
    let unquantised = (kv_cache, index_cache) == (CacheFormat::Auto, CacheFormat::Auto);
    if dtype == DType::Bf16 && unquantised && shards == 1 && interleave == block {
        return UPSTREAM_FAMILY.to_owned();
    }
    let name = |format| match format {
        CacheFormat::Auto => "auto",
        CacheFormat::Int8 => "int8",
    };
    let (kv, index, pp) = (name(kv_cache), name(index_cache), topology.pp());
    format!(
        "sfa1-{dtype}-kv.{kv}-index.{index}-block{block}-interleave{interleave}-dcp{dcp}-shards{shards}-pp{pp}"
    )
}
