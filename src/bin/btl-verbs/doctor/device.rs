//! The host's side: its ports, and what the locked-memory limit leaves of the pools.

use mca_btl_verbs::protocol::budget::{self, Plan};
use mca_btl_verbs::protocol::card::Link;
use mca_btl_verbs::protocol::config::Config;
use mca_btl_verbs::protocol::fabric::Capabilities;
use mca_btl_verbs::settings::Settings;
use mca_btl_verbs::verbs;

use super::report::{Estimate, Report, size};

const RAISE_MEMLOCK: &str =
    "Raise the limit with `ulimit -l unlimited`, in the shell or service that starts the ranks.";

#[derive(Clone, Copy)]
pub struct JobSize {
    pub ranks: usize,
    pub per_node: usize,
}

impl JobSize {
    pub fn estimate(self, plan: &Plan, rails: usize) -> Estimate {
        let Self { ranks, per_node } = self;
        let budget::Estimate { queue_pairs, pinned_bytes, driver_bytes } =
            budget::estimate(plan, rails, ranks - per_node);
        Estimate { ranks, per_node, queue_pairs, pinned_bytes, driver_bytes }
    }
}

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
    let limit = limit_bytes.map_or("unlimited".into(), size);
    if rails.is_empty() {
        match limit_bytes {
            None => report.ok(TOPIC, limit),
            Some(_) => report.warning(TOPIC, limit, RAISE_MEMLOCK),
        }
        return None;
    }
    let expected_peers = (job.ranks - 1).max(1);
    let config =
        Config { memlock_bytes: limit_bytes, expected_peers, ..settings.transport.clone() };
    let plan = Plan::fit(&config, rails)
        .map_err(|fault| report.problem(TOPIC, &fault, fault.remedy()))
        .ok()?;
    match plan.pool_limit_bytes.zip(plan.cache_limit_bytes) {
        None => report.ok(TOPIC, limit),
        Some((pool_bytes, cache_bytes)) => {
            let (pools, cache) = (size(pool_bytes), size(cache_bytes));
            let text = format!(
                "{limit}: buffers get {pools}, and windows and uncopied messages share {cache}"
            );
            report.warning(TOPIC, text, RAISE_MEMLOCK);
        }
    }
    let Estimate { pinned_bytes, driver_bytes, .. } = job.estimate(&plan, rails.len());
    if limit_bytes.is_some_and(|limit_bytes| pinned_bytes + driver_bytes > limit_bytes) {
        let need = size(pinned_bytes + driver_bytes);
        let text = format!("a rank that talks to every other may need {need}, and would then fail");
        report.warning(TOPIC, text, RAISE_MEMLOCK);
    }
    Some(plan)
}
