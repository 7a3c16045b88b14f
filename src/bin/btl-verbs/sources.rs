//! The parameters that a job would see, from every place that Open MPI takes them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};
use mca_btl_verbs::settings::file::{self, ENVIRONMENT_PREFIX, Item, Style};
use mca_btl_verbs::settings::{self, Given, Settings};

use crate::open_mpi::{OpenMpi, user_directory};

/// The options that `mpirun` has for settings.
#[derive(clap::Args)]
pub struct Arguments {
    /// Set an MCA parameter, as for mpirun
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    mca: Vec<String>,
    /// Read MCA parameters from these files, as for mpirun
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    pub tune: Vec<PathBuf>,
}

impl Arguments {
    /// Of a name that is repeated, the last value counts.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.mca.chunks_exact(2).map(|pair| (pair[0].as_str(), pair[1].as_str()));
        pairs.collect::<BTreeMap<_, _>>().into_iter()
    }
}

#[derive(Default)]
pub struct Sources {
    values: BTreeMap<String, Given>,
    /// The names that the site's override file sets.
    forced: Vec<String>,
    /// The places of lines that Open MPI cannot parse.
    pub unreadable: Vec<String>,
    /// The places of `name = value` lines in `--tune` files, which Open MPI 5 refuses.
    pub tuned_by_assignment: Vec<String>,
}

impl Sources {
    /// Without an Open MPI, the site's files are unknown and only the user's is read.
    pub fn gather(arguments: &Arguments, open_mpi: Option<&OpenMpi>) -> Result<Self> {
        let users_file = || user_directory().map(|home| home.join("mca-params.conf"));
        let files = open_mpi.map_or_else(|| Vec::from_iter(users_file()), OpenMpi::parameter_files);
        // From the weakest source to the strongest. Open MPI, too, skips its own unreadable files.
        let mut this = Self::default();
        for path in files.iter().rev() {
            this.add_file(path).ok();
        }
        // Open MPI keeps quotes and trailing comments in a value, which spoils these lists.
        for name in ["pml", "btl"] {
            let as_read = open_mpi.and_then(|open_mpi| open_mpi.parameter(name));
            if let Some((given, value)) = this.values.get_mut(name).zip(as_read) {
                given.value = value.into();
            }
        }
        for path in arguments.tune.iter().rev() {
            let assignments =
                this.add_file(path).with_context(|| format!("cannot read {}", path.display()))?;
            this.tuned_by_assignment.extend(assignments);
        }
        for (variable, value) in env::vars_os() {
            if let Some(name) = variable.to_string_lossy().strip_prefix(ENVIRONMENT_PREFIX) {
                this.set(name, &value.to_string_lossy(), "environment".into());
            }
        }
        for (name, value) in arguments.parameters() {
            this.set(name, value, "command line".into());
        }
        if let Some(path) = open_mpi.and_then(OpenMpi::override_file) {
            this.add_file(&path).ok();
            this.forced = settings::names_in_file(&path);
        }
        Ok(this)
    }

    /// Returns the places of its `name = value` lines.
    fn add_file(&mut self, path: &Path) -> io::Result<Vec<String>> {
        let mut assignments = Vec::new();
        for line in file::read(path)? {
            let place = format!("{}:{}", path.display(), line.number);
            match (line.item, line.style) {
                (Item::Unreadable(_), _) | (Item::Parameter { .. }, Style::Shell) => {
                    self.unreadable.push(place);
                }
                (Item::Parameter { name, value }, style) => {
                    assignments.extend((style == Style::Assignment).then(|| place.clone()));
                    self.set(&name, &value, place);
                }
                _ => {}
            }
        }
        Ok(assignments)
    }

    pub fn set(&mut self, name: &str, value: &str, origin: String) {
        self.values.insert(name.into(), Given { value: value.into(), origin });
    }

    pub fn get(&self, name: &str) -> Option<&Given> {
        self.values.get(name)
    }

    pub fn all(&self) -> &BTreeMap<String, Given> {
        &self.values
    }

    pub fn is_forced(&self, name: &str) -> bool {
        self.forced.iter().any(|forced| forced == name)
    }

    pub fn resolve(&self) -> Result<Settings, settings::Error> {
        settings::resolve(|name| self.get(name).cloned())
    }
}
