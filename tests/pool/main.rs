//! The KV pool. The ignored tests need a real Mooncake store, and run with `scripts/test pool`.

mod ascend_transport;
mod c_interface;
mod command;
#[path = "../common/mod.rs"]
mod common;
mod deployed;
mod diagnosis;
mod draft;
#[path = "../emulator/mod.rs"]
mod emulator;
mod keys;
mod lookup;
mod mooncake;
mod npu;
mod pooled_keys;
mod portable;
mod prefix;
mod processes;
#[path = "../cli/program.rs"]
mod program;
mod ranks;
mod scenario;
mod server;
mod values;
mod vectors;

use std::hash::{DefaultHasher, Hash, Hasher};

use ascend_sfa::pool::Prompt;

/// A prompt with chained hashes of `chunk` tokens each, as vLLM makes them.
fn hashed(token_ids: &[usize], chunk: usize) -> Prompt {
    let hashes = token_ids.chunks_exact(chunk).scan(DefaultHasher::new(), |chain, ids| {
        ids.hash(chain);
        Some(chain.finish().to_be_bytes())
    });
    Prompt::new(token_ids.len(), hashes).unwrap()
}

/// The prompt `0, 1, 2, ...`.
fn counting(tokens: usize, chunk: usize) -> Prompt {
    hashed(&Vec::from_iter(0..tokens), chunk)
}
