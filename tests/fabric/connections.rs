//! Making, refusing and ending connections.

use std::fs;
use std::time::{Duration, Instant};

use mca_btl_verbs::protocol::card::Link;
use mca_btl_verbs::protocol::fabric::*;
use mca_btl_verbs::protocol::fault::Status;
use mca_btl_verbs::verbs::{Options, Verbs};

use crate::pair::*;

pub fn a_port_can_dial_itself(options: Options) {
    let mut pair = Pair::open(&options);
    let mut first = pair.dial(&pair.ends[ACTIVE].port());
    let caller = pair.expect_step(ACTIVE, step(10)).unwrap();
    let mut second = pair.ends[ACTIVE].queue_pair(2, OWN);
    let (answering, confirming) = (pair.terms(PASSIVE, &first), pair.terms(ACTIVE, &second));
    pair.ends[ACTIVE].verbs.answer(&mut second, caller, &answering, &step(20)).unwrap();
    // On iWARP the passive side may be established before the active side hears of it.
    while describe(&pair.signal(ACTIVE)) != "handshake 20" {}
    pair.ends[ACTIVE].verbs.confirm(&mut first, &confirming, &step(30)).unwrap();

    let target = pair.ends[ACTIVE].buffers(1, 64, Access::Remote);
    pair.complete(&first, Operation::Write(target[0].remote()), Data::Inline(b"self"));
    eventually("the write", || (contents(&target[0], 4) == b"self").then_some(()));
}

pub fn a_refusal_carries_its_reply(options: Options) {
    let mut pair = Pair::open(&options);
    let _refused = pair.dial(&pair.ends[PASSIVE].port());
    let caller = pair.expect_step(PASSIVE, step(10)).unwrap();
    pair.ends[PASSIVE].verbs.refuse(caller, &step(40));
    pair.expect_step(ACTIVE, step(40));
    let second_try = pair.connect(OWN);
    pair.greet(&second_try);
}

pub fn a_dropped_caller_breaks_the_dial(options: Options) {
    let mut pair = Pair::open(&options);
    let _dialing = pair.dial(&pair.ends[PASSIVE].port());
    drop(pair.expect_step(PASSIVE, step(10)));
    let signal = describe(&pair.signal(ACTIVE));
    assert!(signal.starts_with("broken 1: RDMA_CM_EVENT_"), "{signal}");
}

pub fn a_dial_that_nobody_listens_for_breaks(options: Options) {
    let mut pair = Pair::open(&options);
    let closed = End::open(&options).port();
    let _dialing = pair.dial(&closed);
    let signal = describe(&pair.signal(ACTIVE));
    let causes =
        ["broken 1: RDMA_CM_EVENT_REJECTED", "broken 1: rdma_connect failed: Connection refused"];
    assert!(causes.iter().any(|cause| signal.starts_with(cause)), "{signal}");
}

pub fn halting_flushes_receives_and_tells_the_peer(options: Options) {
    let ways = [Verbs::halt, Verbs::abort];
    for (halting, halt) in [ACTIVE, PASSIVE].into_iter().flat_map(|end| ways.map(|way| (end, way)))
    {
        let mut pair = Pair::open(&options);
        let mut queue_pairs = pair.connect(OWN);
        pair.greet(&queue_pairs);
        let end = &mut pair.ends[halting];
        let buffers = end.buffers(3, 64, Access::Local);
        end.receive_into(Receiver::Own(&queue_pairs[halting]), &buffers);
        halt(&mut end.verbs, &mut queue_pairs[halting], &step(50));
        for id in 0..3 {
            let completion = pair.completion(halting);
            assert_eq!((completion.id, completion.result), (id, Err(Status::Flushed)));
        }
        let other = 1 - halting;
        pair.expect_notice(other, step(50), &format!("disconnected {}", other + 1));
    }
}

/// The loser of a simultaneous connect does this, while the winner may be waiting for it.
pub fn a_dial_can_be_given_up_before_its_answer(options: Options) {
    let mut pair = Pair::open(&options);
    for halts_first in [false, true] {
        let mut abandoned = pair.dial(&pair.ends[PASSIVE].port());
        let caller = pair.expect_step(PASSIVE, step(10)).unwrap();
        let began = Instant::now();
        if halts_first {
            pair.ends[ACTIVE].verbs.halt(&mut abandoned, &step(50));
        }
        drop(abandoned);
        // Waiting for the answer would last until the kernel gives up, after 10 s.
        assert!(began.elapsed() < Duration::from_secs(5), "giving up blocked");
        drop(caller);
        if halts_first && pair.ends[ACTIVE].port().method == crate::Method::Udcm {
            pair.expect_step(PASSIVE, step(50));
        }
    }
    let later = pair.connect(OWN);
    pair.greet(&later);
}

pub fn hundreds_of_dials_at_once_all_connect(options: Options) {
    const DIALS: u8 = 200;
    let mut pair = Pair::open(&options);
    let (to, none) =
        (pair.ends[PASSIVE].port(), || Receives::Own { depth: 0, channel: Channel::Main });
    let mut queue_pairs = pair
        .ends
        .each_mut()
        .map(|end| (0..DIALS).map(|tag| end.queue_pair(tag.into(), none())).collect::<Vec<_>>());
    let [actives, passives] = &mut queue_pairs;
    for (tag, active) in (0..).zip(actives.iter_mut()) {
        pair.ends[ACTIVE].verbs.dial(active, &to, &step(tag)).unwrap();
    }
    let (mut answered, mut confirmed) = ([false; DIALS as usize], [false; DIALS as usize]);
    let mut repeated = Instant::now();
    eventually("every connection", || {
        pair.collect();
        while let Some(signal) = pair.ends[PASSIVE].signals.pop_front() {
            let Signal::Handshake { caller, bytes, .. } = signal else { continue };
            let tag = usize::from(bytes[0]);
            if tag < answered.len() && !std::mem::replace(&mut answered[tag], true) {
                let terms = pair.terms(PASSIVE, &actives[tag]);
                let verbs = &mut pair.ends[PASSIVE].verbs;
                verbs.answer(&mut passives[tag], caller.unwrap(), &terms, &bytes).unwrap();
            }
        }
        while let Some(signal) = pair.ends[ACTIVE].signals.pop_front() {
            let Signal::Handshake { bytes, .. } = signal else { panic!("{}", describe(&signal)) };
            let tag = usize::from(bytes[0]);
            if !std::mem::replace(&mut confirmed[tag], true) {
                let terms = pair.terms(ACTIVE, &passives[tag]);
                pair.ends[ACTIVE].verbs.confirm(&mut actives[tag], &terms, &step(DIALS)).unwrap();
            }
        }
        if repeated.elapsed() > Duration::from_secs(1) {
            for tag in (0..confirmed.len()).filter(|&tag| !confirmed[tag]) {
                pair.ends[ACTIVE].verbs.repeat(&mut actives[tag]);
                pair.ends[PASSIVE].verbs.repeat(&mut passives[tag]);
            }
            repeated = Instant::now();
        }
        confirmed.iter().all(|&done| done).then_some(())
    });
    let [near, far] = pair.ends.each_mut().map(|end| end.buffers(1, 64, Access::Remote).remove(0));
    for active in actives {
        pair.complete(active, Operation::Read(far.remote()), Data::Buffer(&near, 0..8));
    }
}

pub fn a_repeated_step_arrives_again(options: Options) {
    let mut pair = Pair::open(&options);
    let [mut active, mut passive] = pair.connect(OWN);
    // More than the endpoint has buffers, so they must be going round.
    for _ in 0..150 {
        pair.ends[PASSIVE].verbs.repeat(&mut passive);
        pair.expect_step(ACTIVE, step(20));
    }
    pair.ends[ACTIVE].verbs.repeat(&mut active);
    pair.expect_step(PASSIVE, step(30));
}

pub fn settings_reach_the_queue_pair(options: Options) {
    let is_infiniband = End::open(&options).port().link == Link::InfiniBand;
    let options = Options {
        // The second in the software adapter's table.
        pkey: is_infiniband.then_some(0x8108),
        service_level: Some(3),
        traffic_class: Some(106),
        timeout_exponent: 17,
        retry_count: 5,
        min_rnr_timer: 9,
        ..options
    };
    let smaller = Options { mtu_bytes: Some(1500), ..options.clone() };
    let mut pair = Pair { ends: [End::open(&options), End::open(&smaller)] };
    assert_eq!(pair.ends.each_ref().map(|end| end.port().mtu_bytes.get()), [4096, 1024]);
    let queue_pairs = pair.connect(OWN);
    pair.greet(&queue_pairs);
    for queue_pair in &queue_pairs {
        let found = queue_pair.tuning().unwrap();
        assert_eq!((found.mtu_bytes, found.traffic_class), (1024, 106));
        assert_eq!((found.timeout_exponent, found.retry_count, found.min_rnr_timer), (17, 5, 9));
        match pair.ends[ACTIVE].port().link {
            Link::InfiniBand => assert_eq!((found.service_level, found.pkey_index), (3, 1)),
            // Soft-RoCE does not keep the service level.
            _ => assert!(found.hop_limit > 1, "no router would forward it"),
        }
    }
}

pub fn closing_in_any_order_leaks_nothing(options: Options) {
    let held = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let pinned = status.lines().find(|line| line.starts_with("VmPin")).map(str::to_owned);
        (fs::read_dir("/proc/self/fd").unwrap().count(), pinned)
    };
    let round = |fabric_first| {
        let mut pair = Pair::open(&options);
        let queue_pairs = pair.connect(OWN);
        pair.greet(&queue_pairs);
        let handles = (queue_pairs, pair.ends[ACTIVE].buffers(4, 4096, Access::Remote));
        if fabric_first { drop((pair, handles)) } else { drop((handles, pair)) }
    };
    // The libraries keep a few descriptors from their first use on.
    round(false);
    let before = held();
    round(true);
    round(false);
    assert_eq!(held(), before);
}
