//! Whole runs drawn from seeds. `make soak` runs many more.

use std::env;
use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use crate::harness::{Kind, Setup, Step, World, scenario};

/// A quarter of the seeds have fatal faults, and half have recoverable ones. All have weather.
fn passes(seed: u64) -> bool {
    let passed = catch_unwind(|| scenario::run(seed)).is_ok();
    if !passed {
        eprintln!("Seed {seed} failed. Replay it with: make soak START={seed} SEEDS=1");
    }
    passed
}

fn assert_all_pass(seeds: Range<u64>, threads: usize) {
    let next = AtomicU64::new(seeds.start);
    let work = || {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        taken.take_while(|seed| seeds.contains(seed)).filter(|&seed| !passes(seed)).collect()
    };
    let mut failed: Vec<u64> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn::<_, Vec<u64>>(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    failed.sort_unstable();
    assert!(failed.is_empty(), "{} seeds failed: {failed:?}", failed.len());
}

#[test]
fn two_ranks_exchange_messages_and_transfers_with_default_settings() {
    for kind in Kind::ALL {
        let mut world = World::new(&Setup::new(kind, 2));
        for (rank, to) in [(0, 1), (1, 0), (0, 0)] {
            world.plan(rank, (0..200).map(|index| Step::send(to, index * index % 16_000)));
            let bytes = 100_000;
            world.plan(rank, [Step::Put { to, bytes }, Step::Get { to, bytes }, Step::Add { to }]);
        }
        world.run();
        assert_eq!(world.counters(0).messages_received, 400);
        assert_eq!(world.counters(1).messages_received, 200);
        world.finish();
    }
}

#[test]
fn random_jobs_deliver_everything_or_report_a_failure() {
    assert_all_pass(0..2000, 1);
}

/// A post fails at the receiver, whose device still acknowledges a closing rank's last frame.
#[test]
fn a_frame_that_lands_after_a_break_is_sent_again_by_a_closing_rank() {
    scenario::run(414_849);
}

#[test]
#[ignore = "takes minutes: `make soak`"]
fn soak() {
    let number = |name, default| match env::var(name).as_deref() {
        Ok("") | Err(_) => default,
        Ok(text) => text.parse().unwrap_or_else(|_| panic!("{name} must be a number: {text:?}")),
    };
    let (start, count) = (number("START", 0), number("SEEDS", 10_000));
    assert_all_pass(start..start + count, thread::available_parallelism().unwrap().get());
    println!("{count} seeds passed, from {start}");
}
