//! Brief faults are survived in silence, and a lasting one is one clear error in bounded time.

use std::thread::sleep;
use std::time::Duration;

use bed::{Command, Guests, Host};

use crate::network::{Held, Network, assert_stopped_saying, boot, complaints};
use crate::stage::{Cases, DEBIAN_13_MPI, On, assert_used, take_turn};

pub const EXCHANGE: &str = "largest=100000 exchange_until_released";
const BOTH_METHODS: [&str; 2] = ["cpc_include=rdmacm", "cpc_include=udcm"];

/// Gives up after about 2 s without an answer, and as long again without a new connection.
const IMPATIENT: &str = "ib_timeout=16 probe_interval=0.5 recovery_timeout=2";

const BOTH_ENDS: [&str; 4] =
    ["rank 0 on guest-a", "rank 1 on guest-b", "rxe0:1 (198.18.0.1,", "rxe0:1 (198.18.0.2,"];
const LOST: [&str; 3] =
    ["stopped answering", "The pair had worked before.", "Check that the peer is still running"];

fn lost_between_guests() -> Vec<&'static str> {
    [&BOTH_ENDS[..], &LOST].concat()
}

/// Fails a job that takes longer, so that every wait for an error is bounded.
pub fn within(seconds: u64, cases: Cases) -> Cases {
    cases.with(|job| job.time_limit(Duration::from_secs(seconds)))
}

fn survive_loss(settings: &str) {
    let line = "count=60 largest=70000 alltoall sizes ping_pong stream count=5 fetch_and_add";
    let network = Network::roce();
    network.impair("loss 2%");
    assert_used(&network.summary(&Cases::new(line).set(settings)), "gets atomics_served");
    assert!(network.mend() > 0);
}

#[test]
fn two_percent_loss_corrupts_nothing() {
    survive_loss("ib_timeout=15 use_eager_rdma=1");
}

#[test]
#[ignore = "each lost packet costs a second"]
fn two_percent_loss_corrupts_nothing_by_default() {
    survive_loss("");
}

#[test]
#[ignore = "repeats the run for the other way of connecting"]
fn two_percent_loss_corrupts_nothing_with_udcm() {
    survive_loss("ib_timeout=15 cpc_include=udcm");
}

#[test]
#[ignore = "slow in guests"]
fn ports_with_different_mtus_use_the_smaller() {
    let network = Network::roce();
    network.on(Host::Second, "ip link set net0 mtu 1500");
    network.drop_large_frames();
    for method in BOTH_METHODS {
        let summary = network.summary(&Cases::new("largest=70000 sizes").set(method));
        assert_eq!([0, 1].map(|rank| summary.rank(rank).ports[0].mtu_bytes), [4096, 1024]);
        assert_used(&summary, "gets");
    }
}

#[test]
#[ignore = "slow"]
fn a_path_that_drops_large_frames_is_suspected_and_the_remedy_works() {
    let cases = within(40, Cases::new("count=5 ping_pong largest=70000 sizes"));
    let network = Network::roce();
    network.drop_large_frames();
    let output = network.run(&cases.clone().set(IMPATIENT));
    assert!(output.stdout.contains("passed ping_pong"), "{output}");
    let suspect = ["MTU 4096", "a switch has a smaller MTU", "btl_verbs_mtu"];
    assert_stopped_saying(&output, &[&BOTH_ENDS[..], &suspect].concat());
    network.summary(&cases.set("mtu=1024"));
}

pub fn survive_three_seconds_without_packets(network: &Network) {
    let cases = Cases::new(EXCHANGE);
    let _turn = take_turn();
    let job = Held::start(&cases, network.bed);
    network.impair("loss 100%");
    sleep(Duration::from_secs(3));
    assert!(network.mend() > 0);
    assert_used(&job.finish(), "gets");
}

#[test]
#[ignore = "slow"]
fn three_seconds_without_packets_are_survived() {
    survive_three_seconds_without_packets(&Network::roce());
}

#[test]
#[ignore = "slow"]
fn a_lasting_outage_is_one_error_that_names_both_ends() {
    let (cases, network) = (within(60, Cases::new(EXCHANGE).set(IMPATIENT)), Network::roce());
    let _turn = take_turn();
    let job = Held::start(&cases, network.bed);
    network.impair("loss 100%");
    assert_stopped_saying(&job.output(), &lost_between_guests());
}

fn never_connect(limit_seconds: u64, settings: &str) {
    let network = Network::roce();
    network.impair("loss 100%");
    for method in BOTH_METHODS {
        let cases = within(limit_seconds, Cases::new("ping_pong").set(method).set(settings));
        let never = ["cannot connect", "The pair has never worked.", "btl-verbs check"];
        assert_stopped_saying(&network.run(&cases), &[&BOTH_ENDS[..], &never].concat());
    }
}

#[test]
#[ignore = "slow in guests"]
fn a_path_that_never_worked_is_said_to_be_so() {
    never_connect(40, "connect_timeout=1");
    // By then rdma_cm has failed, and the request goes by datagram.
    never_connect(40, "connect_timeout=10");
}

#[test]
#[ignore = "waits out the default connect_timeout"]
fn a_path_that_never_worked_is_given_up_by_default() {
    never_connect(100, "");
}

#[test]
#[ignore = "slow in guests"]
fn a_killed_host_is_noticed_by_a_sender_and_by_a_rank_that_only_receives() {
    let cases = [EXCHANGE, "receive_until_released"]
        .map(|line| {
            within(90, Cases::new(line).set("ib_timeout=17 probe_interval=0.5 recovery_timeout=2"))
        })
        .map(|cases| cases.with(|job| job.mca("mpi_yield_when_idle", 1)));
    let bed = boot(&Guests::two());
    let _turn = take_turn();
    let jobs = cases.map(|cases| Held::start(&cases, &bed));
    // `mpirun` waits for the dead host's daemon until TCP gives up, by default after 15 minutes.
    bed.shell(Host::First, "echo 3 >/proc/sys/net/ipv4/tcp_retries2").unwrap();
    bed.kill(Host::Second).unwrap();
    for job in jobs {
        let output = job.output();
        assert_stopped_saying(&output, &lost_between_guests());
        assert_eq!(complaints(&output).len(), 1, "{output}");
    }
}

#[test]
#[ignore = "waits out the default probe_interval"]
fn a_rank_that_only_receives_notices_an_outage_by_default() {
    let (cases, network) = (within(130, Cases::new("receive_until_released")), Network::roce());
    let _turn = take_turn();
    let job = Held::start(&cases, network.bed);
    network.impair("loss 100%");
    assert_stopped_saying(&job.output(), &lost_between_guests());
}

/// Rank 1 stays outside MPI for twice as long as `settings` let a dead peer go unnoticed.
pub fn outwait_a_computing_peer(network: &Network, settings: &str) {
    let cases = Cases::new("receive_until_released").set(settings);
    let _turn = take_turn();
    let job = Held::start(&cases, network.bed);
    sleep(Duration::from_secs(6));
    assert!(job.finish().rank(0).counter("probes") >= 3);
}

#[test]
#[ignore = "slow"]
fn a_computing_peer_is_not_taken_for_dead() {
    outwait_a_computing_peer(&Network::roce(), "ib_timeout=16 probe_interval=0.2");
}

#[test]
#[ignore = "slow in guests"]
fn deleting_the_network_device_ends_the_job_and_frees_the_device() {
    let cases = within(60, Cases::new(EXCHANGE));
    let bed = boot(&Guests::one());
    let _turn = take_turn();
    let job = Held::start(&cases, &bed);
    // The kernel holds this up until the ranks have let go of the device.
    let deletion = bed.start(&Command::shell("ip link delete net0")).unwrap();
    let words = ["rank 0 on guest-a", "rank 1 on guest-a", "rxe0:1", "had worked before"];
    assert_stopped_saying(&job.output(), &words);
    deletion.wait().unwrap().checked().unwrap();
}

fn fault_tolerant() -> Cases {
    let cases = Cases::under(&DEBIAN_13_MPI, "count=10 largest=100000 survive_the_last_rank");
    cases.set("recovery_timeout=5").ranks(3).with(|job| job.mpirun_args(["--with-ft", "ulfm"]))
}

#[test]
#[ignore = "slow in guests"]
fn fault_tolerant_survivors_go_on_when_only_the_transport_sees_the_death() {
    let (cases, network) = (fault_tolerant(), Network::roce());
    let _turn = take_turn();
    let job = Held::start(&cases, network.bed);
    // The victim's daemon would otherwise bring the news first.
    network.on(Host::Second, "tc qdisc add dev control root netem loss 100%");
    job.release();
    job.running.wait_for("survived").unwrap();
    network.on(Host::Second, "tc qdisc delete dev control root");
    // Across hosts, 5.0.7's MPI_Finalize never returns after a death, over TCP either.
    let stderr = job.running.stderr();
    let errors: Vec<_> = stderr.lines().filter(|line| line.starts_with("btl_verbs:")).collect();
    assert!((1..=2).contains(&errors.len()), "{stderr}");
    assert!(errors.iter().all(|line| line.contains("lost rank 2 on guest-b")), "{stderr}");
}

#[test]
#[ignore = "slow"]
fn fault_tolerant_survivors_go_on_when_the_launcher_sees_the_death_too() {
    // The launcher's fence in MPI_Finalize sometimes waits for the dead rank.
    let cases = fault_tolerant().mca("async_mpi_finalize", 1);
    let _turn = take_turn();
    let job = Held::start(&cases, On::Adapter.bed());
    job.release();
    let output = job.output();
    assert!(output.stdout.contains("survived\npassed ") && !output.timed_out, "{output}");
    // The device may give up on the victim before finalize, or during it.
    let reports = ["lost rank 2", "messages to rank 2 may not have arrived"];
    let is_of_the_victim = |line: &str| reports.iter().any(|report| line.contains(report));
    assert!(complaints(&output).iter().all(|line| is_of_the_victim(line)), "{output}");
}
