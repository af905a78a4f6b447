//! Where the library built from `kernels/` is kept, and how it is built.

#[cfg(feature = "cli")]
pub(crate) mod recipe;

use std::env;
use std::path::PathBuf;

const LIBRARY: &str = "libascend_sfa_kernels.so";

/// The outcome of the search for the library.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Located {
    /// A file named by the user is reported even if it is absent, so that loading it fails with its name.
    Found(PathBuf),
    /// The user asked for CANN's built-in operators.
    Off,
    /// The places that were tried.
    Missing(Vec<PathBuf>),
}

/// Tries `ASCEND_SFA_KERNELS`, then what `ascend-sfa build-kernels` wrote, then what the build script wrote.
pub(crate) fn locate() -> Located {
    match env::var_os("ASCEND_SFA_KERNELS") {
        Some(value) if value == "off" => return Located::Off,
        Some(value) if !value.is_empty() => return Located::Found(value.into()),
        _ => {}
    }
    let built = option_env!("ASCEND_SFA_BUILT_KERNELS").map(PathBuf::from);
    let places: Vec<_> = user_library().into_iter().chain(built).collect();
    places.iter().find(|place| place.is_file()).cloned().map_or(Located::Missing(places), Located::Found)
}

/// The place in the user's cache. Each version has its own, so an upgrade never loads stale kernels.
pub(crate) fn user_library() -> Option<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(cache.join("ascend-sfa/kernels").join(env!("CARGO_PKG_VERSION")).join(LIBRARY))
}
