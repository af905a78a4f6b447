//! Any text as a `config.json`: it gives a usable model or is refused as bad input.
#![no_main]

use ascend_sfa::plan::Model;

libfuzzer_sys::fuzz_target!(|text: &str| {
    match Model::from_config_json(text) {
        Ok(model) => assert!(model.indexer_layers[0] && model.shape.scale.is_finite()),
        Err(error) => assert!(error.is_bad_input(), "{error}"),
    }
});
