//! Regenerates the public C header from `src/capi`.

const PREFACE: &str = "\
/* The C interface of ascend-sfa; docs/c-api.md introduces it.
 * Generated from src/capi by `cargo check --features bindgen`. Do not edit.
 *
 * - A pointer is null or valid for what its type and count describe. Null is refused where a value is needed.
 * - Zero a struct that has a `struct_size`, then set that to its sizeof, for outputs too. Zero means a field's
 *   default. Later versions add fields at the end.
 * - One thread uses a handle at a time. Destroy every handle that you create; destroying null does nothing.
 * - A function with `capacity` and `count` stores the number of items, and the items unless `out` is null.
 * - Callbacks must return normally: no exception and no longjmp.
 */";

pub fn regenerate() {
    println!("cargo::rerun-if-changed=src/capi");
    let mut config = cbindgen::Config::default();
    config.language = cbindgen::Language::C;
    config.header = Some(PREFACE.into());
    config.include_guard = Some("ASCEND_SFA_H".into());
    config.no_includes = true;
    config.sys_includes = ["stdbool.h", "stddef.h", "stdint.h"].map(String::from).into();
    config.cpp_compat = true;
    config.usize_is_size_t = true;
    config.line_length = 110;
    config.tab_width = 4;
    config.documentation_style = cbindgen::DocumentationStyle::C99;
    config.enumeration.rename_variants = cbindgen::RenameRule::QualifiedScreamingSnakeCase;
    cbindgen::Builder::new()
        .with_config(config)
        .with_src("src/capi/mod.rs")
        .generate()
        .expect("src/capi should parse")
        .write_to_file("csrc/ascend_sfa.h");
}
