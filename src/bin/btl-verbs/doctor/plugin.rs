//! Where the plug-in is installed, and whether this Open MPI would load it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::report::Report;
use crate::open_mpi::OpenMpi;

const FILE_NAME: &str = "mca_btl_verbs.so";
/// In every build of the plug-in, followed by a version and a NUL.
const MARKER: &str = "btl-verbs built for Open MPI ";
pub const COMPONENT_PATH: &str = "mca_base_component_path";
const REBUILD: &str = "Run `make install MPICC=PATH` with this Open MPI's mpicc.";

pub struct Plugin {
    file: PathBuf,
    built_for: Option<String>,
    /// Whether it is the one that Open MPI finds unaided.
    pub is_found: bool,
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
    pub fn component_path(&self) -> String {
        format!("{}:SYSTEM_DEFAULT", self.file.parent().unwrap_or(&self.file).display())
    }
}

/// Looks on Open MPI's component path, then where `make install PREFIX=` puts it.
pub fn find(open_mpi: &OpenMpi, report: &mut Report) -> Option<Plugin> {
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
