//! Whether Open MPI would choose the plug-in, and the command that makes it.

use std::fs;

use mca_btl_verbs::settings::file::ENVIRONMENT_PREFIX;
use mca_btl_verbs::verbs;

use super::plugin::{COMPONENT_PATH, Plugin};
use super::report::Report;
use crate::open_mpi::{OpenMpi, allows};
use crate::sources::{self, Sources};

/// Says what would carry messages under the present settings.
pub fn examine_choice(open_mpi: &OpenMpi, sources: &Sources, report: &mut Report) {
    let list = |framework| sources.get(framework).map_or("", |given| given.value.as_str());
    let mut object = |topic, framework, text: String, option| {
        if sources.is_forced(framework) {
            report.problem(topic, text, "Change it there: nothing else overrides that file.");
        } else {
            report.warning(topic, text, &format!("Run with {option}."));
        }
    };
    let setting = |name| match sources.get(name) {
        Some(given) => format!("{name} = {} ({})", given.value, given.origin),
        None => format!("{name} unset"),
    };
    if !allows(list("btl"), "verbs") {
        object("BTL", "btl", format!("{} leaves out verbs", setting("btl")), "verbs in the list");
    } else if !allows(list("btl"), "self") {
        object("BTL", "btl", format!("{} leaves out self", setting("btl")), "self in the list");
    }
    let runs =
        |framework, name| open_mpi.has_component(framework, name) && allows(list(framework), name);
    let ucx_drivers = open_mpi.parameter("pml_ucx_devices").unwrap_or("any");
    match rival_pml(runs, ucx_drivers, &device_drivers()) {
        Some(rival) => {
            let text = format!("with {}, {rival}, and it uses no BTL", setting("pml"));
            object("PML", "pml", text, "--mca pml ob1");
        }
        None => report.ok("PML", "ob1 would win"),
    }
}

/// The kernel driver of each RDMA device, whether or not the plug-in may use it. A software device
/// has an empty name.
fn device_drivers() -> Vec<String> {
    let driver = |device: fs::DirEntry| verbs::pci_driver(&device.path());
    fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten().map(driver).collect()
}

/// Follows the components' default priorities: ucx, then cm over an MTL, then ob1.
fn rival_pml(
    runs: impl Fn(&'static str, &'static str) -> bool,
    ucx_drivers: &str,
    drivers: &[String],
) -> Option<&'static str> {
    let has_driver = |start: &str| drivers.iter().any(|driver| driver.starts_with(start));
    let ucx_wants_it =
        ucx_drivers.split(',').any(|it| it == "any" || has_driver(it.trim_end_matches('*')));
    let cm = runs("pml", "cm");
    if runs("pml", "ucx") && ucx_wants_it {
        Some("ucx would win")
    } else if cm && runs("mtl", "psm2") && has_driver("hfi1") {
        Some("cm over psm2 would win")
    } else if cm && runs("mtl", "psm") && has_driver("ib_qib") {
        Some("cm over psm would win")
    } else if cm && runs("mtl", "ofi") && !drivers.is_empty() {
        Some("cm would win if libfabric has a provider for the device")
    } else if !runs("pml", "ob1") {
        Some("a PML other than ob1 would win")
    } else {
        None
    }
}

/// The command that runs a job over the plug-in, with the settings that the doctor was given.
pub fn mpirun_line(open_mpi: &OpenMpi, plugin: &Plugin, given: &sources::Arguments) -> String {
    let mut parameters = vec![("pml", "ob1"), ("btl", "self,vader,verbs")];
    let replaced = ["pml", "btl", COMPONENT_PATH];
    parameters.extend(given.parameters().filter(|(name, _)| !replaced.contains(name)));
    let osc_ucx_may_win =
        open_mpi.has_component("osc", "ucx") && open_mpi.parameter("osc").is_none_or(str::is_empty);
    if open_mpi.is_5_or_later() && osc_ucx_may_win {
        parameters.push(("osc", "^ucx"));
    }
    let files: Vec<_> = given.tune.iter().map(|file| file.to_string_lossy()).collect();
    let files = files.join(",");
    let mut words = vec!["mpirun"];
    if !files.is_empty() {
        words.extend(["--tune", &files]);
    }
    words.extend(parameters.into_iter().flat_map(|(name, value)| ["--mca", name, value]));
    let path = plugin.component_path();
    let variable = format!("{ENVIRONMENT_PREFIX}{COMPONENT_PATH}={path}");
    if open_mpi.is_5_or_later() {
        // Unseen by ompi_info, Debian 13's mpirun replaces the ranks' default path with PMIx's.
        // It also hands an `--mca` path to PMIx, which then complains in every rank.
        words.extend(["env", &variable]);
    } else if !plugin.is_found || given.parameters().any(|(name, _)| name == COMPONENT_PATH) {
        words.extend(["--mca", COMPONENT_PATH, &path]);
    }
    format!("{} ./app", shell_words::join(words))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_winner_follows_the_drivers_and_the_components_that_may_run() {
        for (driver, components, winner) in [
            ("mlx5_core", "ucx cm ofi ob1", Some("ucx would")),
            ("mlx5_core", "cm ofi ob1", Some("cm would win if libfabric")),
            ("bnxt_en", "ucx ob1", None),
            ("hfi1", "ucx cm psm2 ofi ob1", Some("cm over psm2")),
            ("ib_qib", "ucx cm psm ob1", Some("cm over psm ")),
            ("ice", "ucx cm psm2", Some("a PML other than ob1")),
        ] {
            let runs = |_, name| components.split(' ').any(|component| component == name);
            let found = rival_pml(runs, "mlx*", &[driver.into()]);
            assert_eq!(found.map(|text| &text[..winner.map_or(0, str::len)]), winner, "{driver}");
        }
    }
}
