//! A bed's temporary directory, which goes when it is dropped or when this process dies.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;

pub(crate) struct Scratch {
    path: PathBuf,
    names_given: AtomicU32,
    /// Waits for its input to close. A destructor would not run for a static, or after a signal.
    sweeper: Child,
}

impl Scratch {
    /// `parent` must be short and plain: the path goes into socket addresses and a kernel command line.
    pub(crate) fn new(parent: &str) -> Result<Self> {
        let path = tempfile::Builder::new().prefix("bed-").tempdir_in(parent)?.keep();
        let sweeper = Command::new("sh")
            .args(["-c", r#"read -r _; rm -rf "$0" || { sleep 6; rm -rf "$0"; }"#])
            .arg(&path)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Self { path, names_given: AtomicU32::new(0), sweeper })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn fresh_name(&self) -> PathBuf {
        let number = self.names_given.fetch_add(1, Ordering::Relaxed);
        self.path.join(number.to_string())
    }

    /// An empty directory that a guest's ordinary user can write in too.
    pub(crate) fn fresh_directory(&self) -> Result<PathBuf> {
        let directory = self.fresh_name();
        fs::create_dir(&directory)?;
        fs::set_permissions(&directory, Permissions::from_mode(0o1777))?;
        Ok(directory)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Waiting closes the sweeper's input first.
        let _ = self.sweeper.wait();
    }
}
