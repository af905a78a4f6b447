//! Regenerates the checked-in bindings from our declarations in `csrc/`. Needs libclang.

pub fn regenerate() {
    println!("cargo::rerun-if-changed=csrc");
    bindgen::Builder::default()
        .header("csrc/cann.h")
        .allowlist_file("csrc/.*")
        // Nothing is linked: every function is loaded at run time.
        .ignore_functions()
        .prepend_enum_name(false)
        .layout_tests(false)
        .generate()
        .expect("csrc/cann.h should parse")
        .write_to_file("src/cann/sys.rs")
        .expect("src/cann/sys.rs should be writable");
}
