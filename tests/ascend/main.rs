//! The Ascend backend and HCCL on the CANN emulator, which fails a test for any broken rule or leak.

#[path = "../common/mod.rs"]
mod common;
#[path = "../emulator/mod.rs"]
mod emulator;

mod agreement;
mod faults;
mod glue;
mod graphs;
mod host_program;
mod launches;
mod layer;
mod loading;
mod mailbox;
mod operators;
mod overlap;
mod pools;
mod races;
mod replays;
mod rig;
mod streams;
mod transformers;
