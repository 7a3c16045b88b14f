//! Unmodified verbs programs and other transports run on the adapter, which keeps it honest.

use std::net::TcpListener;
use std::path::PathBuf;

use bed::{Adapter, Bed, Command, Job, OpenMpi, Output, Result, workspace};

fn source(name: &str) -> PathBuf {
    workspace().join("tools/software-adapter/tests/programs").join(name)
}

fn run(command: Command) -> Result<Output> {
    Bed::adapter(Adapter::default())?.run(&command)
}

fn case(name: &str, amount: u32) -> Result<Command> {
    let flags = ["-libverbs"];
    let program = OpenMpi::host()?.compile_with(&[source("cases.c")], &flags)?;
    Ok(Command::new(program).args([name, &amount.to_string()]))
}

/// What a command prints, given that it succeeds and the adapter has no complaint.
fn quiet_stdout(command: Command) -> Result<String> {
    let output = run(command)?.checked()?;
    assert_eq!(output.stderr, "");
    Ok(output.stdout)
}

/// The sum over processes of one of the adapter's statistics.
fn total(output: &Output, name: &str) -> u64 {
    let fields = output.stderr.split_whitespace().filter_map(|field| field.split_once('='));
    fields.filter(|field| field.0 == name).map(|field| field.1.parse::<u64>().unwrap()).sum()
}

#[test]
fn ibv_devinfo_describes_each_port() -> Result<()> {
    let report =
        quiet_stdout(Command::new("ibv_devinfo").arg("-v").env("SOFTWARE_ADAPTER_PORTS", "2"))?;
    assert_eq!(report.matches("PORT_ACTIVE").count(), 2, "{report}");
    assert!(report.contains("ATOMIC_HCA"), "{report}");
    let report =
        quiet_stdout(Command::new("ibv_devinfo").arg("-v").env("SOFTWARE_ADAPTER_ATOMICS", "0"))?;
    assert!(report.contains("ATOMIC_NONE"), "{report}");
    Ok(())
}

#[test]
fn a_bad_setting_is_named() -> Result<()> {
    for (name, value) in
        [("IN_ORDER", "maybe"), ("PORTS", "3"), ("DIR", ""), ("DIR", "/dev/null/x")]
    {
        let name = format!("SOFTWARE_ADAPTER_{name}");
        let output = run(Command::new("ibv_devinfo").env(&name, value))?;
        assert!(!output.success() && output.stderr.contains(&name), "{output}");
    }
    Ok(())
}

#[test]
fn memlock_is_unlimited_unless_registration_is_limited() -> Result<()> {
    let ulimit = || Command::shell("ulimit -l 64; ulimit -l");
    assert_eq!(run(ulimit())?.stdout.trim(), "unlimited");
    let limited = ulimit().env("SOFTWARE_ADAPTER_MAX_REGISTERED_BYTES", "65536");
    assert_eq!(run(limited)?.stdout.trim(), "64");
    Ok(())
}

#[test]
fn the_pingpong_examples_run_by_polling_and_by_events() -> Result<()> {
    // The client tries again until the server listens.
    let script = r#"
        "$@" &
        until "$@" 127.0.0.1; do kill -0 $!; sleep 0.1; done
        wait $!"#;
    for example in ["ibv_rc_pingpong", "ibv_ud_pingpong", "ibv_srq_pingpong"] {
        for events in [None, Some("--events")] {
            let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
            let command = Command::shell(script).args(["sh", example, "-n", "100", "-p", &port]);
            let output = run(command.args(events))?.checked()?;
            assert_eq!(output.stdout.matches("100 iters").count(), 2, "{output}");
            assert!(!output.stderr.contains("software-adapter"), "{output}");
        }
    }
    Ok(())
}

#[test]
fn statistics_count_each_request_and_completion() -> Result<()> {
    let output = run(case("send", 64)?.env("SOFTWARE_ADAPTER_STATS", "1"))?.checked()?;
    let counts =
        ["work_requests", "inline_requests", "bytes", "send_completions", "receive_completions"];
    let [requests, inline, bytes, completions, receives] = counts.map(|name| total(&output, name));
    assert_eq!([requests, inline, bytes, receives], [128, 128, 1024, 128], "{output}");
    // The last request's completion races with the end of its queue pair.
    assert!((3..=4).contains(&completions), "{output}");
    Ok(())
}

#[test]
fn a_polling_reader_sees_torn_writes_only_where_they_are_scrambled() -> Result<()> {
    assert_eq!(quiet_stdout(case("order", 100)?)?, "promised=1 torn=0\n");
    let unpromised = quiet_stdout(case("order", 100)?.env("SOFTWARE_ADAPTER_PROMISES_ORDER", "0"))?;
    assert_eq!(unpromised.trim(), "promised=0 torn=0");
    let unordered = quiet_stdout(case("order", 100)?.env("SOFTWARE_ADAPTER_IN_ORDER", "0"))?;
    assert!(unordered.starts_with("promised=0") && !unordered.contains("torn=0"), "{unordered}");
    Ok(())
}

#[test]
fn a_sleeping_process_serves_rdma_on_its_second_port_and_is_woken_by_a_send() -> Result<()> {
    let command = case("asleep", 16 << 20)?.env("SOFTWARE_ADAPTER_PORTS", "2");
    assert_eq!(quiet_stdout(command)?, "word=1\n");
    Ok(())
}

#[test]
fn peers_come_and_go_and_leave_no_inbox_behind() -> Result<()> {
    let bed = Bed::adapter(Adapter::default())?;
    for (name, peers) in [("churn", 120), ("kill", 10)] {
        let fabric = bed.fresh_directory()?;
        let output =
            bed.run(&case(name, peers)?.env("SOFTWARE_ADAPTER_DIR", &fabric))?.checked()?;
        assert_eq!(output.stdout, format!("peers={peers}\n"));
        for entry in fabric.read_dir()? {
            assert!(!entry?.file_name().to_string_lossy().starts_with("node-"));
        }
    }
    Ok(())
}

#[test]
fn never_signaling_overflows_the_send_queue_and_is_reported() -> Result<()> {
    let output = run(case("overflow", 0)?)?.checked()?;
    assert_eq!(output.stdout, "accepted=128\n");
    assert!(output.stderr.contains("software-adapter: violation: SendQueueOverflow"), "{output}");
    Ok(())
}

fn exchange_over(transport: impl Fn(Job) -> Job) -> Result<()> {
    const RANKS: usize = 3;
    const LARGEST_MESSAGE_BYTES: usize = 1 << 20;
    let mpi = OpenMpi::host()?;
    let job = Job::new(&mpi, mpi.compile(&[source("exchange.c")])?).without_plugin().ranks(RANKS);
    let job = transport(job.env("SOFTWARE_ADAPTER_STATS", "1"));
    let output = job.run(&Bed::adapter(Adapter::default())?)?.checked()?;
    assert_eq!(output.stdout, "wrong=0\n");
    assert!(!output.stderr.contains("violation"), "{output}");
    assert!(
        total(&output, "bytes") as usize > RANKS * (RANKS - 1) * LARGEST_MESSAGE_BYTES,
        "{output}"
    );
    Ok(())
}

#[test]
fn openib_carries_an_mpi_job() -> Result<()> {
    exchange_over(|job| job.mca("btl", "self,openib").mca("btl_openib_allow_ib", 1))
}

#[test]
fn ucx_carries_an_mpi_job() -> Result<()> {
    exchange_over(|job| {
        let job = job.mca("pml", "ucx").mca("pml_ucx_tls", "any").mca("pml_ucx_devices", "any");
        job.mca("btl", "self").env("UCX_TLS", "rc_verbs,ud_verbs,self")
    })
}
