//! The layer, the communicator and the cluster on the host backends.

#[path = "../common/mod.rs"]
mod common;
mod properties;
#[path = "../common/spawn.rs"]
#[allow(dead_code, reason = "only `emulated` is needed")]
mod spawn;
