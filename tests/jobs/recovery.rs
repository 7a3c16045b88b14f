//! Jobs outlive a broken connection, link or device, with every byte and every total checked.

use std::thread::sleep;
use std::time::{Duration, Instant};

use bed::{Command, Driver, Host, Job, Summary};

use crate::network::{Held, Network, assert_stopped_saying, recovered};
use crate::one_sided::ATOMICS;
use crate::outages::within;
use crate::stage::{Cases, On, assert_unused, assert_used, every_series, on_beds, take_turn};

/// Messages, puts, gets and atomics.
const WORK: &str = "largest=100000 update_until_released";
/// Either driver then gives up on a connection after about 2 s of silence.
const IMPATIENT: &str = "ib_timeout=16 probe_interval=0.5 connect_timeout=2";

/// Has the adapter break a connection at one request in this many, in each rank.
pub fn breaking(job: Job, requests: u32) -> Job {
    job.env("SOFTWARE_ADAPTER_BREAK_EVERY", requests.to_string())
}

on_beds!(breaks_at_any_request_cost_no_message_and_no_update: two_node_adapter; full adapter unordered_adapter);
fn breaks_at_any_request_cost_no_message_and_no_update(on: On) {
    let line = format!(
        "threads count=300 largest=140000 alltoall sizes non_contiguous unexpected ping_pong stream \
         bursts count=60 largest=40000 created_window strided_window_access {ATOMICS}"
    );
    for (mpi, requests) in every_series().into_iter().zip([97, 149, 211]) {
        let cases = Cases::under(mpi, &line).ranks(3).with(|job| breaking(job, requests).summary());
        let (summary, notes) = recovered(&cases, on.run(&cases.job));
        assert!(summary.total("reconnects") > 10 && (1..=6).contains(&notes.len()), "{notes:?}");
        assert_used(&summary, "replayed_frames puts gets");
    }
}

#[test]
fn a_break_under_a_devices_atomic_is_an_error_by_name_and_never_a_wrong_total() {
    let cases = Cases::new("count=3000 fetch_and_add").set("software_atomics=0");
    let output = On::TwoNodeAdapter.run(&breaking(cases.job, 1001));
    assert_stopped_saying(&output, &["may or may not have done", "btl_verbs_software_atomics=1"]);
}

#[test]
#[ignore = "slow"]
fn sixty_four_ranks_go_all_to_all_on_eight_connections_each() {
    let cases =
        Cases::new("counters count=1 largest=20000 alltoall").ranks(64).set("max_connections=8");
    // This one sends to every peer directly.
    let cases =
        cases.mca("coll_tuned_use_dynamic_rules", 1).mca("coll_tuned_alltoall_algorithm", 1);
    let report = within(120, cases).mca("mpi_yield_when_idle", 1).pass(On::Adapter);
    for rank in 0..64 {
        let [open, made] =
            ["open_queue_pairs", "connections"].map(|it| report.history(rank, it)[0].1);
        assert!(open <= 8 && made >= 63, "rank {rank}: {open} open, {made} made");
    }
}

/// Runs the work while `disturb` does its worst, and returns the summary and the plug-in's notes.
fn outlive(
    network: &Network,
    settings: &str,
    disturb: impl FnOnce(&Held),
) -> (Summary, Vec<String>) {
    // Twenty flaps take about 90 s.
    let cases = within(180, Cases::new(WORK).set(settings));
    let _turn = take_turn();
    let job = Held::start(&cases, network.bed);
    disturb(&job);
    job.release();
    let (summary, notes) = recovered(&cases, job.output());
    assert_used(&summary, "puts gets atomics_served");
    (summary, notes)
}

/// Waits until the job has done some more rounds of its work.
fn await_rounds(job: &Held) {
    let rounds = || job.running.stdout().matches("working").count();
    let target = rounds() + 2;
    while rounds() < target {
        assert!(!job.running.is_finished(), "{}", job.running.stderr());
        sleep(Duration::from_millis(50));
    }
}

fn total_loss_past_the_retry_limit(driver: Driver, method: &str) {
    let network = Network::new(driver, 1);
    let (summary, notes) = outlive(&network, &format!("{IMPATIENT} {method}"), |job| {
        network.impair("loss 100%");
        sleep(Duration::from_secs(6));
        assert!(network.mend() > 0);
        await_rounds(job);
    });
    assert_used(&summary, "reconnects");
    assert!((1..=2).contains(&notes.len()), "{notes:?}");
    assert!(
        notes.iter().all(|it| it.contains("0:1 (198.18.0.") && it.ends_with("s on the same port.")),
        "{notes:?}"
    );
}

fn the_link_is_down_for_half_a_minute(driver: Driver, method: &str) {
    let network = Network::new(driver, 1);
    let (summary, _) = outlive(&network, method, |job| {
        network.on(Host::Second, "ip link set net0 down");
        sleep(Duration::from_secs(30));
        network.on(Host::Second, "ip link set net0 up");
        await_rounds(job);
    });
    // TCP outlasts it.
    assert!(summary.total("reconnects") > 0 || driver == Driver::Siw);
}

fn one_of_two_links_goes_down_and_comes_back(driver: Driver, method: &str) {
    let network = Network::new(driver, 2);
    let (summary, notes) = outlive(&network, method, |job| {
        network.on(Host::Second, "ip link set net0 down");
        await_rounds(job);
        network.on(Host::Second, "ip link set net0 up");
        while !job.running.stderr().contains("is in use again") {
            await_rounds(job);
        }
        // Only the first link is then left.
        network.on(Host::Second, "ip link set net1 down");
        await_rounds(job);
    });
    assert_used(&summary, "failovers failbacks");
    assert!(
        notes.iter().any(|it| it.contains("0:1 (198.18.0.2") && it.contains("s on port ")),
        "{notes:?}"
    );
}

fn one_of_two_links_falls_silent(driver: Driver, method: &str) {
    let network = Network::new(driver, 2);
    let (summary, _) = outlive(&network, &format!("{IMPATIENT} {method}"), |job| {
        network.impair("loss 100%");
        await_rounds(job);
    });
    assert_used(&summary, "failovers");
    assert_unused(&summary, "failbacks");
}

fn a_device_is_deleted(driver: Driver, method: &str) {
    let network = Network::new(driver, 2);
    let (summary, _) = outlive(&network, method, |job| {
        // The kernel holds this up until the rank has let go of the device.
        let deletion = Command::shell(&format!("rdma link delete {}0", driver.name()));
        let deletion = deletion.on(Host::Second).time_limit(Duration::from_secs(30));
        network.bed.start(&deletion).unwrap().wait().unwrap().checked().unwrap();
        await_rounds(job);
    });
    assert_used(&summary, "failovers");
}

fn twenty_flaps_leave_nothing_behind(driver: Driver, method: &str) {
    let network = Network::new(driver, 1);
    let settings = format!("ib_timeout=15 probe_interval=0.2 connect_timeout=1 {method}");
    let queue_pairs =
        || network.on(Host::First, "rdma resource show qp").matches("type RC").count();
    let (summary, notes) = outlive(&network, &settings, |job| {
        for _ in 0..20 {
            network.impair("loss 100%");
            sleep(Duration::from_secs(2));
            network.mend();
            await_rounds(job);
        }
        // siw raises no last WQE event, so there a stopped queue pair is destroyed a second later.
        let deadline = Instant::now() + Duration::from_secs(10);
        while let count @ 5.. = queue_pairs() {
            assert!(Instant::now() < deadline, "{count} queue pairs remain");
            sleep(Duration::from_millis(200));
        }
    });
    assert!(summary.total("reconnects") >= 20 && notes.len() <= 10, "{notes:?}");
    assert!(
        summary.ranks.iter().all(|rank| rank.counter("peak_pinned_bytes") < 6 << 20),
        "{summary:?}"
    );
}

fn a_rank_is_killed_during_an_outage(driver: Driver, method: &str) {
    let settings = format!("{IMPATIENT} recovery_timeout=10 {method}");
    let (network, cases) = (Network::new(driver, 1), within(90, Cases::new(WORK).set(&settings)));
    let _turn = take_turn();
    let job = Held::start(&cases, network.bed);
    network.impair("loss 100%");
    sleep(Duration::from_secs(4));
    // The launcher would otherwise bring the news first.
    network.on(Host::Second, "tc qdisc add dev control root netem loss 100%");
    let rank = r#"grep -l "^PPid:.$(busybox pidof orted)$" /proc/[0-9]*/status | cut -d/ -f3"#;
    network.on(Host::Second, &format!("kill -9 $({rank})"));
    network.mend();
    while !job.running.stderr().contains("btl_verbs: error:") {
        assert!(!job.running.is_finished(), "{}", job.running.stderr());
        sleep(Duration::from_millis(100));
    }
    network.on(Host::Second, "tc qdisc delete dev control root");
    assert_stopped_saying(&job.output(), &["lost rank 1 on guest-b", "Reconnecting failed after"]);
}

/// Makes a module for each check, with a test for each driver and way of connecting.
macro_rules! in_guests {
    ($($check:ident: $($(#[$ignore:meta])? $bed:ident)+;)+) => {
        $(mod $check {
            $(#[test]
            $(#[$ignore])?
            fn $bed() {
                let (driver, method) = in_guests!(@$bed);
                super::$check(driver, method);
            })+
        })+
    };
    (@soft_roce) => { (bed::Driver::Rxe, "") };
    (@udcm) => { (bed::Driver::Rxe, "cpc_include=udcm") };
    (@soft_iwarp) => { (bed::Driver::Siw, "") };
}

in_guests! {
    total_loss_past_the_retry_limit: #[ignore = "slow"] soft_roce soft_iwarp #[ignore = "slow"] udcm;
    the_link_is_down_for_half_a_minute: #[ignore = "slow"] soft_roce #[ignore = "slow"] soft_iwarp #[ignore = "slow"] udcm;
    one_of_two_links_goes_down_and_comes_back: #[ignore = "slow"] soft_roce #[ignore = "slow"] soft_iwarp #[ignore = "slow"] udcm;
    one_of_two_links_falls_silent: #[ignore = "slow"] soft_roce #[ignore = "slow"] soft_iwarp;
    a_device_is_deleted: soft_roce #[ignore = "slow"] soft_iwarp #[ignore = "slow"] udcm;
    twenty_flaps_leave_nothing_behind: #[ignore = "slow"] soft_roce #[ignore = "slow"] soft_iwarp;
    a_rank_is_killed_during_an_outage: #[ignore = "slow"] soft_roce #[ignore = "slow"] soft_iwarp;
}
