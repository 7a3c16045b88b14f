//! What a user sees: help, silence when all is well, and the name of whatever is wrong.

use std::collections::BTreeMap;

use bed::Output;

use crate::stage::{Cases, HOST_MPI, On, take_turn};

const PARAMETERS: &str = "if_include if_exclude ipaddr_include ipaddr_exclude max_btls \
    ignore_locality gid_index pkey mtu ib_service_level traffic_class ib_timeout ib_retry_count \
    ib_min_rnr_timer cpc_include cpc_exclude receive_queues cq_size max_inline_data signal_batch \
    use_eager_rdma eager_rdma_threshold max_eager_rdma eager_rdma_size use_message_coalescing \
    coalescing_threshold software_atomics max_hw_msg_size eager_limit max_send_size flags \
    connect_timeout probe_interval close_timeout stall_report require summary recovery_timeout \
    replay_size max_connections";

/// A job that has shared memory to fall back on.
fn with_fallback() -> Cases {
    Cases::new("ping_pong").with(|job| job.mca("btl", "self,vader,verbs"))
}

#[track_caller]
fn assert_says(output: &Output, words: &[&str]) {
    let says_all = |line: &str| {
        (line.starts_with("btl_verbs: error:") || line.starts_with("btl_verbs: warning:"))
            && words.iter().all(|word| line.contains(word))
    };
    assert!(output.stderr.lines().any(says_all), "no message has all of {words:?}: {output}");
}

#[track_caller]
fn assert_stopped(output: &Output) {
    assert!(
        !output.success() && !output.timed_out && !output.stdout.contains("passed"),
        "{output}"
    );
}

#[test]
fn ompi_info_has_help_for_every_parameter() {
    let _turn = take_turn();
    let plugin = HOST_MPI.plugin().unwrap();
    let path = format!("{}:SYSTEM_DEFAULT", plugin.parent().unwrap().display());
    let command = HOST_MPI.command("ompi_info").env("OMPI_MCA_mca_base_component_path", path);
    let command = command.args("--param btl verbs --level 9 --parsable".split(' '));
    let output = On::Host.bed().run(&command).unwrap().checked().unwrap();
    let help: BTreeMap<_, _> = (output.stdout.lines())
        .filter_map(|line| {
            line.strip_prefix("mca:btl:verbs:param:btl_verbs_")?.split_once(":help:")
        })
        .collect();
    for parameter in PARAMETERS.split_whitespace() {
        assert!(help.get(parameter).is_some_and(|text| text.len() > 10), "{parameter}: {output}");
    }
    assert_eq!(output.stderr, "");
}

#[test]
fn a_job_is_silent_whether_or_not_it_has_a_device() {
    with_fallback().pass(On::Host);
    with_fallback().pass(On::Adapter);
}

#[test]
#[ignore = "slow"]
fn a_bad_value_ends_the_job_with_its_name_and_what_is_allowed() {
    for (name, value, allowed) in [
        ("signal_batch", "0", "1024"),
        ("signal_batch", "many", "1024"),
        ("use_eager_rdma", "sometimes", "-1"),
        ("use_eager_rdma", "2", "-1"),
        ("mtu", "1500", "4096"),
        ("ib_service_level", "16", "15"),
        ("cpc_include", "carrier-pigeon", "udcm"),
        ("receive_queues", "Q,128,4", "S"),
        ("receive_queues", "P,65536,8,9", "low"),
        ("eager_rdma_size", "100", "4096"),
        ("ipaddr_include", "198.18.0.0/99", "/"),
    ] {
        let output = On::Adapter.run(&with_fallback().job.verbs(name, value));
        assert_stopped(&output);
        assert_says(&output, &[&format!("btl_verbs_{name}"), value, allowed]);
    }
}

#[test]
fn a_filter_that_removes_the_last_port_is_named() {
    for (on, name, value) in [
        (On::Adapter, "if_include", "mlx5_7"),
        (On::SoftRoce, "if_exclude", "rxe0"),
        (On::SoftRoce, "ipaddr_include", "203.0.113.0/24"),
    ] {
        let output = on.run(&with_fallback().job.verbs(name, value));
        assert_says(&output, &[&format!("btl_verbs_{name}")]);
        assert!(!output.timed_out, "{output}");
    }
}

#[test]
fn require_ends_a_job_that_would_run_without_verbs() {
    let required = with_fallback().set("require=1");
    required.pass(On::Adapter);
    let output = On::Adapter.run(&required.set("if_include=mlx5_7").job);
    assert_stopped(&output);
    assert_says(&output, &["btl_verbs_if_include"]);
}

#[test]
fn the_summary_names_the_port_that_was_used() {
    let cases = Cases::new("largest=100000 one_large_message");
    let summary = cases.set("if_include=rxe0:1 mtu=1024").summary(On::SoftRoce);
    let [port] = &summary.rank(1).ports[..] else { panic!("not one port: {summary:?}") };
    assert_eq!((port.device.as_str(), port.port, port.mtu_bytes), ("rxe0", 1, 1024));
    assert!(port.gid.starts_with("::ffff:"), "{port:?}");
    assert_eq!(port.rdma_bytes, 100_000);
}

#[test]
fn a_raised_eager_limit_is_honoured() {
    let cases = Cases::new("largest=60000 one_large_message");
    assert_eq!(cases.summary(On::Adapter).total("gets"), 1);
    assert_eq!(cases.set("eager_limit=65536").summary(On::Adapter).total("gets"), 0);
}
