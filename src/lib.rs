//! Sparse flash attention with prefill and decode context parallelism, for Ascend NPUs.
//!
//! Sparse flash attention is the attention of DeepSeek-V3.2 and GLM-5: an *indexer* picks the K best earlier tokens
//! for each query, and the query then attends to those alone. This crate runs one such layer over many devices, split
//! by heads (TP), by a prefill's tokens (PCP) and by the pages of the KV cache (DCP). However the work is split, the
//! result is that of a single device, up to rounding and to ties in the top-k.
//!
//! | To | Start with |
//! |---|---|
//! | serve requests on all ranks in one process, from whole host tensors | [`cluster::Cluster`] |
//! | run the layer inside a model runner, one rank to a process | [`plan::Planner`] once a step, then [`layer::Layer`], which has an example |
//! | learn what a step will cost without running it | [`plan::forecast`] |
//! | save prefixes to a KV pool and find them again | [`pool`] |
//!
//! A layer takes a [`backend`], which computes on the CPU or on an NPU, and a communicator from [`comm`], which moves
//! bytes between ranks. Tensors are strided [`memory::View`]s of the caller's memory, and [`topology`] says which rank
//! holds what. The NPU backend has run only on an emulator.

pub mod backend;
#[allow(unsafe_code)]
mod cann;
#[cfg(feature = "capi")]
#[allow(unsafe_code)]
mod capi;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
pub mod cluster;
pub mod comm;
mod config;
mod device_kernels;
mod error;
pub mod layer;
pub mod memory;
pub mod plan;
pub mod pool;
mod schedule;
pub mod topology;

pub use error::{Error, Result};
