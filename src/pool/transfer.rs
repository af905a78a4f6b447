//! One rank's pages to values in a store, and back.
//!
//! A value is the pages of its layers joined in ascending order, without a header.

use std::ops::Range;

use super::store::{batches, complete};
use super::{Key, KeySpace, Keys, Miss, Part, Presence, Prompt, Reason, Store};
use crate::error::{Result, ensure, reserve};

/// Values move through host memory in batches of at most this size.
const MAX_BATCH_BYTES: usize = 64 << 20;
const MAX_BATCH_VALUES: usize = 512;

/// The result of a save.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Saved {
    /// The values that were put.
    pub written: usize,
    /// The values that were skipped because their key exists.
    pub existing: usize,
    /// The put that failed. Later chunks are of no use without it, so the save stopped there.
    pub failure: Option<Miss>,
}

/// The result of a load.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loaded {
    /// The prompt's leading tokens that are now cached on every rank.
    pub tokens: usize,
    /// What cut the hit back, if it is known here: a layer knows only its own rank's keys.
    pub miss: Option<Miss>,
}

/// A rank's share of a request's chunks. Layers count from the first one given.
pub(crate) trait LocalPages {
    /// Copies a layer's pages of a chunk to the host.
    fn read(&mut self, chunk: usize, layer: usize, bytes: &mut [u8]) -> Result<()>;

    /// Overwrites them.
    fn write(&mut self, chunk: usize, layer: usize, bytes: &[u8]) -> Result<()>;
}

/// What one rank saves or loads.
pub(crate) struct Transfer<'a> {
    space: &'a KeySpace,
    prompt: &'a Prompt,
    rank: usize,
    held: (usize, usize),
    /// The bytes of a chunk in each layer.
    layer_bytes: Vec<usize>,
    /// The keys that the rank has for each chunk, and the layers in each.
    parts: Vec<(Part, Range<usize>)>,
    chunks: Range<usize>,
}

/// One value: its chunk, and its place in [`Transfer::parts`].
type Value = (usize, usize);

impl<'a> Transfer<'a> {
    /// The whole chunks that `tokens` touches, but for a last one that it does not fill.
    pub fn new(
        space: &'a KeySpace,
        prompt: &'a Prompt,
        tokens: Range<usize>,
        rank: usize,
        first_layer: usize,
        layer_bytes: Vec<usize>,
    ) -> Result<Self> {
        space.check(prompt)?;
        let (len, layers) = (prompt.tokens(), layer_bytes.len());
        let inside = tokens.start <= tokens.end && tokens.end <= len;
        ensure!(inside, "tokens", "{tokens:?} is not within the prompt's {len}");
        ensure!(layers > 0, "caches", "expected one for each layer of the stage, got none");
        let parts = match space.layers {
            None => vec![(Part::Stage(space.topology.coordinates(rank)?.pp), 0..layers)],
            Some(all) => {
                let fits = first_layer.saturating_add(layers) <= all;
                ensure!(fits, "first_layer", "{layers} layers from {first_layer} pass the key space's {all}");
                (0..layers).map(|layer| (Part::Layer(first_layer + layer), layer..layer + 1)).collect()
            }
        };
        let chunks = tokens.start / space.chunk_tokens()..tokens.end / space.chunk_tokens();
        Ok(Self { space, prompt, rank, held: space.held_by(rank)?, layer_bytes, parts, chunks })
    }

    pub fn chunks(&self) -> Range<usize> {
        self.chunks.clone()
    }

    /// Puts the values that this rank is the writer of. Only a failure of `pages` is an error.
    pub fn save(&self, store: &dyn Store, pages: &mut dyn LocalPages) -> Result<Saved> {
        let (holders, rank) = (self.space.holders(self.held), self.rank % self.space.topology.stage_size());
        let (values, sizes) =
            self.values(self.chunks().filter(|chunk| holders[chunk % holders.len()] == rank));
        let (mut saved, mut staging) = (Saved::default(), Vec::new());
        for batch in batches(&sizes, MAX_BATCH_VALUES, MAX_BATCH_BYTES) {
            saved.failure = self.save_batch(store, pages, &values[batch], &mut staging, &mut saved)?;
            if saved.failure.is_some() {
                break;
            }
        }
        Ok(saved)
    }

    fn save_batch(
        &self,
        store: &dyn Store,
        pages: &mut dyn LocalPages,
        values: &[Value],
        staging: &mut Vec<u8>,
        saved: &mut Saved,
    ) -> Result<Option<Miss>> {
        let keys = self.keys(values);
        let answers = match complete(&keys, store.exists(&keys)) {
            Ok(answers) => answers,
            Err(error) => return Ok(Some(self.miss(values[0], Reason::of_error(error)))),
        };
        let wanted = values.iter().zip(answers).filter(|&(_, answer)| answer != Presence::Present);
        let wanted: Vec<Value> = wanted.map(|(&value, _)| value).collect();
        saved.existing += values.len() - wanted.len();
        if wanted.is_empty() {
            return Ok(None);
        }
        let mut buffers = self.carve(staging, &wanted)?;
        for (&(chunk, part), buffer) in wanted.iter().zip(&mut buffers) {
            self.spans(part).try_for_each(|(layer, span)| pages.read(chunk, layer, &mut buffer[span]))?;
        }
        let (keys, buffers): (_, Vec<&[u8]>) =
            (self.keys(&wanted), buffers.iter().map(|bytes| &**bytes).collect());
        let results = complete(&keys, store.put(&keys, &buffers)).unwrap_or_else(|error| vec![Err(error)]);
        saved.written += results.iter().flatten().count();
        let failure = wanted.iter().zip(results).find_map(|(&value, result)| Some((value, result.err()?)));
        Ok(failure.map(|(value, error)| self.miss(value, Reason::of_error(error))))
    }

    /// Loads this rank's values up to the first that fails. Only a failure of `pages` is an error.
    ///
    /// A value reaches the cache only if it came whole. Layerwise, the chunk that failed may be partly written.
    pub fn load(&self, store: &dyn Store, pages: &mut dyn LocalPages) -> Result<Loaded> {
        let (values, sizes) = self.values(self.chunks());
        let mut staging = Vec::new();
        for batch in batches(&sizes, MAX_BATCH_VALUES, MAX_BATCH_BYTES) {
            let values = &values[batch];
            let (keys, mut buffers) = (self.keys(values), self.carve(&mut staging, values)?);
            let results =
                complete(&keys, store.get(&keys, &mut buffers)).unwrap_or_else(|error| vec![Err(error)]);
            for ((&(chunk, part), buffer), result) in values.iter().zip(buffers).zip(results) {
                let reason = match result {
                    Ok(got) if got == buffer.len() => {
                        self.spans(part)
                            .try_for_each(|(layer, span)| pages.write(chunk, layer, &buffer[span]))?;
                        continue;
                    }
                    Ok(got) => Reason::WrongSize { expected: buffer.len(), got },
                    Err(error) => Reason::of_error(error),
                };
                let miss = Some(self.miss((chunk, part), reason));
                return Ok(Loaded { tokens: chunk * self.space.chunk_tokens(), miss });
            }
        }
        Ok(Loaded { tokens: self.chunks.end * self.space.chunk_tokens(), miss: None })
    }

    /// The values of these chunks, and their sizes.
    fn values(&self, chunks: impl Iterator<Item = usize>) -> (Vec<Value>, Vec<usize>) {
        let values = chunks.flat_map(|chunk| (0..self.parts.len()).map(move |part| (chunk, part)));
        values.map(|value| (value, self.size(value))).unzip()
    }

    fn size(&self, (_, part): Value) -> usize {
        self.layer_bytes[self.parts[part].1.clone()].iter().sum()
    }

    /// Each layer of a part, and where it lies in the value.
    fn spans(&self, part: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.parts[part].1.clone().scan(0, |end, layer| {
            let start = std::mem::replace(end, *end + self.layer_bytes[layer]);
            Some((layer, start..*end))
        })
    }

    fn key(&self, (chunk, part): Value) -> Key {
        self.space.key(self.held, self.parts[part].0, self.prompt.hash(chunk))
    }

    fn keys(&self, values: &[Value]) -> Keys {
        let mut keys = Keys::default();
        values.iter().for_each(|&value| keys.push(&self.key(value).to_string(), ""));
        keys
    }

    fn miss(&self, value: Value, reason: Reason) -> Miss {
        Miss { chunk: value.0, key: self.key(value), reason }
    }

    /// A buffer for each value.
    fn carve<'s>(&self, staging: &'s mut Vec<u8>, values: &[Value]) -> Result<Vec<&'s mut [u8]>> {
        let bytes = values.iter().map(|&value| self.size(value)).sum();
        if staging.len() < bytes {
            *staging = reserve(bytes, "values of the KV pool")?;
            staging.resize(bytes, 0);
        }
        let mut rest = staging.as_mut_slice();
        Ok(values.iter().filter_map(|&value| rest.split_off_mut(..self.size(value))).collect())
    }
}
