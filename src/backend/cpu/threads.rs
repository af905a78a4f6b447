//! Hands tasks to a thread pool, with the calling thread as one of its workers.

use std::sync::{Arc, Mutex, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::scratch::Worker;
use crate::error::{Error, Result};

/// The multiply-adds that are worth waking a thread for.
const WORK_PER_THREAD: usize = 1 << 20;

/// A thread pool, and the process whose threads it has.
type OwnedThreadPool = (u32, Arc<ThreadPool>);

/// Shared by backends of the same size, so that many ranks in one process do not start a set of threads each.
static THREAD_POOLS: Mutex<Vec<OwnedThreadPool>> = Mutex::new(Vec::new());

pub struct Threads {
    pub workers: Vec<Worker>,
}

impl Threads {
    pub fn new(count: usize) -> Self {
        Self { workers: std::iter::repeat_with(Worker::default).take(count).collect() }
    }

    /// The workers for a job of about `work` multiply-adds.
    pub fn crew(&mut self, work: usize) -> Result<Crew<'_>> {
        let count = self.workers.len();
        let wanted = (work / WORK_PER_THREAD).clamp(1, count);
        let helpers = if wanted > 1 { Some(thread_pool(count - 1)?) } else { None };
        Ok(Crew { workers: &mut self.workers[..wanted], helpers })
    }
}

fn thread_pool(threads: usize) -> Result<Arc<ThreadPool>> {
    // A forked child inherits its parent's pools but not their threads, and would wait for them for ever.
    let process = std::process::id();
    let mut pools = THREAD_POOLS.lock().unwrap_or_else(PoisonError::into_inner);
    let found = pools.iter().find(|(owner, pool)| *owner == process && pool.current_num_threads() == threads);
    if let Some((_, pool)) = found {
        return Ok(pool.clone());
    }
    let builder = ThreadPoolBuilder::new().num_threads(threads).thread_name(|i| format!("sfa-cpu-{i}"));
    let refused = |error| Error::Unavailable(format!("cannot start {threads} more CPU threads: {error}"));
    let pool = Arc::new(builder.build().map_err(refused)?);
    pools.push((process, pool.clone()));
    Ok(pool)
}

pub struct Crew<'a> {
    pub workers: &'a mut [Worker],
    helpers: Option<Arc<ThreadPool>>,
}

impl Crew<'_> {
    /// Runs every task on whichever worker is free next.
    pub fn run<T>(&mut self, tasks: impl Iterator<Item = T> + Send, run: impl Fn(&mut Worker, T) + Sync) {
        if tasks.size_hint().1.is_some_and(|most| most <= 1) {
            return tasks.for_each(|task| run(&mut self.workers[0], task));
        }
        let tasks = Mutex::new(tasks);
        let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        self.each(&|worker| std::iter::from_fn(next).for_each(|task| run(worker, task)));
    }

    fn each(&mut self, work: &(dyn Fn(&mut Worker) + Sync)) {
        let (own, others) = self.workers.split_first_mut().expect("at least one worker");
        let Some(helpers) = &self.helpers else { return work(own) };
        let mut beside_others = |own: Option<&mut Worker>| {
            helpers.in_place_scope(|scope| {
                others.iter_mut().for_each(|worker| scope.spawn(|_| work(worker)));
                if let Some(own) = own {
                    work(own);
                }
            });
        };
        if rayon::current_thread_index().is_none() {
            return beside_others(Some(own));
        }
        // A rayon thread runs its own pool's jobs while it waits for a scope. One of those could write a
        // thread-local buffer that `View::read` has lent out, so a plain thread waits in its place.
        std::thread::scope(|scope| {
            // If no thread can be started, this one takes all the tasks.
            let _ = std::thread::Builder::new().spawn_scoped(scope, || beside_others(None));
            work(own);
        });
    }
}
