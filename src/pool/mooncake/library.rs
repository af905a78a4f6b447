//! Finds `libmooncake_store.so`.

use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::client::Api;
use crate::error::{Error, Result};

const FILE: &str = "libmooncake_store.so";
const VARIABLE: &str = "ASCEND_SFA_MOONCAKE_LIBRARY";

/// Loads the file or folder that was named, else the loader's own copy, else that of the installed wheel.
pub(super) fn load(named: Option<&Path>) -> Result<Api> {
    let from_variable = || std::env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
    let loaded = match named.map(Path::to_owned).or_else(from_variable) {
        Some(folder) if folder.is_dir() => open(&folder.join(FILE)),
        Some(file) => open(&file),
        None => open(Path::new(FILE)).or_else(|cause| open(&in_wheel().ok_or(cause)?)),
    };
    loaded.map_err(|cause| {
        Error::Unavailable(format!(
            "cannot load Mooncake: {cause}. Install the wheel mooncake-transfer-engine-npu for the python3 on \
             PATH, or set {VARIABLE} to its {FILE}. It needs CANN's libraries on LD_LIBRARY_PATH (source \
             set_env.sh) and libibverbs; the wheels for other devices lack the C interface"
        ))
    })
}

fn open(path: &Path) -> Result<Api, String> {
    Api::load(path).map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))
}

fn in_wheel() -> Option<PathBuf> {
    const SCRIPT: &str =
        "import importlib.util as u; print(u.find_spec('mooncake').submodule_search_locations[0])";
    // Python searches its working directory first, and the user's must not decide which library is loaded.
    let mut python = Command::new("python3");
    let output = python.args(["-c", SCRIPT]).current_dir("/").stdin(Stdio::null()).output().ok()?;
    let folder = String::from_utf8(output.stdout).ok().filter(|_| output.status.success())?;
    Some(Path::new(folder.trim_end()).join(FILE))
}
