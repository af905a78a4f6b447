//! From a step's batch to rows, slots, tables, routes and cost. All of it runs on the host.

mod batch;
mod cost;
mod metadata;
mod metadata_lists;
mod model;
mod planner;
pub(crate) mod schedule;
mod split;
mod step;
mod tables;
mod words;

pub use batch::{Batch, GraphShape, Request};
pub use cost::{Cost, cost, routes};
pub use metadata::{Metadata, Table};
pub use model::Model;
pub use planner::Planner;
pub use schedule::{RequestRoutes, Route};
pub use step::Row;
pub use words::MAX_TABLE_WORDS;
pub(crate) use words::Span;

pub use crate::config::{
    AttentionShape, CacheFormat, Hardware, LayerConfig, Limits, MAX_POSITIONS, MAX_SPECULATIVE_TOKENS,
    MAX_STEP_REQUESTS, MAX_STEP_TOKENS, MAX_TOPK, MAX_WIDTH, Plane, QuerySplit, Routes, Routing, TokenSplit,
};
pub(crate) use crate::config::{QUANT_GROUP, packed_row_bytes};
