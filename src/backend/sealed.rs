//! The operations that only this crate calls. They also keep [`Backend`](super::Backend) free to gain more.

use super::{ExpandPools, Select};
use crate::cann::StepRecord;
use crate::config::LayerConfig;
use crate::error::Result;
use crate::memory::View;

pub trait Sealed {
    /// What must be the same on all ranks besides the configuration, such as the operator package's version.
    fn edition(&self) -> String {
        String::new()
    }

    /// Says that the lists have new contents, so that whatever was derived from them is stale.
    fn begin_step(&mut self) {}

    /// Says that the work that follows belongs to this step, on caches that hold `cache_blocks` block ids. A
    /// graph that captures it is replayed only while the loaded step still fits.
    fn note_step(&mut self, _step: &StepRecord, _cache_blocks: usize) {}

    /// `None` outside a capture, and else a number that differs for each capture, ours or the host program's.
    fn capture_id(&mut self) -> Result<Option<usize>> {
        Ok(None)
    }

    /// The chip's series, "a2" or "a3", if it is one of those.
    fn hardware(&self) -> Option<&'static str> {
        None
    }

    /// Sets aside the operators' own scratch for any step of `config` whose workspace is at most
    /// `workspace_bytes`, so that no later call allocates. Returns its size.
    fn reserve_scratch(&mut self, _config: &LayerConfig, _workspace_bytes: usize) -> Result<usize> {
        Ok(0)
    }

    /// The indexer for queries that the host has quantised: `op.q` is int8, and so is the cache.
    /// Head `h` of query `t` stands for its values times f16 `q_scales[t,h]`.
    fn select_quantized(&mut self, op: &Select<'_>, q_scales: View<'_>) -> Result<()>;

    /// `keys[n,c] = sum over s of softmax_s(gate[n,s,c]) * key[n,s,c]`, where `tokens [N,P,2*Di]` has each token's
    /// key and then its gate.
    fn pool_keys(&mut self, keys: View<'_>, tokens: View<'_>) -> Result<()>;

    fn expand_pools(&mut self, op: &ExpandPools<'_>) -> Result<()>;

    /// `gated[t] = lengths[t]` where `first[t,0]` is not negative, else 0. All are int32, and `first [T,1]` is a
    /// column of an index tensor.
    fn gate_lengths(&mut self, gated: View<'_>, lengths: View<'_>, first: View<'_>) -> Result<()>;

    /// Queues a copy of dense bytes to the backend's mailbox on the host. It never waits, and can be captured.
    /// Every post has the same length, and the first comes outside a capture.
    fn post(&mut self, source: View<'_>) -> Result<()>;

    /// What the mailbox holds at this moment, without waiting: zeros at first, and possibly parts of two posts.
    fn read_mailbox(&mut self, target: &mut [u8]);
}
