//! What real drivers and hosts do that Soft-RoCE on x86 does not.

use std::time::Duration;

use mca_btl_verbs::protocol::RailNews;
use mca_btl_verbs::protocol::fault::{Fault, Status};

use crate::harness::{Kind, Setup, Step, World};

#[test]
fn the_memlock_that_is_asked_for_is_enough_with_64_kib_pages() {
    for kind in Kind::ALL {
        let limited = |limit_bytes: usize| {
            let setup = Setup::new(kind, 2).config(|it| it.memlock_bytes = Some(limit_bytes));
            setup.profile(|device| {
                (device.max_registered_bytes, device.page_bytes) = (limit_bytes as u64, 64 << 10);
            })
        };
        let fault = World::try_new(&limited(64 << 10)).err().unwrap();
        let Fault::Memlock { need_bytes, .. } = fault else { panic!("{fault}") };
        let mut world = World::new(&limited(need_bytes));
        for (rank, to) in [(0, 1), (1, 0)] {
            world.plan(rank, (0..200).map(|index| Step::send(to, [8, 2000, 16_384][index % 3])));
        }
        world.settle();
        assert_eq!(world.counters(0).messages_received, 200);
        let pinned_bytes = world.ranks[0].host.rail(0).device.counters().registered_bytes;
        // The other page is the rank's window.
        assert_eq!(world.counters(0).pinned_bytes + (64 << 10), pinned_bytes);
        world.finish();
    }
}

/// cxgb4 refuses a post as soon as the connection begins to close, which is before we hear of it.
#[test]
fn an_atomics_reply_counts_even_if_its_receive_cannot_be_posted_again() {
    let mut world = World::new(&Setup::new(Kind::Iwarp, 2));
    world.plan(0, [Step::Add { to: 1 }]);
    world.settle();
    world.ranks[0].host.refuses_receives.set(true);
    world.plan(0, [Step::Add { to: 1 }]);
    world.run();
    assert_eq!((world.ranks[0].failures.len(), world.counters(1).atomics_served), (0, 2));
    world.ranks[0].host.refuses_receives.set(false);
    world.finish();
}

#[test]
fn a_completion_that_the_driver_loses_costs_only_the_connection() {
    let mut world = World::new(&Setup::new(Kind::Roce, 2).plain());
    world.connect(0, 1);
    world.settle();
    world.allows_news = true;
    world.ranks[0].host.loses_a_completion.set(true);
    // A whole batch, whose completion is lost, and then the flush of a shorter one.
    world.plan(0, Step::paced(1, 8, 70));
    world.run();
    world.call(0, |transport| transport.flush());
    world.run_for(Duration::from_secs(1));
    let [RailNews::Reconnected { fault, .. }] = &world.ranks[0].news[..] else { panic!("no news") };
    assert_eq!(fault, &Status::Other("the driver lost a completion").into());
    world.finish();
}

/// Soft-iWARP does this.
#[test]
fn a_send_that_completes_before_an_earlier_read_does_not_finish_that() {
    let setup = Setup::new(Kind::Iwarp, 2).profile(|device| device.overtakes_reads = true);
    let mut world =
        World::new(&setup.config(|it| (it.signal_batch, it.max_request_bytes) = (1, 4096)));
    let round =
        [Step::Get { to: 1, bytes: 50_000 }, Step::Put { to: 1, bytes: 8 }, Step::Add { to: 1 }];
    world.plan(0, (0..20).flat_map(|_| round));
    world.run();
    assert_eq!((world.counters(0).gets, world.counters(0).reconnects), (20, 0));
    world.finish();
}

#[test]
fn an_iwarp_connection_is_closed_in_order_only_if_its_peer_answers() {
    let mut world = World::new(&Setup::new(Kind::Iwarp, 3).probing());
    for to in [1, 2] {
        world.plan(0, [Step::send(to, 8), Step::Put { to, bytes: 8 }]);
    }
    world.settle();
    world.cut_off(1);
    world.kill(1);
    world.run_until(|world| world.ranks[0].has_lost(1));
    assert_eq!(world.ranks[0].host.orderly_closes.get(), 0);
    world.plan(2, [Step::Close]);
    world.run_until(|world| world.counters(0).open_queue_pairs == 0);
    assert_eq!(world.ranks[0].host.orderly_closes.get(), 2);
    world.finish();
}
