//! The versions that a report of a fault needs.

use std::fs;
use std::path::Path;

use mca_btl_verbs::verbs;

fn read(file: impl AsRef<Path>) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().into()
}

pub fn describe() -> String {
    let [name, kernel] = ["hostname", "osrelease"].map(|it| read(format!("/proc/sys/kernel/{it}")));
    // The file's name ends in rdma-core's version, as in libibverbs.so.1.14.44.0.
    let maps = read("/proc/self/maps");
    let version =
        maps.lines().find_map(|line| line.split_once("/libibverbs.so.1.")?.1.split_once('.'));
    let rdma_core = version.map_or("of an unknown version", |(_, version)| version);
    format!(
        "{name}, Linux {kernel}, rdma-core {rdma_core}, btl-verbs {}",
        env!("CARGO_PKG_VERSION")
    )
}

/// The adapter of a port such as `mlx5_0:1`, unless it is a software device.
pub fn describe_device(port: &str) -> Option<String> {
    let device = Path::new("/sys/class/infiniband").join(port.rsplit_once(':')?.0);
    let driver = Some(verbs::pci_driver(&device)).filter(|driver| !driver.is_empty())?;
    let [vendor, part, firmware] =
        ["device/vendor", "device/device", "fw_ver"].map(|it| read(device.join(it)));
    Some(format!("PCI device {vendor}:{part}, driver {driver}, firmware {firmware}"))
}
