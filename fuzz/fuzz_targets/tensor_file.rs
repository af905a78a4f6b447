//! Any bytes as the input of `run`. Status 1 is allowed: the file's `out` may be wrong.
#![no_main]

use ascend_sfa_fuzz::run_on_file;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    run_on_file("run --block-size 2 --chunk 3 --decode 1 --threads 1", bytes);
});
