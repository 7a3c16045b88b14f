//! Other projects' software that tests use, taken from its registry on first use.

use std::path::PathBuf;
use std::process;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::bed::Bed;
use crate::cache::{built_by_script, cached, stdout_of};
use crate::open_mpi::OpenMpi;

/// The unconfigured source of Debian 13's Open MPI.
pub fn open_mpi_5_source() -> Result<PathBuf> {
    built_by_script("open-mpi-source", &[], ())
}

/// Debian's packages of Slurm, for a guest to unpack.
pub fn slurm_packages() -> Result<PathBuf> {
    built_by_script("slurm", &[], ())
}

/// The prefix of conda-forge's Open MPI 5.0, which has no internal headers.
pub fn conda_forge_open_mpi() -> Result<PathBuf> {
    let package = "openmpi=5.0";
    let directory = cached("conda-forge", package, |directory| {
        let mut micromamba = process::Command::new("micromamba");
        micromamba.args(["create", "--yes", "--override-channels", "--channel", "conda-forge"]);
        stdout_of(micromamba.arg("--prefix").arg(directory.join("prefix")).arg(package))
            .map(drop)
            .context("this needs micromamba, which Debian 12 does not package")
    })?;
    Ok(directory.join("prefix"))
}

/// mpi4py's source tree, built in place for `mpi` and the `/usr/bin/python3` beside it.
pub fn mpi4py(mpi: &OpenMpi) -> Result<PathBuf> {
    let fetched = built_by_script("mpi4py", &[], ())?;
    cached("mpi4py-built", (&fetched, mpi.version()), |directory| {
        stdout_of(
            process::Command::new("cp").arg("-a").arg(fetched.join("mpi4py/.")).arg(directory),
        )?;
        let build = (mpi.command("/usr/bin/python3").args(["setup.py", "build_ext", "--inplace"]))
            .current_dir(directory)
            .env("PYTHONPATH", fetched.join("tools"))
            .env("CFLAGS", "-O0 -g0")
            .time_limit(Duration::from_secs(1800));
        Bed::native()?.run(&build)?.checked().map(drop)
    })
}
