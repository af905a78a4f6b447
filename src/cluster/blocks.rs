//! Live requests and the blocks that they hold.

use std::collections::{HashMap, HashSet};

use crate::error::{Error, Result, ensure};

/// Names a request of one cluster. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(u64);

pub(super) struct State {
    pub prompt_len: usize,
    /// The tokens in the caches.
    pub len: usize,
    pub blocks: Vec<i32>,
}

pub(super) struct Requests {
    live: HashMap<RequestId, State>,
    next_id: u64,
    block_tokens: usize,
    capacity: usize,
    /// For each block that has been handed out, the requests that hold it.
    holders: Vec<u32>,
    free: Vec<i32>,
}

impl Requests {
    pub fn new(capacity: usize, block_tokens: usize) -> Self {
        Self {
            live: HashMap::new(),
            next_id: 0,
            block_tokens,
            capacity,
            holders: Vec::new(),
            free: Vec::new(),
        }
    }

    pub fn add(&mut self, prompt_len: usize) -> RequestId {
        let id = RequestId(self.next_id);
        self.next_id += 1;
        self.live.insert(id, State { prompt_len, len: 0, blocks: Vec::new() });
        id
    }

    pub fn get(&self, id: RequestId) -> Result<&State> {
        self.live
            .get(&id)
            .ok_or_else(|| Error::invalid("request", format_args!("{id:?} is not live in this cluster")))
    }

    /// Gives each request the blocks for so many more tokens, or gives none any. [`settle`](Self::settle) must follow.
    pub fn reserve(&mut self, growth: &[(RequestId, usize)], max_len: usize) -> Result<()> {
        let mut seen = HashSet::new();
        let mut needed = 0;
        for &(id, tokens) in growth {
            let state = self.get(id)?;
            let len = state.len.saturating_add(tokens);
            ensure!(seen.insert(id), "request", "{id:?} is in the step twice");
            ensure!(
                len <= max_len,
                "request",
                "{id:?} would grow to {len} tokens, past max_model_len {max_len}"
            );
            needed += len.div_ceil(self.block_tokens) - state.blocks.len();
        }
        let available = self.free.len() + self.capacity - self.holders.len();
        ensure!(
            needed <= available,
            "blocks",
            "the step needs {needed} more, but {available} of {} are free",
            self.capacity
        );
        for (id, tokens) in growth {
            let Some(state) = self.live.get_mut(id) else { continue };
            while state.blocks.len() * self.block_tokens < state.len + tokens {
                let block = self.free.pop().unwrap_or_else(|| {
                    self.holders.push(0);
                    (self.holders.len() - 1) as i32
                });
                self.holders[block as usize] = 1;
                state.blocks.push(block);
            }
        }
        Ok(())
    }

    /// Counts the reserved tokens in if they were written, and otherwise frees their blocks.
    pub fn settle(&mut self, growth: &[(RequestId, usize)], written: bool) {
        for &(id, tokens) in growth {
            self.resize(id, |len| if written { len + tokens } else { len });
        }
    }

    /// Sets a request's length, and lets go of the blocks past it.
    fn resize(&mut self, id: RequestId, len: impl FnOnce(usize) -> usize) {
        let Some(state) = self.live.get_mut(&id) else { return };
        state.len = len(state.len);
        for block in state.blocks.drain(state.len.div_ceil(self.block_tokens)..) {
            self.holders[block as usize] -= 1;
            if self.holders[block as usize] == 0 {
                self.free.push(block);
            }
        }
    }

    pub fn truncate(&mut self, id: RequestId, len: usize) -> Result<()> {
        let state = self.get(id)?;
        ensure!(len <= state.len, "len", "is {len}, but {id:?} has {} tokens", state.len);
        let splits_shared = !len.is_multiple_of(self.block_tokens)
            && self.holders[state.blocks[len / self.block_tokens] as usize] > 1;
        ensure!(!splits_shared, "len", "{len} lies inside a block that another request shares");
        self.resize(id, |_| len);
        Ok(())
    }

    pub fn release(&mut self, id: RequestId) -> Result<()> {
        self.truncate(id, 0)?;
        self.live.remove(&id);
        Ok(())
    }

    pub fn share_prefix(&mut self, id: RequestId, source: RequestId, tokens: usize) -> Result<usize> {
        let request = self.get(id)?;
        let source = self.get(source)?;
        ensure!(request.len == 0, "request", "{id:?} already has {} tokens", request.len);
        let blocks = source.blocks[..tokens.min(source.len) / self.block_tokens].to_vec();
        let prompt_len = request.prompt_len;
        let len = blocks.len() * self.block_tokens;
        blocks.iter().for_each(|&block| self.holders[block as usize] += 1);
        self.live.insert(id, State { prompt_len, len, blocks });
        Ok(len)
    }
}
