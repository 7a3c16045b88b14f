//! Things built once and kept under `~/.cache/btl-verbs`, and the host commands that build them.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, process};

use anyhow::{Context, Result, ensure};

/// The root of the source tree.
pub fn workspace() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.ancestors().nth(2).expect("this is tools/bed")
}

pub(crate) fn script(name: &str) -> PathBuf {
    workspace().join("tools/bed/scripts").join(name)
}

pub(crate) fn root() -> Result<PathBuf> {
    let base = match env::var_os("XDG_CACHE_HOME") {
        Some(base) => base.into(),
        None => env::home_dir().context("HOME is not set")?.join(".cache"),
    };
    Ok(base.join("btl-verbs"))
}

pub(crate) fn fingerprint(inputs: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// The directory that `build` filled for these `inputs`, now or in an earlier run.
///
/// Of several callers, one builds and the others wait. A finished directory never changes, which
/// matters to guests: they cache the host's files, and would not see a change.
pub fn cached(
    name: &str,
    inputs: impl Hash,
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let shelf = root()?.join(name);
    fs::create_dir_all(&shelf).with_context(|| format!("cannot create {shelf:?}"))?;
    let directory = shelf.join(fingerprint(inputs));
    let lock = File::create(directory.with_extension("lock"))?;
    lock.lock()?;
    let finished = directory.with_extension("finished");
    if !finished.exists() || !directory.exists() {
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fs::create_dir(&directory)?;
        build(&directory).with_context(|| format!("cannot build {directory:?}"))?;
        File::create(finished)?;
    }
    Ok(directory)
}

/// The directory that `scripts/build-NAME.sh` fills. It is rebuilt when that script or `inputs` change.
pub(crate) fn built_by_script(name: &str, args: &[&Path], inputs: impl Hash) -> Result<PathBuf> {
    let script = script(&format!("build-{name}.sh"));
    cached(name, (fs::read(&script)?, inputs), |directory| {
        eprintln!("bed: building {name}, once, in {}", directory.display());
        stdout_of(process::Command::new(&script).args(args).current_dir(directory)).map(drop)
    })
}

/// A copy of `file` called `name`, alone in a directory, at a path that changes with its content.
pub(crate) fn staged(file: &Path, name: &str) -> Result<PathBuf> {
    let content = fs::read(file).with_context(|| format!("cannot read {file:?}"))?;
    let directory = cached("staged", (name, content), |directory| {
        fs::copy(file, directory.join(name))?;
        Ok(())
    })?;
    Ok(directory.join(name))
}

pub(crate) fn target_directory() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

pub(crate) fn cargo_build_release() -> process::Command {
    let mut cargo = process::Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--release"]).current_dir(workspace());
    cargo
}

/// Builds `packages` and returns a copy, fit for any bed, of an `artifact` in `target/release`.
pub fn build_release(packages: &[&str], artifact: &str) -> Result<PathBuf> {
    stdout_of(cargo_build_release().args(packages.iter().flat_map(|&name| ["--package", name])))?;
    staged(&target_directory().join("release").join(artifact), artifact)
}

/// Runs a command on the host. A failure carries all that it printed.
pub(crate) fn stdout_of(command: &mut process::Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    Ok(stdout.into_owned())
}
