//! From a step's batch to rows, slots, tables, routes and cost. All of it runs on the host.

mod config;
mod model;

pub use config::{
    AttentionShape, CacheFormat, LayerConfig, Limits, MAX_POSITIONS, MAX_SPECULATIVE_TOKENS,
    MAX_STEP_REQUESTS, MAX_STEP_TOKENS, MAX_TOPK, MAX_WIDTH, Plane, QuerySplit, Routes, Routing,
};
pub(crate) use config::{QUANT_GROUP, packed_row_bytes};
pub use model::Model;
