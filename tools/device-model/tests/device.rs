//! What a pair of modelled devices does with good requests, bad requests and bad luck.

mod pair;

use device_model::Status::*;
use device_model::*;
use pair::*;

const IB: Profile = Profile::infiniband();

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8 + 1).collect()
}

fn refusal(rule: Violation) -> Result<(), Error> {
    Err(Error::Violation(rule))
}

/// Lets an end's retries run out.
fn time_out(end: &mut End) {
    let deadline_ns = end.device.tick(0).expect("retries are being counted");
    assert_eq!(end.device.tick(deadline_ns - 1), Some(deadline_ns));
    assert_eq!(end.device.tick(deadline_ns), None);
}

#[test]
fn sends_writes_and_reads_move_their_bytes_on_every_profile() {
    for profile in [IB, Profile::iwarp(), Profile::minimal(), Profile::fast()] {
        for length in [1, 33, 4096, 4097, 10_000] {
            let (mut a, mut b) = connected(profile);
            let bytes = pattern(length as usize);
            a.bytes(0, bytes.len()).copy_from_slice(&bytes);
            b.post_receive(9, length);
            a.post(1, Operation::Send, length).unwrap();
            a.post(2, Operation::Write(b.remote(16_000)), length).unwrap();
            let sink = [a.sge(16_000, length)];
            let read = Operation::Read(b.remote(16_000));
            a.device
                .post_send(a.qp, &SendRequest::new(3, read, Payload::Registered(&sink)))
                .unwrap();
            settle(&mut a, &mut b);
            assert_eq!(a.outcomes(), [(1, Success), (2, Success), (3, Success)]);
            assert_eq!(
                b.device.poll_cq(b.cq).map(|done| (done.id, done.length)),
                Some((9, length))
            );
            assert_eq!(b.bytes(0, bytes.len()), bytes);
            assert_eq!(a.bytes(16_000, bytes.len()), bytes);
            assert_eq!(a.device.counters().bytes, 3 * u64::from(length));
            assert_eq!(a.device.take_violations(), []);
        }
    }
}

#[test]
fn atomics_fetch_the_old_word() {
    let (mut a, mut b) = connected(IB);
    let swap = |expected, new| Atomic::CompareSwap { expected, new };
    for (atomic, old) in [(Atomic::FetchAdd(5), 0u64), (swap(4, 9), 5), (swap(5, 7), 5)] {
        a.post(1, Operation::Atomic(b.remote(8), atomic), 8).unwrap();
        settle(&mut a, &mut b);
        assert_eq!(a.outcomes(), [(1, Success)]);
        assert_eq!(a.bytes(0, 8), old.to_ne_bytes());
    }
    assert_eq!(b.bytes(8, 8), 7u64.to_ne_bytes());
}

#[test]
fn unsignaled_slots_come_back_only_when_a_later_completion_is_polled() {
    let (mut a, mut b) = connected(IB);
    let write = SendRequest::new(1, Operation::Write(b.remote(0)), Payload::Inline(&[b"x"]));
    for _ in 1..SEND_DEPTH {
        a.device.post_send(a.qp, &SendRequest { signaled: false, ..write }).unwrap();
    }
    a.device.post_send(a.qp, &write).unwrap();
    settle(&mut a, &mut b);
    assert_eq!(a.device.post_send(a.qp, &write), refusal(Violation::SendQueueOverflow(a.qp)));
    assert_eq!(a.outcomes(), [(1, Success)]);
    (0..SEND_DEPTH).for_each(|_| a.device.post_send(a.qp, &write).unwrap());
}

#[test]
fn malformed_posts_are_refused_by_name() {
    let (mut a, mut b) = unconnected(Profile::minimal());
    assert_eq!(a.post(1, Operation::Send, 8), refusal(Violation::SendBeforeReady(a.qp)));
    connect(&mut a, &mut b, |_| ());
    assert_eq!(a.post(1, Operation::Send, 0), refusal(Violation::ZeroLengthSge));
    assert_eq!(a.post(1, Operation::Send, 1 << 18), refusal(Violation::MessageTooLong(a.qp)));
    let add = Operation::Atomic(b.remote(0), Atomic::FetchAdd(1));
    assert_eq!(a.post(1, add, 8), refusal(Violation::UnsupportedOperation(a.qp)));
    let inline = SendRequest::new(1, Operation::Send, Payload::Inline(&[b"x"]));
    assert_eq!(a.device.post_send(a.qp, &inline), refusal(Violation::BadInline(a.qp)));
    assert_eq!(a.device.take_violations().len(), 5);
    assert_eq!(a.device.create_srq(0, 1, 1), Err(Error::Unsupported));
}

#[test]
fn a_send_waits_for_a_receive_and_holds_back_what_follows() {
    let (mut a, mut b) = connected(IB);
    a.post(1, Operation::Send, 8).unwrap();
    a.post(2, Operation::Write(b.remote(64)), 8).unwrap();
    settle(&mut a, &mut b);
    assert_eq!(a.device.tick(0), None);
    assert_eq!(a.outcomes(), []);
    b.post_receive(9, 8);
    settle(&mut a, &mut b);
    assert_eq!(a.outcomes(), [(1, Success), (2, Success)]);
    assert_eq!(b.device.counters().receiver_not_ready, 1);
}

#[test]
fn a_send_with_few_rnr_retries_fails_and_flushes_the_rest() {
    for rnr_retry in [0, 3] {
        let (mut a, mut b) = unconnected(IB);
        connect(&mut a, &mut b, |attributes| attributes.rnr_retry = rnr_retry);
        a.post(1, Operation::Send, 8).unwrap();
        a.post(2, Operation::Send, 8).unwrap();
        settle(&mut a, &mut b);
        if rnr_retry > 0 {
            time_out(&mut a);
        }
        assert_eq!(a.outcomes(), [(1, RnrRetryExceeded), (2, Flushed)]);
    }
}

#[test]
fn a_dead_or_destroyed_peer_fails_a_request_after_its_retries() {
    for destroyed in [false, true] {
        let (mut a, mut b) = connected(IB);
        if destroyed {
            b.device.destroy_qp(b.qp).unwrap();
        } else {
            a.device.wire_mut().unreachable.insert(b.device.lid());
        }
        a.post(1, Operation::Send, 8).unwrap();
        settle(&mut a, &mut b);
        time_out(&mut a);
        assert_eq!(a.outcomes(), [(1, RetryExceeded)]);
    }
}

#[test]
fn a_request_that_beats_its_peer_to_ready_runs_when_the_peer_is() {
    let (mut a, mut b) = unconnected(IB);
    a.device.connect_qp(a.qp, &b.toward()).unwrap();
    a.post(1, Operation::Write(b.remote(0)), 8).unwrap();
    settle(&mut a, &mut b);
    assert!(a.device.tick(0).is_some());
    b.device.connect_qp(b.qp, &a.toward()).unwrap();
    settle(&mut a, &mut b);
    assert_eq!(a.outcomes(), [(1, Success)]);
}

#[test]
fn a_write_past_its_region_fails_both_ends_after_earlier_reads_finish() {
    let (mut a, mut b) = connected(IB);
    b.post_receive(9, 8);
    let sink = [a.sge(64, 20_000)];
    let read = SendRequest::new(1, Operation::Read(b.remote(0)), Payload::Registered(&sink));
    a.device.post_send(a.qp, &read).unwrap();
    a.post(2, Operation::Write(b.remote(u64::from(BUFFER_BYTES) - 4)), 8).unwrap();
    settle(&mut a, &mut b);
    assert_eq!(a.outcomes(), [(1, Success), (2, RemoteAccess)]);
    assert_eq!(b.outcomes(), [(9, Flushed)]);
    assert_eq!(b.events(), [Event::QpAccessError(b.qp)]);
}

#[test]
fn an_unordered_write_can_show_its_last_byte_before_the_rest() {
    let (mut a, mut b) = connected(IB);
    a.bytes(0, 64).fill(1);
    let torn = (0..SEND_DEPTH).filter(|_| {
        b.bytes(0, 64).fill(0);
        a.post(1, Operation::Write(b.remote(0)), 64).unwrap();
        a.step_toward(&mut b);
        let torn = b.bytes(0, 64)[63] == 1 && b.bytes(0, 64).contains(&0);
        settle(&mut a, &mut b);
        assert_eq!(b.bytes(0, 64), [1; 64]);
        torn
    });
    assert!(torn.count() > 0);
}

#[test]
fn reusing_a_buffer_before_its_completion_is_a_violation() {
    let (mut a, mut b) = connected(IB);
    a.post(1, Operation::Write(b.remote(0)), 8).unwrap();
    a.bytes(0, 8).fill(7);
    settle(&mut a, &mut b);
    assert_eq!(b.bytes(0, 8), [7; 8]);
    assert_eq!(a.device.take_violations(), [Violation::BufferChanged(a.qp)]);
}

#[test]
fn ends_that_disagree_are_caught() {
    let (mut a, mut b) = unconnected(IB);
    connect(&mut a, &mut b, |attributes| attributes.mtu_bytes = 1024);
    a.post(1, Operation::Write(b.remote(0)), 8).unwrap();
    settle(&mut a, &mut b);
    assert_eq!(b.device.take_violations(), [Violation::UnequalMtu(b.qp)]);

    let (mut a, mut b) = (End::new(IB, 1, |_, _| ()), End::new(Profile::minimal(), 2, |_, _| ()));
    a.device.connect_qp(a.qp, &QpAttributes { max_reads: 2, ..b.toward() }).unwrap();
    b.device
        .connect_qp(b.qp, &QpAttributes { max_reads: 1, max_remote_reads: 1, ..a.toward() })
        .unwrap();
    (1..=2).for_each(|id| a.post(id, Operation::Read(b.remote(0)), 8).unwrap());
    settle(&mut a, &mut b);
    assert_eq!(a.outcomes(), [(1, Success), (2, RemoteInvalidRequest)]);
    assert_eq!(b.device.take_violations(), [Violation::TooManyReads(b.qp)]);
}

#[test]
fn a_full_completion_queue_overruns() {
    let (mut a, _) = connected(IB);
    (0..17).for_each(|id| a.post_receive(id, 8));
    a.device.modify_qp(a.qp, QpState::Error, &QpAttributes::default()).unwrap();
    assert_eq!(a.device.take_violations(), [Violation::CqOverrun(a.cq)]);
}

#[test]
fn a_shared_queue_reports_its_limit_and_its_last_wqe() {
    let mut a = End::new(IB, 1, |_, _| ());
    let mut b = End::new(IB, 2, |end, spec| {
        end.srq = end.device.create_srq(0, 4, 1).ok();
        spec.srq = end.srq;
    });
    let srq = b.srq.unwrap();
    connect(&mut a, &mut b, |_| ());
    a.post(1, Operation::Send, 8).unwrap();
    settle(&mut a, &mut b);
    b.device.arm_srq(srq, 2).unwrap();
    (8..10).for_each(|id| b.device.post_srq_receive(srq, id, &[b.sge(0, 8)]).unwrap());
    settle(&mut a, &mut b);
    b.device.modify_qp(b.qp, QpState::Error, &QpAttributes::default()).unwrap();
    assert_eq!(b.outcomes(), [(8, Success)]);
    assert_eq!(b.events(), [Event::SrqLimitReached(srq), Event::LastWqeReached(b.qp)]);
}

#[test]
fn a_datagram_lands_after_the_route_header_or_is_dropped() {
    let end = |lid| End::new(IB, lid, |_, spec| spec.service = Service::Datagram);
    let (mut a, mut b) = (end(1), end(2));
    connect(&mut a, &mut b, |_| ());
    let send = Operation::SendTo(Destination { lid: 2, qp: b.qp, qkey: 0 });
    a.bytes(0, 8).fill(3);
    a.post(1, send, 8).unwrap();
    settle(&mut a, &mut b);
    b.post_receive(9, 64);
    b.device.arm_cq(b.cq, false).unwrap();
    settle(&mut a, &mut b);
    assert_eq!((a.outcomes(), b.outcomes()), (vec![(1, Success)], vec![]));
    a.post(2, send, 8).unwrap();
    settle(&mut a, &mut b);
    let done = b.device.poll_cq(b.cq).unwrap();
    assert_eq!((done.length, done.source_lid, done.source_qp), (GRH_BYTES + 8, 1, a.qp));
    assert_eq!(b.bytes(GRH_BYTES.into(), 8), [3; 8]);
    assert_eq!(b.events(), [Event::Completion(b.cq)]);
}

#[test]
fn iwarp_completes_a_send_locally_and_breaks_on_a_missing_receive() {
    let (mut a, mut b) = connected(Profile::iwarp());
    assert_eq!(b.post(1, Operation::Send, 8), refusal(Violation::PassiveSentFirst(b.qp)));
    a.post(1, Operation::Send, 8).unwrap();
    a.device.step();
    assert_eq!(a.outcomes(), [(1, Success)]);
    settle(&mut a, &mut b);
    assert_eq!(a.events(), [Event::QpFatal(a.qp)]);
    assert_eq!(b.device.qp_state(b.qp), Some(QpState::Error));
}

#[test]
fn an_iwarp_read_needs_a_remotely_writable_buffer() {
    let (mut a, mut b) = connected(Profile::iwarp());
    a.key = a.device.register(Region::new(a.address, 8, Access::LOCAL_WRITE)).unwrap();
    a.post(1, Operation::Read(b.remote(0)), 8).unwrap();
    settle(&mut a, &mut b);
    assert_eq!(a.outcomes(), [(1, LocalProtection)]);
    assert_eq!(a.device.take_violations(), [Violation::BadLocalBuffer(a.qp)]);
}

#[test]
fn deregistering_gives_back_registered_bytes() {
    let limited = Profile { max_registered_bytes: BUFFER_BYTES.into(), ..IB };
    let (mut a, _) = unconnected(limited);
    let region = Region::new(a.address, 8, Access::ALL);
    assert_eq!(a.device.register(region), Err(Error::Exhausted));
    a.device.deregister(a.key).unwrap();
    assert_ne!(a.device.register(region).unwrap(), a.key);
}
