//! Send buffers that the fast path has: a budget's, and the one in which a held frame is put together.

use std::time::Duration;

use mca_btl_verbs::protocol::config::EagerRdma;

use crate::harness::{Kind, Setup, Step, Weather, World, tag};
use crate::recovery::every_break;

const BYTES: usize = 2048;
/// One goes at once, seven fill the first frame, and three are held for the second.
const MESSAGES: usize = 11;

/// Its pools have grown, and nothing is taken from them.
fn warm(setup: Setup, bytes: usize) -> World {
    let weather = Weather { packet_delay_ns: 0, helper_delay_ns: 0, ..Weather::default() };
    let mut world = World::new(&setup.weather(weather));
    for _ in 0..6 {
        world.plan(0, Step::burst(1, bytes, 64).into_iter().chain([Step::Progress]));
        world.assert_whole();
    }
    world
}

fn buffers_in_use(world: &World) -> usize {
    let counts = world.leftovers(0).into_iter();
    counts.filter_map(|it| it.strip_suffix(" send buffers")?.parse::<usize>().ok()).sum()
}

/// Leaves a frame held in a send buffer.
fn hold(world: &mut World) {
    (0..MESSAGES).for_each(|_| world.act(0, Step::send(1, BYTES)));
    assert_eq!(buffers_in_use(world), 3);
}

#[test]
fn a_long_bursts_later_frames_are_posted_from_where_they_were_put_together() {
    for mode in [EagerRdma::Off, EagerRdma::Automatic, EagerRdma::On] {
        let mut world = warm(Setup::new(Kind::Roce, 2).eager_rdma(mode), BYTES);
        let before = world.counters(0);
        hold(&mut world);
        world.act(0, Step::Progress);
        let after = world.counters(0);
        assert_eq!(after.packs - before.packs, 2);
        assert_eq!(after.packed_messages - before.packed_messages, MESSAGES as u64 - 1);
        world.assert_whole();
        assert_eq!(world.ledger.arrived((0, 1)), 6 * 64 + 11);
        world.finish();
    }
}

#[test]
fn a_last_message_that_has_such_a_frame_to_itself_is_not_counted_as_coalesced() {
    let mut world = warm(Setup::new(Kind::Roce, 2), BYTES);
    let before = world.counters(0);
    (0..9).for_each(|_| world.act(0, Step::send(1, BYTES)));
    world.assert_whole();
    let after = world.counters(0);
    assert_eq!(
        (after.packs - before.packs, after.packed_messages - before.packed_messages),
        (1, 7)
    );
    world.finish();
}

#[test]
fn a_frame_in_a_send_buffer_outlives_every_break() {
    for (kind, rails, rank, how) in every_break() {
        for events in [0, 1, 2, 4, 8, 16, 32] {
            let mut world = warm(Setup::new(kind, 2).rails(rails).probing(), BYTES);
            hold(&mut world);
            world.break_rail(rank, 0, how);
            world.run_events(events);
            world.plan(0, Step::burst(1, BYTES, 20));
            world.run();
            assert_eq!(world.ledger.arrived((0, 1)), 6 * 64 + 11 + 20);
            world.finish();
        }
    }
}

#[test]
fn a_frame_that_must_wait_gives_its_send_buffer_back() {
    let mut world =
        warm(Setup::new(Kind::Roce, 2).queues("P,16496,4").eager_rdma(EagerRdma::Off), BYTES);
    let before = world.counters(0).queued_messages;
    world.stop(1, Duration::from_secs(1));
    (0..64).for_each(|_| world.act(0, Step::send(1, BYTES)));
    assert!(world.counters(0).queued_messages > before);
    assert_eq!(buffers_in_use(&world), 4, "one for each credit");
    world.assert_whole();
    assert_eq!(world.ledger.arrived((0, 1)), 7 * 64);
    world.finish();
}

const LONG_BYTES: usize = 700;

/// A message of `LONG_BYTES` then goes by SEND.
fn with_only_short_records(setup: Setup) -> Setup {
    setup.profile(|it| it.writes_in_order = false).config(|it| it.posts_by_system_call = true)
}

/// How many of the next `count` long messages take a send buffer themselves, each after `shorts`
/// inline ones.
fn long_sends_outside_a_budget(world: &mut World, shorts: usize, count: usize) -> usize {
    let send = |world: &mut World, bytes| {
        let before = buffers_in_use(world);
        world.act(0, Step::Send { to: 1, bytes, tag: tag::ECHO });
        let has_taken = buffers_in_use(world) > before;
        world.act(0, Step::Progress);
        world.run();
        has_taken
    };
    let takes_one = |_: &usize| {
        (0..shorts).for_each(|_| _ = send(world, 8));
        send(world, LONG_BYTES)
    };
    (0..count).filter(takes_one).count()
}

#[test]
fn credits_that_come_with_replies_do_not_end_a_budget() {
    let mut world = warm(Setup::new(Kind::Roce, 2), LONG_BYTES);
    long_sends_outside_a_budget(&mut world, 0, 1000);
    let sends = long_sends_outside_a_budget(&mut world, 0, 1000);
    assert!(sends <= 100, "{sends} of 1000");
    world.finish();
}

#[test]
fn one_budget_covers_long_and_inline_messages_in_turn() {
    let roce = || Setup::new(Kind::Roce, 2);
    // With how many of each turn's messages take the ring.
    let cases = [
        (roce(), 1, 2),
        (roce(), 2, 3),
        (roce().eager_rdma(EagerRdma::Off), 1, 0),
        (with_only_short_records(roce()), 1, 1),
    ];
    for (setup, shorts, by_ring) in cases {
        let mut world = warm(setup, LONG_BYTES);
        long_sends_outside_a_budget(&mut world, shorts, 200);
        world.assert_whole();
        let before = world.counters(0);
        let sends = long_sends_outside_a_budget(&mut world, shorts, 500);
        assert!(sends <= 125, "{sends} of 500, {shorts} {by_ring}");
        world.assert_whole();
        assert_eq!(world.counters(0).ring_writes - before.ring_writes, 500 * by_ring);
        let inline = world.counters(0).inline_requests - before.inline_requests;
        assert!((500 * shorts as u64..600 * shorts as u64).contains(&inline), "{inline}");
        world.finish();
    }
}

#[test]
fn rare_long_messages_seldom_have_buffers_set_aside() {
    let mut world = warm(Setup::new(Kind::Roce, 2), LONG_BYTES);
    long_sends_outside_a_budget(&mut world, 9, 20);
    let sends = long_sends_outside_a_budget(&mut world, 9, 100);
    assert!(sends >= 75, "{sends} of 100");
    world.finish();
}

#[test]
fn long_and_inline_frames_of_one_budget_outlive_every_break() {
    for (kind, rails, rank, how) in every_break() {
        let setup = || Setup::new(kind, 2).rails(rails).probing();
        let setups = |events| [(events, setup()), (events, with_only_short_records(setup()))];
        for (events, setup) in [0, 2, 8, 32].into_iter().flat_map(setups) {
            let mut world = warm(setup, LONG_BYTES);
            long_sends_outside_a_budget(&mut world, 1, 70);
            for bytes in [8, LONG_BYTES].repeat(5) {
                world.act(0, Step::send(1, bytes));
                world.act(0, Step::Progress);
            }
            world.run_events(events);
            world.break_rail(rank, 0, how);
            world.plan(0, Step::paced(1, LONG_BYTES, 10));
            world.run();
            assert_eq!(world.ledger.arrived((0, 1)), 6 * 64 + 140 + 20);
            world.finish();
        }
    }
}
