//! Whether Open MPI would start a job, and choose the plug-in for it.

use mca_btl_verbs::selection::{asks_for_btl, device_drivers, has_nvidia, leaves_it_to_libfabric};
use mca_btl_verbs::settings::{Given, allows};

use super::report::Report;
use crate::installation::Installation;
use crate::open_mpi::OpenMpi;

/// The frameworks whose lists a job on the plug-in depends on.
const FRAMEWORKS: [&str; 6] = ["btl", "pml", "mtl", "osc", "coll", "bml"];

/// Returns the parameters that a job would need.
pub fn examine(
    open_mpi: &OpenMpi,
    installation: &Installation,
    report: &mut Report,
) -> Vec<(&'static str, &'static str)> {
    let describe = |name| match installation.setting(name) {
        Some(Given { value, origin }) => format!("{name} = {} ({origin})", value.escape_debug()),
        None => format!("{name} unset"),
    };
    let list = |framework| open_mpi.parameter(framework).unwrap_or_default();
    // Only cm reads the list of MTLs, and a fault there leaves the job to another PML.
    let needs_mtl = !allows(list("pml"), "ob1") && allows(list("pml"), "cm");
    for framework in FRAMEWORKS.into_iter().filter(|&name| name != "mtl" || needs_mtl) {
        // A missing plug-in has its own finding.
        let exists = |name: &str| name == "verbs" || open_mpi.has_component(framework, name);
        if let Some((reason, remedy)) = why_refused(list(framework), exists) {
            let text = format!("{} ends every job: {reason}", describe(framework));
            report.problem(&framework.to_uppercase(), text, remedy);
        }
    }

    let runs =
        |framework, name| open_mpi.has_component(framework, name) && allows(list(framework), name);
    let (drivers, ucx_drivers) = (device_drivers(), open_mpi.parameter("pml_ucx_devices"));
    let is_for_libfabric = leaves_it_to_libfabric(|name| open_mpi.given(name));
    let rival = rival_pml(runs, ucx_drivers.unwrap_or("any"), &drivers, is_for_libfabric);
    let left_out = ["verbs", "self"].into_iter().find(|name| !allows(list("btl"), name));
    let left_out = left_out.map(|it| format!("{} leaves out {it}", describe("btl")));
    let starts =
        |name: &&'static str| runs("btl", name) && asks_for_btl(name, |it| open_mpi.given(it));
    let rival_btl = ["ofi", "uct"].into_iter().find(starts).map(|it| {
        format!("with {}, {it} would start, and could take the traffic", describe("btl"))
    });
    let objections = [
        ("btl", "self,vader,verbs", left_out.or(rival_btl)),
        (
            "pml",
            "ob1",
            rival.map(|it| format!("with {}, {it}, and it uses no BTL", describe("pml"))),
        ),
    ];
    let mut needed = Vec::new();
    for (framework, value, text) in objections {
        let (Some(text), topic) = (text, framework.to_uppercase()) else { continue };
        match open_mpi.given(framework).is_some_and(|given| open_mpi.is_forced(&given)) {
            true => {
                report.problem(&topic, text, "Change it there: nothing else overrides that file.")
            }
            false => report.warning(&topic, text, &format!("Run with --mca {framework} {value}.")),
        }
        needed.push((framework, value));
    }
    if rival.is_none() {
        report.ok("PML", "ob1 would win");
    }
    needed.extend(
        (open_mpi.is_5_or_later() && has_nvidia(&drivers) && runs("osc", "ucx"))
            .then_some(("osc", "^ucx")),
    );
    needed
}

/// Why Open MPI would stop at a framework's list, and the remedy.
fn why_refused(list: &str, exists: impl Fn(&str) -> bool) -> Option<(String, &'static str)> {
    if list.trim_start_matches('^').contains('^') {
        let remedy = "List either the components to use, or after one ^ those to leave out.";
        return Some(("a ^ may only start the list".into(), remedy));
    }
    // Open MPI 5 takes the old name of `sm`.
    let is_known =
        |name: &&str| name.is_empty() || exists(name) || (*name == "vader" && exists("sm"));
    let unknown =
        list.split(',').find(|name| !is_known(name)).filter(|_| !list.starts_with('^'))?;
    let remedy = match unknown.contains('\r') {
        true => "Save the file with Unix line ends.",
        false => "Correct the name. Open MPI keeps spaces, quotes and comments as part of it.",
    };
    Some((format!("this Open MPI has no component {unknown:?}"), remedy))
}

/// Follows the components' default priorities: ucx, then cm over an MTL, then ob1.
fn rival_pml(
    runs: impl Fn(&'static str, &'static str) -> bool,
    ucx_drivers: &str,
    drivers: &[String],
    is_for_libfabric: bool,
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
    } else if cm && runs("mtl", "ofi") && is_for_libfabric {
        Some("cm would win if libfabric has a provider for the device")
    } else if !runs("pml", "ob1") {
        Some("a PML other than ob1 would win")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_winner_follows_the_drivers_and_the_components_that_may_run() {
        for (driver, components, winner) in [
            ("mlx5_core", "ucx cm ofi ob1", Some("ucx would")),
            ("mlx5_core", "cm ofi ob1", None),
            ("efa", "ucx cm ofi ob1", Some("cm would win if libfabric")),
            ("bnxt_en", "ucx ob1", None),
            ("hfi1", "ucx cm psm2 ofi ob1", Some("cm over psm2")),
            ("ib_qib", "ucx cm psm ob1", Some("cm over psm ")),
            ("ice", "ucx cm psm2", Some("a PML other than ob1")),
        ] {
            let runs = |_, name| components.split(' ').any(|component| component == name);
            let found = rival_pml(runs, "mlx*", &[driver.into()], driver == "efa");
            assert_eq!(found.map(|text| &text[..winner.map_or(0, str::len)]), winner, "{driver}");
        }
    }
}
