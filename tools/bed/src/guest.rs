//! QEMU guests with software RDMA devices.
//!
//! A guest is emulated, sees the host's files through a layer that is thrown away, and has no
//! link to anything but its twin. Link N is `netN`, with the address 198.18.N.1 in `guest-a` and
//! 198.18.N.2 in `guest-b`, and carries the device `rxeN` or `siwN`. Open MPI's daemons talk over
//! a link of their own, `control`, so that a fault on `netN` hits only the transport.

use std::io::{self, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use crate::cache::{self, built_by_script, script, workspace};
use crate::command::Command;
use crate::running::{POLL_INTERVAL, Running, Supervisor, read_record, status_of};
use crate::scratch::Scratch;

pub(crate) const NAMES: [&str; 2] = ["guest-a", "guest-b"];

const BOOT_ATTEMPTS: usize = 3;
const LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
const CONSOLE_TAIL_LINES: usize = 60;

const INITRD_SOURCES: [&str; 4] = [
    "scripts/guest-init.sh",
    "scripts/guest-serve.sh",
    "kernel/Kbuild",
    "kernel/stale_breakpoints.c",
];

/// Emulating AVX is slower than doing without.
const MACHINE: &str = "-accel tcg,thread=multi -cpu max,-avx,-avx2 -nodefaults -display none \
                       -no-reboot -nic none -device virtio-serial";

/// `guest-setup.sh` starts the other CPUs, and says why.
///
/// QEMU 7's `cmpxchg16b` can leave any bits in the flags, so the kernel does without it. Its allocator
/// would otherwise turn interrupts on under a lock now and then, and corrupt its lists.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 oops=panic mitigations=off maxcpus=1 \
                              tsc=reliable clocksource=tsc no_timer_check cryptomgr.notests \
                              init_on_alloc=0 norandmaps nokaslr audit=0 lsm=capability \
                              clearcpuid=cx16";

/// A guest reads the host's time-stamp counter. Left to calibrate that on a busy host, its kernel can
/// end up with a clock that runs many times too fast.
static TSC_KHZ: LazyLock<u128> = LazyLock::new(|| {
    let read = || (Instant::now(), time_stamp());
    let sample = |_| {
        let (start, first) = read();
        thread::sleep(Duration::from_millis(20));
        let (end, last) = read();
        u128::from(last - first) * 1_000_000 / (end - start).as_nanos()
    };
    let mut samples = [(); 3].map(sample);
    samples.sort_unstable();
    samples[1]
});

fn time_stamp() -> u64 {
    cfg_select! {
        // SAFETY: every x86-64 has the instruction.
        target_arch = "x86_64" => unsafe { std::arch::x86_64::_rdtsc() },
        _ => unimplemented!("guests need an x86-64 host"),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Driver {
    /// Soft-RoCE.
    Rxe,
    /// Soft-iWARP.
    Siw,
}

impl Driver {
    /// The kernel's name for it, and the stem of its devices' names.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rxe => "rxe",
            Self::Siw => "siw",
        }
    }
}

/// What to boot, as in `Guests { driver: Driver::Siw, ..Guests::two() }`.
#[derive(Clone, Debug)]
pub struct Guests {
    pub two: bool,
    pub driver: Driver,
    /// In each guest, each on a link of its own.
    pub devices: usize,
    /// Of the links. Soft-RoCE takes the largest RDMA MTU that fits.
    pub mtu_bytes: u32,
    /// In each guest.
    pub cpus: usize,
    pub memory_mib: u32,
}

impl Guests {
    pub fn one() -> Self {
        Self {
            two: false,
            driver: Driver::Rxe,
            devices: 1,
            mtu_bytes: 9000,
            cpus: 2,
            memory_mib: 4096,
        }
    }

    pub fn two() -> Self {
        Self { two: true, cpus: 1, ..Self::one() }
    }

    fn count(&self) -> usize {
        1 + usize::from(self.two)
    }

    pub(crate) fn boot(&self, scratch: &Scratch) -> Result<Vec<Guest>> {
        ensure!(
            (1..=16).contains(&self.devices),
            "a guest has 1 to 16 devices, not {}",
            self.devices
        );
        let image = Image::build(self.driver)?;
        for _ in 1..BOOT_ATTEMPTS {
            match self.boot_once(&image, scratch) {
                Err(error) if error.to_string().contains("Kernel panic") => {
                    eprintln!("bed: booting again, because {error}");
                }
                outcome => return outcome,
            }
        }
        self.boot_once(&image, scratch)
    }

    fn boot_once(&self, image: &Image, scratch: &Scratch) -> Result<Vec<Guest>> {
        let wires = scratch.fresh_directory()?;
        let mut guests = Vec::new();
        for index in 0..self.count() {
            let qemu = self.qemu(image, scratch.path()).args(self.links(index, &wires));
            let guest = Guest::launch(qemu, scratch.fresh_name())?;
            while self.two && !wires.join(self.devices.to_string()).exists() {
                ensure!(guest.is_alive(), "QEMU did not start\n{}", guest.last_words());
                thread::sleep(POLL_INTERVAL);
            }
            guests.push(guest);
        }
        for (index, guest) in guests.iter().enumerate() {
            let setup = self.setup(index, image, scratch.path())?;
            Running::start(&setup, Some(guest), scratch.fresh_name())?.wait()?.checked()?;
        }
        Ok(guests)
    }

    fn qemu(&self, image: &Image, share: &Path) -> Command {
        let share = share.display();
        let export = "local,security_model=none,multidevs=remap";
        let libraries = |under| format!("{}/{under}/x86_64-linux-gnu", image.qemu.display());
        Command::new(image.qemu.join("usr/bin/qemu-system-x86_64"))
            .env("LD_LIBRARY_PATH", ["usr/lib", "lib"].map(libraries).join(":"))
            .args(MACHINE.split_whitespace())
            .args(["-smp", &self.cpus.to_string(), "-m", &self.memory_mib.to_string()])
            .arg("-kernel")
            .arg(&image.kernel)
            .arg("-initrd")
            .arg(&image.initrd)
            .args([
                "-append",
                &format!("{KERNEL_OPTIONS} tsc_early_khz={} share={share}", *TSC_KHZ),
            ])
            .args(["-virtfs", &format!("{export},mount_tag=host,path=/,readonly=on")])
            .args(["-virtfs", &format!("{export},mount_tag=share,path={share}")])
            .time_limit(LIFETIME)
    }

    /// QEMU's options for the control link and one link per device. The first guest listens.
    fn links(&self, index: usize, wires: &Path) -> Vec<String> {
        let links = if self.two { 1 + self.devices } else { 0 };
        let (listens, wires) = (if index == 0 { "on" } else { "off" }, wires.display());
        let options = |link| {
            [
                "-netdev".into(),
                format!(
                    "stream,id=n{link},server={listens},addr.type=unix,addr.path={wires}/{link}"
                ),
                "-device".into(),
                format!(
                    "virtio-net-pci,netdev=n{link},romfile=,mac=52:54:00:00:{link:02x}:0{index}"
                ),
            ]
        };
        (0..links).flat_map(options).collect()
    }

    fn setup(&self, index: usize, image: &Image, share: &Path) -> Result<Command> {
        let reachable = [cache::root()?, workspace().into(), env::current_dir()?];
        Ok(Command::new(script("guest-setup.sh"))
            .arg(NAMES[index])
            .args([index + 1, self.count()].map(|number| number.to_string()))
            .args([self.driver.name(), &self.devices.to_string(), &self.mtu_bytes.to_string()])
            .args(reachable.iter().flat_map(|path| path.ancestors()))
            .arg(share)
            .env("SIW_MODULE", image.siw_module.clone().unwrap_or_default())
            .time_limit(Duration::from_secs(240)))
    }
}

struct Image {
    /// The tree that QEMU is unpacked in.
    qemu: PathBuf,
    kernel: PathBuf,
    initrd: PathBuf,
    siw_module: Option<PathBuf>,
}

impl Image {
    fn build(driver: Driver) -> Result<Self> {
        let qemu = built_by_script("qemu", &[], ())?;
        let kernel = built_by_script("kernel", &[], ())?;
        let kbuild = (&kernel, fs::read(script("kbuild.sh"))?);
        let sources = INITRD_SOURCES.map(|file| fs::read(workspace().join("tools/bed").join(file)));
        let sources = sources.into_iter().collect::<io::Result<Vec<_>>>()?;
        let initrd = built_by_script("initrd", &[&kernel, &script("")], (&kbuild, sources))?;
        let siw_module = match driver {
            Driver::Rxe => None,
            Driver::Siw => Some(built_by_script("siw", &[&kernel], kbuild)?.join("siw.ko")),
        };
        Ok(Self { qemu, kernel: kernel.join("vmlinuz"), initrd: initrd.join("initrd"), siw_module })
    }
}

/// One running QEMU, whose standard output is the guest's console.
pub(crate) struct Guest {
    qemu: Mutex<Option<Supervisor>>,
    record: PathBuf,
    control: UnixStream,
}

impl Guest {
    fn launch(qemu: Command, record: PathBuf) -> Result<Self> {
        let socket = record.with_extension("socket");
        let listener = UnixListener::bind(&socket)?;
        listener.set_nonblocking(true)?;
        let qemu = qemu
            .args(["-serial", "stdio", "-chardev"])
            .arg(format!("socket,id=control,path={}", socket.display()))
            .args(["-device", "virtserialport,chardev=control"]);
        let qemu = Mutex::new(Some(Supervisor::spawn(&qemu, &record)?));
        loop {
            if let Ok((control, _)) = listener.accept() {
                return Ok(Self { qemu, record, control });
            }
            ensure!(
                status_of(&record).is_none(),
                "QEMU did not start: {}",
                read_record(&record, "err")
            );
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Has the guest start `script`, by way of `file` in the shared directory.
    pub(crate) fn submit(&self, file: &Path, script: &str) -> Result<()> {
        fs::write(file, script)?;
        // One write, so that lines from different threads do not mix.
        (&self.control)
            .write_all(format!("{}\n", file.display()).as_bytes())
            .with_context(|| format!("the guest is dead\n{}", self.last_words()))
    }

    pub(crate) fn is_alive(&self) -> bool {
        status_of(&self.record).is_none()
    }

    pub(crate) fn kill(&self) {
        self.qemu.lock().expect("nothing panics under this lock").take();
    }

    /// The end of the console, and whatever QEMU itself said.
    pub(crate) fn last_words(&self) -> String {
        let console = read_record(&self.record, "out");
        let lines: Vec<_> = console.lines().collect();
        let tail = lines[lines.len().saturating_sub(CONSOLE_TAIL_LINES)..].join("\n");
        format!("--- console\n{tail}\n--- QEMU\n{}", read_record(&self.record, "err"))
    }
}
