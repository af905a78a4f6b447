//! The CPU backend inside a caller's own thread pool.

use std::sync::atomic::{AtomicBool, Ordering};

use ascend_sfa::memory::DType;
use fastrand::Rng;

use crate::case::{Attending, Layout};
use crate::{cpu, levels};

/// Such a job could write a thread-local buffer while the kernels read it.
#[test]
fn a_caller_on_a_rayon_thread_runs_none_of_its_other_jobs_during_a_call() {
    let rng = &mut Rng::with_seed(40);
    let case = Attending::new(Layout::of(&[(4, 700)]), DType::F32, [1, 40, 50, 8, 650], rng);
    let expected = case.run(&mut *cpu(levels()[0], 1));
    let other_job_ran = AtomicBool::new(false);
    rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap().scope(|scope| {
        scope.spawn(|_| other_job_ran.store(true, Ordering::Relaxed));
        for _ in 0..10 {
            assert!(case.run(&mut *cpu(levels()[0], 7)) == expected);
        }
        assert!(!other_job_ran.load(Ordering::Relaxed));
    });
}
