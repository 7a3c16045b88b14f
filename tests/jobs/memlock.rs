//! An ordinary user's job fits itself to the locked-memory limit, or says what it needs.

use crate::diagnosis::wrapped;
use crate::network::{assert_stopped_saying, complaints};
use crate::outages::within;
use crate::stage::{Cases, MIB, On, assert_used, on_beds};

fn limited(limit_bytes: u64, line: &str) -> Cases {
    within(60, Cases::new(line).with(|job| job.as_user(limit_bytes)))
}

#[test]
#[ignore = "slow in guests"]
fn small_messages_cost_the_same_at_8_mib_as_with_no_limit() {
    let line = "counters count=32 ping_pong count=64 ping_pong";
    for eager_rdma in ["use_eager_rdma=0", "use_eager_rdma=1"] {
        let [free, bound] = [Cases::new(line), limited(8 * MIB, line)].map(|cases| {
            let report = cases.set(eager_rdma).set("probe_interval=0").pass(On::SoftRoce);
            "messages_sent sends ring_writes inline_requests header_bytes work_requests \
             send_completions flushes queued_messages ring_fallbacks credit_stalls"
                .split_whitespace()
                .map(|counter| (counter, report.during("ping_pong", 0, counter)))
                .collect::<Vec<_>>()
        });
        assert!(free[0].1 >= 64, "{free:?}");
        assert_eq!(bound, free, "with {eager_rdma}");
    }
}

on_beds!(messages_of_any_size_arrive_at_1_mib: soft_roce; full soft_iwarp two_guests);
fn messages_of_any_size_arrive_at_1_mib(on: On) {
    let line = "count=100 largest=2000000 one_large_message largest=300000 sizes \
        largest=70000 alltoall unexpected stream bursts";
    let summary = limited(MIB, line).summary(on);
    assert_used(&summary, "gets registration_failures");
    assert!(summary.ranks.iter().all(|rank| rank.counter("peak_pinned_bytes") < MIB));
}

on_beds!(a_window_takes_large_puts_at_1_mib: soft_roce; full soft_iwarp two_guests);
fn a_window_takes_large_puts_at_1_mib(on: On) {
    let line = "count=5 largest=300000 created_window fetch_and_add";
    assert_used(&limited(MIB, line).summary(on), "puts gets");
}

#[test]
fn a_window_beyond_the_limit_is_refused_with_the_limit_and_the_remedy() {
    let output = On::SoftRoce.run(&limited(MIB, "largest=2000000 created_window").job);
    assert_stopped_saying(&output, &["for a window", "1048576 bytes", "ulimit -l"]);
}

#[test]
#[ignore = "slow"]
fn a_limit_of_64_kib_is_one_message_with_the_limit_the_need_and_the_remedy() {
    let cases = limited(64 << 10, "ping_pong").with(|job| job.mca("btl", "self,vader,verbs"));
    let output = cases.verify(On::SoftRoce.run(&cases.job));
    let [message] = complaints(&output)[..] else { panic!("not one message: {output}") };
    assert!(message.contains("the limit is 65536") && message.contains("ulimit -l"), "{output}");
    let (before_need, _) = message.split_once(" bytes of locked memory are needed").unwrap();
    let need_bytes = before_need.rsplit(' ').next().unwrap().parse().unwrap();
    println!("{message}");

    let summary =
        limited(need_bytes, "largest=300000 sizes ping_pong stream").summary(On::SoftRoce);
    assert_used(&summary, "messages_sent");
}

/// The adapter enforces the limit as a kernel would, and is quick enough to sweep sizes.
fn limited_on_the_adapter(limit_bytes: u64, line: &str) -> Cases {
    // In a user namespace, the limit binds root too.
    let memlock = format!("--memlock={limit_bytes}");
    let cases = wrapped(&["unshare", "--map-current-user", "prlimit", &memlock], line);
    let limit = limit_bytes.to_string();
    within(30, cases.with(|job| job.env("SOFTWARE_ADAPTER_MAX_REGISTERED_BYTES", limit)))
}

#[test]
fn a_message_whose_receive_buffer_only_partly_fits_arrives() {
    let sizes = (1..=24).map(|step| format!("largest={} reused_buffers alltoall ", step * 25_000));
    let line = format!("count=3 {}", sizes.collect::<String>());
    for ranks in [2, 4] {
        let summary = limited_on_the_adapter(MIB, &line).ranks(ranks).summary(On::Adapter);
        assert_used(&summary, "gets registration_failures");
    }
}

#[test]
#[ignore = "slow"]
fn a_window_that_nearly_fills_the_limit_works_or_stops_with_the_remedy() {
    let mut outcomes = Vec::new();
    for kib in [400, 600, 750, 800, 1000] {
        let cases = limited_on_the_adapter(
            MIB,
            &format!("largest={} count=5 created_window fetch_and_add", kib << 10),
        );
        let output = On::Adapter.run(&cases.job);
        outcomes.push(output.success());
        if output.success() {
            cases.verify(output);
        } else {
            assert_stopped_saying(&output, &["ulimit -l"]);
        }
    }
    assert!(outcomes[0] && outcomes.contains(&false), "{outcomes:?}");
}

#[test]
fn puts_and_gets_may_exceed_what_is_left_for_transfers() {
    let cases = limited_on_the_adapter(8 * MIB, "largest=4500000 created_window");
    assert_used(&cases.summary(On::Adapter), "puts gets registration_failures");
}

#[test]
fn a_truncated_message_that_is_got_in_pieces_stays_within_its_buffer() {
    let sizes = (1..=12).map(|step| format!("largest={} large_truncation ", step * 50_000));
    let summary = limited_on_the_adapter(MIB, &sizes.collect::<String>()).summary(On::Adapter);
    assert_used(&summary, "gets registration_failures");
}
