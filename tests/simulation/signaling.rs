//! Whoever waits for a resource is owed a completion. Each test fails without one of the rules.

use std::time::Duration;

use mca_btl_verbs::protocol::counters::Counters;

use crate::harness::{Kind, Setup, Step, World};

fn setup(ranks: usize) -> Setup {
    Setup::new(Kind::InfiniBand, ranks).plain()
}

/// Rank 0's completions and flushes for these steps, from a clean start.
fn signals(setup: &Setup, steps: Vec<Step>) -> (u64, u64) {
    let mut world = World::new(setup);
    (1..setup.ranks.len()).for_each(|to| world.connect(0, to));
    // Each pass lets a free list double.
    for _ in 0..4 {
        world.plan(0, steps.clone());
        world.run_for(Duration::from_millis(1));
        world.assert_whole();
    }
    let before = world.counters(0);
    world.plan(0, steps);
    world.settle();
    let Counters { send_completions, flushes, .. } = world.counters(0);
    world.finish();
    (send_completions - before.send_completions, flushes - before.flushes)
}

#[test]
fn one_request_in_a_batch_is_signaled() {
    assert_eq!(signals(&setup(2), Step::paced(1, 8, 61)), (0, 0));
    assert_eq!(signals(&setup(2), Step::paced(1, 8, 620)), (10, 0));
    let short_batches = setup(2).config(|config| config.signal_batch = 8);
    assert_eq!(signals(&short_batches, Step::paced(1, 8, 62)), (8, 0));
}

#[test]
fn a_request_is_signaled_once_a_budget_of_bytes_has_passed() {
    assert_eq!(signals(&setup(2), Step::paced(1, 16_384, 80)), (5, 0));
    assert_eq!(signals(&setup(2), Step::paced(1, 8192, 160)), (5, 0));
}

#[test]
fn on_iwarp_every_frame_of_a_page_or_more_is_signaled() {
    let setup = Setup::new(Kind::Iwarp, 2).plain();
    assert_eq!(signals(&setup, Step::paced(1, 4092, 1)), (1, 0));
    assert_eq!(signals(&setup, Step::paced(1, 4091, 1)), (0, 0));
}

#[test]
fn the_request_that_takes_the_last_wqe_is_signaled() {
    let setup = setup(2).profile(|device| device.max_queue_depth = 11);
    assert_eq!(signals(&setup, Step::paced(1, 8, 50)), (5, 0));
}

#[test]
fn the_send_that_takes_the_last_credit_is_signaled() {
    assert_eq!(signals(&setup(2).queues("S,4096,64,32,5"), Step::paced(1, 8, 50)), (10, 0));
}

#[test]
fn a_send_that_lacks_a_credit_takes_a_waiting_completion_and_is_not_queued() {
    let mut world = World::new(&setup(2).queues("S,4096,64,32,5"));
    world.connect(0, 1);
    world.assert_whole();
    let queued = world.counters(0).queued_messages;
    for _ in 0..4 {
        (0..5).for_each(|_| world.act(0, Step::send(1, 8)));
        world.act(0, Step::Compute(Duration::from_millis(2)));
        world.run_for(Duration::from_millis(1));
    }
    assert_eq!(world.counters(0).queued_messages, queued);
    world.finish();
}

#[test]
fn a_lone_transfer_is_signaled() {
    assert_eq!(signals(&setup(2), vec![Step::Put { to: 1, bytes: 8 }]), (1, 0));
}

#[test]
fn when_cqes_run_short_requests_are_signaled_and_other_batches_ended() {
    // Each unsignaled request holds two CQEs, so the sixth send finds 6 of 16.
    let setup = setup(7).config(|config| config.send_cqes = 16);
    let sends = |peers| (1..=peers).map(|to| Step::send(to, 8)).collect();
    assert_eq!(signals(&setup, sends(5)), (0, 0));
    assert_eq!(signals(&setup, sends(6)), (6, 5));
}

#[test]
fn when_a_pool_runs_low_requests_are_signaled_and_other_batches_ended() {
    let setup = setup(7).config(|config| config.send_pool_bytes = 8 * 16_600);
    let sends = |peers| (1..=peers).map(|to| Step::send(to, 9000)).collect();
    assert_eq!(signals(&setup, sends(5)), (0, 0));
    assert_eq!(signals(&setup, sends(6)), (6, 5));
}

#[test]
fn a_queue_pair_that_has_its_share_of_a_pool_ends_its_batch() {
    let setup = setup(2).config(|config| config.send_pool_bytes = 4 * 16_600);
    assert_eq!(signals(&setup, Step::paced(1, 9000, 3)), (1, 1));
}

#[test]
fn a_pool_that_cannot_grow_has_every_batch_ended_for_its_waiters() {
    let mut world = World::new(&setup(3));
    (1..3).for_each(|to| world.connect(0, to));
    world.plan(0, Step::burst(1, 9000, 2));
    world.settle();
    let flushes = world.counters(0).flushes;
    world.ranks[0].host.refuses_memory.set(true);
    world.plan(0, [Step::send(2, 9000)]);
    world.run();
    assert_eq!(world.counters(0).flushes, flushes + 1);
    world.finish();
}

#[test]
fn a_budget_gives_up_its_send_buffers_to_a_peer_that_waits() {
    let mut world = World::new(&setup(3));
    (1..3).for_each(|to| world.connect(0, to));
    for _ in 0..8 {
        world.plan(0, Step::burst(1, 8192, 64));
        world.assert_whole();
    }
    world.ranks[0].host.refuses_memory.set(true);
    let pinned_bytes = world.counters(0).pinned_bytes;
    // The 32nd is followed by a read, and by a budget that nothing spends.
    world.plan(0, Step::burst(1, 8192, 32));
    world.plan(0, Step::burst(2, 8192, 200));
    world.run();
    assert_eq!(world.counters(2).messages_received, 201);
    assert_eq!(world.counters(0).pinned_bytes, pinned_bytes);
    world.finish();
}

#[test]
fn a_flush_makes_every_pool_whole() {
    let mut world = World::new(&setup(3));
    world.plan(0, [Step::send(1, 9000), Step::send(2, 8)]);
    world.settle();
    assert_ne!(world.leftovers(0), [""; 0]);
    world.call(0, |transport| transport.flush());
    world.settle();
    assert_eq!(world.leftovers(0), [""; 0]);
    world.finish();
}
