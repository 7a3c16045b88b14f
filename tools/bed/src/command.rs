//! A command for a bed to run, and the shell script that it becomes.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use crate::cache::script;

/// One of a bed's machines. Only a bed of two guests has a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    First,
    Second,
}

/// A program, its arguments and its surroundings. In a guest it starts as root, with unlimited
/// memlock and with only `PATH` and `HOME` from this process's environment.
#[derive(Clone, Debug)]
#[must_use]
pub struct Command {
    pub(crate) words: Vec<String>,
    pub(crate) environment: BTreeMap<String, String>,
    pub(crate) host: Host,
    pub(crate) time_limit: Duration,
    pub(crate) directory: Option<PathBuf>,
    pub(crate) tree: Option<PathBuf>,
    pub(crate) private_network: bool,
    pub(crate) user_memlock_bytes: Option<u64>,
}

pub(crate) fn text(word: impl AsRef<OsStr>) -> String {
    word.as_ref().to_string_lossy().into_owned()
}

impl Command {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self {
            words: vec![text(program)],
            environment: BTreeMap::new(),
            host: Host::First,
            time_limit: Duration::from_secs(120),
            directory: None,
            tree: None,
            private_network: false,
            user_memlock_bytes: None,
        }
    }

    /// A shell script that stops at its first failure.
    pub fn shell(script: &str) -> Self {
        Self::new("sh").args(["-ec", script])
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.words.extend(args.into_iter().map(text));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.insert(name.into(), text(value));
        self
    }

    pub fn on(mut self, host: Host) -> Self {
        self.host = host;
        self
    }

    /// Two minutes unless set. The command then gets SIGTERM, and SIGKILL 5 s later.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = limit;
        self
    }

    /// This process's own unless set.
    pub fn current_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.directory = Some(directory.into());
        self
    }

    /// Runs as an ordinary user who may lock only so much memory. For guests.
    pub fn as_user(mut self, memlock_bytes: u64) -> Self {
        self.user_memlock_bytes = Some(memlock_bytes);
        self.env("HOME", "/tmp")
    }

    /// The words that enter namespaces and give up root.
    fn wrapper(&self) -> Vec<String> {
        let mut words = Vec::new();
        if self.private_network {
            words.push(text(script("private-network.sh")));
        }
        if let Some(tree) = &self.tree {
            words.extend([text(script("enter-tree.sh")), text(tree)]);
        }
        if let Some(bytes) = self.user_memlock_bytes {
            words.extend(["prlimit".into(), format!("--memlock={bytes}")]);
            words.extend(["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"].map(text));
        }
        words
    }

    /// A script that runs the command and leaves its output and status in the files `record.*`.
    pub(crate) fn to_script(&self, record: &Path) -> Result<String> {
        let directory = self.directory.clone().map_or_else(env::current_dir, Ok)?;
        let mut words = vec![
            text(script("supervise.sh")),
            text(record),
            self.time_limit.as_secs_f64().to_string(),
            "env".into(),
            format!("--chdir={}", text(directory)),
            format!("PATH={}:/usr/sbin:/sbin", env::var("PATH")?),
            format!("HOME={}", text(env::home_dir().unwrap_or_default())),
            // So that a daemon which mpirun starts in the other guest is wrapped alike.
            format!("BED_WRAPPER={}", shell_words::join(self.wrapper())),
        ];
        words.extend(self.environment.iter().map(|(name, value)| format!("{name}={value}")));
        words.extend(self.wrapper());
        words.extend(self.words.iter().cloned());
        Ok(format!("exec {}\n", shell_words::join(words)))
    }
}
