//! An installation of Open MPI, and what is built against it: C programs and the plug-in.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{env, fs, process};

use anyhow::{Context, Result};

use crate::cache::{self, built_by_script, cached, script, staged, stdout_of, workspace};
use crate::command::Command;

const C_FLAGS: [&str; 6] = ["-O2", "-g", "-Wall", "-Wextra", "-Werror", "-pthread"];

#[derive(Clone, Debug, Hash)]
enum Origin {
    Host,
    Tree(PathBuf),
    Prefix { source: Option<PathBuf> },
}

/// Clones share one build of the plug-in.
#[derive(Clone, Debug)]
pub struct OpenMpi {
    origin: Origin,
    mpicc: PathBuf,
    version: String,
    plugin: Arc<Mutex<Option<PathBuf>>>,
}

impl OpenMpi {
    /// The one that `MPICC` names, or else the one on the path.
    pub fn host() -> Result<Self> {
        let mpicc = env::var_os("MPICC").filter(|name| !name.is_empty());
        Self::new(Origin::Host, mpicc.unwrap_or("mpicc".into()).into())
    }

    /// Debian 13's Open MPI 5.0, in a tree that the first call downloads.
    pub fn debian13() -> Result<Self> {
        Self::in_debian("trixie")
    }

    /// The Open MPI 6.0 of Debian's testing, likewise.
    pub fn debian14() -> Result<Self> {
        Self::in_debian("forky")
    }

    fn in_debian(suite: &str) -> Result<Self> {
        let tree = built_by_script("debian", &[suite.as_ref()], suite)?;
        Self::new(Origin::Tree(tree), "/usr/bin/mpicc".into())
    }

    /// The one under `prefix`. If it lacks its internal headers, `source` is its source.
    pub fn at_prefix(prefix: &Path, source: Option<&Path>) -> Result<Self> {
        Self::new(Origin::Prefix { source: source.map(Into::into) }, prefix.join("bin/mpicc"))
    }

    fn new(origin: Origin, mpicc: PathBuf) -> Result<Self> {
        let mut this = Self { origin, mpicc, version: String::new(), plugin: Arc::default() };
        let banner = stdout_of(this.mpicc().arg("--showme:version"))?;
        let version = banner.split_once("Open MPI ").and_then(|(_, rest)| rest.split(' ').next());
        this.version = version.with_context(|| format!("not an Open MPI: {banner}"))?.into();
        Ok(this)
    }

    /// Such as "4.1.4".
    pub fn version(&self) -> &str {
        &self.version
    }

    /// The upstream version of a Debian package that is installed beside it.
    pub fn package_version(&self, package: &str) -> Option<String> {
        let mut query = process::Command::new("dpkg-query");
        if let Origin::Tree(tree) = &self.origin {
            query.arg("--admindir").arg(tree.join("var/lib/dpkg"));
        }
        query.args(["--show", "--showformat=${source:Upstream-Version}", package]);
        stdout_of(&mut query).ok().filter(|version| !version.is_empty())
    }

    /// Whether it launches with PRRTE, as Open MPI does from 5.0 on.
    pub fn is_5_or_later(&self) -> bool {
        !self.version.starts_with("4.")
    }

    /// A command that runs where this Open MPI is installed. A bare name that is also one of its
    /// tools, such as `ompi_info`, means that tool.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let tool = self.mpicc.with_file_name(&program);
        let mut command =
            Command::new(if tool.is_file() { tool.as_os_str() } else { program.as_ref() });
        if let Origin::Tree(tree) = &self.origin {
            command.tree = Some(tree.clone());
            // The host's own additions to the path would hide the tree's programs.
            command = command.env("PATH", "/usr/bin:/usr/sbin:/sbin");
            command = command.env("DPKG_ADMINDIR", tree.join("var/lib/dpkg"));
        }
        command
    }

    fn mpicc(&self) -> process::Command {
        let Origin::Tree(tree) = &self.origin else {
            let mut command = process::Command::new(&self.mpicc);
            if matches!(self.origin, Origin::Prefix { .. }) {
                // It may have been built with a compiler that is not here.
                command.env("OMPI_CC", "cc");
            }
            return command;
        };
        let mut command = process::Command::new(script("enter-tree.sh"));
        command.arg(tree).arg(&self.mpicc);
        command
    }

    /// Compiles one program, named for its first source, unless neither the sources nor the
    /// headers beside them have changed.
    pub fn compile(&self, sources: &[impl AsRef<Path>]) -> Result<PathBuf> {
        self.compile_with(sources, &[])
    }

    /// As `compile`, with more for the end of the compiler's command line.
    pub fn compile_with(&self, sources: &[impl AsRef<Path>], flags: &[&str]) -> Result<PathBuf> {
        let sources: Vec<&Path> = sources.iter().map(AsRef::as_ref).collect();
        let name = sources.first().and_then(|first| first.file_stem()).context("no C source")?;
        let inputs = (&self.origin, &self.mpicc, &self.version, flags, name, contents(&sources)?);
        let directory = cached("programs", inputs, |directory| {
            let mut mpicc = self.mpicc();
            mpicc.args(C_FLAGS).args(&sources).arg("-o").arg(directory.join(name));
            stdout_of(mpicc.args(flags).arg("-lm")).map(drop)
        })?;
        Ok(directory.join(name))
    }

    /// The plug-in built for this Open MPI, as `mca_btl_verbs.so`, alone in its directory.
    pub fn plugin(&self) -> Result<PathBuf> {
        let mut plugin = self.plugin.lock().expect("nothing panics under this lock");
        let built = plugin.clone().map_or_else(|| self.build_plugin(), Ok)?;
        Ok(plugin.insert(built).clone())
    }

    fn build_plugin(&self) -> Result<PathBuf> {
        let mut cargo = cache::cargo_build_release();
        let target = match &self.origin {
            Origin::Host => cache::target_directory(),
            Origin::Tree(tree) => {
                cargo
                    .env("MPICC", script("tree-mpicc.sh"))
                    .env("BED_TREE", link_in_workspace(tree)?);
                cargo.env_remove("OMPI_SOURCE");
                self.own_target_directory()?
            }
            Origin::Prefix { source } => {
                cargo.env("MPICC", &self.mpicc).env_remove("OMPI_SOURCE");
                cargo.envs(source.iter().map(|source| ("OMPI_SOURCE", source)));
                self.own_target_directory()?
            }
        };
        stdout_of(cargo.args(["--lib", "--target-dir"]).arg(&target))?;
        staged(&target.join("release/libmca_btl_verbs.so"), "mca_btl_verbs.so")
    }

    /// Starts as a copy of the host's build, so that only this project's own crate is built again.
    pub fn own_target_directory(&self) -> Result<PathBuf> {
        let host = cache::target_directory();
        let own = host.join(format!("open-mpi-{}", self.version));
        fs::create_dir_all(&host)?;
        let lock = fs::File::create(host.join("open-mpi.lock"))?;
        lock.lock()?;
        if host.join("release").exists() && fs::create_dir(&own).is_ok() {
            stdout_of(process::Command::new("cp").arg("-a").arg(host.join("release")).arg(&own))?;
        }
        Ok(own)
    }
}

/// A path to `tree` from the workspace. Unlike the full path it has no spaces, which an answer
/// from `mpicc` cannot carry.
fn link_in_workspace(tree: &Path) -> Result<PathBuf> {
    let link = Path::new("target").join(format!("tree-{}", cache::fingerprint(tree)));
    fs::create_dir_all(workspace().join("target"))?;
    match symlink(tree, workspace().join(&link)) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
        _ => Ok(link),
    }
}

/// The bytes of the sources and of the headers beside them.
fn contents(sources: &[&Path]) -> Result<Vec<Vec<u8>>> {
    let mut files = BTreeSet::new();
    for source in sources {
        let source = source.canonicalize().with_context(|| format!("cannot find {source:?}"))?;
        let neighbours =
            fs::read_dir(source.with_file_name(""))?.flatten().map(|entry| entry.path());
        files.extend(neighbours.filter(|path| path.extension() == Some("h".as_ref())));
        files.insert(source);
    }
    files.iter().map(|file| Ok(fs::read(file)?)).collect()
}
