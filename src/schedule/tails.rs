//! Which pool each page of the tail tensor holds.
//!
//! A pooled key can be made only from all of its tokens, and those may come in several steps. So the tokens of each
//! request's latest pools are kept, a pool a page. A batch names no requests, so a pool is known by its block.
//!
//! A step leaves alone the pages at its own start. It can therefore be repeated, and rejected drafts can be replaced.
//! Nobody says when a request has ended, so the pages that were unused longest make room.

use std::collections::HashMap;
use std::ops::Range;

use crate::config::{LayerConfig, Pooling};
use crate::error::{Error, Result, reserve};
use crate::plan::Step;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct PoolId {
    block: i32,
    /// Counted from the start of its request.
    number: usize,
}

#[derive(Clone, Copy, Debug)]
struct Tail {
    page: usize,
    /// The leading tokens of the pool that the page holds.
    tokens: usize,
    /// The position at which the last step that wrote it started.
    step_start: usize,
    last_used: u64,
}

pub(crate) struct Tails {
    pooling: Pooling,
    rollback_tokens: usize,
    pools_a_block: usize,
    held: HashMap<PoolId, Tail>,
    free_pages: Vec<usize>,
    /// Scratch space for choosing which pools to give up.
    by_age: Vec<(u64, usize, PoolId)>,
    steps: u64,
}

impl Tails {
    /// None if the layer keeps no tails.
    pub fn new(config: &LayerConfig) -> Result<Option<Self>> {
        let Some((_, [pages, ..])) = config.tails() else { return Ok(None) };
        let purpose = "the table of unfinished pools";
        let mut free_pages = reserve(pages, purpose)?;
        free_pages.extend((0..pages).rev());
        let mut held = HashMap::new();
        // At most half full, the map tidies itself in place and never allocates.
        held.try_reserve(2 * pages + 2).map_err(|_| Error::OutOfMemory {
            bytes: 2 * pages * size_of::<(PoolId, Tail)>(),
            purpose: purpose.into(),
        })?;
        Ok(Some(Self {
            pooling: config.pooling(),
            rollback_tokens: config.rollback_tokens(),
            pools_a_block: config.pooling().keys(config.topology.block_tokens()),
            held,
            free_pages,
            by_age: reserve(pages, purpose)?,
            steps: 0,
        }))
    }

    /// The page of a request's pool, if it has one.
    pub fn page(&self, step: &Step, request: usize, pool: usize) -> Option<usize> {
        self.held.get(&self.id(step, request, pool)).map(|tail| tail.page)
    }

    /// Gives pages to the pools in which the step's requests end. A step that is refused changes nothing.
    pub fn admit(&mut self, step: &Step) -> Result<()> {
        step.active_requests().try_for_each(|request| self.check_start(step, request))?;
        self.steps += 1;
        step.active_requests().for_each(|request| self.free_passed(step, request));
        let missing = step.active_requests().map(|request| self.keep_ends(step, request)).sum();
        self.make_room(missing);
        step.active_requests().for_each(|request| self.record_writes(step, request));
        Ok(())
    }

    /// Forgets the pools within these positions of a request, whose blocks have been filled from elsewhere.
    pub fn forget(&mut self, block_ids: &[i32], positions: Range<usize>) {
        let pools = positions.start.div_ceil(self.pooling.size)..self.pooling.keys(positions.end);
        self.held.retain(|id, tail| {
            let is_replaced =
                pools.contains(&id.number) && block_ids[id.number / self.pools_a_block] == id.block;
            self.free_pages.extend(is_replaced.then_some(tail.page));
            !is_replaced
        });
    }

    fn id(&self, step: &Step, request: usize, number: usize) -> PoolId {
        PoolId { block: step.block_ids(request)[number / self.pools_a_block], number }
    }

    /// The pools in which a step may start, once a request has had `len` tokens.
    fn pools_near(&self, len: usize) -> Range<usize> {
        let earliest = len.saturating_sub(1 + self.rollback_tokens);
        self.pooling.keys(earliest)..len.div_ceil(self.pooling.size)
    }

    fn check_start(&self, step: &Step, request: usize) -> Result<()> {
        let start = step.requests[request].computed;
        let pool_start = self.pooling.finished_tokens(start);
        let tail = self.held.get(&self.id(step, request, self.pooling.keys(start)));
        if start - pool_start <= tail.map_or(0, |tail| tail.tokens) {
            return Ok(());
        }
        Err(Error::invalid(
            format_args!("requests[{request}].num_computed"),
            format_args!(
                "{start} lies inside a pool of {} index keys whose earlier tokens this layer does not hold; start at \
                 {pool_start}. It holds those of its own latest steps, for about twice max_requests requests and \
                 twice speculative_tokens rejected tokens",
                self.pooling.size
            ),
        ))
    }

    /// Frees what the request's last step kept at its start, as far as this step has left it behind.
    fn free_passed(&mut self, step: &Step, request: usize) {
        let start = step.requests[request].computed;
        let Some(before) = start.checked_sub(1) else { return };
        let Some(last) = self.held.get(&self.id(step, request, self.pooling.keys(before))) else { return };
        let kept_then = self.pools_near(last.step_start);
        for pool in kept_then.start..kept_then.end.min(self.pools_near(start).start) {
            let passed = self.held.remove(&self.id(step, request, pool));
            self.free_pages.extend(passed.map(|tail| tail.page));
        }
    }

    /// Marks the pools at both ends of the request's step as used. Returns how many it writes that have no page.
    fn keep_ends(&mut self, step: &Step, request: usize) -> usize {
        let entry = &step.requests[request];
        for pool in self.pools_near(entry.computed).chain(self.pools_near(entry.seq_len)) {
            if let Some(tail) = self.held.get_mut(&self.id(step, request, pool)) {
                tail.last_used = self.steps;
            }
        }
        let written =
            self.pools_near(entry.seq_len).filter(|&pool| pool >= self.pooling.keys(entry.computed));
        written.filter(|&pool| self.page(step, request, pool).is_none()).count()
    }

    fn make_room(&mut self, pages: usize) {
        let lacking = pages.saturating_sub(self.free_pages.len());
        if lacking == 0 {
            return;
        }
        self.by_age.clear();
        self.by_age.extend(self.held.iter().map(|(&id, tail)| (tail.last_used, tail.page, id)));
        // The page settles ties. Ranks must give up the same pools, and the map's order differs between them.
        self.by_age.select_nth_unstable_by_key(lacking - 1, |&(last_used, page, _)| (last_used, page));
        self.by_age[..lacking].sort_unstable_by_key(|&(_, page, _)| page);
        for &(_, page, id) in &self.by_age[..lacking] {
            self.held.remove(&id);
            self.free_pages.push(page);
        }
    }

    /// The write fills every page that a touched pool has, so that none is left with stale tokens.
    fn record_writes(&mut self, step: &Step, request: usize) {
        let entry = &step.requests[request];
        let kept = self.pools_near(entry.seq_len);
        for pool in self.pooling.keys(entry.computed)..kept.end {
            let page = match self.page(step, request, pool) {
                Some(page) => page,
                None if kept.contains(&pool) => self.free_pages.pop().expect("room was made"),
                None => continue,
            };
            let tokens = (entry.seq_len - pool * self.pooling.size).min(self.pooling.size);
            let tail = Tail { page, tokens, step_start: entry.computed, last_used: self.steps };
            self.held.insert(self.id(step, request, pool), tail);
        }
    }
}
