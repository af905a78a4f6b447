//! The `ascend-sfa` program.

use ascend_sfa::backend::ascend::Cann;

fn main() -> std::process::ExitCode {
    let status = ascend_sfa::cli::main(std::env::args_os());
    if let Err(error) = Cann::finalize() {
        log::warn!("while cleaning up: {error}");
    }
    status.into()
}
