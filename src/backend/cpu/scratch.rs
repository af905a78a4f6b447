//! Working memory that grows to the largest call and is then reused.

use std::sync::atomic::AtomicU32;

use super::floats::Floats;
use super::keys::Location;
use super::reader::KeyReader;
use super::topk::Best;

/// One panel as `[head][row]`, on its way into or out of a kernel.
#[derive(Default)]
pub struct Transit {
    pub bytes: Vec<u8>,
    pub values: Floats,
}

/// One thread's own memory. The alignment keeps threads off each other's cache lines.
#[derive(Default)]
#[repr(align(128))]
pub struct Worker {
    pub reader: KeyReader,
    pub transit: Transit,
    pub locations: Vec<Location>,
    pub query: Floats,
    pub state: Floats,
    pub best: Best,
    /// The keys that are being rescored.
    pub positions: Vec<u32>,
}

/// What the threads share during a wave: as many queries as fit a fixed budget.
#[derive(Default)]
pub struct Wave {
    pub queries: Floats,
    pub rounded_queries: Floats,
    /// The most that a query's estimates can be off is its factor times the largest norm of its keys.
    pub error_factors: Vec<f32>,
    /// As bits, whose order is that of the norms.
    pub key_norms: Vec<AtomicU32>,
    /// Index scores, or the partial results of attention.
    pub partials: Floats,
    pub locations: Vec<Vec<Location>>,
    /// Output rows, which only the calling thread may store.
    pub results: Vec<u8>,
}
