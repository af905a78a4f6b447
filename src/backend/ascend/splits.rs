//! The scoring indexer's work splits, made once a step and not once a layer: the operator that writes them runs
//! on the AI CPU.

use std::sync::Arc;

use crate::backend::{Coverage, Rows};
use crate::cann::{CaptureId, IndexerCall, Job, Memory, Queue, Tensor, Type, WorkSplit};
use crate::error::Result;
use crate::memory::{Buffer, DType};

/// Room for about a hundred splits. Further ones are made in every call.
const REGION_WORDS: usize = 128 << 10;
/// Each split starts on a multiple of 512 bytes, as an allocation would.
const ALIGNMENT_WORDS: usize = 128;

/// All that a split depends on, while the lists keep their contents.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Key {
    list_addresses: [usize; 2],
    rows: usize,
    causal: bool,
    heads: usize,
    topk: usize,
}

struct Entry {
    key: Key,
    /// Where it lies, in words.
    start: usize,
}

pub struct StepSplits {
    queue: Arc<Queue>,
    /// One region for direct calls and one for graphs, whose replays we do not see. It never moves.
    memory: Option<Buffer>,
    /// The capture that the entries were queued in. They are valid nowhere else: a graph must make its own
    /// splits in each replay, and has made none before the first.
    capture: Option<CaptureId>,
    entries: Vec<Entry>,
    used_words: usize,
}

impl StepSplits {
    pub const BYTES: usize = 2 * REGION_WORDS * size_of::<i32>();

    pub fn new(queue: &Arc<Queue>) -> Self {
        Self { queue: queue.clone(), memory: None, capture: None, entries: Vec::new(), used_words: 0 }
    }

    /// Forgets the splits, because lists may have changed.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.used_words = 0;
    }

    /// Allocates the memory, if that has not been done.
    pub fn reserve(&mut self) -> Result<()> {
        if self.memory.is_none() {
            self.memory = Some(Memory::buffer(&self.queue, Self::BYTES)?);
        }
        Ok(())
    }

    /// The split for `call`, which was staged from `rows`. If it is not at hand, it is queued.
    pub fn get(&mut self, job: &mut Job<'_>, call: &IndexerCall, rows: &Rows<'_>) -> Result<WorkSplit> {
        let words = WorkSplit::words(call.rows.seq_lens.dim(0));
        if let Some(key) = key(call, rows)
            && let Some(split) = self.kept(job, call, key, words)?
        {
            return Ok(split);
        }
        let split = WorkSplit::within(job.temporary(Type::I32, &[words])?);
        job.split_work(split, call).map(|()| split)
    }

    /// The step's split for `key`, unless there is no room to keep it.
    fn kept(
        &mut self,
        job: &mut Job<'_>,
        call: &IndexerCall,
        key: Key,
        words: usize,
    ) -> Result<Option<WorkSplit>> {
        if self.capture != job.capture() {
            self.capture = job.capture();
            self.clear();
        }
        if self.capture.is_none() {
            self.reserve()?;
        }
        let Some(memory) = &self.memory else { return Ok(None) };
        let all = Tensor::from(memory.view(DType::I32, &[2 * REGION_WORDS])?);
        let region = if self.capture.is_some() { REGION_WORDS } else { 0 };
        let split_at = |start| WorkSplit::within(all.narrow(0, region + start..region + start + words));

        if let Some(entry) = self.entries.iter().find(|entry| entry.key == key) {
            return Ok(Some(split_at(entry.start)));
        }
        let start = self.used_words;
        if start + words > REGION_WORDS {
            return Ok(None);
        }
        job.split_work(split_at(start), call)?;
        self.entries.push(Entry { key, start });
        self.used_words = (start + words).next_multiple_of(ALIGNMENT_WORDS);
        Ok(Some(split_at(start)))
    }
}

/// Only a layer says when its lists change, and only its rows have a known coverage. Staged lists lie in scratch
/// memory, where an address says nothing of the contents.
fn key(call: &IndexerCall, rows: &Rows<'_>) -> Option<Key> {
    let in_place = call.rows.cum_query_lens.is_same_memory(&rows.cum_query_lens.into())
        && call.rows.seq_lens.is_same_memory(&rows.seq_lens.into());
    (in_place && rows.coverage != Coverage::Unknown).then(|| Key {
        list_addresses: [rows.cum_query_lens, rows.seq_lens].map(|list| list.address().addr()),
        rows: rows.seq_lens.dim(0),
        causal: call.rows.causal,
        heads: call.q.dim(1),
        topk: call.indices.dim(2),
    })
}
