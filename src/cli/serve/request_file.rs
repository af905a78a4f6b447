//! One request as `run` reads it: a layer's inputs for every token, and perhaps the expected results.

use std::collections::BTreeMap;
use std::path::Path;

use super::tensor_file::TensorFile;
use crate::cluster::{IndexerTokens, Tokens};
use crate::error::{Error, Result, ensure, ensure_size};
use crate::memory::{DType, Tensor};
use crate::plan::{AttentionShape, MAX_POSITIONS};

/// The inputs and their axes.
const INPUTS: [(&str, &[&str]); 7] = [
    ("q_nope", &["tokens", "heads", "latent width"]),
    ("q_rope", &["tokens", "heads", "rope width"]),
    ("kv_latent", &["tokens", "latent width"]),
    ("k_rope", &["tokens", "rope width"]),
    ("index_q", &["tokens", "indexer heads", "indexer width"]),
    ("index_k", &["tokens", "indexer width"]),
    ("index_weights", &["tokens", "indexer heads"]),
];
const ANSWERS: [(&str, &[&str]); 2] =
    [("out", &["tokens", "heads", "latent width"]), ("topk", &["tokens", "top-k"])];

/// A request whose header has been checked.
pub(in crate::cli) struct RequestFile {
    file: TensorFile,
    pub tokens: usize,
    pub shape: AttentionShape,
    /// The type of `q_nope`.
    pub dtype: DType,
}

/// What a file expects of a run.
pub(in crate::cli) struct Answers {
    pub out: Option<Tensor>,
    pub topk: Option<Tensor>,
    /// The types of the inputs that they were computed from.
    pub input_types: Vec<DType>,
}

impl RequestFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let topk = number(&file, "topk")?;
        ensure!(
            topk >= 1.0 && topk.fract() == 0.0,
            "metadata topk",
            "must be a whole number from 1, got {topk}"
        );
        let has_rope = file.shape("q_rope").or(file.shape("k_rope")).is_some();

        // Each axis takes its size from the first tensor that has it.
        let mut sizes = BTreeMap::from([("top-k", (topk as usize, "the metadata"))]);
        for (name, axes) in INPUTS.into_iter().chain(ANSWERS) {
            let Some(shape) = file.shape(name) else {
                let optional = ANSWERS.iter().any(|&(answer, _)| answer == name)
                    || (name.ends_with("rope") && !has_rope);
                ensure!(optional, name, "is missing; the file has the tensors {:?}", file.names());
                continue;
            };
            ensure!(
                shape.len() == axes.len(),
                name,
                "must have the axes [{}], got {shape:?}",
                axes.join(", ")
            );
            for (&axis, &size) in axes.iter().zip(shape) {
                let (known, source) = *sizes.entry(axis).or_insert((size, name));
                ensure!(
                    size == known,
                    name,
                    "has shape {shape:?}: {axis} is {size} here but {known} in {source}"
                );
            }
            let (dtype, indices) = (file.dtype(name)?, name == "topk");
            let expected = if indices { "int32 or int64" } else { "bf16, f16 or f32" };
            ensure!(dtype.is_float() != indices, name, "must be {expected}, got {dtype}");
        }
        for name in file.names().iter().filter(|name| !known_names().contains(&name.as_str())) {
            log::warn!("{}: the tensor `{name}` is not used", path.display());
        }
        let size = |axis| sizes.get(axis).map_or(0, |&(size, _)| size);
        let shape = AttentionShape {
            heads: size("heads"),
            latent_dim: size("latent width"),
            rope_dim: size("rope width"),
            index_heads: size("indexer heads"),
            index_dim: size("indexer width"),
            topk: size("top-k"),
            scale: number(&file, "scale")? as f32,
        };
        shape.check()?;
        ensure_size("the tokens of q_nope", size("tokens"), MAX_POSITIONS)?;
        Ok(Self { tokens: size("tokens"), shape, dtype: file.dtype("q_nope")?, file })
    }

    /// The inputs that the file holds, with their types.
    pub fn input_types(&self) -> impl Iterator<Item = (&'static str, DType)> {
        INPUTS.into_iter().filter_map(|(name, _)| Some((name, self.file.dtype(name).ok()?)))
    }

    /// The inputs in `dtype`, and the answers.
    pub fn load(self, dtype: DType) -> Result<(Tokens, Answers)> {
        let input_types = self.input_types().map(|(_, dtype)| dtype).collect();
        let mut tensors = self.file.load(&known_names())?;
        let mut input = |name: &str| match tensors.remove(name) {
            Some(tensor) => convert(tensor, dtype),
            None if name == "q_rope" => Tensor::zeros(dtype, &[self.tokens, self.shape.heads, 0]),
            None => Tensor::zeros(dtype, &[self.tokens, 0]),
        };
        let tokens = Tokens {
            q_nope: input("q_nope")?,
            q_rope: input("q_rope")?,
            kv_latent: input("kv_latent")?,
            k_rope: input("k_rope")?,
            indexer: Some(IndexerTokens {
                q: input("index_q")?,
                key: input("index_k")?,
                weights: input("index_weights")?,
            }),
        };
        Ok((tokens, Answers { out: tensors.remove("out"), topk: tensors.remove("topk"), input_types }))
    }
}

fn known_names() -> Vec<&'static str> {
    INPUTS.into_iter().chain(ANSWERS).map(|(name, _)| name).collect()
}

fn number(file: &TensorFile, key: &str) -> Result<f64> {
    let field = format!("metadata {key}");
    let text = file.metadata(key).ok_or_else(|| Error::invalid(&field, "is missing"))?;
    text.trim().parse().map_err(|_| Error::invalid(&field, format_args!("must be a number, got `{text}`")))
}

/// Converts in pieces, so that no f32 copy of the whole tensor is needed.
fn convert(source: Tensor, dtype: DType) -> Result<Tensor> {
    const PIECE: usize = 4096;
    if source.dtype() == dtype {
        return Ok(source);
    }
    let (mut target, mut values) = (Tensor::zeros(dtype, source.shape())?, [0.0; PIECE]);
    let pieces = source.bytes().chunks(PIECE * source.dtype().size());
    for (from, to) in pieces.zip(target.bytes_mut().chunks_mut(PIECE * dtype.size())) {
        source.dtype().decode(from, &mut values);
        dtype.encode(&values, to);
    }
    Ok(target)
}
