//! A command in progress, followed through the files that `supervise.sh` writes, and its outcome.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use anyhow::{Result, bail, ensure};

use crate::command::Command;
use crate::guest::Guest;
use crate::summary::Summary;

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How long past its time limit a command may take to die before its machine is taken for hung.
const GRACE: Duration = Duration::from_secs(30);

/// What `timeout` exits with when SIGTERM sufficed, and when it did not.
const TIMED_OUT: [i32; 2] = [124, 137];

/// What a finished command did. `Display` shows all of it, for a failing test's message.
#[derive(Clone, Debug)]
pub struct Output {
    pub command: String,
    /// As a shell gives it: 128 + N after signal N.
    pub status: i32,
    pub timed_out: bool,
    pub stdout: String,
    pub stderr: String,
    pub elapsed: Duration,
}

impl Output {
    pub fn success(&self) -> bool {
        self.status == 0
    }

    /// Makes a failure an error.
    pub fn checked(self) -> Result<Self> {
        ensure!(self.success(), "{self}");
        Ok(self)
    }

    /// What the ranks printed for `btl_verbs_summary`.
    pub fn summary(&self) -> Result<Summary> {
        Summary::parse(&self.stderr).map_err(|error| error.context(self.to_string()))
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, status, stdout, stderr, elapsed, .. } = self;
        let ending = if self.timed_out { "timed out" } else { "ended" };
        writeln!(f, "{command}\n{ending} with status {status} after {elapsed:.1?}")?;
        write!(f, "--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}

/// A command's supervisor on the host. It ends the command once its input closes, so on a drop
/// and on this process's death alike.
pub(crate) struct Supervisor(Child);

impl Supervisor {
    pub(crate) fn spawn(command: &Command, record: &Path) -> Result<Self> {
        let child = process::Command::new("sh")
            .arg("-c")
            .arg(format!("exec 3<&0; {}", command.to_script(record)?))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Ctrl-C must not take the supervisor before it has ended the command.
            .process_group(0)
            .spawn()?;
        Ok(Self(child))
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

pub(crate) enum Place<'bed> {
    Native { _supervisor: Supervisor },
    Guest(&'bed Guest),
}

/// A command that has been started. Dropping it ends the command.
#[must_use]
pub struct Running<'bed> {
    place: Place<'bed>,
    record: PathBuf,
    description: String,
    time_limit: Duration,
    started: Instant,
}

pub(crate) fn read_record(record: &Path, extension: &str) -> String {
    let bytes = fs::read(record.with_extension(extension)).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

pub(crate) fn status_of(record: &Path) -> Option<i32> {
    read_record(record, "status").strip_suffix('\n')?.parse().ok()
}

impl<'bed> Running<'bed> {
    pub(crate) fn start(
        command: &Command,
        guest: Option<&'bed Guest>,
        record: PathBuf,
    ) -> Result<Self> {
        let started = Instant::now();
        let place = match guest {
            Some(guest) => {
                guest.submit(&record.with_extension("sh"), &command.to_script(&record)?)?;
                Place::Guest(guest)
            }
            None => Place::Native { _supervisor: Supervisor::spawn(command, &record)? },
        };
        let description = command.words.join(" ");
        Ok(Self { place, record, description, time_limit: command.time_limit, started })
    }

    /// What the command has printed so far.
    pub fn stdout(&self) -> String {
        read_record(&self.record, "out")
    }

    pub fn stderr(&self) -> String {
        read_record(&self.record, "err")
    }

    pub fn is_finished(&self) -> bool {
        status_of(&self.record).is_some()
    }

    /// Waits until the command has printed `text` on either stream. Its ending first is an error.
    pub fn wait_for(&self, text: &str) -> Result<()> {
        loop {
            let status = status_of(&self.record);
            if self.stdout().contains(text) || self.stderr().contains(text) {
                return Ok(());
            }
            if let Some(status) = status {
                bail!("{text:?} was never printed by {}", self.output(status));
            }
            self.pause()?;
        }
    }

    /// An error means that the bed failed. A failure of the command is in the output.
    pub fn wait(self) -> Result<Output> {
        loop {
            if let Some(status) = status_of(&self.record) {
                return Ok(self.output(status));
            }
            self.pause()?;
        }
    }

    fn pause(&self) -> Result<()> {
        thread::sleep(POLL_INTERVAL);
        self.check_bed()
    }

    /// An error if the command's machine has died, or has hung past the command's time limit.
    pub fn check_bed(&self) -> Result<()> {
        if self.is_finished() {
            return Ok(());
        }
        let overdue = self.started.elapsed() > self.time_limit + GRACE;
        if let Place::Guest(guest) = self.place {
            ensure!(
                !overdue && guest.is_alive(),
                "the guest died or hung under {}\n{}{}{}",
                self.description,
                self.stdout(),
                self.stderr(),
                guest.last_words()
            );
        }
        ensure!(!overdue, "{} outlived its time limit", self.description);
        Ok(())
    }

    fn output(&self, status: i32) -> Output {
        let elapsed = self.started.elapsed();
        Output {
            command: self.description.clone(),
            status,
            timed_out: TIMED_OUT.contains(&status) && elapsed >= self.time_limit,
            stdout: self.stdout(),
            stderr: self.stderr(),
            elapsed,
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if let Place::Guest(guest) = self.place
            && !self.is_finished()
        {
            let pid = self.record.with_extension("pid");
            let pid = pid.display();
            let script = format!("until [ -s {pid} ]; do sleep 0.1; done; kill $(cat {pid})");
            // A guest that cannot be told is dead, and its commands with it.
            let _ = guest.submit(&self.record.with_extension("stop"), &script);
        }
    }
}
