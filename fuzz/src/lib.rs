//! What the file targets share. libFuzzer's panic hook aborts before the program can catch a panic.

use std::io::Write;

/// Runs the program with `args`, then the path of a file that holds `bytes`, and returns its exit status.
pub fn run_on_file(args: &str, bytes: &[u8]) -> u8 {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let path = file.path().to_str().unwrap();
    ascend_sfa::cli::main(["ascend-sfa"].into_iter().chain(args.split_whitespace()).chain([path]))
}
