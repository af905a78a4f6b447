//! Programs at production sizes: their order, their memory and their modelled time.

mod bound;
#[path = "../cli/program.rs"]
mod program;
mod times;
