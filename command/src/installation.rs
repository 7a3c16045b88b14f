//! Open MPI, the plug-in and the settings, as a rank on this host would find them.
//!
//! No parameter file is read here: `ompi_info` is asked, and from Open MPI 5 on, `mpirun` too.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use mca_btl_verbs::settings::{self, ENVIRONMENT_PREFIX, Given, Settings, dump};

use crate::open_mpi::{OpenMpi, Parameters, parameters_of_a_rank};
use crate::plugin::{COMPONENT_PATH, Plugin};

/// How Open MPI 4.1's `mpirun` passes on `--tune`.
const TUNE_FILES: &str = "mca_base_envar_file_prefix";

/// The options that `mpirun` has for settings.
#[derive(clap::Args)]
#[group(id = "settings")]
pub struct Arguments {
    /// Set an MCA parameter, as for mpirun
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    mca: Vec<String>,
    /// Read MCA parameters from these files, as for mpirun. Ready-made ones are in share/btl-verbs
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    tune: Vec<PathBuf>,
}

pub struct Installation {
    pub open_mpi: Result<OpenMpi>,
    /// `None` with no Open MPI.
    pub plugin: Option<Result<Plugin, String>>,
    /// Every setting under the plug-in's prefix or openib's.
    pub given: BTreeMap<String, Given>,
    pub mpirun_complaint: Option<String>,
    /// What `--mca` has set. Of a name that is repeated, the last value counts.
    options: Parameters,
    /// What `mpirun` sets in a rank's environment, where Open MPI would not find the same by itself.
    from_mpirun: Parameters,
    tune_files: String,
}

impl Installation {
    pub fn examine(arguments: &Arguments) -> Result<Self> {
        for file in &arguments.tune {
            fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        }
        let files: Vec<_> = arguments.tune.iter().map(|file| file.to_string_lossy()).collect();
        let pairs = arguments.mca.chunks_exact(2).map(|pair| (pair[0].clone(), pair[1].clone()));
        let options: Parameters = pairs.collect();
        let (plugin, given, mpirun_complaint, from_mpirun) = Default::default();
        let (open_mpi, tune_files) = (OpenMpi::query(&options), files.join(","));
        let mut this =
            Self { open_mpi, plugin, given, mpirun_complaint, options, from_mpirun, tune_files };

        let mut parameters = this.parameters_from_launch();
        let needs_query = !parameters.is_empty();
        parameters.extend(this.options.clone());
        if needs_query {
            this.open_mpi = OpenMpi::query(&parameters);
        }
        this.plugin = this.open_mpi.as_mut().ok().map(|it| Plugin::find(it, &parameters));
        this.given = this.gather(parameters);
        Ok(this)
    }

    fn tune_option(&self) -> Vec<String> {
        let words = ["--tune".into(), self.tune_files.clone()];
        words.into_iter().filter(|_| !self.tune_files.is_empty()).collect()
    }

    /// What a rank's environment would have beyond this one's.
    fn parameters_from_launch(&mut self) -> Parameters {
        let (has_tune, is_a_rank) =
            (!self.tune_files.is_empty(), env::var_os("PMIX_RANK").is_some());
        match &self.open_mpi {
            Ok(open_mpi) if open_mpi.is_5_or_later() && (has_tune || !is_a_rank) => {
                let ranks = parameters_of_a_rank(&self.tune_option());
                let mut ranks = ranks
                    .map_err(|it| self.mpirun_complaint = Some(format!("{it:#}")))
                    .unwrap_or_default();
                let known: BTreeMap<_, _> = open_mpi.given_to_plugin().collect();
                ranks.retain(|name, value| {
                    let known =
                        known.get(name).map(|it| it.value.as_str()).or(open_mpi.parameter(name));
                    known.map_or(!settings::names_in(name.as_bytes()).is_empty(), |known| {
                        known != value
                    })
                });
                self.from_mpirun = ranks.clone();
                ranks
            }
            _ => {
                has_tune.then(|| (TUNE_FILES.into(), self.tune_files.clone())).into_iter().collect()
            }
        }
    }

    /// With no plug-in to ask, files are left out.
    fn gather(&self, parameters: Parameters) -> BTreeMap<String, Given> {
        let variables = env::vars_os().filter_map(|(name, value)| {
            let name = name.to_str()?.strip_prefix(ENVIRONMENT_PREFIX)?.to_owned();
            Some((name, value.to_string_lossy().into_owned()))
        });
        let typed = variables
            .chain(parameters)
            .map(|(name, value)| (name, Given { value, origin: String::new() }));
        let mut all: BTreeMap<_, _> =
            typed.filter(|(name, _)| !settings::names_in(name.as_bytes()).is_empty()).collect();
        all.extend(self.open_mpi.iter().flat_map(OpenMpi::given_to_plugin));
        all.into_iter()
            .map(|(name, given)| (self.with_origin(&name, given), name))
            .map(|(it, name)| (name, it))
            .collect()
    }

    /// To Open MPI, all but files are the environment.
    fn with_origin(&self, name: &str, Given { value, origin }: Given) -> Given {
        let origin = match () {
            () if origin != dump::NO_FILE => origin,
            () if self.options.contains_key(name) => "command line".into(),
            () if !self.from_mpirun.contains_key(name) => "environment".into(),
            () if self.tune_files.is_empty() => "mpirun".into(),
            () => self.tune_files.clone(),
        };
        Given { value, origin }
    }

    /// One of Open MPI's own parameters, unless it has its default.
    pub fn setting(&self, name: &str) -> Option<Given> {
        Some(self.with_origin(name, self.open_mpi.as_ref().ok()?.given(name)?))
    }

    pub fn resolve(&self) -> Result<Settings, settings::Error> {
        settings::resolve(|name| self.given.get(name).cloned())
    }

    /// The words before the program's, for a job that finds the plug-in. It has the settings of the
    /// command line, unless they are among `parameters`.
    pub fn mpirun(&self, options: &[&str], parameters: &[(&str, &str)]) -> Vec<String> {
        let own = self.options.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let own = own
            .filter(|it| it.0 != COMPONENT_PATH && parameters.iter().all(|other| other.0 != it.0));
        let all =
            parameters.iter().copied().chain(own).flat_map(|(name, value)| ["--mca", name, value]);
        let mut words = vec!["mpirun".into()];
        words.extend(self.tune_option());
        words.extend(options.iter().copied().chain(all).map(String::from));
        let needed = self.plugin.iter().flatten().find_map(|plugin| plugin.needed_path.as_ref());
        let Some(path) = needed.or(self.options.get(COMPONENT_PATH)) else { return words };
        match self.open_mpi.as_ref().is_ok_and(OpenMpi::is_5_or_later) {
            // It would hand an `--mca` path to PMIx too, which then complains in every rank.
            true => {
                words.extend(["env".into(), format!("{ENVIRONMENT_PREFIX}{COMPONENT_PATH}={path}")])
            }
            false => words.extend(["--mca".into(), COMPONENT_PATH.into(), path.clone()]),
        }
        words
    }
}
