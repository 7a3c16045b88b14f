//! Stopped processes and links that are down for a while, as a connection is being made.

use std::time::Duration;

use mca_btl_verbs::protocol::fault::Fault;

use crate::harness::{Kind, Setup, Step, World};

/// Several times `connect_timeout`.
const STOP: Duration = Duration::from_secs(7);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const GET: Step = Step::Get { to: 1, bytes: 100_000 };

fn small(kind: Kind) -> Setup {
    Setup::new(kind, 2).queues("S,256,16").config(|config| {
        config.connect_timeout = CONNECT_TIMEOUT;
        config.probe_interval = Some(Duration::from_millis(300));
    })
}

/// Stops `ranks` at each point of the handshakes that `prepare` starts. Any failure fails the test.
fn stop_at_every_stage(setup: &Setup, ranks: &[usize], prepare: fn(&mut World)) {
    for events in 0..40 {
        let mut world = World::new(&setup.clone().seed(events));
        prepare(&mut world);
        world.run_events(events as usize);
        // A scheduler does not resume all ranks at once.
        for &rank in ranks {
            world.stop(rank, STOP + Duration::from_millis(300 * rank as u64));
        }
        world.run();
        assert_eq!((world.counters(0).gets, world.ledger.arrived((0, 1))), (1, 1));
        world.finish();
    }
}

fn first_contact(world: &mut World) {
    world.act(0, Step::send(1, 8));
    world.act(0, GET);
}

fn second_connection(world: &mut World) {
    world.connect(0, 1);
    world.act(0, GET);
}

#[test]
fn a_whole_job_may_be_stopped_while_it_connects() {
    for kind in Kind::ALL {
        stop_at_every_stage(&small(kind), &[0, 1], first_contact);
    }
}

#[test]
fn the_rank_that_asks_for_a_connection_may_be_stopped() {
    for kind in Kind::ALL {
        stop_at_every_stage(&small(kind), &[0], first_contact);
    }
}

#[test]
fn a_stopped_rank_is_waited_for_while_its_device_answers() {
    for kind in Kind::ALL {
        stop_at_every_stage(&small(kind), &[1], second_connection);
    }
}

#[test]
fn a_stopped_rank_is_waited_for_while_rdma_cm_holds_the_first_request() {
    stop_at_every_stage(&small(Kind::Roce), &[1], first_contact);
}

#[test]
fn a_long_stop_under_default_settings_costs_no_port() {
    for kind in Kind::ALL {
        let mut world = World::new(&Setup::new(kind, 2).rails(2).probing());
        world.connect(0, 1);
        world.stop(1, Duration::from_secs(200));
        world.act(0, GET);
        world.run();
        assert!(world.transport(0).rma_bytes(1) > 0, "{kind:?}");
        world.finish();
    }
}

#[test]
fn many_short_runs_between_stops_do_not_use_up_the_deadline() {
    for kind in Kind::ALL {
        let mut world = World::new(&small(kind));
        world.stop(1, 20 * STOP);
        first_contact(&mut world);
        for _ in 0..20 {
            world.run_for(Duration::from_millis(5));
            world.stop(0, STOP);
            world.run_for(STOP);
        }
        world.run();
        assert_eq!(world.ledger.arrived((0, 1)), 1);
        world.finish();
    }
}

#[test]
fn a_stopped_rank_whose_host_then_dies_is_reported_even_with_probes_off() {
    for kind in Kind::ALL {
        let mut world = World::new(&small(kind).config(|config| config.probe_interval = None));
        world.connect(0, 1);
        world.stop(1, 3 * STOP);
        world.act(0, GET);
        world.run_for(STOP);
        assert_eq!(world.ranks[0].failures, []);
        world.cut_off(1);
        world.kill(1);
        world.run_for(3 * CONNECT_TIMEOUT);
        assert_eq!(world.ranks[0].failures.len(), 1, "{kind:?}");
        world.finish();
    }
}

#[test]
fn a_request_that_rdma_cm_gives_up_after_the_deadline_is_the_last() {
    let setup = small(Kind::Roce).config(|config| config.connect_timeout = CONNECT_TIMEOUT / 4);
    let mut world = World::new(&setup);
    world.cut_off(1);
    world.act(0, Step::send(1, 8));
    world.run();
    let fault = Fault::Event { event: "RDMA_CM_EVENT_UNREACHABLE", status: 0 };
    assert_eq!(world.ranks[0].failures[0].fault, fault);
    assert_eq!(world.ranks[0].host.rail(0).device.counters().qps_created, 1);
    world.finish();
}

#[test]
fn a_link_that_is_down_is_tried_until_the_deadline_and_no_longer() {
    for kind in Kind::ALL {
        for (seconds_down, failures) in [(55, 0), (65, 1)] {
            let mut world = World::new(&Setup::new(kind, 2));
            world.cut_off(1);
            world.act(0, Step::send(1, 8));
            world.run_for(Duration::from_secs(seconds_down));
            world.network.borrow_mut().cut_off.clear();
            world.run();
            let outcome = (world.ranks[0].failures.len(), world.ledger.arrived((0, 1)));
            assert_eq!(outcome, (failures, 1 - failures), "{kind:?}");
            world.finish();
        }
    }
}

#[test]
fn a_killed_process_on_a_live_host_is_reported_after_ten_rejections() {
    for kind in [Kind::Roce, Kind::Iwarp] {
        let mut world = World::new(&Setup::new(kind, 2));
        world.kill(1);
        world.act(0, Step::send(1, 8));
        world.run();
        assert!(world.ranks[0].has_lost(1));
        assert_eq!(world.ranks[0].host.rail(0).device.counters().qps_created, 10);
        world.finish();
    }
}

#[test]
fn a_whole_job_may_be_stopped_while_it_connects_to_close() {
    for kind in Kind::ALL {
        for events in 0..40 {
            let mut world = World::new(&Setup::new(kind, 2).seed(events));
            world.act(0, Step::send(1, 8));
            world.act(0, Step::Close);
            world.run_events(events as usize);
            world.stop(0, Duration::from_secs(75));
            world.stop(1, Duration::from_secs(76));
            world.run();
            assert_eq!(world.ledger.arrived((0, 1)), 1, "{kind:?}, {events}");
            world.finish();
        }
    }
}

#[test]
fn a_stopped_rank_is_waited_for_after_a_request_that_could_not_be_made() {
    let mut world = World::new(&small(Kind::Roce));
    world.stop(1, STOP);
    world.act(0, Step::send(1, 8));
    world.fail_next_call(0);
    world.run();
    assert_eq!(world.ledger.arrived((0, 1)), 1);
    world.finish();
}
