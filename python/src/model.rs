//! `Model`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use ascend_sfa::{Error, Result, plan};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::config::AttentionShape;
use crate::error::{detached, guarded};
use crate::pickle::{Constructor, Recipe};

/// Far above any real `config.json`, and far below a weights file given by mistake.
const MAX_CONFIG_BYTES: u64 = 16 << 20;

/// A model's attention shapes: by name, or from a Hugging Face `config.json` or the folder that holds it.
#[pyclass(module = "ascend_sfa", frozen, eq)]
pub(crate) struct Model(plan::Model, Source);

/// What a copy is made from. It holds no path, as another host may lack the file.
enum Source {
    Name(String),
    ConfigText(String),
}

impl PartialEq for Model {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

fn read_config(path: &Path) -> Result<String> {
    let file = if path.is_dir() { path.join("config.json") } else { path.to_owned() };
    let unreadable = |cause: &str| {
        let names = plan::Model::NAMES.join(", ");
        let reason = format!("is none of {names}, and {} cannot be read: {cause}", file.display());
        Error::invalid("name_or_path", reason)
    };
    let mut bytes = Vec::new();
    let read = File::open(&file).and_then(|file| file.take(MAX_CONFIG_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| unreadable(&error.to_string()))? as u64 > MAX_CONFIG_BYTES {
        return Err(unreadable("it is too large to be a config.json"));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        return Err(unreadable("it is not UTF-8 text, nor UTF-16 with a byte-order mark"));
    }
    Ok(text.into_owned())
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, name_or_path: PathBuf) -> PyResult<Self> {
        let name = name_or_path.to_string_lossy();
        match plan::Model::named(&name) {
            Ok(model) => Ok(Self(model, Source::Name(name.into_owned()))),
            Err(_) => Self::from_json(py, detached(py, || read_config(&name_or_path))?),
        }
    }

    /// Reads the text of a `config.json`. What may mean another attention than the layer's is a `UserWarning`.
    #[staticmethod]
    fn from_json(py: Python<'_>, text: String) -> PyResult<Self> {
        let (model, warnings) = guarded(|| plan::Model::with_warnings(&text))?;
        for warning in warnings {
            py.import("warnings")?.call_method1("warn", (warning,))?;
        }
        Ok(Self(model, Source::ConfigText(text)))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Recipe<'py> {
        match &self.1 {
            Source::Name(name) => Constructor::of::<Self>(py).with("name_or_path", name)?.recipe(),
            Source::ConfigText(text) => {
                let read = py.import("operator")?.call_method1("methodcaller", ("from_json", text))?;
                Ok((read, (py.get_type::<Self>(),).into_bound_py_any(py)?))
            }
        }
    }

    #[getter]
    fn shape(&self) -> AttentionShape {
        AttentionShape { sizes: self.0.shape, index_pool: self.0.index_pool }
    }

    /// For each sparse attention layer, whether it has an indexer. One without reuses the last top-k.
    #[getter]
    fn indexer_layers(&self) -> Vec<bool> {
        self.0.indexer_layers.clone()
    }

    /// The longest request, where the model states it.
    #[getter]
    fn max_context(&self) -> Option<usize> {
        self.0.max_context
    }
}
