//! iWARP between two hosts, where TCP carries the packets and does no timing out of its own.

use bed::{Driver, Guests, Host};

use crate::network::{Held, Network, assert_stopped_saying, boot};
use crate::one_sided::ATOMICS;
use crate::outages::{
    EXCHANGE, outwait_a_computing_peer, survive_three_seconds_without_packets, within,
};
use crate::stage::{Cases, assert_unused, assert_used, take_turn};

const IMPATIENT: &str = "probe_interval=0.5 connect_timeout=2 recovery_timeout=2";

#[test]
fn messages_windows_and_atomics_cross_between_hosts() {
    // Open MPI 4.1.4 deadlocks on a dynamic window that spans hosts, over any transport.
    let windows = "created_window allocated_window strided_window_access";
    let line = format!(
        "count=100 largest=140000 alltoall sizes non_contiguous unexpected ping_pong stream bursts \
         count=5 largest=40000 {windows} {ATOMICS}"
    );
    let summary = Network::iwarp().summary(&Cases::new(&line));
    assert_eq!(summary.total("messages_sent"), summary.total("messages_received"));
    assert_used(&summary, "puts gets software_atomics atomics_served");
    assert_unused(&summary, "device_atomics");
}

#[test]
#[ignore = "slow"]
fn the_accepting_side_may_have_data_first() {
    let network = Network::iwarp();
    // Both ranks send long before either request arrives, and only one request is accepted.
    network.impair("delay 300ms");
    for rank in network.summary(&Cases::new("largest=1 sizes")).ranks {
        assert_eq!(rank.counter("connections"), 1, "{rank:?}");
        assert!(rank.counter("queued_messages") > 0, "{rank:?}");
    }
}

fn lose_the_peer(limit_seconds: u64, line: &str, settings: &str) {
    let cases = within(limit_seconds, Cases::new(line).set(settings));
    let network = Network::iwarp();
    let _turn = take_turn();
    let job = Held::start(&cases, network.bed);
    network.impair("loss 100%");
    let words = [
        "rank 0 on guest-a",
        "rank 1 on guest-b",
        "siw0:1 (198.18.0.1,",
        "siw0:1 (198.18.0.2,",
        "stopped answering",
        "The pair had worked before.",
    ];
    assert_stopped_saying(&job.output(), &words);
}

#[test]
#[ignore = "slow in guests"]
fn a_lost_peer_is_noticed_by_a_sender() {
    lose_the_peer(45, EXCHANGE, IMPATIENT);
}

#[test]
#[ignore = "slow"]
fn a_lost_peer_is_noticed_by_a_rank_that_only_receives() {
    lose_the_peer(45, "receive_until_released", IMPATIENT);
}

#[test]
#[ignore = "waits out the default connect_timeout"]
fn a_lost_peer_is_noticed_by_default() {
    lose_the_peer(180, EXCHANGE, "");
}

#[test]
#[ignore = "the same wait is in the quick tests for RoCE"]
fn three_seconds_without_packets_are_survived() {
    survive_three_seconds_without_packets(&Network::iwarp());
}

#[test]
#[ignore = "slow"]
fn a_computing_peer_is_not_taken_for_dead() {
    outwait_a_computing_peer(&Network::iwarp(), IMPATIENT);
}

#[test]
#[ignore = "slow in guests"]
fn a_path_that_never_worked_is_said_to_be_so() {
    let network = Network::iwarp();
    // With the neighbours known, the request gets as far as TCP's own connect.
    network.summary(&Cases::new("count=1 ping_pong"));
    network.impair("loss 100%");
    let output = network.run(&within(45, Cases::new("ping_pong").set(IMPATIENT)));
    assert_stopped_saying(&output, &["guest-a", "guest-b", "has never worked", "btl-verbs check"]);
}

#[test]
#[ignore = "slow in guests"]
fn a_second_port_that_dies_under_a_transfer_is_an_error_if_recovery_is_off() {
    let cases = within(45, Cases::new(EXCHANGE).set(IMPATIENT).set("recovery_timeout=0"));
    let network = Network::new(Driver::Siw, 2);
    let _turn = take_turn();
    let job = Held::start(&cases, network.bed);
    network.on_both("tc qdisc add dev net1 root netem loss 100%");
    let output = job.output();
    network.on_both("tc qdisc delete dev net1 root");
    assert_stopped_saying(&output, &["siw1:1 (198.18.1.1,", "stopped answering probes"]);
}

#[test]
#[ignore = "boots a guest of its own"]
fn a_rank_listens_though_tcp_has_half_of_the_port_numbers() {
    let bed = boot(&Guests { driver: Driver::Siw, cpus: 1, ..Guests::one() });
    let hold = "import os, signal, socket
held = [socket.create_server(('', port)) for port in range(40000, 40400, 2)]
if os.fork() == 0:
    os.setsid()
    signal.pause()";
    let range = "echo 40000 40399 >/proc/sys/net/ipv4/ip_local_port_range";
    let hold = format!("python3 -S -c {} </dev/null >/dev/null 2>&1", shell_words::quote(hold));
    bed.shell(Host::First, &format!("{range}\n{hold}")).unwrap();
    let cases = Cases::new("count=2 largest=1000 alltoall").ranks(6).set("require=1");
    let cases = cases.mca("mpi_yield_when_idle", 1);
    let _turn = take_turn();
    cases.verify(cases.job.run(&bed).unwrap());
}
