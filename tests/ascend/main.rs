//! The Ascend backend and HCCL on the CANN emulator, which fails a test for any broken rule or leak.

#[path = "../emulator/mod.rs"]
mod emulator;

mod glue;
mod loading;
mod operators;
mod rig;
mod streams;
