//! Finds the benchmark programs: the user's OSU, and the project's own.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bed::OpenMpi;

use crate::measure::Measure;

/// An installed OSU keeps its programs five levels down.
const SEARCH_DEPTH: usize = 6;

pub struct Programs {
    pingpong: PathBuf,
    overlap: PathBuf,
    osu: Vec<PathBuf>,
}

impl Programs {
    /// `variable` is the one that named the directory.
    pub fn find(variable: &str, osu_directory: Option<&Path>, mpi: &OpenMpi) -> Result<Self> {
        let mut osu = Vec::new();
        if let Some(directory) = osu_directory {
            ensure!(
                directory.is_dir(),
                "{variable}={}: there is no such directory",
                directory.display()
            );
            collect(directory, SEARCH_DEPTH, &mut osu);
            ensure!(
                osu.iter().any(|path| path.ends_with("osu_latency")),
                "{variable}={}: it holds no osu_latency. Has it been built?",
                directory.display()
            );
        }
        let own = |name| mpi.compile(&[bed::workspace().join("tools/bench/programs").join(name)]);
        Ok(Self { pingpong: own("pingpong.c")?, overlap: own("overlap.c")?, osu })
    }

    pub fn has_osu(&self) -> bool {
        !self.osu.is_empty()
    }

    pub fn osu(&self, name: &str) -> Result<&Path> {
        let found = self.osu.iter().find(|path| path.ends_with(name));
        Ok(found.with_context(|| format!("the OSU directory holds no {name}"))?)
    }

    pub fn of(&self, measure: &Measure) -> Result<&Path> {
        let own = if measure.kind.is_overlap() { &self.overlap } else { &self.pingpong };
        measure.osu_program.map_or(Ok(own), |name| self.osu(name))
    }
}

fn collect(directory: &Path, depth: usize, found: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.path().is_dir() {
            if depth > 0 {
                collect(&entry.path(), depth - 1, found);
            }
        } else if entry.file_name().as_encoded_bytes().starts_with(b"osu_") {
            found.push(entry.path());
        }
    }
}
