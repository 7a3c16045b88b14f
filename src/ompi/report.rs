//! All that the plug-in prints. A healthy job prints nothing unless it is asked to.

use std::io::{self, Write};
use std::net::Ipv6Addr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, Once, PoisonError};
use std::time::Duration;

use super::state::OpenMpi;
use super::{cache, procs, sys};
use crate::protocol::Transport;
use crate::protocol::card::{Card, Name, Port};
use crate::protocol::counters::{COUNTERS, Counters};
use crate::protocol::fabric::Fabric;
use crate::protocol::fault::{DeviceError, Failure, Fault};
use crate::rcache::Refusal;
use crate::verbs::{Verbs, memlock_limit_bytes};

/// A copy of what Open MPI knows, which the helper thread and finalize can use.
#[derive(Clone, Default)]
pub struct Process {
    pub name: Name,
    pub host: String,
    pub job_size: usize,
    pub ranks_on_host: usize,
    is_first_on_host: bool,
    is_verbose: bool,
}

static OWN: Mutex<Option<Process>> = Mutex::new(None);

/// Apart from `OWN`, whose lock a child may have inherited while it was held.
static PID: AtomicU32 = AtomicU32::new(0);

pub fn is_forked_child() -> bool {
    std::process::id() != PID.load(Relaxed)
}

pub fn identify() {
    PID.store(std::process::id(), Relaxed);
    // SAFETY: the runtime is up during init, and the host's name is its text.
    let process = unsafe {
        let own = sys::glue_own_process();
        Process {
            name: own.name.into(),
            host: sys::copy_text(own.host).unwrap_or_default(),
            job_size: own.job_size as usize,
            ranks_on_host: own.ranks_on_host as usize,
            is_first_on_host: own.is_first_on_host,
            is_verbose: sys::glue_verbosity() > 0,
        }
    };
    *OWN.lock().unwrap_or_else(PoisonError::into_inner) = Some(process);
}

/// So that a leak checker finds nothing of ours.
pub fn forget_identity() {
    *OWN.lock().unwrap_or_else(PoisonError::into_inner) = None;
}

pub fn own_process() -> Process {
    OWN.lock().unwrap_or_else(PoisonError::into_inner).clone().unwrap_or_default()
}

/// One write, so that ranks do not interleave. A closed stderr must not end the job.
pub fn print(lines: impl IntoIterator<Item = String>) {
    let text: String = lines.into_iter().map(|line| format!("btl_verbs: {line}\n")).collect();
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Prints lines that say which rank they are from.
pub fn lines(lines: &[String]) {
    let own = own_process();
    print(lines.iter().map(|line| format!("[rank {} on {}] {line}", own.name.rank, own.host)));
}

pub fn is_verbose() -> bool {
    own_process().is_verbose
}

pub fn verbose(line: impl FnOnce() -> String) {
    if is_verbose() {
        lines(&[line()]);
    }
}

pub fn warn_once_per_host(text: &str) {
    if own_process().is_first_on_host {
        print([format!("warning: {text}")]);
    }
}

pub fn error(text: &str) {
    print([format!("error: {text}")]);
}

pub fn die(text: &str) -> ! {
    error(text);
    exit()
}

/// Ends the process, and so the job. Exit handlers are skipped, since they may call MPI.
pub fn exit() -> ! {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // Not every stream, since another thread may hold one while it waits for input.
    // SAFETY: the C library's own stream.
    unsafe {
        libc::fflush(stdout);
        libc::_exit(1)
    }
}

fn who(name: Name) -> String {
    let own = own_process();
    let host = if name == own.name { own.host } else { procs::host_of(name) };
    let job = if name.job == own.name.job { "" } else { " of another job" };
    format!("rank {}{job} on {host}", name.rank)
}

fn list(ports: &[Port]) -> String {
    ports.iter().map(Port::to_string).collect::<Vec<_>>().join(" and ")
}

pub fn out_of_reach(peer: Name, fault: &Fault, ours: &Card, theirs: Option<&Card>) -> String {
    let their_ports =
        theirs.map(|card| format!(", port {}", list(&card.ports))).unwrap_or_default();
    let (us, our_ports, them) = (who(own_process().name), list(&ours.ports), who(peer));
    format!(
        "{us}, port {our_ports}, cannot use RDMA with {them}{their_ports}: {fault}. {}",
        fault.remedy()
    )
}

pub fn failure(failure: &Failure, ours: &Card) -> String {
    let Failure { peer, fault, rail, remote, ever_connected, .. } = failure;
    // A peer that only ever sent to this rank has not been introduced.
    let their_ports = match remote {
        Some(port) => port.to_string(),
        None => procs::fetch_card(*peer).map_or("unknown".into(), |card| list(&card.ports)),
    };
    let (verb, history) = match ever_connected {
        true => ("lost", "The pair had worked before."),
        false => ("cannot connect to", "The pair has never worked."),
    };
    let (us, our_port, them) = (who(own_process().name), ours.ports[*rail], who(*peer));
    format!(
        "{us}, port {our_port}, {verb} {them}, port {their_ports}: {fault}. {history} {}",
        fault.remedy()
    )
}

/// A refused registration is explained once, however many more it leads to.
static REFUSAL: Once = Once::new();

/// For memory that Open MPI cannot do without. It would fail or wait without saying why.
pub fn cannot_register(bytes: usize, what: &str, refusal: Refusal, charged_bytes: usize) {
    let advice = match (refusal, memlock_limit_bytes()) {
        (Refusal::Device(DeviceError { errno: libc::EFAULT | libc::EOPNOTSUPP, .. }), _) => {
            "Such memory cannot be pinned. If it is GPU memory, or a mapping of a device or of a \
             file on disk, copy it to ordinary memory first."
                .into()
        }
        (_, Some(limit_bytes)) => format!(
            "Transfers hold {charged_bytes} bytes, and windows may hold more. The locked-memory \
             limit is {limit_bytes} bytes; `ulimit -l` raises it."
        ),
        (_, None) => "Locked memory is not limited.".into(),
    };
    let us = who(own_process().name);
    REFUSAL.call_once(|| {
        error(&format!("{us} cannot register {bytes} bytes for {what}: {refusal}. {advice}"));
    });
}

pub fn stall(period: Duration, state: &[String]) {
    let headline = format!("stalled: no RDMA traffic for {} s while in MPI", period.as_secs_f64());
    lines(&[&[headline], state].concat());
}

pub fn summary(transport: &Transport<Verbs, OpenMpi>, counters: &Counters) {
    let own = own_process();
    let prefix = format!("rank={} host={}", own.name.rank, own.host);
    let cache = cache::describe();
    let ports = transport.fabric().rails().iter().enumerate().map(|(rail, capabilities)| {
        let Port { number, gid, mtu_bytes, method, .. } = capabilities.port;
        let device = capabilities.name.rsplit_once(':').map_or("", |(device, _)| device);
        let (gid, bytes) = (Ipv6Addr::from(gid), transport.transferred_bytes(rail));
        format!(
            "{prefix} device={device} port={number} gid={gid} mtu={mtu_bytes} method={method} \
             rdma_bytes={bytes} registration_cache={cache}"
        )
    });
    let counts = COUNTERS.iter().map(|it| format!(" {}={}", it.name, (it.read)(counters)));
    print(ports.chain([prefix.clone() + &counts.collect::<String>()]));
}
