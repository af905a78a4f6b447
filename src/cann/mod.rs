//! CANN, loaded at run time: raw bindings, then checked calls, then types that own what they create.

mod call;
mod context;
mod discover;
mod event;
mod graph;
mod hccl;
mod job;
mod kernels;
mod library;
mod mailbox;
mod memory;
mod operators;
mod overlap;
mod owned;
mod queue;
mod release;
mod replay;
mod runtime;
mod sparse;
mod staging;
#[rustfmt::skip]
#[allow(dead_code, non_camel_case_types, non_snake_case, non_upper_case_globals)]
mod sys;
mod tensor;
mod utility;

use std::path::{Path, PathBuf};

pub(crate) use context::finalize;
pub(crate) use graph::Graph;
pub(crate) use hccl::{Comm, ROOT_INFO_BYTES, Shares};
pub(crate) use job::{Job, Scratch, ScratchSize};
pub(crate) use kernels::Kernels;
pub(crate) use memory::Memory;
pub(crate) use operators::{Operators, Origin, PackedAttention, QuantIndexer, installed};
pub(crate) use overlap::{MAX_IN_FLIGHT, Overlap};
pub(crate) use queue::{Abort, CaptureId, Queue};
pub(crate) use replay::StepRecord;
pub(crate) use sparse::{AttentionCall, IndexerCall, PagedRows, Quantised, Softmax, WorkSplit};
pub(crate) use tensor::{Scalar, Tensor, Type};
pub(crate) use utility::{PIECE_BYTES, ranges};

use crate::device_kernels::Located;
use crate::error::Result;
use discover::Installation;
use hccl::Hccl;
use library::Library;
use runtime::Runtime;

/// One installation's functions. Its libraries are never unloaded.
pub(crate) struct Libraries {
    runtime: Runtime,
    descriptors: call::Descriptors,
    utility: utility::Utility,
    /// Only collectives need it.
    hccl: Result<Hccl>,
    pub operators: Operators,
    /// Our own kernels, or why built-in operators stand in for them.
    pub kernels: Result<Kernels, String>,
    /// What each file is, and where it came from.
    pub files: Vec<(&'static str, PathBuf)>,
}

impl Libraries {
    /// `None` leaves the home or the packages to the environment.
    pub fn load(home: Option<PathBuf>, packages: Option<Vec<PathBuf>>, kernels: Located) -> Result<Self> {
        let (installation, ascendcl) = Installation::find(home)?;
        installation.check_environment()?;
        let runtime = Runtime::load(&[&ascendcl])?;
        let nnopbase = installation.open("libnnopbase.so")?;
        let packages = installation.open_packages(packages)?;
        let built_in = installation.open_built_in()?;
        let hccl = installation.open("libhccl.so");

        let mut files = vec![("runtime", ascendcl.path().into()), ("descriptors", nnopbase.path().into())];
        files.extend(packages.iter().map(|package| ("operator package", package.library.path().into())));
        files.extend(built_in.iter().map(|source| ("built-in operators", source.library.path().into())));
        files.extend(hccl.iter().map(|library| ("collectives", library.path().into())));

        let utility: Vec<&Library> = built_in.iter().map(|source| &source.library).collect();
        let utility = utility::Utility::load(&utility)?;
        let descriptors = call::Descriptors::load(&[&nnopbase])?;
        runtime.init()?;
        let libraries = Self {
            descriptors,
            utility,
            operators: Operators::identify(&packages, &built_in, &runtime.soc_name()),
            hccl: hccl.and_then(|library| Hccl::load(&[&library])),
            // A kernel library registers its code with the runtime as it loads, so it comes last.
            kernels: Kernels::load(kernels),
            runtime,
            files,
        };
        Ok(libraries)
    }

    pub fn device_count(&self) -> Result<u32> {
        self.runtime.device_count()
    }

    pub fn soc_name(&self) -> String {
        self.runtime.soc_name()
    }

    /// The chip's series, "a2" or "a3", if it is one of those.
    pub fn series(&self) -> Option<&'static str> {
        let chip = self.soc_name();
        let known = [("Ascend910B", "a2"), ("Ascend910_93", "a3")];
        known.into_iter().find(|(prefix, _)| chip.starts_with(prefix)).map(|(_, series)| series)
    }

    pub fn is_a2(&self) -> bool {
        self.series() == Some("a2")
    }

    pub fn runtime_file(&self) -> &Path {
        &self.files[0].1
    }

    /// The version that the installation states, if it does.
    pub fn version(&self) -> Option<String> {
        discover::version(self.runtime_file())
    }
}
