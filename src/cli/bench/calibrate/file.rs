//! The file that a calibration writes, whole or not at all.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::error::{Error, Result, ensure};
use crate::plan::Hardware;

const OPTION: &str = "--calibrate";

pub(super) struct HardwareFile {
    path: PathBuf,
    folder: PathBuf,
}

impl HardwareFile {
    /// Refuses a path that cannot be written, or that is the file of `--model`. Changes nothing.
    pub fn prepare(given: &Path, model: &Path) -> Result<Self> {
        let shown = given.display();
        let name = given.to_string_lossy();
        ensure!(
            Hardware::named(&name).is_none(),
            OPTION,
            "--hardware {shown} would not read it; use another name"
        );
        ensure!(!name.ends_with('/') && !name.ends_with("/."), OPTION, "{shown} names a folder");
        let unwritable = |error| Error::invalid(OPTION, format_args!("cannot write {shown}: {error}"));

        let path = match given.canonicalize() {
            Ok(existing) => {
                ensure!(existing.is_file(), OPTION, "{shown} is not a regular file");
                let model_file = if model.is_dir() { &model.join("config.json") } else { model };
                let is_model = model_file.canonicalize().is_ok_and(|model_file| model_file == existing);
                ensure!(!is_model, OPTION, "would overwrite the model's {shown}");
                File::options().append(true).open(&existing).map_err(unwritable)?;
                existing
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                std::path::absolute(given).map_err(unwritable)?
            }
            Err(error) => return Err(unwritable(error)),
        };
        let folder = path.parent().unwrap_or(&path).to_owned();
        tempfile::tempfile_in(&folder).map_err(unwritable)?;
        Ok(Self { path, folder })
    }

    pub fn write(&self, hardware: &Hardware) -> anyhow::Result<()> {
        let replace = || -> std::io::Result<()> {
            // `File::create_new` gives the usual permissions; a temporary file's own are private.
            let mut file = tempfile::Builder::new().make_in(&self.folder, |path| File::create_new(path))?;
            writeln!(file, "{}", hardware.to_json())?;
            file.as_file().sync_all()?;
            file.persist(&self.path)?;
            Ok(())
        };
        replace().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
