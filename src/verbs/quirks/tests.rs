//! The matches that the software adapter's profiles cannot show.

use super::*;

fn port(vendor_id: u32) -> Identity {
    Identity {
        vendor_id,
        pci_driver: String::new(),
        is_iwarp: false,
        has_shared_queues: false,
        has_atomics: false,
        max_request_bytes: 1 << 30,
    }
}

fn names(port: &Identity) -> Vec<&'static str> {
    find(port, &[]).iter().map(|found| found.quirk.name).collect()
}

#[test]
fn what_a_device_does_not_offer_needs_no_correction() {
    assert_eq!(names(&port(BROADCOM)), ["inline"]);
}

#[test]
fn mana_keeps_a_message_limit_that_it_reports_and_any_port_gets_one_for_zero() {
    let mana = Identity { pci_driver: "mana".into(), max_request_bytes: 1 << 20, ..port(0x1414) };
    let unknown = Identity { max_request_bytes: 0, ..port(1) };
    let limits = [mana, unknown].map(|port| Corrected::new(&port, &find(&port, &[])));
    assert_eq!(limits.map(|port| port.max_request_bytes), [1 << 20, 16 << 20]);
    assert_eq!(limits.map(|port| port.max_inline_bytes), [0, usize::MAX]);
}

#[test]
fn only_iwarp_in_hardware_needs_the_port_mapper() {
    let iwarp = |vendor_id| names(&Identity { is_iwarp: true, ..port(vendor_id) });
    assert_eq!(iwarp(MARVELL), ["iwpmd"]);
    assert_eq!(iwarp(SOFT_IWARP), ["connect", "order", "sigpipe", "cq_size"]);
    assert!(names(&port(MARVELL)).is_empty());
}
