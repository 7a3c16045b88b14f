//! The host's side: its ports, and what the locked-memory limit leaves of the pools.

use mca_btl_verbs::protocol::config::Config;
use mca_btl_verbs::protocol::fabric::Capabilities;
use mca_btl_verbs::protocol::fault::RAISE_MEMLOCK;
use mca_btl_verbs::protocol::plan::Plan;
use mca_btl_verbs::protocol::wire::modex::Link;
use mca_btl_verbs::settings::Settings;
use mca_btl_verbs::verbs;

use super::estimate::JobSize;
use super::report::{Report, size};
use super::{host, quirks};

/// Returns the usable ports.
pub fn examine_ports(settings: &Settings, report: &mut Report) -> Vec<Capabilities> {
    let survey = verbs::survey(&settings.ports);
    for name in survey.unmatched.iter().filter(|_| settings.warn_nonexistent_if) {
        let text = format!("{name} is listed, but this host has no such device or port");
        report.warning("settings", text, "Correct btl_verbs_if_include or btl_verbs_if_exclude.");
    }
    if survey.ports.is_empty() {
        let remedy = "Load the adapter's kernel driver and install its libibverbs provider. A \
                      container also needs /dev/infiniband.";
        report.problem("ports", "this host has no RDMA device", remedy);
    }
    let any_usable = survey.ports.iter().any(|port| port.verdict.is_ok());
    let mut rails = Vec::new();
    for port in survey.ports {
        match port.verdict {
            Ok(rail) => {
                report.ok(&port.name, describe(&rail, port.netdev.as_deref()));
                host::describe_device(&port.name).inspect(|text| report.ok(&port.name, text));
                quirks::examine(&port.name, &port.quirks, settings, report);
                rails.push(rail);
            }
            Err(reason) if any_usable => report.unused(&port.name, &reason, reason.remedy()),
            Err(reason) => report.problem(&port.name, &reason, reason.remedy()),
        }
    }
    rails
}

fn describe(rail: &Capabilities, netdev: Option<&str>) -> String {
    let port = &rail.port;
    let link = match port.link {
        Link::InfiniBand => "InfiniBand",
        Link::Roce => "RoCE",
        Link::Iwarp => "iWARP",
    };
    let netdev = netdev.map(|name| format!(" on {name}")).unwrap_or_default();
    let address = port.address().map_or_else(|| format!("LID {}", port.lid), |ip| ip.to_string());
    format!("usable: {link}{netdev}, {address}, MTU {}, {}", port.mtu_bytes, port.method)
}

/// Returns the sizes that a rank would run with, if it could run.
pub fn examine_memory(
    settings: &Settings,
    rails: &[Capabilities],
    job: JobSize,
    report: &mut Report,
) -> Option<Plan> {
    const TOPIC: &str = "memlock";
    let limit_bytes = verbs::memlock_limit_bytes();
    match (limit_bytes, verbs::ulimit_bytes()) {
        (_, None) => report.ok(TOPIC, "unlimited"),
        (None, Some(bytes)) => {
            let text =
                format!("unlimited for this privileged process, but {} for others", size(bytes));
            report.warning(TOPIC, text, "Run this again as the user who runs the jobs.");
        }
        (Some(bytes), _) if rails.is_empty() => report.warning(TOPIC, size(bytes), RAISE_MEMLOCK),
        (Some(_), _) => {}
    }
    if rails.is_empty() {
        return None;
    }
    let expected_peers = (job.ranks - 1).max(1);
    let config =
        Config { memlock_bytes: limit_bytes, expected_peers, ..settings.transport.clone() };
    let plan = Plan::fit(&config, rails)
        .map_err(|fault| report.problem(TOPIC, &fault, fault.remedy()))
        .ok()?;
    if let [Some(limit), Some(pools), Some(cache)] =
        [limit_bytes, plan.pool_limit_bytes, plan.cache_limit_bytes].map(|bytes| bytes.map(size))
    {
        let text = format!(
            "{limit}: buffers get {pools}, and windows and uncopied messages share {cache}"
        );
        report.warning(TOPIC, text, RAISE_MEMLOCK);
    }
    Some(plan)
}
