//! How `bisheng` builds `kernels/`. The build script includes this file too, so it uses only `std` and `cc`.

use std::path::{Path, PathBuf};
use std::{env, fs, process};

/// Names the CANN installation.
pub const HOME_VARIABLE: &str = "ASCEND_HOME_PATH";
/// Names PTO headers to use instead of CANN's own.
pub const PTO_VARIABLE: &str = "ASCEND_SFA_PTO_INCLUDE";

const DEFAULT_HOMES: [&str; 2] = ["/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest"];
/// CANN has moved the compiler between releases.
const COMPILER_FOLDERS: [&str; 4] =
    ["bin", "tools/bisheng_compiler/bin", "tools/ccec_compiler/bin", "compiler/ccec_compiler/bin"];
/// PTO's own builds pass `pkg_inc` too, where CANN keeps the runtime's and the profiler's headers since 8.5.
/// A folder that a release lacks does no harm.
const INCLUDE_FOLDERS: [&str; 5] =
    ["include", "pkg_inc", "pkg_inc/profiling", "pkg_inc/runtime", "pkg_inc/runtime/runtime"];
/// The vector cores of Atlas A2 and A3.
const ARCHITECTURE: &str = "dav-c220-vec";

/// The CANN installation that the environment names, or else the one in a default place.
pub fn find_home() -> Result<PathBuf, String> {
    named_by(HOME_VARIABLE)
        .or_else(|| DEFAULT_HOMES.iter().map(PathBuf::from).find(|home| home.is_dir()))
        .ok_or_else(|| format!("CANN is not in {}; set {HOME_VARIABLE}", DEFAULT_HOMES.join(" or ")))
}

fn named_by(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// A CANN installation that has what the kernels need.
pub struct Toolchain {
    home: PathBuf,
    compiler: PathBuf,
    pto: PathBuf,
}

impl Toolchain {
    pub fn in_home(home: &Path) -> Result<Self, String> {
        // The library records this path, and may be loaded from any working directory.
        let home = std::path::absolute(home).map_err(|error| format!("{}: {error}", home.display()))?;
        let mut compilers = COMPILER_FOLDERS.iter().map(|folder| home.join(folder).join("bisheng"));
        let compiler = compilers.find(|path| path.is_file()).ok_or_else(|| {
            let home = home.display();
            let folders = COMPILER_FOLDERS.join(", ");
            format!("{home} has no bisheng in {folders}; set {HOME_VARIABLE} to a full CANN toolkit")
        })?;
        let pto = named_by(PTO_VARIABLE).unwrap_or_else(|| home.join("include"));
        if !pto.join("pto/pto-inst.hpp").is_file() {
            return Err(format!(
                "{} has no pto/pto-inst.hpp; set {PTO_VARIABLE} to the include folder of pto-isa",
                pto.display()
            ));
        }
        Ok(Self { home, compiler, pto })
    }

    /// Compiles the `kernels` and `csrc` folders under `sources` for the Rust target triple `target`.
    /// `library` is replaced in one step, and only on success. `scratch` is a folder for `cc`'s probes.
    pub fn build(&self, sources: &Path, target: &str, scratch: &Path, library: &Path) -> Result<(), String> {
        let partial = library.with_extension(format!("{}.partial", process::id()));
        let outcome = self.compile(sources, target, scratch, &partial).and_then(|()| {
            fs::rename(&partial, library).map_err(|error| format!("{}: {error}", library.display()))
        });
        if outcome.is_err() {
            // It may never have been written.
            let _ = fs::remove_file(&partial);
        }
        outcome
    }

    fn compile(&self, sources: &Path, target: &str, scratch: &Path, output: &Path) -> Result<(), String> {
        let name = self.compiler.display();
        let driver = cc::Build::new()
            .cpp(true)
            .compiler(&self.compiler)
            .host(target)
            .target(target)
            .out_dir(scratch)
            .opt_level(2)
            .debug(false)
            .no_default_flags(true)
            .inherit_rustflags(false)
            .cargo_metadata(false)
            .cargo_warnings(false)
            .include(&self.pto)
            .includes(INCLUDE_FOLDERS.map(|folder| self.home.join(folder)))
            .include(sources.join("csrc"))
            .define("MEMORY_BASE", None)
            .define("SFA_TARGET", format!("\"{ARCHITECTURE}\"").as_str())
            .try_get_compiler()
            .map_err(|error| format!("cannot drive {name}: {error}"))?;
        let libraries = self.home.join("lib64");
        let mut command = driver.to_command();
        command.args(["-xcce", "-std=c++17", "-O2", "-fPIC", "-shared"]);
        command.arg(format!("--cce-aicore-arch={ARCHITECTURE}")).arg(sources.join("kernels/launchers.cpp"));
        // We load CANN privately, so the launch functions must come from a dependency of the library itself.
        command.arg("-L").arg(&libraries).args(["-lruntime", "-lstdc++"]);
        command.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(&libraries).arg("-o").arg(output);
        let finished = command.output().map_err(|error| format!("cannot run {name}: {error}"))?;
        if finished.status.success() {
            return Ok(());
        }
        let messages = [finished.stdout, finished.stderr].concat();
        Err(format!(
            "{name} failed ({}):\n{}",
            finished.status,
            String::from_utf8_lossy(&messages).trim_end()
        ))
    }
}
