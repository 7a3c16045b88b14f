//! The kinds of bed, behind one way to run commands.

use std::path::{Path, PathBuf};
use std::{fmt, fs, thread};

use anyhow::{Context, Result, ensure};

use crate::cache::build_release;
use crate::command::{Command, Host, text};
use crate::guest::{Driver, Guest, Guests};
use crate::running::{Output, Running};
use crate::scratch::Scratch;

const ADAPTER_LIBRARY: &str = "libsoftware_adapter.so";

/// How the software adapter is to behave.
#[derive(Clone, Copy, Debug)]
pub struct Adapter {
    /// The family of adapters that it stands in for, by its driver's name.
    pub profile: &'static str,
    /// Whether it places a write's bytes in order, if its family does. If not, it scrambles them.
    pub in_order: bool,
    /// Whether it says so when it does. Only mlx5's driver makes that promise.
    pub promises_order: bool,
    /// Splits a job between two daemons. Open MPI then takes them for two nodes, and one-sided
    /// traffic crosses the device instead of shared memory.
    pub two_daemons: bool,
}

impl Default for Adapter {
    fn default() -> Self {
        Self { profile: "mlx5", in_order: true, promises_order: true, two_daemons: false }
    }
}

pub(crate) enum Kind {
    Native,
    Adapter { options: Adapter, fabrics: Scratch },
    Guests { options: Guests, running: Vec<Guest> },
}

/// Somewhere to run commands. `Display` describes it, for labelling figures.
pub struct Bed {
    pub(crate) kind: Kind,
    scratch: Scratch,
}

/// The name of a device of the host's that has an active port.
pub(crate) fn active_host_device() -> Option<String> {
    let entries = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
    let is_active = |port: fs::DirEntry| {
        fs::read_to_string(port.path().join("state")).is_ok_and(|state| state.contains("ACTIVE"))
    };
    // A container can show its host's devices in sysfs without granting them.
    entries(Path::new("/dev/infiniband")).next()?;
    entries(Path::new("/sys/class/infiniband"))
        .find(|device| entries(&device.path().join("ports")).any(is_active))
        .map(|device| text(device.file_name()))
}

impl Bed {
    /// The host as it is, with whatever devices it has, or none.
    pub fn native() -> Result<Self> {
        Ok(Self { kind: Kind::Native, scratch: Scratch::new("/tmp")? })
    }

    /// The host if it has an active RDMA port, and otherwise one guest with Soft-RoCE.
    pub fn host_or_guest() -> Result<Self> {
        match active_host_device() {
            Some(_) => Self::native(),
            None => Self::guests(&Guests::one()),
        }
    }

    pub fn guests(options: &Guests) -> Result<Self> {
        let scratch = Scratch::new("/tmp")?;
        let running = options.boot(&scratch).context("the guest bed cannot start")?;
        Ok(Self { kind: Kind::Guests { options: options.clone(), running }, scratch })
    }

    /// The host with the software adapter preloaded. Each command gets a fabric of its own,
    /// unless it sets `SOFTWARE_ADAPTER_DIR`.
    pub fn adapter(options: Adapter) -> Result<Self> {
        let scratch = Scratch::new("/tmp")?;
        // LD_PRELOAD cannot name a path with spaces.
        let library = build_release(&["software-adapter"], ADAPTER_LIBRARY)?;
        std::os::unix::fs::symlink(library, scratch.path().join(ADAPTER_LIBRARY))?;
        Ok(Self { kind: Kind::Adapter { options, fabrics: Scratch::new("/dev/shm")? }, scratch })
    }

    /// Starts a command and leaves it running.
    pub fn start(&self, command: &Command) -> Result<Running<'_>> {
        let mut command = command.clone();
        for (name, value) in self.device_environment()? {
            command.environment.entry(name.into()).or_insert(value);
        }
        Running::start(&command, self.guest(command.host)?, self.scratch.fresh_name())
    }

    /// An error means that the bed failed. A failure of the command is in the output.
    pub fn run(&self, command: &Command) -> Result<Output> {
        self.start(command)?.wait()
    }

    /// Runs a shell script that must succeed, and returns what it printed.
    pub fn shell(&self, host: Host, script: &str) -> Result<String> {
        Ok(self.run(&Command::shell(script).on(host))?.checked()?.stdout)
    }

    /// Stops a guest as a power cut would: its twin is told nothing.
    pub fn kill(&self, host: Host) -> Result<()> {
        self.guest(host)?.context("only a guest can be killed")?.kill();
        Ok(())
    }

    /// A new, empty directory that this process and the bed's commands share, at the same path.
    /// A guest's writes anywhere else stay in that guest.
    pub fn fresh_directory(&self) -> Result<PathBuf> {
        self.scratch.fresh_directory()
    }

    /// How many ranks can spin at once on each of the bed's machines.
    pub fn cpus(&self) -> usize {
        match &self.kind {
            Kind::Guests { options, .. } => options.cpus,
            _ => thread::available_parallelism().map_or(1, usize::from),
        }
    }

    /// The variables that give a process the bed's device.
    pub(crate) fn device_environment(&self) -> Result<Vec<(&'static str, String)>> {
        let Kind::Adapter { options, fabrics } = &self.kind else {
            return Ok(Vec::new());
        };
        Ok(vec![
            ("LD_PRELOAD", text(self.scratch.path().join(ADAPTER_LIBRARY))),
            ("SOFTWARE_ADAPTER_DIR", text(fabrics.fresh_directory()?)),
            ("SOFTWARE_ADAPTER_PROFILE", options.profile.into()),
            ("SOFTWARE_ADAPTER_IN_ORDER", if options.in_order { "" } else { "0" }.into()),
            ("SOFTWARE_ADAPTER_PROMISES_ORDER", u8::from(options.promises_order).to_string()),
        ])
    }

    fn guest(&self, host: Host) -> Result<Option<&Guest>> {
        let guest = match &self.kind {
            Kind::Guests { running, .. } => running.get(host as usize),
            _ => None,
        };
        ensure!(guest.is_some() || host == Host::First, "there is no second host in {self}");
        Ok(guest)
    }
}

impl fmt::Display for Bed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Native => match active_host_device() {
                Some(device) => write!(f, "this host, with the RDMA device {device}"),
                None => write!(f, "this host, with no RDMA device"),
            },
            Kind::Adapter { .. } => write!(f, "the software adapter (a model, not hardware)"),
            Kind::Guests { options, .. } => {
                let device = match options.driver {
                    Driver::Rxe => "Soft-RoCE",
                    Driver::Siw => "Soft-iWARP",
                };
                let guests = if options.two { "two QEMU guests" } else { "a QEMU guest" };
                write!(f, "{device} in {guests} (emulated, not hardware)")
            }
        }
    }
}
