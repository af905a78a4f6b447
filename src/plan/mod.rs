//! From a step's batch to rows, slots, tables, routes and cost. All of it runs on the host.

mod batch;
mod exchange;
mod metadata;
mod metadata_lists;
mod model;
mod planner;
mod split;
mod step;
mod tables;
mod words;
mod writes;

pub use batch::{Batch, GraphShape, Request};
pub(crate) use exchange::Exchange;
pub use metadata::{Metadata, Table};
#[cfg(feature = "cli")]
pub(crate) use model::LinearAttention;
pub use model::Model;
pub use planner::Planner;
pub use step::Row;
pub(crate) use step::{Entry, Piece, Step};
pub(crate) use tables::{BlockSet, fill_cache_pages, fill_pages};
pub use words::MAX_TABLE_WORDS;
pub(crate) use words::{Span, Words, count_from};
pub(crate) use writes::WriteCheck;

pub use crate::config::{
    AttentionShape, CacheFormat, Hardware, LayerConfig, Limits, MAX_INDEX_POOL, MAX_POSITIONS,
    MAX_SPECULATIVE_TOKENS, MAX_STEP_REQUESTS, MAX_STEP_TOKENS, MAX_TOPK, MAX_WIDTH, Plane, QuerySplit,
    Routes, Routing, TokenSplit,
};
pub use crate::schedule::{Cost, Forecast, RequestRoutes, Route, cost, forecast, routes, verify};
