//! All that the plug-in prints. A healthy job prints nothing unless it is asked to.

use std::io::{self, Write};
use std::net::Ipv6Addr;
use std::sync::{Mutex, Once, PoisonError};
use std::time::Duration;

use super::state::OpenMpi;
use super::{procs, sys};
use crate::protocol::Transport;
use crate::protocol::card::{Card, Name, Port};
use crate::protocol::counters::{COUNTERS, Counters};
use crate::protocol::fabric::Fabric;
use crate::protocol::fault::{Failure, Fault};
use crate::verbs::Verbs;

/// A copy of what Open MPI knows, which the helper thread and finalize can use.
#[derive(Clone, Default)]
pub struct Process {
    pub name: Name,
    pub host: String,
    pub job_size: usize,
    is_first_on_host: bool,
    is_verbose: bool,
}

static OWN: Mutex<Option<Process>> = Mutex::new(None);

pub fn identify() {
    // SAFETY: the runtime is up during init, and the host's name is its text.
    let process = unsafe {
        let own = sys::glue_own_process();
        Process {
            name: own.name.into(),
            host: sys::copy_text(own.host).unwrap_or_default(),
            job_size: own.job_size as usize,
            is_first_on_host: own.is_first_on_host,
            is_verbose: sys::glue_verbosity() > 0,
        }
    };
    *OWN.lock().unwrap_or_else(PoisonError::into_inner) = Some(process);
}

/// Nothing could free the copy once Open MPI has unloaded the plug-in.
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
fn exit() -> ! {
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

/// A shortage of locked memory is explained once, however many refusals it causes.
static SHORTAGE: Once = Once::new();

/// osc/rdma fails the window without saying why.
pub fn window_refused(bytes: usize, cached_bytes: usize, limit_bytes: Option<usize>) {
    SHORTAGE.call_once(|| {
        error(&format!(
            "{} cannot register {bytes} bytes for a window, with {cached_bytes} in use by other \
             transfers. {}",
            who(own_process().name),
            memlock_advice(limit_bytes),
        ));
    });
}

pub fn transfer_refused(bytes: usize, limit_bytes: Option<usize>) -> ! {
    SHORTAGE.call_once(|| {
        error(&format!(
            "{} cannot register {bytes} bytes for a put or get: its windows may have left too \
             little locked memory, or the buffer is of a kind that cannot be pinned. {}",
            who(own_process().name),
            memlock_advice(limit_bytes),
        ));
    });
    exit()
}

fn memlock_advice(limit_bytes: Option<usize>) -> String {
    limit_bytes.map_or("Locked memory is not limited.".into(), |bytes| {
        format!("The locked-memory limit is {bytes} bytes; `ulimit -l` raises it.")
    })
}

pub fn stall(period: Duration, state: &[String]) {
    let headline = format!("stalled: no RDMA traffic for {} s while in MPI", period.as_secs_f64());
    lines(&[&[headline], state].concat());
}

pub fn summary(transport: &Transport<Verbs, OpenMpi>, counters: &Counters) {
    let own = own_process();
    let prefix = format!("rank={} host={}", own.name.rank, own.host);
    let ports = transport.fabric().rails().iter().enumerate().map(|(rail, capabilities)| {
        let Port { number, gid, mtu_bytes, method, .. } = capabilities.port;
        let device = capabilities.name.rsplit_once(':').map_or("", |(device, _)| device);
        let (gid, bytes) = (Ipv6Addr::from(gid), transport.transferred_bytes(rail));
        format!(
            "{prefix} device={device} port={number} gid={gid} mtu={mtu_bytes} method={method} \
             rdma_bytes={bytes}"
        )
    });
    let counts = COUNTERS.iter().map(|it| format!(" {}={}", it.name, (it.read)(counters)));
    print(ports.chain([prefix.clone() + &counts.collect::<String>()]));
}
