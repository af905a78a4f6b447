//! Builds the device kernels where CANN is installed, and regenerates bindings on request.

#[cfg(feature = "bindgen")]
#[path = "build/bindings.rs"]
mod bindings;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The `cc` crate needs these outside a build script too.
    for name in ["TARGET", "HOST"] {
        println!("cargo::rustc-env=ASCEND_SFA_{name}={}", std::env::var(name).expect("cargo sets it"));
    }
    #[cfg(feature = "bindgen")]
    bindings::regenerate();
}
