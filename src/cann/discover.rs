//! Where CANN and its operator packages are, in the order that vllm-ascend looks.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use super::library::Library;
use crate::error::{Error, Result};

const RUNTIME: &str = "libascendcl.so";
const USUAL_HOMES: [&str; 2] = ["/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest"];
/// Later releases split the first into the others.
const BUILT_IN: [&str; 5] =
    ["libopapi.so", "libopapi_transformer.so", "libopapi_nn.so", "libopapi_math.so", "libopapi_legacy.so"];
const PACKAGE_LIBRARY: &str = "op_api/lib/libcust_opapi.so";

/// A library of operators, and the folder of the headers that declare them.
pub struct Source {
    pub library: Library,
    pub headers: PathBuf,
}

pub struct Installation {
    /// The folder of the runtime library.
    libraries: PathBuf,
    /// Whether the caller named the home, which puts the environment's packages out of play.
    named: bool,
}

fn from_env(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

impl Installation {
    /// Opens the runtime. A home that is named, here or in the environment, is the only place tried.
    pub fn find(home: Option<PathBuf>) -> Result<(Self, Library)> {
        let in_home = |home: &Path| home.join("lib64").join(RUNTIME);
        let named = home.is_some();
        let places = match home.or_else(|| from_env("ASCEND_HOME_PATH")) {
            Some(home) => vec![in_home(&home)],
            None => {
                [RUNTIME.into()].into_iter().chain(USUAL_HOMES.map(|home| in_home(home.as_ref()))).collect()
            }
        };
        let mut tried = String::new();
        for place in places {
            match Library::open_lazily(&place) {
                Ok(mut runtime) => {
                    runtime.locate_by("aclInit");
                    let libraries = runtime.path().parent().unwrap_or(Path::new("")).to_owned();
                    return Ok((Self { libraries, named }, runtime));
                }
                Err(reason) if place == Path::new(RUNTIME) => {
                    tried += &format!("\n  the loader's path: {reason}")
                }
                Err(reason) => tried += &format!("\n  {}: {reason}", place.display()),
            }
        }
        Err(Error::Unavailable(format!(
            "cannot load CANN. Source its set_env.sh, or set ASCEND_HOME_PATH to the folder that holds \
             lib64/{RUNTIME}. Looked in:{tried}"
        )))
    }

    fn home(&self) -> &Path {
        self.libraries.parent().unwrap_or(&self.libraries)
    }

    /// CANN's libraries load without `set_env.sh`, but find their operators' code only through a variable that
    /// it sets. Every operator would then fail.
    pub fn check_environment(&self) -> Result<()> {
        let operators = self.home().join("opp");
        if from_env("ASCEND_OPP_PATH").is_none() && operators.join("built-in").is_dir() {
            return Err(Error::Unavailable(format!(
                "ASCEND_OPP_PATH is not set, so CANN cannot find its operators. Source its set_env.sh, or set \
                 ASCEND_OPP_PATH to {}",
                operators.display()
            )));
        }
        Ok(())
    }

    /// Opens a library that lies beside the runtime.
    pub fn open(&self, name: &str) -> Result<Library> {
        let path = self.libraries.join(name);
        Library::open_lazily(&path).map_err(|reason| {
            let path = path.display();
            Error::Unavailable(format!(
                "cannot load {path}: {reason}. Check that ASCEND_HOME_PATH holds CANN's toolkit and operators"
            ))
        })
    }

    pub fn open_built_in(&self) -> Result<Vec<Source>> {
        let mut names: Vec<_> =
            BUILT_IN.into_iter().filter(|name| self.libraries.join(name).exists()).collect();
        if names.is_empty() {
            names.push(BUILT_IN[0]);
        }
        let source = |library| Source { library, headers: self.home().join("include") };
        names.into_iter().map(|name| self.open(name).map(source)).collect()
    }

    /// Opens the packages that the caller names, or else those that CANN itself would find.
    pub fn open_packages(&self, named: Option<Vec<PathBuf>>) -> Result<Vec<Source>> {
        let open = |folder: PathBuf| match Library::open_lazily(&folder.join(PACKAGE_LIBRARY)) {
            Ok(library) => Ok(Source { library, headers: folder.join("op_api/include") }),
            Err(reason) => Err(Error::Unavailable(format!(
                "cannot load the operator package {}: {reason}",
                folder.display()
            ))),
        };
        named.unwrap_or_else(|| self.installed_packages()).into_iter().map(open).collect()
    }

    fn installed_packages(&self) -> Vec<PathBuf> {
        let setting = |name| from_env(name).filter(|_| !self.named);
        let listed = setting("ASCEND_CUSTOM_OPP_PATH").unwrap_or_default();
        let vendors = setting("ASCEND_OPP_PATH").unwrap_or_else(|| self.home().join("opp")).join("vendors");
        let config = fs::read_to_string(vendors.join("config.ini")).unwrap_or_default();
        let priority =
            config.lines().find_map(|line| line.trim().strip_prefix("load_priority=")).unwrap_or("");
        let folders =
            env::split_paths(&listed).chain(priority.split(',').map(|name| vendors.join(name.trim())));
        folders.filter(|folder| folder.join(PACKAGE_LIBRARY).is_file()).collect()
    }
}

/// Reads the version file of the installation that `runtime` belongs to.
pub fn version(runtime: &Path) -> Option<String> {
    let home = runtime.parent()?.parent()?;
    let files = ["share/info/runtime/version.info", "runtime/version.info", "opp/version.info"];
    let text = files.iter().find_map(|file| fs::read_to_string(home.join(file)).ok())?;
    text.lines().find_map(|line| line.strip_prefix("Version=")).map(|version| version.trim().to_owned())
}
