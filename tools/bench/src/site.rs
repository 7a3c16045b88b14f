//! Where the jobs run, and the `mpirun` command that every contender shares there.

use std::env;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use bed::{Adapter, Bed, Guests, OpenMpi, Output};

use crate::contender::{Contender, Lineup};
use crate::measure::{Kind, Pace};
use crate::probe;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Adapter,
    SoftRoce,
    Hosts([String; 2]),
}

impl Place {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Adapter => "adapter",
            Self::SoftRoce => "soft-roce",
            Self::Hosts(_) => "hosts",
        }
    }
}

/// An Open MPI, with the UCX and libfabric that are installed beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    Host,
    Debian13,
}

pub struct Site<'a> {
    pub stack: Stack,
    pub place: &'a Place,
    pub lineup: &'a Lineup,
    pub mpi: &'a OpenMpi,
    pub bed: Bed,
    /// The CPUs of ranks 0 and 1, or of their guest, where this program chooses them.
    pub cpus: Option<[usize; 2]>,
    /// Whether the hosts' devices are the kernel's software ones.
    has_software_devices: bool,
}

impl<'a> Site<'a> {
    pub fn open(
        stack: Stack,
        place: &'a Place,
        lineup: &'a Lineup,
        mpi: &'a OpenMpi,
    ) -> Result<Self> {
        let adapter = Adapter { promises_order: false, ..Adapter::default() };
        let (bed, cpus) = match place {
            Place::Adapter => (Bed::adapter(adapter)?, Some(probe::choose_cpus()?)),
            Place::SoftRoce => {
                let cpus = probe::choose_cpus()?;
                (probe::confine(cpus, || Bed::guests(&Guests::one()))?, Some(cpus))
            }
            Place::Hosts(_) => (Bed::native()?, None),
        };
        let mut site = Self { stack, place, lineup, mpi, bed, cpus, has_software_devices: false };
        if let Place::Hosts(hosts) = place {
            let list = mpi.command("mpirun").args(["-n", "2", "--host", &hosts.join(",")]);
            let listed = site.bed.run(&list.args(["ls", "/sys/class/infiniband"]))?.checked();
            let devices = listed.context("cannot list the RDMA devices of HOSTS")?.stdout;
            let is_software = |name: &str| name.starts_with("rxe") || name.starts_with("siw");
            site.has_software_devices = devices.lines().all(is_software);
        }
        Ok(site)
    }

    /// What its files are called.
    pub fn name(&self) -> String {
        self.place.name().to_owned() + if self.stack == Stack::Debian13 { "-debian13" } else { "" }
    }

    pub fn contenders(&self) -> impl Iterator<Item = Contender> + Clone + use<> {
        let is_adapter = *self.place == Place::Adapter;
        Contender::ALL.into_iter().filter(move |&c| is_adapter || c != Contender::VerbsPromised)
    }

    pub fn pace(&self) -> Pace {
        let is_slow = *self.place == Place::SoftRoce || self.has_software_devices;
        if is_slow { Pace::Emulated } else { Pace::Native }
    }

    /// A kernel's software device needs the CPUs that the ranks would spin on, whoever drives it.
    pub fn ranks_yield(&self) -> bool {
        self.pace() == Pace::Emulated
    }

    /// Says what kind of device it is, for every table and plot.
    pub fn label(&self) -> String {
        let bed = match self.place {
            Place::Hosts([first, second]) if self.has_software_devices => {
                format!("{first} and {second} (software devices, not hardware)")
            }
            Place::Hosts([first, second]) => format!("{first} and {second}"),
            Place::Adapter => format!("{}, promising no order", self.bed),
            Place::SoftRoce => self.bed.to_string(),
        };
        format!("{bed}, under Open MPI {}", self.mpi.version())
    }

    /// Runs two ranks of a program. An error means that the bed failed, not the job.
    pub fn run(
        &self,
        contender: Contender,
        kind: Kind,
        program: &Path,
        arguments: &[String],
    ) -> Result<Output> {
        let mut mpirun = self.mpi.command("mpirun").time_limit(Duration::from_secs(45));
        mpirun = match self.place {
            Place::Hosts(hosts) => mpirun.args(["--host", &hosts.join(",")]).args(forwarded()),
            // Only between daemons does Open MPI leave shared memory out of one-sided traffic.
            Place::Adapter if kind.is_one_sided() => {
                self.mpi.prepare_launch(mpirun, &self.bed)?.args(["--host", "127.0.0.2,127.0.0.3"])
            }
            _ => self.mpi.prepare_launch(mpirun, &self.bed)?,
        };
        let yields = u8::from(self.ranks_yield()).to_string();
        mpirun = mpirun.args(["-n", "2", "--mca", "mpi_yield_when_idle", &yields]);
        if kind == Kind::LatencyMt {
            // OSU 7.4's program ends without MPI_Finalize.
            mpirun = mpirun.env("OMPI_MCA_orte_allowed_exit_without_sync", "1");
            mpirun = mpirun.env("PRTE_MCA_prte_allowed_exit_without_sync", "1");
        }
        if let Some(path) = self.lineup.component_path(contender, self.place) {
            mpirun = self.mpi.set_component_path(mpirun, &path, &self.bed)?;
        }
        for (name, value) in self.lineup.settings(contender, self.place, kind) {
            mpirun = if name.starts_with(char::is_uppercase) {
                mpirun.args(["-x", &format!("{name}={value}")])
            } else {
                mpirun.args(["--mca", name, value])
            };
        }

        let scripts = bed::workspace().join("tools/bench/scripts");
        mpirun = match self.cpus.filter(|_| *self.place == Place::Adapter) {
            Some(cpus) => mpirun
                .env("SOFTWARE_ADAPTER_STATS", "1")
                .args(["--bind-to", "none"])
                .arg(scripts.join("pin-rank.sh"))
                .args(cpus.map(|cpu| cpu.to_string())),
            None => mpirun.args(["--bind-to", "core"]).arg(scripts.join("count-packets.sh")),
        };
        self.bed.run(&mpirun.arg(program).args(arguments))
    }
}

/// The options that pass the user's settings of UCX and libfabric on to other hosts.
fn forwarded() -> impl Iterator<Item = String> {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let is_peers = |name: &String| name.starts_with("UCX_") || name.starts_with("FI_");
    names.filter(is_peers).flat_map(|name| ["-x".into(), name])
}
