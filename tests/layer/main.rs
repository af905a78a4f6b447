//! The layer, the communicator and the cluster on the host backends.

mod bad_input;
mod call_order;
mod cases;
mod cluster;
#[path = "../common/mod.rs"]
mod common;
mod failures;
mod field_faults;
mod pools;
mod properties;
mod quantised_queries;
#[path = "../common/spawn.rs"]
mod spawn;
mod traffic;
