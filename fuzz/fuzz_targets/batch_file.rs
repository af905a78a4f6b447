//! Any bytes as the input of `plan`: it prints a plan or refuses them, and never fails.
#![no_main]

use ascend_sfa_fuzz::run_on_file;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let modes = ["plan", "plan --json", "plan --cost", "plan --cost --json --indexer-shards 0"];
    assert_ne!(run_on_file(modes[bytes.len() % modes.len()], bytes), 1);
});
