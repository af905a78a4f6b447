//! `build-kernels`: compiles the device kernels on a CANN host, from sources that the program carries.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Error, Result};

use crate::device_kernels::{recipe, user_library};

macro_rules! embed {
    ($($path:literal),*) => { [$(($path, include_str!(concat!("../../", $path)))),*] };
}

const SOURCES: &[(&str, &str)] = &embed!(
    "csrc/sfa_kernels.h",
    "kernels/blocks.h",
    "kernels/index_rows.h",
    "kernels/launchers.cpp",
    "kernels/list_visible.h",
    "kernels/merge_candidates.h",
    "kernels/merge_partials.h",
    "kernels/pack_partials.h",
    "kernels/port.h",
    "kernels/remap.h",
    "kernels/selection.h",
    "kernels/tiles.h"
);

#[derive(clap::Args)]
pub struct Args {
    /// Write the library here, and name it in ASCEND_SFA_KERNELS to use it [default: the user's cache, where the
    /// backend looks]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn run(args: Args, out: &mut dyn Write) -> Result<()> {
    let toolchain =
        recipe::find_home().and_then(|home| recipe::Toolchain::in_home(&home)).map_err(Error::msg)?;
    let library = args.out.or_else(user_library).context("there is no home directory; pass --out")?;
    if library.is_dir() {
        return Err(crate::Error::invalid("--out", format!("{} is a directory", library.display())).into());
    }
    if let Some(folder) = library.parent() {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }

    let scratch = tempfile::tempdir().context("cannot create a temporary directory")?;
    for (path, text) in SOURCES {
        let path = scratch.path().join(path);
        let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, text));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    toolchain
        .build(scratch.path(), env!("ASCEND_SFA_TARGET"), scratch.path(), &library)
        .map_err(Error::msg)
        .context("the kernels were not built; without them the backend uses CANN's built-in operators")?;
    Ok(writeln!(out, "{}", library.display())?)
}
