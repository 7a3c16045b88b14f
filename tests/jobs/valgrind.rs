//! Memcheck finds no bad access and no leak with the plug-in on the stack.

use std::fs;

use crate::diagnosis::wrapped;
use crate::stage::On;

/// Memcheck's reports that have a frame in the plug-in. The rest are Open MPI's own business.
fn reports_on_the_plugin(line: &str, settings: &str) -> Vec<String> {
    let directory = On::Adapter.bed().fresh_directory().unwrap();
    let suppressions = bed::workspace().join("tests/jobs/valgrind.supp");
    let files = [
        format!("--xml-file={}/%p", directory.display()),
        format!("--suppressions={}", suppressions.display()),
    ];
    // The plug-in is unloaded before leaks are counted, and its threads must take turns.
    let options = "valgrind --xml=yes --leak-check=full --show-leak-kinds=all --num-callers=40 \
        --keep-debuginfo=yes --fair-sched=yes --read-inline-info=no --child-silent-after-fork=yes";
    let wrapper: Vec<_> = options.split_whitespace().chain(files.iter().map(|it| &**it)).collect();
    let cases = wrapped(&wrapper, line).set(settings);
    cases.verify(On::Adapter.run(&cases.job));

    let logs = fs::read_dir(directory).unwrap();
    let logs: Vec<_> = logs.map(|log| fs::read_to_string(log.unwrap().path()).unwrap()).collect();
    assert_eq!(logs.iter().filter(|log| log.contains("</valgrindoutput>")).count(), 2);
    let reports = logs.iter().flat_map(|log| log.split("<error>").skip(1));
    let reports = reports.filter_map(|report| Some(report.split_once("</error>")?.0));
    reports.filter(|report| report.contains("mca_btl_verbs.so")).map(outline).collect()
}

/// What a report says, and the functions on its stacks.
fn outline(report: &str) -> String {
    let tags = ["<kind>", "<what>", "<text>", "<auxwhat>", "<fn>"];
    let lines = report.lines().map(str::trim);
    lines.filter(|line| tags.iter().any(|tag| line.starts_with(tag))).collect::<Vec<_>>().join("\n")
}

const WORKLOAD: &str = "count=100 largest=140000 alltoall sizes non_contiguous unexpected \
    ping_pong stream bursts count=5 largest=40000 created_window fetch_and_add exclusive_lock";

#[test]
fn a_job_is_clean() {
    let reports = reports_on_the_plugin(WORKLOAD, "");
    assert!(reports.is_empty(), "{}", reports.join("\n\n"));
}

#[test]
#[ignore = "slow under Valgrind"]
fn a_job_is_clean_with_per_peer_queues_and_software_atomics() {
    let settings = "receive_queues=P,256,8:P,16384,4 use_eager_rdma=0 software_atomics=1";
    let reports = reports_on_the_plugin(WORKLOAD, settings);
    assert!(reports.is_empty(), "{}", reports.join("\n\n"));
}

#[test]
#[ignore = "slow under Valgrind"]
fn a_bad_read_in_the_plugin_would_be_reported() {
    let reports = reports_on_the_plugin("send_past_the_buffer", "");
    assert!(reports.iter().any(|report| report.contains("InvalidRead")), "{reports:?}");
}
