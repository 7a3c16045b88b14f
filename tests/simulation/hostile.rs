//! A connected peer that breaks the protocol causes an error, and never a panic.

use std::time::Duration;

use mca_btl_verbs::protocol::config::EagerRdma;
use mca_btl_verbs::protocol::fabric::{Atomic, Remote};
use mca_btl_verbs::protocol::fault::{Fault, Status};
use mca_btl_verbs::protocol::wire::VERSION;
use mca_btl_verbs::protocol::wire::WireError;
use mca_btl_verbs::protocol::wire::frame::{Control, Credits, Header, OWN_TAG, RingOffer, kind};
use mca_btl_verbs::protocol::wire::handshake::{CmKind, CmMessage, QpInfo};

use crate::harness::{Kind, Random, Setup, Step, World, tag};

fn setup(kind: Kind) -> Setup {
    Setup::new(kind, 3).queues("P,1024,8").probing().config(|config| {
        (config.eager_rdma_threshold, config.ring_bytes) = (1, 4096);
        config.connect_timeout = Duration::from_secs(1);
    })
}

fn frame(sequence: u16, tag: u8, credits: Credits, payload: &[u8]) -> Vec<u8> {
    [&Header { sequence, tag, credits }.encode(), payload].concat()
}

fn control(control: Control) -> Vec<u8> {
    frame(0, OWN_TAG, Credits::NONE, &control.encode())
}

/// Ends the hostile rank 1, and checks that rank 0 still works and leaks nothing.
fn recover(mut world: World) {
    world.kill(1);
    world.connect(2, 0);
    assert_eq!(world.ledger.arrived((2, 0)), 1);
    world.finish();
}

/// What ranks 0 and 1 report when `forgery` takes the place of rank 1's second `step`.
fn faults_after(setup: &Setup, step: Step, forgery: Vec<u8>) -> [Option<Fault>; 2] {
    let mut world = World::new(setup);
    world.plan(1, [step]);
    world.run_for(Duration::from_millis(10));
    world.victims.insert(1);
    let mut forgery = Some(forgery);
    world.ranks[1].host.forger.replace(Some(Box::new(move |_, bytes| {
        forgery.take().into_iter().for_each(|forgery| *bytes = forgery);
    })));
    world.plan(1, [step]);
    world.run_for(Duration::from_secs(1));
    let faults = [0, 1].map(|rank| world.ranks[rank].failures.first().map(|f| f.fault.clone()));
    recover(world);
    faults
}

fn bad(what: &'static str) -> Option<Fault> {
    Some(WireError::Bad(what).into())
}

#[test]
fn bad_frames_and_credits_are_errors() {
    let message = |sequence, credits| frame(sequence, tag::PLAIN, credits, b"payload");
    let coalesced = |payload: &[u8]| frame(1, OWN_TAG, Credits::NONE, payload);
    let ring = RingOffer { start: Remote::default(), bytes: 5000, has_checksum: false };
    let cases = [
        (vec![1, 0], "frame length"),
        (message(2, Credits::NONE), "sequence number"),
        (message(1, Credits::receives(1)), "receive credit"),
        (message(1, Credits::ring_units(1)), "kind of credit"),
        (coalesced(&[]), "coalesced frame"),
        (coalesced(&[kind::COALESCED, tag::PLAIN, 0, 0, 0, 0, 9, 0, 1]), "coalesced frame"),
        (coalesced(&[kind::COALESCED, OWN_TAG, 0, 0, 0, 0, 1, 0, 1]), "tag"),
        (coalesced(&[99; 32]), "control frame"),
        (control(Control::Credits(u16::MAX, 0)), "receive credit"),
        (control(Control::Credits(0, u32::MAX)), "kind of credit"),
        (control(Control::RingOffer(ring)), "ring size"),
        (control(Control::AtomicReply(Some(1))), "control frame"),
    ];
    let setup = setup(Kind::Roce).eager_rdma(EagerRdma::Off);
    for (forgery, what) in cases {
        assert_eq!(faults_after(&setup, Step::send(0, 8), forgery)[0], bad(what));
    }
}

#[test]
fn bad_ring_records_are_errors() {
    let record = |sequence, credits| {
        [&[1, 0][..], &Header { sequence, tag: tag::PLAIN, credits }.encode()].concat()
    };
    let cases = [
        (vec![0xff, 0xff], "ring record"),
        (record(1, Credits::receives(63)), "receive credit"),
        (record(1, Credits::ring_units(63)), "kind of credit"),
    ];
    for (forgery, what) in cases {
        assert_eq!(faults_after(&setup(Kind::Roce), Step::send(0, 8), forgery)[0], bad(what));
    }
}

#[test]
fn a_send_out_of_sequence_beside_an_empty_ring_is_an_error() {
    let mut world = World::new(&setup(Kind::Roce));
    world.connect(1, 0);
    world.settle();
    world.victims.insert(1);
    world.ranks[1].host.forger.replace(Some(Box::new(|_, bytes| bytes.fill(0))));
    // The first is blanked on its way to the ring. The second is too long for it, and is sent.
    world.plan(1, [Step::send(0, 8), Step::send(0, 1024)]);
    world.run_for(Duration::from_secs(1));
    assert_eq!(world.ranks[0].failures.first().map(|f| f.fault.clone()), bad("sequence number"));
    recover(world);
}

#[test]
fn an_atomic_outside_a_registration_is_refused_and_the_target_carries_on() {
    let request = control(Control::Atomic(Remote { address: 8, key: 1 }, Atomic::FetchAdd(1), 0));
    let faults = faults_after(&setup(Kind::Iwarp), Step::Add { to: 0 }, request);
    assert_eq!(faults, [None, Some(Status::RemoteAccess.into())]);
}

#[test]
fn stray_frames_on_a_rma_queue_pair_are_errors() {
    let cases = [
        (control(Control::AtomicReply(Some(1))), "atomic reply"),
        (control(Control::Disconnect), "control frame"),
        (frame(0, tag::PLAIN, Credits::NONE, b"message"), "sequence number"),
    ];
    for (forgery, what) in cases {
        assert_eq!(faults_after(&setup(Kind::Iwarp), Step::Add { to: 0 }, forgery)[0], bad(what));
    }
}

#[test]
fn randomly_damaged_frames_never_cause_a_panic_or_a_leak() {
    let mut errors = 0;
    for (seed, kind) in (0..450).zip(Kind::ALL.into_iter().cycle()) {
        let mut random = Random::new(seed);
        let queues = random.pick(&["P,1024,8", "S,1024,8", "S,64,4:P,1024,4"]);
        let mut world = World::new(&setup(kind).queues(queues).seed(seed));
        for (rank, to) in [(0, 1), (1, 0)] {
            let paced = |_| Step::paced(to, random.scaled(200), 1);
            world.plan(rank, [Step::send(to, 8), Step::Compute(Duration::from_millis(1))]);
            world.plan(rank, (0..60).flat_map(paced).chain(Step::burst(to, 3, 20)));
        }
        world.victims.insert(1);
        world.ranks[1].host.forger.replace(Some(Box::new(move |_, bytes| {
            if random.percent(10) {
                let index = random.scaled(bytes.len() - 1);
                let index = random.pick(&[index, bytes.len() - 1 - index]);
                let any = random.word() as u8;
                bytes[index] = random.pick(&[0, OWN_TAG, any]);
            }
        })));
        world.run_for(Duration::from_millis(10));
        errors += world.ranks[0].failures.len();
        recover(world);
    }
    assert!(errors > 200, "only {errors} runs noticed");
}

#[test]
fn handshakes_that_know_the_token_but_say_anything_never_cause_a_panic_or_a_leak() {
    use CmKind::*;
    for seed in 0..300 {
        let (mut world, random) =
            (World::new(&setup(Kind::InfiniBand).seed(seed)), &mut Random::new(seed));
        world.victims.insert(1);
        world.ranks[1].host.forger.replace(Some(Box::new(|_, _| {})));
        world.plan(0, [Step::send(1, 8)]);
        world.plan(1, [Step::send(0, 8)]);
        for _ in 0..20 {
            world.run_events(random.scaled(10));
            let credits = random.pick(&[0, 1, 32_768]);
            let message = CmMessage {
                version: VERSION,
                kind: random.pick(&[
                    Request, Request, Reply, ReadyToUse, Crossed, Full, Closing, Disconnect,
                    Evicting, Reachable,
                ]),
                role: random.pick(&[0, 0, 1, 8, 11, 12, 255]),
                token: world.ranks[0].modex_entry.token.into(),
                job: 1.into(),
                rank: 1.into(),
                incarnation: (world.ranks[1].modex_entry.token as u32 ^ random.pick(&[0, 0, 0, 1]))
                    .into(),
                serial: random.pick(&[0, 1, 2, 3, u32::MAX]).into(),
                answers: random.pick(&[0, 1, 2, 3]).into(),
                qp: QpInfo {
                    credits: credits.into(),
                    reserve: credits.min(1).into(),
                    sizes: QpInfo::size_codes(4096, random.pick(&[1 << 8, 1 << 31])),
                    read_depth: 255,
                    count: random.pick(&[0, 1, 40_000]).into(),
                    ..QpInfo::default()
                },
            };
            let to = world.ranks[0].host.rail(0).lid;
            world.ranks[1].host.send_datagram(0, to, &message.encode());
        }
        world.run_for(Duration::from_millis(10));
        recover(world);
    }
}
