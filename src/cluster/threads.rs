//! Running one piece of work on every rank at once.

use crate::comm::Hub;
use crate::error::{Error, Result, reserve};

/// The usual 8 MiB that a vendor's libraries may expect, shrinking as ranks get many.
fn stack_bytes(ranks: usize) -> usize {
    ((128 << 20) / ranks).clamp(256 << 10, 8 << 20)
}

/// Refuses ranks that would exhaust the address space. A thread that starts without any aborts the process.
pub(super) fn ensure_room(ranks: usize, rank_bytes: usize) -> Result<()> {
    // Twice the estimate, for the allocator's arenas and the steps' own buffers.
    let each = (rank_bytes + stack_bytes(ranks)).saturating_mul(2);
    let trial: Result<Vec<_>> = (0..ranks).map(|_| reserve::<u8>(each, "")).collect();
    let fits = std::hint::black_box(trial).is_ok();
    let refusal = || Error::OutOfMemory {
        bytes: each.saturating_mul(ranks),
        purpose: format!("{ranks} ranks in one process"),
    };
    if fits { Ok(()) } else { Err(refusal()) }
}

/// Runs `work` on a thread for each item. If any fails, returns the error that the others merely report.
pub(super) fn each<I: Send, T: Send>(
    items: impl ExactSizeIterator<Item = I>,
    hub: Option<&Hub>,
    work: impl Fn(usize, I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    hub.inspect(|hub| hub.reset());
    let stack = stack_bytes(items.len());
    let finish = |rank| hub.inspect(|hub| hub.finish(rank));
    let results: Vec<_> = std::thread::scope(|scope| {
        let spawn = |(rank, item)| {
            let work = &work;
            let thread = std::thread::Builder::new().name(format!("rank {rank}")).stack_size(stack);
            let run = move || {
                let result = Error::catch_panic(|| work(rank, item));
                finish(rank);
                result
            };
            thread.spawn_scoped(scope, run).map_err(|error| {
                finish(rank);
                Error::Unavailable(format!("cannot start a thread: {error}"))
            })
        };
        let threads: Vec<_> = items.enumerate().map(spawn).collect();
        let join = |thread: Result<std::thread::ScopedJoinHandle<'_, _>>| {
            thread?.join().unwrap_or_else(|_| Err(Error::Internal("a rank's thread panicked".into())))
        };
        threads.into_iter().map(join).collect()
    });
    let errors = results.iter().enumerate().filter_map(|(rank, result)| Some((rank, result.as_ref().err()?)));
    match errors.min_by_key(|(_, error)| matches!(error, Error::Collective { .. })) {
        Some((rank, cause)) => Err(Error::Rank { rank, cause: Box::new(cause.clone()) }),
        None => results.into_iter().collect(),
    }
}
