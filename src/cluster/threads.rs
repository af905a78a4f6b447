//! Running one piece of work on every rank at once.

use crate::comm::Hub;
use crate::error::{Error, Result};

/// Runs `work` on a thread for each item. If any fails, returns the error that the others merely report.
pub(super) fn each<I: Send, T: Send>(
    items: impl Iterator<Item = I>,
    hub: Option<&Hub>,
    work: impl Fn(usize, I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    hub.inspect(|hub| hub.reset());
    let finish = |rank| hub.inspect(|hub| hub.finish(rank));
    let results: Vec<_> = std::thread::scope(|scope| {
        let spawn = |(rank, item)| {
            let (work, thread) =
                (&work, std::thread::Builder::new().name(format!("rank {rank}")).stack_size(1 << 20));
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
