//! Whether a job with no settings should run on the plug-in, or on libfabric or another BTL.
//!
//! Open MPI ranks its PMLs: UCX on NVIDIA's adapters has 51, PSM2 40, PSM 30, libfabric 25, ob1 20, and
//! UCX on other adapters 19. Only libfabric takes every verbs device, so only it must be passed.

use std::path::Path;
use std::{env, fs};

use crate::settings::{self, Given};
use crate::verbs;

pub const OB1_PRIORITY: &str = "pml_ob1_priority";
pub const ABOVE_LIBFABRIC: &str = "26";

/// Omni-Path, True Scale, EFA and usNIC, which libfabric drives without verbs or with its own kind.
const LIBFABRICS_DRIVERS: [&str; 4] = ["hfi1", "ib_qib", "efa", "enic"];
/// A Slingshot host's verbs device is that of its management network.
const SLINGSHOT: &str = "/sys/class/cxi";

/// The kernel driver of each RDMA device, whether or not the plug-in may use it. A software device
/// has an empty name.
pub fn device_drivers() -> Vec<String> {
    let driver = |device: fs::DirEntry| verbs::pci_driver(&device.path());
    fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten().map(driver).collect()
}

pub fn has_nvidia(drivers: &[String]) -> bool {
    drivers.iter().any(|driver| driver.starts_with("mlx"))
}

/// Whether the user or the hardware asks for libfabric. `given` looks up an MCA parameter.
fn asks_for_libfabric(given: &impl Fn(&str) -> Option<Given>) -> bool {
    ["mtl_ofi_priority", "mtl_ofi_provider_include", "opal_common_ofi_provider_include"]
        .into_iter()
        .any(|name| given(name).is_some())
        || given("mtl").is_some_and(|list| settings::includes(&list.value, "ofi"))
        || env::var_os("FI_PROVIDER").is_some()
        || device_drivers().iter().any(|driver| LIBFABRICS_DRIVERS.contains(&driver.as_str()))
        || Path::new(SLINGSHOT).exists()
}

/// Whether ob1's priority is to stay as it is.
pub fn leaves_it_to_libfabric(given: impl Fn(&str) -> Option<Given>) -> bool {
    given(OB1_PRIORITY).is_some_and(|priority| priority.value != ABOVE_LIBFABRIC)
        || asks_for_libfabric(&given)
}

/// Whether the user or the hardware asks for another BTL that drives verbs devices.
pub fn asks_for_btl(name: &str, given: impl Fn(&str) -> Option<Given>) -> bool {
    let names_it = |list| given(list).is_some_and(|list| settings::includes(&list.value, name));
    let is_set_up = match name {
        "ofi" => given("btl_ofi_mode").is_some() || asks_for_libfabric(&given),
        "uct" => given("btl_uct_memory_domains").is_some(),
        _ => false,
    };
    is_set_up || names_it("btl") || names_it("osc_rdma_btls")
}
