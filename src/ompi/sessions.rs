//! Lets a job close its last MPI Session and open another on Open MPI 5.0, which has two faults.
//!
//! It leaves PMIx when the last session ends, and fences when the next one begins. The host's PMIx
//! server strikes a process that leaves from any fence under way, so a quicker process passes alone
//! and is one fence ahead for ever. [`SessionLock`] holds the quicker one back.
//!
//! The server also goes on giving out the first value that it got for a key of another host's
//! process. So each start has a key of its own, which [`restarts`] numbers.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{ffi::c_int, fs::File, thread, time::Duration};

use nix::fcntl::{FcntlArg, fcntl};

use super::{report, sys};

const PAUSE: Duration = Duration::from_millis(1);

static STARTS: AtomicU32 = AtomicU32::new(0);

/// Whether this is 5.0, and no process leaves its BTLs' start before all the job's have made theirs.
fn applies() -> bool {
    sys::GLUE_MAJOR == 5 && !sys::runtime().has_async_modex
}

/// Also for a start that steps aside, so that the whole job has one count.
pub fn count_start() {
    STARTS.fetch_add(applies().into(), Relaxed);
}

pub fn restarts() -> u32 {
    STARTS.load(Relaxed).saturating_sub(1)
}

/// A shared lock on a byte of the job's directory, held from the fence until the transport stops,
/// which is after the process has left PMIx. Closing the directory releases it, as does the
/// process's death, and a child inherits none. Open MPI removes a directory that it made itself,
/// so this works only where the launcher gives one, as `mpirun` does.
pub struct SessionLock(File);

impl SessionLock {
    /// A restart waits until no other process has it, as its fence would. A first start must not:
    /// a rank's child has the rank's name, and two singletons may have one job id.
    pub fn await_release() -> Option<Self> {
        // SAFETY: the runtime is up during init, and the result is null or its text.
        let directory = unsafe { sys::copy_text(sys::glue_job_directory()) };
        let is_needed = applies() && report::own_process().ranks_on_host > 1;
        let this = Self(File::open(directory.filter(|_| is_needed)?).ok()?);
        // A directory takes no write lock, so there is no call that waits.
        while restarts() > 0 && this.is_held_by_another() {
            thread::sleep(PAUSE);
        }
        Some(this)
    }

    /// For after the fence, which every process of the job reaches only once it has waited.
    pub fn hold(&self) {
        // A file system without locks leaves Open MPI as it is without the plug-in.
        _ = fcntl(&self.0, FcntlArg::F_SETLK(&byte_of_job(libc::F_RDLCK)));
    }

    fn is_held_by_another(&self) -> bool {
        let mut lock = byte_of_job(libc::F_WRLCK);
        fcntl(&self.0, FcntlArg::F_GETLK(&mut lock)).is_ok()
            && c_int::from(lock.l_type) != libc::F_UNLCK
    }
}

/// A launcher may give several jobs one directory.
fn byte_of_job(kind: c_int) -> libc::flock {
    libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: report::own_process().name.job.into(),
        l_len: 1,
        l_pid: 0,
    }
}
