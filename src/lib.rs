//! Sparse flash attention with prefill and decode context parallelism, for Ascend NPUs.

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
