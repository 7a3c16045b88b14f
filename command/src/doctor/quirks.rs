//! The corrections that a port's driver needs, and the settings that they overrule.

use std::fs;

use mca_btl_verbs::protocol::config::QueueSpec;
use mca_btl_verbs::settings::{PREFIX, Settings};
use mca_btl_verbs::verbs::{Correction, PortQuirk};
use serde_json::json;

use super::report::Report;

/// Where `iwpmd` listens for other hosts' daemons.
const PORT_MAPPER_UDP_PORT: u16 = 3935;

pub fn examine(port: &str, quirks: &[PortQuirk], settings: &Settings, report: &mut Report) {
    for found in quirks {
        let quirk = found.quirk;
        report.quirks.push(json!({
            "port": port,
            "name": quirk.name,
            "applied": found.is_applied,
            "correction": quirk.correction.to_string(),
            "reason": quirk.reason,
            "fixed_in": quirk.fixed_in,
        }));
        if !found.is_applied {
            report.warning(port, found, "Keep that setting only if every host has the fix.");
            continue;
        }
        if quirk.correction == Correction::NeedsPortMapper {
            let tables = ["/proc/net/udp", "/proc/net/udp6"].map(fs::read_to_string);
            examine_port_mapper(
                port,
                found,
                &tables.into_iter().flatten().collect::<String>(),
                report,
            );
        } else {
            report.ok(port, found);
        }
        for name in overruled(quirk.correction, settings) {
            let remedy = match quirk.fixed_in {
                Some(_) => format!(
                    "If every host has the fix, add {} to {PREFIX}ignore_quirks.",
                    quirk.name
                ),
                None => "Unset it.".into(),
            };
            let text = format!("{PREFIX}{name} is set, but {}", quirk.correction);
            report.warning(port, text, &remedy);
        }
    }
}

/// The parameters that the user set, and that will not do what was asked.
fn overruled(correction: Correction, settings: &Settings) -> Vec<&'static str> {
    let is_shared = |queue: &QueueSpec| queue.shared_depth() > 0;
    let transport = &settings.transport;
    let names: &[&str] = match correction {
        Correction::IgnoredSettings(names) => names,
        Correction::NoSharedQueues if transport.queues.iter().any(is_shared) => &["receive_queues"],
        Correction::MaxInlineBytes(bytes) if transport.max_inline_bytes > bytes => {
            &["max_inline_data"]
        }
        Correction::MaxRequestBytes(bytes) if transport.max_request_bytes > bytes.into() => {
            &["max_hw_msg_size"]
        }
        _ => &[],
    };
    names.iter().copied().filter(|name| settings.is_set(name)).collect()
}

/// Looks for the daemon's socket in the kernel's tables, since its process may be hidden.
fn examine_port_mapper(port: &str, found: &PortQuirk, udp_tables: &str, report: &mut Report) {
    let ending = format!(":{PORT_MAPPER_UDP_PORT:04X}");
    let mut local_addresses = udp_tables.lines().filter_map(|line| line.split_whitespace().nth(1));
    if local_addresses.any(|address| address.ends_with(&ending)) {
        report.ok(port, format!("{found}; iwpmd is running"));
    } else {
        let remedy = "Start rdma-core's iwpmd service, or the adapter and another program may \
                      take the same TCP port.";
        report.warning(port, format!("{found}; iwpmd is not running"), remedy);
    }
}

#[cfg(test)]
mod tests {
    use mca_btl_verbs::verbs::QUIRKS;

    use super::*;

    #[test]
    fn the_port_mapper_is_known_by_its_local_port() {
        let quirk = QUIRKS.iter().find(|it| it.correction == Correction::NeedsPortMapper).unwrap();
        let status = |sockets: &str| {
            let mut report = Report::default();
            let table = format!("  sl  local_address rem_address   st\n{sockets}");
            examine_port_mapper("p", &PortQuirk { quirk, is_applied: true }, &table, &mut report);
            report.to_string().split(' ').next().unwrap().to_owned()
        };
        assert_eq!(status(" 101: 00000000:0F5F 00000000:0000 07\n"), "ok");
        assert_eq!(status(" 101: 00000000:0044 0100007F:0F5F 01\n"), "warning");
        assert_eq!(status(""), "warning");
    }
}
