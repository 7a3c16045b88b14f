//! `btl-verbs doctor`: its verdict on sound and on broken hosts.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use bed::{Command, Host, OpenMpi, Output};
use serde_json::Value;

use crate::selection::with_no_flag;
use crate::stage::{Cases, DEBIAN_13_MPI, HOST_MPI, On, every_series, library, program, take_turn};

/// The release build, which a guest runs many times faster.
/// With the packages that `make` builds, since their features decide what Cargo can reuse.
pub static BTL_VERBS: LazyLock<PathBuf> =
    LazyLock::new(|| bed::build_release(&["btl-verbs", "btl-verbs-command"], "btl-verbs").unwrap());

fn doctor_with(mpi: &OpenMpi, plugin: &Path, arguments: &str) -> Command {
    let path = format!("{}:SYSTEM_DEFAULT", plugin.parent().unwrap().display());
    let command = mpi.command(&*BTL_VERBS);
    // From 5.0 on it runs mpirun, which must stay off the host's network.
    let command = if mpi.is_5_or_later() {
        mpi.prepare_launch(command, On::Adapter.bed()).unwrap()
    } else {
        command
    };
    let command = command.args(["doctor", "--mca", "mca_base_component_path"]);
    command.arg(path).args(arguments.split_whitespace())
}

pub fn doctor(arguments: &str) -> Command {
    doctor_with(&HOST_MPI, &HOST_MPI.plugin().unwrap(), arguments)
}

pub struct Verdict {
    pub output: Output,
    pub json: Value,
}

/// The caller holds the turn.
pub fn examine(on: On, command: Command) -> Verdict {
    let output = on.bed().run(&command.arg("--json")).unwrap();
    let json: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
    assert_eq!(output.status, if json["ready"] == true { 0 } else { 1 }, "{output}");
    assert_eq!(json["mpirun"].is_string(), json["ready"], "{output}");
    Verdict { output, json }
}

impl Verdict {
    #[track_caller]
    pub fn finds(&self, status: &str, topic: &str, words: &[&str]) -> &Self {
        let matches = |finding: &Value| {
            let text = format!("{} {}", finding["text"], finding["remedy"]);
            finding["status"] == status
                && finding["topic"] == topic
                && words.iter().all(|word| text.contains(word))
        };
        let findings = self.json["findings"].as_array().unwrap();
        assert!(findings.iter().any(matches), "no {status} {topic} {words:?}: {}", self.output);
        assert!(status != "problem" || !self.output.success(), "{}", self.output);
        self
    }

    #[track_caller]
    pub fn passes(&self) -> &Self {
        assert!(self.output.success(), "{}", self.output);
        self
    }
}

fn the_printed_line_runs_a_job_over_the_plugin(mpi: &OpenMpi) {
    let program = program(mpi);
    let _turn = take_turn();
    let bed = On::TwoNodeAdapter.bed();
    let doctor = doctor_with(mpi, &mpi.plugin().unwrap(), "--mca btl_verbs_summary 1");
    let report = bed.run(&doctor).unwrap().checked().unwrap().stdout;
    let mut words = shell_words::split(report.lines().last().unwrap()).unwrap();
    assert_eq!(words.pop().unwrap(), "./app");
    let mpirun = mpi.prepare_launch(mpi.command(&words[0]), bed).unwrap();
    let mpirun = mpirun.args(["--host", "127.0.0.2,127.0.0.3", "--bind-to", "none"]);
    // With one rank on each of the bed's nodes, 5.0's coll/han hangs, over TCP too.
    let mpirun = mpirun.args(["--mca", "coll", "^han"]);
    let mpirun = mpirun.args(&words[1..]).arg(program).args(["count=3", "ping_pong"]);
    let output = bed.run(&mpirun).unwrap().checked().unwrap();
    assert!(!output.stderr.contains("component"), "{output}");
    assert!(output.summary().unwrap().total("messages_sent") > 0, "{output}");
}

#[test]
fn the_printed_line_works() {
    the_printed_line_runs_a_job_over_the_plugin(&HOST_MPI);
}

#[test]
fn the_printed_line_works_on_open_mpi_5() {
    the_printed_line_runs_a_job_over_the_plugin(&DEBIAN_13_MPI);
}

#[test]
fn a_host_with_no_device_fails() {
    let _turn = take_turn();
    let bed = On::SoftRoce.bed();
    let command = doctor("");
    bed.shell(Host::First, "rdma link delete rxe0").unwrap();
    let verdict = examine(On::SoftRoce, command);
    bed.shell(Host::First, "rdma link add rxe0 type rxe netdev net0").unwrap();
    verdict.finds("problem", "ports", &["no RDMA device", "driver"]);
}

#[test]
fn a_port_that_is_down_or_has_no_address_gets_its_own_reason_and_remedy() {
    let _turn = take_turn();
    let bed = On::SoftRoce.bed();
    let commands = [doctor(""), doctor("--mca btl_verbs_if_exclude net0")];
    let add = "for name in dead bare; do ip link add $name type dummy; done; ip link set bare up
        for name in dead bare; do rdma link add rxe_$name type rxe netdev $name; done";
    bed.shell(Host::First, add).unwrap();
    let [with_a_good_port, without] = commands.map(|command| examine(On::SoftRoce, command));
    let remove = "for name in dead bare; do rdma link delete rxe_$name; ip link delete $name; done";
    bed.shell(Host::First, remove).unwrap();

    with_a_good_port.passes().finds("ok", "rxe0:1", &["usable", "RoCE on net0", "198.18.0.1"]);
    without.finds("problem", "rxe0:1", &["btl_verbs_if_exclude"]);
    for (verdict, status) in [(with_a_good_port, "unused"), (without, "problem")] {
        verdict.finds(status, "rxe_dead:1", &["link is down", "cable"]);
        verdict.finds(status, "rxe_bare:1", &["no IP address", "Give the port"]);
    }
}

#[test]
fn low_memlock_is_a_warning_until_nothing_fits() {
    let _turn = take_turn();
    let arguments = "--ranks 100 --mca btl_verbs_max_connections 200";
    let under = |bytes| examine(On::SoftRoce, doctor(arguments).as_user(bytes));
    under(1 << 20).passes().finds("warning", "memlock", &["1.0 MiB", "ulimit -l"]).finds(
        "warning",
        "memlock",
        &["talks to every other"],
    );
    under(64 << 10).finds("problem", "memlock", &["limit is 65536", "ulimit -l"]);
}

#[test]
fn a_build_for_another_open_mpi_is_named_with_both_versions() {
    let _turn = take_turn();
    let home = On::Adapter.bed().fresh_directory().unwrap();
    let command = doctor_with(&HOST_MPI, &DEBIAN_13_MPI.plugin().unwrap(), "").env("HOME", home);
    let versions = [DEBIAN_13_MPI.version(), HOST_MPI.version(), "make install"];
    examine(On::Adapter, command).finds("problem", "plug-in", &versions);
}

#[test]
fn a_plugin_that_is_missing_or_cannot_load_fails() {
    let _turn = take_turn();
    let plugin = On::Adapter.bed().fresh_directory().unwrap().join("mca_btl_verbs.so");
    let verdict = || examine(On::Adapter, doctor_with(&HOST_MPI, &plugin, ""));
    verdict().finds("problem", "plug-in", &["no mca_btl_verbs.so", "make install"]);
    fs::write(&plugin, format!("btl-verbs built for Open MPI {}\0", HOST_MPI.version())).unwrap();
    verdict().finds("problem", "plug-in", &["does not load", "file too short"]);
}

#[test]
fn a_host_without_open_mpi_still_has_its_ports_examined() {
    let _turn = take_turn();
    let command = Command::new("env").arg("PATH=/nonexistent").arg(&*BTL_VERBS).arg("doctor");
    let verdict = examine(On::Adapter, command);
    verdict.finds("problem", "Open MPI", &["cannot run ompi_info", "PATH"]);
    assert!(verdict.output.stdout.contains("usable: InfiniBand"), "{}", verdict.output);
}

#[test]
fn settings_come_from_where_a_job_would_take_them() {
    let _turn = take_turn();
    let home = On::Adapter.bed().fresh_directory().unwrap();
    fs::create_dir(home.join(".openmpi")).unwrap();
    let users = "btl_openib_ib_mtu = 3\nbtl_verbs_signal_batch = 1\nbtl_verbs_sumary = 1\n";
    fs::write(home.join(".openmpi/mca-params.conf"), users).unwrap();
    fs::write(home.join("tune"), "--mca btl_verbs_signal_batch 2 --mca btl_verbs_cq_size 2")
        .unwrap();
    let command = doctor("--tune tune --mca btl_verbs_max_btls -1 --mca btl_verbs_if_exclude x9");
    let command =
        command.env("OMPI_MCA_btl_verbs_cq_size", "3").env("OMPI_MCA_btl_verbs_max_btls", "1");
    examine(On::Adapter, command.env("HOME", &home).current_dir(&home))
        .passes()
        .finds("ok", "settings", &["mtu = 3 (btl_openib_ib_mtu, ", "mca-params.conf:1)"])
        .finds("ok", "settings", &["signal_batch = 2 (", "/tune)"])
        .finds("ok", "settings", &["cq_size = 3 (environment)"])
        .finds("ok", "settings", &["max_btls = -1 (command line)"])
        .finds("warning", "settings", &["btl_verbs_sumary", "btl_verbs_summary"])
        .finds("warning", "settings", &["x9", "no such device"]);
    let refused = examine(On::Adapter, doctor("--mca btl_openib_ib_timeout 99"));
    refused.finds("problem", "settings", &["btl_openib_ib_timeout", "99", "0 to 31"]);
}

#[test]
fn settings_that_would_bypass_the_plugin_are_pointed_out() {
    let _turn = take_turn();
    examine(On::Adapter, doctor("--mca pml ob1")).finds("ok", "PML", &["ob1 would win"]);
    let bypassed = examine(On::Adapter, doctor("--mca pml ^ob1 --mca btl self,openib"));
    bypassed.passes().finds("warning", "PML", &["pml = ^ob1", "--mca pml ob1"]);
    bypassed.finds("warning", "BTL", &["self,openib", "leaves out verbs"]);
    assert!(!bypassed.json["mpirun"].to_string().contains("openib"), "{}", bypassed.output);
    let outranked = examine(On::Adapter, doctor("--mca btl self,ofi,verbs"));
    outranked.finds("warning", "BTL", &["ofi would start", "--mca btl self,vader,verbs"]);
}

#[test]
fn the_estimate_counts_peers_on_other_hosts() {
    let _turn = take_turn();
    let estimate = |arguments| examine(On::Adapter, doctor(arguments)).json["estimate"].take();
    let shared = estimate("--ranks 1024 --per-node 24");
    // One queue pair for messages and one for transfers.
    assert_eq!(shared["each_rank"]["queue_pairs"], 2000);
    assert_eq!(shared["each_node"]["queue_pairs"], 48000);
    assert_eq!(estimate(""), Value::Null);
    let per_peer = estimate("--ranks 1024 --per-node 24 --mca btl_verbs_receive_queues P,16k,16");
    assert!(
        per_peer["each_rank"]["pinned_bytes"].as_u64()
            > shared["each_rank"]["pinned_bytes"].as_u64()
    );
}

#[test]
fn a_busy_job_stays_within_its_estimate() {
    let cases = Cases::new("count=2000 largest=16000 all_flood_all sizes alltoall").ranks(4);
    let summary = cases.summary(On::Adapter);
    let _turn = take_turn();
    let verdict = examine(On::Adapter, doctor("--ranks 4"));
    let bound = verdict.json["estimate"]["each_rank"]["pinned_bytes"].as_u64().unwrap();
    for rank in &summary.ranks {
        assert!(
            (bound / 4..=bound).contains(&rank.counter("peak_pinned_bytes")),
            "{bound}: {rank:?}"
        );
    }
}

#[test]
fn a_job_that_cannot_fit_gets_a_warning() {
    let _turn = take_turn();
    let huge = "--ranks 1000000 --per-node 64 --mca btl_verbs_receive_queues P,65536,256,192,128";
    let verdict = examine(On::Adapter, doctor(huge));
    verdict.finds("warning", "size", &["this host may need"]);
}

#[test]
fn root_is_told_the_limit_that_binds_other_users() {
    let _turn = take_turn();
    let limited = Command::new("prlimit").arg("--memlock=8388608").arg(&*BTL_VERBS).arg("doctor");
    examine(On::SoftRoce, limited).finds("warning", "memlock", &["8.0 MiB for others"]);
}

#[test]
#[ignore = "slow"]
fn a_parameter_file_gets_the_verdict_that_a_job_gives_it() {
    for mpi in every_series() {
        let job = with_no_flag(Cases::under(mpi, "count=1 ping_pong").job);
        let _turn = take_turn();
        // 6.0's mpirun drops a carriage return as it hands a setting on.
        let (crlf_status, crlf_words) = match mpi.version().starts_with("6.") {
            true => ("ok", "ob1 would win"),
            false => ("problem", "Unix line ends"),
        };
        for (text, status, topic, words) in [
            (
                "btl = self,vader,verbs\nexport A=1\n",
                "warning",
                "settings",
                ".openmpi/mca-params.conf",
            ),
            ("pml = ob1\nmtl = absent\n", "ok", "PML", "ob1 would win"),
            ("btl = self,verbs,openibb\n", "problem", "BTL", "openibb"),
            ("btl = self,verbs,^tcp\n", "problem", "BTL", "a ^ may only start"),
            ("btl = self,verbs\r\npml = ob1\r\n", crlf_status, "PML", crlf_words),
            ("btl = \"self,verbs\"\n", "problem", "BTL", "quotes"),
        ] {
            let home = On::Adapter.bed().fresh_directory().unwrap();
            fs::create_dir(home.join(".openmpi")).unwrap();
            fs::write(home.join(".openmpi/mca-params.conf"), text).unwrap();
            let verdict = examine(
                On::Adapter,
                doctor_with(mpi, &mpi.plugin().unwrap(), "").env("HOME", &home),
            );
            verdict.finds(status, topic, &[words]);
            let output = job
                .clone()
                .mpirun_env("HOME", home.to_str().unwrap())
                .run(On::Adapter.bed())
                .unwrap();
            assert_eq!(output.success(), verdict.output.success(), "{text:?}: {output}");
        }
    }
}

#[test]
fn a_tune_file_gets_the_verdict_that_open_mpi_5_gives_it() {
    let _turn = take_turn();
    let (mpi, directory) = (&*DEBIAN_13_MPI, On::Adapter.bed().fresh_directory().unwrap());
    for (text, status, words) in [
        ("# jumbo\n--mca btl_verbs_mtu 3\n", "ok", "mtu = 3 (tune)"),
        // Its mpirun drops the last character of a line, whatever that is.
        ("--mca btl_verbs_signal_batch 32", "ok", "signal_batch = 3 (tune)"),
        ("btl_verbs_mtu = 3\n", "problem", "mpirun starts no job"),
    ] {
        fs::write(directory.join("tune"), text).unwrap();
        let doctor = doctor_with(mpi, &mpi.plugin().unwrap(), "--tune tune");
        examine(On::Adapter, doctor.current_dir(&directory)).finds(status, "settings", &[words]);
    }
}

#[test]
fn it_says_which_memory_stays_registered() {
    let denial = library(&HOST_MPI, "deny_userfaultfd.c");
    let denied = |arguments| doctor(arguments).env("LD_PRELOAD", &denial);
    let _turn = take_turn();
    examine(On::Host, doctor("")).finds("ok", "cache", &["watched by userfaultfd"]);
    examine(On::Host, doctor("--mca mpi_leave_pinned 0")).finds("ok", "cache", &["nothing stays"]);
    examine(On::Host, denied("")).finds(
        "warning",
        "cache",
        &["not permitted", "seccomp", "copied"],
    );
    examine(On::Host, denied("--mca mpi_leave_pinned true")).finds("warning", "cache", &["hooks"]);
}
