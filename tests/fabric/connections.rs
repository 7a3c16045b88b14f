//! Making, refusing and ending connections.

use std::fs;
use std::time::{Duration, Instant};

use mca_btl_verbs::protocol::fabric::*;
use mca_btl_verbs::protocol::fault::Status;
use mca_btl_verbs::protocol::wire::modex::Link;
use mca_btl_verbs::verbs::{Options, Verbs};

use crate::pair::*;

pub fn a_port_can_connect_to_itself(options: Options) {
    let mut pair = Pair::open(&options);
    let mut first = pair.request_connection(&pair.ends[ACTIVE].port());
    let reply_to = pair.expect_step(ACTIVE, step(10)).unwrap();
    let mut second = pair.ends[ACTIVE].queue_pair(2, OWN);
    let (answering, confirming) =
        (pair.attributes(PASSIVE, &first), pair.attributes(ACTIVE, &second));
    pair.ends[ACTIVE].verbs.accept(&mut second, reply_to, &answering, &step(20)).unwrap();
    // On iWARP the passive side may be established before the active side hears of it.
    while describe(&pair.event(ACTIVE)) != "handshake 20" {}
    pair.ends[ACTIVE].verbs.establish(&mut first, &confirming, &step(30)).unwrap();

    let target = pair.ends[ACTIVE].buffers(1, 64, Access::Remote);
    pair.complete(&first, Operation::Write(target[0].remote()), Data::Inline(b"self"));
    eventually("the write", || (contents(&target[0], 4) == b"self").then_some(()));
}

pub fn a_rejection_carries_its_reply(options: Options) {
    let mut pair = Pair::open(&options);
    let _refused = pair.request_connection(&pair.ends[PASSIVE].port());
    let reply_to = pair.expect_step(PASSIVE, step(10)).unwrap();
    pair.ends[PASSIVE].verbs.reject(reply_to, &step(40));
    pair.expect_step(ACTIVE, step(40));
    let second_try = pair.connect(OWN);
    pair.greet(&second_try);
}

pub fn a_request_that_is_dropped_breaks(options: Options) {
    let mut pair = Pair::open(&options);
    let _requester = pair.request_connection(&pair.ends[PASSIVE].port());
    drop(pair.expect_step(PASSIVE, step(10)));
    let event = describe(&pair.event(ACTIVE));
    assert!(event.starts_with("broken 1: RDMA_CM_EVENT_"), "{event}");
}

pub fn a_request_that_nobody_listens_for_breaks(options: Options) {
    let mut pair = Pair::open(&options);
    let closed = End::open(&options).port();
    let _requester = pair.request_connection(&closed);
    assert_eq!(describe(&pair.event(ACTIVE)), "broken 1: the peer's host has no such process");
}

pub fn disconnecting_flushes_receives_and_tells_the_peer(options: Options) {
    let ways = [Verbs::disconnect, Verbs::abort];
    for (leaving, leave) in [ACTIVE, PASSIVE].into_iter().flat_map(|end| ways.map(|way| (end, way)))
    {
        let mut pair = Pair::open(&options);
        let mut queue_pairs = pair.connect(OWN);
        pair.greet(&queue_pairs);
        let end = &mut pair.ends[leaving];
        let buffers = end.buffers(3, 64, Access::Local);
        end.receive_into(&queue_pairs[leaving].data, &buffers);
        leave(&mut end.verbs, &mut queue_pairs[leaving], &step(50));
        for id in 0..3 {
            let completion = pair.completion(leaving);
            assert_eq!((completion.id, completion.result), (id, Err(Status::Flushed)));
        }
        let other = 1 - leaving;
        pair.expect_notice(other, step(50), &format!("disconnected {}", other + 1));
    }
}

/// The loser of a simultaneous connect does this, while the winner may be waiting for it.
pub fn a_request_can_be_given_up_before_its_answer(options: Options) {
    let mut pair = Pair::open(&options);
    for disconnects_first in [false, true] {
        let mut abandoned = pair.request_connection(&pair.ends[PASSIVE].port());
        let reply_to = pair.expect_step(PASSIVE, step(10)).unwrap();
        let began = Instant::now();
        if disconnects_first {
            pair.ends[ACTIVE].verbs.disconnect(&mut abandoned, &step(50));
        }
        drop(abandoned);
        // Waiting for the answer would last until the kernel gives up, after 10 s.
        assert!(began.elapsed() < Duration::from_secs(5), "giving up blocked");
        drop(reply_to);
        if disconnects_first && pair.ends[ACTIVE].port().method == crate::Method::Udcm {
            pair.expect_step(PASSIVE, step(50));
        }
    }
    let later = pair.connect(OWN);
    pair.greet(&later);
}

pub fn hundreds_of_requests_at_once_all_connect(options: Options) {
    const REQUESTS: u8 = 200;
    let mut pair = Pair::open(&options);
    let (to, none) = (pair.ends[PASSIVE].port(), || Receives::Own { depth: 0, cq: CqKind::Main });
    let mut queue_pairs = pair.ends.each_mut().map(|end| {
        (0..REQUESTS).map(|context| end.queue_pair(context.into(), none())).collect::<Vec<_>>()
    });
    let [actives, passives] = &mut queue_pairs;
    for (context, active) in (0..).zip(actives.iter_mut()) {
        pair.ends[ACTIVE].verbs.connect(active, &to, &step(context)).unwrap();
    }
    let (mut answered, mut confirmed) = ([false; REQUESTS as usize], [false; REQUESTS as usize]);
    let mut repeated = Instant::now();
    eventually("every connection", || {
        pair.collect();
        while let Some(event) = pair.ends[PASSIVE].events.pop_front() {
            let AsyncEvent::Handshake { reply_to, data: bytes, .. } = event else { continue };
            let context = usize::from(bytes[0]);
            if context < answered.len() && !std::mem::replace(&mut answered[context], true) {
                let attributes = pair.attributes(PASSIVE, &actives[context]);
                let verbs = &mut pair.ends[PASSIVE].verbs;
                verbs
                    .accept(&mut passives[context], reply_to.unwrap(), &attributes, &bytes)
                    .unwrap();
            }
        }
        while let Some(event) = pair.ends[ACTIVE].events.pop_front() {
            let AsyncEvent::Handshake { data: bytes, .. } = event else {
                panic!("{}", describe(&event))
            };
            let context = usize::from(bytes[0]);
            if !std::mem::replace(&mut confirmed[context], true) {
                let attributes = pair.attributes(ACTIVE, &passives[context]);
                pair.ends[ACTIVE]
                    .verbs
                    .establish(&mut actives[context], &attributes, &step(REQUESTS))
                    .unwrap();
            }
        }
        if repeated.elapsed() > Duration::from_secs(1) {
            for context in (0..confirmed.len()).filter(|&context| !confirmed[context]) {
                pair.ends[ACTIVE].verbs.resend(&mut actives[context]);
                pair.ends[PASSIVE].verbs.resend(&mut passives[context]);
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

pub fn a_resent_step_arrives_again(options: Options) {
    let mut pair = Pair::open(&options);
    let [mut active, mut passive] = pair.connect(OWN);
    // More than the datagram queue pair has buffers, so they must be going round.
    for _ in 0..150 {
        pair.ends[PASSIVE].verbs.resend(&mut passive);
        pair.expect_step(ACTIVE, step(20));
    }
    pair.ends[ACTIVE].verbs.resend(&mut active);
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
