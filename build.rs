//! Builds the device kernels where CANN is installed, and regenerates bindings on request.

#[cfg(feature = "bindgen")]
#[path = "build/bindings.rs"]
mod bindings;
#[cfg(feature = "bindgen")]
#[path = "build/header.rs"]
mod header;
#[path = "src/device_kernels/recipe.rs"]
mod recipe;

use std::env;
use std::path::{Path, PathBuf};

fn main() {
    let [target, host] = ["TARGET", "HOST"].map(|name| env::var(name).expect("cargo sets it"));
    // The `cc` crate needs these outside a build script too.
    println!("cargo::rustc-env=ASCEND_SFA_TARGET={target}");
    println!("cargo::rustc-env=ASCEND_SFA_HOST={host}");
    println!("cargo::rerun-if-env-changed={}", recipe::HOME_VARIABLE);

    #[cfg(feature = "bindgen")]
    {
        bindings::regenerate();
        header::regenerate();
    }

    // An installed CANN serves its own machine, so a cross-build leaves the kernels to `build-kernels`.
    if let Ok(home) = recipe::find_home()
        && target == host
    {
        match build_kernels(&home, &target) {
            Ok(library) => println!("cargo::rustc-env=ASCEND_SFA_BUILT_KERNELS={}", library.display()),
            Err(reason) => {
                println!("cargo::warning=device kernels not built; CANN's built-in operators will be used");
                reason.lines().take(20).for_each(|line| println!("cargo::warning={line}"));
            }
        }
    }
}

fn build_kernels(home: &Path, target: &str) -> Result<PathBuf, String> {
    println!("cargo::rerun-if-env-changed={}", recipe::PTO_VARIABLE);
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-changed=csrc/sfa_kernels.h");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let library = out.join("libascend_sfa_kernels.so");
    recipe::Toolchain::in_home(home)?.build(Path::new("."), target, &out, &library)?;
    Ok(library)
}
