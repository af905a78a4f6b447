//! Runs collectives on a stream of their own, beside the compute stream.
//!
//! ```text
//! compute      fill A, record ready     other work      wait done[0], read A
//!                             |                              ^
//! collectives             wait ready, send A, record done[0] ┘
//! ```
//!
//! All of a queue's groups share the one stream, so their collectives keep the order of their starts. In a
//! capture the first wait brings that stream into the graph, and the last one must take it out again.

use std::collections::VecDeque;
use std::sync::Arc;

use super::event::Event;
use super::queue::Queue;
use super::sys;
use crate::error::Result;
use crate::memory::View;

/// How many collectives can each be waited for by itself.
pub const MAX_IN_FLIGHT: usize = 16;

struct Arrival {
    /// The address of the buffer that the collective fills, which tells it from the others under way.
    target: usize,
    done: Event,
}

/// The queue's context must be current in every call.
pub struct Overlap {
    queue: Arc<Queue>,
    ready: Event,
    /// Of the latest collectives, the newest first. Nothing is removed by a wait, so a step that failed
    /// between a start and its wait leaves nothing behind that could confuse the next.
    arrivals: VecDeque<Arrival>,
}

impl Overlap {
    pub fn new(queue: &Arc<Queue>) -> Result<Self> {
        let event = || Event::for_streams(&queue.context);
        let arrivals = (0..MAX_IN_FLIGHT).map(|_| Ok(Arrival { target: 0, done: event()? }));
        Ok(Self { queue: queue.clone(), ready: event()?, arrivals: arrivals.collect::<Result<_>>()? })
    }

    /// `collective` queues work that fills `target` on the stream that it is given, which is ordered after all
    /// that the compute stream holds now.
    pub fn start(
        &mut self,
        target: View<'_>,
        collective: impl FnOnce(sys::aclrtStream) -> Result<()>,
    ) -> Result<()> {
        let stream = self.queue.collective_stream()?;
        self.ready.record(self.queue.stream())?;
        self.ready.hold_back(stream)?;
        collective(stream)?;
        self.arrivals.rotate_right(1);
        let arrival = &mut self.arrivals[0];
        arrival.target = target.address().addr();
        arrival.done.record(stream)
    }

    /// Orders the compute stream's later work after the collective that fills `target`.
    pub fn wait(&self, target: View<'_>) -> Result<()> {
        let own = self.arrivals.iter().find(|arrival| arrival.target == target.address().addr());
        // If its event has been used again, the newest collective ends later still.
        own.unwrap_or(&self.arrivals[0]).done.hold_back(self.queue.stream())
    }
}
