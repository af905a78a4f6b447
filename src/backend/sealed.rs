//! The operations that only this crate calls. They also keep [`Backend`](super::Backend) free to gain more.

use super::Select;
use crate::cann::StepRecord;
use crate::error::{Error, Result};
use crate::memory::View;
use crate::plan::LayerConfig;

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
    fn select_quantized(&mut self, _op: &Select<'_>, _q_scales: View<'_>) -> Result<()> {
        Err(Error::unsupported("selection with quantised queries", "pass them unquantised"))
    }

    /// `gated[t] = lengths[t]` where `first[t,0]` is not negative, else 0. All are int32, and `first [T,1]` is a
    /// column of an index tensor.
    fn gate_lengths(&mut self, _gated: View<'_>, _lengths: View<'_>, _first: View<'_>) -> Result<()> {
        Err(Error::unsupported("narrow index rows", "use whole rows"))
    }

    /// Queues a copy of dense bytes to the backend's mailbox on the host. It never waits, and can be captured.
    /// Every post has the same length, and the first comes outside a capture.
    fn post(&mut self, _source: View<'_>) -> Result<()> {
        Ok(())
    }

    /// What the mailbox holds at this moment, without waiting: zeros at first, and possibly parts of two posts.
    fn read_mailbox(&mut self, _target: &mut [u8]) {}
}
