//! `ascend_sfa.pool`.

use ascend_sfa::Error;
use ascend_sfa::pool::{self, Keys, Part, Presence, Prompt};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyList, PyString};

use crate::config::LayerConfig;
use crate::convert::{optional_size, size, type_name};
use crate::error::{OrRaise, describe, guarded, invalid, raise, require};
use crate::pickle::{Constructor, Recipe};
use crate::topology::Topology;

/// The keys of one model on one topology, or for the caches of a `LayerConfig`.
///
/// `portable` keys and values do not depend on TP, PCP, DCP, the interleave or the indexer shards, and a chunk is
/// one block. `draft_layers` says that the caches include an MTP layer: a hit's last chunk is then computed again.
#[pyclass(module = "ascend_sfa.pool", frozen)]
pub(crate) struct KeySpace(pub(crate) pool::KeySpace, Arguments);

/// What a key space was made from, for pickling.
struct Arguments {
    model: String,
    layout: Py<PyAny>,
    format: String,
    layers: Option<usize>,
    kv_heads: usize,
    max_model_len: Option<usize>,
    cache_family: Option<String>,
    portable: bool,
    draft_layers: bool,
}

#[pymethods]
impl KeySpace {
    #[new]
    #[pyo3(signature = (model, layout, *, format="no_pcp", layers=None, kv_heads=1, max_model_len=None, cache_family=None, portable=false, draft_layers=false))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        model: &str,
        layout: &Bound<'_, PyAny>,
        format: &str,
        layers: Option<i64>,
        kv_heads: i64,
        max_model_len: Option<i64>,
        cache_family: Option<&str>,
        portable: bool,
        draft_layers: bool,
    ) -> PyResult<Self> {
        let layers = optional_size("layers", layers)?;
        let kv_heads = size("kv_heads", kv_heads)?;
        let max_model_len = optional_size("max_model_len", max_model_len)?;
        let space = match (layout.cast::<Topology>(), layout.cast::<LayerConfig>()) {
            (Ok(topology), _) => guarded(|| pool::KeySpace::new(model, topology.get().0))?,
            (_, Ok(config)) => guarded(|| pool::KeySpace::for_layer(model, &config.get().0))?,
            _ => {
                let got = type_name(layout);
                return Err(invalid(
                    "layout",
                    format_args!("expected a Topology or a LayerConfig, got {got}"),
                ));
            }
        };
        let space = guarded(|| {
            let space = space.with_format(format.parse()?)?.with_kv_heads(kv_heads)?;
            let space = layers.into_iter().try_fold(space, pool::KeySpace::layerwise)?;
            let space = max_model_len.into_iter().try_fold(space, pool::KeySpace::with_max_model_len)?;
            let space = cache_family.into_iter().try_fold(space, pool::KeySpace::with_family)?;
            let space = if portable { space.portable()? } else { space };
            Ok(if draft_layers { space.with_draft_layers() } else { space })
        })?;
        let arguments = Arguments {
            model: model.to_owned(),
            layout: layout.clone().unbind(),
            format: format.to_owned(),
            layers,
            kv_heads,
            max_model_len,
            cache_family: cache_family.map(str::to_owned),
            portable,
            draft_layers,
        };
        Ok(Self(space, arguments))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Recipe<'py> {
        let Self(_, given) = self;
        Constructor::of::<Self>(py)
            .with("model", &given.model)?
            .with("layout", &given.layout)?
            .with("format", &given.format)?
            .with("layers", given.layers)?
            .with("kv_heads", given.kv_heads)?
            .with("max_model_len", given.max_model_len)?
            .with("cache_family", &given.cache_family)?
            .with("portable", given.portable)?
            .with("draft_layers", given.draft_layers)?
            .recipe()
    }

    /// The tokens of one chunk: block size times DCP, or the block size for portable keys.
    #[getter]
    fn chunk_tokens(&self) -> usize {
        self.0.chunk_tokens()
    }

    /// Every key of the prompt, in vllm-ascend's order.
    fn keys<'py>(&self, prompt_tokens: i64, hashes: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
        let prompt = prompt(prompt_tokens, hashes)?;
        PyList::new(hashes.py(), guarded(|| self.0.keys(&prompt))?)
    }

    /// Finds the longest prefix of which every shard exists.
    ///
    /// `exists` takes a list of keys and answers 1 for each that is present. If it raises, that is a miss.
    #[pyo3(signature = (prompt_tokens, hashes, exists, *, local_tokens=0))]
    fn lookup(
        &self,
        prompt_tokens: i64,
        hashes: &Bound<'_, PyAny>,
        exists: &Bound<'_, PyAny>,
        local_tokens: i64,
    ) -> PyResult<Hit> {
        require!(exists.is_callable(), "exists", "expected a function, got {}", type_name(exists));
        let prompt = prompt(prompt_tokens, hashes)?;
        let local_tokens = size("local_tokens", local_tokens)?;
        let mut interrupt = None;
        let hit = guarded(|| {
            self.0.lookup_with(&prompt, local_tokens, |keys| {
                ask(exists, keys).map_err(|error| {
                    // Ctrl-C is not a fault of the store.
                    let cause = describe(exists.py(), &error).map_err(|raised| interrupt = Some(raised));
                    Error::Store(cause.unwrap_or_default())
                })
            })
        })?;
        interrupt.map_or(Ok(Hit(hit)), Err)
    }
}

pub(crate) fn prompt(tokens: i64, hashes: &Bound<'_, PyAny>) -> PyResult<Prompt> {
    let tokens = size("prompt_tokens", tokens)?;
    let wrong = || Error::invalid("hashes", "expected a list of hex strings, or one of bytes");
    let items: Vec<Bound<'_, PyAny>> = hashes.extract().or_raise(hashes.py(), |_| wrong())?;
    if items.first().is_some_and(|first| first.is_instance_of::<PyBytes>()) {
        let raw = items.iter().map(|hash| Some(hash.cast::<PyBytes>().ok()?.as_bytes()));
        let raw = raw.collect::<Option<Vec<_>>>().ok_or_else(|| raise(wrong()))?;
        guarded(|| Prompt::new(tokens, raw))
    } else {
        let hex = items.iter().map(|hash| hash.cast::<PyString>().ok()?.to_str().ok());
        let hex = hex.collect::<Option<Vec<_>>>().ok_or_else(|| raise(wrong()))?;
        guarded(|| Prompt::from_hex(tokens, hex))
    }
}

fn ask(exists: &Bound<'_, PyAny>, keys: &Keys) -> PyResult<Vec<Presence>> {
    let reply = exists.call1((PyList::new(exists.py(), keys.iter())?,))?;
    let one = PyInt::new(exists.py(), 1);
    // Only the last window can have a miss, and Python counts a list faster than its iterator hands it over.
    if reply.is_exact_instance_of::<PyList>()
        && reply.len()? == keys.len()
        && reply.call_method1(intern!(exists.py(), "count"), (&one,))?.eq(keys.len())?
    {
        return Ok(vec![Presence::Present; keys.len()]);
    }
    let mut answers = Vec::with_capacity(keys.len());
    // One answer too many is enough to see that the reply is wrong.
    for code in reply.try_iter()?.take(keys.len() + 1) {
        let code = code?;
        answers.push(match code.is(&one) || code.eq(&one)? {
            true => Presence::Present,
            false if code.eq(0)? => Presence::Absent,
            false => Presence::Failed(code.extract()?),
        });
    }
    Ok(answers)
}

/// The result of a lookup.
#[pyclass(module = "ascend_sfa.pool", frozen)]
struct Hit(pool::Hit);

#[pymethods]
impl Hit {
    /// The tokens of the leading chunks whose keys all exist.
    #[getter]
    fn hit_tokens(&self) -> usize {
        self.0.tokens
    }

    /// The tokens that need not be computed, beyond those cached locally. The next step starts after them.
    #[getter]
    fn new_tokens(&self) -> usize {
        self.0.new_tokens
    }

    /// What ended the hit, or None if that was the prompt's end or `max_model_len`.
    #[getter]
    fn miss(&self) -> Option<Miss> {
        self.0.miss.as_ref().map(Miss::from)
    }

    fn __repr__(&self) -> String {
        let miss = self.0.miss.as_ref().map_or_else(|| "None".into(), |miss| format!("<{miss}>"));
        format!("Hit(hit_tokens={}, new_tokens={}, miss={miss})", self.0.tokens, self.0.new_tokens)
    }
}

/// The key at which a lookup, load or save stopped, and why: `absent`, a `store error`, or a wrong size
/// with its likely cause.
#[pyclass(module = "ascend_sfa.pool", frozen, get_all)]
pub(crate) struct Miss {
    chunk: usize,
    pp_rank: Option<usize>,
    layer: Option<usize>,
    dcp: usize,
    head: usize,
    key: String,
    reason: String,
}

impl From<&pool::Miss> for Miss {
    fn from(miss: &pool::Miss) -> Self {
        let (pp_rank, layer) = match miss.key.part {
            Part::Stage(stage) => (Some(stage), None),
            Part::Layer(layer) => (None, Some(layer)),
        };
        let chunk = miss.chunk;
        let dcp = miss.key.dcp;
        let head = miss.key.head;
        Self { chunk, pp_rank, layer, dcp, head, key: miss.key.to_string(), reason: miss.explanation() }
    }
}

#[pymethods]
impl Miss {
    fn __repr__(&self) -> String {
        format!("Miss(chunk={}, key='{}', reason='{}')", self.chunk, self.key, self.reason)
    }
}

/// The classes that `pool.py` exports.
#[pymodule]
pub(crate) mod _pool {
    #[pymodule_export]
    use super::{Hit, KeySpace, Miss};
    #[pymodule_export]
    use crate::pages::{Prefix, Store};
}
