//! An MPI job, and the `mpirun` command that it becomes on each kind of bed.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use crate::bed::{Bed, Kind};
use crate::command::{Command, text};
use crate::guest::NAMES;
use crate::launch::COMPONENT_PATH;
use crate::open_mpi::OpenMpi;
use crate::running::{Output, Running};

#[derive(Clone, Debug)]
enum Plugin {
    Built,
    At(PathBuf),
    Absent,
}

/// Two unbound ranks over `--mca pml ob1 --mca btl self,verbs`, until told otherwise.
/// On a bed of two hosts the first half of the ranks, rounded up, run on the first.
#[derive(Clone, Debug)]
#[must_use]
pub struct Job {
    mpi: OpenMpi,
    mpirun: Command,
    program: Vec<String>,
    ranks: usize,
    binding: String,
    plugin: Plugin,
    /// `None` withholds a default.
    parameters: BTreeMap<String, Option<String>>,
    environment: BTreeMap<String, String>,
}

impl Job {
    pub fn new(mpi: &OpenMpi, program: impl AsRef<OsStr>) -> Self {
        Self {
            mpi: mpi.clone(),
            mpirun: mpi.command("mpirun"),
            program: vec![text(program)],
            ranks: 2,
            binding: "none".into(),
            plugin: Plugin::Built,
            parameters: BTreeMap::new(),
            environment: BTreeMap::new(),
        }
    }

    pub fn ranks(mut self, ranks: usize) -> Self {
        self.ranks = ranks;
        self
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.program.extend(args.into_iter().map(text));
        self
    }

    /// Starts each rank through a command such as `valgrind`.
    pub fn through(mut self, wrapper: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.program.splice(..0, wrapper.into_iter().map(text));
        self
    }

    /// Loads a library into each rank, ahead of any that the bed loads.
    pub fn preload(self, library: impl AsRef<OsStr>) -> Self {
        self.through(["sh", "-c", r#"LD_PRELOAD="$0 ${LD_PRELOAD-}" exec "$@""#, &text(library)])
    }

    /// Sets an MCA parameter, replacing any earlier value or default.
    pub fn mca(mut self, name: &str, value: impl ToString) -> Self {
        self.parameters.insert(name.into(), Some(value.to_string()));
        self
    }

    /// Leaves an MCA parameter to Open MPI, where the job would give it a default.
    pub fn without_mca(mut self, name: &str) -> Self {
        self.parameters.insert(name.into(), None);
        self
    }

    /// Sets `btl_verbs_NAME`.
    pub fn verbs(self, name: &str, value: impl ToString) -> Self {
        self.mca(&format!("btl_verbs_{name}"), value)
    }

    /// Has the ranks print what `Output::summary` reads.
    pub fn summary(self) -> Self {
        self.verbs("summary", 1)
    }

    /// Sets a variable in the ranks' environment.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.insert(name.into(), text(value));
        self
    }

    /// Sets a variable in the environment of `mpirun` itself.
    pub fn mpirun_env(mut self, name: &str, value: &str) -> Self {
        self.mpirun = self.mpirun.env(name, value);
        self
    }

    /// More options for `mpirun` itself, such as `--tune FILE`.
    pub fn mpirun_args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.mpirun = self.mpirun.args(args);
        self
    }

    /// The value of `--bind-to`.
    pub fn bind_to(mut self, binding: &str) -> Self {
        self.binding = binding.into();
        self
    }

    /// Loads the components in `directory` instead of building the plug-in.
    pub fn components_in(mut self, directory: impl Into<PathBuf>) -> Self {
        self.plugin = Plugin::At(directory.into());
        self
    }

    /// Neither builds the plug-in nor points Open MPI at it.
    pub fn without_plugin(mut self) -> Self {
        self.plugin = Plugin::Absent;
        self
    }

    /// See [`Command::time_limit`].
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.mpirun = self.mpirun.time_limit(limit);
        self
    }

    /// See [`Command::current_dir`].
    pub fn current_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.mpirun = self.mpirun.current_dir(directory);
        self
    }

    /// See [`Command::as_user`].
    pub fn as_user(mut self, memlock_bytes: u64) -> Self {
        self.mpirun = self.mpirun.as_user(memlock_bytes);
        self
    }

    pub fn start<'bed>(&self, bed: &'bed Bed) -> Result<Running<'bed>> {
        bed.start(&self.to_command(bed)?)
    }

    /// An error means that the bed failed. A failure of the job is in the output.
    pub fn run(&self, bed: &Bed) -> Result<Output> {
        self.start(bed)?.wait()
    }

    fn to_command(&self, bed: &Bed) -> Result<Command> {
        let mut mpirun = self.mpi.prepare_launch(self.mpirun.clone(), bed)?;
        mpirun = mpirun.args(["-n", &self.ranks.to_string(), "--oversubscribe"]);
        mpirun = mpirun.args(["--bind-to", &self.binding]);
        if let Some([first, second]) = two_hosts(bed) {
            let slots = self.ranks.div_ceil(2);
            mpirun = mpirun.args(["--host", &format!("{first}:{slots},{second}:{slots}")]);
        }

        let mut parameters = self.default_parameters(bed)?;
        parameters.extend(self.parameters.clone());
        if let Some(Some(path)) = parameters.remove(COMPONENT_PATH) {
            mpirun = self.mpi.set_component_path(mpirun, &path, bed)?;
        }
        for (name, value) in parameters {
            mpirun = mpirun.args(value.iter().flat_map(|value| ["--mca", &name, value]));
        }
        for (name, value) in &self.environment {
            mpirun = mpirun.args(["-x", &format!("{name}={value}")]);
        }
        Ok(mpirun.args(&self.program))
    }

    fn default_parameters(&self, bed: &Bed) -> Result<BTreeMap<String, Option<String>>> {
        let in_two_guests = two_hosts(bed) == Some(NAMES);
        let ranks_per_machine = self.ranks.div_ceil(if in_two_guests { 2 } else { 1 });
        let crowded = ranks_per_machine > bed.cpus();
        let mut defaults = vec![
            ("pml", "ob1".into()),
            ("btl", "self,verbs".into()),
            ("btl_tcp_if_include", if in_two_guests { "net0" } else { "lo" }.into()),
            ("mpi_yield_when_idle", u8::from(crowded).to_string()),
        ];
        let components = match &self.plugin {
            Plugin::Built => self.mpi.plugin()?.parent().map(Into::into),
            Plugin::At(directory) => Some(directory.clone()),
            Plugin::Absent => None,
        };
        if let Some(directory) = components {
            defaults.push((COMPONENT_PATH, format!("{}:SYSTEM_DEFAULT", text(directory))));
        }
        Ok(defaults.into_iter().map(|(name, value)| (name.into(), Some(value))).collect())
    }
}

/// The names by which `mpirun` knows a bed's two hosts.
fn two_hosts(bed: &Bed) -> Option<[&'static str; 2]> {
    match &bed.kind {
        Kind::Guests { options, .. } if options.two => Some(NAMES),
        Kind::Adapter { options, .. } if options.two_daemons => Some(["127.0.0.2", "127.0.0.3"]),
        _ => None,
    }
}
