//! One key, as text and as fields. Stored data depends on this grammar, so it never changes.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// The `cache_role` of every sharded key, and of a main cache's portable one.
pub(super) const KV_ROLE: &str = "kv";
pub(super) const INDEXER_ROLE: &str = "indexer";

/// Which generation of vllm-ascend's keys to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KeyFormat {
    /// `no_pcp`: the current format, `MODEL@dcp:D@...`.
    #[default]
    NoPcp,
    /// `with_pcp`: the format before it, `MODEL@pcp:0@dcp:D@...`. It works only without PCP.
    WithPcp,
}

impl FromStr for KeyFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "no_pcp" => Ok(Self::NoPcp),
            "with_pcp" => Ok(Self::WithPcp),
            _ => Err(Error::invalid("format", format_args!("must be no_pcp or with_pcp, got {name:?}"))),
        }
    }
}

/// The layers whose pages a value holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    /// All layers of this pipeline stage.
    Stage(usize),
    /// One layer, counted over the whole model.
    Layer(usize),
}

/// The fields of a key. Parse one with [`str::parse`]; `to_string` gives the same text back.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Key {
    /// The last component of the model's path.
    pub model: String,
    /// The PCP rank, which only [`KeyFormat::WithPcp`] has.
    pub pcp: Option<usize>,
    /// The shard of the main cache: 0 for portable keys.
    pub dcp: usize,
    /// The KV head rank: 0 for MLA.
    pub head: usize,
    /// The stage or the layer.
    pub part: Part,
    /// vLLM's cache group.
    pub group: usize,
    /// `kv` for attention caches, or `indexer` for the portable key of an indexer cache.
    pub role: String,
    /// The layout of the value: `default` is vllm-ascend's.
    pub family: String,
    /// The chunk's hash, in lower-case hex.
    pub hash: String,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.model)?;
        if let Some(pcp) = self.pcp {
            write!(f, "@pcp:{pcp}")?;
        }
        write!(f, "@dcp:{}@head_or_tp_rank:{}", self.dcp, self.head)?;
        if let Part::Stage(stage) = self.part {
            write!(f, "@pp_rank:{stage}")?;
        }
        write!(f, "@group:{}@cache_role:{}@cache_family:{}", self.group, self.role, self.family)?;
        if let Part::Layer(layer) = self.part {
            write!(f, "@layer_id:{layer}")?;
        }
        write!(f, "@{}", self.hash)
    }
}

impl FromStr for Key {
    type Err = Error;

    /// A key of the old `@pcp0@dcp0` form gives [`Error::Unsupported`], and other text [`Error::Invalid`].
    fn from_str(text: &str) -> Result<Self> {
        Fields(text).key().map_err(|missing| match is_old_format(text) {
            true => Error::unsupported(
                "the old key format (`@pcp0@dcp0`, without colons)",
                "it predates vllm-ascend's DCP lookup fix, so its values are never reused; \
                 run the prompts again to save them under current keys",
            ),
            false => Error::invalid("key", format_args!("no valid `{missing}` field in {text:.300}")),
        })
    }
}

fn is_old_format(text: &str) -> bool {
    let numbered = |field: &str, name| field.strip_prefix(name).and_then(decimal).is_some();
    let fields = text.split('@').skip(1);
    fields
        .clone()
        .zip(fields.skip(1))
        .any(|(first, second)| numbered(first, "pcp") && numbered(second, "dcp"))
}

/// Only the unpadded form, since `01` would be another key than `1`.
fn decimal(text: &str) -> Option<usize> {
    let canonical = text == "0" || !text.starts_with(['0', '+']);
    text.parse().ok().filter(|_| canonical)
}

/// Takes fields off the end, because a model's name may itself contain `@`. An error is the missing field's name.
struct Fields<'a>(&'a str);

impl<'a> Fields<'a> {
    fn key(mut self) -> Result<Key, &'static str> {
        let is_hex =
            |hash: &str| !hash.is_empty() && hash.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
        let hash = self.take("hash", |field| is_hex(field).then_some(field))?.to_owned();
        let layer = self.number("layer_id");
        let family = self.text("cache_family")?.to_owned();
        let role = self.text("cache_role")?.to_owned();
        let group = self.number("group")?;
        let part = layer.map(Part::Layer).or_else(|_| self.number("pp_rank").map(Part::Stage))?;
        let head = self.number("head_or_tp_rank")?;
        let dcp = self.number("dcp")?;
        let pcp = self.number("pcp").ok();
        let model = Some(self.0).filter(|model| !model.is_empty()).ok_or("model")?.to_owned();
        Ok(Key { model, pcp, dcp, head, part, group, role, family, hash })
    }

    fn text(&mut self, name: &'static str) -> Result<&'a str, &'static str> {
        self.take(name, |field| field.strip_prefix(name)?.strip_prefix(':'))
    }

    fn number(&mut self, name: &'static str) -> Result<usize, &'static str> {
        self.take(name, |field| decimal(field.strip_prefix(name)?.strip_prefix(':')?))
    }

    fn take<T>(
        &mut self,
        name: &'static str,
        read: impl Fn(&'a str) -> Option<T>,
    ) -> Result<T, &'static str> {
        let (rest, field) = self.0.rsplit_once('@').ok_or(name)?;
        let value = read(field).ok_or(name)?;
        self.0 = rest;
        Ok(value)
    }
}
