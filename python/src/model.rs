//! `Model`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use ascend_sfa::{Error, Result, plan};
use pyo3::prelude::*;

use crate::config::AttentionShape;
use crate::error::{detached, guarded};

/// Far above any real `config.json`, and far below a weights file given by mistake.
const MAX_CONFIG_BYTES: u64 = 16 << 20;

/// A model's attention shapes: by name, or from a Hugging Face `config.json` or the folder that holds it.
#[pyclass(module = "ascend_sfa", frozen, eq)]
#[derive(PartialEq)]
pub(crate) struct Model(plan::Model);

fn read_config(path: &Path) -> Result<String> {
    let file = if path.is_dir() { path.join("config.json") } else { path.to_owned() };
    let mut text = String::new();
    let read = File::open(&file).and_then(|file| file.take(MAX_CONFIG_BYTES + 1).read_to_string(&mut text));
    let cause = match read {
        Ok(len) if len as u64 <= MAX_CONFIG_BYTES => return Ok(text),
        Ok(_) => "it is too large to be a config.json".to_owned(),
        Err(error) => error.to_string(),
    };
    let (names, file) = (plan::Model::NAMES.join(", "), file.display());
    Err(Error::invalid(
        "name_or_path",
        format_args!("is none of {names}, and {file} cannot be read: {cause}"),
    ))
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, name_or_path: PathBuf) -> PyResult<Self> {
        let from_file = |_| plan::Model::from_config_json(&read_config(&name_or_path)?);
        detached(py, || plan::Model::named(&name_or_path.to_string_lossy()).or_else(from_file)).map(Self)
    }

    /// Reads the text of a `config.json`.
    #[staticmethod]
    fn from_json(text: &str) -> PyResult<Self> {
        guarded(|| plan::Model::from_config_json(text)).map(Self)
    }

    #[getter]
    fn shape(&self) -> AttentionShape {
        AttentionShape(self.0.shape)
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
