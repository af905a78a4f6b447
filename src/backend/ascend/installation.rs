//! A CANN installation: where it is, and what it offers.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::cann::{self, Libraries};
use crate::device_kernels::{self, Located};
use crate::error::Result;

/// What the backend relies on that only an NPU can confirm, as a short name and a sentence.
pub const ASSUMPTIONS: &[(&str, &str)] = &[
    ("numerics", "the attention and indexer kernels compute what their source says, empty rows included"),
    (
        "built-in signatures",
        "CANN's own operators take the parameters and types that their public source declares",
    ),
    (
        "offset views",
        "operators honour a tensor's offset and strides, and write nothing outside an output's view",
    ),
    (
        "negative slots",
        "aclnnScatterPaKvCache skips a negative slot, honours the stride of pages, and writes rows as short as 2 bytes",
    ),
    (
        "empty rows",
        "the attention and indexer operators accept a request without queries anywhere in a batch",
    ),
    ("integer arithmetic", "int32 sums and products, and division by an int64 scalar, are exact above 2^24"),
    ("zero rows", "aclnnDynamicQuant gives an all-zero row the scale 0"),
    (
        "f32 scores",
        "vllm-ascend 0.35's int8 indexer returns f32 scores in a mode that its source calls private",
    ),
    ("device kernels", "our kernels compile with bisheng and behave as they do on the simulator"),
    (
        "uneven collectives",
        "HcclAlltoAllV and HcclBatchSendRecv accept overlapping send ranges and members that move nothing",
    ),
    ("two streams", "events order a collective on its own stream with the work before and after it"),
    ("graphs", "every operator and collective in use can be captured once it has run outside a capture"),
    ("host streams", "work queued on torch_npu's stream stays in order with its own"),
];

/// Where our device kernels come from. Without them, CANN's built-in operators do the same in more launches.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernels {
    /// `ASCEND_SFA_KERNELS`, else what `ascend-sfa build-kernels` or the build wrote.
    #[default]
    Auto,
    /// Nowhere.
    Off,
    /// This library.
    At(PathBuf),
}

/// Where to load from. The default follows the environment, as CANN's `set_env.sh` and vllm-ascend leave it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The folder that holds `lib64/libascendcl.so`. By default `ASCEND_HOME_PATH`, or else the loader's path
    /// and the usual places under `/usr/local/Ascend`.
    pub home: Option<PathBuf>,
    /// Operator packages, best first. By default those that `opp/vendors/config.ini` lists, after those in
    /// `ASCEND_CUSTOM_OPP_PATH` unless `home` is given. CANN finds a package's kernels only in those two
    /// ways.
    pub packages: Option<Vec<PathBuf>>,
    /// Our device kernels.
    pub kernels: Kernels,
}

impl Location {
    /// The installation in `home`, with the packages that it lists.
    pub fn new(home: impl Into<PathBuf>, kernels: Kernels) -> Self {
        Self { home: Some(home.into()), packages: None, kernels }
    }
}

/// A loaded installation. Clones share it, and its libraries stay loaded until the process ends.
#[derive(Clone)]
pub struct Cann(pub(crate) Arc<Libraries>);

impl Cann {
    /// Loads the libraries and initialises the runtime, unless a host program has.
    ///
    /// If CANN is not found, the error lists the places tried. A missing or unknown attention or indexer
    /// operator is refused later, by the layer that needs it.
    pub fn load(location: &Location) -> Result<Self> {
        let kernels = match &location.kernels {
            Kernels::Auto => device_kernels::locate(),
            Kernels::Off => Located::Off,
            Kernels::At(file) => Located::Found(file.clone()),
        };
        let libraries = Libraries::load(location.home.clone(), location.packages.clone(), kernels)?;
        Ok(Self(Arc::new(libraries)))
    }

    /// Finalises CANN, as it asks of a program before it exits. Does nothing unless [`load`](Self::load) was the
    /// first to initialise it, and is refused while an [`Npu`](super::Npu) or anything made from one is alive.
    ///
    /// Only a program that knows that nothing else in the process uses CANN should call it.
    pub fn finalize() -> Result<()> {
        cann::finalize()
    }

    /// The number of NPUs that this process can see.
    pub fn device_count(&self) -> Result<u32> {
        self.0.device_count()
    }

    /// Whether our device kernels are loaded.
    pub fn has_kernels(&self) -> bool {
        self.0.kernels.is_ok()
    }

    /// What was loaded, as labelled lines for a person: the version, the chip, each file, each operator, the
    /// glue, and the mode of the collectives.
    pub fn report(&self) -> Vec<(&'static str, String)> {
        let libraries = &self.0;
        let version = libraries.version().unwrap_or_else(|| "not stated".into());
        let mut lines = vec![("version", version), ("chip", libraries.soc_name())];
        lines.extend(libraries.files.iter().map(|(label, file)| (*label, file.display().to_string())));
        let or_reason = |found: Result<String>| found.unwrap_or_else(|error| format!("none: {error}"));
        lines.extend(libraries.operators.report().map(|(label, found)| (label, or_reason(found))));
        lines.push(("glue", glue(libraries)));
        lines.push(("HCCL mode", expansion_mode(libraries)));
        lines
    }
}

impl fmt::Debug for Cann {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cann").field(&self.0.runtime_file()).finish()
    }
}

/// Where HCCL runs its collectives, and what that asks of the user.
fn expansion_mode(libraries: &Libraries) -> String {
    const VARIABLE: &str = "HCCL_OP_EXPANSION_MODE";
    let Some(mode) = std::env::var_os(VARIABLE).filter(|mode| !mode.is_empty()) else {
        return format!("the chip's default, as {VARIABLE} is not set; vllm-ascend's recipes set it to AIV");
    };
    let mut line = format!("{VARIABLE}={}", mode.display());
    if mode == "AIV" {
        line += ": no two communicators may run at once, so the host program's must not overlap ours";
        if libraries.is_a2() {
            line += "; on A2 an uneven all-to-all uses it only within one server";
        }
    }
    line
}

/// What does the work between the vendor's operators.
pub(super) fn glue(libraries: &Libraries) -> String {
    match &libraries.kernels {
        Ok(kernels) => format!("device kernels for {} from {}", kernels.target, kernels.file.display()),
        Err(reason) => format!("built-in operators ({reason})"),
    }
}
