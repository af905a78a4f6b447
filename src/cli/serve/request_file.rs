//! One request as `run` reads it: a layer's inputs for every token, and perhaps the expected results.

use std::collections::BTreeMap;
use std::path::Path;

use super::tensor_file::TensorFile;
use crate::cli::options::LayerSizes;
use crate::cluster::{IndexerTokens, Tokens};
use crate::config::check_pool_size;
use crate::error::{Error, Result, ensure, ensure_size};
use crate::memory::{DType, Tensor};
use crate::plan::{AttentionShape, MAX_POSITIONS};

/// The inputs and their axes.
const INPUTS: [(&str, &[&str]); 8] = [
    ("q_nope", &["tokens", "heads", "latent width"]),
    ("q_rope", &["tokens", "heads", "rope width"]),
    ("kv_latent", &["tokens", "latent width"]),
    ("k_rope", &["tokens", "rope width"]),
    ("index_q", &["tokens", "indexer heads", "indexer width"]),
    ("index_k", &["tokens", "indexer width"]),
    ("index_gate", &["tokens", "indexer width"]),
    ("index_weights", &["tokens", "indexer heads"]),
];
const ANSWERS: [(&str, &[&str]); 2] =
    [("out", &["tokens", "heads", "latent width"]), ("topk", &["tokens", "top-k"])];

/// What a file's metadata would say. `safetensors.torch.save_file` writes none unless it is asked to.
#[derive(clap::Args, Clone, Copy)]
pub(in crate::cli) struct MetadataArgs {
    /// The factor on attention logits [default: each file's metadata `scale`]
    #[arg(long, value_name = "FACTOR")]
    scale: Option<f64>,
    /// The keys that each query selects [default: each file's metadata `topk`]
    #[arg(long, value_name = "K")]
    topk: Option<usize>,
    /// The tokens that share one indexer key [default: each file's metadata `index_pool`, or 1]
    #[arg(long, value_name = "P")]
    index_pool: Option<usize>,
}

/// A request whose header has been checked.
pub(in crate::cli) struct RequestFile {
    file: TensorFile,
    /// The shape of each tensor that is used, without the spare axes of size 1.
    shapes: BTreeMap<&'static str, Vec<usize>>,
    pub tokens: usize,
    pub sizes: LayerSizes,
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
    pub fn open(path: &Path, given: MetadataArgs) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let (topk, topk_source) = count(&file, path, "topk", given.topk)?;
        let says_pools = given.index_pool.is_some() || file.metadata("index_pool").is_some();
        let index_pool = match says_pools || file.shape("index_gate").is_some() {
            true => count(&file, path, "index_pool", given.index_pool)?.0,
            false => 1,
        };
        check_pool_size(index_pool, topk)?;
        let columns_source = match index_pool {
            1 => topk_source,
            _ => format!("{topk_source} + index_pool - 1"),
        };
        let has_rope = file.shape("q_rope").or(file.shape("k_rope")).is_some();

        // Each axis takes its size from the first tensor that has it.
        let mut sizes = BTreeMap::from([("top-k", (topk + index_pool - 1, columns_source.as_str()))]);
        let mut shapes = BTreeMap::new();
        let inputs = INPUTS.into_iter().filter(|&(name, _)| name != "index_gate" || index_pool > 1);
        for (name, axes) in inputs.chain(ANSWERS) {
            let Some(stored) = file.shape(name) else {
                let optional = ANSWERS.iter().any(|&(answer, _)| answer == name)
                    || (name.ends_with("rope") && !has_rope);
                ensure!(optional, name, "is missing; the file has the tensors {:?}", file.names());
                continue;
            };
            let shape = without_spare_axes(name, stored, axes)?;
            for (&axis, &size) in axes.iter().zip(&shape) {
                let (known, source) = *sizes.entry(axis).or_insert((size, name));
                ensure!(
                    size == known,
                    name,
                    "has shape {stored:?}: {axis} is {size} here but {known} in {source}"
                );
            }
            let dtype = file.dtype(name)?;
            let indices = name == "topk";
            let expected = if indices { "int32 or int64" } else { "of a float type" };
            ensure!(dtype.is_float() != indices, name, "must be {expected}, got {dtype}");
            shapes.insert(name, shape);
        }
        for name in file.names().iter().filter(|name| !shapes.contains_key(name.as_str())) {
            log::warn!("{}: the tensor `{name}` is not used", path.display());
        }
        let size = |axis| sizes.get(axis).map_or(0, |&(size, _)| size);
        let shape = AttentionShape {
            heads: size("heads"),
            latent_dim: size("latent width"),
            rope_dim: size("rope width"),
            index_heads: size("indexer heads"),
            index_dim: size("indexer width"),
            topk,
            scale: setting(&file, path, "scale", given.scale)? as f32,
        };
        shape.check()?;
        ensure_size("the tokens of q_nope", size("tokens"), MAX_POSITIONS)?;
        Ok(Self {
            tokens: size("tokens"),
            sizes: LayerSizes { shape, index_pool },
            dtype: file.dtype("q_nope")?,
            file,
            shapes,
        })
    }

    /// The inputs that the file holds, with their types.
    pub fn input_types(&self) -> impl Iterator<Item = (&'static str, DType)> {
        let used = INPUTS.into_iter().filter(|(name, _)| self.shapes.contains_key(name));
        used.filter_map(|(name, _)| Some((name, self.file.dtype(name).ok()?)))
    }

    /// The inputs, each in its own type, and the answers.
    pub fn load(self) -> Result<(Tokens, Answers)> {
        let input_types = self.input_types().map(|(_, dtype)| dtype).collect();
        let mut tensors = self.file.load(&self.shapes)?;
        let gate = tensors.remove("index_gate");
        let mut input = |name: &str| match tensors.remove(name) {
            Some(tensor) => Ok(tensor),
            None if name == "q_rope" => Tensor::zeros(self.dtype, &[self.tokens, self.sizes.shape.heads, 0]),
            None => Tensor::zeros(self.dtype, &[self.tokens, 0]),
        };
        let tokens = Tokens {
            q_nope: input("q_nope")?,
            q_rope: input("q_rope")?,
            kv_latent: input("kv_latent")?,
            k_rope: input("k_rope")?,
            indexer: Some(IndexerTokens {
                q: input("index_q")?,
                key: with_gate(input("index_k")?, gate)?,
                weights: input("index_weights")?,
            }),
        };
        Ok((tokens, Answers { out: tensors.remove("out"), topk: tensors.remove("topk"), input_types }))
    }
}

/// Puts each token's gate after its key, in a type that holds both.
fn with_gate(key: Tensor, gate: Option<Tensor>) -> Result<Tensor> {
    let Some(gate) = gate else { return Ok(key) };
    let dtype = if key.dtype() == gate.dtype() { key.dtype() } else { DType::F32 };
    let width = key.shape()[1];
    let mut both = Tensor::zeros(dtype, &[key.shape()[0], 2 * width])?;
    both.view_mut().narrow(1, 0..width)?.copy_from(&convert(key, dtype)?.view());
    both.view_mut().narrow(1, width..2 * width)?.copy_from(&convert(gate, dtype)?.view());
    Ok(both)
}

/// Drops a leading batch axis of size 1, and the single KV head that the vendor's operators put after the tokens.
fn without_spare_axes(name: &str, stored: &[usize], axes: &[&str]) -> Result<Vec<usize>> {
    let mut shape = stored.to_vec();
    while shape.len() > axes.len()
        && let Some(spare) = shape[..2].iter().position(|&size| size == 1)
    {
        shape.remove(spare);
    }
    let remedy =
        if shape.len() > axes.len() { "; save each request of a batch in a file of its own" } else { "" };
    ensure!(
        shape.len() == axes.len(),
        name,
        "must have the axes [{}], got {stored:?}{remedy}",
        axes.join(", ")
    );
    Ok(shape)
}

/// A setting that is a whole number from 1, and the name of its source.
fn count(file: &TensorFile, path: &Path, key: &str, option: Option<usize>) -> Result<(usize, String)> {
    let value = setting(file, path, key, option.map(|given| given as f64))?;
    let source = if option.is_some() { option_name(key) } else { format!("metadata {key}") };
    ensure!(value >= 1.0 && value.fract() == 0.0, source, "must be a whole number from 1, got {value}");
    Ok((value as usize, source))
}

fn option_name(key: &str) -> String {
    format!("--{}", key.replace('_', "-"))
}

/// The value of the option `--KEY`, or else that of the metadata `KEY`.
fn setting(file: &TensorFile, path: &Path, key: &str, option: Option<f64>) -> Result<f64> {
    let field = format!("metadata {key}");
    let flag = option_name(key);
    let Some(text) = file.metadata(key) else {
        return option.ok_or_else(|| Error::invalid(field, format_args!("is missing; pass {flag}")));
    };
    let stored = text.trim().parse::<f64>().ok();
    if let Some(given) = option
        && stored.is_none_or(|stored| stored as f32 != given as f32)
    {
        log::warn!("{}: {flag} {given} replaces the metadata's `{text}`", path.display());
    }
    option.or(stored).ok_or_else(|| Error::invalid(field, format_args!("must be a number, got `{text}`")))
}

/// The same inputs, all in `dtype`.
pub(in crate::cli) fn in_type(tokens: Tokens, dtype: DType) -> Result<Tokens> {
    let convert = |tensor| convert(tensor, dtype);
    let indexer = match tokens.indexer {
        Some(IndexerTokens { q, key, weights }) => {
            Some(IndexerTokens { q: convert(q)?, key: convert(key)?, weights: convert(weights)? })
        }
        None => None,
    };
    Ok(Tokens {
        q_nope: convert(tokens.q_nope)?,
        q_rope: convert(tokens.q_rope)?,
        kv_latent: convert(tokens.kv_latent)?,
        k_rope: convert(tokens.k_rope)?,
        indexer,
    })
}

/// Converts in pieces, so that no f32 copy of the whole tensor is needed.
fn convert(source: Tensor, dtype: DType) -> Result<Tensor> {
    const PIECE: usize = 4096;
    if source.dtype() == dtype {
        return Ok(source);
    }
    let mut target = Tensor::zeros(dtype, source.shape())?;
    let mut values = [0.0; PIECE];
    let pieces = source.bytes().chunks(PIECE * source.dtype().size());
    for (from, to) in pieces.zip(target.bytes_mut().chunks_mut(PIECE * dtype.size())) {
        source.dtype().decode(from, &mut values);
        dtype.encode(&values, to);
    }
    Ok(target)
}
