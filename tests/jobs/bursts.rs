//! Bursts are coalesced, and nothing is stranded when the sender then leaves MPI.

use crate::stage::{Cases, On, on_beds};

on_beds!(a_burst_of_isends_takes_few_requests: adapter; full soft_roce);
fn a_burst_of_isends_takes_few_requests(on: On) {
    let count = 3200;
    let summary = Cases::new(&format!("count={count} bursts")).summary(on);
    let sender = summary.rank(0);
    assert!(sender.counter("packed_messages") >= count * 3 / 4, "{sender:?}");
    assert!(sender.counter("work_requests") <= count / 5, "{sender:?}");
}

on_beds!(a_burst_arrives_while_its_sender_sleeps: adapter unordered_adapter soft_roce; full soft_iwarp);
fn a_burst_arrives_while_its_sender_sleeps(on: On) {
    // The sender wakes only when the receiver has the whole burst, in order.
    let bursts = [1, 4, 5, 64, 500]
        .map(|count| format!("count={count} send_burst_then_sleep isend_burst_then_sleep"));
    let report = Cases::new(&format!("counters ping_pong {}", bursts.join(" "))).pass(on);
    assert!(report.during("send_burst_then_sleep", 0, "held_messages") > 0);
}

on_beds!(blocking_sends_arrive_when_queues_are_tiny: adapter; full soft_roce);
fn blocking_sends_arrive_when_queues_are_tiny(on: On) {
    for queues in ["S,65536,8,4,2", "P,128,4:P,65536,4"] {
        let cases = Cases::new("count=200 send_burst_then_sleep");
        cases.set(&format!("receive_queues={queues} use_eager_rdma=0")).pass(on);
    }
}
