//! The parameters that a job would see, from every place that Open MPI takes them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result};
use mca_btl_verbs::settings::file::{self, ENVIRONMENT_PREFIX, Item, Style};
use mca_btl_verbs::settings::{self, Given, Settings};

use crate::open_mpi::{OpenMpi, user_directory};
use crate::tune_file::{self, Reading};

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
    /// The places of lines in `--tune` files that Open MPI 5 would skip or cut short.
    pub misread: Vec<String>,
    /// Why Open MPI 5 would refuse the `--tune` files.
    pub refusals: Vec<String>,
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
        this.take_lists_as_read(open_mpi, |_, _| true);
        let mut tuned = Self::default();
        for path in arguments.tune.iter().rev() {
            let added = match open_mpi.is_some_and(OpenMpi::is_5_or_later) {
                true => this.add_tune_file_of_5(path, &mut tuned),
                false => this.add_file(path),
            };
            added.with_context(|| format!("cannot read {}", path.display()))?;
        }
        this.values.extend(tuned.values);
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
            this.take_lists_as_read(open_mpi, Self::is_forced);
        }
        Ok(this)
    }

    /// Open MPI keeps quotes and trailing comments in a value, which spoils these lists.
    fn take_lists_as_read(&mut self, open_mpi: Option<&OpenMpi>, only: fn(&Self, &str) -> bool) {
        for name in ["pml", "btl"] {
            let as_read = open_mpi.and_then(|it| it.parameter(name)).filter(|_| only(self, name));
            if let Some((given, value)) = self.values.get_mut(name).zip(as_read) {
                given.value = value.into();
            }
        }
    }

    fn add_file(&mut self, path: &Path) -> io::Result<()> {
        for line in file::read(path)? {
            let place = format!("{}:{}", path.display(), line.number);
            match (line.item, line.style) {
                (Item::Unreadable(_), _) | (Item::Parameter { .. }, Style::Shell) => {
                    self.unreadable.push(place);
                }
                (Item::Parameter { name, value }, _) => self.set(&name, &value, place),
                _ => {}
            }
        }
        Ok(())
    }

    /// The settings go to `tuned`, since these files must agree among themselves.
    fn add_tune_file_of_5(&mut self, path: &Path, tuned: &mut Self) -> io::Result<()> {
        let bytes = fs::read(path)?;
        for (line, number) in String::from_utf8_lossy(&bytes).split_inclusive('\n').zip(1..) {
            let place = format!("{}:{number}", path.display());
            let Reading::Accepted { parameters, is_as_meant } = tune_file::read_line(line) else {
                self.refusals.push(format!("it cannot parse {place}"));
                continue;
            };
            self.misread.extend((!is_as_meant).then(|| place.clone()));
            for (name, value) in parameters {
                if let Some(other) = tuned.get(name).filter(|other| other.value != value) {
                    self.refusals.push(format!("{} and {place} disagree on {name}", other.origin));
                }
                tuned.set(name, value, place.clone());
            }
        }
        Ok(())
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
