use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use crate::Pool;
use crate::pool::Awake;

#[test]
fn each_task_runs_once() {
    for threads in [0, 1, 2, 24] {
        let mut pool = Pool::new(threads);
        assert_eq!(pool.threads(), threads.max(1));
        for round in 0..2000 {
            let runs: Vec<_> = (0..round % 40).map(|_| AtomicUsize::new(0)).collect();
            pool.for_each(runs.len(), |task| _ = runs[task].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }
}

#[test]
fn workers_that_slept_join_the_next_job() {
    let mut pool = Pool::new(3);
    for wake in [false, true] {
        thread::sleep(Duration::from_millis(20));
        if wake {
            pool.wake();
        }
        let (all_three, leaders) = (Barrier::new(3), AtomicUsize::new(0));
        pool.for_each(3, |_| _ = leaders.fetch_add(all_three.wait().is_leader().into(), Relaxed));
        assert_eq!(leaders.into_inner(), 1);
    }
}

#[test]
fn a_workers_panic_reaches_the_caller_and_the_pool_survives() {
    let (mut pool, both, caller) = (Pool::new(2), Barrier::new(2), thread::current().id());
    let job = |_| {
        both.wait();
        assert!(thread::current().id() == caller, "from the worker");
    };
    let panic = catch_unwind(AssertUnwindSafe(|| pool.for_each(2, job))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"from the worker"));
    let sum = AtomicUsize::new(0);
    pool.for_each(10, |task| _ = sum.fetch_add(task, Relaxed));
    assert_eq!(sum.into_inner(), 45);
}

/// These workers never tire, so only a lack of cores sends them to sleep.
#[test]
fn idle_workers_of_all_pools_keep_to_the_spare_cores() {
    let awake = Awake::new(3);
    let mut pools = [2, 6].map(|threads| Pool::sharing(threads, awake.clone(), Duration::MAX));
    for pool in &mut pools {
        let all = Barrier::new(pool.threads());
        pool.for_each(pool.threads(), |_| _ = all.wait());
        let settled = (0..10_000).any(|_| {
            thread::sleep(Duration::from_millis(1));
            awake.workers() <= 2
        });
        assert!(settled, "{} workers spin", awake.workers());
    }
    drop(pools);
    assert_eq!(awake.workers(), 0);
}
