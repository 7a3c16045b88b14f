//! Printing, and who is printing. A healthy job prints nothing unless it is asked to.

use std::io::{self, Write};
use std::{sync::atomic::AtomicU32, sync::atomic::Ordering::Relaxed};

use super::sys;
use crate::{lock::Lock, protocol::Name};

/// A copy of what Open MPI knows, which the helper thread and finalize can use.
#[derive(Clone, Default)]
pub struct Process {
    pub name: Name,
    pub host: String,
    pub job_size: usize,
    pub ranks_on_host: usize,
    is_first_on_host: bool,
    pub is_verbose: bool,
}

static OWN: Lock<Option<Process>> = Lock::new(None);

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
    *OWN.lock() = Some(process);
}

/// So that a leak checker finds nothing of ours.
pub fn forget_identity() {
    *OWN.lock() = None;
}

pub fn own_process() -> Process {
    OWN.lock().clone().unwrap_or_default()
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

pub fn verbose(line: impl FnOnce() -> String) {
    if own_process().is_verbose {
        lines(&[line()]);
    }
}

pub fn warn(text: &str) {
    print([format!("warning: {text}")]);
}

pub fn warn_once_per_host(text: &str) {
    if own_process().is_first_on_host {
        warn(text);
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
