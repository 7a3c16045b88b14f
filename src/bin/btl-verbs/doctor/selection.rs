//! Open MPI's side: whether it would load the plug-in, and whether it would then choose it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use mca_btl_verbs::settings::file::ENVIRONMENT_PREFIX;

use super::report::Report;
use crate::open_mpi::OpenMpi;
use crate::sources::{self, Sources};

const FILE_NAME: &str = "mca_btl_verbs.so";
/// In every build of the plug-in, followed by a version and a NUL.
const MARKER: &str = "btl-verbs built for Open MPI ";
const COMPONENT_PATH: &str = "mca_base_component_path";
const REBUILD: &str = "Run `make install MPICC=PATH` with this Open MPI's mpicc.";

pub struct Plugin {
    file: PathBuf,
    built_for: Option<String>,
    /// Whether it is the one that Open MPI finds unaided.
    is_found: bool,
}

impl Plugin {
    fn read(directory: &Path) -> Option<Self> {
        let file = directory.join(FILE_NAME);
        let bytes = fs::read(&file).ok()?;
        let built_for = String::from_utf8_lossy(&bytes).split(MARKER).skip(1).find_map(|rest| {
            let version = rest.split('\0').next()?;
            version.starts_with(|c: char| c.is_ascii_digit()).then(|| version.into())
        });
        Some(Self { file, built_for, is_found: false })
    }

    fn suits(&self, open_mpi: &OpenMpi) -> bool {
        let series = open_mpi.version().split('.').take(2);
        self.built_for.as_ref().is_some_and(|version| version.split('.').take(2).eq(series))
    }

    fn describe(&self) -> String {
        let file = self.file.display();
        match &self.built_for {
            Some(version) => format!("{file}, built for Open MPI {version}"),
            None => format!("{file}, which is no build of btl-verbs"),
        }
    }

    /// Of two files with one name, Open MPI takes the first.
    fn component_path(&self) -> String {
        format!("{}:SYSTEM_DEFAULT", self.file.parent().unwrap_or(&self.file).display())
    }
}

/// Looks on Open MPI's component path, then where `make install PREFIX=` puts it.
pub fn find_plugin(open_mpi: &OpenMpi, report: &mut Report) -> Option<Plugin> {
    const TOPIC: &str = "plug-in";
    let path = open_mpi.parameter(COMPONENT_PATH).unwrap_or_default();
    let directories = open_mpi.component_directories(path);
    let mut plugins: Vec<_> = directories.iter().filter_map(|it| Plugin::read(it)).collect();
    if let Some(first) = plugins.first_mut() {
        first.is_found = open_mpi.has_component("btl", "verbs");
    }
    let prefix = env::current_exe().ok().and_then(|file| Some(file.parent()?.parent()?.to_owned()));
    plugins.extend(prefix.and_then(|prefix| Plugin::read(&prefix.join("lib/openmpi"))));

    let Some(index) = plugins.iter().position(|plugin| plugin.suits(open_mpi)) else {
        let text = match plugins.first() {
            Some(plugin) => format!("{}, but this is {}", plugin.describe(), open_mpi.version()),
            None => format!("no {FILE_NAME} in {path}"),
        };
        report.problem(TOPIC, text, REBUILD);
        return None;
    };
    if index > 0 {
        report.warning(TOPIC, format!("{}, comes first", plugins[0].describe()), "Delete it.");
    }
    let plugin = plugins.swap_remove(index);
    if let Some(complaint) = why_not_loaded(&plugin) {
        let text = format!("{}, does not load: {complaint}", plugin.describe());
        report.problem(TOPIC, text, REBUILD);
        return None;
    }
    report.ok(TOPIC, plugin.describe());
    Some(plugin)
}

fn why_not_loaded(plugin: &Plugin) -> Option<String> {
    if plugin.is_found {
        return None;
    }
    let path = plugin.component_path();
    let parameters =
        [(COMPONENT_PATH, path.as_str()), ("mca_base_component_show_load_errors", "1")];
    match OpenMpi::query(parameters) {
        Ok(open_mpi) if open_mpi.has_component("btl", "verbs") => None,
        Ok(open_mpi) => Some(open_mpi.complaints.split_whitespace().collect::<Vec<_>>().join(" ")),
        Err(error) => Some(format!("{error:#}")),
    }
}

/// Whether a framework's list, such as `self,tcp` or `^ucx`, lets a component run.
fn allows(list: &str, component: &str) -> bool {
    let is_listed = list.trim_start_matches('^').split(',').any(|name| name == component);
    list.is_empty() || is_listed != list.starts_with('^')
}

/// Says what would carry messages under the present settings. `ports` are the usable ones.
pub fn examine_choice(
    open_mpi: &OpenMpi,
    sources: &Sources,
    ports: &[String],
    report: &mut Report,
) {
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
    }
    let runs =
        |framework, name| open_mpi.has_component(framework, name) && allows(list(framework), name);
    match rival_pml(open_mpi, runs, ports) {
        Some(rival) => {
            let text = format!("with {}, {rival}, and it uses no BTL", setting("pml"));
            object("PML", "pml", text, "--mca pml ob1");
        }
        None => report.ok("PML", "ob1 would win"),
    }
}

/// Follows the components' default priorities: ucx, then cm over an MTL, then ob1.
fn rival_pml(
    open_mpi: &OpenMpi,
    runs: impl Fn(&'static str, &'static str) -> bool,
    ports: &[String],
) -> Option<&'static str> {
    let has_device = |start: &str| ports.iter().any(|port| port.starts_with(start));
    let mut ucx_devices = open_mpi.parameter("pml_ucx_devices").unwrap_or("any").split(',');
    let ucx_wants_it = ucx_devices.any(|it| it == "any" || has_device(it.trim_end_matches('*')));
    let cm = runs("pml", "cm");
    if runs("pml", "ucx") && ucx_wants_it {
        Some("ucx would win")
    } else if cm && runs("mtl", "psm2") && has_device("hfi1") {
        Some("cm over psm2 would win")
    } else if cm && runs("mtl", "psm") && has_device("qib") {
        Some("cm over psm would win")
    } else if cm && runs("mtl", "ofi") && !ports.is_empty() {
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
