//! The `ascend-sfa` program.

fn main() -> std::process::ExitCode {
    ascend_sfa::cli::main(std::env::args_os()).into()
}
