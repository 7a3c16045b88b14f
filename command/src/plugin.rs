//! Where the plug-in is installed, and whether this Open MPI loads it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use mca_btl_verbs::settings::{BUILD_VARIABLE, PREFIX};

use crate::open_mpi::{OpenMpi, Parameters, one_line};

pub const COMPONENT_PATH: &str = "mca_base_component_path";
const FILE_NAME: &str = "mca_btl_verbs.so";
/// In every build of the plug-in, followed by a version and a NUL.
const MARKER: &str = "btl-verbs built for Open MPI ";

pub struct Plugin {
    pub description: String,
    /// The component path that a job must be given, unless it finds the plug-in unaided.
    pub needed_path: Option<String>,
}

impl Plugin {
    fn loaded_by(open_mpi: &OpenMpi, needed_path: Option<String>) -> Option<Self> {
        let variable = format!("{PREFIX}{BUILD_VARIABLE}");
        let (file, version) = (open_mpi.help(&variable)?, open_mpi.parameter(&variable)?);
        Some(Self { description: format!("{file}, built for Open MPI {version}"), needed_path })
    }

    /// If Open MPI has not loaded it, looks on that one's path and where `make install` puts it.
    /// `open_mpi` is then replaced by its answer with the plug-in loaded.
    pub fn find(open_mpi: &mut OpenMpi, parameters: &Parameters) -> Result<Self, String> {
        if let Some(plugin) = Self::loaded_by(open_mpi, None) {
            return Ok(plugin);
        }
        let path = open_mpi.parameter(COMPONENT_PATH).unwrap_or_default().to_owned();
        let prefix = env::current_exe().ok().and_then(|it| Some(it.parent()?.parent()?.to_owned()));
        let mut directories =
            open_mpi.component_directories(&format!("{path}:SYSTEM_DEFAULT:USER_DEFAULT"));
        directories.extend(prefix.map(|prefix| prefix.join("lib/openmpi")));
        let mut reason = None;
        for directory in directories.iter().filter(|it| it.join(FILE_NAME).exists()) {
            // Of two files with one name, Open MPI takes the first.
            let path = format!("{}:SYSTEM_DEFAULT", directory.display());
            let mut parameters = parameters.clone();
            parameters.insert(COMPONENT_PATH.into(), path.clone());
            parameters.insert("mca_base_component_show_load_errors".into(), "1".into());
            let answer = OpenMpi::query(&parameters).map_err(|error| format!("{error:#}"))?;
            if let Some(plugin) = Self::loaded_by(&answer, Some(path)) {
                *open_mpi = answer;
                return Ok(plugin);
            }
            reason.get_or_insert_with(|| why_not_loaded(directory.join(FILE_NAME), &answer));
        }
        Err(reason.unwrap_or_else(|| format!("no {FILE_NAME} in {path}")))
    }
}

fn why_not_loaded(file: PathBuf, open_mpi: &OpenMpi) -> String {
    let (name, running) = (file.display(), open_mpi.version());
    let Some(version) = built_for(&file) else { return format!("{name} is no build of btl-verbs") };
    let build = format!("{name}, built for Open MPI {version}");
    if !version.split('.').take(2).eq(running.split('.').take(2)) {
        format!("{build}, but this is {running}")
    } else if open_mpi.complaints.contains("mca_btl_verbs") {
        format!("{build}, does not load: {}", one_line(&open_mpi.complaints))
    } else {
        format!(
            "{build}, is of another btl-verbs, or for an Open MPI that was configured differently"
        )
    }
}

fn built_for(file: &Path) -> Option<String> {
    String::from_utf8_lossy(&fs::read(file).ok()?).split(MARKER).skip(1).find_map(|rest| {
        let version = rest.split('\0').next()?;
        version.starts_with(|c: char| c.is_ascii_digit()).then(|| version.into())
    })
}
