//! Which keys a deployment has for each chunk, and which rank writes each.

use super::family::{self, RowFormats};
use super::key::{INDEXER_ROLE, KV_ROLE};
use super::{Key, KeyFormat, Keys, Part, Prompt};
use crate::config::{CacheKind, LayerConfig, MAX_WIDTH};
use crate::error::{Error, Result, ensure, ensure_size};
use crate::topology::Topology;

/// The caches that have a portable key each, in the order of those keys.
pub(super) const CACHES: [CacheKind; 2] = [CacheKind::Main, CacheKind::Index];
const MAX_NAME_BYTES: usize = 255;
const MAX_CHUNK_KEYS: usize = 1 << 18;
const PORTABLE_HAS_A_FAMILY: &str = "cannot be set for portable keys, which name their own";

/// The keys of one model on one topology.
///
/// By default a chunk is `block_size x DCP` tokens, with a key for each pipeline stage (or layer), DCP shard and KV
/// head rank. PCP divides computation and not storage, so it adds none. See also [`portable`](Self::portable).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeySpace {
    model: String,
    topology: Topology,
    format: KeyFormat,
    family: Family,
    pub(super) formats: RowFormats,
    heads: usize,
    pub(crate) layers: Option<usize>,
    pub(super) max_model_len: usize,
    pub(super) draft_layers: bool,
}

/// Where the `cache_family` field comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Family {
    Upstream,
    OfLayout,
    Named(String),
    Portable,
}

/// What a value holds of its layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    /// One rank's pages of both caches.
    Shard { dcp: usize, head: usize },
    /// All rows of one cache.
    Whole(CacheKind),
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
            family: Family::Upstream,
            formats: RowFormats::UPSTREAM,
            heads: 1,
            layers: None,
            max_model_len: usize::MAX,
            draft_layers: false,
        })
    }

    /// The keys for a layer's caches: vllm-ascend's if they have its bf16 layout, else a family of their own.
    pub fn for_layer(model: &str, config: &LayerConfig) -> Result<Self> {
        config.check()?;
        let space = Self::new(model, config.topology)?.with_max_model_len(config.limits.max_model_len)?;
        Ok(space.with_row_formats(RowFormats::of(config)))
    }

    pub(crate) fn with_row_formats(self, formats: RowFormats) -> Self {
        Self { family: Family::OfLayout, formats, ..self }
    }

    /// Keys and values that do not depend on TP, PCP, DCP, the interleave or the indexer shards.
    ///
    /// A chunk is then one block of tokens, with a key for each of its two caches in each stage (or layer).
    /// vllm-ascend does not read these. A space made by [`new`](Self::new) is for unquantised bf16 caches.
    pub fn portable(self) -> Result<Self> {
        ensure!(!matches!(self.family, Family::Named(_)), "cache_family", "{PORTABLE_HAS_A_FAMILY}");
        Self { family: Family::Portable, ..self }.checked()
    }

    /// Says that the caches include an MTP layer, whose row for a token is computed from the next token.
    ///
    /// A chunk's own hash does not cover that token for its last row. So the last chunk of a hit only vouches for
    /// the one before it: it is not loaded, and is computed again. Portable keys also store each block under the
    /// next block's hash, so that prompts which part at a block's end never share its value.
    pub fn with_draft_layers(self) -> Self {
        Self { draft_layers: true, ..self }
    }

    /// Sets the generation of keys.
    pub fn with_format(self, format: KeyFormat) -> Result<Self> {
        if format == KeyFormat::WithPcp && self.topology.pcp() > 1 {
            return Err(Error::unsupported(
                format_args!("the key format with_pcp at PCP = {}", self.topology.pcp()),
                "use no_pcp; releases with that format size chunks wrongly under PCP",
            ));
        }
        Self { format, ..self }.checked()
    }

    /// Gives each of the model's layers, over all pipeline stages, keys of its own.
    pub fn layerwise(self, layers: usize) -> Result<Self> {
        ensure_size("layers", layers, MAX_CHUNK_KEYS)?;
        Self { layers: Some(layers), ..self }.checked()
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
        Self { heads, ..self }.checked()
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
        ensure!(!self.is_portable(), "cache_family", "{PORTABLE_HAS_A_FAMILY}");
        Ok(Self { family: Family::Named(family.to_owned()), ..self })
    }

    fn checked(self) -> Result<Self> {
        ensure_size("layers or pp x dcp x kv_heads", self.keys_per_chunk(), MAX_CHUNK_KEYS)?;
        if self.is_portable() {
            ensure!(self.format == KeyFormat::NoPcp, "format", "must be no_pcp for portable keys");
            ensure!(self.heads == 1, "kv_heads", "must be 1 for portable keys, which are for MLA");
        }
        Ok(self)
    }

    pub(super) fn is_portable(&self) -> bool {
        self.family == Family::Portable
    }

    /// The tokens of one chunk: `block_size x DCP`, or `block_size` for portable keys.
    pub fn chunk_tokens(&self) -> usize {
        if self.is_portable() { self.topology.block_size() } else { self.topology.block_tokens() }
    }

    /// The keys that must all exist for a chunk to count.
    pub fn keys_per_chunk(&self) -> usize {
        self.layers.unwrap_or(self.topology.pp()) * self.keys_per_part()
    }

    fn keys_per_part(&self) -> usize {
        if self.is_portable() { CACHES.len() } else { self.topology.dcp() * self.heads }
    }

    /// By how many chunks a value's rows precede the hash in its key. So many leading chunks have no keys.
    pub(super) fn lag(&self) -> usize {
        usize::from(self.is_portable() && self.draft_layers)
    }

    /// Every key of the prompt, in vllm-ascend's order.
    ///
    /// That is stage, shard, head, chunk; or, layerwise, chunk, shard, head, layer. Portable keys have the cache in
    /// the place of shard and head.
    pub fn keys<'a>(&'a self, prompt: &'a Prompt) -> Result<impl ExactSizeIterator<Item = String> + 'a> {
        self.check(prompt)?;
        let prefixes = self.prefixes();
        let chunks = prompt.chunks().saturating_sub(self.lag());
        Ok((0..prefixes.len() * chunks).map(move |index| {
            let (chunk, row) = match self.layers {
                None => (index % chunks, index / chunks),
                Some(_) => (index / prefixes.len(), index % prefixes.len()),
            };
            [prefixes.at(row), prompt.hash(chunk + self.lag())].concat()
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
        let (shard, turn) = match self.is_portable() {
            true => {
                let block = chunk.checked_sub(self.lag())?;
                (block % self.topology.dcp(), block / self.topology.dcp())
            }
            false => (key.dcp, chunk),
        };
        let holders = holders(&self.topology, self.heads, shard, key.head);
        Some(stage * self.topology.stage_size() + holders[turn.checked_rem(holders.len())?])
    }

    /// Checks that the hashes were made for chunks of this size.
    pub(crate) fn check(&self, prompt: &Prompt) -> Result<()> {
        let tokens = prompt.tokens();
        let size = self.chunk_tokens();
        let unit = if self.is_portable() { "block_size" } else { "block_size x DCP" };
        ensure!(
            prompt.chunks() == tokens / size,
            "hashes",
            "expected {}, one for each whole chunk of {unit} = {size} in {tokens} tokens; got {}",
            tokens / size,
            prompt.chunks()
        );
        Ok(())
    }

    /// Checks that these are the keys of that layer's caches, so that no value lands under another layout's key.
    pub(crate) fn check_layer(&self, config: &LayerConfig) -> Result<()> {
        let formats = RowFormats::of(config);
        let fits = match self.is_portable() {
            true => self.family() == self.portable_family(formats, &config.topology),
            false => {
                self.topology == config.topology
                    && self.heads == 1
                    && self.family() == family::sharded(formats, &config.topology)
            }
        };
        ensure!(
            fits,
            "space",
            "its keys are for another topology or cache layout; make it with KeySpace::for_layer"
        );
        Ok(())
    }

    pub(super) fn family(&self) -> String {
        match &self.family {
            Family::Upstream => family::UPSTREAM.to_owned(),
            Family::OfLayout => family::sharded(self.formats, &self.topology),
            Family::Named(name) => name.clone(),
            Family::Portable => self.portable_family(self.formats, &self.topology),
        }
    }

    fn portable_family(&self, formats: RowFormats, topology: &Topology) -> String {
        let stages = self.layers.is_none().then_some(topology.pp());
        family::portable(formats, topology.block_size(), stages, self.draft_layers)
    }

    /// The keys of one chunk without their hash. Their order numbers the rows.
    pub(super) fn prefixes(&self) -> Keys {
        let mut prefixes = Keys::default();
        (0..self.keys_per_chunk()).for_each(|row| prefixes.push(&self.row_key(row, "").to_string(), ""));
        prefixes
    }

    pub(super) fn row_key(&self, row: usize, hash: &str) -> Key {
        let (part, in_part) = match self.layers {
            None => (Part::Stage(row / self.keys_per_part()), row % self.keys_per_part()),
            Some(layers) => (Part::Layer(row % layers), row / layers),
        };
        let content = match self.is_portable() {
            true => Content::Whole(CACHES[in_part]),
            false => Content::Shard { dcp: in_part / self.heads, head: in_part % self.heads },
        };
        self.key(content, part, hash)
    }

    pub(super) fn key(&self, content: Content, part: Part, hash: &str) -> Key {
        let (dcp, head, role) = match content {
            Content::Shard { dcp, head } => (dcp, head, KV_ROLE),
            Content::Whole(CacheKind::Main) => (0, 0, KV_ROLE),
            Content::Whole(CacheKind::Index) => (0, 0, INDEXER_ROLE),
        };
        Key {
            model: self.model.clone(),
            pcp: (self.format == KeyFormat::WithPcp).then_some(0),
            dcp,
            head,
            part,
            group: 0,
            role: role.to_owned(),
            family: self.family(),
            hash: hash.to_owned(),
        }
    }
}

/// The ranks of a stage that hold this shard of this one of `heads` KV head ranks.
///
/// Those at the same place in each shard's list make up a DCP group.
pub(super) fn holders(topology: &Topology, heads: usize, shard: usize, head: usize) -> Vec<usize> {
    let ranks_per_head = topology.tp() / heads;
    let holds = |&rank: &usize| {
        topology.coordinates(rank).is_ok_and(|at| at.dcp == shard && at.tp / ranks_per_head == head)
    };
    (0..topology.stage_size()).filter(holds).collect()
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
