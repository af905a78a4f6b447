//! One rank's pages to values in a store, and back.
//!
//! A value has no header. It joins its layers in ascending order, and in each the rows of one tensor after another.

mod diagnosis;
mod gather;
mod load;
mod save;

use std::ops::Range;

pub use load::Loaded;
pub use save::Saved;

use super::space::{CACHES, Content};
use super::store::batches;
use super::{Key, KeySpace, Keys, LayerPlane, Miss, Part, Prompt, Reason, Share};
use crate::config::{CacheKind, LayerConfig};
use crate::error::{Result, ensure, reserve};
use crate::topology::Topology;

/// Values move through host memory in batches of at most this size.
const MAX_BATCH_BYTES: usize = 64 << 20;
const MAX_BATCH_VALUES: usize = 512;

/// What one rank saves or loads.
pub(crate) struct Transfer<'a> {
    space: &'a KeySpace,
    prompt: &'a Prompt,
    topology: Topology,
    rank: usize,
    main: Share,
    index: Share,
    /// What the keys of a chunk stand for on this rank.
    forms: Vec<Form>,
    chunks: Range<usize>,
}

/// What one of a chunk's values consists of.
struct Form {
    part: Part,
    content: Content,
    /// Each tensor, and where its rows lie in the value.
    planes: Vec<(LayerPlane, Range<usize>)>,
    bytes: usize,
}

impl Form {
    fn new(part: Part, content: Content, layers: &[LayerPlane], config: &LayerConfig) -> Self {
        let mut planes = Vec::new();
        let mut end = 0;
        for &plane in layers {
            let share = Share::of(config, 0, plane.cache);
            let rows = match content {
                Content::Shard { .. } => share.sharding.block_rows(),
                Content::Whole(cache) if cache == plane.cache => {
                    share.pooling.keys(config.topology.block_size())
                }
                Content::Whole(_) => continue,
            };
            let start = end;
            end += rows * plane.row_bytes;
            planes.push((plane, start..end));
        }
        // A lookup cannot know which layers lack an indexer, and Mooncake refuses empty values. Theirs is a zero byte.
        Self { part, content, planes, bytes: end.max(1) }
    }
}

/// One value.
#[derive(Clone, Copy)]
struct Value<'a> {
    /// The chunk whose hash is in its key.
    chunk: usize,
    form: &'a Form,
}

impl<'a> Transfer<'a> {
    /// The whole chunks that `tokens` touches, but for a last one that it does not fill.
    ///
    /// `planes` are those of the rank's layers, in the order of a value.
    pub fn new(
        space: &'a KeySpace,
        prompt: &'a Prompt,
        tokens: Range<usize>,
        config: &LayerConfig,
        rank: usize,
        first_layer: usize,
        planes: &[LayerPlane],
    ) -> Result<Self> {
        space.check(prompt)?;
        let inside = tokens.start <= tokens.end && tokens.end <= prompt.tokens();
        ensure!(inside, "tokens", "{tokens:?} is not within the prompt's {}", prompt.tokens());
        ensure!(!planes.is_empty(), "caches", "expected one for each layer of the stage, got none");
        let topology = config.topology;
        let place = topology.coordinates(rank)?;
        let parts = match space.layers {
            None => vec![(Part::Stage(place.pp), planes)],
            Some(all) => {
                let layers: Vec<_> = planes.chunk_by(|a, b| a.layer == b.layer).collect();
                let count = layers.len();
                let fits = first_layer.saturating_add(count) <= all;
                ensure!(fits, "first_layer", "{count} layers from {first_layer} pass the key space's {all}");
                (first_layer..).map(Part::Layer).zip(layers).collect()
            }
        };
        let contents = match space.is_portable() {
            true => CACHES.map(Content::Whole).to_vec(),
            false => vec![Content::Shard { dcp: place.dcp, head: 0 }],
        };
        let mut forms = Vec::new();
        for content in contents {
            forms.extend(parts.iter().map(|&(part, planes)| Form::new(part, content, planes, config)));
        }
        let chunks = tokens.start / space.chunk_tokens()..tokens.end / space.chunk_tokens();
        let [main, index] = CACHES.map(|cache| Share::of(config, rank, cache));
        Ok(Self { space, prompt, topology, rank, main, index, forms, chunks })
    }

    fn positions(&self, chunks: Range<usize>) -> Range<usize> {
        chunks.start * self.space.chunk_tokens()..chunks.end * self.space.chunk_tokens()
    }

    /// The positions whose rows a value holds.
    fn positions_of(&self, value: Value<'_>) -> Range<usize> {
        let chunk = value.chunk - self.space.lag();
        self.positions(chunk..chunk + 1)
    }

    /// This rank's shard of a cache.
    fn share(&self, cache: CacheKind) -> Share {
        match cache {
            CacheKind::Main => self.main,
            CacheKind::Index => self.index,
        }
    }

    /// This rank's rows of a cache, among those that a value holds.
    fn own_rows(&self, value: Value<'_>, cache: CacheKind) -> Range<usize> {
        self.share(cache).rows(self.positions_of(value))
    }

    fn values(&self, chunks: impl IntoIterator<Item = usize>) -> Vec<Value<'_>> {
        chunks
            .into_iter()
            .flat_map(|chunk| self.forms.iter().map(move |form| Value { chunk, form }))
            .collect()
    }

    fn key(&self, Value { chunk, form }: Value<'_>) -> Key {
        self.space.key(form.content, form.part, self.prompt.hash(chunk))
    }

    fn keys(&self, values: &[Value<'_>]) -> Keys {
        let mut keys = Keys::default();
        values.iter().for_each(|&value| keys.push(&self.key(value).to_string(), ""));
        keys
    }

    fn miss(&self, value: Value<'_>, reason: Reason) -> Miss {
        let likely_cause = match reason {
            Reason::WrongSize { got, .. } => Some(self.likely_cause(value.form, got)),
            Reason::Absent | Reason::Store(_) => None,
        };
        Miss { chunk: value.chunk, key: self.key(value), reason, likely_cause }
    }
}

fn in_batches<'v, 'f>(values: &'v [Value<'f>]) -> Vec<&'v [Value<'f>]> {
    let sizes: Vec<_> = values.iter().map(|value| value.form.bytes).collect();
    batches(&sizes, MAX_BATCH_VALUES, MAX_BATCH_BYTES).map(|batch| &values[batch]).collect()
}

fn zeros(bytes: usize) -> Result<Vec<u8>> {
    let mut memory = reserve(bytes, "values of the KV pool")?;
    memory.resize(bytes, 0);
    Ok(memory)
}

/// A buffer for each value.
fn carve<'s>(staging: &'s mut Vec<u8>, values: &[Value<'_>]) -> Result<Vec<&'s mut [u8]>> {
    let bytes = values.iter().map(|value| value.form.bytes).sum();
    if staging.len() < bytes {
        *staging = zeros(bytes)?;
    }
    let mut rest = staging.as_mut_slice();
    Ok(values.iter().filter_map(|value| rest.split_off_mut(..value.form.bytes)).collect())
}

/// The bytes of these rows of a tensor.
fn bytes_of(rows: &Range<usize>, plane: LayerPlane) -> Range<usize> {
    rows.start * plane.row_bytes..rows.end * plane.row_bytes
}
